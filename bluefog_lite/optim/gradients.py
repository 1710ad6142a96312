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
        self._report_name = f"{self._name} in use"
        threshold = settings.integer("BLUEFOG_FUSION_THRESHOLD", least=0)
        self._bucket_bytes = _BUCKET_BYTES if threshold is None else threshold
        self._buckets: list[list[torch.Tensor]] = []
        self._bucket_of: dict[int, int] = {}
        self._waiting_for: list[set[int]] = []
        self._handles: list[Handle[Sequence[torch.Tensor]]] = []
        self._stale: set[int] = set()  # parameters whose gradients grew after they were sent
        self.is_under_way = False
        # The parameters whose gradients on this rank brought NaN or infinity into the means.
        self.nonfinite: list[torch.Tensor] = []
        self._nonfinite_now: list[torch.Tensor] = []
        self._were_means_finite = True

    def begin(self, parameters: list[torch.Tensor]) -> None:
        self.is_under_way = True
        self._buckets, self._handles, self._stale, self._nonfinite_now = [], [], set(), []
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
    def finish(self, status: Sequence[int]) -> list[int] | None:
        """Replace the gradients by their means, and return the sums of `status` over all ranks.

        The status of a rank that has run out of batches is all zeros.

        If another rank has called `discard`, it leaves the gradients as they are and returns None.
        """
        buckets, handles, report = self._start_the_rest(status, is_discarded=False)
        totals = allreduce(report, False, name=self._report_name).tolist()
        discarded, active, nonfinite, *sums = totals
        if discarded:
            return None
        # When gradients accumulate, NaN in one mean comes back from every rank in the next.
        if self._were_means_finite or nonfinite < active:
            self.nonfinite = self._nonfinite_now
        self._were_means_finite = not nonfinite
        all_counts = iter(sums[len(status) :])
        for bucket in buckets:
            counts = list(itertools.islice(all_counts, 3 * len(bucket)))
            dense, sparse, stale = counts[0::3], counts[1::3], counts[2::3]
            means = handles.pop(0).wait()
            means = self._start(bucket).wait() if any(stale) else means
            for entry in zip(bucket, means, dense, sparse, strict=True):
                _set_gradient(*entry)
        return list(map(int, sums[: len(status)]))

    @torch.no_grad()
    def discard(self, status: Sequence[int]) -> None:
        """Make all ranks drop this average. It does not wait, as peers may be in another one."""
        report = self._start_the_rest(status, is_discarded=True)[-1]
        allreduce_nonblocking(report, False, name=self._report_name)

    def take_nonfinite(self) -> list[torch.Tensor]:
        """Return `nonfinite` at the end of a step, and start the next one without it."""
        found, self.nonfinite, self._were_means_finite = self.nonfinite, [], True
        return found

    def _start_the_rest(
        self, status: Sequence[int], is_discarded: bool
    ) -> tuple[list[list[torch.Tensor]], list[Handle[Sequence[torch.Tensor]]], torch.Tensor]:
        """Return all buckets, their handles, and the numbers that are summed beside them."""
        buckets, handles = self._buckets, self._handles
        self._buckets, self._handles, self._bucket_of, self.is_under_way = [], [], {}, False
        handles += map(self._start, buckets[len(handles) :])
        flags = [flag for bucket in buckets for each in bucket for flag in self._flags(each)]
        report = [is_discarded, any(status), bool(self._nonfinite_now), *status, *flags]
        return buckets, handles, torch.tensor(report, dtype=torch.float64, device="cpu")

    def _start(self, bucket: list[torch.Tensor]) -> Handle[Sequence[torch.Tensor]]:
        """A rank that has not used a parameter gives zeros."""
        dense = dense_gradients(bucket)
        handle = allreduce_nonblocking(dense, name=self._name)
        runs = itertools.groupby(dense, key=lambda gradient: gradient.dtype)
        if not all(Scattered(list(run), self._mixer).is_finite() for _, run in runs):
            self._nonfinite_now += itertools.compress(bucket, map(has_nonfinite, dense))
        return handle

    def _flags(self, parameter: torch.Tensor) -> tuple[bool, bool, bool]:
        gradient = parameter.grad
        is_sparse = gradient is not None and gradient.is_sparse
        return gradient is not None and not is_sparse, is_sparse, id(parameter) in self._stale


def dense_gradients(parameters: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in parameters]


def _set_gradient(parameter: torch.Tensor, mean: torch.Tensor, dense: float, sparse: float) -> None:
    """`dense` and `sparse` count the ranks that had such a gradient."""
    if dense and parameter.grad is not None and not parameter.grad.is_sparse:
        parameter.grad.copy_(mean)
    elif dense:
        parameter.grad = torch.empty_like(parameter).copy_(mean)
    elif sparse:
        parameter.grad = mean.to_sparse(1)
