"""Compares the ranks' gradients, through a small message that is mixed along with the model.

The message holds z, a fixed sample of the gradient's values, each divided by its usual size. Mixing
changes z by d = (1 − w)(the neighbors' z − z), where w is the rank's own weight. On average:

- −z·d is the part of (1 − w)z·z that the neighbors do not share. That is the *noise*.
- −m·d, where m is the mean of the earlier z, is the part of the noise that persists. That is the
  *heterogeneity*, which is zero on IID data.

The running sums of those are in the message too, so all ranks arrive at nearly the same figures,
with no global operation.

The drift correction needs the very same strength and sizes on all ranks. So a rank adds its own
part to those only at the start of a *cycle* of messages, and takes the result at its end. For the
strength, that part is a flag, which any rank may raise.

All of this runs on the host, and reads a GPU's sample only after another step.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from bluefog_lite.compute.finite import stored_values
from bluefog_lite.compute.gpu import Readback

_FEWEST_VALUES, _MOST_VALUES, _MOST_TENSORS = 64, 1024, 32
# If more than the first share of the gradient's square is heterogeneity, the drift correction gets
# the second number as its strength. A strong one would only add noise on nearly IID data.
_LEVELS = np.array([(0.05, 0.25), (0.1, 0.5), (0.2, 1.0)])
_SUMS = 3  # The message begins with the total, the noise and the heterogeneity.
_FIGURES = _SUMS + len(_LEVELS)  # A flag for each level follows.


class GradientStatistics:
    """Samples one rank's gradients, and keeps what it has learned from the comparisons.

    Attributes:
        strength: How much the data needs the drift correction, from 0 to 1. It never falls,
            because the correction hides the heterogeneity that it has cured.
        sizes: For each parameter, the ranks' mean of its gradient's root mean square over the gain.
        _next_sizes: The sizes that are being mixed in this cycle.
        _lengths: The number of values in each parameter, for which the arrays were made.
        _newest: The latest sample, which becomes `_ready` for a message in a later step.
        _share_of_others: 1 − w in the last message's round.
    """

    strength = _share_of_others = 0.0
    _messages, _counted_round = 0, -1

    def __init__(self) -> None:
        self._figures = np.zeros(_FIGURES)
        self._start_over([])

    def _start_over(self, lengths: list[int]) -> None:
        """Choose the values to sample. They are the same on all ranks."""
        self._lengths, self._samples, self._round = lengths, 0, -1
        self._newest: Readback | None = None
        self._ready: Readback | None = None
        total, generator = sum(lengths), np.random.default_rng(0)
        count = min(max(total // 256, _FEWEST_VALUES), _MOST_VALUES) if total else 0
        ends = np.cumsum(lengths)
        points = (np.arange(_MOST_TENSORS if total else 0) + 0.5) * total / _MOST_TENSORS
        chosen, shares = np.unique(np.searchsorted(ends, points, "right"), return_counts=True)
        self._indices = {
            int(at): torch.from_numpy(generator.integers(lengths[at], size=share))
            for at, share in zip(chosen, shares * (count // _MOST_TENSORS), strict=True)
        }
        count = sum(map(len, self._indices.values()))
        self.sizes, self._next_sizes = np.zeros((2, len(lengths)))
        self._squares, self._mean, self._sent = np.zeros((3, count))
        length = _FIGURES + len(lengths) + count
        self._message = torch.zeros(length, dtype=torch.float32, device="cpu")

    def restart(self) -> None:
        """Drop the samples, so that all ranks normalize their next ones alike."""
        self._start_over(self._lengths)

    def fit(self, parameters: Sequence[torch.Tensor]) -> None:
        """Start over with new arrays, if parameters have been added or resized."""
        if (lengths := list(map(torch.Tensor.numel, parameters))) != self._lengths:
            self._start_over(lengths)

    @property
    def noise_share(self) -> float:
        """The share of the square of a rank's gradient that the other ranks do not have."""
        total, noise = self._figures[:2].tolist()
        return min(max(noise / total, 0.0), 1.0) if total > 0 else 0.0

    def begin_step(self) -> bool:
        """Return whether this step should take a sample."""
        if self._ready is None:
            self._ready, self._newest = self._newest, None
        return self._newest is None

    def take_sample(self, parameters: Sequence[torch.Tensor], sizes: torch.Tensor) -> None:
        """Copy a sample of the gradients to the host, along with the result of `norms_of`."""
        self.fit(parameters)
        parts = [sizes]
        for at, indices in self._indices.items():
            gradient = parameters[at].grad
            if gradient is None or gradient.layout is not torch.strided:
                parts.append(sizes.new_zeros(len(indices)))
            else:
                self._indices[at] = indices = indices.to(gradient.device, non_blocking=True)
                parts.append(gradient.take(indices).real.to(sizes.device))
        self._newest = Readback(torch.cat(parts))

    def number_in(self, round: int) -> int:
        """Return the number of a round's message. A round may be started again after a load."""
        if round != self._counted_round:
            self._counted_round, self._messages = round, self._messages + 1
        return self._messages - 1

    def message(self, round: int, share_of_others: float, cycle: int, gain: float) -> torch.Tensor:
        """Learn from the last message, which has been mixed, and return the one for this round."""
        if round != self._round:
            if self._round >= 0:
                self._learn()
            norms = self._use_sample()
            if self.number_in(round) % cycle == 0:
                self._begin_cycle(norms / gain)
            self._round, self._share_of_others = round, share_of_others
            self._message.numpy()[:] = np.concatenate([self._figures, self._next_sizes, self._sent])
        return self._message

    def _learn(self) -> None:
        mixed = self._message.numpy().astype(float)
        figures, self._next_sizes, values = np.split(mixed, [_FIGURES, _FIGURES + len(self.sizes)])
        sent, change = self._sent, values - self._sent
        new = np.array([self._share_of_others * sent @ sent, -sent @ change, -self._mean @ change])
        figures[:_SUMS] += _weight_of_the_latest(self._samples) * (new - figures[:_SUMS])
        figures[_SUMS:] = figures[_SUMS:] + self._figures[_SUMS:] > 0
        self._mean += max(1 / max(self._samples, 1), 0.2) * (sent - self._mean)
        self._figures = figures

    def _begin_cycle(self, norms: NDArray[Any]) -> None:
        """Take the strength and the sizes that have been mixed, and add to the next ones."""
        (total, _, heterogeneity), flags = np.split(self._figures, [_SUMS])
        self.strength, self.sizes = float((flags * _LEVELS[:, 1]).max()), self._next_sizes
        if total > 0 and len(self._sent):
            by_chance = np.sqrt(_weight_of_the_latest(self._samples) / len(self._sent))
            flags[heterogeneity / total > _LEVELS[:, 0] + by_chance] = 1
        old, own = self.sizes, norms / np.sqrt(np.maximum(self._lengths, 1))
        # One huge gradient must not spoil the sizes, which spread to all ranks.
        new = np.where(old > 0, old + (np.minimum(own, 10 * old) - old) / 4, own)
        # Without a gradient the size stays, since the correction is unlearned in units of it.
        self._next_sizes = np.where(norms > 0, new, old)

    def _use_sample(self) -> NDArray[Any]:
        """Set z, and return the gradients' norms. Without a finite sample, both are zero."""
        sample, self._ready = self._ready, None
        self._sent = np.zeros_like(self._sent)
        if sample is None or not np.isfinite(raw := sample.get().double().numpy()).all():
            return np.zeros_like(self.sizes)
        norms, values = np.split(raw, [len(self._lengths)])
        self._samples += 1
        self._squares += _weight_of_the_latest(self._samples) * (values**2 - self._squares)
        np.divide(values, np.sqrt(self._squares), out=self._sent, where=self._squares > 0)
        self._sent = self._sent.astype(np.float32).astype(float)  # As it travels.
        return norms

    def shared_state(self) -> dict[str, Any]:
        """Return what is nearly the same on all ranks, and valid among any ranks."""
        figures, count = self._figures.tolist(), [self._messages, self._counted_round]
        return {"figures": figures, "strength": self.strength, "count": count}

    def own_state(self) -> dict[str, Any]:
        arrays = self.sizes, self._next_sizes, self._squares, self._mean, self._sent
        return {
            "lengths": self._lengths,
            "numbers": [self._samples, self._round, self._share_of_others],
            "arrays": [torch.tensor(each, device="cpu") for each in arrays],
            "message": self._message.clone(),
            "samples": [each and each.get() for each in (self._newest, self._ready)],
        }

    def load(self, shared: dict[str, Any], own: dict[str, Any] | None) -> None:
        self._figures, self.strength = np.array(shared["figures"]), shared["strength"]
        self._messages, self._counted_round = shared["count"]
        if own is not None:
            self._start_over(own["lengths"])
            self._samples, self._round, self._share_of_others = own["numbers"]
            arrays = (np.array(each.tolist()) for each in own["arrays"])
            self.sizes, self._next_sizes, self._squares, self._mean, self._sent = arrays
            self._message.copy_(own["message"])
            self._newest, self._ready = (x if x is None else Readback(x) for x in own["samples"])


def norms_of(parameters: Sequence[torch.Tensor]) -> torch.Tensor:
    """Return the norm of each parameter's gradient, in one tensor on the first one's device."""
    zero = torch.zeros((), dtype=torch.float32, device=parameters[0].device)
    found = (zero if (gradient := x.grad) is None else gradient for x in parameters)
    gradients = [x if x.layout is torch.strided else stored_values(x) for x in found]
    norms = torch._foreach_norm(gradients)
    device = zero.device
    return torch.stack([zero, *(x if x.device == device else x.to(device) for x in norms)])[1:]


def _weight_of_the_latest(count: int) -> float:
    """Average over the last third of the values so far, and later over the last 20."""
    return max(3 / (max(count, 1) + 2), 0.05)
