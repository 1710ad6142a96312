"""AccumAdamW, a local optimizer that suits the small batches of decentralized training."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from bluefog_lite.arguments import whole_number


class AccumAdamW(torch.optim.Optimizer):
    """AccumAdamW is a variant of AdamW whose moments are less noisy on small batches.

    The method is AccumAdam (Wang et al. 2025) with decoupled weight decay. It is an ordinary torch
    optimizer that does not communicate, so wrap it in `DistributedOptimizer` to train on several
    ranks. Each step is an AdamW step with the moments::

        m = β₁M + (1 − β₁)g;  v = β₂V + (1 − β₂)g²

    Here g is the current gradient, and M and V are the stored moments. M and V are updated only
    once every `accumulate` steps, from the mean gradient of those steps.

    Args:
        params: The parameters to optimize, or dicts that define parameter groups.
        lr: The learning rate.
        betas: The decay rates β₁ and β₂ of the first and second moments.
        eps: A term that is added to the denominator for numerical stability.
        weight_decay: The coefficient of decoupled weight decay.
        accumulate: The number of steps between updates of the stored moments. With 1, this
            optimizer is AdamW.

    Raises:
        ValueError: If an option is negative, a beta is 1 or more, or `accumulate` is below 1.

    Example:
        >>> x = torch.zeros((), requires_grad=True)
        >>> optimizer = bf.AccumAdamW([x], lr=0.1, weight_decay=0.0, accumulate=2)
        >>> for _ in range(4):
        ...     optimizer.zero_grad()
        ...     (3 * x).backward()  # a constant gradient moves x by lr in each step
        ...     optimizer.step()
        >>> round(x.item(), 3)
        -0.4
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        accumulate: int = 4,
    ) -> None:
        if not (min(lr, eps, weight_decay, *betas) >= 0 and max(betas) < 1):
            raise ValueError(
                "lr, eps, weight_decay and betas must not be negative, and betas below 1"
            )
        options = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        accumulate = whole_number("accumulate", accumulate, 1)
        super().__init__(params, {**options, "accumulate": accumulate})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient.

        Args:
            closure: A function that evaluates the model, computes the gradients and returns the
                loss.

        Returns:
            The closure's loss, or None if there is no closure.
        """
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            for group in self.param_groups:
                for parameter in group["params"]:
                    if parameter.grad is not None:
                        self._update(parameter, parameter.grad.to_dense(), group)
        return loss

    def _update(self, x: torch.Tensor, g: torch.Tensor, group: dict[str, Any]) -> None:
        """Update the parameter x with its gradient g."""
        state, (beta1, beta2), window = self.state[x], group["betas"], group["accumulate"]
        if not state:
            state.update({key: torch.zeros_like(x) for key in ("first", "second", "mean")}, step=0)
        tensors = (x, g, state["first"], state["second"], state["mean"])
        x, g, first, second, mean = map(torch.view_as_real, tensors) if x.is_complex() else tensors
        state["step"] = steps = int(state["step"]) + 1
        rate, exponent = float(group["lr"]), math.ceil(steps / window)
        m, v = first.lerp(g, 1 - beta1), second.lerp(g.square(), 1 - beta2)
        root = v.div_(1 - beta2**exponent).sqrt_().add_(group["eps"])
        x.mul_(1 - rate * group["weight_decay"])
        x.addcdiv_(m, root, value=-rate / (1 - beta1**exponent))
        mean.add_(g, alpha=1 / window)
        if steps % window == 0:
            first.lerp_(mean, 1 - beta1)
            second.lerp_(mean.square(), 1 - beta2)
            mean.zero_()
