"""Makes the context of a real process: meets the other ranks, and chooses the transports."""

import contextlib
import logging
import os
import pkgutil
import socket
import sys

from bluefog_lite.compute.mixing import Mixer
from bluefog_lite.compute.pool import Pool
from bluefog_lite.engine.engine import Engine
from bluefog_lite.engine.frames import PROTOCOL_VERSION
from bluefog_lite.engine.progress import Progress
from bluefog_lite.engine.stalls import DEFAULT_TIMEOUT
from bluefog_lite.errors import BluefogError, MismatchError
from bluefog_lite.rendezvous.base import PeerInfo, Rendezvous
from bluefog_lite.rendezvous.through_store import StoreRendezvous
from bluefog_lite.runtime import settings
from bluefog_lite.runtime.backends import NETWORK_BACKENDS
from bluefog_lite.runtime.context import Context
from bluefog_lite.runtime.continue_mode import (
    failure_card,
    require_survivable,
    start_membership,
)
from bluefog_lite.runtime.gpus import Gpus, gpu_card
from bluefog_lite.runtime.hardware import DeviceChoice, choose_devices, gloo_address
from bluefog_lite.runtime.job import NetworkBackend
from bluefog_lite.runtime.launchers import Launch, find_launch, launched_size
from bluefog_lite.runtime.machines import Machines
from bluefog_lite.runtime.mpi_job import MpiNetwork, MpiRendezvous, MpiUnusableError
from bluefog_lite.runtime.settings import Options
from bluefog_lite.runtime.supervision import report
from bluefog_lite.transport.router import Router
from bluefog_lite.transport.shared_memory import HAS_RINGS, SharedMemoryTransport

logger = logging.getLogger(__name__)

_SPIN_SECONDS = 1e-3
_CROWDED_SPIN_SECONDS = 100e-6  # when ranks share cores, the peer may be waiting for this one


def join_process(options: Options) -> Context:
    ranks_per_machine = settings.integer("BLUEFOG_NODES_PER_MACHINE", least=1)
    share_memory = settings.switch("BLUEFOG_SHARED_MEMORY", default=True)
    launch = find_launch(options)
    rank, size, timeout = launch.rank, launch.size, options.timeout or DEFAULT_TIMEOUT
    survives = options.on_failure == "continue"
    if survives:
        require_survivable(launch, options)
    report("joining all" if size == launched_size() else "joining some")
    if size == 1:
        choose_devices(options.interface, options.transport, "mpi")  # only to check the arguments
        logger.info("rank 0 of 1, as %s", launch.why)
        engine = Engine(0, 1, Router(None), Pool(), Mixer(len(_my_cores())))
        gpus = Gpus.of(0, [{"host": "", **gpu_card()}])
        return Context(NetworkBackend(), engine, Progress(engine), Machines([0]), gpus)

    meeting, backend, wiring = _open_meeting(launch, options, timeout)
    with contextlib.ExitStack() as undo:
        local = _listen_locally(rank) if share_memory else None
        if local is not None:
            undo.callback(local.close)
        card: PeerInfo = {
            "protocol": PROTOCOL_VERSION,
            "host": socket.gethostname(),
            "backend": backend,
            "ranks_per_machine": ranks_per_machine,
            "cores": _my_cores(),
            "network": _network(),
            "user": os.geteuid(),
            "address": local and local.address,
            "rings": HAS_RINGS,
            **gpu_card(),
            **failure_card(options),
        }
        if survives:  # a communicator of NCCL's does not survive a member
            card["gpu_obstacle"] = 'has on_failure="continue"'
        cards = meeting.exchange(card, timeout)
        _require_same(cards, "protocol", "protocol version", "Install one version everywhere.")
        _require_same(cards, "backend", "backend", "Choose one with backend=.")
        _require_same(cards, "ranks_per_machine", "BLUEFOG_NODES_PER_MACHINE", "Set it alike.")
        _require_same(cards, "on_failure", "on_failure", "Give all ranks the same.")
        hosts = [(other["host"], other["network"]) for other in cards]
        near = {
            peer: cards[peer]["address"] for peer in range(size) if _can_share(card, cards[peer])
        }
        is_one_host = len({other["network"] for other in cards}) == 1
        needs_network = len(near) < size

        job: NetworkBackend
        if backend == "mpi":
            assert isinstance(meeting, MpiRendezvous)
            job = MpiNetwork(meeting)
        else:
            address = gloo_address(wiring, is_one_host, launch.store_host)
            job = pkgutil.resolve_name(NETWORK_BACKENDS[backend])(rank, size, address)
            job.has_allreduce &= not survives
            undo.callback(job.abort)
        remote = job.connect(meeting, timeout) if needs_network else None
        undo.pop_all()
    if remote is not None and not is_one_host:
        remote.pieces_under_way *= 4

    cores = _share_of_cores(card, cards)
    near.pop(rank, None)
    if local and near:
        use_rings = all(cards[peer]["rings"] for peer in [rank, *near])
        local.set_peers(near, use_rings, _SPIN_SECONDS if cores >= 1 else _CROWDED_SPIN_SECONDS)
    elif local:
        local.close()
        local = None
    logger.info(
        "rank %d of %d, as %s: %d peers by shared memory, and %d by %s over %s",
        *(rank, size, launch.why, len(near), size - 1 - len(near), backend, wiring.why),
    )
    pool, mixer = Pool(local.file if local else None), Mixer(max(1, int(cores)))
    engine = Engine(rank, size, Router(remote, local, near), pool, mixer)
    machines = Machines(hosts, ranks_per_machine)
    context = Context(job, engine, Progress(engine), machines, Gpus.of(rank, cards))
    context.meeting = meeting
    if survives:
        assert launch.store_url is not None
        start_membership(context, meeting, launch.store_url, address, options, timeout)
    return context


def _open_meeting(
    launch: Launch, options: Options, timeout: float
) -> tuple[Rendezvous, str, DeviceChoice]:
    """MPI where it can introduce the ranks, as only it has RDMA in common builds; else gloo."""

    def wired_for(backend: str) -> DeviceChoice:
        wiring = choose_devices(options.interface, options.transport, backend)
        wiring.export()
        return wiring

    chosen = options.backend if options.backend in NETWORK_BACKENDS else None
    if launch.has_mpi and not (launch.make_store and chosen):
        backend = chosen or "mpi"
        wiring = wired_for(backend)
        try:
            return MpiRendezvous(options.comm, launch.size, timeout), backend, wiring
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
    wiring = wired_for(backend)
    return StoreRendezvous(launch.make_store(), run_id, launch.rank, launch.size), backend, wiring


def _network() -> str:
    """The same text in processes that have one kernel and one network namespace."""
    with contextlib.suppress(OSError), open("/proc/sys/kernel/random/boot_id") as boot_id:
        return f"{boot_id.read().strip()}/{os.stat('/proc/self/ns/net').st_ino}"
    return socket.gethostname()


def _can_share(card: PeerInfo, other: PeerInfo) -> bool:
    same = all(card[field] == other[field] for field in ("network", "user"))
    return same and bool(card["address"] and other["address"])


def _listen_locally(rank: int) -> SharedMemoryTransport | None:
    if sys.platform != "linux":
        return None
    try:
        return SharedMemoryTransport(rank)
    except (OSError, AttributeError) as error:
        logger.warning("rank %d cannot share memory (%s), and uses the network", rank, error)
        return None


def _my_cores() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def _share_of_cores(card: PeerInfo, cards: list[PeerInfo]) -> float:
    mine = set(card["cores"])
    kernel = card["network"].partition("/")[0]
    users = sum(c["network"].startswith(kernel) and not mine.isdisjoint(c["cores"]) for c in cards)
    return len(mine) / users


def _require_same(cards: list[PeerInfo], field: str, title: str, cure: str) -> None:
    for rank, card in enumerate(cards):
        if card.get(field) != cards[0].get(field):
            raise MismatchError(
                f"bf.init: the {title} is {cards[0].get(field)} on rank 0, "
                f"but {card.get(field)} on rank {rank}. {cure}"
            )
