"""Warns of parameters that the script trains, but that no distributed optimizer covers."""

import warnings

import torch

from bluefog_lite.group.group import Group
from bluefog_lite.optim.watch.hooks import Hooks
from bluefog_lite.replica.agreement import checksum
from bluefog_lite.replica.inner import InnerOptimizer
from bluefog_lite.replica.tensors import shared_tensors, trained_ids
from bluefog_lite.runtime.state import current

_MOST_NAMED = 8


class _Reported(set[int]):
    """The ids of the parameters that any optimizer's warning has named."""


class Coverage:
    """Compares the model's other parameters between steps, at ever longer intervals."""

    def __init__(self, group: Group, inner: InnerOptimizer) -> None:
        self._group, self._inner = group, inner
        self._steps, self._checksums = 0, dict[str, int]()
        self._hooks = Hooks()
        self._with_gradients: set[int] = set()  # A moving average changes too, but has none.

    def forget(self) -> None:
        """Take no change since the last look for training, because the script has loaded values."""
        self._checksums = {}

    def after_step(self) -> None:
        self._steps += 1
        group = self._group
        if self._steps.bit_count() != 1 or group.size == 1 or group.rank != group.view.ranks[0]:
            return
        reported = current().part(_Reported)
        covered = trained_ids() | reported
        tensors = shared_tensors(self._inner.modules)
        in_model = set(map(id, tensors.values()))
        # If the optimizer holds master weights, the model's own parameters follow those.
        masters = {x.shape for x in self._inner.parameters() if id(x) not in in_model}
        uncovered = {
            name: x
            for name, x in tensors.items()
            if x.requires_grad and x.is_leaf and id(x) not in covered and x.shape not in masters
        }
        self._hooks.after_gradient(uncovered.values(), self._on_gradient)
        before, self._checksums = self._checksums, {n: checksum([x]) for n, x in uncovered.items()}
        names = [name for name, now in self._checksums.items() if before.get(name, now) != now]
        if not self._inner.is_sharded:  # No hook fires on a shard.
            names = [name for name in names if id(uncovered[name]) in self._with_gradients]
        if names:
            reported.update(id(uncovered[name]) for name in names)
            more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
            warnings.warn(
                f"the parameters {', '.join(names[:_MOST_NAMED])}{more} are being trained, but no "
                "distributed optimizer covers them, so each rank learns its own. Wrap their "
                'optimizer too. If they should stay local, give their group "gossip": False.',
                stacklevel=5,
            )

    def _on_gradient(self, parameter: torch.Tensor) -> None:
        self._with_gradients.add(id(parameter))
