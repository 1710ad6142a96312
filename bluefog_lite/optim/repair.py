"""Restores a rank from a neighbor, when its values are not finite or it has fallen far behind."""

import logging
from collections import Counter

import torch
from torch.nn.parameter import is_lazy

from bluefog_lite.engine.task import Deadline
from bluefog_lite.group.group import Group
from bluefog_lite.optim.inner import InnerOptimizer
from bluefog_lite.optim.models import buffer_slots
from bluefog_lite.optim.replicas import local
from bluefog_lite.optim.transfer import (
    Message,
    ask,
    donors_for,
    is_finite,
    read_optimizer,
    serve,
    write_optimizer,
)

logger = logging.getLogger(__name__)

_MISSED_BEFORE_REFRESH = 6


class Repair:
    """Fetches a neighbor's values for one optimizer, and answers the neighbors' requests.

    Args:
        name: The optimizer's name, which is the same on all ranks of the group.
    """

    def __init__(self, group: Group, name: str, inner: InnerOptimizer) -> None:
        self._group, self._inner = group, inner
        self._subject = f"the model of {name} {group.id}"
        self._counts: Counter[str] = Counter()
        # Some parameters are meant to hold infinity, such as the forbidden transitions of a CRF.
        known = (x for x in inner.all_parameters() if not (is_lazy(x) or x.is_meta))
        self._may_be_infinite = {id(x) for x in known if not is_finite(x) and x.isinf().any()}
        self.find_buffers()
        serve(group.engine, self._subject, self._answer)

    def find_buffers(self) -> None:
        self._slots = buffer_slots(self._inner.modules)
        self._watched = dict(self._slots)

    def watched_buffers(self) -> dict[str, torch.Tensor]:
        """Return the floating-point buffers, except for those that are meant not to be finite."""
        buffers = ((name, slot.get()) for name, slot in self._watched.items())
        floats = (each for each in buffers if each[1] is not None and each[1].is_floating_point())
        return {name: local(x) for name, x in floats if not is_lazy(x)}

    def spoiled_parameter(self) -> torch.Tensor | None:
        """Return the first parameter that has NaN, or infinity that it did not start with."""
        for x in self._inner.parameters_by_position():
            if x is not None and not is_finite(x, allows_infinity=id(x) in self._may_be_infinite):
                return x
        return None

    def restore_parameters(self, donors: list[int] | None = None) -> bool:
        """Take the parameters and state of the first rank whose own are finite, if there is one."""
        state = self._fetch(self._donors() if donors is None else donors, {})
        if state is not None:
            write_optimizer(self._inner, state, with_options=False)
        return state is not None

    @torch.no_grad()
    def restore_buffers(self) -> None:
        """Replace each buffer that has NaN. A mask, for example, may rightly hold infinity."""
        spoiled = {name: x for name, x in self.watched_buffers().items() if not is_finite(x)}
        wanted = [name for name, x in spoiled.items() if not is_finite(x, allows_infinity=True)]
        given = self._fetch(self._donors(), {"buffers": wanted}) if wanted else None
        for name, buffer in spoiled.items():
            if given and name in given and given[name].shape == buffer.shape:
                buffer.copy_(given[name])
            else:
                del self._watched[name]
        if given:
            self.log("has taken a neighbor's buffers, because its own had NaN", wanted[0])

    def keep_pace(self, deadline: Deadline) -> bool:
        """Take a neighbor's model if the neighbors keep going on without this rank."""
        if deadline.missed < _MISSED_BEFORE_REFRESH:
            return False
        deadline.missed = 0.0
        if has_taken := self.restore_parameters([deadline.ahead]):
            self.log("has taken a neighbor's model, because it keeps missing the deadline")
        return has_taken

    def log(self, event: str, detail: str = "") -> None:
        """Warn the first time, and then ever more seldom."""
        self._counts[event] += 1
        if (count := self._counts[event]).bit_count() == 1:
            notes = filter(None, [detail, count > 1 and f"{count} times so far"])
            remark = f" ({text})" if (text := "; ".join(map(str, notes))) else ""
            logger.warning("rank %d %s%s", self._group.engine.rank, event, remark)

    def _donors(self) -> list[int]:
        return donors_for(self._group, self._group.view.job_ranks)

    def _fetch(self, donors: list[int], request: Message) -> Message | None:
        answers = (ask(self._group.engine, donor, self._subject, request) for donor in donors)
        return next((each["finite"] for each in answers if "finite" in each), None)

    def _answer(self, request: Message) -> Message:
        if "buffers" in request:
            values = {name: local(self._slots[name].get()).detach() for name in request["buffers"]}
        elif self.spoiled_parameter() is None:
            values = read_optimizer(self._inner)
        else:
            return {}
        return {"finite": values} if is_finite(values, allows_infinity=True) else {}
