"""`GossipTrainer`, which takes the place of the `Trainer` of Transformers."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer, TrainerCallback, TrainingArguments

import bluefog_lite as bf
from bluefog_lite.integrations import _common, _mean, _sharding, _trainer_files
from bluefog_lite.integrations._elastic_trainer import ElasticTrainer
from bluefog_lite.integrations._own_state import OwnState, load_objects
from bluefog_lite.integrations.accelerate import OWN_STATE, GossipAccelerator, needs_the_cpu_flag
from bluefog_lite.replica.sharding import sharded_replica
from bluefog_lite.replica.tensors import modules_of

__all__ = ["GossipTrainer"]

# `_track_num_input_tokens` is not listed. Without it, as in version 4, the count is just gathered.
_common.require_names(
    "transformers",
    Trainer,
    "create_accelerator_and_postprocess",
    "evaluation_loop",
    "get_batch_samples",
    "store_flos",
    "_get_learning_rate",
    "_load_optimizer_and_scheduler",
    "_load_rng_state",
    "_load_scaler",
    "_maybe_log_save_evaluate",
    "_save",
    "_save_checkpoint",
    "_save_optimizer_and_scheduler",
    "_save_rng_state",
)


class GossipTrainer(ElasticTrainer):
    """A `Trainer` whose processes gossip, and do not use DistributedDataParallel.

    `evaluate`, `predict`, `save_model` and checkpoints use the mean of the processes' models, and
    all processes must call them. After `train`, each process holds that mean. A checkpoint also
    keeps each process's own state for resuming. The logs have each process's own training loss, and
    the optimizer's `gossip_stats`. Ranks may come and go, as under ``bfrun --max-restarts``.

    Args:
        model: The model, as for `Trainer`.
        args: The `TrainingArguments`. Each process counts by its batch size, or with
            ``average_tokens_across_devices`` by its number of tokens.
        *others: The other arguments of `Trainer`.
        gossip: The options of `DistributedOptimizer`, such as ``{"compression": "1bit"}``.
        replica_size: Shard the model with FSDP2 over so many consecutive ranks, such as the GPUs
            of one machine. Gossip then runs between those replicas.
        **kwargs: The keyword arguments of `Trainer`.

    Raises:
        TypeError: If `gossip` has an unknown option.
        ValueError: If the arguments ask for FSDP or DeepSpeed.
    """

    def __init__(
        self,
        model: Any = None,
        args: Any = None,
        *others: Any,
        gossip: Mapping[str, Any] | None = None,
        replica_size: int = 1,
        **kwargs: Any,
    ) -> None:
        self._gossip = _common.checked_options(gossip)
        args = args or TrainingArguments("tmp_trainer")
        self._own: OwnState | None = None  # It is set while all processes save a checkpoint.
        self._mean = contextlib.ExitStack()  # It is open until that checkpoint has its model.
        self._own_callback_states: dict[int, Any] = {}
        self._samples: float | None = None
        self._whole_weights: Any = None  # Those of a sharded model, while it is being saved.
        if getattr(args, "use_legacy_prediction_loop", False):
            raise ValueError("use_legacy_prediction_loop would evaluate each rank's own model")
        if needs_the_cpu_flag() and not args.use_cpu:
            args.use_cpu, args.dataloader_pin_memory = True, False
            del args._setup_devices  # This cached property has found only one process.
            args._setup_devices  # noqa: B018
        if args.device.type == "cpu":  # Version 4 would resume onto "cpu:0", which torch refuses.
            args._setup_devices = torch.device("cpu")
        if _sharding.checked_size(replica_size) > 1:
            if model is None or any(kwargs.get("optimizers", ())):
                raise ValueError("replica_size needs model=, and takes no ready optimizer")
            _common.join_job(args.world_size)
            _sharding.shard(model, replica_size, args.device, ["generate"])
        super().__init__(model, args, *others, **kwargs)

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        self.accelerator.__class__ = GossipAccelerator  # `Trainer` cannot be told the class.
        self.accelerator._is_driven = True
        self.accelerator._use_gossip(self._gossip)
        self.accelerator._count_samples = self._count_samples

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        if resume_from_checkpoint is True and not bf.joined_late():
            resume_from_checkpoint = _trainer_files.latest_whole(Path(self.args.output_dir))
        self.accelerator._attendance.watch([])
        # Unlike a callback of ours, these run before and after all of the user's callbacks.
        _common.surround(self.callback_handler, "on_train_begin", self._around_train_begin)
        _common.surround(self.callback_handler, "on_save", self._around_on_save)
        _common.surround(self.callback_handler, "on_train_end", self._around_train_end)
        return super().train(resume_from_checkpoint, *args, **kwargs)

    @contextlib.contextmanager
    def _around_train_begin(self, *_: Any, **__: Any) -> Iterator[None]:
        for index, callback in enumerate(self._stateful_callbacks()):
            vars(callback).update(self._own_callback_states.pop(index, {}))
        self._before_first_step()
        yield

    def _around_on_save(self, *_: Any, **__: Any) -> Any:
        """Give the mean to callbacks that add files to a checkpoint."""
        attendance, callbacks = self.accelerator._attendance, self.callback_handler.callbacks
        if attendance.averages_gradients:
            return contextlib.nullcontext()
        methods = {getattr(type(each), "on_save", None) for each in callbacks}
        # Some callbacks exist only on rank 0.
        (is_used,) = _mean.holds_on_any_rank([methods != {TrainerCallback.on_save}])
        return attendance.mean.of([self.model] if is_used else [])

    @contextlib.contextmanager
    def _around_train_end(self, *_: Any, **__: Any) -> Iterator[None]:
        self.accelerator._attendance.make_equal([self.model])
        yield
        self.accelerator._attendance.make_equal([self.model])  # A callback may swap weights in.

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        if callable(getattr(self.optimizer, "eval", None)):
            self.optimizer.eval()  # `Trainer` does this too, but it must come before the mean.
        with self.accelerator._attendance.averaging("evaluate or predict", [self.model]):
            return super().evaluation_loop(*args, **kwargs)

    def save_model(self, output_dir: Any = None, *args: Any, **kwargs: Any) -> None:
        attendance = self.accelerator._attendance
        call = "save_model", [self.model], output_dir or self.args.output_dir
        with self.accelerator._saving(*call), attendance.averaging(*call):
            if _sharding.has_shards([self.model]):  # Only the writer goes on to `_save`.
                self._whole_weights = _sharding.whole(self.model.state_dict())
            try:
                super().save_model(output_dir, *args, **kwargs)
            finally:
                self._whole_weights = None
            if self._sees_only_itself and (self._own is not None or not attendance.is_alone):
                bf.barrier()  # `Trainer` does not know of the ranks that must wait for the files.

    def _save(self, output_dir: Any = None, state_dict: Any = None) -> None:
        super()._save(output_dir, self._whole_weights or state_dict)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        attendance, call = self.accelerator._attendance, "_save_checkpoint"
        with self.accelerator._saving(call, [self.model], self.args.output_dir), self._mean:
            try:
                if not attendance.is_alone:
                    # A subclass's `save_model` may swap weights in, or run on one rank only.
                    attendance.is_saving = False
                    self._mean.enter_context(attendance.mean.of([self.model]))
                    self._own = self.accelerator._own_state()
                    self._own.begin()
                    self._own.note_mean()
                super()._save_checkpoint(*args, **kwargs)
            finally:
                self._own = None

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        self._mean.close()
        if self.args.should_save:
            _trainer_files.write_checksums(Path(output_dir))
        own = self._own or self.accelerator._own_state()
        whole_states = _sharding.whole_optimizer_states(x.optimizer for x in own.optimizers)
        with self.accelerator._inner_optimizers(), whole_states, own.marking():
            super()._save_optimizer_and_scheduler(output_dir)
        if own.mark:
            states = [each.state()["attributes"] for each in self._stateful_callbacks()]
            own.save(Path(output_dir, OWN_STATE))
            own.save_objects(Path(output_dir, OWN_STATE), dict(enumerate(states)))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        own = self.accelerator._own_state()
        with self.accelerator._inner_optimizers(), own.reading_mark():
            super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint is not None:
            super()._load_scaler(checkpoint)
            folder = Path(checkpoint, OWN_STATE)
            if self.args.restore_callback_states_from_checkpoint:
                self._own_callback_states = load_objects(folder, own.mark, weights_only=True)
            own.load(folder)

    def _load_scaler(self, checkpoint: str | None) -> None:
        """Do nothing, since each process has just got its own scaler back."""

    # In `Trainer`, each of the methods below gathers a number from all processes. Gossip must not
    # wait for them in every step, so it takes a process's own number for that of the others.

    @property
    def _may_gather(self) -> bool:
        return self.accelerator._attendance.averages_gradients and not self._sees_only_itself

    @contextlib.contextmanager
    def _without_gathering(self, total: Callable[[torch.Tensor], torch.Tensor]) -> Iterator[None]:
        self.accelerator.gather = self.accelerator.gather if self._may_gather else total
        try:
            yield
        finally:
            del self.accelerator.gather

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        with self._without_gathering(lambda count: count * self.accelerator.num_processes):
            batches, count = super().get_batch_samples(*args, **kwargs)
        args, self._samples = self.args, None
        if count is None or not args.average_tokens_across_devices:
            self._samples = args.train_batch_size * args.gradient_accumulation_steps
        elif not self.accelerator._attendance.averages_gradients:
            if replica := sharded_replica(modules_of(self.model)):  # FSDP takes a plain mean.
                count = replica.sum(torch.as_tensor(count).sum().item()) / len(replica.ranks)
            self._samples = torch.as_tensor(count).sum().item()
        elif not self._may_gather:  # `Trainer` sees only this rank.
            return batches, bf.allreduce(torch.as_tensor(count).float())
        return batches, count

    def _count_samples(self) -> None:
        """Weigh the step, unless `Trainer` has scaled the loss by all ranks' tokens."""
        for optimizer in self.accelerator._wrappers() if self._samples is not None else ():
            optimizer.set_samples(self._samples)

    def _maybe_log_save_evaluate(
        self,
        tr_loss: torch.Tensor,
        grad_norm: Any,
        model: Any,
        trial: Any,
        epoch: Any,
        ignore_keys_for_eval: Any,
        start_time: float,
        learning_rate: float | None = None,
    ) -> None:
        steps: int = self.state.global_step - self._globalstep_last_logged
        if self.control.should_log and steps > 0:
            loss = self.accelerator.reduce(tr_loss, "mean") if self._may_gather else tr_loss
            total = loss.item()
            tr_loss.zero_()
            self._total_loss_scalar += total
            self._globalstep_last_logged = self.state.global_step
            rate = self._get_learning_rate() if learning_rate is None else learning_rate
            logs = {"loss": total / steps, "learning_rate": rate}
            if grad_norm is not None:
                logs["grad_norm"] = float(grad_norm)
            self.store_flos()
            self.log(logs | _common.figures_to_log(self.accelerator._wrappers()), start_time)
        arguments = model, trial, epoch, ignore_keys_for_eval, start_time, learning_rate
        super()._maybe_log_save_evaluate(tr_loss, grad_norm, *arguments)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        _common.report_figures(logs)
        super().log(logs, *args, **kwargs)

    def store_flos(self) -> None:
        self.state.total_flos += self.current_flos * len(bf.live_ranks())
        self.current_flos: float = 0

    def _track_num_input_tokens(self, inputs: Any) -> None:
        with self._without_gathering(lambda count: count * len(bf.live_ranks())):
            super()._track_num_input_tokens(inputs)
