"""All the state of one rank. A process has one context, and each simulated rank has its own."""

import secrets
import threading
import weakref
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from types import TracebackType
from typing import Any

from bluefog_lite.engine.engine import Engine
from bluefog_lite.engine.failure import Failure
from bluefog_lite.engine.frames import shorten
from bluefog_lite.engine.handle import Handle
from bluefog_lite.engine.link import PendingSend
from bluefog_lite.engine.progress import Progress
from bluefog_lite.engine.task import Task
from bluefog_lite.engine.timeline import Timeline
from bluefog_lite.engine.windows.requests import Requests
from bluefog_lite.engine.windows.window import Window
from bluefog_lite.errors import BluefogError
from bluefog_lite.membership.membership import Membership
from bluefog_lite.membership.service import MembershipService
from bluefog_lite.membership.view import View
from bluefog_lite.rendezvous.base import Rendezvous
from bluefog_lite.runtime.gpus import Gpus
from bluefog_lite.runtime.job import NetworkBackend
from bluefog_lite.runtime.machines import Machines
from bluefog_lite.runtime.topologies import Topology
from bluefog_lite.topology import named


class NotInitializedError(BluefogError, ValueError):
    """Also a ValueError, as Bluefog raised."""


class Context:
    topology: Topology

    def __init__(
        self,
        job: NetworkBackend,
        engine: Engine,
        progress: Progress,
        machines: Machines,
        gpus: Gpus,
    ) -> None:
        self.rank = engine.rank
        self.size = engine.size
        self.job = job
        self.engine = engine
        self.progress = progress
        self.set_machines(machines)
        self.gpus = gpus
        self.membership: Membership | None = None  # if the job goes on after a rank is lost
        self.membership_service: MembershipService | None = None
        self.loss_callbacks: list[Callable[[list[int]], object]] = []
        self.topologies_seen: set[str] = set()
        self.meeting: Rendezvous | None = None
        self.seed = secrets.randbits(32)
        self.has_called_init = False
        self.native_turn = threading.Lock()  # the library's own collectives have no names
        self.optimizers_made = 0
        self.optimizers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.join: Any = None  # for the optimizers
        self.is_averaging = False  # inside `bf.averaged`
        self.requests = Requests(progress)
        self.windows: dict[str, Any] = {}  # the user's, by name
        self.orphaned_windows: list[Window] = []  # of optimizers that are gone
        self.windows_carry_p = False
        self.timeline: Timeline | None = None
        self.skips_negotiation = False

    def set_machines(self, machines: Machines) -> None:
        self.machines = machines
        self.machine_topology: Topology | None = None
        self.members = View.everyone(self.rank, machines)  # as far as the script has been told

    def members_of_next(self, key: str) -> View:
        """Those of the next call under this key. All survivors see a change in the same call."""
        if self.membership is None:
            return self.members
        while self.tell_of(members := self.membership.members_of_next(key)):
            pass  # a callback may have made that call
        return members

    def tell_of(self, members: View) -> bool:
        """Returns whether they were news."""
        if members.epoch <= self.members.epoch:
            return False
        lost, self.members = set(self.members.ranks).difference(members.ranks), members
        for callback in list(self.loss_callbacks):
            callback(sorted(lost))
        return True


class Slot:
    """Holds a rank's context between `init` and `shutdown`."""

    def __init__(self, join: Callable[[], Context] | None = None) -> None:
        self.context: Context | None = None
        self.join = join  # in place of joining the process's real job
        self.timeline: Timeline | None = None  # it goes on after a new `init`
        self.why_empty = "call bf.init() first"


SETTING_UP = "of the set-up"  # such calls are counted apart, so that a stray one shifts no data

process_slot = Slot()
slot: ContextVar[Slot] = ContextVar("bluefog_slot", default=process_slot)


def current() -> Context:
    context = slot.get().context
    if context is None:
        raise NotInitializedError(f"bluefog_lite is not initialized: {slot.get().why_empty}")
    return context


def _job_seed() -> int:
    context = slot.get().context
    return 0 if context is None else context.seed


named.default_seed = _job_seed


class Call:
    """One call of an operation, as a `with` block. It uses up its count even if it raises."""

    __slots__ = ("context", "key", "members", "started")

    def __init__(self, name: str | None = None, among: str = "") -> None:
        """Calls are counted by their name, and apart from all others if `among` is given."""
        self.context = context = current()
        self.started = False
        self.key = among
        if isinstance(name, str):
            self.key = f"{shorten(repr(str(name)))} {among}".rstrip()
        elif name is not None:
            raise TypeError(f"name must be a string or None, not {type(name).__name__}")
        self.members = context.members_of_next(self.key) if context.membership else context.members

    def __enter__(self) -> "Call":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        if error is not None:
            engine = self.context.engine
            failure = Failure.raised(engine.rank, error)
            with engine.lock:
                if engine.recovery is not None:
                    engine.recovery.mind_interrupt()
                if not self.started:
                    engine.forfeit(self.key, failure)
                elif operation := engine.active.get((self.key, engine.counts.get(self.key, 0))):
                    operation.abandon(failure)  # an interrupt came before the wait could see it

    def start(
        self, task: Task, blocking: bool, lent: Sequence[PendingSend] | None = None
    ) -> Handle[Any]:
        """`blocking` promises that the caller waits for the handle next."""
        engine, progress = self.context.engine, self.context.progress
        with engine.lock:
            if self.context.membership is not None:
                self.context.membership.raise_if_stopped()
            self.started = True
            operation = engine.start(self.key, task, lent)
        if not blocking:
            progress.hand_over()
        return Handle(progress, operation)
