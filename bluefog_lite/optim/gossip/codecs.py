"""The codecs that keep no state, and the names of all codecs.

A lossy codec sends an approximation qᵢ of rank i's values, and adds Σⱼ W[i, j](qⱼ − qᵢ) to the
exact values. If W is doubly stochastic, that keeps the mean, however coarse the approximation is.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass

import torch

from bluefog_lite.backends.buckets import Bucket, BucketMix
from bluefog_lite.compute.quantizer import LARGEST_BLOCK, Quantizer
from bluefog_lite.compute.scattered import finite_part
from bluefog_lite.optim.gossip.choco import Choco
from bluefog_lite.optim.gossip.common_reference import CommonReference
from bluefog_lite.optim.gossip.compressors import Compressor, Quantized, Sign, TopK
from bluefog_lite.optim.gossip.low_rank import LowRank
from bluefog_lite.optim.gossip.references import LinkReferences
from bluefog_lite.optim.gossip.round import Codec, GossipRound, device_of

_CPU_CHUNK = 1 << 16  # The temporaries for this many values stay in the cache.
_NUMBER = r"\d*\.?\d+(?:e-\d+)?"


class Identity(Codec):
    """Sends the values as they are. This is the codec of an optimizer without compression."""

    is_exact = True
    needs = "any"

    def start(self, bucket: Bucket, round: GossipRound) -> BucketMix:
        return round.average(bucket)


@dataclass
class HalfPrecision(Codec):
    """Sends the values in 16 bits. The parameters are never rounded, so small updates survive."""

    dtype: torch.dtype
    bits = 16.0

    def describe(self) -> str:
        return str(self.dtype)

    @torch.no_grad()
    def start(self, bucket: Bucket, round: GossipRound) -> BucketMix:
        lengths = [each.numel() for each in bucket.tensors]
        if gpu := bucket.gpu:
            own = bucket.flat_on(gpu, self.dtype)
        else:
            own = torch.empty(sum(lengths), dtype=self.dtype, device=device_of(bucket))
            for part, tensor in zip(torch.split(own, lengths), bucket.tensors, strict=True):
                part.view(tensor.shape).copy_(tensor)
        wide = torch.promote_types(bucket.dtype, torch.float32)

        @torch.no_grad()
        def apply(received: torch.Tensor, weights: list[float]) -> None:
            if gpu is not None:
                bucket.add_flats([*received, own], [*weights, -sum(weights)])
                return
            parts = (torch.split(each, lengths, dim=-1) for each in (own, received))
            for tensor, mine, others in zip(bucket.tensors, *parts, strict=True):
                chunks = [(tensor, mine, others)]
                if tensor.is_cpu and tensor.is_contiguous():
                    cut = (torch.split(t, _CPU_CHUNK, -1) for t in (tensor.view(-1), mine, others))
                    chunks = list(zip(*cut, strict=True))
                for x, sent, by_neighbor in chunks:
                    for row, weight in zip(by_neighbor, weights, strict=True):
                        change = finite_part(row.to(wide).sub_(sent))
                        x.add_(change.view(x.shape).to(x.device), alpha=weight)

        return round.exchange(own[None], apply)  # As one row, so `received` has a row per neighbor.


def _sparse(fraction: float) -> Compressor:
    """Return the compressor that sends the largest of every 1/fraction values."""
    if not 1 / LARGEST_BLOCK <= fraction <= 1:
        raise ValueError(f"sparse's fraction must be from 1/{LARGEST_BLOCK} to 1, not {fraction}")
    return Quantized(Quantizer(0, round(1 / fraction)))


CODECS: dict[str, Callable[..., Codec | Compressor]] = {
    "1bit": lambda: Quantized(Quantizer(1)),
    "2bit": lambda: Quantized(Quantizer(2)),
    "4bit": lambda: Quantized(Quantizer(4)),
    "8bit": lambda: Quantized(Quantizer(8)),
    "int8": lambda: Quantized(Quantizer(8)),
    "sparse:0.01": _sparse,
    "lowrank:0.04": LowRank,
    "bf16": lambda: HalfPrecision(torch.bfloat16),
    "fp16": lambda: HalfPrecision(torch.float16),
    "sign": Sign,
    "topk:0.01": TopK,
}
"""The names that `compression` accepts. After a colon, any number may replace the default."""


def choose_codec(compression: object, mean_may_lag: bool = False) -> Codec:
    """Return a new codec for the `compression` argument of `DistributedOptimizer`.

    `mean_may_lag` says whether a round may hold back a part of the ranks' mean until the next.
    """
    if compression is None:
        return Identity()
    if not isinstance(compression, str | Compressor):
        raise TypeError(
            f"compression must be a name or an instance of Compressor, not {compression!r}"
        )
    chosen = _named(compression) if isinstance(compression, str) else compression
    if isinstance(chosen, Codec):
        return chosen
    if mean_may_lag and isinstance(chosen, Quantized) and chosen.quantizer.bits:
        return CommonReference(chosen)
    return LinkReferences(chosen) if chosen.gamma is None else Choco(chosen, chosen.gamma)


def _named(text: str) -> Codec | Compressor:
    """The key "topk:0.01" of `CODECS` also matches "topk:0.05", and plain "topk" means 0.01."""
    for entry, make in CODECS.items():
        name, _, default = entry.partition(":")
        if default and (match := re.fullmatch(f"{name}(?::({_NUMBER}))?", text)):
            return make(float(match[1] or default))
        if text == entry:
            return make()
    raise ValueError(f"compression must be one of auto, {', '.join(CODECS)}, not {text!r}")
