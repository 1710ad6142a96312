"""Saves and restores the state of the global random generators of torch, NumPy and Python.

Checkpoints store this state. The simulator swaps it whenever it switches between ranks, so that
each simulated rank has its own random numbers, as a real process would.
"""

import ctypes
import random
from typing import Any

import numpy as np
import torch

State = dict[str, Any]

_MT19937_BYTES = 4 * 624 + 4  # The state of NumPy's generator: 624 words and a position.


def get_state(numpy: Any = None) -> State:
    """Return the state of all generators. Pass NumPy's state as `numpy` if it is already known."""
    has_cuda = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
    return {
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state() if has_cuda else None,
        "numpy": numpy or np.random.get_state(),
        "python": random.getstate(),
    }


def set_state(state: State) -> None:
    torch.set_rng_state(state["torch"])
    if state["cuda"] is not None and torch.cuda.is_available():
        torch.cuda.set_rng_state(state["cuda"])
    np.random.set_state(state["numpy"])
    random.setstate(state["python"])


def seed_all(seed: int, rank: int) -> None:
    """Seed all generators, so that each rank and each generator gets an independent stream."""
    seeds = np.random.SeedSequence([seed, rank]).generate_state(3)
    for_torch, for_numpy, for_python = seeds.tolist()
    torch.default_generator.manual_seed(for_torch)
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        torch.cuda.manual_seed(for_torch)
    np.random.seed(for_numpy)
    random.seed(for_python)


class RankGenerators:
    """The generators' state for one simulated rank. The constructor seeds them for that rank.

    Getting and setting NumPy's state in the usual way can take longer than a rank runs between two
    switches. So as long as the rank has not used NumPy's generator, a prepared state is reused.
    """

    def __init__(self, seed: int, rank: int) -> None:
        seed_all(seed, rank)
        self._state = get_state()
        self._seeded_raw, self._seeded_numpy = _raw_numpy_state(), None
        if self._seeded_raw:
            name, words, *rest = self._state["numpy"]
            self._seeded_numpy = name, words.tolist(), *rest  # A list is restored much faster.

    def save(self) -> None:
        """Remember the state of the generators, before another rank runs."""
        is_unused = _raw_numpy_state() == self._seeded_raw
        self._state = get_state(self._seeded_numpy if is_unused else None)

    def restore(self) -> None:
        """Put the remembered state back, before this rank runs again."""
        set_state(self._state)


def _raw_numpy_state() -> bytes | None:
    """Return the memory of NumPy's generator, which is fast to compare, or None if not MT19937."""
    generator = np.random.mtrand.get_bit_generator()
    if not isinstance(generator, np.random.MT19937):
        return None
    return ctypes.string_at(generator.ctypes.state_address, _MT19937_BYTES)
