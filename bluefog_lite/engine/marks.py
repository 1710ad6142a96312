"""Marks, which are named counts that only grow, and on which all ranks agree at a view change.

A rank's report for a view change includes its marks, as it does its counts of calls. The survivors
so learn the highest value that any of them knew, without a call of their own.
"""

from bluefog_lite.engine.matcher import Matcher
from bluefog_lite.engine.wire.control import Fields
from bluefog_lite.engine.wire.frames import OpId, OpKey

_MARKS = "marks"


class Marks:
    """The highest value of each mark that this rank knows. Any thread may call the methods."""

    def __init__(self, matcher: Matcher) -> None:
        self._matcher = matcher
        self._counts: dict[str, int] = {}
        matcher.control.subscribe(_MARKS, self._on_marks)

    def advance(self, name: str, count: int) -> None:
        with self._matcher.lock:
            self._counts[name] = max(count, self._counts.get(name, 0))

    def tell(self, peer: int, names: list[str]) -> None:
        """Pass some marks on to a peer, so that they outlive this rank."""
        matcher = self._matcher
        with matcher.lock:
            if peer not in matcher.links.excluded:
                counts = {name: self._counts.get(name, 0) for name in names}
                matcher.control.send(peer, _MARKS, counts=counts)

    def as_calls(self) -> list[OpId]:
        with self._matcher.lock:
            return [OpId(OpKey(name=name), count) for name, count in self._counts.items()]

    def _on_marks(self, peer: int, fields: Fields) -> None:
        for name, count in fields["counts"].items():
            self.advance(name, count)
