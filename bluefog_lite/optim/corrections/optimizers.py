"""What the corrections must know of the inner optimizer, for which torch has no interface.

The answers come from the names of its classes, and from the options in its parameter groups.
"""

import logging
import re
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import torch

logger = logging.getLogger(__name__)

# These choose their own step size, so a rate must not be raised for them.
_SELF_TUNING = re.compile("prodigy|dadapt|dog|dowg|mechanic|rprop|lbfgs|alig")
_NORMALIZING = re.compile(
    "ada(?!pt)|adopt|dion|kron|lamb(?!da)|lars|lion|madgrad|muon|novograd|ranger|rmsprop|scion"
    "|shampoo|signsgd|signum|sm3|soap|sophia|tiger|yogi"
)
_WRAPPED = ("optimizer", "optim", "base_optimizer", "base")
# Under these names, an optimizer says whether its weight decay bypasses the normalization.
_DECOUPLED = ["decoupled_weight_decay", "weight_decouple", "decouple_decay", "decouple"]
_DECOUPLED += ["is_adamw", "adam_w_mode", "adamw_mode"]
_COUPLED_IN_TORCH = ("Adadelta", "Adagrad", "Adam", "Adamax", "NAdam", "RAdam", "RMSprop")


class Traits(NamedTuple):
    """How an optimizer treats one parameter group.

    Attributes:
        normalizes: Whether the size of its update is independent of the size of the gradient.
        decouples_decay: Whether it shrinks the weights by `lr * weight_decay`, beside that update.
    """

    group: dict[str, Any]
    normalizes: bool
    decouples_decay: bool


class TraitsOf:
    """Gives the traits of each parameter group that gossips.

    Args:
        logs: Whether this rank says what it has assumed of an unknown optimizer.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, logs: bool) -> None:
        self._optimizer, self._logs = optimizer, logs
        self._groups: list[int] = []
        self._traits: list[Traits] = []

    def __call__(self) -> list[Traits]:
        if (groups := list(map(id, self._optimizer.param_groups))) != self._groups:
            members = getattr(self._optimizer, "optimizers", [self._optimizer])
            traits = [self._find(each, group) for each in members for group in each.param_groups]
            self._groups, self._traits = groups, traits
        return [each for each in self._traits if each.group.get("gossip", True)]

    def _find(self, optimizer: Any, group: dict[str, Any]) -> Traits:
        layers = list(_layers(optimizer))
        names = _names(tuple(map(type, layers)))
        if "normalizes" in group:
            normalizes = bool(group["normalizes"])
        elif _SELF_TUNING.search(names) or group.get("lr") is None:
            normalizes = False
        elif _NORMALIZING.search(names) or "sgd" in names:
            normalizes = bool(_NORMALIZING.search(names))
        else:
            normalizes = "betas" in group
            self._say_what_was_assumed(type(optimizer).__name__, normalizes)
        return Traits(group, normalizes, _decouples_decay(layers[-1], group))

    def _say_what_was_assumed(self, name: str, normalizes: bool) -> None:
        if self._logs:
            self._logs = False
            logger.warning(
                "%s is taken to %s. If not, set 'normalizes': %s in its parameter groups.",
                name,
                "normalize its gradient as Adam does, so its steps get the gain"
                if normalizes
                else "follow the size of its gradient as SGD does, so its steps get no gain",
                not normalizes,
            )


def _layers(optimizer: Any) -> Iterator[Any]:
    """Yield an optimizer and those inside it, such as the one that a Lookahead wraps."""
    yield optimizer
    inside = (vars(optimizer).get(name) for name in _WRAPPED)
    if found := next((x for x in inside if isinstance(x, torch.optim.Optimizer)), None):
        yield from _layers(found)


@cache
def _names(kinds: tuple[type, ...]) -> str:
    return " ".join(base.__name__.lower() for kind in kinds for base in kind.__mro__)


def _decouples_decay(optimizer: Any, group: dict[str, Any]) -> bool:
    options = vars(optimizer) | group
    if options.get("fixed_decay"):  # That decay does not follow the rate at all.
        return False
    if flags := [options[name] for name in _DECOUPLED if name in options]:
        return bool(flags[0])
    of_torch = (x for x in type(optimizer).__mro__ if x.__module__.startswith("torch.optim."))
    return next(of_torch, type(optimizer)).__name__ not in _COUPLED_IN_TORCH
