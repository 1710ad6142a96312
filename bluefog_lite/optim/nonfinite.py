"""Warns once, on the rank where NaN or infinity first appeared.

Averaging spreads such a value to all ranks within a few steps. The rank that finds one tells its
peers, who pass the news on, so a rank that has only received the value stays silent.
"""

import warnings
from typing import Any, NamedTuple

from bluefog_lite.engine.progress import Progress


class _Origin(NamedTuple):
    step: int
    rank: int
    parameter: str


class NonfiniteMonitor:
    """One optimizer's knowledge of where NaN began. It sends nothing while all is finite."""

    def __init__(self, progress: Progress, name: str) -> None:
        self._progress = progress
        self._engine = progress.engine
        self._notice_type = f"nonfinite in {name}"
        self._origin: _Origin | None = None
        self._informed_peers: set[int] = set()
        self._may_warn = False
        self._engine.stalls.listeners[self._notice_type] = self._receive

    @property
    def knows_origin(self) -> bool:
        return self._origin is not None

    def record(self, step: int, parameter: str) -> None:
        """Record that one of this rank's parameters is not finite."""
        with self._engine.lock:
            if self._origin is None:
                self._origin, self._may_warn = _Origin(step, self._engine.rank, parameter), True

    def inform_peers(self) -> None:
        """Pass the origin on. Call it in each round, since a round can bring a new peer."""
        with self._engine.lock:
            for peer in self._engine.links.keys() - self._informed_peers if self._origin else ():
                self._informed_peers.add(peer)
                self._engine.link(peer).notify({"type": self._notice_type, "origin": self._origin})

    def warn_if_first(self) -> None:
        """Call it at the end of a step, when news of an earlier origin has had time to arrive."""
        if not self._may_warn:
            return
        self._may_warn = False
        self._progress.look_in()
        assert self._origin is not None
        step, rank, parameter = self._origin
        if rank == self._engine.rank:
            warnings.warn(
                f"NaN or infinity first appeared on rank {rank}, in the parameter {parameter}, and "
                f"was found in step {step}. Averaging will spread it to all ranks.",
                RuntimeWarning,
                stacklevel=5,
            )

    def _receive(self, peer: int, notice: dict[str, Any]) -> None:
        origin = _Origin(*notice["origin"])
        if self._origin is None or (self._may_warn and origin < self._origin):
            self._origin, self._informed_peers = origin, {peer}
            self.inform_peers()
