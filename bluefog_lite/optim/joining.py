"""Lets ranks that have run out of batches follow the others' steps, until all have run out."""

from collections.abc import Iterator

import torch

from bluefog_lite.engine.handle import Handle
from bluefog_lite.ops.allreduce import allreduce, allreduce_nonblocking

GRADIENTS, STEP = "gradients", "step"
_EVENTS = (GRADIENTS, STEP)


class Join:
    """A rank announces each thing that it needs the others for, in one small sum over all ranks."""

    def __init__(self, name: str) -> None:
        self._name = f"{name}, join"
        self._last: Handle[torch.Tensor] | None = None

    def announce(self, event: str) -> None:
        """It does not wait for this sum, only for the one before."""
        flags = torch.tensor([event == each for each in _EVENTS], dtype=torch.int32, device="cpu")
        last, self._last = self._last, allreduce_nonblocking(flags, False, name=self._name)
        if last is not None:
            last.wait()

    def events(self) -> Iterator[str]:
        """What the ranks that still have batches announce."""
        if self._last is not None:
            self._last.wait()
        silent = torch.zeros(len(_EVENTS), dtype=torch.int32, device="cpu")
        while any(counts := allreduce(silent, False, name=self._name).tolist()):
            yield from (event for event, count in zip(_EVENTS, counts, strict=True) if count)
