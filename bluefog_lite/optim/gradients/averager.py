"""Averages gradients over all ranks in buckets, which travel while the backward pass goes on."""

import itertools
from collections.abc import Sequence
from functools import reduce
from operator import attrgetter
from typing import Any

import torch

from bluefog_lite.api.calls import begin
from bluefog_lite.api.reductions import allreduce, allreduce_nonblocking
from bluefog_lite.backends.buckets import Pending, cuda_device_of
from bluefog_lite.backends.layout import summed_type
from bluefog_lite.backends.operand import Operand
from bluefog_lite.compute.scattered import Scattered
from bluefog_lite.engine.handle import Handle
from bluefog_lite.engine.reentry import guarded
from bluefog_lite.group.group import Group
from bluefog_lite.optim.gradients.compressed import GradientCompression
from bluefog_lite.optim.plan import Plan
from bluefog_lite.replica.inner import dense_gradients
from bluefog_lite.runtime import settings
from bluefog_lite.runtime.state import current

_BUCKET_BYTES = 4 << 20
_GPU_BUCKET_BYTES = 32 << 20  # Each call of NCCL has a handshake on the host.
_GRADIENT = attrgetter("grad")


class GradientAverager:
    """Averages gradients over all ranks, bucket by bucket, while the backward pass goes on.

    One average runs at a time, from `begin` to `finish` or `discard`. The buckets start in the same
    order on all ranks, as NCCL requires, whichever gradients come first. A final small sum, the
    report, tells all ranks which gradients existed on any rank.

    Attributes:
        is_under_way: Whether an average has begun and has not yet ended.
        were_means_finite: Whether the last average was, as far as the hosts know.
        is_origin: False if only other ranks have brought NaN or infinity into that average.
        weight: This rank's weight in the latest average.
        mean_weight: The mean of all ranks' weights in it, by which the means are divided.
        _waiting_for: For each bucket, the ids of the parameters whose gradients are missing.
        _stale: The ids of the parameters whose gradients grew after they were sent.
    """

    def __init__(self, group: Group, name: str, plan: Plan) -> None:
        self._group = group
        self._mixer = group.engine.mixer
        self._name = f"{name}, gradients"
        self._report_name = f"{self._name} in use"
        self._compression = GradientCompression(group, self._name, plan)
        self._threshold = settings.integer("BLUEFOG_FUSION_THRESHOLD", least=0)
        self._gpu: torch.device | None = None
        self._buckets: list[list[torch.Tensor]] = []
        self._bucket_of: dict[int, int] = {}
        self._waiting_for: list[set[int]] = []
        self._handles: list[Pending] = []
        self._stale: set[int] = set()
        self.is_under_way = self._overlaps = False
        self.were_means_finite = self.is_origin = True
        self._has_sent_nonfinite = False
        self.weight = self.mean_weight = 1.0

    def begin(self, parameters: list[torch.Tensor], step: int, weight: float) -> None:
        """Begin an average, and sort the parameters into buckets."""
        self.is_under_way, self.weight = True, weight
        self._compression.begin(step)
        self._buckets, self._handles, self._stale, self._has_sent_nonfinite = [], [], set(), False
        self._gpu = gpu = cuda_device_of(parameters)
        if current().gpus.first_obstacle is not None:  # Other ranks may have no GPU.
            self._gpu = gpu = None
        self._overlaps = current().gpus.may_overlap(self._group, parameters)
        default = _BUCKET_BYTES if gpu is None else _GPU_BUCKET_BYTES
        limit = default if self._threshold is None else self._threshold
        filling: dict[torch.dtype, tuple[list[torch.Tensor], int]] = {}
        for parameter in reversed(parameters):  # Their gradients come in roughly this order.
            bucket, nbytes = filling.get(kind := parameter.dtype, ([], limit))
            if nbytes >= limit:
                self._buckets.append(bucket := [])
                nbytes = 0
            bucket.append(parameter)
            filling[kind] = bucket, nbytes + parameter.nbytes
        self._bucket_of = {id(p): i for i, bucket in enumerate(self._buckets) for p in bucket}
        self._waiting_for = [set(map(id, bucket)) for bucket in self._buckets]

    def gradient_is_ready(self, parameter: torch.Tensor) -> None:
        """Record a gradient, and start every bucket that is now complete and next in order."""
        index, handles = self._bucket_of.get(id(parameter)), self._handles
        if index is None or not self._overlaps:
            return
        if index < len(handles):  # Reentrant checkpointing can add to a gradient again.
            self._stale.add(id(parameter))
        self._waiting_for[index].discard(id(parameter))
        while len(handles) < len(self._buckets) and not self._waiting_for[len(handles)]:
            handles.append(self._start(self._buckets[len(handles)], self._buckets))

    @torch.no_grad()
    def finish(self, status: Sequence[int]) -> list[int] | None:
        """Replace the gradients by their means, and return the sums of `status` over all ranks.

        The status of a rank that has run out of batches is all zeros.

        If another rank has called `discard`, the gradients stay as they are and the result is None.
        """
        buckets, handles, report = self._start_the_rest(status, is_discarded=False)
        totals = allreduce(report, False, name=self._report_name, group=self._group).tolist()
        discarded, active, nonfinite, seeds, squared_seeds, ranks, weights, *sums = totals
        if discarded:
            return None
        # When gradients accumulate, NaN in one mean comes back from every rank in the next.
        if self.were_means_finite or nonfinite < active:
            self.is_origin = self._has_sent_nonfinite or not nonfinite
        self.were_means_finite = not nonfinite
        have_seeds_differed = self._compression.agree_on_seed(active, seeds, squared_seeds)
        self.mean_weight = weights / ranks
        all_counts = iter(sums[len(status) :])
        for bucket in buckets:
            counts = list(itertools.islice(all_counts, 3 * len(bucket)))
            dense, sparse, stale = counts[0::3], counts[1::3], counts[2::3]
            means = handles.pop(0).wait()
            means = (
                self._start(bucket, [bucket]).wait() if any(stale) or have_seeds_differed else means
            )
            if self._compression.applies_to(bucket):
                gradients = Scattered(_in_one_dtype(dense_gradients(bucket)), self._mixer)
                means = self._compression.decode(means, gradients)
            self._store(bucket, means, dense, sparse)
        if self.mean_weight not in (0, 1):
            found = [x.grad for bucket in buckets for x in bucket if x.grad is not None]
            if found:
                torch._foreach_div_(found, self.mean_weight)
        return list(map(int, sums[: len(status)]))

    @torch.no_grad()
    def discard(self, status: Sequence[int]) -> None:
        """Make all ranks drop this average, without waiting, since they may be in another one."""
        report = self._start_the_rest(status, is_discarded=True)[-1]
        allreduce_nonblocking(report, False, name=self._report_name, group=self._group)

    def _start_the_rest(
        self, status: Sequence[int], is_discarded: bool
    ) -> tuple[list[list[torch.Tensor]], list[Pending], torch.Tensor]:
        """Return all buckets, their handles, and the numbers that are summed beside them."""
        buckets, handles = self._buckets, self._handles
        self._buckets, self._handles, self._bucket_of, self.is_under_way = [], [], {}, False
        handles += [self._start(bucket, buckets) for bucket in buckets[len(handles) :]]
        flags = [flag for bucket in buckets for each in bucket for flag in self._flags(each)]
        seed = self._compression.seed if any(status) else 0  # Zeros are the same under any signs.
        report: list[float] = [is_discarded, any(status), self._has_sent_nonfinite, seed, seed**2]
        report += [1, self.weight, *status, *flags]
        return buckets, handles, torch.tensor(report, dtype=torch.float64, device="cpu")

    @torch.no_grad()
    def _start(self, bucket: list[torch.Tensor], among: list[list[torch.Tensor]]) -> Pending:
        """Start averaging one bucket. A rank that has not used a parameter contributes zeros."""
        dense, is_followed = dense_gradients(bucket), bucket is not among[-1]
        if self.weight != 1:  # The gradients themselves may be needed again.
            dense = list(torch._foreach_mul(dense, self.weight))
        gradients = Scattered(_in_one_dtype(dense), self._mixer)
        if not self._compression.applies_to(bucket):
            return self._start_exactly(gradients, is_followed)
        handle = self._compression.start(bucket, gradients, is_followed)
        self._has_sent_nonfinite |= self._gpu is None and not gradients.is_finite()
        return handle

    @guarded
    def _start_exactly(self, gradients: Scattered, is_followed: bool) -> Handle[Any]:
        gpu, dtype = self._gpu, gradients.dtype
        given = gradients.tensors[0] if gpu is None else gradients.flat_on(gpu, summed_type(dtype))
        backend, call = begin(self._group, given, self._name, blocking=False)
        call.may_run_ahead, call.is_followed = True, is_followed
        with call:
            if gpu is None:
                flat = call.engine.pool.take(gradients.nbytes)
                operand = Operand.in_pool(call.engine, flat, dtype, not call.may_be_retried)
                operand.require_averageable()
                self._has_sent_nonfinite |= not gradients.gather(flat.view)
            else:
                operand = Operand(call.engine, given, is_private=True)
            return backend.allreduce(call, operand, True, False, "auto")

    def _store(
        self, bucket: list[torch.Tensor], means: Any, dense: list[float], sparse: list[float]
    ) -> None:
        """Replace a bucket's gradients. `means` is a list of tensors, or one flat tensor."""
        if isinstance(means, torch.Tensor):
            gradients = [x for x in map(_GRADIENT, bucket) if x is not None and not x.is_sparse]
            if len(gradients) == len(bucket) and _in_one_dtype(gradients) is gradients:
                Scattered(gradients, self._mixer).assign_flat(means)
                return
            parts = zip(torch.split(means, [x.numel() for x in bucket]), bucket, strict=True)
            means = [part.view(x.shape).to(x.device) for part, x in parts]
        for entry in zip(bucket, means, dense, sparse, strict=True):
            _set_gradient(*entry)

    def _flags(self, parameter: torch.Tensor) -> tuple[bool, bool, bool]:
        """Return whether the gradient is dense, whether it is sparse, and whether it is stale."""
        gradient = parameter.grad
        is_sparse = gradient is not None and gradient.is_sparse
        return gradient is not None and not is_sparse, is_sparse, id(parameter) in self._stale


def _in_one_dtype(gradients: list[torch.Tensor]) -> list[torch.Tensor]:
    """Return the list itself, unless a parameter's `grad_dtype` differs from the others'."""
    if len(dtypes := {each.dtype for each in gradients}) == 1:
        return gradients
    return [each.to(reduce(torch.promote_types, dtypes)) for each in gradients]


def _set_gradient(parameter: torch.Tensor, mean: torch.Tensor, dense: float, sparse: float) -> None:
    """Store a mean gradient. `dense` and `sparse` count the ranks that had each kind."""
    if mean is parameter.grad:
        return
    if dense and parameter.grad is not None and not parameter.grad.is_sparse:
        parameter.grad.copy_(mean)
    elif dense:
        parameter.grad = torch.empty_like(parameter).copy_(mean)
    elif sparse:
        parameter.grad = mean.to(parameter.dtype).to_sparse(1)
