"""The gain, which gives a normalizing optimizer the step length that it has under DDP.

Adam and Muon divide by the size of the gradient. One rank's gradient is noisier than the mean of n
gradients, so at the same rate its steps are shorter. If a share ν of its square is noise::

    gain = 1 / √(1 − ν + ν/n)

That is 1 if all ranks have the same data, and √n if their gradients have nothing in common.
"""

import contextlib
import math
from collections.abc import Iterator
from functools import lru_cache

import numpy as np
import torch

from bluefog_lite.optim.corrections.optimizers import Traits
from bluefog_lite.topology import Schedule

# Only the ranks that an update reaches within this many steps count in n. With a larger n, rare
# rounds or a sparse graph would leave each rank alone with too high a rate.
_HORIZON = 20
_PROBES = 16
_DECAYS = ("weight_decay", "wd")


def gain_for(noise_share: float, ranks_reached: float) -> float:
    """Return the gain, rounded so that mere rounding errors in the noise give exactly 1."""
    return round(1 / math.sqrt(1 - noise_share + noise_share / ranks_reached), 3)


@lru_cache(maxsize=64)
def ranks_reached(schedule: Schedule, ranks: int, period: int) -> float:
    """Return by what factor mixing divides the variance of an update, within the horizon.

    `ranks` is the number of live ranks. Under hierarchy, the schedule's nodes are their machines.
    """
    size = schedule.size
    starts = np.unique(np.arange(_PROBES) * size // _PROBES)
    spread = (np.arange(size)[:, None] == starts).astype(float)
    for number in range(max(_HORIZON // period, 1)):
        senders, receivers, weights = schedule[number % len(schedule)].arrays()
        parts = weights[:, None] * spread[senders]
        spread = np.zeros_like(spread)
        np.add.at(spread, receivers, parts)
    variance = np.square(spread).sum() / np.square(spread.sum(0)).sum() * size / ranks
    chance_of_a_round = min(_HORIZON / period, 1)
    variance = chance_of_a_round * variance + 1 - chance_of_a_round
    return float(np.clip(1 / variance, 1, ranks))


@contextlib.contextmanager
def longer_steps(traits: list[Traits], gain: float) -> Iterator[None]:
    """Multiply the rates by the gain within the block. Weight decay keeps its strength."""
    changed = []
    for group, normalizes, decouples_decay, recompiles in traits:
        decays = [name for name in _DECAYS if decouples_decay and group.get(name)]
        for name, factor in ({"lr": gain} | dict.fromkeys(decays, 1 / gain)).items():
            if normalizes and (old := group.get(name)) is not None:
                group[name] = torch.as_tensor(old * factor) if recompiles else old * factor
                changed.append((group, name, old, group[name], factor))
    try:
        yield
    finally:
        for group, name, old, scaled, factor in changed:
            now = group[name]
            if now is scaled:
                group[name] = old
            elif abs(now - scaled) < abs(now - old):
                # The optimizer has derived its next value from ours, which would pile up gains.
                group[name] = now / factor
