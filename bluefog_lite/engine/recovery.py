"""What becomes of a rank's operations when a peer is lost and the job goes on.

An exchange with neighbors puts its stand-in in the lost peer's place. A global operation ends with
a barrier, so no rank returns before all have the result. After a loss each survivor suspends its
own, and reports how far it has come. From all reports follows the *cut*: under each key, the last
call that any survivor had begun. Later calls use the new members. A suspended operation just ends
if all survivors have its result. Otherwise none has returned from it, and all start it again.
"""

import copy
import sys
from typing import TYPE_CHECKING, Any, Protocol

from bluefog_lite.engine.failure import Failure
from bluefog_lite.engine.frames import FAREWELL, Identity, first_key, key_again
from bluefog_lite.engine.link import PendingSend
from bluefog_lite.engine.operation import Operation
from bluefog_lite.engine.task import Task
from bluefog_lite.errors import BluefogError

if TYPE_CHECKING:
    from bluefog_lite.engine.engine import Engine

Report = dict[str, Any]  # JSON, like the next
Cut = dict[str, Any]


class Members(Protocol):
    """Who decides that a rank is lost."""

    def connection_closed(self, peer: int) -> None: ...
    def resign(self) -> None: ...
    def give_up(self, why: str) -> None: ...


class Recovery:
    """Hold the engine's lock."""

    def __init__(self, engine: "Engine", members: Members) -> None:
        self.members = members
        self.is_healing = False  # between a loss and its cut, no call may begin
        self.is_over = False  # all ranks have left, so a closed connection is no loss
        self.cuts: list[dict[str, int]] = []  # the n-th ends the epoch n
        self._engine = engine
        self._promised: dict[str, int] = {}  # counts of calls that may not have started yet
        self._lost: set[int] = set()
        self._still_read: list[PendingSend] = []  # so that the pool does not reuse them
        engine.written_off = self._lost

    def epoch_of_next(self, key: str) -> int:
        """The next call under the key belongs to this epoch, whatever happens meanwhile."""
        count = self._promised[key] = self._engine.counts.get(key, 0) + 1
        epoch = len(self.cuts)
        while epoch and count <= self.cuts[epoch - 1].get(key, 0):
            epoch -= 1
        return epoch

    def start_global(self, key: str, task: Task) -> Operation:
        """For the latest members. If others began it before the cut, this joins their new try."""
        engine = self._engine
        count = engine.counts.get(key, 0) + 1
        if self.cuts and count <= self.cuts[-1].get(key, 0):
            engine.forfeit(key, None)
            key = key_again(key, len(self.cuts))
            engine.counts[key] = count - 1
        return engine.start(key, task)

    def write_off(self, ranks: list[int]) -> None:
        engine = self._engine
        self.is_healing = True
        engine.take_over_the_sent()
        self._lost.update(ranks)
        for rank in ranks:
            engine.link(rank).cut()
            engine.router.transport(rank).forget(rank)
        for operation in engine.active.values():
            operation.is_suspended = operation.task.redo is not None
            operation.touch()

    def report(self) -> Report:
        counts = {key: n for key, n in self._engine.counts.items() if key == first_key(key)}
        report: Report = {"begun": counts, "promised": self._promised, "has": [], "lacks": []}
        for identity, operation in self._suspended():
            assert operation.task.redo is not None
            report["has" if operation.step >= operation.task.redo.result_at else "lacks"].append(
                identity
            )
        return report

    def resume(self, cut: Cut) -> None:
        engine = self._engine
        self.cuts.append(cut["counts"])
        self.is_healing = False
        lacking = {(key, count): set(ranks) for key, count, ranks in cut["lacking"]}
        for (key, count), operation in self._suspended():
            redo = operation.task.redo
            assert redo is not None
            if (key, count) in lacking and lacking[key, count].isdisjoint(redo.ranks):
                operation.conclude_early()
                continue
            key = key_again(key, len(self.cuts))
            engine.counts[key] = count
            try:
                operation.restart((key, count), redo.build())
                engine.launch(operation)
            except Exception as error:
                operation.abandon(Failure.raised(engine.rank, error), error)

    def end(self) -> None:
        """Some rank has passed the farewell, so all have left."""
        self.is_over, self.is_healing = True, False
        for (key, _), operation in self._suspended():
            if key == FAREWELL:
                operation.conclude_early()

    def stop(self, error: BluefogError | None) -> None:
        """This rank goes no further, and falls silent: its peers must not fail with it."""
        engine = self._engine
        engine.take_over_the_sent()
        engine.written_off = range(engine.size)
        operations = list(engine.active.values())
        for link in engine.links.values():
            self._still_read += link.cut()
        for operation in operations if error else ():
            operation.abandon(Failure.mismatch(str(error)), copy.copy(error))

    def takes_loss(self, peer: int) -> bool:
        if not self.is_over:
            self.members.connection_closed(peer)
        return not self.is_over

    def mind_interrupt(self) -> None:
        """Peers would get an error from a call that this rank breaks off. So it drops out."""
        if (error := sys.exception()) is not None and not isinstance(error, Exception):
            self.members.give_up(f"a call was interrupted by {type(error).__name__}")

    def earlier_failure(self, identity: Identity) -> Failure | None:
        """Why this rank takes no part in a new attempt."""
        first = first_key(identity[0]), identity[1]
        if first != identity:
            for (key, count), _, _, failure in reversed(self._engine.history):
                if failure is not None and (first_key(key), count) == first:
                    return failure
        return None

    def _suspended(self) -> list[tuple[Identity, Operation]]:
        """The global operations under way, by their first identity."""
        found = self._engine.active.items()
        pairs = [((first_key(key), n), each) for (key, n), each in found if each.task.redo]
        return sorted((pair for pair in pairs if not pair[1].failure), key=lambda pair: pair[0])


def cut_from(reports: dict[int, Report]) -> Cut:
    """With, for each operation whose result some rank has, the ranks that lack it."""
    counts: dict[str, int] = {}
    for report in reports.values():
        for key, count in [*report["begun"].items(), *report["promised"].items()]:
            counts[key] = max(count, counts.get(key, 0))

    def lacks(report: Report, key: str, count: int) -> bool:
        return [key, count] in report["lacks"] or count > report["begun"].get(key, 0)

    had = sorted({(key, count) for report in reports.values() for key, count in report["has"]})
    lacking = [
        [key, count, [rank for rank, report in reports.items() if lacks(report, key, count)]]
        for key, count in had
    ]
    return {"counts": counts, "lacking": lacking}
