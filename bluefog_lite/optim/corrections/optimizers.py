"""What the corrections must know of the inner optimizer, for which torch has no interface.

The answers come from the names of its classes, and from the options in its parameter groups. A gain
for an optimizer that does not normalize would be too high a rate, so a doubtful one gets none.
"""

import logging
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from bluefog_lite.replica.chain import members_of

logger = logging.getLogger(__name__)


def _words(alternatives: str) -> re.Pattern[str]:
    """Return a pattern for the start of a word in a class's name: "lion" is not in "Million"."""
    return re.compile(f"(?:(?<![A-Za-z])|(?=[A-Z]))(?i:{alternatives})")


# These choose their own step size, so a rate must not be raised for them.
_SELF_TUNING = _words("prodigy|dadapt|adadelta|adamg\\b|dog|dowg|mechanic|rprop|lbfgs|alig\\b")
# The steps of these grow with the gradient, even if they have Adam's name or options.
_NOT_NORMALIZING = _words("(?<!sign)sgd|adai\\b|adasmooth|avagrad|padam\\b|scalableshampoo")
_NORMALIZING = _words(
    "ada(?!pt)|ademamix|adopt|apollo\\b|came\\b|dion|fromage|galore|kron|lamb(?!da)|lars|lion"
    "|madgrad|mars|muon|novograd|ranger|rmsprop|scion|signsgd|signum|sm3|soap|sophia|tiger|yogi"
)
# These give all directions of a matrix steps of about the same length.
_WHITENING = _words("kron|muon|scion|shampoo|soap")
_WRAPPED = ("optimizer", "optim", "base_optimizer", "base")
# Under these names, an optimizer says whether its weight decay bypasses the normalization.
_DECOUPLED = ["decoupled_weight_decay", "weight_decouple", "decouple_decay", "decouple"]
_DECOUPLED += ["is_adamw", "adam_w_mode", "adamw_mode"]
_ALWAYS_DECOUPLED = _words("adan\\b|novograd")
_COUPLED = _words("adagrad|adamax\\b|lars|rmsprop")


class Traits(NamedTuple):
    """How an optimizer treats one parameter group.

    Attributes:
        normalizes: Whether the size of its update is independent of the size of the gradient.
        decouples_decay: Whether it shrinks the weights by `lr * weight_decay`, beside that update.
        recompiles: Whether it compiles its step anew for each number that is not in a tensor.
    """

    group: dict[str, Any]
    normalizes: bool
    decouples_decay: bool
    recompiles: bool


class TraitsOf:
    """Gives the traits of each parameter group that gossips.

    Args:
        logs: Whether this rank says what it has assumed of an unknown optimizer.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, logs: bool) -> None:
        self._optimizer, self._logs = optimizer, logs
        self._found_for: list[tuple[int, Any]] = []
        self._traits: list[Traits] = []

    def __call__(self) -> list[Traits]:
        groups = self._optimizer.param_groups
        if (key := [(id(each), each.get("normalizes")) for each in groups]) != self._found_for:
            self._found_for, self._traits = key, list(map(self._find, groups))
        return [each for each in self._traits if each.group.get("gossip", True)]

    def _find(self, group: dict[str, Any]) -> Traits:
        layers = list(_layers(self._optimizer, group))
        innermost = layers[-1]
        names, options = _names(innermost), vars(innermost) | group
        has_a_rate = group.get("lr") is not None and not options.get("relative_step")
        if "normalizes" in group:
            normalizes = bool(group["normalizes"])
        elif not has_a_rate or any(_SELF_TUNING.search(_names(each)) for each in layers):
            normalizes = False
        elif _NOT_NORMALIZING.search(names) or _NORMALIZING.search(names):
            normalizes = not _NOT_NORMALIZING.search(names)
        else:
            normalizes = "betas" in group and "eps" in group  # An epsilon guards a division.
            self._say_what_was_assumed(type(innermost).__name__, normalizes)
        recompiles = any(x.__module__.startswith("torchao.") for x in type(innermost).__mro__)
        return Traits(group, normalizes, _decouples_decay(innermost, options), recompiles)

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


def has_updates_of_full_rank(optimizer: torch.optim.Optimizer) -> bool:
    layers = (each for group in optimizer.param_groups for each in _layers(optimizer, group))
    return any(_WHITENING.search(_names(each)) for each in layers)


def _layers(optimizer: Any, group: dict[str, Any]) -> Iterator[Any]:
    """Yield the optimizers around a group, such as a Lookahead, a chain and then its member."""
    yield optimizer
    members = (x for x in members_of(optimizer) if any(own is group for own in x.param_groups))
    for each in [*map(vars(optimizer).get, _WRAPPED), *members]:
        if isinstance(each, torch.optim.Optimizer) and each is not optimizer:
            yield from _layers(each, group)
            break


def _names(optimizer: Any) -> str:
    return " ".join(base.__name__ for base in type(optimizer).__mro__)


def _decouples_decay(optimizer: Any, options: dict[str, Any]) -> bool:
    if options.get("fixed_decay"):  # That decay does not follow the rate at all.
        return False
    if _ALWAYS_DECOUPLED.search(_names(optimizer)):
        return True
    if flags := [options[name] for name in _DECOUPLED if name in options]:
        return bool(flags[0])
    # Older versions of torch's Adam have no flag, and other packages' Adam is often AdamW.
    return not (isinstance(optimizer, torch.optim.Adam) or _COUPLED.search(_names(optimizer)))
