"""Brings a real process into a job that is already running.

The newcomer finds the job's record by the secret, and claims a rank in the membership log. A
founder that is started again with its old settings, as by systemd, becomes a newcomer too.
"""

import contextlib
import logging
import secrets
import time
from collections.abc import Iterator
from urllib.parse import urlsplit

from bluefog_lite.engine.wire.frames import PROTOCOL_VERSION
from bluefog_lite.errors import JOB_HAS_ENDED, JoinError
from bluefog_lite.membership.heartbeat import Heartbeats
from bluefog_lite.membership.log import History, MembershipLog, StoreError
from bluefog_lite.membership.newcomers import claim_rank
from bluefog_lite.net.addresses import LOOPBACK, HubAddress
from bluefog_lite.net.credentials import credentials_for
from bluefog_lite.net.peer import Card
from bluefog_lite.rendezvous.hub_store import HubStore
from bluefog_lite.rendezvous.stores import Store, open_store
from bluefog_lite.runtime import settings
from bluefog_lite.runtime.discovery.hardware import DeviceChoice, choose_devices
from bluefog_lite.runtime.network import NetworkOptions, TlsNetwork
from bluefog_lite.runtime.process import JobRecord, Process
from bluefog_lite.runtime.settings import Options
from bluefog_lite.runtime.state import Runtime
from bluefog_lite.runtime.supervision import report
from bluefog_lite.transport.tls import TlsTransport

logger = logging.getLogger(__name__)

_STORE_SECONDS = 10.0  # The store, or the job, may be starting at this very moment.
_LOOK_EVERY_SECONDS = 1.0
_FIRST_PROBE_PAUSE = 10.0
_ENDED_OR_NOT_BEGUN = f"Perhaps {JOB_HAS_ENDED}, or has not begun."
_REACH_ADVICE = "Check that it runs, and that its port is open and forwarded."


def join(options: Options, undo: contextlib.ExitStack) -> Runtime:
    report("initializing some")
    job = _find_job(options)
    founder = job["founders"][0]
    founders_host = Card(*founder["remote"]).host
    stays_on_host = founders_host == LOOPBACK
    process = Process(endpoint := _new_endpoint(), undo)
    own = process.info
    if stays_on_host and own["namespace"] != founder["namespace"]:
        raise JoinError("bf.init: the job listens only on its own host. Give it --max-ranks.")
    if replica := settings.text("BLUEFOG_REPLICA"):
        name, _, place = replica.partition(":")
        own.update(replica=name, place=int(place))
    elif job["replica_size"] > 1 and options.rank is None:
        raise JoinError("bf.init: the job has replicas of several ranks, so give a rank.")
    toward = urlsplit(options.join).hostname or founders_host
    host = use_devices(options, "tls").address(stays_on_host, toward)
    hub, _ = find_hub(options.join, options)
    timing = job["failure_timeout"], True
    network = TlsNetwork(NetworkOptions(endpoint, job["size"], host, options.secret, hub, *timing))
    own.update(process.listen(network, stays_on_host, options.always_encrypts))

    history, log = history_of(job), open_log(options.join, job["name"], options)
    log.record = job
    undo.callback(log.close)
    for _ in _retries(2 * job["failure_timeout"] + _STORE_SECONDS):
        try:
            rank = claim_rank(log, history, own, options.rank, process.heartbeats.any_answers)
        except JoinError:
            if process.heartbeats.has_met_silence:
                report("may_retry")
            raise
        if rank is not None:
            break
    else:
        raise JoinError(f"bf.init: the job at {log.place} has not freed a rank in time")
    report(f"claimed {rank} {endpoint}")
    where = f"rank {rank} of at most {job['size']}, in the job at {log.place}"
    logger.info("%s: other hosts by tls (encrypted)", where)
    own["index"] = history.claims[rank]["index"]
    peers = [*(history.peers[each] for each in history.live), *history.claims.values()]
    runtime = process.build_runtime(rank, job, peers, network)
    runtime.seed = job["seed"]
    process.follow_log(runtime, job, log, history, options.join, options.secret)
    return runtime


def _find_job(options: Options) -> JobRecord:
    """Return the record of the job that has this secret, if this process can work with it."""
    with contextlib.closing(open_log(options.join, "", options)) as log:
        for _ in _retries(min(_STORE_SECONDS, options.timeout or _STORE_SECONDS)):
            try:
                has_any, job = log.has_any_record(), log.read_record()
            except StoreError as error:
                if isinstance(error.__cause__, JoinError):
                    raise error.__cause__ from None
                problem = f"the job at {log.place} cannot be reached: {error}. {_REACH_ADVICE}"
                if not (is_silent := "refused" not in str(error)):
                    problem += f" {_ENDED_OR_NOT_BEGUN}"
                continue
            if job:
                break
            if has_any:
                raise JoinError(f"bf.init: the secret is wrong for the job at {log.place}")
            problem = f"no job that has a secret is running at {log.place}. {_ENDED_OR_NOT_BEGUN}"
            is_silent = False
        else:
            if is_silent:
                report("may_retry")
            raise JoinError(f"bf.init: {problem}")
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


class JobIsRunningError(Exception):
    """This process was started as a founder, but its job has begun long ago."""

    def __init__(self, url: str, rank: int) -> None:
        self.url, self.rank = url, rank


class RunningJobFinder:
    """Looks for a running job with this secret, while a process waits for the other founders.

    It looks more than once, because the ranks may be about to restore a store that is empty.
    """

    def __init__(self, url: str, rank: int, run_id: str, options: Options) -> None:
        self._url, self._rank, self._run_id, self._options = url, rank, run_id, options
        self._next_look = self._next_probe = 0.0
        self._pause = _FIRST_PROBE_PAUSE

    def __call__(self, store: Store) -> None:
        """Raise `JobIsRunningError` for this process's own job, and `JoinError` for another."""
        if time.monotonic() < self._next_look:
            return
        try:
            job = MembershipLog(store, "", self._options.signing_key).read_record()
            is_running = job is not None and self._runs(job, store)
        except StoreError as error:
            raise error.__cause__ or error from None
        self._next_look = time.monotonic() + _LOOK_EVERY_SECONDS
        if job is None or not is_running:
            return
        if job["run_id"] == self._run_id:
            raise JobIsRunningError(self._url, self._rank)
        raise JoinError(
            f"bf.init: a job with this secret is already running at {store.place}. "
            "Give the new job another secret, or add ranks to that one with --join."
        )

    def _runs(self, job: JobRecord, store: Store) -> bool:
        """A job that does not answer has most likely crashed, so it is asked ever more rarely."""
        if job["protocol"] != PROTOCOL_VERSION or time.monotonic() < self._next_probe:
            return False
        log, history = MembershipLog(store, job["name"], self._options.signing_key), history_of(job)
        while entry := log.read(history.length):
            history.apply(entry)
        if history.has_ended:
            return False
        hub, _ = find_hub(self._url, self._options)
        credentials = credentials_for(self._options.secret)
        with contextlib.closing(TlsTransport(_new_endpoint(), LOOPBACK, credentials, hub)) as probe:
            answers = Heartbeats(probe).any_answers(history.peers[rank] for rank in history.live)
        self._next_probe, self._pause = time.monotonic() + self._pause, 2 * self._pause
        return answers


def find_hub(url: str | None, options: Options) -> tuple[HubAddress | None, bool]:
    """Return the hub's address if the store is one, and whether a host of the job runs it."""
    if url is None or not url.startswith("tcp://"):
        return None, False
    with contextlib.closing(open_store(url, secret=options.secret)) as store:
        assert isinstance(store, HubStore)
        for _ in _retries(_STORE_SECONDS):
            try:
                address, is_independent = store.find_hub()
                return address, not is_independent
            except ConnectionError as error:
                problem = error
    raise StoreError(str(problem))


def use_devices(options: Options, backend: str) -> DeviceChoice:
    devices = choose_devices(options.interface, options.transport, backend)
    devices.export()
    return devices


def open_log(url: str, job_name: str, options: Options) -> MembershipLog:
    return MembershipLog(open_store(url, secret=options.secret), job_name, options.signing_key)


def history_of(job: JobRecord) -> History:
    return History(job["size"], dict(enumerate(job["founders"])), job["replica_size"])


def _new_endpoint() -> int:
    return 2**30 + secrets.randbits(30)  # No founder's rank is that large.


def _retries(seconds: float) -> Iterator[None]:
    """Yield at once, and then ten times a second until the time is up."""
    deadline = time.monotonic() + seconds
    yield
    while time.monotonic() < deadline:
        time.sleep(0.1)
        yield
