"""What all integrations need in a job whose ranks come and go.

Each stack then sees only its own process, since torch's collectives would not survive a loss. So
the integration shares the data, chooses the rank that writes, and gives a late rank its state.
"""

import io
import math
from collections.abc import Iterable
from pathlib import PosixPath
from typing import Any

import torch
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
)

import bluefog_lite as bf

_LOADER_OPTIONS = [
    "collate_fn",
    "num_workers",
    "pin_memory",
    "persistent_workers",
    "multiprocessing_context",
    "prefetch_factor",
    "worker_init_fn",
]
_LENGTH_BYTES = 8


def is_hidden_from(processes: int) -> bool:
    """Return whether the job has ranks that a stack with so many processes does not see."""
    return bf.is_initialized() and processes < bf.size()


def process_index(is_newcomer: bool) -> int:
    """The lowest live rank is the main process. A newcomer does not know the live ranks yet."""
    return bf.rank() if is_newcomer else bf.live_ranks().index(bf.rank())


def require_steps_if_ranks_are_reserved(max_steps: int) -> None:
    """Without the number of ranks to come, epochs cannot be turned into steps."""
    if max_steps <= 0 and not bf.joined_late() and len(bf.live_ranks()) < bf.size():
        raise ValueError("with ranks that are only reserved, as by --max-ranks, give max_steps")


def order_of(loader: Any) -> str:
    """Return "random" or "sequential" for a plain loader of all data, and otherwise "own"."""
    sampler = getattr(loader, "sampler", None)
    if getattr(loader, "batch_size", None) is None or isinstance(loader.dataset, IterableDataset):
        return "own"
    if type(sampler) is DistributedSampler and sampler.num_replicas == 1:  # Lightning adds it.
        return "random" if sampler.shuffle else "sequential"
    if type(sampler) is RandomSampler and len(sampler) == len(loader.dataset):
        return "random"
    return "sequential" if type(sampler) is SequentialSampler else "own"


def shared(loader: Any, batch_size: int, **options: Any) -> Any:
    """Return a loader like this one, with an `ElasticSampler` that has these options."""
    sampler = bf.ElasticSampler(loader.dataset, batch_size, **options)
    kept = {name: getattr(loader, name) for name in _LOADER_OPTIONS}
    return DataLoader(loader.dataset, batch_sampler=sampler, **kept)


def from_the_main_process(value: Any) -> Any:
    """Broadcast plain data. Unlike `bf.broadcast`, this survives the loss of its root."""
    torch.save(value, stream := io.BytesIO())
    data = bytearray(stream.tell().to_bytes(_LENGTH_BYTES) + stream.getvalue())
    gathered = bf.allgather(torch.frombuffer(data, dtype=torch.uint8)).numpy().tobytes()
    first = gathered[_LENGTH_BYTES:][: int.from_bytes(gathered[:_LENGTH_BYTES])]
    with torch.serialization.safe_globals([PosixPath]):
        return torch.load(io.BytesIO(first), "cpu", weights_only=True)


class OwnLoop:
    """For the stacks whose loop the user writes. Shuffled loaders are taken to be for training."""

    _sampler: Any = None
    _knows_its_place = False
    _batches_left: float = math.inf  # How many more the sampler expects in the first step.
    _first_step: int | None = None

    def _wrappers(self) -> Iterable[Any]:
        raise NotImplementedError

    @property
    def epoch(self) -> int:
        """The number of finished epochs if ranks come and go, and otherwise 0."""
        self._knows_its_place = True
        return 0 if self._sampler is None else int(self._sampler.epoch)

    @property
    def steps_taken(self) -> int:
        """The number of steps so far, including those before a checkpoint or a late join."""
        self._knows_its_place = True
        return max((each.steps_taken for each in self._wrappers()), default=0)

    def _share_if_shuffled(self, loader: Any, batches_per_step: int = 1) -> Any:
        if order_of(loader) == "random":
            loader = shared(loader, loader.batch_size, batches_per_step=batches_per_step)
            self._batches_left = batches_per_step
        if self._sampler is None and isinstance(loader.batch_sampler, bf.ElasticSampler):
            self._sampler = loader.batch_sampler
        return loader

    def _require_elastic_loop(self, has_loaders: bool, owner: str) -> None:
        """Fail at the first step, and not when a rank returns hours later."""
        if has_loaders and self._sampler is None:
            raise ValueError(
                "if ranks come and go, the training loader needs shuffle=True or a "
                "bf.ElasticSampler. Otherwise all ranks would train on the same batches."
            )
        steps = sum(each.steps_taken for each in self._wrappers())
        self._first_step = steps if self._first_step is None else self._first_step
        self._batches_left -= steps == self._first_step
        if self._batches_left < 0:
            raise ValueError(
                "this loop has several backward passes in a step, so give the training loader "
                "batch_sampler=bf.ElasticSampler(data, batch_size, batches_per_step=N)"
            )
        if not self._knows_its_place:
            raise ValueError(
                "if ranks come and go, a late rank must begin where the job is. Write the loop as "
                f"`for epoch in range({owner}.epoch, epochs)`, or count from {owner}.steps_taken."
            )
