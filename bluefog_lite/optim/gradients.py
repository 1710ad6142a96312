"""Averages gradients over all ranks, bucket by bucket, while the backward pass goes on."""

from collections.abc import Sequence

import torch

from bluefog_lite.engine.handle import Handle
from bluefog_lite.ops.allreduce import allreduce_nonblocking

_BUCKET_BYTES = 4 << 20


class _Bucket:
    def __init__(self, name: str, parameters: list[torch.Tensor]) -> None:
        self.name = name
        self.parameters = parameters
        self.waiting_for = {id(parameter) for parameter in parameters}
        self.handle: Handle[Sequence[torch.Tensor]] | None = None

    def start(self) -> None:
        """A rank that has not used a parameter gives zeros. Flags tell who has, and how."""
        gradients = [parameter.grad for parameter in self.parameters]
        flags = [
            [each is not None and each.is_sparse == kind for each in gradients] for kind in (0, 1)
        ]
        dense = [
            torch.zeros_like(parameter) if gradient is None else gradient.to_dense()
            for parameter, gradient in zip(self.parameters, gradients, strict=True)
        ]
        used = torch.tensor(flags, dtype=torch.float32, device="cpu")
        self.handle = allreduce_nonblocking([*dense, used], name=self.name)

    def finish(self) -> None:
        assert self.handle is not None
        *means, used = self.handle.wait()
        for parameter, mean, dense, sparse in zip(
            self.parameters, means, *used.tolist(), strict=True
        ):
            if dense and parameter.grad is not None and not parameter.grad.is_sparse:
                parameter.grad.copy_(mean)
            elif dense:
                parameter.grad = torch.empty_like(parameter).copy_(mean)
            elif sparse:
                parameter.grad = mean.to_sparse(1)


class GradientAverager:
    """Buckets have names, so they may become ready in different orders on different ranks."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._buckets: list[_Bucket] = []
        self._bucket_of: dict[int, _Bucket] = {}
        self.is_under_way = False

    def begin(self, parameters: list[torch.Tensor]) -> None:
        self.is_under_way = True
        groups: list[list[torch.Tensor]] = []
        nbytes = _BUCKET_BYTES
        for parameter in reversed(parameters):  # roughly the order of their gradients
            if nbytes >= _BUCKET_BYTES:
                groups.append([])
                nbytes = 0
            groups[-1].append(parameter)
            nbytes += parameter.nbytes
        self._buckets = [_Bucket(f"{self._name}, gradients {i}", g) for i, g in enumerate(groups)]
        self._bucket_of = {id(p): bucket for bucket in self._buckets for p in bucket.parameters}

    @torch.no_grad()
    def gradient_is_ready(self, parameter: torch.Tensor) -> None:
        bucket = self._bucket_of.get(id(parameter))
        if bucket is None:
            return
        if id(parameter) not in bucket.waiting_for:
            bucket.handle = None  # it has grown again, as under reentrant checkpointing
        bucket.waiting_for.discard(id(parameter))
        if not bucket.waiting_for:
            bucket.start()

    @torch.no_grad()
    def finish(self) -> None:
        buckets, self._buckets, self._bucket_of = self._buckets, [], {}
        self.is_under_way = False
        for bucket in buckets:
            if bucket.handle is None:
                bucket.start()
        while buckets:
            buckets.pop(0).finish()
