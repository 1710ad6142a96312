"""Routes by the differences Σⱼ W[i, j](qⱼ − qᵢ), which keep the mean however coarse q is."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, compress, pairwise
from typing import Any

import torch

from bluefog_lite.engine.fusion import type_name
from bluefog_lite.engine.handle import Handle
from bluefog_lite.errors import BluefogError
from bluefog_lite.ops.gpu.calls import cuda_device_of
from bluefog_lite.ops.neighbor_allgather import start_swap
from bluefog_lite.ops.snapshots import Bucket, Correction, Finished
from bluefog_lite.optim.compressors import Compressor
from bluefog_lite.optim.replacements import ReplacementDetector
from bluefog_lite.runtime.context import Call
from bluefog_lite.runtime.topologies import Topology

_CPU_PIECE = 1 << 16  # values: their temporaries stay in the cache


@dataclass
class _Swap:
    topology: Topology
    round: int

    def _start(self, name: str, message: Any) -> tuple[Handle[Any], list[float]]:
        """With the sources' weights."""
        call = Call(name)  # only for its members, which stay those of the next call
        schedule, rank = self.topology.over(call.members.ranks).schedule, call.context.rank
        round = schedule[self.round % len(schedule)]
        sources = round.weights(rank)[1]
        return start_swap(message, sources, round.destinations(rank), name), list(sources.values())


class Pull(_Swap):
    """Replaces each tensor by that sum, with q as the tensor itself. It rounds no large values."""

    @torch.no_grad()
    def __call__(self, name: str, bucket: Bucket) -> Correction:
        own = bucket.flat_on(_device_of(bucket))
        handle, weights = self._start(name, own[None])

        def use(theirs: torch.Tensor) -> None:
            torch._foreach_zero_(bucket.tensors)
            for row, weight in zip(theirs, weights, strict=True):
                bucket.add_flat(row.sub_(own), weight)

        return Finished(handle, use)


@dataclass
class HalfWidth(_Swap):
    """q is the snapshot in 16 bits. X is never rounded itself, so small updates survive."""

    dtype: torch.dtype

    @torch.no_grad()
    def __call__(self, name: str, bucket: Bucket) -> Correction:
        lengths = [each.numel() for each in bucket.tensors]
        own = torch.empty(sum(lengths), dtype=self.dtype, device=_device_of(bucket))
        for part, tensor in zip(torch.split(own, lengths), bucket.tensors, strict=True):
            part.view(tensor.shape).copy_(tensor)
        if self.dtype == torch.float16:
            own.clamp_(-65504, 65504)
        handle, weights = self._start(name, own[None])
        wide = torch.promote_types(bucket.dtype, torch.float32)

        @torch.no_grad()
        def use(theirs: torch.Tensor) -> None:
            parts = (torch.split(each, lengths, dim=-1) for each in (own, theirs))
            for tensor, mine, others in zip(bucket.tensors, *parts, strict=True):
                is_cut = tensor.is_cpu and tensor.is_contiguous()
                pieces = [(tensor, mine, others)]
                if is_cut:
                    cut = (torch.split(t, _CPU_PIECE, -1) for t in (tensor.view(-1), mine, others))
                    pieces = list(zip(*cut, strict=True))
                for x, q, rows in pieces:
                    for row, weight in zip(rows, weights, strict=True):
                        x.add_(row.to(wide).sub_(q).view(x.shape).to(x.device), alpha=weight)

        return Finished(handle, use)


@dataclass
class Choco(_Swap):
    """CHOCO (Koloskova et al. 2019): q = Q(X − E);  E ← E + q;  X ← X + γ(W − I)E.

    E is what the neighbors know of X. As W is fixed, one running sum holds (W − I)E.

    A parameter that the script has replaced is sent once without compression. Otherwise its jump
    would reach E piece by piece, in another order on each rank, and pull the new values apart.
    """

    compressor: Compressor
    state: dict[str, Any]
    detector: ReplacementDetector

    @torch.no_grad()
    def __call__(self, name: str, bucket: Bucket) -> Correction:
        wide = torch.promote_types(bucket.dtype, torch.float32)
        x, key = bucket.flat_on(_device_of(bucket)).to(wide), f"choco {type_name(bucket.dtype)}"
        if key not in self.state or self.state[key].shape != (2, len(x)):
            self.state[key] = x.new_zeros(2, len(x))
        known, pull = self.state[key] = self.state[key].to(x.device)
        residual, spans = x.sub_(known), self._take_replaced_spans(bucket)
        exact = torch.cat([residual[:0], *(residual[start:stop] for start, stop in spans)])
        if spans and not self.state[key].isfinite().all():
            raise BluefogError(
                "the compressor's estimates hold NaN or infinity, which would spoil the weights "
                "that were loaded. Load a whole checkpoint or make a new optimizer on all ranks."
            )
        for start, stop in spans:
            residual[start:stop] = 0
        message = list(self.compressor.compress(residual))
        if not all(isinstance(each, torch.Tensor) and each.dim() == 1 for each in message):
            raise TypeError("a compressor's message must be a list of 1-D tensors")
        message += [exact, torch.tensor(spans, dtype=torch.int64, device="cpu").view(-1)]
        lengths = torch.tensor([list(map(len, message))], device="cpu")
        handle, weights = self._start(name, [*message, lengths])

        @torch.no_grad()
        def use(gathered: Sequence[torch.Tensor]) -> None:
            own = self._decode(message, known)
            columns = zip(gathered[:-1], gathered[-1].T.tolist(), strict=True)
            messages = (
                zip(*(torch.split(*each) for each in columns), strict=True) if weights else ()
            )
            for theirs, weight in zip(messages, weights, strict=True):
                pull.add_(self._decode(theirs, known).sub_(own), alpha=weight)
            known.add_(own)
            bucket.add_flat(pull, self.compressor.gamma)

        return Finished(handle, use)

    def _take_replaced_spans(self, bucket: Bucket) -> list[tuple[int, int]]:
        """Return where the replaced parameters start and stop in the flat bucket."""
        bounds = pairwise(accumulate((each.numel() for each in bucket.tensors), initial=0))
        flags = self.detector.which_replaced(bucket.tensors)
        return list(compress(bounds, flags)) if any(flags) else []

    def _decode(self, message: Sequence[torch.Tensor], like: torch.Tensor) -> torch.Tensor:
        *compressed, exact, spans = message
        values = self.compressor.decompress(compressed, like)
        for start, stop in spans.view(-1, 2).tolist():
            values[start:stop], exact = exact[: stop - start], exact[stop - start :]
        return values


def _device_of(bucket: Bucket) -> torch.device:
    return cuda_device_of(bucket.tensors) or bucket.tensors[0].device
