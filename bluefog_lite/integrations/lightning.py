"""`GossipStrategy`, for Lightning's `Trainer` and for Fabric."""

import contextlib
import copy
import os
import shutil
import weakref
from pathlib import Path
from typing import Any

import lightning.fabric.strategies as fabric
import lightning.pytorch as pl
import torch
from lightning.fabric.plugins.environments import TorchElasticEnvironment
from lightning.fabric.strategies.strategy import _BackwardSyncControl

import bluefog_lite as bf
from bluefog_lite.integrations import _common

__all__ = ["GossipStrategy"]


class _Launched(TorchElasticEnvironment):
    """The processes that bfrun or torchrun has started, whatever `devices` and `num_nodes` say."""

    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        pass


class _Gossiping:
    """What the strategies for `Trainer` and for Fabric have in common."""

    _options: dict[str, Any]
    parallel_devices: list[torch.device]
    local_rank: int
    global_rank: int
    world_size: int

    @property
    def root_device(self) -> torch.device:
        return self.parallel_devices[self.local_rank % len(self.parallel_devices)]

    @property
    def distributed_sampler_kwargs(self) -> dict[str, int]:
        return {"num_replicas": self.world_size, "rank": self.global_rank}

    def setup_environment(self) -> None:
        super().setup_environment()  # type: ignore[misc]
        _common.join_job(self.world_size)

    def _wrap(self, optimizer: Any, modules: list[torch.nn.Module]) -> Any:
        if isinstance(optimizer, bf.DistributedOptimizer):
            return optimizer
        wrapper = _common.wrap(optimizer, modules, self._options)
        wrapper._step_supports_amp_scaling = False  # Lightning could not clip otherwise.
        return wrapper

    def optimizer_step(self, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        precision = getattr(self, "precision_plugin", None) or getattr(self, "precision", None)
        has_scaler = getattr(precision, "scaler", None) is not None
        steps = has_scaler and optimizer.gossip_stats()["step"]
        result = super().optimizer_step(optimizer, *args, **kwargs)  # type: ignore[misc]
        if has_scaler and optimizer.gossip_stats()["step"] == steps:
            # The scaler has skipped the step, but the peers wait for this rank to mix.
            optimizer.zero_grad()
            optimizer.step()
        return result

    def _averaged(self, modules: list[torch.nn.Module]) -> Any:
        return bf.averaged(modules, group=self._options.get("group"), restore_frozen=False)


class GossipStrategy(_Gossiping, pl.strategies.DDPStrategy):
    """A strategy whose processes gossip, and do not use DistributedDataParallel.

    Pass it as ``strategy=`` to a `Trainer` or to Fabric. A checkpoint file holds the mean of the
    processes' models. The folder beside it, whose name ends in ".gossip", keeps each process's own
    state for resuming. A `Trainer` also validates, tests and predicts with the mean, and logs the
    optimizers' `gossip_stats`.

    Args:
        **options: The options of `DistributedOptimizer`, such as ``compression="1bit"``.

    Raises:
        TypeError: If an option is unknown.
    """

    _precision = None  # Fabric reads this before it sets the accelerator.

    def __init__(self, **options: Any) -> None:
        is_launched = {"RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys()
        super().__init__(cluster_environment=_Launched() if is_launched else None)
        self._options = _common.checked_options(options)
        self._mean = contextlib.ExitStack()  # It is open during an evaluation.
        self._is_averaged = False
        self._mean_buffers: dict[str, torch.Tensor] = {}
        self._loaded_path: Any = None

    def __setattr__(self, name: str, value: Any) -> None:
        # Fabric has a hierarchy of strategies of its own. Its accelerator shows that it is in use.
        if name == "accelerator" and value and not isinstance(value, pl.accelerators.Accelerator):
            self.__class__ = _ForFabric
            _ForFabric.__init__(self, self.cluster_environment)
        object.__setattr__(self, name, value)

    def setup(self, trainer: Any) -> None:
        if trainer.state.fn == "fit":
            # Lightning would broadcast in every step whether rank 0 has got SIGTERM.
            trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None
            super().setup(trainer)
        else:  # The base class would overwrite all models with rank 0's.
            self.accelerator.setup(trainer)
            self.precision_plugin.convert_module(self.model)
            self.model_to_device()
            self.setup_precision_plugin()

    def configure_ddp(self) -> None:
        pass

    def setup_optimizers(self, trainer: Any) -> None:
        super().setup_optimizers(trainer)
        self.optimizers: list[Any] = [self._wrap(each, [self.model]) for each in self.optimizers]

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        trainer = self.lightning_module.trainer
        if (
            trainer._logger_connector.should_update_logs
            and not trainer.fit_loop._should_accumulate()
        ):
            step = trainer.fit_loop.epoch_loop._batches_that_stepped
            for logger in trainer.loggers:
                logger.log_metrics(_common.figures_to_log(self.optimizers), step)
        for optimizer in self.optimizers:  # The step need not call the module's `forward`.
            optimizer.start_gossip()
        return super().training_step(*args, **kwargs)

    def block_backward_sync(self) -> Any:
        return _common.no_sync(self.optimizers)

    def _all_modules(self) -> list[torch.nn.Module]:
        """Return the model, and the moving averages of it that callbacks keep."""
        callbacks = self.lightning_module.trainer.callbacks
        copies = (getattr(each, "_average_model", None) for each in callbacks)
        return [self.model, *(each for each in copies if each is not None)]

    def _use_the_mean(self, *_: Any) -> None:
        self._mean.enter_context(self._averaged(self._all_modules()))
        self._mean_buffers = {name: each.clone() for name, each in self.model.named_buffers()}
        self._is_averaged = True

    def _use_own_values(self, *_: Any) -> None:
        """Undo `_use_the_mean`, but keep what the module's hooks have written to its buffers."""
        before, self._mean_buffers = self._mean_buffers, {}
        edited = {
            name: each.clone()
            for name, each in self.model.named_buffers()
            if name in before and not each.to_dense().equal(before[name].to_dense().to(each))
        }
        self._mean.close()
        self._is_averaged = False
        for name, value in edited.items():
            with torch.inference_mode(self.model.get_buffer(name).is_inference()):
                self.model.get_buffer(name).resize_as_(value).copy_(value)

    on_validation_start = on_test_start = on_predict_start = _use_the_mean
    on_validation_end = on_test_end = on_predict_end = on_exception = _use_own_values

    def lightning_module_state_dict(self) -> dict[str, Any]:
        with contextlib.nullcontext() if self._is_averaged else self._averaged([self.model]):
            return copy.deepcopy(super().lightning_module_state_dict())  # type: ignore[no-any-return]

    def optimizer_state(self, optimizer: Any) -> dict[str, Any]:
        return _inner(optimizer).state_dict()  # type: ignore[no-any-return]

    def save_checkpoint(self, checkpoint: Any, filepath: Any, storage_options: Any = None) -> None:
        was_averaged = self._is_averaged  # Callbacks save before a validation has ended.
        self._use_own_values()
        if states := checkpoint.get("optimizer_states"):
            own = self._own_state()
            mark = own.new_mark()
            checkpoint["optimizer_states"] = [each | mark for each in states]
            own.save(_beside(filepath), mark)
        with self._averaged(self._all_modules()[1:]):  # The checkpoint shares their memory.
            super().save_checkpoint(checkpoint, filepath, storage_options)
        if was_averaged:
            self._use_the_mean()

    def remove_checkpoint(self, filepath: Any) -> None:
        if self.local_rank == 0 and not os.path.islink(filepath):
            shutil.rmtree(_beside(filepath), ignore_errors=True)
        super().remove_checkpoint(filepath)

    def load_checkpoint(self, checkpoint_path: Any, *args: Any, **kwargs: Any) -> Any:
        self._loaded_path = checkpoint_path
        return super().load_checkpoint(checkpoint_path, *args, **kwargs)

    def load_optimizer_state_dict(self, checkpoint: Any) -> None:
        with (own := self._own_state()).reading_mark() as mark:
            super().load_optimizer_state_dict(checkpoint)
        own.load(_beside(self._loaded_path), mark)

    def _own_state(self) -> _common.OwnState:
        scaler = getattr(self.precision_plugin, "scaler", None)
        return _common.OwnState(self._all_modules(), self.optimizers, scaler)


class _ForFabric(_Gossiping, fabric.DDPStrategy):
    """What a `GossipStrategy` turns into when Fabric uses it."""

    def __init__(self, cluster_environment: Any) -> None:
        super().__init__(cluster_environment=cluster_environment)
        self._modules: list[torch.nn.Module] = []
        self._backward_sync_control = _SyncControl()

    def setup_module(self, module: torch.nn.Module) -> torch.nn.Module:
        self._modules.append(module)
        return module

    def setup_optimizer(self, optimizer: Any) -> Any:
        wrapper = self._wrap(optimizer, _common.modules_trained_by(optimizer, self._modules))
        self._backward_sync_control.optimizers.add(wrapper)
        return wrapper

    def backward(self, *args: Any, **kwargs: Any) -> None:
        optimizers = self._backward_sync_control.optimizers
        _common.warn_if_nothing_gossips(optimizers, "Pass the optimizer to `setup` too.")
        super().backward(*args, **kwargs)

    def get_optimizer_state(self, optimizer: Any) -> dict[str, Any]:
        return _inner(optimizer).state_dict()  # type: ignore[no-any-return]

    def save_checkpoint(self, path: Any, state: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        own = self._own_state(state)
        # `state` may hold a module at any depth, or a state dict that shares a module's memory.
        with own.marking() as mark, self._averaged([*own.modules, *self._modules]):
            super().save_checkpoint(path, state, *args, **kwargs)
        if own.optimizers:
            own.save(_beside(path), mark)

    def load_checkpoint(self, path: Any, state: Any = None, *args: Any, **kwargs: Any) -> Any:
        own = self._own_state(state if isinstance(state, dict) else {})
        with own.reading_mark() as mark:
            rest = super().load_checkpoint(path, state, *args, **kwargs)
        if own.optimizers:
            own.load(_beside(path), mark)
        return rest

    def _own_state(self, state: dict[str, Any]) -> _common.OwnState:
        kinds = torch.nn.Module, bf.DistributedOptimizer
        names = [[key for key in sorted(state) if isinstance(state[key], each)] for each in kinds]
        modules, optimizers = ([state[key] for key in each] for each in names)
        scaler = getattr(self.precision, "scaler", None)
        return _common.OwnState(modules, optimizers, scaler, str(names))


class _SyncControl(_BackwardSyncControl):
    def __init__(self) -> None:
        self.optimizers: weakref.WeakSet[Any] = weakref.WeakSet()

    def no_backward_sync(self, module: torch.nn.Module, enabled: bool) -> Any:
        return _common.no_sync(self.optimizers if enabled else ())


fabric.ParallelStrategy.register(GossipStrategy)
GossipStrategy.register(_ForFabric)


def _inner(optimizer: Any) -> Any:
    """Return the plain optimizer, whose state suits any rank and any strategy."""
    return optimizer.optimizer if isinstance(optimizer, bf.DistributedOptimizer) else optimizer


def _beside(checkpoint: Any) -> Path:
    if "://" in str(checkpoint):
        raise ValueError(f"each rank's own state needs a path on a disk, not {checkpoint}")
    return Path(f"{os.path.realpath(checkpoint)}.gossip")
