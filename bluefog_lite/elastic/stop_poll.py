"""Lets all ranks learn at the same step that one of them has been asked to stop.

The ranks add up their flags in a nonblocking allreduce, and read the sum some calls later, when it
has long arrived. The same sum sets the number of calls until the next, about half a second's worth.
So no step waits for all ranks, however slow the links are.
"""

from typing import Any

import torch

from bluefog_lite.api.reductions import allreduce_nonblocking
from bluefog_lite.engine.handle import Handle
from bluefog_lite.group.group import Group

_POLL_SECONDS = 0.5
_SLOW_STEP_SECONDS = 5.0  # After steps this slow, waiting for the sum costs little.
_MOST_CALLS = 64


class StopPoll:
    """One rank's side of the polls.

    Attributes:
        is_asked: Whether this rank itself has been asked to stop.
    """

    def __init__(self, world: Group) -> None:
        self.is_asked = False
        self._world = world
        self._handle: Handle[torch.Tensor] | None = None
        self._sums = [0, 1, 1]  # Of the flags, of the wishes for the next gap, and of the ranks.
        self._gap = self._calls_left = 1
        self._started_at = world.engine.clock()

    def poll(self) -> bool:
        """Count a call, and return whether all ranks stop at this one."""
        self._calls_left -= 1
        if self._calls_left <= 0 and not self.collect():
            now = self._world.engine.clock()
            seconds = (now - self._started_at) / max(self._gap, 1)
            wish = min(round(_POLL_SECONDS / (seconds + 1e-9)), 2 * self._gap, _MOST_CALLS)
            wish = 0 if seconds > _SLOW_STEP_SECONDS else max(wish, 1)
            self._gap = self._calls_left = self._sums[1] // self._sums[2]
            own, self._started_at = torch.tensor([self.is_asked, wish, 1], device="cpu"), now
            options: dict[str, Any] = {"name": "of bf.stop_requested", "group": self._world}
            self._handle = allreduce_nonblocking(own, False, **options)
        return self._calls_left <= 0 and self.collect()

    def collect(self) -> bool:
        """Wait for the latest sum, and return whether any rank had been asked to stop."""
        handle, self._handle = self._handle, None
        if handle is not None:
            self._sums = handle.wait().tolist()
        return self._sums[0] > 0

    def state_dict(self) -> dict[str, Any]:
        return {"sums": self._sums, "gap": self._gap, "calls left": self._calls_left}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._sums, self._gap, self._calls_left = state["sums"], state["gap"], state["calls left"]
