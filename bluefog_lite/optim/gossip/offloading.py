"""Keeps link references in pinned host memory, and brings them to the GPU one at a time."""

from typing import Any

import torch

from bluefog_lite.backends.buckets import Bucket
from bluefog_lite.compute.gpu import Event
from bluefog_lite.optim.gossip.round import device_of

_cuda: Any = torch.cuda


class Shelf:
    """Where references lie between their uses: on the model's device, or else on the host.

    The copies are queued on the current stream, among the kernels, so the host never waits.
    """

    def __init__(self, offloads: bool) -> None:
        self._offloads = offloads
        self._written: dict[torch.device, Event] = {}
        self._latest: tuple[torch.Tensor, torch.Tensor] | None = None  # As kept, and on the GPU.

    def fetch(self, kept: torch.Tensor, bucket: Bucket) -> torch.Tensor:
        """Return a reference on the bucket's device. Give it to `keep` after changing it."""
        if not self._offloads or bucket.gpu is None:
            return kept.to(device_of(bucket))
        if self._latest is None or self._latest[0] is not kept:
            self._latest = None  # Free the GPU's memory first.
            copy = torch.empty(len(kept), dtype=kept.dtype, device=bucket.gpu)
            self._latest = kept, copy.copy_(kept, non_blocking=True)
        return self._latest[1]

    def keep(
        self, reference: torch.Tensor, bucket: Bucket, old: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Return what to keep of a reference on the bucket's device. It may overwrite `old`."""
        if not self._offloads or bucket.gpu is None:
            return reference.to(device_of(bucket))
        if old is None or not old.is_pinned():  # One from a checkpoint is not.
            old = torch.empty(len(reference), dtype=reference.dtype, device="cpu").pin_memory()
        old.copy_(reference, non_blocking=True)
        self._written[bucket.gpu] = _cuda.current_stream(bucket.gpu).record_event()
        self.clear_the_gpu()
        return old

    def copy(self, kept: torch.Tensor, bucket: Bucket) -> torch.Tensor:
        """Return a copy to keep."""
        copy = self.keep(self.fetch(kept, bucket), bucket)
        return copy.clone() if copy is kept else copy

    def clear_the_gpu(self) -> None:
        self._latest = None

    def wait(self) -> None:
        """Wait until the host may read what is kept."""
        for event in self._written.values():
            event.synchronize()
