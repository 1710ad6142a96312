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
from bluefog_lite.compute.scattered import finite_part
from bluefog_lite.optim.gossip.compressors import Compressor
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
        field. `x` is a flat copy of the bucket, so it may be overwritten with X − E.
        """
        wide = torch.promote_types(bucket.dtype, torch.float32)
        x = bucket.flat_on(device_of(bucket), wide)
        state, key = round.state, round.key(self.state_name, bucket)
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
            bucket.add_flat(pull, self.gamma)

        return round.exchange([*message, lengths], apply)

    def _encode(self, residual: torch.Tensor, spans: Sequence[Span]) -> list[torch.Tensor]:
        """Compress the residual, except for the spans, which are appended as they are."""
        exact = torch.cat([residual[:0], *(residual[start:stop] for start, stop in spans)])
        for start, stop in spans:
            residual[start:stop] = 0
        message = self.compressor._checked_message(residual)
        return [*message, exact, torch.tensor(spans, dtype=torch.int64, device="cpu").view(-1)]

    def _decode(self, message: Sequence[torch.Tensor], like: torch.Tensor) -> torch.Tensor:
        """Return the approximate residual that a message of `_encode` stands for."""
        *compressed, exact, spans = message
        values = self.compressor.decompress(compressed, like)
        for start, stop in spans.view(-1, 2).tolist():
            values[start:stop], exact = exact[: stop - start], exact[stop - start :]
        return values
