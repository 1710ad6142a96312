"""Tells the user, once, when training spends most of its time waiting for other machines.

One rank's waiting could also be caused by a slow peer, but that peer would not be waiting itself.
So the links are blamed only if every rank waits. To find that out without a global operation, a
rank that waits tells the rank before it, if it hears the same from the rank after it meanwhile. It
does so once in each window of time. The first rank then writes the message.
"""

import logging
import time
from typing import Any

from bluefog_lite.group.group import Group
from bluefog_lite.optim.plan import Plan

logger = logging.getLogger(__name__)

_WINDOW_SECONDS, _WINDOW_STEPS = 3.0, 8  # A measurement covers at least this much training.


class WaitMonitor:
    """Measures the share of one optimizer's time that goes into waiting for other machines.

    Attributes:
        is_done: Whether there is no more advice to give.
        _share: The share of waiting in the last window.
        _heard_from: The peers that have said, while this rank mostly waited, that they and all
            later ranks do too.
    """

    def __init__(self, group: Group, name: str, plan: Plan) -> None:
        self._plan = plan
        self._group, self._kind = group, f"waiting in {name} {group.id}"
        self._window: tuple[float, float] | None = None  # Its start, and the waiting before that.
        self._steps, self._share = 0, 0.0
        self._heard_from: set[int] = set()
        self._may_report = False
        # In the simulator, computation takes no time.
        self.is_done = group.engine.clock is not time.monotonic
        group.engine.control.subscribe(self._kind, self._receive)

    def after_step(self) -> None:
        """Count a step, and report if this rank and all later ones mostly wait."""
        view, engine = self._group.view, self._group.engine
        if self.is_done or len(view.machines) == 1:
            return
        self._steps, now = self._steps + 1, engine.clock()
        if self._window is None:
            self._window = now, engine.seconds_waited_outside(view.local)
        elif self._steps > _WINDOW_STEPS and now > self._window[0] + _WINDOW_SECONDS:
            (start, before), waited = self._window, engine.seconds_waited_outside(view.local)
            self._share = (waited - before) / (now - start)
            self._window, self._steps = (now, waited), 1
            self._may_report = self._share > 0.5
            if not self._may_report:
                self._heard_from.clear()
        if self._may_report:
            self._report()

    def _report(self) -> None:
        ranks, engine = self._group.view.job_ranks, self._group.engine
        place = ranks.index(engine.rank)
        if not self._heard_from.issuperset(ranks[place + 1 : place + 2]):
            return
        self._may_report, self.is_done = False, not place
        self._heard_from.clear()
        if place:
            engine.control.send(ranks[place - 1], self._kind)
        else:
            logger.warning(
                "training spends %.0f%% of its time waiting for the links between machines. "
                "Try %s.",
                100 * self._share,
                _advice_for(self._plan, len(self._group.view.local)),
            )

    def _receive(self, peer: int, fields: dict[str, Any]) -> None:
        if self._share > 0.5:
            self._heard_from.add(peer)


def _advice_for(plan: Plan, ranks_per_machine: int) -> str:
    """Name the next option to try, in words that can follow "Try"."""
    is_gossip = plan.measures_distance and not plan.rule.averages_gradients
    could_share = is_gossip and not (plan.codec.is_exact or plan.hierarchical or plan.deadline)
    if could_share and ranks_per_machine > 1:
        return "hierarchical=True, with which each value leaves a machine only once"
    return 'bf.DistributedOptimizer with compression="auto" and no other option, or a larger batch'
