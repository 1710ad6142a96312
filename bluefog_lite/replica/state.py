"""`ReplicaState`, the one way in which a model and its optimizer's state move between ranks.

A rank *heals* by copying a donor. That serves a rank that has NaN, one that keeps missing its
deadline, and one that has missed updates under gradient allreduce. Such a donor may train on, and
give some values from before a step and others from after it, which does no harm under gossip. A
newcomer's donor is paused, so its state is exact, and includes the rest of the model.
"""

import copy
import logging
from collections import Counter
from collections.abc import Iterable
from itertools import starmap

import torch
from torch.nn.parameter import is_lazy
from torch.utils._pytree import tree_map

from bluefog_lite.api.parameters import plain_options, plain_tree
from bluefog_lite.errors import JoinError
from bluefog_lite.group.group import Group
from bluefog_lite.replica.agreement import checksum
from bluefog_lite.replica.inner import InnerOptimizer
from bluefog_lite.replica.requests import Message, ask, donors_for, serve
from bluefog_lite.replica.sharding import from_shard, is_sharded, local
from bluefog_lite.replica.tensors import buffer_slots, can_be_overwritten, shared_tensors
from bluefog_lite.replica.values import is_finite
from bluefog_lite.runtime.state import current

logger = logging.getLogger(__name__)


class ReplicaState:
    """Reads and replaces what one optimizer's ranks share, and leaves alone what stays local.

    Of a sharded model, this is one shard.

    Args:
        name: The optimizer's name, which is the same on all ranks of the group.
    """

    def __init__(self, group: Group, name: str, inner: InnerOptimizer) -> None:
        self._group, self._inner, self._meter = group, inner, current().meter
        self._subject = f"the model of {name} {group.id}"
        self._counts: Counter[str] = Counter()
        self._model_parameters: dict[str, torch.Tensor] = {}
        self._may_be_infinite: set[int] = set()
        self.allow_infinity(inner.all_parameters())
        self.find_buffers()
        serve(group.engine, self._subject, self._answer)

    def allow_infinity(self, parameters: Iterable[torch.Tensor]) -> None:
        """Take the infinity that these have now as meant, like a CRF's forbidden transitions."""
        known = (x for x in map(local, parameters) if not (is_lazy(x) or x.is_meta))
        self._may_be_infinite.update(id(x) for x in known if not is_finite(x) and x.isinf().any())

    def find_buffers(self) -> None:
        self._slots = buffer_slots(self._inner.modules, with_caches=True)
        self._watched = buffer_slots(self._inner.modules)

    def find_model(self) -> None:
        """List the model's parameters now. During a pass, FSDP puts others into the modules."""
        tensors = shared_tensors(self._inner.modules).items()
        self._model_parameters = {n: x for n, x in tensors if isinstance(x, torch.nn.Parameter)}

    def read(self) -> Message:
        """Return the parameters that gossip and their state, without copying them."""
        inner = self._inner
        state, own = inner.optimizer.state_dict(), inner.local_positions()
        by_position = {at: x for at, x in state.pop("state").items() if at not in own}
        entries = {at: dict(x) for at, x in by_position.items() if isinstance(x, dict)}
        parameters = enumerate(inner.parameters_by_position())
        return {
            "parameters": {at: x.detach() for at, x in parameters if x is not None},
            "requires_grad": [each.requires_grad for each in inner.whole_parameters()],
            "options": list(map(plain_options, state.pop("param_groups"))),
            "optimizer": plain_tree(tree_map(local, state | {"state": by_position | entries})),
            "sharded": [[at, key] for at, x in entries.items() for key in x if is_sharded(x[key])],
        }

    def read_whole(self, frozen_checksum: int) -> Message:
        """Add the model's other tensors. Its frozen ones are left out if their checksum matches."""
        left_out = self._frozen() if frozen_checksum == self.frozen_checksum() else {}
        others = ((n, x) for n, x in self._tensors().items() if id(x) not in self._inner.trained)
        return self.read() | {"tensors": {n: x.detach() for n, x in others if n not in left_out}}

    def frozen_checksum(self) -> int:
        return checksum(self._frozen().values())

    @torch.no_grad()
    def write(self, given: Message, with_options: bool) -> None:
        """Take over another rank's state. `with_options` includes its learning rates."""
        inner, tensors = self._inner, self._tensors()
        state, whole = inner.optimizer.state_dict(), inner.whole_parameters()
        groups, own = state["param_groups"], inner.local_positions()
        if with_options:
            if len(groups) != len(given["options"]):
                raise JoinError("the job has added parameter groups that this process lacks")
            pairs = zip(groups, given["options"], strict=True)
            groups = [mine | theirs if mine.get("gossip", True) else mine for mine, theirs in pairs]
            for parameter, flag in zip(whole, given["requires_grad"], strict=False):
                parameter.requires_grad_(flag)
        for name, values in given.get("tensors", {}).items():
            if name in tensors and tensors[name].shape == values.shape:  # A cache may differ.
                _overwrite(tensors[name], values)
        for at, values in given["parameters"].items():
            _overwrite(local(whole[at]), values)
        by_position = {at: copy.copy(each) for at, each in given["optimizer"]["state"].items()}
        by_position |= {at: each for at, each in state["state"].items() if at in own}
        for at, key in given["sharded"]:
            by_position[at][key] = from_shard(by_position[at][key], whole[at])
        inner.load_state_dict(given["optimizer"] | {"state": by_position, "param_groups": groups})
        inner.copies.after_load(are_parameters_new=True)

    def heal(self, donors: Iterable[int] | None = None, with_options: bool = False) -> bool:
        """Copy the first donor whose values are finite, and return whether there was one.

        The donors are job ranks. By default they are all others, with the nearest first.
        """
        if (given := self._fetch(donors, {})) is not None:
            self.write(given, with_options)
        return given is not None

    @torch.no_grad()
    def heal_buffers(self) -> None:
        """Replace each spoiled buffer. One that no rank can replace is meant not to be finite."""
        spoiled = {name: x for name, x in self.watched_buffers().items() if not is_finite(x)}
        wanted = [name for name, x in spoiled.items() if not self._is_sound(name, x)]
        given = self._fetch(None, {"buffers": wanted}) if wanted else None
        for name, buffer in spoiled.items():
            if given and name in given and given[name].shape == buffer.shape:
                buffer.copy_(given[name])
            else:
                del self._watched[name]
        if given:
            self.log("has taken a neighbor's buffers, because its own were not finite", wanted[0])

    def watched_buffers(self) -> dict[str, torch.Tensor]:
        """Return the floating-point buffers, except for those that are meant not to be finite."""
        buffers = ((name, slot.get()) for name, slot in self._watched.items())
        floats = ((name, x) for name, x in buffers if x is not None and x.is_floating_point())
        return {name: local(x) for name, x in floats if not is_lazy(x)}

    def spoiled_parameter(self) -> torch.Tensor | None:
        """Return the first parameter that has NaN, or infinity that it did not start with."""
        for x in self._inner.parameters_by_position():
            if x is not None and not is_finite(x, allows_infinity=id(x) in self._may_be_infinite):
                return x
        return None

    def log(self, event: str, detail: str) -> None:
        """Warn of an event the first time, and then ever more seldom."""
        self._counts[event] += 1
        self._meter.note_repair(f"rank {self._group.engine.rank} {event} ({detail})")
        if (count := self._counts[event]).bit_count() == 1:
            repeats = f"; {count} times so far" if count > 1 else ""
            logger.warning("rank %d %s (%s%s)", self._group.engine.rank, event, detail, repeats)

    def _tensors(self) -> dict[str, torch.Tensor]:
        buffers = ((name, slot.get()) for name, slot in self._slots.items())
        writable = {
            name: local(x) for name, x in buffers if x is not None and can_be_overwritten(x)
        }
        return self._model_parameters | writable

    def _frozen(self) -> dict[str, torch.Tensor]:
        parameters, trained = self._model_parameters.items(), self._inner.trained
        return {name: x for name, x in parameters if not (x.requires_grad or id(x) in trained)}

    def _fetch(self, donors: Iterable[int] | None, request: Message) -> Message | None:
        group = self._group
        donors = donors_for(group, group.view.job_ranks) if donors is None else donors
        answers = (ask(group.engine, donor, self._subject, request) for donor in donors)
        return next((each["finite"] for each in answers if "finite" in each), None)

    def _answer(self, request: Message) -> Message:
        if "buffers" in request:
            values = {name: local(self._slots[name].get()).detach() for name in request["buffers"]}
            return {"finite": values} if all(starmap(self._is_sound, values.items())) else {}
        if self.spoiled_parameter() is None and is_finite(values := self.read(), True):
            return {"finite": values}
        return {}

    def _is_sound(self, name: str, buffer: torch.Tensor) -> bool:
        """A mask, for example, may rightly hold infinity, but running statistics may not."""
        is_statistic = hasattr(self._slots[name].module, "track_running_stats")
        return is_finite(buffer, allows_infinity=not is_statistic)


def _overwrite(tensor: torch.Tensor, values: torch.Tensor) -> None:
    # A needless copy would make autograd refuse a pass that has already begun.
    if not tensor.equal(values.to(tensor.device)):
        tensor.copy_(values)
