"""Sets a real rank up to go on after others are lost."""

import secrets
import time

from bluefog_lite.errors import BluefogError
from bluefog_lite.membership.detector import heartbeat_interval
from bluefog_lite.membership.heartbeat import Heartbeat
from bluefog_lite.membership.log import MembershipLog
from bluefog_lite.membership.membership import Membership
from bluefog_lite.membership.service import MembershipService
from bluefog_lite.rendezvous.base import PeerInfo, Rendezvous, StoreWithDeadline
from bluefog_lite.rendezvous.stores import open_store
from bluefog_lite.runtime.context import Context
from bluefog_lite.runtime.launchers import Launch
from bluefog_lite.runtime.settings import DEFAULT_FAILURE_TIMEOUT, Options
from bluefog_lite.runtime.supervision import report

_MODE = 'bf.init: on_failure="continue"'
_CURE = "Start the job with bfrun --on-failure continue, or give a rendezvous."
_SERVER_SECONDS = 10.0


def failure_card(options: Options) -> PeerInfo:
    """What all ranks must have alike."""
    if options.on_failure != "continue":
        return {"on_failure": "stop"}
    timeout = options.failure_timeout or DEFAULT_FAILURE_TIMEOUT
    return {"on_failure": f"continue, {timeout:g} s, at least {options.min_ranks or 1} ranks"}


def require_survivable(launch: Launch, options: Options) -> None:
    if (options.min_ranks or 1) > launch.size:
        raise ValueError(f"min_ranks is {options.min_ranks}, but the job has {launch.size} ranks")
    if options.backend == "mpi" or (launch.has_mpi and launch.size > 1):
        raise BluefogError(f"{_MODE} cannot run on MPI, which ends a job with any rank. {_CURE}")
    if launch.size > 1 and launch.store_url is None:
        raise BluefogError(f"{_MODE} needs a store that no rank hosts, but {launch.why}. {_CURE}")
    if launch.size > 1 and launch.store_url and launch.store_url.startswith("tcp:"):
        _await_server(launch.store_url, min(_SERVER_SECONDS, options.timeout or _SERVER_SECONDS))


def _await_server(url: str, seconds: float) -> None:
    board = StoreWithDeadline(open_store(url), time.monotonic() + seconds)
    while True:
        try:
            board.get("bluefog", "anything")
            return
        except ConnectionError as error:
            if time.monotonic() >= board.deadline:
                raise BluefogError(
                    f"{_MODE} needs a store that no rank hosts, and none answers at {url} "
                    f"({error}). Start one first: bluefog store {url}"
                ) from None
        time.sleep(0.1)


def start_membership(
    context: Context, meeting: Rendezvous, store: str, host: str, options: Options, timeout: float
) -> None:
    failure_timeout = options.failure_timeout or DEFAULT_FAILURE_TIMEOUT
    pulse = Heartbeat(host, heartbeat_interval(failure_timeout))
    try:
        cards = meeting.exchange({"pulse": pulse.address, "job": secrets.token_hex(8)}, timeout)
        ledger = MembershipLog(open_store(store), cards[0]["job"])
        try:
            membership = Membership(context.progress, context.members, ledger, options)
        except ConnectionError as error:
            raise BluefogError(f"{_MODE} cannot reach its store {ledger.place}: {error}") from None
    except BaseException:
        pulse.stop()
        raise
    context.membership = membership
    context.membership_service = MembershipService(
        membership, pulse, [card["pulse"] for card in cards], report
    )
