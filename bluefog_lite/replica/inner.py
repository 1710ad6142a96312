"""The wrapper's view of the user's own optimizer, which is called the inner optimizer."""

from collections import defaultdict
from collections.abc import Callable
from operator import is_
from typing import Any, NamedTuple

import torch

from bluefog_lite.replica.chain import parameters_of
from bluefog_lite.replica.copies import ParameterCopies
from bluefog_lite.replica.sharding import ShardGradients, ignored_by_ddp, is_sharded, local

Closure = Callable[[], Any]

_ADDITIVE = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW, torch.optim.RMSprop)


class Scaling(NamedTuple):
    """What a GradScaler tells `step()`. Both fields are None if the step uses no scaler."""

    found_inf: Any = None
    grad_scale: torch.Tensor | None = None


class InnerOptimizer:
    """Selects the inner optimizer's parameters that gossip, and takes that optimizer's step.

    Of a sharded parameter, the methods return this rank's shard.

    Attributes:
        shard_gradients: The gradients of those shards, during a step.
        modules: The modules that the optimizer trains.
        trained: The ids of the parameters that gossip. They are in a parameter group that does not
            stay local, and have required gradients at some time. A parameter that is frozen later
            keeps gossiping, because its values may still differ between the ranks.
        copies: The copies of the parameters that the optimizer keeps.
        step_function: If set, this function replaces the optimizer's step. It is called with each
            parameter that has a gradient, and with that parameter's group.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, modules: list[torch.nn.Module]) -> None:
        self.optimizer = optimizer
        self.modules = modules
        self.trained: set[int] = set()
        self._ignored = ignored_by_ddp(modules)
        self._all_trained: list[torch.Tensor] = []  # The latest parameters, if all were trained.
        self.is_sharded = any(map(is_sharded, self.whole_parameters()))
        self.shard_gradients = ShardGradients(())
        self.step_function: Callable[[torch.Tensor, dict[str, Any]], None] | None = None
        self._scaling: Scaling | None = None
        self.copies = ParameterCopies(optimizer, is_known=self._is_known())

    def whole_parameters(self) -> list[torch.Tensor]:
        """Return the parameters of all groups, in the order of the optimizer's state dict."""
        return parameters_of(self.optimizer)

    def all_parameters(self) -> list[torch.Tensor]:
        """Return the same, with shards in place of sharded parameters."""
        parameters = self.whole_parameters()
        return list(map(local, parameters)) if self.is_sharded else parameters

    def gossiping_groups(self) -> list[dict[str, Any]]:
        """Return the parameter groups that do not stay local."""
        return [group for group in self.optimizer.param_groups if group.get("gossip", True)]

    def parameters(self) -> list[torch.Tensor]:
        """Return each parameter that gossips once, including any that has just been unfrozen."""
        listed: list[torch.Tensor] = []
        for group in self.gossiping_groups():
            listed += group["params"]
        listed = list(map(local, listed)) if self.is_sharded else listed
        listed = [x for x in listed if id(x) not in self._ignored] if self._ignored else listed
        # This runs twice in each step, so the usual case needs no loop in Python.
        if len(listed) == len(self._all_trained) and all(map(is_, listed, self._all_trained)):
            return listed
        by_id = dict(zip(map(id, listed), listed, strict=True))
        if self.trained.issuperset(by_id):
            self._all_trained = list(by_id.values())
            return list(self._all_trained)
        self.trained.update(key for key, each in by_id.items() if each.requires_grad)
        return [each for key, each in by_id.items() if key in self.trained]

    def positions_and_groups(self, parameters: list[torch.Tensor]) -> list[tuple[int, Any]]:
        """Return each parameter's position in the optimizer, which unfreezing keeps, and group."""
        owners = (group for group in self.optimizer.param_groups for _ in group["params"])
        members = zip(self.all_parameters(), owners, strict=True)
        by_id = {id(x): (position, group) for position, (x, group) in enumerate(members)}
        return [by_id[id(x)] for x in parameters]

    def local_positions(self) -> set[int]:
        """Return the positions of the parameters that stay local."""
        groups = self.optimizer.param_groups
        gossips = (group.get("gossip", True) for group in groups for _ in group["params"])
        pairs = enumerate(zip(self.all_parameters(), gossips, strict=True))
        return {at for at, (x, flag) in pairs if not flag or id(x) in self._ignored}

    def gradients(self) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """Return the gradients that exist: first the shared parameters', then the local ones'."""
        gradients: list[Any] = [each.grad for each in self.whole_parameters()]
        if self.is_sharded:
            gradients = [getattr(each, "_local_tensor", each) for each in gradients]
        if not self._ignored and len(self.gossiping_groups()) == len(self.optimizer.param_groups):
            return [each for each in gradients if each is not None], []
        own, found = self.local_positions(), [x for x in enumerate(gradients) if x[1] is not None]
        return [x for at, x in found if at not in own], [x for at, x in found if at in own]

    def scale_gradients(self, factor: float) -> None:
        """Multiply the gradients of the parameters that gossip."""
        if factor != 1 and (gradients := {id(each): each for each in self.gradients()[0]}):
            with torch.no_grad():
                torch._foreach_mul_(list(gradients.values()), factor)

    def parameters_by_position(self) -> list[torch.Tensor | None]:
        """Return `all_parameters()`, with None in place of each one that does not gossip."""
        return [each if id(each) in self.trained else None for each in self.all_parameters()]

    def step(self, closure: Closure | None, options: dict[str, Any]) -> Any:
        """Update the parameters without communicating, and return the closure's loss."""
        scaling, self._scaling = self._scaling, None
        if scaling is not None:
            vars(self.optimizer).update(scaling._asdict())
            try:
                return self.step(closure, options)
            finally:
                for name in Scaling._fields:
                    delattr(self.optimizer, name)
        if self.is_sharded:
            with self.shard_gradients.passed_on():
                return self.optimizer.step(*[closure] if closure else [], **options)
        if self.step_function is None:
            return self.optimizer.step(*[closure] if closure else [], **options)
        loss = None if closure is None else closure()
        with torch.no_grad():
            for group in self.optimizer.param_groups:
                for parameter in group["params"]:
                    if parameter.grad is not None:
                        self.step_function(parameter, group)
        return loss

    def evaluates_closure_once(self) -> bool:
        """Return whether the step is known to call a closure only once, before anything else."""
        return self._is_known() and type(self.optimizer) is not torch.optim.LBFGS

    def _is_known(self) -> bool:
        return type(self.optimizer).__module__.startswith(("torch.optim.", "bluefog_lite."))

    def is_additive(self) -> bool:
        """Return whether the step is known to add a change that is independent of the weights."""
        inner: Any = self.optimizer
        if type(inner) not in _ADDITIVE or self.step_function is not None:
            return False
        has_hooks = inner._optimizer_step_pre_hooks or inner._optimizer_step_post_hooks
        return not (has_hooks or any(group.get("weight_decay") for group in inner.param_groups))

    def leave_scaling_to_the_step(self, scaling: Scaling) -> bool:
        """Let a fused optimizer unscale and skip on the GPU, so that the host need not wait.

        Returns whether the optimizer can do that.
        """
        is_on_gpu = isinstance(scaling.found_inf, torch.Tensor) and scaling.found_inf.is_cuda
        is_fused = is_on_gpu and getattr(self.optimizer, "_step_supports_amp_scaling", False)
        self._scaling = scaling if is_fused and self.step_function is None else None
        return self._scaling is not None

    def unscale_gradients(self, scaling: Scaling) -> bool:
        """Do the work that a GradScaler leaves to `step()`. Return False after an overflow."""
        found_inf, scale = scaling
        if found_inf is not None and found_inf:
            return False
        if scale is not None:
            self._divide_gradients(scale)
        return True

    def unscale_now(self) -> None:
        """Unscale any gradients that were left to a fused optimizer. It still does the skipping."""
        if self._scaling is not None and self._scaling.grad_scale is not None:
            self._divide_gradients(self._scaling.grad_scale)
            self._scaling = Scaling(self._scaling.found_inf)

    def _divide_gradients(self, scale: torch.Tensor) -> None:
        gradients = [x.grad for x in dict.fromkeys(self.whole_parameters())]
        by_device = defaultdict(list)
        for gradient in (each for each in gradients if each is not None):
            if gradient.is_sparse or is_sharded(gradient):
                gradient.div_(scale.to(gradient.device))
            else:
                by_device[gradient.device].append(gradient)
        for device, dense in by_device.items():
            torch._foreach_div_(dense, scale.to(device).reshape(()))

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load the state. Groups keep this package's options unless the state says otherwise."""
        old_groups = list(map(dict, self.optimizer.param_groups))
        self.optimizer.load_state_dict(state_dict)
        self.copies.after_load()
        for group, old in zip(self.optimizer.param_groups, old_groups, strict=True):
            for name in old.keys() & {"gossip", "normalizes"}:
                group.setdefault(name, old[name])


def dense_gradients(parameters: list[torch.Tensor]) -> list[torch.Tensor]:
    """Return each parameter's gradient as a dense tensor, or zeros if it has no gradient."""
    gradients = (torch.zeros_like(p) if p.grad is None else p.grad for p in parameters)
    return [each if each.layout is torch.strided else each.to_dense() for each in gradients]
