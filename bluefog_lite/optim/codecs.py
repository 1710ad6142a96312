"""The codecs, which decide in what form gossip sends the parameters, and the table of their names.

A lossy codec sends an approximation qᵢ of rank i's values, and adds Σⱼ W[i, j](qⱼ − qᵢ) to the
exact values. W is the mixing matrix, so W[i, j] is the weight that rank i gives to rank j. If W is
doubly stochastic, this form keeps the mean over the ranks, however coarse the approximation is.

A codec's `start` gets a `Bucket`, which is some tensors of one dtype, and a `GossipRound`, which
sends to this round's neighbors. It returns a `BucketMix`, the exchange in progress. Finishing that
exchange calls the codec's `apply` with the neighbors' messages, concatenated along dimension 0,
and with the neighbors' weights in W.

To add a codec, subclass `Codec` and give it an entry in `CODECS`.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from bluefog_lite.backends.buckets import Bucket, BucketMix
from bluefog_lite.compute.quantizer import LARGEST_BLOCK, Quantizer
from bluefog_lite.compute.scattered import finite_part
from bluefog_lite.optim.compressors import Compressor, Int8, Sign, TopK
from bluefog_lite.optim.gossip_round import Codec, GossipRound, Span, device_of
from bluefog_lite.optim.references import LinkReferences

_CPU_CHUNK = 1 << 16  # The temporaries for this many values stay in the cache.
_NUMBER = r"\d*\.?\d+(?:e-\d+)?"


class Identity(Codec):
    """Sends the values as they are. This is the codec of an optimizer without compression."""

    is_exact = True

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


class Choco(Codec):
    """Sends compressed differences, by CHOCO (Koloskova et al. 2019)::

        q = Q(X − E);  E ← E + q;  X ← X + γ(W − I)E

    X holds the parameters, Q is the compressor, γ is its step size `gamma`, and E is the neighbors'
    estimate of X. Since W is fixed, one running sum, `pull`, is enough to hold (W − I)E.
    `overlaps` is False because the difference must be taken after the inner optimizer's step, and
    not before the forward pass.

    If the script overwrites a parameter, as by loading a model, X − E is suddenly large. With
    compression, E would catch up over many rounds and differently on each rank, and mixing would
    drive the loaded values apart. So those index ranges of the flat bucket, which `round.replaced`
    lists, are sent once without compression.
    """

    overlaps = False
    has_state = True
    needs = "fixed and symmetric"
    default_topology = "hypercube"

    def __init__(self, compressor: Compressor) -> None:
        if not 0 < (gamma := compressor.gamma) <= 1:
            raise ValueError(f"a compressor's gamma must be above 0 and at most 1, not {gamma}")
        self.compressor = compressor

    def describe(self) -> str:
        return f"{type(self.compressor).__name__} {self.compressor.gamma}"

    @torch.no_grad()
    def start(self, bucket: Bucket, round: GossipRound) -> BucketMix:
        """Send Q(X − E) as a list of 1-D tensors, called fields, and then the fields' lengths.

        The lengths arrive as `received[-1]`, with a row for each neighbor and a column for each
        field. `x` is a flat copy of the bucket, so it may be overwritten with X − E.
        """
        wide = torch.promote_types(bucket.dtype, torch.float32)
        x = bucket.flat_on(device_of(bucket), wide)
        state, key = round.state, round.key("choco", bucket)
        if key not in state or state[key].shape != (2, len(x)):
            state[key] = x.new_zeros(2, len(x))
        estimate, pull = state[key] = state[key].to(x.device)  # These are E and (W − I)E.
        message = self._encode(finite_part(x.sub_(estimate)), round.replaced)
        lengths = torch.tensor([list(map(len, message))], device="cpu")

        @torch.no_grad()
        def apply(received: Sequence[torch.Tensor], weights: list[float]) -> None:
            own = self._decode(message, estimate)
            # Each received tensor joins one field of all neighbors' messages, so split it again.
            fields = map(torch.split, received[:-1], received[-1].T.tolist())
            messages = zip(*fields, strict=True) if weights else ()
            for other, weight in zip(messages, weights, strict=True):
                pull.add_(self._decode(other, estimate).sub_(own), alpha=weight)
            estimate.add_(own)
            bucket.add_flat(pull, self.compressor.gamma)

        return round.exchange([*message, lengths], apply)

    def _encode(self, residual: torch.Tensor, spans: list[Span]) -> list[torch.Tensor]:
        """Compress the residual, except for the spans, which are appended as they are."""
        exact = torch.cat([residual[:0], *(residual[start:stop] for start, stop in spans)])
        for start, stop in spans:
            residual[start:stop] = 0
        message = list(self.compressor.compress(residual))
        if not all(isinstance(each, torch.Tensor) and each.dim() == 1 for each in message):
            raise TypeError("a compressor's message must be a list of 1-D tensors")
        return [*message, exact, torch.tensor(spans, dtype=torch.int64, device="cpu").view(-1)]

    def _decode(self, message: Sequence[torch.Tensor], like: torch.Tensor) -> torch.Tensor:
        """Return the approximate residual that a message of `_encode` stands for."""
        *compressed, exact, spans = message
        values = self.compressor.decompress(compressed, like)
        for start, stop in spans.view(-1, 2).tolist():
            values[start:stop], exact = exact[: stop - start], exact[stop - start :]
        return values


def _sparse(fraction: float) -> Codec:
    """Return the codec that sends the largest of every 1/fraction values."""
    if not 1 / LARGEST_BLOCK <= fraction <= 1:
        raise ValueError(f"sparse's fraction must be from 1/{LARGEST_BLOCK} to 1, not {fraction}")
    return LinkReferences(Quantizer(0, round(1 / fraction)))


def for_a_changing_graph(codec: Codec) -> Codec:
    """Replace "int8", whose CHOCO needs a fixed graph, with link references of 8 bits."""
    is_int8 = isinstance(codec, Choco) and codec.compressor == Int8()
    return LinkReferences(Quantizer(8)) if is_int8 else codec


CODECS: dict[str, Callable[..., Codec]] = {
    "1bit": lambda: LinkReferences(Quantizer(1)),
    "2bit": lambda: LinkReferences(Quantizer(2)),
    "4bit": lambda: LinkReferences(Quantizer(4)),
    "sparse:0.01": _sparse,
    "bf16": lambda: HalfPrecision(torch.bfloat16),
    "fp16": lambda: HalfPrecision(torch.float16),
    "int8": lambda: Choco(Int8()),
    "sign": lambda: Choco(Sign()),
    "topk:0.01": lambda fraction: Choco(TopK(fraction)),
}
"""The names that `compression` accepts. After a colon, any number may replace the default."""


def choose_codec(compression: object) -> Codec:
    """Return a new codec for the `compression` argument of `DistributedOptimizer`.

    The key "topk:0.01" of `CODECS` also matches "topk:0.05", and plain "topk" means 0.01.
    """
    if compression is None:
        return Identity()
    if isinstance(compression, Compressor):
        return Choco(compression)
    if not isinstance(compression, str):
        raise TypeError(
            f"compression must be a name or an instance of Compressor, not {compression!r}"
        )
    for entry, make in CODECS.items():
        name, _, default = entry.partition(":")
        if default and (match := re.fullmatch(f"{name}(?::({_NUMBER}))?", compression)):
            return make(float(match[1] or default))
        if compression == entry:
            return make()
    raise ValueError(f"compression must be one of {', '.join(CODECS)}, not {compression!r}")
