"""What the rules with a momentum of their own have in common."""

from collections.abc import Sequence
from typing import Any

import torch

from bluefog_lite.optim.rules.base import Step, UpdateRule


class MomentumRule(UpdateRule):
    """`beta` is by default the inner SGD's momentum, which it replaces; or if that is 0, 0.9."""

    def __init__(self, beta: float | None = None) -> None:
        if beta is not None and not 0 <= beta < 1:
            raise ValueError(f"beta must be from 0 to below 1, not {beta}")
        self.beta = beta

    def check(self, optimizer: torch.optim.Optimizer) -> None:
        is_odd = any(
            group.get("nesterov") or group.get("maximize") for group in optimizer.param_groups
        )
        if is_odd or not isinstance(optimizer, torch.optim.SGD):
            raise ValueError(
                f"{type(self).__name__} is a momentum of its own, so it needs torch.optim.SGD, "
                'without nesterov or maximize. algorithm="gradient_tracking" takes any optimizer.'
            )

    def _betas(self, groups: list[dict[str, Any]]) -> list[float]:
        return [(group["momentum"] or 0.9) if self.beta is None else self.beta for group in groups]

    def _adapt_plainly(self, step: Step, gradients: Sequence[torch.Tensor] | None = None) -> None:
        momenta = [(group, group["momentum"]) for group in step.groups]
        try:
            for group, _ in momenta:
                group["momentum"] = 0
            step.adapt(gradients)
        finally:
            for group, momentum in momenta:
                group["momentum"] = momentum
