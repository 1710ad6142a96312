"""The drift correction, which removes the bias of gossip on non-IID data.

Each rank keeps a tensor C, which learns how its gradient differs from the mean gradient, and hands
its optimizer G − C. When mixing changes the parameters by c, at a rate of a::

    C ← (1 − γ/100) C + γ s c / a

Mixing keeps the mean, so the ranks' C sum to zero. At rest c is next to zero, so each G is its
rank's C, and the mean gradient is zero, whatever the optimizer. The factor s turns an update into a
gradient. For a normalizing optimizer, it is the usual size of that tensor's gradient over the gain.

Any other optimizer is linear in the gradient. Then s is 1, and a·C goes straight into the
parameters, where no momentum delays it. So does any part of C that is far larger than the gradient.
The optimizer would blow that up to whole steps, in the rows of rare tokens for example.

The slow decay of C leaves 1% of the drift. In return it forgets whatever upsets the sum of zero,
such as a link that only one end has used, or a small difference between the ranks' s.
"""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from bluefog_lite.compute.batch import Batch
from bluefog_lite.compute.pool import Pool
from bluefog_lite.optim.gossip.choco import Choco
from bluefog_lite.optim.gossip.low_rank import LowRank
from bluefog_lite.optim.gossip.round import Codec
from bluefog_lite.optim.rules.step import Tensors
from bluefog_lite.topology import Schedule, rounds_to_error
from bluefog_lite.topology.analysis import is_symmetric

_FASTEST, _SAFE_IF_FIXED, _DECAY = 0.2, 0.05, 0.01
# Normalized updates cannot bring ranks further apart than this many steps. A larger change has
# another cause, such as a load on one rank, and must not flood the gradient.
_LARGEST_CHANGE = 4.0
_LARGEST_PART = 3.0  # A value of the gradient takes at most this many times its own size from C.
_RECYCLED_BYTES = 1 << 20


class Term(NamedTuple):
    """One parameter, with its C.

    Attributes:
        rate: The learning rate, without the gain.
        size: s for a normalizing optimizer, and otherwise None.
        maximizes: Whether the optimizer ascends. C always stands for a gradient to descend.
    """

    parameter: torch.Tensor
    correction: torch.Tensor
    rate: float
    size: float | None
    gain: float
    maximizes: bool

    def part(self, span: slice) -> "Term":
        """Return the term of some elements of a contiguous parameter."""
        if span.stop - span.start == self.parameter.numel():
            return self
        flats = self.parameter.detach().view(-1), self.correction.view(-1)
        return Term(flats[0][span], flats[1][span], *self[2:])


class Pace(NamedTuple):
    """How C learns from one round.

    Attributes:
        steps: The number of this rank's updates in a round.
        reach: The most that any rank's updates move it in a round, in units of the rate. It is the
            same on all ranks, or the two ends of a link would cut its change at different limits.
    """

    gamma: float
    steps: float
    reach: float


@lru_cache(maxsize=64)
def stable_gamma(schedule: Schedule) -> float:
    """Return γ, which is stable only if C changes more slowly than the ranks reach their mean."""
    if not (rounds := rounds_to_error(schedule, 0.01)):
        return _FASTEST
    is_fixed = len(schedule) == 1 and is_symmetric(schedule) and rounds < float("inf")
    return min(max(0.8 / rounds, _SAFE_IF_FIXED if is_fixed else 0), _FASTEST)


def speed_of(codec: Codec) -> float:
    """Return roughly what share of a round's mixing a codec lets through."""
    if isinstance(codec, Choco):
        return codec.gamma
    if isinstance(codec, LowRank):
        return min(3 * codec.fraction, 1.0)  # It picks the directions that differ most.
    if codec.has_state and codec.bits < 1:  # It is sparse, or the user's own and so unknown.
        return codec.bits / 32 or 0.01
    return 1.0


def learn(terms: Sequence[Term], values: Tensors, old: Sequence[Any], pace: Pace) -> None:
    """Add to each C the change c of a round.

    That change is a value minus an old one, which is overwritten, or None for zero.
    """
    gamma, steps, reach = pace
    with Batch("learn") as batch:
        for term, now, before in zip(terms, values, old, strict=True):
            if not (distance := term.rate * steps):
                continue
            limit = math.inf if term.size is None else _LARGEST_CHANGE * term.rate * reach
            factor = gamma * (1.0 if term.size is None else term.size) / distance
            correction, decay = term.correction, 1 - gamma * _DECAY
            if batch.can_take(correction, now, before):
                batch.add((correction, now, before), (factor, limit, decay))
                continue
            change = now.clone() if before is None else torch.sub(now, before, out=before)
            change.nan_to_num_(0.0, 0.0, 0.0)
            if term.size is not None:
                change.clamp_(-limit, limit)
            correction.mul_(decay).add_(change.to(correction.dtype).mul_(factor))


@contextlib.contextmanager
def learning(terms: Sequence[Term], pace: Pace, pool: Pool) -> Iterator[None]:
    """Learn from the changes that the body of the block makes to the parameters."""
    values = [each.parameter.detach() for each in terms]
    is_on_gpu = bool(values) and values[0].is_cuda  # There, this copies all in a few launches.
    if is_on_gpu:
        old = torch._foreach_mul(values, 1)
    else:
        old = tuple(_scratch(x, pool).copy_(x) if _is_large(x) else x.clone() for x in values)
    yield
    learn(terms, values, old, pace)


def _is_large(x: torch.Tensor) -> bool:
    return x.nbytes >= _RECYCLED_BYTES and not x.is_cuda and x.is_cpu and x.is_contiguous()


def _scratch(x: torch.Tensor, pool: Pool) -> torch.Tensor:
    """Recycle large host memory, whose page faults would cost more than the work on it."""
    return pool.tensor(x.shape, x.dtype, x.nbytes) if _is_large(x) else torch.empty_like(x)


def goes_into_gradient(term: Term) -> bool:
    gradient = term.parameter.grad
    return term.size is not None and gradient is not None and gradient.layout is torch.strided


def correct_gradients(terms: Mapping[int, Term], pool: Pool) -> dict[int, torch.Tensor]:
    """Subtract from each gradient as much of C as it can take, and return those parts."""
    parts = {}
    with Batch("correct_gradient") as batch:
        for at, term in terms.items():
            gradient: Any = term.parameter.grad
            correction, sign = term.correction, -1 if term.maximizes else 1
            if batch.can_take(gradient, correction):
                parts[at] = _scratch(correction, pool)
                batch.add((gradient, correction, parts[at]), (sign, _LARGEST_PART, 0))
            else:
                limit = gradient.abs().to(correction.dtype).mul_(_LARGEST_PART)
                parts[at] = correction.clamp(-limit, limit)
                gradient.sub_(parts[at], alpha=sign)
    return parts


def restore_gradients(terms: Sequence[Term], parts: Mapping[int, torch.Tensor]) -> None:
    for maximizes in (False, True):
        gradients: dict[int, Any] = {
            at: terms[at].parameter.grad for at in parts if terms[at].maximizes == maximizes
        }
        if chosen := [at for at, gradient in gradients.items() if gradient is not None]:
            pairs = [gradients[at] for at in chosen], [parts[at] for at in chosen]
            torch._foreach_add_(*pairs, alpha=-1 if maximizes else 1)


def correct_parameters(terms: Sequence[Term], parts: Mapping[int, torch.Tensor]) -> None:
    """Move each parameter as its optimizer would for what the gradient has not taken of −C.

    If a rank kept some of its C without using it, the others' would no longer sum to zero.
    """
    with Batch("correct_parameter") as batch:
        for at, (x, correction, rate, size, gain, _) in enumerate(terms):
            if size == 0:
                continue
            factor, limit = (rate, math.inf) if size is None else (rate / size, size * gain)
            if batch.can_take(x, correction, part := parts.get(at)):
                batch.add((x, correction, part), (factor, limit, 0))
            elif size is None:
                x.add_(correction * factor)
            else:
                rest = correction.clone() if part is None else torch.sub(correction, part, out=part)
                # After an overflow, the part is not finite.
                x.add_(rest.nan_to_num_(0.0).clamp_(-limit, limit).mul_(factor))
