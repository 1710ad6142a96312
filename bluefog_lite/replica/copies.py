"""Makes the inner optimizer's own copies of the parameters follow the mixing.

Some optimizers compute the parameters from a copy: master weights in float32, the starting point of
MADGRAD, or the fast sequence of a schedule-free optimizer. They would undo every mix. So whatever
the wrapper adds to a parameter, it adds to that parameter's copies too.

torch has no interface for such copies. A *series* is all tensors that an optimizer keeps under one
name, in its state or in an attribute. A series counts as a copy if it has had the parameters' very
values, as it does when it is made. Each member of a chain has series of its own.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from bluefog_lite.errors import BluefogError
from bluefog_lite.replica.chain import Chain, parameters_of
from bluefog_lite.replica.sharding import is_sharded, local

Pairs = list[tuple[torch.Tensor, torch.Tensor]]  # Each holds a parameter and a tensor of a series.

_STATE = "state."
# These are recognized by name, since they differ from the parameters in a state that was loaded.
_START, _FAST_SEQUENCE = "state.x0", "state.z"
_SAMPLE_SIZE = 64
_DEEPEST = 6
_NOTHING = contextlib.nullcontext()  # A generator would cost every step a few microseconds.


class ParameterCopies:
    """Finds an optimizer's copies of its parameters, and moves them along.

    Args:
        is_known: Whether the optimizer is known to keep no copies, apart from its members'.

    Attributes:
        names: The names of the series that are copies.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, is_known: bool) -> None:
        # The keys end the names of each member's series.
        self._members = {} if is_known else {"": optimizer}
        if isinstance(optimizer, Chain):
            for index, each in enumerate(optimizer.optimizers):
                if not type(each).__module__.startswith("torch.optim."):
                    self._members[f" of optimizer {index}"] = each
        self._is_known = not self._members
        self.names: set[str] = set()
        self._before: Pairs | None = None  # Each parameter and its last values, while following.
        self._size = -1  # The number of entries in the optimizer's state at the last search.
        self._is_undecided = False  # Whether that search has met a series that proved nothing.
        self._search({})

    def following(self) -> contextlib.AbstractContextManager[None]:
        """Add to the copies whatever is added to the parameters in the block."""
        return _NOTHING if self._is_known or self._before is not None else self._following()

    def stepping(self) -> contextlib.AbstractContextManager[None]:
        """Let the optimizer take its step in the block, and look for copies that it has made."""
        return _NOTHING if self._is_known else self._stepping()

    @contextlib.contextmanager
    def _following(self) -> Iterator[None]:
        self._before = self._values()
        try:
            yield
            self.move_from(self._before)
        finally:
            self._before = None

    @contextlib.contextmanager
    def _stepping(self) -> Iterator[None]:
        self.move_from(self._before or [])
        samples = {
            id(local(x)): _sample(x).clone()
            for each in self._members.values()
            for x in parameters_of(each)
            if x.grad is not None and (self._is_undecided or not each.state.get(x))
        }
        try:
            yield
            size = sum(map(_count_entries, self._members.values()))
            if self._size != size or self._is_undecided:
                self._search(samples)
                self._size = size
        finally:
            self._before = None if self._before is None else self._values()

    @torch.no_grad()
    def move_from(self, before: Pairs) -> None:
        """Add to the copies how far some parameters have moved from the given values."""
        old = {id(x): values for x, values in before}
        for x, copy in self._pairs(self.names) if old else ():
            if (values := old.get(id(x))) is not None and values.shape == x.shape:
                copy.add_(x.to(copy) - values.to(copy))

    @torch.no_grad()
    def after_load(self, are_parameters_new: bool = False) -> None:
        """Search the loaded state in the next step. Copies outside it take any new parameters."""
        self._size = -1
        if are_parameters_new:
            for x, copy in self._pairs({x for x in self.names if not x.startswith(_STATE)}):
                copy.copy_(x)

    def fast_sequence(self, parameters: list[torch.Tensor]) -> list[torch.Tensor]:
        """Return z for each of the parameters that belongs to a schedule-free optimizer."""
        members = {end: each for end, each in self._members.items() if _is_schedule_free(each)}
        own = {id(local(x)) for each in members.values() for x in parameters_of(each)}
        found = {id(x): z for x, z in self._pairs({_FAST_SEQUENCE + end for end in members})}
        chosen = (x for x in parameters if id(x) in own)
        return [found[id(x)] if id(x) in found else x.detach().clone() for x in chosen]

    def _values(self) -> Pairs:
        copied = {id(x): x for x, _ in self._pairs(self.names)}
        return [(x, x.detach().clone()) for x in copied.values()]

    def _pairs(self, names: set[str]) -> Pairs:
        has_attributes = any(not name.startswith(_STATE) for name in names)
        pairs: Pairs = []
        for end, member in self._members.items() if names else ():
            for name, series in _series(member, has_attributes).items():
                pairs += series if name + end in names else []
        return list({copy.data_ptr(): (x, copy) for x, copy in pairs}.values())  # Without aliases.

    def _search(self, before: dict[int, torch.Tensor]) -> None:
        """Record the series that equal the parameters, or their samples from before this step."""
        self._is_undecided = False
        for end, member in self._members.items():
            for name, pairs in _series(member, with_attributes=True).items():
                is_copy = _must_follow(member, name, pairs, before)
                if is_copy:
                    self.names.add(name + end)
                elif is_copy is None and pairs:
                    self._is_undecided = True


def _must_follow(
    optimizer: torch.optim.Optimizer, name: str, pairs: Pairs, before: dict[int, torch.Tensor]
) -> bool | None:
    """Return whether a series is a copy, or None if that cannot be told yet."""
    are_plain = all(type(x) in (torch.Tensor, torch.nn.Parameter) for _, x in pairs)
    is_usual = name == _START or (name == _FAST_SEQUENCE and _is_schedule_free(optimizer))
    if not are_plain and (is_usual or "master" in name):
        raise BluefogError(
            f"{type(optimizer).__name__} keeps a copy of the parameters in {name}, which would "
            'undo the mixing, and whose type cannot follow it. Use algorithm="gradient_allreduce", '
            "or another optimizer."
        )
    return are_plain and (is_usual or _is_copy(pairs, before))


def _series(optimizer: torch.optim.Optimizer, with_attributes: bool) -> dict[str, Pairs]:
    """Return the series whose tensors have the shapes of their parameters."""
    series: dict[str, Pairs] = defaultdict(list)
    parameters = parameters_of(optimizer)
    for x in parameters:
        for key, value in optimizer.state.get(x, {}).items():
            if _is_float(value) and value.shape == x.shape:
                series[f"{_STATE}{key}"].append((local(x), local(value)))
    own, lists = set(map(id, parameters)), defaultdict(list)
    attributes = {key: x for key, x in vars(optimizer).items() if key != "state"}
    for name, tensor in _tensors_in(attributes, "", _DEEPEST) if with_attributes else ():
        if id(tensor) not in own:
            lists[name].append(tensor)
    for name, tensors in lists.items():
        pairings = (_paired(some, tensors) for some in _subsets(parameters))
        series[name] = next(filter(None, pairings), [])
    return series


def _is_schedule_free(optimizer: torch.optim.Optimizer) -> bool:
    return "train_mode" in optimizer.param_groups[0]


def _is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def _count_entries(optimizer: torch.optim.Optimizer) -> int:
    states = (each for each in optimizer.state.values() if isinstance(each, Mapping))
    return sum(map(len, states)) + len(vars(optimizer)) + len(optimizer.param_groups)


def _tensors_in(value: Any, name: str, depth: int) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield each floating-point tensor in some containers, named by the words on its path."""
    if _is_float(value):
        yield name, value
    elif depth and isinstance(value, torch.optim.Optimizer):
        yield from _tensors_in(value.param_groups, name, depth - 1)
    elif depth and isinstance(value, Mapping):
        for key, each in value.items():
            path = f"{name}.{key}".lstrip(".") if isinstance(key, str) else name
            yield from _tensors_in(each, path, depth - 1)
    elif depth and isinstance(value, list | tuple):
        for each in value:
            yield from _tensors_in(each, name, depth - 1)


def _subsets(parameters: list[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    """Yield the choices of parameters for which an optimizer may keep master weights."""
    for some in (parameters, [x for x in parameters if x.requires_grad]):
        yield some
        yield [x for x in some if x.element_size() < 4]


def _paired(parameters: list[torch.Tensor], tensors: list[torch.Tensor]) -> Pairs:
    """Pair the parameters with tensors in the same order, or with the parts of flat ones."""
    if [x.shape for x in tensors] == [x.shape for x in parameters]:
        return [(local(x), local(each)) for x, each in zip(parameters, tensors, strict=True)]
    sizes = [x.numel() for x in parameters]
    if [x.shape for x in tensors] == [(sum(sizes),)] and not any(map(is_sharded, parameters)):
        parts = zip(parameters, torch.split(tensors[0].detach(), sizes), strict=True)
        return [(x, part.view(x.shape)) for x, part in parts]
    return []


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    return local(tensor).detach().flatten()[:_SAMPLE_SIZE]


def _is_copy(pairs: Pairs, before: dict[int, torch.Tensor]) -> bool | None:
    """Compare samples. Return None if they are all zeros or the gradient's, which prove nothing."""

    def matches(values: torch.Tensor, other: torch.Tensor | None) -> bool:
        if other is None:
            return False
        rounding = 4 * torch.finfo(other.dtype).eps
        return torch.allclose(values.to(other.device, other.dtype), other, rounding, atol=0)

    has_evidence = False
    for x, tensor in pairs:
        values = _sample(tensor)
        if not (matches(values, _sample(x)) or matches(values, before.get(id(x)))):
            return False
        gradient = None if x.grad is None or x.grad.is_sparse else _sample(x.grad)
        has_evidence |= bool(values.any()) and not matches(values, gradient)
        if id(x) in before and not _sample(x).any():  # The step may have put the zeros back.
            has_evidence |= bool(before[id(x)].any())
    return True if has_evidence else None
