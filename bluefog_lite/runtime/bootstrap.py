"""Starts a job together with its other founders, or hands a newcomer over to `joining.py`.

The founders meet in a rendezvous. If the job survives losses, they also put a signed record of it
in the store, which a newcomer finds by the job's secret.
"""

import contextlib
import logging
import pkgutil
import secrets
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from bluefog_lite.engine.diagnosis.stalls import DEFAULT_TIMEOUT
from bluefog_lite.engine.wire.frames import PROTOCOL_VERSION
from bluefog_lite.errors import BluefogError, JoinError, MismatchError
from bluefog_lite.membership.log import MembershipLog, StoreError, record_key
from bluefog_lite.net.addresses import LOOPBACK
from bluefog_lite.rendezvous.file_store import FileStore
from bluefog_lite.rendezvous.protocol import PeerInfo, Rendezvous, StoreRendezvous
from bluefog_lite.rendezvous.redis_store import RedisStore
from bluefog_lite.rendezvous.stores import open_store
from bluefog_lite.runtime import settings
from bluefog_lite.runtime.discovery.hardware import DeviceChoice, choose_devices
from bluefog_lite.runtime.discovery.launchers import Launch, find_launch, launched_size
from bluefog_lite.runtime.joining import (
    JobIsRunningError,
    RunningJobFinder,
    find_hub,
    history_of,
    join,
    open_log,
    use_devices,
)
from bluefog_lite.runtime.mpi import MpiNetwork, MpiRendezvous, MpiUnusableError
from bluefog_lite.runtime.network import NetworkBackend, NetworkOptions
from bluefog_lite.runtime.process import JobRecord, Process
from bluefog_lite.runtime.settings import DEFAULT_FAILURE_TIMEOUT, NETWORK_BACKENDS, Options
from bluefog_lite.runtime.state import Runtime
from bluefog_lite.runtime.supervision import is_under_bfrun, report

logger = logging.getLogger(__name__)

_CONTINUE = 'bf.init: on_failure="continue"'
# The fields of the peer info that all founders must share, each with a title and advice for errors.
_MUST_MATCH = {
    "protocol": ("protocol version", "Install one version everywhere."),
    "backend": ("backend", "Choose one with backend=."),
    "ranks_per_machine": ("BLUEFOG_NODES_PER_MACHINE", "Set it alike."),
    "on_failure": ("on_failure", "Give all ranks the same."),
    "digest": ("digest of the secret", "Give all ranks the same."),
}


def make_runtime(options: Options) -> Runtime:
    """Start a job together with the other founders, or join one that is running."""
    try:
        return _undone_on_error(join if options.join else _start, options)
    except JobIsRunningError as found:
        logger.info("rank %d returns to the job that is running", found.rank)
        return _undone_on_error(join, replace(options, join=found.url, rank=found.rank))


def _undone_on_error(
    make: Callable[[Options, contextlib.ExitStack], Runtime], options: Options
) -> Runtime:
    with contextlib.ExitStack() as undo:
        try:
            runtime = make(options, undo)
        except StoreError as error:
            raise JoinError(f"bf.init: the job's store cannot be reached: {error}") from None
        undo.pop_all()
    return runtime


def _start(options: Options, undo: contextlib.ExitStack) -> Runtime:
    launch, timeout = find_launch(options), options.timeout or DEFAULT_TIMEOUT
    job = _plan_job(launch, options)
    is_whole_launch = launch.size == launched_size() or options.replica_size is not None
    report("initializing all" if is_whole_launch else "initializing some")
    process = Process(launch.rank, undo)
    own = process.info
    if launch.size == 1 and not job["continues"]:
        choose_devices(options.interface, options.transport, "mpi")  # This checks the arguments.
        logger.info("rank 0 of 1, as %s", launch.why)
        own["index"] = 0
        return process.build_runtime(0, job | {"founders": [own]}, [own], NetworkBackend())

    rendezvous, job["backend"], devices = _open_rendezvous(launch, options, undo)
    founders, secret = _meet(rendezvous, own, job, options)
    own["index"] = sum(info["host"] == own["host"] for info in founders[: launch.rank])
    stays_on_host = all(info["namespace"] == own["namespace"] for info in founders)
    stays_on_host = stays_on_host and not _expects_other_hosts(launch, options)
    needs_network = job["continues"] or not all(map(process.shares_memory_with, founders))
    network: NetworkBackend
    if job["backend"] == "mpi":
        assert isinstance(rendezvous, MpiRendezvous)
        network = MpiNetwork(rendezvous)
    else:
        hub, job["has_own_store"] = find_hub(launch.store_url if needs_network else None, options)
        host = devices.address(stays_on_host, launch.store_host)
        timing = options.failure_timeout, job["continues"]
        given = NetworkOptions(launch.rank, job["size"], host, secret, hub, *timing)
        network = pkgutil.resolve_name(NETWORK_BACKENDS[job["backend"]])(given)
    if options.always_encrypts and not (stays_on_host or network.is_encrypted):
        raise BluefogError(f"bf.init: this job must encrypt, which {job['backend']} cannot")
    if needs_network:
        more = process.listen(network, stays_on_host, options.always_encrypts)
        addresses = rendezvous.exchange(more | {"index": own["index"]}, timeout)
        for info, changes in zip(founders, addresses, strict=True):
            info.update(changes)
    job.update(founders=founders, name=founders[0]["job"])
    runtime = process.build_runtime(launch.rank, job, founders, network)
    runtime.rendezvous, nearby = rendezvous, len(process.nearby)
    logger.info(
        "rank %d of %d, as %s: %d peers by shared memory, and %d by %s (%s) over %s",
        *(launch.rank, launch.size, launch.why, nearby, launch.size - 1 - nearby, job["backend"]),
        *("encrypted" if network.is_encrypted else "not encrypted", devices.why),
    )
    if job["continues"] and (url := launch.store_url):
        log = open_log(url, job["name"], options)
        process.follow_log(runtime, job, log, history_of(job), url, options.secret)
        if options.secret is not None:  # Otherwise no process could show that it may join.
            runtime.publish = partial(_publish, runtime, url, job, log, options)
    return runtime


def _plan_job(launch: Launch, options: Options) -> JobRecord:
    """Return the settings of a new job, or raise an error if the launch cannot meet them."""
    size, replica_size = options.max_ranks or launch.size, options.replica_size or 1
    if options.continues:
        if (options.min_ranks or 1) > launch.size:
            raise ValueError(
                f"min_ranks is {options.min_ranks}, but the job has {launch.size} ranks"
            )
        if size < launch.size:
            raise ValueError(f"max_ranks is {size}, but the job starts with {launch.size} ranks")
        if size % replica_size or launch.size % replica_size:
            raise ValueError(f"the numbers of ranks must be multiples of {replica_size=}")
        _require_means_to_continue(launch, options)
    return {
        "protocol": PROTOCOL_VERSION,
        "size": size,
        "run_id": options.run_id or launch.run_id,
        "continues": options.continues and launch.store_url is not None,  # A lone rank has none.
        "replica_size": replica_size,
        "min_ranks": options.min_ranks or 1,
        "failure_timeout": options.failure_timeout or DEFAULT_FAILURE_TIMEOUT,
        "ranks_per_machine": settings.integer("BLUEFOG_NODES_PER_MACHINE", least=1),
    }


def _require_means_to_continue(launch: Launch, options: Options) -> None:
    """Raise an error unless the job can go on after any of its ranks is lost."""
    advice = "Start the job with bfrun --on-failure continue, or give a rendezvous."
    if options.backend == "mpi" or (launch.has_mpi and launch.size > 1):
        raise BluefogError(
            f"{_CONTINUE} cannot run on MPI, which ends a job with any rank. {advice}"
        )
    if options.backend not in ("auto", "tls"):
        raise BluefogError(
            f"{_CONTINUE} cannot run on {options.backend}, which cannot reconnect. "
            "Leave the backend out."
        )
    if launch.store_url is None:
        if (options.max_ranks or launch.size) > 1:
            raise BluefogError(f"{_CONTINUE} needs a store of its own, but {launch.why}. {advice}")
        return
    with contextlib.closing(open_store(launch.store_url, secret=options.secret)) as store:
        if isinstance(store, FileStore):
            store.require_claims()
        elif isinstance(store, RedisStore) and launch.rank == 0:
            store.warn_if_it_evicts()


def _open_rendezvous(
    launch: Launch, options: Options, undo: contextlib.ExitStack
) -> tuple[Rendezvous, str, DeviceChoice]:
    """Return the rendezvous, the name of the network backend, and the devices that it will use.

    MPI is preferred if it has started the ranks, because it can use RDMA.
    """
    if launch.warning is not None:
        logger.warning("bf.init: %s", launch.warning)
    chosen = options.backend if options.backend in NETWORK_BACKENDS else None
    # `bfrun` has checked that its MPI works. Any other is started only if it is needed.
    if launch.has_mpi and (is_under_bfrun() or not (launch.make_store and chosen)):
        backend, timeout = chosen or "mpi", options.timeout or DEFAULT_TIMEOUT
        devices = use_devices(options, backend)
        try:
            return MpiRendezvous(options.comm, launch.size, timeout), backend, devices
        except MpiUnusableError as error:
            if launch.make_store is None or options.backend == "mpi":
                raise
            logger.info("MPI is not used: %s", error)
    if launch.make_store is None or options.backend == "mpi":
        raise BluefogError(
            f'bf.init: backend="mpi" needs ranks that MPI has started, but {launch.why}. '
            "Use bfrun --backend mpi, or mpiexec."
        )
    backend = chosen or ("gloo" if options.transport == "ibverbs" else "tls")
    devices, run_id = use_devices(options, backend), options.run_id or launch.run_id
    store = undo.enter_context(contextlib.closing(launch.make_store()))
    # Ranks with another secret belong to another job, and must not disturb this one.
    topic = f"{run_id}:{record_key(options.signing_key)[:8]}" if options.secret else run_id
    rendezvous = StoreRendezvous(store, topic, launch.rank, launch.size)
    if options.continues and options.secret and launch.store_url:
        rendezvous.while_waiting = RunningJobFinder(launch.store_url, launch.rank, run_id, options)
    return rendezvous, backend, devices


def _meet(
    rendezvous: Rendezvous, own: PeerInfo, job: JobRecord, options: Options
) -> tuple[list[PeerInfo], str]:
    """Return the peer info of all founders if they agree on the job's settings, and the secret."""
    mode = "stop"
    if job["continues"]:
        mode = (
            f"continue, {job['failure_timeout']:g} s, at least {job['min_ranks']} ranks, "
            f"at most {job['size']}, replicas of {job['replica_size']}"
        )
    digest = record_key(options.signing_key)[:8] if options.secret else None
    shared = {field: job.get(field) for field in _MUST_MATCH}
    shared |= {"on_failure": mode, "digest": digest if job["backend"] == "tls" else None}
    # Rank 0's become the job's name, and the job's secret if none was given.
    offer = own | shared | {"job": secrets.token_hex(8), "secret": secrets.token_hex(32)}
    founders = rendezvous.exchange(offer, options.timeout or DEFAULT_TIMEOUT)
    for field, (title, advice) in _MUST_MATCH.items():
        for rank, info in enumerate(founders):
            if info.get(field) != founders[0].get(field):
                raise MismatchError(
                    f"bf.init: the {title} is {founders[0].get(field)} on rank 0, "
                    f"but {info.get(field)} on rank {rank}. {advice}"
                )
    offered = [info.pop("secret") for info in founders]
    return founders, options.secret or offered[0]


def _expects_other_hosts(launch: Launch, options: Options) -> bool:
    """Return whether newcomers may come from hosts that have no founder."""
    if not (options.continues and options.secret) or launch.store_host in (LOOPBACK, "localhost"):
        return False
    return options.max_ranks is not None or launch.store_host is not None


def _publish(
    runtime: Runtime, url: str, job: JobRecord, log: MembershipLog, options: Options
) -> None:
    """Write the job's record. Another thread is using `log`, so this takes a new connection."""
    log.record = job | {"seed": runtime.seed}
    with contextlib.closing(open_log(url, job["name"], options)) as writer:
        writer.write_record(log.record)
