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
from collections.abc import Iterator, Sequence
from functools import lru_cache
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from bluefog_lite.compute import batch
from bluefog_lite.compute.pool import Pool
from bluefog_lite.compute.scattered import Part, mark_all_changed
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
_RECYCLED_ITEMS, _ALIGNMENT = 1 << 18, 16
_GRADIENT, _STRIDED = attrgetter("grad"), torch.strided


class Corrected:
    """The parameters that have a drift correction, each with its C."""

    def __init__(self, parameters: list[torch.Tensor], corrections: list[torch.Tensor]) -> None:
        self.parameters, self.corrections, self.like = parameters, corrections, parameters[0]
        self._is_readable = batch.readable_addresses(corrections, self.like) != 0
        self.items = np.array([x.numel() for x in parameters], np.int64)
        self.are_contiguous = all(x.is_contiguous() for x in corrections)
        self._index_of = {id(x): index for index, x in enumerate(parameters)}
        self._latest_bucket: tuple[Tensors, NDArray[np.int64]] = [], self.items[:0]

    def whole(self, values: list[torch.Tensor]) -> Part:
        """Return a part with all of these tensors. One that no kernel takes has the address 0."""
        indices, addresses = np.arange(len(values)), batch.readable_addresses(values, self.like)
        return Part(values, indices, np.zeros_like(indices), self.items, addresses)

    def within(self, part: Part) -> Part:
        """Narrow a part of a bucket to the corrected parameters, and use their indices."""
        if part.tensors is not self._latest_bucket[0]:
            found = [self._index_of.get(id(x), -1) for x in part.tensors]
            self._latest_bucket = part.tensors, np.array(found, np.int64)
        indices = self._latest_bucket[1][part.indices]
        addresses = part.addresses * (part.tensors[0].dtype == torch.float32 and self.like.is_cpu)
        columns = indices, part.starts, part.items, addresses
        return Part(self.parameters, *(each[indices >= 0] for each in columns))

    def correction_addresses(self, indices: Sequence[int] | None = None) -> batch.Addresses:
        """Return 0 for a C that no kernel takes. A script may move those of a `state_dict`."""
        chosen = self.corrections if indices is None else [self.corrections[at] for at in indices]
        addresses = batch.addresses_of(chosen)
        addresses *= self._is_readable if indices is None else self._is_readable[indices]
        return addresses


class Terms(NamedTuple):
    """The figures of one step, in arrays with an entry for each parameter.

    Attributes:
        rates: The learning rates, without the gain.
        sizes: s for a normalizing optimizer, and otherwise 1.
        signs: −1 if the optimizer ascends, and otherwise 1. C stands for a gradient to descend.
    """

    corrected: Corrected
    rates: NDArray[np.float64]
    sizes: NDArray[np.float64]
    normalizes: NDArray[np.bool_]
    signs: NDArray[np.float64]
    gain: float


class Scratch(NamedTuple):
    """Values for some tensors, such as the part of C that each gradient has taken.

    Attributes:
        addresses: Those in `flat`, or 0 for no values, or -1 for those that only torch can take.
        others: The values that are not in `flat`.
    """

    addresses: batch.Addresses
    flat: torch.Tensor
    others: dict[int, torch.Tensor]

    def of(self, at: int, like: torch.Tensor) -> torch.Tensor | None:
        if self.addresses[at] <= 0 or at in self.others:
            return self.others.get(at)
        start = (int(self.addresses[at]) - self.flat.data_ptr()) // self.flat.itemsize
        return self.flat[start : start + like.numel()].view(like.shape)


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


def learn(terms: Terms, changes: Tensors, pace: Pace) -> None:
    """Add to each C the change c of a round."""
    _learn(terms, pace, terms.corrected.whole(list(changes)), None)


@contextlib.contextmanager
def learning(terms: Terms, pace: Pace, pool: Pool, part: Part | None = None) -> Iterator[None]:
    """Learn from the changes that the block makes to the parameters, or to a contiguous part."""
    corrected = terms.corrected
    part = corrected.whole(corrected.parameters) if part is None else corrected.within(part)
    with torch.no_grad():
        old = _copy_of(part, corrected.like, pool)
    yield
    with torch.no_grad():
        _learn(terms, pace, part, old)


def _values_in(part: Part, row: int, tensors: Tensors) -> torch.Tensor:
    x, start, items = tensors[int(part.indices[row])], part.starts[row], part.items[row]
    return x if items == x.numel() else x.detach().view(-1)[start : start + items]


def _copy_of(part: Part, like: torch.Tensor, pool: Pool) -> Scratch:
    """Copy the values, on the host into one tensor. Thousands would cause garbage collections."""
    is_in_flat = (part.addresses != 0) & (not like.is_cuda)
    old = _scratch_for(part.items, is_in_flat, like, pool)
    batch.copy(
        part.addresses[is_in_flat], old.addresses[is_in_flat], part.items[is_in_flat], old.flat
    )
    if rows := np.flatnonzero(~is_in_flat).tolist():
        values = [_values_in(part, row, part.tensors) for row in rows]
        copies = torch._foreach_mul(values, 1)  # On a GPU, this copies all in a few launches.
        old.others.update(zip(rows, copies, strict=True))
        old.addresses[rows] = batch.addresses_of(copies)
    return old


def _scratch_for(
    items: NDArray[np.int64], is_wanted: NDArray[np.bool_], like: torch.Tensor, pool: Pool
) -> Scratch:
    lengths = np.where(is_wanted, items + -items % _ALIGNMENT, 0)
    if (length := int(lengths.sum())) < _RECYCLED_ITEMS or like.is_cuda:
        flat = like.new_empty(length, dtype=torch.float32)
    else:  # The page faults of new memory would cost more than the work on it.
        flat = pool.tensor((length,), torch.float32, 4 * length)
    places = np.where(is_wanted, flat.data_ptr() + 4 * (lengths.cumsum() - lengths), 0)
    return Scratch(places, flat, {})


def _learn(terms: Terms, pace: Pace, part: Part, old: Scratch | None) -> None:
    """Learn from parts of parameters. A change is a value minus an old one, if there is one."""
    corrected, indices, decay = terms.corrected, part.indices, 1 - pace.gamma * _DECAY
    rates = terms.rates[indices]
    distances = rates * pace.steps
    limits = np.where(terms.normalizes[indices], _LARGEST_CHANGE * rates * pace.reach, math.inf)
    factors = pace.gamma * terms.sizes[indices] / np.where(distances, distances, 1)
    wholes = corrected.correction_addresses(indices.tolist())
    corrections = np.where(wholes, wholes + 4 * part.starts, 0)
    addresses = corrections, part.addresses, 0 if old is None else old.addresses
    numbers = factors, limits, decay
    for row in batch.run("learn", corrected.like, distances != 0, part.items, addresses, numbers):
        now, correction = (_values_in(part, row, x) for x in (part.tensors, corrected.corrections))
        before = None if old is None else old.of(row, now)
        change = now.clone() if before is None else torch.sub(now, before, out=before)
        change.nan_to_num_(0.0, 0.0, 0.0)
        if (limit := float(limits[row])) < math.inf:
            change.clamp_(-limit, limit)
        correction.mul_(decay).add_(change.to(correction.dtype).mul_(float(factors[row])))


def _gradients(terms: Terms) -> tuple[list[torch.Tensor], NDArray[np.bool_]]:
    """Return the gradients, and which of them C goes into. The others' entries mean nothing."""
    like, found = terms.corrected.like, list(map(_GRADIENT, terms.corrected.parameters))
    is_dense = [x is not None and x.layout is _STRIDED for x in found]
    gradients = [x if flag else like for x, flag in zip(found, is_dense, strict=True)]
    return gradients, terms.normalizes & is_dense


def correct_gradients(terms: Terms, pool: Pool) -> Scratch:
    """Subtract from each gradient as much of C as it can take, and return those parts."""
    corrected, (gradients, is_wanted) = terms.corrected, _gradients(terms)
    like, own = corrected.like, batch.readable_addresses(gradients, corrected.like)
    corrections = corrected.correction_addresses()
    is_in_flat = is_wanted & (own != 0) & (corrections != 0)
    parts = _scratch_for(corrected.items, is_in_flat, like, pool)
    addresses = own, corrections, parts.addresses
    numbers = terms.signs, _LARGEST_PART, 0
    for at in batch.run("correct_gradient", like, is_wanted, corrected.items, addresses, numbers):
        correction = corrected.corrections[at]
        limit = gradients[at].abs().to(correction.dtype).mul_(_LARGEST_PART)
        parts.addresses[at], parts.others[at] = -1, correction.clamp(-limit, limit)
        gradients[at].sub_(parts.others[at], alpha=int(terms.signs[at]))
    return parts


def restore_gradients(terms: Terms, parts: Scratch) -> None:
    corrected, (gradients, is_wanted) = terms.corrected, _gradients(terms)
    like, is_wanted = corrected.like, is_wanted & (parts.addresses != 0)
    addresses = batch.readable_addresses(gradients, like), parts.addresses.clip(0), 0
    numbers = terms.signs, math.inf, 0  # This kernel adds any tensor to another.
    for at in batch.run("correct_parameter", like, is_wanted, corrected.items, addresses, numbers):
        part: Any = parts.of(at, gradients[at])
        gradients[at].add_(part, alpha=int(terms.signs[at]))


def correct_parameters(terms: Terms, parts: Scratch | None) -> None:
    """Move each parameter as its optimizer would for what the gradient has not taken of −C.

    If a rank kept some of its C without using it, the others' would no longer sum to zero.
    """
    corrected, sizes = terms.corrected, terms.sizes
    factors = terms.rates / np.where(sizes, sizes, 1)
    limits = np.where(terms.normalizes, sizes * terms.gain, math.inf)
    # The optimizer may have given its parameters other memory.
    own = batch.readable_addresses(corrected.parameters, like := corrected.like)
    addresses = own, corrected.correction_addresses(), 0 if parts is None else parts.addresses
    numbers = factors, limits, 0
    for at in batch.run("correct_parameter", like, sizes != 0, corrected.items, addresses, numbers):
        correction, limit = corrected.corrections[at], float(limits[at])
        part = None if parts is None else parts.of(at, correction)
        rest = correction.clone() if part is None else torch.sub(correction, part, out=part)
        rest.nan_to_num_(0.0).clamp_(-limit, limit)  # After an overflow, the part is not finite.
        corrected.parameters[at].add_(rest.mul_(float(factors[at])))
    mark_all_changed(corrected.parameters)
