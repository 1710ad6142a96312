"""Makes the runtime of a real process: finds the other ranks, and connects the transports.

The *rendezvous* is the first exchange between the ranks, through MPI or a key-value store. Each
rank publishes its *peer info* there: its host, settings and addresses. Peers on the same host are
then reached through shared memory, and all others through the network backend. *Devices* here are
network interfaces, not GPUs.
"""

import contextlib
import logging
import os
import pkgutil
import secrets
import socket
import sys
import time

from bluefog_lite.backends.nccl.setup import Gpus, gpu_info
from bluefog_lite.compute.mixing import Mixer
from bluefog_lite.compute.pool import Pool
from bluefog_lite.engine.diagnosis.stalls import DEFAULT_TIMEOUT
from bluefog_lite.engine.engine import Engine
from bluefog_lite.engine.wire.frames import PROTOCOL_VERSION
from bluefog_lite.errors import BluefogError, MismatchError
from bluefog_lite.group.view import Machines
from bluefog_lite.membership.detector import heartbeat_interval
from bluefog_lite.membership.heartbeat import Heartbeat
from bluefog_lite.membership.log import MembershipLog
from bluefog_lite.membership.membership import Membership
from bluefog_lite.membership.service import MembershipService
from bluefog_lite.rendezvous.file_store import FileStore
from bluefog_lite.rendezvous.protocol import PeerInfo, Rendezvous, StoreRendezvous
from bluefog_lite.rendezvous.redis_store import RedisStore
from bluefog_lite.rendezvous.stores import StoreWithDeadline, TcpStore, open_store
from bluefog_lite.runtime import settings
from bluefog_lite.runtime.discovery.hardware import DeviceChoice, choose_devices, gloo_address
from bluefog_lite.runtime.discovery.launchers import Launch, find_launch, launched_size
from bluefog_lite.runtime.mpi import MpiNetwork, MpiRendezvous, MpiUnusableError
from bluefog_lite.runtime.network import NetworkBackend
from bluefog_lite.runtime.settings import DEFAULT_FAILURE_TIMEOUT, NETWORK_BACKENDS, Options
from bluefog_lite.runtime.state import Runtime
from bluefog_lite.runtime.supervision import report
from bluefog_lite.transport.base import Router
from bluefog_lite.transport.shared_memory import HAS_RINGS, SharedMemoryTransport

logger = logging.getLogger(__name__)

_SPIN_SECONDS = 1e-3
_CROWDED_SPIN_SECONDS = 100e-6  # When ranks share cores, the peer may be waiting for this core.
_STORE_SECONDS = 10.0
_CONTINUE = 'bf.init: on_failure="continue"'
_NEEDS_STORE = f"{_CONTINUE} needs a store that no rank hosts"
# The fields of the peer info that all ranks must share, each with its title and advice for errors.
_MUST_MATCH = {
    "protocol": ("protocol version", "Install one version everywhere."),
    "backend": ("backend", "Choose one with backend=."),
    "ranks_per_machine": ("BLUEFOG_NODES_PER_MACHINE", "Set it alike."),
    "on_failure": ("on_failure", "Give all ranks the same."),
}


def join_process(options: Options) -> Runtime:
    """Join the job that this process was launched in."""
    ranks_per_machine = settings.integer("BLUEFOG_NODES_PER_MACHINE", least=1)
    share_memory = settings.switch("BLUEFOG_SHARED_MEMORY", default=True)
    launch = find_launch(options)
    rank, size, timeout = launch.rank, launch.size, options.timeout or DEFAULT_TIMEOUT
    continues = options.on_failure == "continue"
    if continues:
        require_independent_store(launch, options)
    report("joining all" if size == launched_size() else "joining some")
    if size == 1:
        choose_devices(options.interface, options.transport, "mpi")  # This checks the arguments.
        logger.info("rank 0 of 1, as %s", launch.why)
        engine = Engine(0, 1, Router(None), Pool(), Mixer(len(_own_cores())))
        gpus = Gpus.from_peers(0, [describe_process()])
        return Runtime(engine, NetworkBackend(), Machines([0]), gpus)

    if launch.warning is not None:
        logger.warning("bf.init: %s", launch.warning)
    rendezvous, backend, devices = _open_rendezvous(launch, options, timeout)
    with contextlib.ExitStack() as undo:
        local = listen_locally(rank) if share_memory else None
        if local is not None:
            undo.callback(local.close)
        own = describe_process() | {"backend": backend, "ranks_per_machine": ranks_per_machine}
        own |= {"address": local and local.address, "on_failure": describe_on_failure(options)}
        peers = rendezvous.exchange(own, timeout)
        require_matching(peers)
        nearby = {peer: info["address"] for peer, info in enumerate(peers) if can_share(own, info)}
        is_one_host = len({info["network"] for info in peers}) == 1

        network: NetworkBackend
        if backend == "mpi":
            assert isinstance(rendezvous, MpiRendezvous)
            network = MpiNetwork(rendezvous)
        else:
            address = gloo_address(devices, is_one_host, launch.store_host)
            network = pkgutil.resolve_name(NETWORK_BACKENDS[backend])(rank, size, address)
            network.has_allreduce &= not continues
            undo.callback(network.abort)
        remote = network.connect(rendezvous, timeout) if len(nearby) < size else None
        undo.pop_all()
    if remote is not None and not is_one_host:
        remote.pieces_in_flight *= 4  # A real network has more latency to hide.

    cores = cores_per_rank(own, peers)
    nearby.pop(rank, None)
    if local and nearby:
        use_rings = all(peers[peer]["rings"] for peer in [rank, *nearby])
        local.set_peers(nearby, use_rings, spin_seconds(cores))
    elif local:
        local.close()
        local = None
    logger.info(
        "rank %d of %d, as %s: %d peers by shared memory, and %d by %s over %s",
        *(rank, size, launch.why, len(nearby), size - 1 - len(nearby), backend, devices.why),
    )
    pool, mixer = Pool(local.file if local else None), Mixer(max(1, int(cores)))
    engine = Engine(rank, size, Router(remote, local, nearby), pool, mixer)
    machines = Machines([(info["host"], info["network"]) for info in peers], ranks_per_machine)
    runtime = Runtime(engine, network, machines, Gpus.from_peers(rank, peers))
    runtime.rendezvous = rendezvous
    if continues:
        assert launch.store_url is not None
        _start_membership(runtime, rendezvous, launch.store_url, address, options)
    return runtime


def _open_rendezvous(
    launch: Launch, options: Options, timeout: float
) -> tuple[Rendezvous, str, DeviceChoice]:
    """Return the rendezvous, the name of the network backend, and the devices that it will use.

    MPI is preferred if it has started the ranks, because common builds of Gloo have no RDMA.
    """

    def devices_for(backend: str) -> DeviceChoice:
        devices = choose_devices(options.interface, options.transport, backend)
        devices.export()
        return devices

    chosen = options.backend if options.backend in NETWORK_BACKENDS else None
    if launch.has_mpi and not (launch.make_store and chosen):
        backend = chosen or "mpi"
        devices = devices_for(backend)
        try:
            return MpiRendezvous(options.comm, launch.size, timeout), backend, devices
        except MpiUnusableError as error:
            if launch.make_store is None or options.backend == "mpi":
                raise
            logger.info("gloo takes the place of MPI: %s", error)
    if launch.make_store is None or options.backend == "mpi":
        raise BluefogError(
            f'bf.init: backend="mpi" needs ranks that MPI has started, but {launch.why}. '
            "Use bfrun --backend mpi, or mpiexec."
        )
    backend, run_id = chosen or "gloo", options.run_id or launch.run_id
    devices = devices_for(backend)
    return StoreRendezvous(launch.make_store(), run_id, launch.rank, launch.size), backend, devices


def describe_process() -> PeerInfo:
    is_gpu_disabled = settings.switch("BLUEFOG_OPS_ON_CPU", default=False)
    return {
        "protocol": PROTOCOL_VERSION,
        "host": socket.gethostname(),
        "cores": _own_cores(),
        "network": _network_id(),
        "user": os.geteuid(),
        "rings": HAS_RINGS,  # Whether this process can use shared-memory ring buffers.
        **gpu_info(is_gpu_disabled, settings.text("CUDA_VISIBLE_DEVICES")),
    }


def describe_on_failure(options: Options) -> str:
    if options.on_failure != "continue":
        return "stop"
    timeout = options.failure_timeout or DEFAULT_FAILURE_TIMEOUT
    return f"continue, {timeout:g} s, at least {options.min_ranks or 1} ranks"


def require_matching(peers: list[PeerInfo]) -> None:
    for field, (title, advice) in _MUST_MATCH.items():
        for rank, info in enumerate(peers):
            if info.get(field) != peers[0].get(field):
                raise MismatchError(
                    f"bf.init: the {title} is {peers[0].get(field)} on rank 0, "
                    f"but {info.get(field)} on rank {rank}. {advice}"
                )


def _network_id() -> str:
    """Return a text that is the same for processes with one kernel and one network namespace."""
    with contextlib.suppress(OSError), open("/proc/sys/kernel/random/boot_id") as boot_id:
        return f"{boot_id.read().strip()}/{os.stat('/proc/self/ns/net').st_ino}"
    return socket.gethostname()


def can_share(own: PeerInfo, other: PeerInfo) -> bool:
    """Return whether two ranks can use shared memory with each other."""
    same = all(own[field] == other[field] for field in ("network", "user"))
    return same and bool(own["address"] and other["address"])


def listen_locally(rank: int) -> SharedMemoryTransport | None:
    if sys.platform != "linux":
        return None
    try:
        return SharedMemoryTransport(rank)
    except (OSError, AttributeError) as error:
        logger.warning("rank %d cannot share memory (%s), and uses the network", rank, error)
        return None


def _own_cores() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def cores_per_rank(own: PeerInfo, peers: list[PeerInfo]) -> float:
    """Return this rank's number of cores, divided by the number of ranks that may run on them."""
    cores, kernel = set(own["cores"]), own["network"].partition("/")[0]
    users = sum(p["network"].startswith(kernel) and not cores.isdisjoint(p["cores"]) for p in peers)
    return len(cores) / users


def spin_seconds(cores: float) -> float:
    return _SPIN_SECONDS if cores >= 1 else _CROWDED_SPIN_SECONDS


def require_independent_store(launch: Launch, options: Options) -> None:
    """Raise an error unless the job can go on after any of its ranks is lost."""
    advice = "Start the job with bfrun --on-failure continue, or give a rendezvous."
    url = launch.store_url
    if (options.min_ranks or 1) > launch.size:
        raise ValueError(f"min_ranks is {options.min_ranks}, but the job has {launch.size} ranks")
    if options.backend == "mpi" or (launch.has_mpi and launch.size > 1):
        raise BluefogError(
            f"{_CONTINUE} cannot run on MPI, which ends a job with any rank. {advice}"
        )
    if launch.size > 1 and url is None:
        raise BluefogError(f"{_NEEDS_STORE}, but {launch.why}. {advice}")
    if url is None or (launch.size == 1 and not options.is_elastic):
        return
    with contextlib.closing(open_store(url)) as store:
        if isinstance(store, FileStore):
            store.require_claims()
        elif isinstance(store, TcpStore):
            _require_server(store, url, min(_STORE_SECONDS, options.timeout or _STORE_SECONDS))
        elif isinstance(store, RedisStore) and launch.rank == 0:
            store.warn_if_it_evicts()


def _require_server(store: TcpStore, url: str, seconds: float) -> None:
    limited = StoreWithDeadline(store, time.monotonic() + seconds)
    while True:
        try:
            limited.get("bluefog", "anything")
            return
        except ConnectionError as error:
            if time.monotonic() >= limited.deadline:
                raise BluefogError(
                    f"{_NEEDS_STORE}, and none answers at {url} ({error}). "
                    f"Start one first: bluefog store {url}"
                ) from None
        time.sleep(0.1)


def _start_membership(
    runtime: Runtime, rendezvous: Rendezvous, store_url: str, host: str, options: Options
) -> None:
    """Start this rank's heartbeat, its failure detector, and the reading of the membership log."""
    failure_timeout = options.failure_timeout or DEFAULT_FAILURE_TIMEOUT
    heartbeat = Heartbeat(host, heartbeat_interval(failure_timeout))
    try:
        own = {"heartbeat": heartbeat.address, "job": secrets.token_hex(8)}
        peers = rendezvous.exchange(own, options.timeout or DEFAULT_TIMEOUT)
        log = MembershipLog(open_store(store_url), peers[0]["job"])
        try:
            membership = Membership(runtime.engine, log, options.min_ranks or 1, failure_timeout)
        except ConnectionError as error:
            raise BluefogError(f"{_CONTINUE} cannot reach its store {log.place}: {error}") from None
    except BaseException:
        heartbeat.stop()
        raise
    runtime.world.follow(membership)
    addresses, rank = [info["heartbeat"] for info in peers], runtime.engine.rank
    runtime.membership_service = MembershipService(membership, heartbeat, addresses, rank, report)
