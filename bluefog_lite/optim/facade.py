"""Makes a wrapper look like the optimizer inside it, to schedulers, scalers and `isinstance`."""

from typing import Any

import torch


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
        is_inner = name in ("param_groups", "state", "defaults")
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
        self.optimizer.zero_grad(*args, **kwargs)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optimizer.add_param_group(param_group)

    def unscale_gradients(self) -> bool:
        """Does what a GradScaler leaves to `step`. Returns whether the gradients are finite."""
        found_inf, scale = vars(self).get("found_inf"), vars(self).get("grad_scale")
        if found_inf is not None and found_inf:
            return False
        if scale is not None:
            for group in self.optimizer.param_groups:
                for parameter in group["params"]:
                    if parameter.grad is not None:
                        parameter.grad.div_(scale.to(parameter.device))
        return True
