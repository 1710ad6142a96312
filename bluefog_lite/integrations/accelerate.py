"""`GossipAccelerator`, which takes the place of Accelerate's `Accelerator`."""

import contextlib
import copy
import os
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator, DistributedType, PartialState
from accelerate.utils import DDPCommunicationHookType

import bluefog_lite as bf
from bluefog_lite.integrations import _common, _elastic
from bluefog_lite.integrations._attendance import Attendance
from bluefog_lite.integrations._own_state import OwnState, load_objects

__all__ = ["GossipAccelerator"]

OWN_STATE = "gossip"  # The subfolder of a checkpoint that holds each rank's state.

_common.require_names(
    "accelerate", Accelerator, "prepare_model", "prepare_optimizer", "get_state_dict"
)


class GossipAccelerator(_elastic.OwnLoop, Accelerator):
    """An `Accelerator` whose processes gossip, and do not use DistributedDataParallel.

    The processes' models differ, so evaluate inside `averaged`. `get_state_dict`, `save_model` and
    `save_state` give the mean, and all processes must call them. `save_state` also keeps each
    process's own state for `load_state`, with that of the registered objects. `log` adds the
    optimizers' `gossip_stats`. If ranks come and go, count the loop from `epoch` or `steps_taken`.

    Args:
        *args: The arguments of `Accelerator`.
        gossip: The options of `DistributedOptimizer`, such as ``{"compression": "1bit"}``.
        **kwargs: The keyword arguments of `Accelerator`.

    Raises:
        TypeError: If `gossip` has an unknown option.
        ValueError: If Accelerate is set to use FSDP, DeepSpeed, Megatron or tensor parallelism.
    """

    _is_driven = False  # Whether a `GossipTrainer` runs the loop.

    def __init__(self, *args: Any, gossip: Mapping[str, Any] | None = None, **kwargs: Any) -> None:
        options = _common.checked_options(gossip)
        if needs_the_cpu_flag():
            kwargs.setdefault("cpu", True)
        super().__init__(*args, **kwargs)
        self._use_gossip(options)
        if self._sees_only_itself:
            bf.register_state(accelerator=_SaveCounter(self.project_configuration))

    def _use_gossip(self, options: dict[str, Any]) -> None:
        kind = self.distributed_type
        if kind in (DistributedType.FSDP, DistributedType.DEEPSPEED, DistributedType.MEGATRON_LM):
            raise ValueError(f"{kind.value} synchronizes all processes, so turn it off for gossip")
        if getattr(self.parallelism_config, "non_data_parallel_size", 1) > 1:
            raise ValueError("each process gossips a whole model, so leave out parallelism_config")
        if self.ddp_handler and self.ddp_handler.comm_hook != DDPCommunicationHookType.NO:
            problem = 'comm_hook has no effect without DDP. Pass gossip={"compression": ...}.'
            warnings.warn(problem, stacklevel=3)
        lists = "_models", "_optimizers", "_schedulers", "_dataloaders", "_custom_objects"
        _common.require_names("accelerate", self, *lists)
        _common.join_job(self.num_processes)
        self._gossip, self._is_preparing = options, False
        self._attendance = Attendance(options)
        self._attendance.watch([])
        if self.dataloader_config.dispatch_batches is None:  # Rank 0 would send out every batch.
            self.dataloader_config.dispatch_batches = False
        if self._sees_only_itself:
            bf.on_ranks_lost(self._choose_the_writer)
            bf.on_ranks_joined(self._choose_the_writer)
            self._choose_the_writer()

    @property
    def _sees_only_itself(self) -> bool:
        return _elastic.is_hidden_from(self.num_processes)

    def _choose_the_writer(self, *_: object) -> None:
        index = _elastic.process_index(self._attendance.is_newcomer)
        for state in (PartialState(), self.state):
            state.process_index = state.local_process_index = index

    def wait_for_everyone(self) -> None:
        super().wait_for_everyone()
        if self._sees_only_itself and not self._attendance.is_alone:
            bf.barrier()

    def prepare_data_loader(self, data_loader: Any, *args: Any, **kwargs: Any) -> Any:
        if self._sees_only_itself and not self._is_driven:
            data_loader = self._share_if_shuffled(data_loader, self.gradient_accumulation_steps)
        return super().prepare_data_loader(data_loader, *args, **kwargs)

    def prepare_scheduler(self, scheduler: Any) -> Any:
        scheduler = super().prepare_scheduler(scheduler)
        self._register_for_late_ranks("scheduler", self._schedulers, [scheduler])
        return scheduler

    def register_for_checkpointing(self, *objects: Any) -> None:
        super().register_for_checkpointing(*objects)
        self._register_for_late_ranks("object", self._custom_objects, objects)

    def _register_for_late_ranks(self, kind: str, known: list[Any], new: Any) -> None:
        if self._sees_only_itself and not self._is_driven:
            bf.register_state(**{f"accelerator's {kind} {known.index(x)}": x for x in new})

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
        self._attendance.watch([model])
        self._wrap_optimizers()
        return model

    def prepare_optimizer(self, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        _common.warn_of_unused_options(optimizer, self._gossip)
        optimizer = super().prepare_optimizer(optimizer, *args, **kwargs)
        self._wrap_optimizers()
        return optimizer

    def backward(self, loss: torch.Tensor, **kwargs: Any) -> None:
        self._wrap_optimizers(even_without_a_model=True)
        _common.warn_if_nothing_gossips(self._optimizers, "Pass the optimizer to `prepare` too.")
        if self._sees_only_itself and not self._is_driven:
            self._require_elastic_loop(bool(self._dataloaders), "accelerator")
        if self._sees_only_itself:  # A newcomer gets no callback for its own arrival.
            self._choose_the_writer()
        self._count_samples()
        super().backward(loss, **kwargs)

    def _count_samples(self) -> None:
        loaders = self.gradient_state.active_dataloader, *self._dataloaders
        loader = next((each for each in loaders if each is not None), None)
        _common.count_samples(self._wrappers(), loader, self.gradient_accumulation_steps)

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
    def join_uneven_inputs(
        self, joinables: Any, even_batches: bool | None = None
    ) -> Iterator[None]:
        with contextlib.ExitStack() as blocks:
            for loader in self._dataloaders if even_batches is not None else ():
                if hasattr(sampler := loader.batch_sampler, "even_batches"):
                    blocks.callback(setattr, sampler, "even_batches", sampler.even_batches)
                    sampler.even_batches = even_batches
            for optimizer in self._wrappers():
                blocks.enter_context(optimizer.join())
            yield

    @contextlib.contextmanager
    def averaged(self, *models: torch.nn.Module) -> Iterator[None]:
        """Give the models their mean over the processes within a `with` block.

        All processes must enter the block. The copies of the weights in registered objects and in
        a schedule-free optimizer are averaged too, so the block may swap those in. Afterwards each
        process has its own values again, except in tensors that the block has changed: as under
        DDP, such edits last. `bluefog_lite.averaged` would undo them.

        Args:
            *models: The models to average. The default is all that have been prepared.

        Yields:
            Nothing.
        """
        chosen = list(models or self._models)
        with self._attendance.averaging("averaged", chosen), self._averaging_copies(chosen):
            yield

    def _averaging_copies(self, models: list[Any]) -> Any:
        states = [each.state_dict() for each in self._custom_objects]
        copies = [states, _common.schedule_free_weights(self._wrappers())]
        return self._attendance.averaging_copies(copies, models)

    @contextlib.contextmanager
    def _saving(self, call: str, models: list[Any], path: Any) -> Iterator[None]:
        """Surround a save. A process that is alone in it must not wait, and may have to write."""
        attendance, shared = self._attendance, vars(PartialState())
        with attendance.attending(call, models, path), contextlib.ExitStack() as undo:
            changes: dict[str, Any] = {}
            if attendance.is_alone:
                changes["distributed_type"] = DistributedType.NO
            if attendance.is_writer is not None:
                index = 0 if attendance.is_writer else 1
                changes |= {"process_index": index, "local_process_index": index}
            undo.callback(shared.update, {name: shared[name] for name in changes})
            shared.update(changes)
            yield

    def get_state_dict(self, model: torch.nn.Module, unwrap: bool = True) -> Any:
        with self._attendance.averaging("get_state_dict", [model]):
            return copy.deepcopy(super().get_state_dict(model, unwrap))

    def save_model(self, model: Any, save_directory: Any, *args: Any, **kwargs: Any) -> None:
        with self._saving("save_model", [model], save_directory):
            super().save_model(model, save_directory, *args, **kwargs)

    def save_state(self, output_dir: Any = None, *args: Any, **kwargs: Any) -> Any:
        attendance, models, own = self._attendance, self._models, self._own_state()
        if attendance.is_newcomer:  # The others have saved this step.
            return output_dir
        if attendance.mean.open_blocks and attendance.failure is None:
            raise ValueError("save_state needs each rank's own model: call it after `averaged`")
        path = output_dir or self.project_dir or ""
        with self._saving("save_state", models, path), self._inner_optimizers():
            if attendance.is_alone:
                with own.marking():
                    return super().save_state(output_dir, *args, **kwargs)
            own.begin()
            is_numbered = self.project_configuration.automatic_checkpoint_naming
            if not is_numbered:  # If this fails, the checkpoint that is there stays whole.
                own.save(Path(output_dir, OWN_STATE))
            with attendance.mean.of(models), self._averaging_copies(models), own.marking():
                own.note_mean()
                folder = super().save_state(output_dir, *args, **kwargs)
            if is_numbered:
                own.save(Path(folder, OWN_STATE))
            states = {name: each.state_dict() for name, each in self._objects().items()}
            own.save_objects(Path(folder, OWN_STATE), states)
        return folder

    def load_state(self, *args: Any, **kwargs: Any) -> None:
        if self._attendance.is_newcomer:  # It has the job's state, which is later.
            return
        folders, own = [], self._own_state()
        hook = self.register_load_state_pre_hook(lambda models, folder: folders.append(folder))
        with hook, self._inner_optimizers(), own.reading_mark():
            super().load_state(*args, **kwargs)
        folder, objects = Path(folders[0], OWN_STATE), self._objects()
        for name, state in load_objects(folder, own.mark, weights_only=False).items():
            if name in objects:
                objects[name].load_state_dict(state)
        own.load(folder)

    def _objects(self) -> dict[str, Any]:
        """Return the objects of which Accelerate keeps only the main process's state."""
        loaders = [x for x in self._dataloaders if getattr(x, "use_stateful_dataloader", False)]
        kinds = {"object": self._custom_objects, "scheduler": self._schedulers, "loader": loaders}
        return {f"{kind} {i}": each for kind in kinds for i, each in enumerate(kinds[kind])}

    def _own_state(self) -> OwnState:
        return OwnState(self._models, self._wrappers(), scaler=self.scaler, sampler=self._sampler)

    @contextlib.contextmanager
    def _inner_optimizers(self) -> Iterator[None]:
        """Let the stack save or load plain optimizer states, which suit any rank or trainer."""
        wrapped = [(x, x.optimizer) for x in self._optimizers if x.optimizer in self._wrappers()]
        try:
            for each, wrapper in wrapped:
                each.optimizer = wrapper.optimizer
            yield
        finally:
            for each, wrapper in wrapped:
                each.optimizer = wrapper

    def log(self, values: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        _common.report_figures(values)
        super().log(_common.figures_to_log(self._wrappers()) | values, *args, **kwargs)


class _SaveCounter:
    """The number in the name of the next checkpoint, which a late rank needs too."""

    def __init__(self, configuration: Any) -> None:
        self._configuration = configuration

    def state_dict(self) -> dict[str, int]:
        return {"iteration": self._configuration.iteration}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._configuration.iteration = state["iteration"]


def needs_the_cpu_flag() -> bool:
    """Return whether Accelerate would take each of several CPU processes for the only one."""
    devices = (getattr(torch, name, None) for name in ("cuda", "xpu", "mps", "npu", "hpu"))
    has_devices = any(each is not None and each.is_available() for each in devices)
    return not has_devices and int(os.environ.get("WORLD_SIZE", 1)) > 1
