"""The state of the process's random generators: torch's, NumPy's and Python's."""

import random
from typing import Any

import numpy as np
import torch

State = dict[str, Any]


def get_state() -> State:
    has_cuda = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
    return {
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state() if has_cuda else None,
        "numpy": np.random.get_state(),
        "python": random.getstate(),
    }


def set_state(state: State) -> None:
    torch.set_rng_state(state["torch"])
    if state["cuda"] is not None and torch.cuda.is_available():
        torch.cuda.set_rng_state(state["cuda"])
    np.random.set_state(state["numpy"])
    random.setstate(state["python"])


def seed_all(seed: int, rank: int) -> None:
    """Streams of their own for each rank."""
    for_torch, for_numpy, for_python = (
        np.random.SeedSequence([seed, rank]).generate_state(3).tolist()
    )
    torch.default_generator.manual_seed(for_torch)
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        torch.cuda.manual_seed(for_torch)
    np.random.seed(for_numpy)
    random.seed(for_python)
