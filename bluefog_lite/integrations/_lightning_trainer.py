"""The part of `GossipStrategy` for Lightning's `Trainer`.

An evaluation's hooks come in pairs, of which any may swap other weights in and out. The mean is
taken after the first hook of each pair, and given up before the second:

    on_validation_start
        the mean
            on_validation_epoch_start
                the mean again, if that hook has changed the weights
                    the batches
            on_validation_epoch_end
    on_validation_end, which still sees the mean unless on_validation_start has changed the weights
"""

import contextlib
import copy
import math
import os
import shutil
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

import bluefog_lite as bf
from bluefog_lite.integrations import _common, _elastic, _mean, _sharding
from bluefog_lite.integrations._elastic_lightning import Epochs, TrainerState
from bluefog_lite.integrations._lightning_common import Gossiping, beside, inner, require_whole
from bluefog_lite.integrations._lightning_signals import Signals
from bluefog_lite.integrations._own_state import MARK, OwnState, load_objects
from bluefog_lite.replica.agreement import checksum

_SHARED = "state_dict", "current_model_state", "callbacks"  # Of a checkpoint's entries.

_ENTRY_POINTS = "training_step", "validation_step", "test_step", "predict_step"
_SAMPLER = "gossip_sampler"


class ForTrainer(Gossiping):
    model: Any
    lightning_module: Any
    optimizers: list[Any]

    def _start(self, cluster_environment: Any) -> None:
        self._base.__init__(cluster_environment=cluster_environment)
        self._signals: Signals | None = None
        self._own: OwnState | None = None  # It is set while all ranks save their own states.
        self._loaded_path: Any = None
        self._epochs: Epochs | None = None  # The training loader, if ranks come and go.
        self._sampler_state: Any = None  # A checkpoint is loaded before that loader is made.
        self._checksum_before_hooks = 0
        self._holds_mean_to_the_end = self._has_equal_batches = False

    def setup(self, trainer: Any) -> None:
        if trainer.state.fn == "fit":
            self._epochs = self._sampler_state = None
            self._base.setup(trainer)
        else:  # The base class would overwrite all models with rank 0's.
            self._base.accelerator.setup(trainer)
            self._base.precision_plugin.convert_module(self.model)
            self._base.model_to_device()
            self._base.setup_precision_plugin()
        self._attendance.watch([self.model])
        if self.world_size > 1:
            self._signals = self._signals or Signals()
            self._signals.take_over(trainer)
        _common.surround(trainer, "save_checkpoint", self._around_save)
        _common.surround(trainer.fit_loop, "on_run_end", self._around_train_end)
        during_fit = trainer.fit_loop.epoch_loop.val_loop
        for loop in (during_fit, trainer.validate_loop, trainer.test_loop):
            self._follow(loop, "_on_evaluation_end")
        if self._sees_only_itself and trainer.state.fn == "fit":
            _common.surround(trainer, "_run_stage", partial(self._around_fit, trainer))
        self._follow(trainer.predict_loop, "_on_predict_end")
        for callback in trainer.callbacks:
            if hasattr(callback, "_run_pruning"):  # All ranks must prune the same weights.
                _common.surround(callback, "apply_pruning", self._around_pruning)

    @contextlib.contextmanager
    def _around_fit(self, trainer: Any) -> Iterator[None]:
        """A late rank takes the job's state only now, so that it replaces any checkpoint's."""
        del trainer._run_stage
        bf.register_state(trainer=TrainerState(trainer))
        if self._attendance.is_newcomer:
            trainer.num_sanity_val_steps, self._sampler_state = 0, None
        yield

    def configure_ddp(self) -> None:
        callbacks = self.lightning_module.trainer.callbacks
        if self._replica_size > 1 and any(hasattr(each, "_average_model") for each in callbacks):
            raise ValueError("replica_size does not work with callbacks that average the weights")
        _sharding.shard(self.model, self._replica_size, self.root_device, _ENTRY_POINTS)

    def model_to_device(self) -> None:
        if self._replica_size == 1 or self.lightning_module.trainer.state.fn != "fit":
            self._base.model_to_device()  # Otherwise only the shards need room there.

    def process_dataloader(self, dataloader: Any) -> Any:
        trainer = self.lightning_module.trainer
        if not (self._sees_only_itself and trainer.training):
            return self._base.process_dataloader(dataloader)
        if self._epochs is not None:
            raise ValueError("if ranks come and go, there must be one training loader, made once")
        _elastic.require_steps_if_ranks_are_reserved(trainer.max_steps)
        self._epochs = Epochs(dataloader, trainer.accumulate_grad_batches)
        if self._sampler_state is not None:
            self._epochs.batch_sampler.load_state_dict(self._sampler_state)
        return self._epochs

    def setup_optimizers(self, trainer: Any) -> None:
        self._base.setup_optimizers(trainer)
        self.optimizers = [self._wrap(each, [self.model]) for each in self.optimizers]

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        trainer = self.lightning_module.trainer
        is_logged = trainer._logger_connector.should_update_logs
        if is_logged and not trainer.fit_loop._should_accumulate():
            step = trainer.fit_loop.epoch_loop._batches_that_stepped
            for logger in trainer.loggers:
                logger.log_metrics(_common.figures_to_log(self.optimizers), step)
        _common.count_samples(
            self.optimizers, trainer.train_dataloader, trainer.accumulate_grad_batches
        )
        if is_logged:
            _common.report_figures(trainer._logger_connector._callback_metrics)
        for optimizer in self.optimizers:  # The step need not call the module's `forward`.
            optimizer.start_gossip()
        return self._base.training_step(*args, **kwargs)

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        # In an evaluation, each rank of such a job has all the data, and so the whole result.
        if self._sees_only_itself and self.lightning_module.trainer.training:
            return self._reduce_over_live_ranks(tensor, reduce_op)
        return self._base.reduce(tensor, group, reduce_op)

    def block_backward_sync(self) -> Any:
        return _common.no_sync(self.optimizers)

    def averaged(self) -> Any:
        """Return a `with` block in which the model holds the mean over the processes.

        All processes must enter the block. Afterwards each has its own values again, except in
        tensors that the block has changed: as under DDP, such edits last. Under Fabric, the block
        covers all modules that have been set up.
        """
        return self._averaged([self.model], self.optimizers)

    @contextlib.contextmanager
    def _around_pruning(self, *_: Any, **__: Any) -> Iterator[None]:
        # torch ranks the weights of a pruned layer by the masked copy of its last forward pass.
        mean, parts = self._attendance.mean, self.model.modules()
        masked = [each for part in parts for each in vars(part).values() if torch.is_tensor(each)]
        with mean.of([self.model]), mean.of_copies(masked, [self.model]):
            yield

    @contextlib.contextmanager
    def _around_train_end(self) -> Iterator[None]:
        self._attendance.make_equal(self._all_modules())
        yield
        self._attendance.make_equal([self.model])  # A hook may have swapped other weights in.

    def _all_modules(self) -> list[torch.nn.Module]:
        """Return the model, and the moving averages of it that callbacks keep."""
        callbacks = self.lightning_module.trainer.callbacks
        copies = (getattr(each, "_average_model", None) for each in callbacks)
        return [self.model, *(each for each in copies if each is not None)]

    # Evaluation

    def _follow(self, loop: Any, end_hooks: str) -> None:
        _common.surround(loop, "on_run_start", partial(self._around_start_hooks, loop))
        _common.surround(loop, "on_run_end", self._around_hooks_after_batches)
        _common.surround(loop, end_hooks, self._around_end_hooks)

    @contextlib.contextmanager
    def _around_start_hooks(self, loop: Any) -> Iterator[None]:
        self._checksum_before_hooks = checksum(_mean.trained_parameters([self.model]))
        yield
        self._attendance.mean.enter([self.model])
        batches = sum(loop.max_batches)
        differs = _mean.differs_between_ranks(batches)
        self._has_equal_batches = not differs and batches < math.inf
        if differs and _sharding.has_shards([self.model]):
            raise ValueError("a sharded model needs equally many batches on all ranks")

    def _between_start_hooks(self) -> None:
        now = checksum(_mean.trained_parameters([self.model]))
        (is_swapped,) = _mean.holds_on_any_rank([now != self._checksum_before_hooks])
        self._holds_mean_to_the_end = not is_swapped
        self._attendance.mean.enter([self.model])

    on_validation_start = on_test_start = on_predict_start = _between_start_hooks

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        self._stop_if_signalled()
        return self._base.validation_step(*args, **kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        self._stop_if_signalled()
        return self._base.test_step(*args, **kwargs)

    def _stop_if_signalled(self) -> None:
        if self._signals is not None and self._has_equal_batches:  # All must ask equally often.
            self._signals.stop_if_signalled()

    @contextlib.contextmanager
    def _around_hooks_after_batches(self) -> Iterator[None]:
        self._attendance.mean.exit()
        yield

    @contextlib.contextmanager
    def _around_end_hooks(self) -> Iterator[None]:
        if not self._holds_mean_to_the_end:
            self._attendance.mean.exit()
        yield
        if self._holds_mean_to_the_end:
            self._attendance.mean.exit()

    def on_exception(self, exception: BaseException) -> None:
        self._attendance.mean.exit_all()

    # Checkpoints

    @contextlib.contextmanager
    def _around_save(
        self, filepath: Any, weights_only: bool | None = None, *_: Any, **__: Any
    ) -> Iterator[None]:
        attendance, own = self._attendance, self._own_state()
        with self._saving("save_checkpoint", [self.model], filepath):
            if self.optimizers and not (weights_only or attendance.is_alone):
                own.begin()
                with attendance.mean.lifted():  # Callbacks save before a validation has ended.
                    own.save(beside(filepath))
            with attendance.averaging("save_checkpoint", own.modules), own.marking():
                own.note_mean()
                self._own = own if own.mark else None
                try:
                    yield
                finally:
                    self._own = None

    def lightning_module_state_dict(self) -> Any:
        if self._attendance.is_saving:
            return _sharding.whole(self._base.lightning_module_state_dict())
        with self._attendance.averaging("lightning_module_state_dict", [self.model]):
            return copy.deepcopy(_sharding.whole(self._base.lightning_module_state_dict()))

    def optimizer_state(self, optimizer: Any) -> Any:
        return _sharding.whole(inner(optimizer).state_dict())

    def save_checkpoint(self, checkpoint: Any, filepath: Any, storage_options: Any = None) -> None:
        if self._epochs is not None and "optimizer_states" in checkpoint:
            checkpoint[_SAMPLER] = self._epochs.batch_sampler.state_dict()
        entries = {key: each for key, each in checkpoint.items() if key != "optimizer_states"}
        if self._own is not None:
            states = {(key,): each for key, each in entries.items() if key not in _SHARED}
            callbacks = checkpoint.get("callbacks", {})
            states |= {("callbacks", key): each for key, each in callbacks.items()}
            self._own.save_objects(beside(filepath), states)
        # Hooks may have put their own weights in. Outside a save, the peers may not be here.
        averaging = self._attendance.averaging_copies(entries, self._all_modules())
        with averaging if self._attendance.is_saving else contextlib.nullcontext():
            self._base.save_checkpoint(checkpoint, filepath, storage_options)

    def remove_checkpoint(self, filepath: Any) -> None:
        is_first = self.is_global_zero if self._sees_only_itself else self.local_rank == 0
        if is_first and not os.path.islink(filepath):
            shutil.rmtree(beside(filepath), ignore_errors=True)
        self._base.remove_checkpoint(filepath)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> Any:
        require_whole(checkpoint_path)
        self._loaded_path = checkpoint_path
        checkpoint = self._base.load_checkpoint(checkpoint_path, weights_only)
        states = checkpoint.get("optimizer_states")
        trainer: Any = getattr(self.lightning_module, "_trainer", None)
        is_resuming = trainer and trainer.training and trainer.ckpt_path is checkpoint_path
        if states and is_resuming and not self._attendance.is_newcomer:
            objects = load_objects(beside(checkpoint_path), states[0].get(MARK, []), weights_only)
            for (*parents, key), value in objects.items():
                owner = checkpoint.setdefault("callbacks", {}) if parents else checkpoint
                owner[key] = value
        return checkpoint

    def load_optimizer_state_dict(self, checkpoint: Any) -> None:
        if self._attendance.is_newcomer:
            return
        self._sampler_state = checkpoint.get(_SAMPLER)
        with (own := self._own_state()).reading_mark():
            self._base.load_optimizer_state_dict(checkpoint)
        own.load(beside(self._loaded_path))

    def _own_state(self) -> OwnState:
        scaler = getattr(self._base.precision_plugin, "scaler", None)
        return OwnState(self._all_modules(), self.optimizers, scaler=scaler)
