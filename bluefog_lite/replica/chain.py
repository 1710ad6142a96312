"""`Chain`, which makes several optimizers look like one, so that they can share one exchange.

A chain keeps no groups or state of its own. It looks them up on its members each time, because a
member replaces both whenever it loads a state.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from itertools import islice
from typing import Any

import torch
from torch.optim import Optimizer

_SCALING = ("found_inf", "grad_scale")  # A GradScaler sets these attributes for one step.


def members_of(optimizer: Optimizer) -> list[Optimizer]:
    """Return the members of a chain, or else the optimizer itself."""
    return optimizer.optimizers if isinstance(optimizer, Chain) else [optimizer]


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    """Return the parameters of all groups, in the order of the optimizer's state dict."""
    return [each for group in optimizer.param_groups for each in group["params"]]


class Chain(Optimizer):
    """A chain is one optimizer that steps several others, each with parameters of its own.

    `DistributedOptimizer` makes a chain from a list of optimizers. Make one yourself for a trainer
    that takes a single optimizer.

    The chain's parameter groups are those of its members, in order, so a scheduler may act on the
    chain or on a member. `add_param_group` adds to the last member. `train` and `eval` reach the
    members that have them, such as schedule-free optimizers.

    Args:
        optimizers: The members. They are kept as the attribute `optimizers`.

    Raises:
        TypeError: If a member is not a torch optimizer.
        ValueError: If there is no member, if two have the same parameter, or if one cannot step
            without a closure, such as L-BFGS.

    Example:
        >>> model = torch.nn.Linear(2, 2)
        >>> sgd, adamw = torch.optim.SGD([model.weight], 0.1), torch.optim.AdamW([model.bias], 0.01)
        >>> [group["lr"] for group in bf.Chain([sgd, adamw]).param_groups]
        [0.1, 0.01]
    """

    def __init__(self, optimizers: Iterable[Optimizer]) -> None:
        self.optimizers: list[Optimizer] = []
        for each in optimizers:
            _check_member(each)
            # `isinstance` would also unpack a distributed optimizer around a chain.
            self.optimizers += members_of(each) if type(each) is Chain else [each]
        if not self.optimizers:
            raise ValueError("the list of optimizers is empty")
        self._require_distinct_parameters()
        self._step_supports_amp_scaling = all(
            getattr(each, "_step_supports_amp_scaling", False) for each in self.optimizers
        )
        # Schedulers take an option in `defaults` to be in every group.
        last = self.optimizers[-1].defaults
        common = (key for key in last if all(key in each.defaults for each in self.optimizers))
        self.__setstate__({"defaults": {key: last[key] for key in common}})  # This adds the hooks.

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        """The members' own parameter groups."""
        return [group for each in self.optimizers for group in each.param_groups]

    @property  # type: ignore[override]
    def state(self) -> MutableMapping[Any, Any]:
        """The members' own states, by parameter."""
        return _States(self.optimizers)

    @state.setter
    def state(self, state: Mapping[Any, Any]) -> None:
        entries = dict(state)
        for each in self.optimizers:
            each.state = defaultdict(dict)
        self.state.update(entries)

    def step(self, closure: Callable[[], Any] | None = None, **options: Any) -> Any:
        """Evaluate the closure once, step each member with the options, and return the loss."""
        if self._groups_checked != len(self.param_groups):  # A member has been given a group.
            self._require_distinct_parameters()
        with torch.enable_grad():
            loss = None if closure is None else closure()
        scaling = {name: vars(self)[name] for name in _SCALING if name in vars(self)}
        for each in self.optimizers:
            vars(each).update(scaling)
            try:
                each.step(**options)
            finally:
                for name in scaling:
                    vars(each).pop(name, None)
        return loss

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        """Reset the gradients. The arguments go to each member's `zero_grad()`."""
        for each in self.optimizers:
            each.zero_grad(*args, **kwargs)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a parameter group to the last member."""
        last = self.optimizers[-1]
        last.add_param_group(param_group)
        try:
            self._require_distinct_parameters()
        except ValueError:
            last.param_groups.pop()
            raise

    def state_dict(self) -> dict[str, Any]:
        """Return the members' states in the layout of one optimizer that has all of their groups.

        The key of anything that belongs to no parameter begins with its member's index.
        """
        for before in self._optimizer_state_dict_pre_hooks.values():
            before(self)
        result: dict[str, Any] = {"state": {}, "param_groups": []}
        for index, each in enumerate(self.optimizers):
            start = sum(len(group["params"]) for group in result["param_groups"])
            own = dict(each.state_dict())
            state, groups = own.pop("state"), own.pop("param_groups")
            by_position, groups, others = _renumbered(state, groups, start)
            result["state"] |= by_position | {f"{index}.{key}": x for key, x in others.items()}
            result["param_groups"] += groups
            result |= {f"{index}.{key}": value for key, value in own.items()}
        for after in self._optimizer_state_dict_post_hooks.values():
            result = after(self, result) or result
        return result

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Give each member its part of what `state_dict` has returned."""
        state_dict = dict(state_dict)
        for before in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = before(self, state_dict) or state_dict
        saved_groups = state_dict["param_groups"]
        saved, own = ([len(x["params"]) for x in xs] for xs in (saved_groups, self.param_groups))
        if saved != own:
            raise ValueError(
                f"the state has groups of {saved} parameters, but the optimizers have {own}. Pass "
                "the same optimizers in the same order as when it was saved."
            )
        remaining = iter(saved_groups)
        for index, each in enumerate(self.optimizers):
            groups = list(islice(remaining, len(each.param_groups)))
            state, groups, others = _renumbered(state_dict["state"], groups, 0)
            part = {"state": state | _entries_of(index, others), "param_groups": groups}
            each.load_state_dict(part | _entries_of(index, state_dict))
        for after in self._optimizer_load_state_dict_post_hooks.values():
            after(self)

    def _require_distinct_parameters(self) -> None:
        owners: dict[int, int] = {}
        for index, each in enumerate(self.optimizers):
            for x in parameters_of(each):
                if (first := owners.setdefault(id(x), index)) != index:
                    raise ValueError(
                        f"a parameter of shape {list(x.shape)} is in optimizer {first} and in "
                        f"optimizer {index} ({type(each).__name__}), so it would be updated twice. "
                        "Give each parameter, also a tied one, to only one of them."
                    )
        self._groups_checked = len(self.param_groups)

    def __getattr__(self, name: str) -> Callable[[], None]:
        # Trainers recognize a schedule-free optimizer by these methods.
        members = self.optimizers if name in ("train", "eval") else []
        if not (methods := [getattr(each, name) for each in members if hasattr(each, name)]):
            raise AttributeError(f"a Chain has no {name!r}. Its members are in `optimizers`.")

        def call_all() -> None:
            for method in methods:
                method()

        return call_all

    def __reduce__(self) -> Any:
        return type(self), (self.optimizers,)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.optimizers!r})"


class _States(MutableMapping[Any, Any]):
    """A view of the members' states. As in those, looking up a new parameter creates its entry."""

    def __init__(self, optimizers: list[Optimizer]) -> None:
        self._optimizers = optimizers

    def _holding(self, key: Any) -> Any:
        for each in self._optimizers:
            if key in each.state:
                return each.state
        for each in self._optimizers:
            if any(x is key for x in parameters_of(each)):
                return each.state
        raise KeyError(key)

    def __getitem__(self, key: Any) -> Any:
        return self._holding(key)[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._holding(key)[key] = value

    def __delitem__(self, key: Any) -> None:
        del self._holding(key)[key]

    def __contains__(self, key: Any) -> bool:
        return any(key in each.state for each in self._optimizers)

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def __iter__(self) -> Iterator[Any]:
        return (key for each in self._optimizers for key in each.state)

    def __len__(self) -> int:
        return sum(len(each.state) for each in self._optimizers)

    def __bool__(self) -> bool:
        # `torch.distributed.checkpoint` asks this to learn whether any state must still be created.
        return all(each.state for each in self._optimizers)


def _check_member(member: Any) -> None:
    if not isinstance(member, Optimizer):
        raise TypeError(f"each optimizer must be a torch optimizer, not {type(member).__name__}")
    closure = inspect.signature(type(member).step).parameters.get("closure")
    if closure is not None and closure.default is closure.empty:
        raise ValueError(
            f"{type(member).__name__} evaluates the model within its step, which would replace the "
            "other optimizers' gradients. Give it a DistributedOptimizer of its own."
        )


def _renumbered(
    state: dict[Any, Any], groups: list[dict[str, Any]], start: int
) -> tuple[dict[Any, Any], list[dict[str, Any]], dict[Any, Any]]:
    """Number some groups' parameters from `start`. Return their state, the groups, and the rest."""
    numbers: dict[Any, int] = {}
    for number, key in enumerate((key for group in groups for key in group["params"]), start):
        numbers.setdefault(key, number)
    return (
        {numbers[key]: value for key, value in state.items() if key in numbers},
        [group | {"params": [numbers[key] for key in group["params"]]} for group in groups],
        {key: value for key, value in state.items() if key not in numbers},
    )


def _entries_of(index: int, entries: dict[Any, Any]) -> dict[str, Any]:
    prefix = f"{index}."
    own = (key for key in entries if str(key).startswith(prefix))
    return {key.removeprefix(prefix): entries[key] for key in own}
