"""Lets ranks come and go under Lightning's `Trainer`.

An epoch of the trainer is a fixed number of batches, from one endless pass over the data. So all
ranks validate and save at the same steps, and a late rank needs only the job's counters.
"""

import contextlib
import itertools
import math
from collections.abc import Iterator
from typing import Any

import bluefog_lite as bf
from bluefog_lite.integrations import _common, _elastic


class Epochs:
    """Takes the place of the training loader. An epoch covers the data if all ranks are live."""

    def __init__(self, loader: Any, batches_per_step: int) -> None:
        if (order := _elastic.order_of(loader)) == "own":
            raise ValueError(
                "if ranks come and go, the training data needs a DataLoader with a batch_size and "
                "a length, and no sampler of its own"
            )
        options = {"shuffle": order == "random", "batches_per_step": batches_per_step}
        self._loader = _elastic.shared(loader, loader.batch_size, endless=True, **options)
        self.batch_sampler, self.dataset = self._loader.batch_sampler, loader.dataset
        steps = len(loader.dataset) / (loader.batch_size * batches_per_step * bf.size())
        self._length: int = math.ceil(steps) * batches_per_step
        self._batches: Iterator[Any] | None = None

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        # A generator begins late, and so only after a checkpoint has given the sampler its state.
        if self._batches is None:
            self._batches = iter(self._loader)
        yield from itertools.islice(self._batches, self._length)


class TrainerState:
    """What a late rank needs of a trainer: its counters, metrics, schedulers and callbacks."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._first_batch: dict[str, Any] | None = None

    def state_dict(self) -> dict[str, Any]:
        trainer, checkpoints = self._trainer, self._trainer.checkpoint_callbacks
        return {
            "loop": _before_this_batch(trainer.fit_loop.state_dict()),
            "schedulers": [each.scheduler.state_dict() for each in trainer.lr_scheduler_configs],
            "callbacks": {each.state_key: each.state_dict() for each in trainer.callbacks},
            "saves": [_last_save_of(each) for each in checkpoints],
            "metrics": dict(trainer._logger_connector._callback_metrics),
            "averages": [each.state_dict() for each in self._averaged_models()],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Lightning's own way to resume guesses where a checkpoint was made, so it is left out."""
        trainer, loop = self._trainer, self._trainer.fit_loop
        loop.load_state_dict(state["loop"])
        loop.on_iteration_done()
        self._first_batch = loop.epoch_loop.batch_progress.state_dict()
        _common.surround(loop.epoch_loop, "reset", self._around_reset)
        for config, saved in zip(trainer.lr_scheduler_configs, state["schedulers"], strict=True):
            config.scheduler.load_state_dict(saved)
        for callback, saved in zip(trainer.checkpoint_callbacks, state["saves"], strict=True):
            vars(callback).update(saved)
        for callback in trainer.callbacks:
            if saved := state["callbacks"].get(callback.state_key):
                callback.load_state_dict(saved)
        trainer._logger_connector._callback_metrics.update(state["metrics"])
        for model, saved in zip(self._averaged_models(), state["averages"], strict=True):
            model.load_state_dict(saved)

    def _averaged_models(self) -> list[Any]:
        models = (getattr(each, "_average_model", None) for each in self._trainer.callbacks)
        return [each for each in models if each is not None]

    @contextlib.contextmanager
    def _around_reset(self) -> Iterator[None]:
        yield
        if self._first_batch is not None:
            self._trainer.fit_loop.epoch_loop.batch_progress.load_state_dict(self._first_batch)
            self._first_batch = None


def _last_save_of(callback: Any) -> dict[str, Any]:
    names = "dirpath", "_last_global_step_saved", "_last_checkpoint_saved"
    return {name: vars(callback)[name] for name in names if name in vars(callback)}


def _before_this_batch(state: Any) -> Any:
    """Set all stages of each counter to the last one, as if the running batch had not begun."""
    if not isinstance(state, dict):
        return state
    if "completed" in state:
        return dict.fromkeys(state, state["completed"])
    changed = {key: _before_this_batch(value) for key, value in state.items()}
    return changed | ({"is_last_batch": False} if "is_last_batch" in state else {})
