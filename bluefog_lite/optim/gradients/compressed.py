"""Compresses the means of gradients. No error is carried over, so there is no state to keep."""

import torch

from bluefog_lite.api.two_stage import PendingMean
from bluefog_lite.compute.rotation import Rotation
from bluefog_lite.compute.scattered import Scattered
from bluefog_lite.group.group import Group
from bluefog_lite.optim.plan import Plan

_SEEDS = 1 << 16  # The squares of seeds are summed in float64, where they must stay exact.
_BITS_WITHIN_A_MACHINE = 8


class GradientCompression:
    """Encodes the buckets of one average after another, and decodes their means.

    Attributes:
        bits: The bits for each value, or 0 if the means are exact.
        seed: The seed of the random signs. It follows the step, so a checkpoint repeats it.
    """

    def __init__(self, group: Group, name: str, plan: Plan) -> None:
        self._group, self._name = group, name
        nodes = len(group.machines.members) if plan.hierarchical else group.size
        self.bits = plan.gradient_bits if nodes > 1 else 0
        self._hierarchical = nodes < group.size
        self.seed = self._offset = 0

    def applies_to(self, bucket: list[torch.Tensor]) -> bool:
        return bool(self.bits) and not bucket[0].is_complex()

    def begin(self, step: int) -> None:
        self.seed = (step + self._offset) % _SEEDS if self.bits else 0

    def agree_on_seed(self, count: float, total: float, squares: float) -> bool:
        """Take the mean of `count` ranks' seeds. Return whether they differed, which spoils a mean.

        That happens if the ranks count their steps differently, as after one has loaded a state.
        """
        if int(total) ** 2 == int(count) * int(squares):
            return False
        agreed = int(total // count)
        self._offset, self.seed = self._offset + agreed - self.seed, agreed
        return True

    def start(
        self, bucket: list[torch.Tensor], gradients: Scattered, is_followed: bool
    ) -> PendingMean:
        """Start averaging the dense gradients of some parameters."""
        rotation, bits = Rotation(self.seed), self.bits
        rows = rotation.encode(gradients, _BITS_WITHIN_A_MACHINE if self._hierarchical else bits)
        options = rotation.average_without_errors, None, self._hierarchical, is_followed
        return PendingMean(self._group, self._name, bucket, rows, bits, *options)

    def decode(self, rows: torch.Tensor, gradients: Scattered) -> list[torch.Tensor]:
        """Overwrite some gradients with their means, and return them."""
        Rotation(self.seed).decode(rows, gradients)
        return gradients.tensors
