"""Warns of parameters that the script trains, but that no distributed optimizer covers."""

import warnings

from bluefog_lite.group.group import Group
from bluefog_lite.optim.agreement import checksum
from bluefog_lite.optim.inner import InnerOptimizer
from bluefog_lite.optim.models import shared_tensors, trained_ids
from bluefog_lite.runtime.state import current

_MOST_NAMED = 8


class Coverage:
    """Compares the model's other parameters between steps, at ever longer intervals."""

    def __init__(self, group: Group, inner: InnerOptimizer) -> None:
        self._group, self._inner = group, inner
        self._steps, self._checksums = 0, dict[str, int]()

    def forget(self) -> None:
        """Take no change since the last look for training, because the script has loaded values."""
        self._checksums = {}

    def after_step(self) -> None:
        self._steps += 1
        group, runtime = self._group, current()
        if self._steps.bit_count() != 1 or group.size == 1 or group.rank != group.view.ranks[0]:
            return
        covered = trained_ids() | runtime.reported_parameters
        uncovered = {
            name: x
            for name, x in shared_tensors(self._inner.modules).items()
            if x.requires_grad and id(x) not in covered
        }
        before, self._checksums = self._checksums, {n: checksum([x]) for n, x in uncovered.items()}
        names = [name for name, now in self._checksums.items() if before.get(name, now) != now]
        if names:
            runtime.reported_parameters.update(id(uncovered[name]) for name in names)
            more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
            warnings.warn(
                f"the parameters {', '.join(names[:_MOST_NAMED])}{more} are being trained, but no "
                "distributed optimizer covers them, so each rank learns its own. Wrap their "
                'optimizer too. If they should stay local, give their group "gossip": False.',
                stacklevel=5,
            )
