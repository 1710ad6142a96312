"""Finds the other ranks of a real process, which is either a founder of its job or a newcomer.

The founders meet in a rendezvous. If the job survives losses, they also put a signed record of it
in the store. A newcomer finds that record by the job's secret, and claims a rank in the log.
"""

import contextlib
import logging
import pkgutil
import secrets
import time
from collections.abc import Iterator
from urllib.parse import urlsplit

from bluefog_lite.engine.diagnosis.stalls import DEFAULT_TIMEOUT
from bluefog_lite.engine.wire.frames import PROTOCOL_VERSION
from bluefog_lite.errors import BluefogError, JoinError, MismatchError
from bluefog_lite.membership.heartbeat import answers
from bluefog_lite.membership.log import History, MembershipLog, StoreError, record_key
from bluefog_lite.membership.newcomers import claim_rank
from bluefog_lite.rendezvous.file_store import FileStore
from bluefog_lite.rendezvous.protocol import PeerInfo, Rendezvous, StoreRendezvous
from bluefog_lite.rendezvous.redis_store import RedisStore
from bluefog_lite.rendezvous.stores import StoreWithDeadline, TcpStore, open_store
from bluefog_lite.runtime import settings
from bluefog_lite.runtime.discovery.hardware import LOOPBACK, DeviceChoice, choose_devices
from bluefog_lite.runtime.discovery.launchers import Launch, find_launch, launched_size
from bluefog_lite.runtime.mpi import MpiNetwork, MpiRendezvous, MpiUnusableError
from bluefog_lite.runtime.network import NetworkBackend
from bluefog_lite.runtime.process import JobRecord, Process
from bluefog_lite.runtime.settings import DEFAULT_FAILURE_TIMEOUT, NETWORK_BACKENDS, Options
from bluefog_lite.runtime.state import Runtime
from bluefog_lite.runtime.supervision import report

logger = logging.getLogger(__name__)

_STORE_SECONDS = 10.0  # The store, or the job, may be starting at this very moment.
_PROBE_SECONDS = 3.0
_CONTINUE = 'bf.init: on_failure="continue"'
_NEEDS_STORE = f"{_CONTINUE} needs a store that no rank hosts"
# The fields of the peer info that all founders must share, each with a title and advice for errors.
_MUST_MATCH = {
    "protocol": ("protocol version", "Install one version everywhere."),
    "backend": ("backend", "Choose one with backend=."),
    "ranks_per_machine": ("BLUEFOG_NODES_PER_MACHINE", "Set it alike."),
    "on_failure": ("on_failure", "Give all ranks the same."),
}


def make_runtime(options: Options) -> Runtime:
    """Start a job together with the other founders, or join one that is running."""
    with contextlib.ExitStack() as undo:
        try:
            runtime = _join(options, undo) if options.join else _start(options, undo)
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

    rendezvous, job["backend"], devices = _open_rendezvous(launch, options, timeout)
    founders = _meet(rendezvous, own, job, options)
    own["index"] = sum(info["host"] == own["host"] for info in founders[: launch.rank])
    stays_on_host = all(info["namespace"] == own["namespace"] for info in founders)
    stays_on_host = stays_on_host and not _expects_other_hosts(launch, options)
    network: NetworkBackend
    if job["backend"] == "mpi":
        assert isinstance(rendezvous, MpiRendezvous)
        network = MpiNetwork(rendezvous)
    else:
        host = devices.address(stays_on_host, launch.store_host)
        network = _network_of(job, launch.rank, host)
    if job["continues"] or not all(map(process.shares_memory_with, founders)):
        more = {"index": own["index"]} | process.listen(network, options.signing_key, stays_on_host)
        if job["continues"]:
            more |= process.start_heartbeat(host, job)
        for info, addresses in zip(founders, rendezvous.exchange(more, timeout), strict=True):
            info.update(addresses)
    job.update(founders=founders, name=founders[0]["job"])
    runtime = process.build_runtime(launch.rank, job, founders, network)
    runtime.rendezvous, nearby = rendezvous, len(process.nearby)
    logger.info(
        "rank %d of %d, as %s: %d peers by shared memory, and %d by %s over %s",
        *(launch.rank, launch.size, launch.why, nearby),
        *(launch.size - 1 - nearby, job["backend"], devices.why),
    )
    if job["continues"] and (url := launch.store_url):
        process.follow_log(runtime, job, _open_log(url, job["name"], options), _history_of(job))
        if options.secret is not None:  # Otherwise no process could show that it may join.
            runtime.publish = lambda: _publish(url, job | {"seed": runtime.seed}, options)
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
        _require_independent_store(launch, options)
    return {
        "protocol": PROTOCOL_VERSION,
        "size": size,
        "continues": options.continues and launch.store_url is not None,  # A lone rank has none.
        "replica_size": replica_size,
        "min_ranks": options.min_ranks or 1,
        "failure_timeout": options.failure_timeout or DEFAULT_FAILURE_TIMEOUT,
        "ranks_per_machine": settings.integer("BLUEFOG_NODES_PER_MACHINE", least=1),
    }


def _require_independent_store(launch: Launch, options: Options) -> None:
    """Raise an error unless the job can go on after any of its ranks is lost."""
    advice = "Start the job with bfrun --on-failure continue, or give a rendezvous."
    if options.backend == "mpi" or (launch.has_mpi and launch.size > 1):
        raise BluefogError(
            f"{_CONTINUE} cannot run on MPI, which ends a job with any rank. {advice}"
        )
    if launch.store_url is None:
        if (options.max_ranks or launch.size) > 1:
            raise BluefogError(f"{_NEEDS_STORE}, but {launch.why}. {advice}")
        return
    with contextlib.closing(open_store(launch.store_url)) as store:
        if isinstance(store, FileStore):
            store.require_claims()
        elif isinstance(store, TcpStore):
            _require_server(store, min(_STORE_SECONDS, options.timeout or _STORE_SECONDS))
        elif isinstance(store, RedisStore) and launch.rank == 0:
            store.warn_if_it_evicts()


def _require_server(store: TcpStore, seconds: float) -> None:
    limited = StoreWithDeadline(store, time.monotonic() + seconds)
    for _ in _retries(seconds):
        try:
            limited.get("bluefog", "anything")
            return
        except ConnectionError as error:
            problem = f"none answers at {store.place} ({error})"
    raise BluefogError(
        f"{_NEEDS_STORE}, and {problem}. Start one first: bluefog store {store.place}"
    )


def _open_rendezvous(
    launch: Launch, options: Options, timeout: float
) -> tuple[Rendezvous, str, DeviceChoice]:
    """Return the rendezvous, the name of the network backend, and the devices that it will use.

    MPI is preferred if it has started the ranks, because common builds of Gloo have no RDMA.
    """
    if launch.warning is not None:
        logger.warning("bf.init: %s", launch.warning)
    chosen = options.backend if options.backend in NETWORK_BACKENDS else None
    if launch.has_mpi and not (launch.make_store and chosen):
        backend = chosen or "mpi"
        devices = _use_devices(options, backend)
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
    devices = _use_devices(options, backend)
    return StoreRendezvous(launch.make_store(), run_id, launch.rank, launch.size), backend, devices


def _meet(
    rendezvous: Rendezvous, own: PeerInfo, job: JobRecord, options: Options
) -> list[PeerInfo]:
    """Return the peer info of all founders, if they agree on the job's settings."""
    mode = "stop"
    if job["continues"]:
        digest = record_key(options.signing_key)[:8]
        secret = f"the secret {digest}…" if options.secret else "no secret"
        mode = (
            f"continue, {job['failure_timeout']:g} s, at least {job['min_ranks']} ranks, "
            f"at most {job['size']}, replicas of {job['replica_size']}, {secret}"
        )
    shared = {field: job.get(field) for field in _MUST_MATCH} | {"on_failure": mode}
    offer = own | shared | {"job": secrets.token_hex(8)}  # Rank 0's becomes the job's name.
    founders = rendezvous.exchange(offer, options.timeout or DEFAULT_TIMEOUT)
    for field, (title, advice) in _MUST_MATCH.items():
        for rank, info in enumerate(founders):
            if info.get(field) != founders[0].get(field):
                raise MismatchError(
                    f"bf.init: the {title} is {founders[0].get(field)} on rank 0, "
                    f"but {info.get(field)} on rank {rank}. {advice}"
                )
    return founders


def _expects_other_hosts(launch: Launch, options: Options) -> bool:
    """Return whether newcomers may come from hosts that have no founder."""
    if not (options.continues and options.secret) or launch.store_host in (LOOPBACK, "localhost"):
        return False
    return options.max_ranks is not None or launch.store_host is not None


def _publish(url: str, job: JobRecord, options: Options) -> None:
    with contextlib.closing(_open_log(url, job["name"], options)) as log:
        log.write_record(job)


def _join(options: Options, undo: contextlib.ExitStack) -> Runtime:
    report("initializing some")
    job = _find_job(options)
    founder = job["founders"][0]
    founders_host = founder["heartbeat"][0]
    stays_on_host = founders_host == LOOPBACK
    endpoint = 2**30 + secrets.randbits(30)  # No founder's rank is that large.
    process = Process(endpoint, undo)
    own = process.info
    if stays_on_host and own["namespace"] != founder["namespace"]:
        raise JoinError("bf.init: the job listens only on its own host. Give it --max-ranks.")
    if replica := settings.text("BLUEFOG_REPLICA"):
        name, _, place = replica.partition(":")
        own.update(replica=name, place=int(place))
    elif job["replica_size"] > 1 and options.rank is None:
        raise JoinError("bf.init: the job has replicas of several ranks, so give a rank.")
    toward = urlsplit(options.join).hostname or founders_host
    host = _use_devices(options, job["backend"]).address(stays_on_host, toward)
    network = _network_of(job, endpoint, host)
    own.update(process.listen(network, options.signing_key, stays_on_host))
    own.update(process.start_heartbeat(host, job))

    def is_alive(info: PeerInfo) -> bool:
        return answers(tuple(info["heartbeat"]), _PROBE_SECONDS)

    history, log = _history_of(job), _open_log(options.join, job["name"], options)
    undo.callback(log.close)
    for _ in _retries(2 * job["failure_timeout"] + _PROBE_SECONDS):
        if (rank := claim_rank(log, history, own, options.rank, is_alive)) is not None:
            break
    else:
        raise JoinError(f"bf.init: the job at {log.place} has not freed a rank in time")
    report(f"claimed {rank} {endpoint}")
    logger.info("rank %d of at most %d, in the job at %s", rank, job["size"], log.place)
    own["index"] = history.claims[rank]["index"]
    peers = [*(history.peers[each] for each in history.live), *history.claims.values()]
    runtime = process.build_runtime(rank, job, peers, network)
    runtime.seed = job["seed"]
    process.follow_log(runtime, job, log, history)
    return runtime


def _find_job(options: Options) -> JobRecord:
    """Return the record of the job that has this secret, if this process can work with it."""
    with contextlib.closing(_open_log(options.join, "", options)) as log:
        for _ in _retries(min(_STORE_SECONDS, options.timeout or _STORE_SECONDS)):
            has_any = log.has_any_record()
            if job := log.read_record():
                break
            if has_any:
                raise JoinError(f"bf.init: the secret is wrong for the job at {log.place}")
        else:
            raise JoinError(f"bf.init: no job that has a secret is running at {log.place}")
    if job["protocol"] != PROTOCOL_VERSION:
        raise JoinError(
            f"bf.init: the job has the protocol version {job['protocol']}, but this process has "
            f"{PROTOCOL_VERSION}. Install the job's version of bluefog_lite."
        )
    if options.backend not in ("auto", job["backend"]):
        raise JoinError(f"bf.init: the job runs on {job['backend']}, not on {options.backend}")
    if options.replica_size not in (None, job["replica_size"]):
        raise JoinError(f"bf.init: the job needs --replica-size {job['replica_size']}")
    return job


def _use_devices(options: Options, backend: str) -> DeviceChoice:
    devices = choose_devices(options.interface, options.transport, backend)
    devices.export()
    return devices


def _network_of(job: JobRecord, endpoint: int, host: str) -> NetworkBackend:
    kind = pkgutil.resolve_name(NETWORK_BACKENDS[job["backend"]])
    network: NetworkBackend = kind(endpoint, job["size"], host)
    return network


def _open_log(url: str, job_name: str, options: Options) -> MembershipLog:
    return MembershipLog(open_store(url), job_name, options.signing_key)


def _history_of(job: JobRecord) -> History:
    return History(job["size"], dict(enumerate(job["founders"])), job["replica_size"])


def _retries(seconds: float) -> Iterator[None]:
    """Yield at once, and then ten times a second until the time is up."""
    deadline = time.monotonic() + seconds
    yield
    while time.monotonic() < deadline:
        time.sleep(0.1)
        yield
