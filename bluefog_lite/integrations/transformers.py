"""`GossipTrainer`, which takes the place of the `Trainer` of Transformers."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from transformers import TrainingArguments

import bluefog_lite as bf
from bluefog_lite.integrations import _common
from bluefog_lite.integrations._elastic_trainer import ElasticTrainer
from bluefog_lite.integrations.accelerate import OWN_STATE, GossipAccelerator, needs_the_cpu_flag

__all__ = ["GossipTrainer"]


class GossipTrainer(ElasticTrainer):
    """A `Trainer` whose processes gossip, and do not use DistributedDataParallel.

    `evaluate`, `predict`, `save_model` and checkpoints use the mean of the processes' models, and
    all processes must call them. A checkpoint also keeps each process's own state for resuming.
    The logs have each process's own training loss, and the optimizer's `gossip_stats`. Ranks may
    come and go, as under ``bfrun --max-restarts``.

    Args:
        model: The model, as for `Trainer`.
        args: The `TrainingArguments`. `average_tokens_across_devices` is turned off.
        *others: The other arguments of `Trainer`.
        gossip: The options of `DistributedOptimizer`, such as ``{"compression": "1bit"}``.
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
        **kwargs: Any,
    ) -> None:
        self._gossip = _common.checked_options(gossip)
        args = args or TrainingArguments("tmp_trainer")
        args.average_tokens_across_devices = False  # It would gather in every step.
        if needs_the_cpu_flag() and not args.use_cpu:
            args.use_cpu, args.dataloader_pin_memory = True, False
            del args._setup_devices  # This cached property has found only one process.
            args._setup_devices  # noqa: B018
        super().__init__(model, args, *others, **kwargs)

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        self.accelerator.__class__ = GossipAccelerator  # `Trainer` cannot be told the class.
        self.accelerator._use_gossip(self._gossip, may_be_elastic=True)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        with self.accelerator._use_the_mean([self.model]):
            return super().evaluation_loop(*args, **kwargs)

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        with self.accelerator._use_the_mean([self.model]):
            super().save_model(*args, **kwargs)
        if (
            _common.is_elastic()
        ):  # `Trainer` does not know of the ranks that must wait for the files.
            bf.barrier()

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        with self.accelerator._inner_optimizers() as own, own.marking() as mark:
            super()._save_optimizer_and_scheduler(output_dir)
        own.save(Path(output_dir, OWN_STATE), mark)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        with self.accelerator._inner_optimizers() as own, own.reading_mark() as mark:
            super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint is not None:
            super()._load_scaler(checkpoint)
            own.load(Path(checkpoint, OWN_STATE), mark)

    def _load_scaler(self, checkpoint: str | None) -> None:
        """Do nothing, since each process has just got its own scaler back."""

    # In `Trainer`, each of the methods below gathers a number from all processes.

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
            total = tr_loss.item()
            tr_loss.zero_()
            self._total_loss_scalar += total
            self._globalstep_last_logged: int = self.state.global_step
            rate = self._get_learning_rate() if learning_rate is None else learning_rate
            logs = {"loss": total / steps, "learning_rate": rate}
            logs |= {} if grad_norm is None else {"grad_norm": float(grad_norm)}
            self.store_flos()
            self.log(logs | _common.figures_to_log(self.accelerator._wrappers()), start_time)
        arguments = model, trial, epoch, ignore_keys_for_eval, start_time, learning_rate
        super()._maybe_log_save_evaluate(tr_loss, grad_norm, *arguments)

    def store_flos(self) -> None:
        self.state.total_flos += self.current_flos * len(bf.live_ranks())
        self.current_flos: float = 0

    def _track_num_input_tokens(self, inputs: Any) -> None:
        self.accelerator.gather = lambda count: count * len(bf.live_ranks())
        try:
            super()._track_num_input_tokens(inputs)
        finally:
            del self.accelerator.gather
