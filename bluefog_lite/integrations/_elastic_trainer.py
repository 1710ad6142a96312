"""The part of `GossipTrainer` for a job whose ranks come and go. In other jobs it does nothing."""

import dataclasses
import json
import math
from typing import Any

from torch.utils.data import IterableDataset
from transformers import Trainer
from transformers.trainer_callback import ExportableState

import bluefog_lite as bf
from bluefog_lite.integrations import _elastic


class ElasticTrainer(Trainer):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self._sees_only_itself:
            if "epoch" in (self.args.eval_strategy, self.args.save_strategy):
                raise ValueError('if ranks come and go, evaluate and save by "steps", not "epoch"')
            order = getattr(self.args, "train_sampling_strategy", "random")
            if order != "random" or getattr(self.args, "group_by_length", False):
                raise ValueError("if ranks come and go, the training data must be in random order")
            self.args.ignore_data_skip = True  # The sampler has its own state.
            self.args.eval_on_start &= not bf.joined_late()
            bf.on_ranks_lost(self._choose_the_writer)
            bf.on_ranks_joined(self._choose_the_writer)
            self._choose_the_writer()

    @property
    def _sees_only_itself(self) -> bool:
        return bool(self.accelerator._sees_only_itself)

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        checkpoint = None if bf.joined_late() else resume_from_checkpoint
        return super().train(checkpoint, *args, **kwargs)

    def get_train_dataloader(self) -> Any:
        loader, args = super().get_train_dataloader(), self.args
        if not self._sees_only_itself:
            return loader
        if isinstance(loader.dataset, IterableDataset):
            raise ValueError("if ranks come and go, the training data must have a length")
        batch, batches = self._train_batch_size, args.gradient_accumulation_steps
        _elastic.require_steps_if_ranks_are_reserved(args.max_steps)
        if args.max_steps <= 0:
            samples = args.num_train_epochs * len(loader.dataset)
            args.max_steps = math.ceil(samples / (batch * batches * bf.size()))
        seed = args.seed if args.data_seed is None else args.data_seed
        loader = _elastic.shared(loader, batch, seed=seed, batches_per_step=batches, endless=True)
        self.accelerator._sampler = loader.batch_sampler
        return loader

    def _before_first_step(self) -> None:
        if self._sees_only_itself:
            bf.register_state(scheduler=self.lr_scheduler, trainer=_Progress(self))
            self._globalstep_last_logged: int = self.state.global_step
            self._choose_the_writer()

    def _stateful_callbacks(self) -> list[Any]:
        callbacks = self.callback_handler.callbacks
        return [each for each in callbacks if isinstance(each, ExportableState)]

    def _save_rng_state(self, output_dir: str) -> None:
        if not self._sees_only_itself:  # All would write one file, and their own states have this.
            super()._save_rng_state(output_dir)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if not self._sees_only_itself:
            super()._load_rng_state(checkpoint)

    def _choose_the_writer(self, *_: object) -> None:
        self.accelerator._choose_the_writer()
        index = self.accelerator.process_index
        self.state.is_world_process_zero = self.state.is_local_process_zero = index == 0


class _Progress:
    """A trainer's step count and logs, and the counters of callbacks such as early stopping."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    def state_dict(self) -> dict[str, str]:
        callbacks = [each.state()["attributes"] for each in self._trainer._stateful_callbacks()]
        return {"text": json.dumps([dataclasses.asdict(self._trainer.state), *callbacks])}

    def load_state_dict(self, state: dict[str, str]) -> None:
        owners = [self._trainer.state, *self._trainer._stateful_callbacks()]
        for owner, attributes in zip(owners, json.loads(state["text"]), strict=True):
            vars(owner).update(attributes)
