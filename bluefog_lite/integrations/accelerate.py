"""`GossipAccelerator`, which takes the place of Accelerate's `Accelerator`."""

import contextlib
import copy
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator, DistributedType

import bluefog_lite as bf
from bluefog_lite.integrations import _common

__all__ = ["GossipAccelerator"]

OWN_STATE = "gossip"  # The subfolder of a checkpoint that holds each rank's state.


class GossipAccelerator(Accelerator):
    """An `Accelerator` whose processes gossip, and do not use DistributedDataParallel.

    The processes' models differ, so evaluate inside `averaged`. `get_state_dict`, `save_model` and
    `save_state` give the mean, and all processes must call them. `save_state` also keeps each
    process's own state for `load_state`. `log` adds the optimizers' `gossip_stats`.

    Args:
        *args: The arguments of `Accelerator`.
        gossip: The options of `DistributedOptimizer`, such as ``{"compression": "1bit"}``.
        **kwargs: The keyword arguments of `Accelerator`.

    Raises:
        TypeError: If `gossip` has an unknown option.
        ValueError: If Accelerate is set to use FSDP, DeepSpeed or Megatron.
    """

    def __init__(self, *args: Any, gossip: Mapping[str, Any] | None = None, **kwargs: Any) -> None:
        options = _common.checked_options(gossip)
        if needs_the_cpu_flag():
            kwargs.setdefault("cpu", True)
        super().__init__(*args, **kwargs)
        self._use_gossip(options)

    def _use_gossip(self, options: dict[str, Any], may_be_elastic: bool = False) -> None:
        kind = self.distributed_type
        if kind in (DistributedType.FSDP, DistributedType.DEEPSPEED, DistributedType.MEGATRON_LM):
            raise ValueError(f"{kind.value} synchronizes all processes, so turn it off for gossip")
        _common.join_job(self.num_processes, may_be_elastic)
        self._gossip, self._is_preparing = options, False
        self._sampler: Any = None  # `GossipTrainer` sets it if ranks come and go.
        self._averaged: list[torch.nn.Module] = []
        if self.dataloader_config.dispatch_batches is None:  # Rank 0 would send out every batch.
            self.dataloader_config.dispatch_batches = False

    def prepare(self, *args: Any, **kwargs: Any) -> Any:
        self._is_preparing = True  # The models may still move to their device.
        try:
            result = super().prepare(*args, **kwargs)
        finally:
            self._is_preparing = False
        self._wrap_optimizers()
        return result

    def prepare_model(
        self, model: torch.nn.Module, device_placement: Any = None, evaluation_mode: bool = False
    ) -> Any:
        # This mode does all but wrap the model in DistributedDataParallel.
        model = super().prepare_model(model, device_placement, evaluation_mode=True)
        self._wrap_optimizers()
        return model

    def prepare_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        optimizer = super().prepare_optimizer(*args, **kwargs)
        self._wrap_optimizers()
        return optimizer

    def backward(self, loss: torch.Tensor, **kwargs: Any) -> None:
        self._wrap_optimizers(even_without_a_model=True)
        _common.warn_if_nothing_gossips(self._optimizers, "Pass the optimizer to `prepare` too.")
        super().backward(loss, **kwargs)

    def _wrap_optimizers(self, even_without_a_model: bool = False) -> None:
        for each in () if self._is_preparing else self._optimizers:
            if not isinstance(each.optimizer, bf.DistributedOptimizer):
                models = _common.modules_trained_by(each, self._models)
                if models or even_without_a_model:
                    wrapper = _common.wrap(each.optimizer, models, self._gossip)
                    # With a scaler, Accelerate has remembered the inner optimizer's `step`.
                    each.__init__(wrapper, device_placement=False, scaler=each.scaler)

    def _wrappers(self) -> list[Any]:
        optimizers = (each.optimizer for each in self._optimizers)
        return [each for each in optimizers if isinstance(each, bf.DistributedOptimizer)]

    def no_sync(self, model: torch.nn.Module) -> Any:
        return _common.no_sync(self._wrappers())

    @contextlib.contextmanager
    def averaged(self, *models: torch.nn.Module) -> Iterator[None]:
        """Give the models their mean over the processes within a `with` block.

        All processes must enter the block. See `bluefog_lite.averaged`.

        Args:
            *models: The models to average. The default is all that have been prepared.

        Yields:
            Nothing.
        """
        with self._use_the_mean(list(models or self._models), restore_frozen=True):
            yield

    @contextlib.contextmanager
    def _use_the_mean(self, models: list[Any], restore_frozen: bool = False) -> Iterator[None]:
        before, group = self._averaged, self._gossip.get("group")
        new = [each for each in models if each not in before]
        with bf.averaged(new, group=group, restore_frozen=restore_frozen):
            self._averaged = before + new
            try:
                yield
            finally:
                self._averaged = before

    def get_state_dict(self, model: torch.nn.Module, unwrap: bool = True) -> Any:
        with self._use_the_mean([model]):
            return copy.deepcopy(super().get_state_dict(model, unwrap))

    def save_state(self, *args: Any, **kwargs: Any) -> Any:
        if self._averaged:
            raise ValueError("save_state needs each rank's own model: call it after `averaged`")
        with self._inner_optimizers() as own, own.marking() as mark:
            folder = super().save_state(*args, **kwargs)
        own.save(Path(folder, OWN_STATE), mark)
        return folder

    def load_state(self, *args: Any, **kwargs: Any) -> None:
        folders = []
        hook = self.register_load_state_pre_hook(lambda models, folder: folders.append(folder))
        with hook, self._inner_optimizers() as own, own.reading_mark() as mark:
            super().load_state(*args, **kwargs)
        own.load(Path(folders[0], OWN_STATE), mark)

    @contextlib.contextmanager
    def _inner_optimizers(self) -> Iterator[_common.OwnState]:
        """Let the stack save or load plain optimizer states, which suit any rank or trainer."""
        own = _common.OwnState(self._models, self._wrappers(), self.scaler, "", self._sampler)
        wrapped = [(x, x.optimizer) for x in self._optimizers if x.optimizer in self._wrappers()]
        try:
            for each, wrapper in wrapped:
                each.optimizer = wrapper.optimizer
            yield own
        finally:
            for each, wrapper in wrapped:
                each.optimizer = wrapper

    def log(self, values: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        super().log(_common.figures_to_log(self._wrappers()) | values, *args, **kwargs)


def needs_the_cpu_flag() -> bool:
    """Return whether Accelerate would take each of several CPU processes for the only one."""
    devices = (getattr(torch, name, None) for name in ("cuda", "xpu", "mps", "npu", "hpu"))
    has_devices = any(each is not None and each.is_available() for each in devices)
    return not has_devices and int(os.environ.get("WORLD_SIZE", 1)) > 1
