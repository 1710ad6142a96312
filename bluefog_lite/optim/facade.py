"""Makes a wrapper look like the optimizer inside it, to schedulers, scalers and `isinstance`."""

from collections.abc import Callable
from typing import Any

import torch

_OURS = ("optimizer", "found_inf", "grad_scale")  # the last two are a GradScaler's
_ADDITIVE = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW, torch.optim.RMSprop)


class OptimizerFacade(torch.optim.Optimizer):
    """It has no groups or state of its own: all are looked up on the inner optimizer each time."""

    _step_supports_amp_scaling = True  # or a GradScaler would skip `step`, and with it the exchange

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise TypeError(f"optimizer must be a torch optimizer, not {type(optimizer).__name__}")
        if isinstance(optimizer, OptimizerFacade):
            raise ValueError("this optimizer is distributed already")
        self.optimizer = optimizer

    def __getattr__(self, name: str) -> Any:
        if name == "optimizer":
            raise AttributeError(name)
        return getattr(self.optimizer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        is_ours = name.startswith("_") or name in _OURS or hasattr(type(self), name)
        is_inner = not is_ours and hasattr(vars(self).get("optimizer"), name)
        setattr(self.optimizer, name, value) if is_inner else object.__setattr__(self, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> type[Any]:
        return type(self.optimizer)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.optimizer!r})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise TypeError(
            "a distributed optimizer belongs to its rank: copy or save its state_dict()"
        )

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        """Reset the gradients. The arguments go to the inner optimizer's `zero_grad()`."""
        self.optimizer.zero_grad(*args, **kwargs)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a parameter group to the inner optimizer. All ranks must add the same group.

        Args:
            param_group: The parameters and their options. With `"gossip": False`, the group stays
                local.
        """
        self.optimizer.add_param_group(param_group)

    def _all_parameters(self) -> list[torch.Tensor]:
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

    def _adapt(self, closure: Callable[[], Any] | None, options: dict[str, Any]) -> Any:
        return self.optimizer.step(*[closure] if closure else [], **options)

    def _evaluates_once(self) -> bool:
        """Whether the inner step is known to call a closure only once, before all else."""
        kind = type(self.optimizer)
        is_known = kind.__module__.startswith(("torch.optim.", "bluefog_lite."))
        return is_known and kind is not torch.optim.LBFGS

    def _is_additive(self) -> bool:
        inner: Any = self.optimizer
        if type(inner) not in _ADDITIVE:
            return False
        has_hooks = inner._optimizer_step_pre_hooks or inner._optimizer_step_post_hooks
        return not (has_hooks or any(group.get("weight_decay") for group in inner.param_groups))

    def _forget_scaler(self) -> None:
        """A GradScaler leaves these behind if `step` raises, and would then apply both scales."""
        for name in ("found_inf", "grad_scale"):
            vars(self).pop(name, None)

    def _unscale_gradients(self) -> bool:
        """Does what a GradScaler leaves to `step`. Returns whether the gradients are finite."""
        found_inf, scale = vars(self).get("found_inf"), vars(self).get("grad_scale")
        if found_inf is not None and found_inf:
            return False
        if scale is not None:
            for parameter in dict.fromkeys(self._all_parameters()):
                if parameter.grad is not None:
                    parameter.grad.div_(scale.to(parameter.device))
        return True
