"""Compressed gossip on a fixed graph, by CHOCO (Koloskova et al. 2019)::

    q = Q(X − E);  E ← E + q;  X ← X + γ(W − I)E

Q is the compressor, γ is its step size `gamma`, and E is the neighbors' estimate of X. Since W is
fixed, one running sum, `pull`, is enough to hold (W − I)E.

If the script overwrites a parameter, as by loading a model, X − E is suddenly large. E would catch
up over many rounds and differently on each rank, and mixing would drive the loaded values apart.
So those ranges of the flat bucket are sent once without compression.
"""

from collections.abc import Sequence

import torch

from bluefog_lite.backends.buckets import Bucket, BucketMix
from bluefog_lite.compute import sign
from bluefog_lite.optim.gossip.compressors import Compressor, Sign
from bluefog_lite.optim.gossip.round import Codec, GossipRound, Span, device_of


class Choco(Codec):
    """The codec of a compressor that has a `gamma`."""

    state_name = "choco"
    needs = "fixed and symmetric"

    def __init__(self, compressor: Compressor, gamma: float) -> None:
        if not 0 < gamma <= 1:
            raise ValueError(f"a compressor's gamma must be above 0 and at most 1, not {gamma}")
        self.compressor, self.gamma, self.bits = compressor, gamma, compressor._bits

    def describe(self) -> str:
        return f"{self.compressor._describe()} {self.gamma}"

    @torch.no_grad()
    def start(self, bucket: Bucket, round: GossipRound) -> BucketMix:
        """Send Q(X − E) as a list of 1-D tensors, called fields, and then the fields' lengths.

        The lengths arrive as `received[-1]`, with a row for each neighbor and a column for each
        field.
        """
        wide = torch.promote_types(bucket.dtype, torch.float32)
        device, key = device_of(bucket), round.key(self.state_name, bucket)
        if (state := round.state.get(key)) is None or state.shape != (2, bucket.length):
            state = torch.zeros(2, bucket.length, dtype=wide, device=device)
        estimate, pull = round.state[key] = state = state.to(device)  # These are E and (W − I)E.
        is_fused = type(self.compressor) is Sign and sign.has_kernels(bucket, state)
        if is_fused := is_fused and not round.replaced:
            message = [*sign.encode(bucket, state), *_exact_parts(estimate, ())]
        else:
            residual = bucket.flat_on(device, wide).sub_(estimate).nan_to_num_(0.0, 0.0, 0.0)
            exact = _exact_parts(residual, round.replaced)
            message = [*self.compressor._checked_message(residual), *exact]
        lengths = torch.tensor([list(map(len, message))], device="cpu")

        @torch.no_grad()
        def apply(received: Sequence[torch.Tensor], weights: list[float]) -> None:
            if is_fused and not len(received[-2]):  # No neighbor has sent spans either.
                return sign.apply(bucket, state, message, received, weights, self.gamma)
            own = self._decode(message, estimate)
            # Each received tensor joins one field of all neighbors' messages, so split it again.
            fields = map(torch.split, received[:-1], received[-1].T.tolist())
            messages = zip(*fields, strict=True) if weights else ()
            for other, weight in zip(messages, weights, strict=True):
                pull.add_(self._decode(other, estimate).sub_(own), alpha=weight)
            estimate.add_(own)
            bucket.add_flat(pull, self.gamma)

        return round.exchange([*message, lengths], apply)

    def _decode(self, message: Sequence[torch.Tensor], like: torch.Tensor) -> torch.Tensor:
        """Return the approximate residual that a message stands for."""
        *compressed, exact, spans = message
        values = self.compressor.decompress(compressed, like)
        for start, stop in spans.view(-1, 2).tolist():
            values[start:stop], exact = exact[: stop - start], exact[stop - start :]
        return values


def _exact_parts(residual: torch.Tensor, spans: Sequence[Span]) -> list[torch.Tensor]:
    """Take the spans out of the residual, and return their values and their bounds as fields."""
    exact = torch.cat([residual[:0], *(residual[start:stop] for start, stop in spans)])
    for start, stop in spans:
        residual[start:stop] = 0
    return [exact, torch.tensor(spans, dtype=torch.int64, device="cpu").view(-1)]
