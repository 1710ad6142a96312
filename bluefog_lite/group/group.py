"""`Group`, which holds all that a set of ranks shares, and `Call`, which is one call in a group."""

from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from types import TracebackType
from typing import Any
from weakref import WeakSet

import torch

from bluefog_lite.engine.engine import Engine
from bluefog_lite.engine.fast.path import FastPath, Peers
from bluefog_lite.engine.handle import Handle
from bluefog_lite.engine.task import Deadline, Task
from bluefog_lite.engine.wire.frames import ALONE, OpKey, shorten
from bluefog_lite.engine.wire.link import PendingSend
from bluefog_lite.errors import BluefogError, JoinError
from bluefog_lite.group.topology import Topology, TopologyLike
from bluefog_lite.group.view import Machines, View
from bluefog_lite.group.weights import NO_WEIGHTS, Mixing, Weights, mixing_for
from bluefog_lite.membership.membership import Membership

SETUP = "of the set-up"  # The scope of calls such as `set_topology`, which carry no tensors.

Signature = tuple[object, ...]
AllgatherBytes = Callable[[bytes], list[bytes]]


class Group:
    """A set of ranks that communicate among themselves, with their own topology.

    `new_group` returns a group, so you do not construct one yourself. Pass it to an operation or
    an optimizer as ``group=``.

    Attributes:
        ranks: The rank in the whole job of each member. Rank i of the group is ``ranks[i]``.

    Example:
        >>> def main():
        ...     group = bf.new_group([0, 2] if bf.rank() in (0, 2) else [1, 3])
        ...     return group.ranks[bf.rank(group)] == bf.rank(), list(group.ranks)
        >>> bf.simulate(main, 4)
        [(True, [0, 2]), (True, [1, 3]), (True, [0, 2]), (True, [1, 3])]
    """

    def __init__(
        self,
        group_id: str,
        ranks: Sequence[int],
        engine: Engine,
        machines: Machines,
        membership: Membership | None = None,
    ) -> None:
        self.id = group_id  # This is part of the id of each operation. It is empty for the world.
        self.ranks = ranks
        self.size = len(ranks)
        self.rank = ranks.index(engine.rank) if engine.rank in ranks else -1
        self.engine = engine
        self.membership = membership  # This is None unless the job goes on after a rank is lost.
        self.subgroups_made = self.optimizers_made = 0  # Counters that yield ids on all ranks.
        self.loss_callbacks: list[Callable[[list[int]], object]] = []
        self.join_callbacks: list[Callable[[list[int]], object]] = []
        self.subgroups: WeakSet[Group] = WeakSet()  # Only the world has any.
        self.checked_topologies: set[str] = set()  # Summaries of those checked for flaws.
        # A newcomer runs these calls once it can ask the job what "auto" has stood for. The key is
        # True for the topology between machines.
        self.postponed_topologies: dict[bool, Callable[[], object]] = {}
        # The in-place sum of MPI or Gloo. Only the world can have one.
        self.native_allreduce: Callable[[torch.Tensor, AllgatherBytes], None] | None = None
        self.set_machines(machines)

    def __repr__(self) -> str:
        return f"<bluefog_lite.Group of the ranks {list(self.ranks)}>"

    def __deepcopy__(self, memo: object) -> "Group":
        return self  # A copy of a model that holds a group must communicate in the same group.

    @property
    def is_alone(self) -> bool:
        """Whether this rank is a newcomer that has not come to its first training pass."""
        return self.view.epoch == ALONE

    @cached_property
    def topology(self) -> Topology:
        """The topology between the ranks. `set_topology` replaces this default."""
        return self.make_topology(None)

    @cached_property
    def machine_topology(self) -> Topology:
        """The topology between the machines. `set_machine_topology` replaces this default."""
        return self.make_topology(None, of_machines=True)

    def make_topology(
        self, given: TopologyLike, is_weighted: bool = False, of_machines: bool = False
    ) -> Topology:
        """Build a topology for the ranks or the machines of this group, without setting it."""
        nodes = (len(self.machines.members), "machines") if of_machines else (self.size, "ranks")
        return Topology(given, is_weighted, *nodes, owner="group" if self.id else "job")

    def set_machines(self, machines: Machines) -> None:
        """Set the machines at the start of the job, and with them the first view."""
        self.machines, self._machines_by_moves = machines, [machines]
        self.full_view = self._full_view_after(0)
        self.view = self.full_view  # The latest view that the user's script has been told of.
        self._views = {0: self.full_view}
        self.fast_paths: dict[Peers, FastPath | None] = {}
        self.shortcuts: dict[Any, Any] = {}  # `backends/host/one_step.py` fills both.
        vars(self).pop("machine_topology", None)  # The default is made anew for these machines.
        if (membership := self.membership) is not None:
            founders = set(membership.history.views[0])
            self.view = self._views[0] = self.view.restricted_to(founders, 0)
            if membership.is_alone:
                self.full_view = self._full_view_after(len(membership.history.moves))
                self.view = self.full_view.restricted_to([self.engine.rank], ALONE)

    def follow(self, membership: Membership) -> None:
        """Take the views from a membership."""
        self.membership = membership
        self.set_machines(self.machines)

    def latest_machines(self) -> Machines:
        return self._machines_by_moves[-1]

    def _full_view_after(self, moves: int) -> View:
        """Return the view of all ranks, once so many newcomers have come to their hosts."""
        machines = self._machines_by_moves
        while len(machines) <= moves:
            assert self.membership is not None
            move = self.membership.history.moves[len(machines) - 1]
            machines.append(machines[-1].after_move(*move))
        return View.full(self.engine.rank, self.ranks, machines[moves])

    def live_view(self) -> View:
        """Return `view`, except that a newcomer that is still alone gets the view of the job."""
        if self.membership is not None and self.membership.is_alone and self.membership.is_member:
            return self.view_in(self.membership.admitted_in)
        return self.view

    def view_in(self, epoch: int) -> View:
        """Return the view of an epoch. It is the same object until the group's own ranks change."""
        while (new := len(self._views)) <= epoch:
            assert self.membership is not None
            last, history = self._views[new - 1], self.membership.history
            everyone = self._full_view_after(history.moves_before[new])
            view = everyone.restricted_to(set(history.views[new]), new)
            self._views.setdefault(new, last if view.ranks == tuple(last.ranks) else view)
        return self._views[epoch]

    def view_of_next(self, key: OpKey) -> View:
        """Return the view of the next call under a key. All ranks get the same answer."""
        if self.membership is None:
            return self.view
        if self.membership.forbids_calls:
            raise BluefogError(
                "a callback cannot communicate while ranks join. Use bf.register_state to give "
                "them values, or set a flag and communicate in the training loop."
            )
        while self.announce(view := self.view_in(self.membership.recovery.epoch_of_next(key))):
            pass  # A callback may have made that call itself, so look again.
        return view

    def announce(self, view: View) -> bool:
        """Adopt a view and run the callbacks for its changes. Return False if it is not newer."""
        if view.epoch <= self.view.epoch:
            return False
        assert self.membership is not None
        old, new, was_alone = set(self.view.ranks), set(view.ranks), self.is_alone
        self.full_view = self._full_view_after(self.membership.history.moves_before[view.epoch])
        self.view = view
        for ranks, callbacks in (old - new, self.loss_callbacks), (new - old, self.join_callbacks):
            if ranks and not was_alone:
                for callback in list(callbacks):
                    callback(sorted(ranks))
        return True


class Call:
    """One call of an operation in a group. Use it as a `with` block around all that can fail.

    Ranks match their calls by counting them. If the block raises an exception, the call still uses
    up its count, and the peers get an error instead of waiting.

    Args:
        name: The user's name for the call. Calls with different names are counted separately.
        scope: Separates the library's own calls from the user's, in the same way as a name.
        blocking: Whether the caller waits for the result before it returns to the user.

    Attributes:
        may_run_ahead: Whether a result on a GPU may be handed out before its transfer has ended.
        is_followed: Whether another such collective starts before anyone waits for this one.
        signature: If set, the operation's name and arguments, by which a later call can repeat it.
    """

    __slots__ = (
        *("blocking", "deadline", "engine", "group", "has_started", "is_followed", "key"),
        *("may_run_ahead", "signature", "view"),
    )

    def __init__(
        self, group: Group, name: str | None = None, scope: str = "", blocking: bool = True
    ) -> None:
        if name is not None and not isinstance(name, str):
            raise TypeError(f"name must be a string or None, not {type(name).__name__}")
        self.group = group
        self.engine = group.engine
        self.blocking = blocking
        self.has_started = False  # Whether the call has used up its count.
        self.may_run_ahead = self.is_followed = False
        # If set, the call's neighbor exchange may go on without late peers.
        self.deadline: Deadline | None = None
        self.signature: Signature | None = None
        self.key, self.view = key_of(group.id, name, scope), group.view
        if group.membership is not None and group.membership.is_alone:
            self.key = self.key.in_epoch(ALONE)
        elif group.membership is not None:
            self.view = group.view_of_next(self.key)

    @property
    def may_be_retried(self) -> bool:
        """Whether a collective in this call is repeated if a rank is lost."""
        return self.group.membership is not None and self.key.epoch != ALONE

    def require_peers(self) -> None:
        """Refuse a call that makes no sense on a newcomer that is still alone."""
        if self.key.epoch == ALONE:
            raise JoinError(
                f"rank {self.engine.rank} has joined late, so it can reach other ranks only from "
                "the first training pass of its DistributedOptimizer on. Until then, skip this "
                "call if bf.joined_late(), and pass on any values with bf.register_state."
            )

    def __enter__(self) -> "Call":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        if error is not None:
            self.engine.fail_call(self.key, error, self.has_started)

    def mixing(
        self, round: int | None, weights: Weights = NO_WEIGHTS, topology: Topology | None = None
    ) -> Mixing:
        """Return this rank's peers and weights in a round, by default on the group's topology."""
        group = self.group
        if self.key.epoch:
            self.require_peers()
        topology = (topology or group.topology).over(self.view.ranks)
        return mixing_for(topology, group.rank, round, weights, group.ranks if group.id else None)

    def start(self, task: Task, sent: Sequence[PendingSend] | None = None) -> Handle[Any]:
        """Start the task of this call. `sent` lists sends that the fast path already made."""
        self.has_started, task.deadline = True, self.deadline
        return Handle(self.engine.progress, self.engine.start(self.key, task, sent))

    def start_attempts(self, attempt: Callable[[int], Task]) -> Handle[Any]:
        """Start a collective that may be retried. `attempt` returns its task for an epoch."""
        assert self.group.membership is not None
        operation = self.group.membership.recovery.start_collective(self.key, attempt)
        self.has_started = True
        return Handle(self.engine.progress, operation)

    def run(self, task: Task) -> Handle[Any]:
        """Start the task of this call, and pass its handle through `proceed`."""
        return self.proceed(self.start(task))

    def proceed(self, handle: Handle[Any]) -> Handle[Any]:
        """Wait for the operation if the call blocks, and otherwise leave it to the background.

        The wait is inside the `with` block, so that peers stop reading the user's tensor if an
        exception ends the call early. An error of the operation itself stays in the handle.
        """
        if self.blocking:
            handle.finish()
        else:
            self.engine.progress.leave_to_background()
        return handle


@lru_cache(maxsize=4096)
def key_of(group_id: str, name: str | None, scope: str) -> OpKey:
    """Return the key of a call. The user's name is quoted, so that it cannot pass for a scope."""
    quoted = "" if name is None else shorten(repr(str(name)))
    return OpKey(group_id, f"{quoted} {scope}".strip())
