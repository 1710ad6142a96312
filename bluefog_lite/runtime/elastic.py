"""Makes the runtime of a real process in an *elastic* job, which others may join while it runs.

The *founders* start the job with an ordinary rendezvous, and then put a signed record of it in the
store. A *newcomer* finds that record by the job's secret, and claims a rank in the membership log.
Each process listens on both transports, since a later peer may come from any host.
"""

import contextlib
import logging
import secrets
import time
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

from bluefog_lite.backends.nccl.setup import Gpus
from bluefog_lite.compute.mixing import Mixer
from bluefog_lite.compute.pool import Pool
from bluefog_lite.engine.diagnosis.stalls import DEFAULT_TIMEOUT
from bluefog_lite.engine.engine import Engine
from bluefog_lite.engine.wire.frames import PROTOCOL_VERSION
from bluefog_lite.errors import JoinError
from bluefog_lite.group.view import Machines
from bluefog_lite.membership.detector import heartbeat_interval
from bluefog_lite.membership.heartbeat import Heartbeat, answers
from bluefog_lite.membership.log import History, MembershipLog, StoreError
from bluefog_lite.membership.membership import Membership
from bluefog_lite.membership.newcomers import claim_rank
from bluefog_lite.membership.service import MembershipService
from bluefog_lite.rendezvous.protocol import PeerInfo, StoreRendezvous
from bluefog_lite.rendezvous.stores import open_store
from bluefog_lite.runtime import bootstrap, settings
from bluefog_lite.runtime.discovery.hardware import choose_devices, gloo_address
from bluefog_lite.runtime.discovery.launchers import find_launch
from bluefog_lite.runtime.network import GlooNetwork
from bluefog_lite.runtime.settings import DEFAULT_FAILURE_TIMEOUT, Options
from bluefog_lite.runtime.state import Runtime
from bluefog_lite.runtime.supervision import report
from bluefog_lite.transport.base import Router

logger = logging.getLogger(__name__)

_RECORD_SECONDS = 10.0  # The job may be starting at this very moment.
_PROBE_SECONDS = 3.0
_RETRY_SECONDS = 0.1
_LOOPBACK = "127.0.0.1"

Record = dict[str, Any]


def join_elastic_job(options: Options) -> Runtime:
    """Start an elastic job together with the other founders, or join one that is running."""
    if options.backend not in ("auto", "gloo"):
        raise ValueError(f"a job that others may join runs on gloo, not on {options.backend}")
    with contextlib.ExitStack() as undo:
        try:
            runtime = _join_late(options, undo) if options.join else _found(options, undo)
        except StoreError as error:
            raise JoinError(f"bf.init: the job's store cannot be reached: {error}") from None
        undo.pop_all()
    return runtime


def _found(options: Options, undo: contextlib.ExitStack) -> Runtime:
    launch, timeout = find_launch(options), options.timeout or DEFAULT_TIMEOUT
    bootstrap.require_independent_store(launch, options)
    size, replica_size = options.max_ranks or launch.size, options.replica_size or 1
    if (url := launch.store_url) is None:
        raise ValueError("a job that others may join needs a rendezvous, or bfrun")
    if size < launch.size:
        raise ValueError(f"max_ranks is {size}, but the job starts with {launch.size} ranks")
    if size % replica_size or launch.size % replica_size:
        raise ValueError(f"the numbers of ranks must be multiples of {replica_size=}")
    report("joining all")
    record: Record = {
        "protocol": PROTOCOL_VERSION,
        "size": size,
        "replica_size": replica_size,
        "min_ranks": options.min_ranks or 1,
        "failure_timeout": options.failure_timeout or DEFAULT_FAILURE_TIMEOUT,
        "ranks_per_machine": settings.integer("BLUEFOG_NODES_PER_MACHINE", least=1),
    }
    log = MembershipLog(open_store(url), "", options.secret.encode())
    mode = bootstrap.describe_on_failure(options)
    mode += f", at most {size}, replicas of {replica_size}, the secret {log.record_key[:8]}…"
    own = bootstrap.describe_process() | {"backend": "gloo", "on_failure": mode}
    own |= {"ranks_per_machine": record["ranks_per_machine"], "job": secrets.token_hex(8)}
    run_id = options.run_id or launch.run_id
    rendezvous = StoreRendezvous(open_store(url), run_id, launch.rank, launch.size)
    peers = rendezvous.exchange(own, timeout)
    bootstrap.require_matching(peers)
    is_one_host = len({info["network"] for info in peers}) == 1
    # Unless it reserves ranks, a job that has its store in a folder expects no other host.
    is_hidden = options.max_ranks is None and launch.store_host is None
    stays_local = is_one_host and (is_hidden or launch.store_host in (_LOOPBACK, "localhost"))
    process = _Process(launch.rank, record, options, stays_local, launch.store_host, undo)
    same_host = sum(info["host"] == own["host"] for info in peers[: launch.rank])
    record["founders"] = rendezvous.exchange(process.info | {"index": same_host}, timeout)
    record["job"] = peers[0]["job"]
    runtime = process.start(launch.rank, record, _history_of(record), url)
    runtime.rendezvous = rendezvous

    def publish() -> None:
        log.write_record(record | {"seed": runtime.seed})
        log.close()

    runtime.publish = publish
    return runtime


def _join_late(options: Options, undo: contextlib.ExitStack) -> Runtime:
    url, secret = options.join, options.secret.encode()
    report("joining some")
    record = _find_record(MembershipLog(open_store(url), "", secret), options)
    founder = record["founders"][0]
    is_local = founder["heartbeat"][0] == _LOOPBACK
    toward = urlsplit(url).hostname or founder["heartbeat"][0]
    endpoint = 2**30 + secrets.randbits(30)  # No founder's rank is that large.
    process = _Process(endpoint, record, options, is_local, toward, undo)
    if is_local and process.info["network"] != founder["network"]:
        raise JoinError("bf.init: the job listens only on its own host. Give it --max-ranks.")
    own = process.info
    if replica := settings.text("BLUEFOG_REPLICA"):
        name, _, place = replica.partition(":")
        own = own | {"replica": name, "place": int(place)}
    elif record["replica_size"] > 1 and options.rank is None:
        raise JoinError("bf.init: the job has replicas of several ranks, so give a rank.")

    def is_alive(info: PeerInfo) -> bool:
        return answers(tuple(info["heartbeat"]), _PROBE_SECONDS)

    history, log = _history_of(record), MembershipLog(open_store(url), record["job"], secret)
    with contextlib.closing(log):
        for _ in _retries(2 * record["failure_timeout"] + _PROBE_SECONDS):
            if (rank := claim_rank(log, history, own, options.rank, is_alive)) is not None:
                break
        else:
            raise JoinError(f"bf.init: the job at {log.place} has not freed a rank in time")
    report(f"claimed {rank} {endpoint}")
    runtime = process.start(rank, record, history, url)
    runtime.seed = record["seed"]
    return runtime


def _find_record(log: MembershipLog, options: Options) -> Record:
    """Return the record of the job that has this secret, if this process can work with it."""
    with contextlib.closing(log):
        for _ in _retries(min(_RECORD_SECONDS, options.timeout or _RECORD_SECONDS)):
            has_any = log.has_any_record()
            if record := log.read_record():
                break
            if has_any:
                raise JoinError(f"bf.init: the secret is wrong for the job at {log.place}")
        else:
            raise JoinError(f"bf.init: no job that others may join is running at {log.place}")
    if record["protocol"] != PROTOCOL_VERSION:
        raise JoinError(
            f"bf.init: the job has the protocol version {record['protocol']}, but this process has "
            f"{PROTOCOL_VERSION}. Install the job's version of bluefog_lite."
        )
    if options.replica_size not in (None, record["replica_size"]):
        raise JoinError(f"bf.init: the job needs --replica-size {record['replica_size']}")
    return record


def _retries(seconds: float) -> Iterator[None]:
    deadline = time.monotonic() + seconds
    yield
    while time.monotonic() < deadline:
        time.sleep(_RETRY_SECONDS)
        yield


def _history_of(record: Record) -> History:
    return History(record["size"], dict(enumerate(record["founders"])), record["replica_size"])


class _Process:
    """This process's listeners, and the addresses of its peers, which it learns over time.

    Attributes:
        info: What the peers must know to reach this process.
    """

    def __init__(
        self,
        endpoint: int,
        record: Record,
        options: Options,
        stays_local: bool,
        toward: str | None,
        undo: contextlib.ExitStack,
    ) -> None:
        devices = choose_devices(options.interface, options.transport, "gloo")
        devices.export()
        host, self._secret = gloo_address(devices, stays_local, toward), options.secret.encode()
        shares_memory = settings.switch("BLUEFOG_SHARED_MEMORY", default=True)
        self._local = local = bootstrap.listen_locally(endpoint) if shares_memory else None
        if local is not None:
            undo.callback(local.close)
        self._network = GlooNetwork(endpoint, record["size"], host)
        self._network.has_allreduce = False
        undo.callback(self._network.abort)
        self._remote = self._network.listen(self._secret)
        self._heartbeat = Heartbeat(host, heartbeat_interval(record["failure_timeout"]))
        undo.callback(self._heartbeat.stop)
        self.info = info = bootstrap.describe_process()
        info.update(endpoint=endpoint, machine=f"{info['host']} {info['network']}")
        info.update(address=local and local.address, gloo=self._remote.address)
        info.update(heartbeat=self._heartbeat.address)
        self._nearby: dict[int, str] = {}
        self._heartbeats: dict[int, tuple[str, int]] = {}

    def start(self, rank: int, record: Record, history: History, url: str) -> Runtime:
        """Build the runtime, and start to follow the membership log."""
        own, local, size, founders = self.info, self._local, record["size"], record["founders"]
        peers = [*(history.peers[each] for each in history.live), *history.claims.values()]
        for info in peers:
            self._learn(info)
        cores = bootstrap.cores_per_rank(own, peers)
        if local is not None:
            local.expects_newcomers = True
            local.set_peers(self._nearby, own["rings"], bootstrap.spin_seconds(cores))
        if own["heartbeat"][0] != _LOOPBACK:
            self._remote.pieces_in_flight *= 4  # A real network has more latency to hide.
        router = Router(self._remote, local, self._nearby)
        router.assign({})  # No frame may be read before it is known which rank has sent it.
        pool, mixer = Pool(local.file if local else None), Mixer(max(1, int(cores)))
        engine = Engine(rank, size, router, pool, mixer)
        # Each reserved rank counts as a machine, so that every newcomer can bring one.
        hosts = [*(info["machine"] for info in founders), *range(len(founders), size)]
        index = history.claims.get(rank, history.peers.get(rank, {}))["index"]
        gpus = Gpus.from_peers(0, founders)  # All ranks must start from the same obstacle.
        gpus.index = index
        runtime = Runtime(engine, self._network, Machines(hosts, record["ranks_per_machine"]), gpus)
        log = MembershipLog(open_store(url), record["job"], self._secret)
        limits = record["min_ranks"], record["failure_timeout"]
        membership = Membership(engine, log, *limits, history)
        membership.on_newcomer = self._learn
        runtime.world.follow(membership)
        runtime.membership_service = MembershipService(
            membership, self._heartbeat, self._heartbeats, own["endpoint"], report
        )
        logger.info("rank %d of at most %d, in the job at %s", rank, size, log.place)
        return runtime

    def _learn(self, info: PeerInfo) -> None:
        own, endpoint = self.info, info["endpoint"]
        self._remote.addresses[endpoint] = info["gloo"]
        self._heartbeats[endpoint] = info["heartbeat"]
        is_near = bootstrap.can_share(own, info) and own["rings"] == info["rings"]
        if is_near and endpoint != own["endpoint"]:
            self._nearby[endpoint] = info["address"]
