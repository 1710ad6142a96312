"""The state of the process's random generators: torch's, NumPy's and Python's."""

import ctypes
import random
from typing import Any

import numpy as np
import torch

State = dict[str, Any]

_TWISTER_BYTES = 4 * 624 + 4  # its words, and its position in them


def get_state(numpy: Any = None) -> State:
    """`numpy` is that generator's state, if it is known."""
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


def _seed_all(seed: int, rank: int) -> None:
    """Streams of their own for each rank."""
    for_torch, for_numpy, for_python = (
        np.random.SeedSequence([seed, rank]).generate_state(3).tolist()
    )
    torch.default_generator.manual_seed(for_torch)
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        torch.cuda.manual_seed(for_torch)
    np.random.seed(for_numpy)
    random.seed(for_python)


class RankGenerators:
    """Seeds them for a simulated rank, and keeps their state between its turns.

    NumPy's would take longer to swap than a turn takes, so it is read only once it has been used.
    """

    def __init__(self, seed: int, rank: int) -> None:
        _seed_all(seed, rank)
        self._state = get_state()
        self._bytes_as_seeded, self._numpy_as_seeded = _twister_bytes(), None
        if self._bytes_as_seeded:
            name, words, *rest = self._state["numpy"]
            self._numpy_as_seeded = name, words.tolist(), *rest  # far quicker to set than an array

    def save(self) -> None:
        is_unused = _twister_bytes() == self._bytes_as_seeded
        self._state = get_state(self._numpy_as_seeded if is_unused else None)

    def restore(self) -> None:
        set_state(self._state)


def _twister_bytes() -> bytes | None:
    generator = np.random.mtrand.get_bit_generator()
    if not isinstance(generator, np.random.MT19937):
        return None
    return ctypes.string_at(generator.ctypes.state_address, _TWISTER_BYTES)
