"""Weighs each rank's gradient by the number of samples that it covers.

With n samples in this step, and a mean of n̄ over all ranks and recent steps, the gradient is
multiplied by n/n̄. The ranks together then descend the mean loss over all samples.

One allreduce gives n̄ at the start. From then on, the ranks track it with no global operation: each
adds the change of its own usual count to a number that is mixed along with the model.
"""

import math
import numbers
from typing import Any

import torch

_MEMORY = 16  # The usual count is a mean over about this many steps.
_LARGEST_JUMP = 2.0  # It follows a larger rise at once, or a longer batch would be a longer step.
_LEAK = 1e-3  # This forgets whatever upsets the tracked sum, such as a link that one end left out.
_MESSAGES_TO_SETTLE = 4


def checked_count(samples: Any) -> float:
    value = (
        samples.item() if isinstance(samples, torch.Tensor) and samples.numel() == 1 else samples
    )
    if not isinstance(value, numbers.Real):
        raise TypeError(f"samples must be a number, not {type(samples).__name__}")
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"samples must be a finite number of at least 0, not {value}")
    return float(value)


class SampleWeights:
    """One rank's counts of samples, and what it knows of the other ranks'.

    Attributes:
        coming: The count for the next step, if the script has given it.
        latest: That of the last step, or 0.
        mean: n̄ as it was last agreed or estimated, or 0 while no rank counts its samples.
        usual: This rank's mean count in recent steps, or None before its first.
        share: The usual count over n̄. It stays as it is if all ranks change their batches alike.
        first_round: The first round that may carry a message on all ranks.
        _tracked: The number whose mean over the ranks is n̄, and its push-sum weight.
        _included: The usual count that `_tracked` has been given so far.
    """

    def __init__(self) -> None:
        self.coming: float | None = None
        self.latest = 0.0
        self.usual: float | None = None
        self.mean, self.share, self.first_round = 0.0, 1.0, 0
        self._tracked = torch.zeros(2, dtype=torch.float64, device="cpu")
        self._messages, self._round = 0, -1
        self.restart()

    def start(self, own: float, mean: float, first_round: int) -> None:
        """Begin with the exact mean. Nothing changes if that is 0."""
        if mean:
            self.usual, self.mean, self.share, self.first_round = own, mean, own / mean, first_round
            self._included, self._tracked[0], self._unsettled = own, mean, 0

    def restart(self) -> None:
        """Begin to track anew, since the tracked sum is valid only among the same ranks."""
        self._included, self._unsettled = self.usual or 0.0, _MESSAGES_TO_SETTLE
        self._tracked[0], self._tracked[1] = self._included, 1

    def take(self) -> float:
        """Count the coming step, and return the weight of its gradient."""
        samples, self.coming = self.coming, None
        self.latest = samples or 0.0
        if not self.mean or samples is None:
            return round(self.share, 3)
        if not self.usual:
            self.usual, self.share = samples, samples / self.mean
        self.usual = max(self.usual + (samples - self.usual) / _MEMORY, samples / _LARGEST_JUMP)
        return round(self.share * samples / self.usual, 3) if samples else 0.0

    def gain(self, noise_share: float) -> float:
        """Return the factor for the rate of a normalizing optimizer, which undoes a steady weight.

        It divides by the gradient's size, of which the noise is the smaller, the larger the batch.
        """
        share = max(round(self.share, 3), 1e-3)
        return round(math.sqrt(share**2 * (1 - noise_share) + share * noise_share), 3)

    def number_in(self, round: int) -> int:
        """Return the number of a round's message. A round may be started again after a load."""
        return self._messages - (round == self._round)

    def message(self, round: int, ranks: int) -> torch.Tensor:
        """Learn from the last message, which has been mixed, and return the one for this round."""
        if round != self._round:
            self._round, self._messages = round, self._messages + 1
            (total, weight), usual = self._tracked.tolist(), self.usual or 0.0
            if self._unsettled:
                self._unsettled -= 1
            elif self._included and weight > 0:
                self.mean = max(total / weight, self._included / ranks)
                self.share = self._included / self.mean
            total += usual - self._included
            self._tracked[0] = total + _LEAK * (usual - total)
            self._tracked[1], self._included = weight + _LEAK * (1 - weight), usual
        return self._tracked

    def shared_state(self) -> dict[str, Any]:
        return {"mean": self.mean, "rounds": [self.first_round, self._messages, self._round]}

    def own_state(self) -> dict[str, Any]:
        tracking = [*self._tracked.tolist(), self._included, self._unsettled]
        return {"usual": self.usual, "share": self.share, "tracking": tracking}

    def load(self, shared: dict[str, Any], own: dict[str, Any] | None) -> None:
        """Load a state. Ranks that have begun to count go on, so that none starts again alone."""
        self.mean = shared.get("mean", self.mean)
        self.first_round, self._messages, self._round = shared.get("rounds", (0, 0, -1))
        self.restart()
        if own is not None:
            self.usual, self.share = own["usual"], own["share"]
            self._tracked[0], self._tracked[1], self._included, self._unsettled = own["tracking"]
