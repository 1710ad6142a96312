"""Averages gradients over all ranks, bucket by bucket, while the backward pass goes on."""

import itertools
from collections.abc import Sequence

import torch

from bluefog_lite.compute.mixing import Mixer
from bluefog_lite.compute.scattered import Scattered, has_nonfinite
from bluefog_lite.engine.handle import Handle
from bluefog_lite.ops.allreduce import allreduce, allreduce_nonblocking
from bluefog_lite.runtime import settings

_BUCKET_BYTES = 4 << 20


class GradientAverager:
    """Buckets start in one order on all ranks, as GPUs need, whichever gradients come first."""

    def __init__(self, name: str, mixer: Mixer) -> None:
        self._mixer = mixer
        self._name = f"{name}, gradients"
        threshold = settings.integer("BLUEFOG_FUSION_THRESHOLD", least=0)
        self._bucket_bytes = _BUCKET_BYTES if threshold is None else threshold
        self._buckets: list[list[torch.Tensor]] = []
        self._bucket_of: dict[int, int] = {}
        self._waiting_for: list[set[int]] = []
        self._handles: list[Handle[Sequence[torch.Tensor]]] = []
        self._stale: set[int] = set()  # parameters whose gradients grew after they were sent
        self.is_under_way = False
        self.nonfinite: list[torch.Tensor] = []  # parameters with such a gradient on this rank

    def begin(self, parameters: list[torch.Tensor]) -> None:
        self.is_under_way = True
        self._buckets, self._handles, self._stale = [], [], set()
        nbytes = self._bucket_bytes
        for parameter in reversed(parameters):  # roughly the order of their gradients
            if nbytes >= self._bucket_bytes:
                self._buckets.append([])
                nbytes = 0
            self._buckets[-1].append(parameter)
            nbytes += parameter.nbytes
        self._bucket_of = {id(p): i for i, bucket in enumerate(self._buckets) for p in bucket}
        self._waiting_for = [set(map(id, bucket)) for bucket in self._buckets]

    @torch.no_grad()
    def gradient_is_ready(self, parameter: torch.Tensor) -> None:
        index, handles = self._bucket_of.get(id(parameter)), self._handles
        if index is None:
            return
        if index < len(handles):  # as under reentrant checkpointing
            self._stale.add(id(parameter))
        self._waiting_for[index].discard(id(parameter))
        while len(handles) < len(self._buckets) and not self._waiting_for[len(handles)]:
            handles.append(self._start(self._buckets[len(handles)]))

    @torch.no_grad()
    def finish(self, status: Sequence[int], discard: bool = False) -> list[int] | None:
        """Replace the gradients by their means, and return the sums of `status` over all ranks.

        If any rank passes `discard`, the gradients stay as they are on all, and it returns None.
        """
        buckets, handles = self._buckets, self._handles
        self._buckets, self._handles, self._bucket_of, self.is_under_way = [], [], {}, False
        handles += map(self._start, buckets[len(handles) :])
        flags = [flag for bucket in buckets for each in bucket for flag in self._flags(each)]
        mine = torch.tensor([discard, *status, *flags], dtype=torch.float64, device="cpu")
        discarded, *sums = allreduce(mine, average=False, name=f"{self._name} in use").tolist()
        if discarded:
            for handle in handles:
                handle.wait()
            return None
        all_counts = iter(sums[len(status) :])
        for bucket in buckets:
            counts = list(itertools.islice(all_counts, 3 * len(bucket)))
            dense, sparse, stale = counts[0::3], counts[1::3], counts[2::3]
            means = handles.pop(0).wait()
            means = self._start(bucket).wait() if any(stale) else means
            for entry in zip(bucket, means, dense, sparse, strict=True):
                _set_gradient(*entry)
        return list(map(int, sums[: len(status)]))

    def _start(self, bucket: list[torch.Tensor]) -> Handle[Sequence[torch.Tensor]]:
        """A rank that has not used a parameter gives zeros."""
        dense = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in bucket]
        handle = allreduce_nonblocking(dense, name=self._name)
        runs = itertools.groupby(dense, key=lambda gradient: gradient.dtype)
        if not all(Scattered(list(run), self._mixer).gather(None) for _, run in runs):
            self.nonfinite += [p for p, g in zip(bucket, dense, strict=True) if has_nonfinite(g)]
        return handle

    def _flags(self, parameter: torch.Tensor) -> tuple[bool, bool, bool]:
        gradient = parameter.grad
        is_sparse = gradient is not None and gradient.is_sparse
        return gradient is not None and not is_sparse, is_sparse, id(parameter) in self._stale


def _set_gradient(parameter: torch.Tensor, mean: torch.Tensor, dense: float, sparse: float) -> None:
    """`dense` and `sparse` count the ranks that had such a gradient."""
    if dense and parameter.grad is not None and not parameter.grad.is_sparse:
        parameter.grad.copy_(mean)
    elif dense:
        parameter.grad = torch.empty_like(parameter).copy_(mean)
    elif sparse:
        parameter.grad = mean.to_sparse(1)
