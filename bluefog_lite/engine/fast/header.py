"""The part of a message that the fast path builds only once."""

from dataclasses import dataclass

import torch

from bluefog_lite.engine.wire.frames import OpKey


@dataclass(frozen=True, slots=True)  # A named tuple would be slower to read.
class HeaderTemplate:
    """What is the same for all calls that have one key, shape and dtype."""

    key: OpKey
    head: bytes  # The header, with the count left at zero, and the label.
    nbytes: int
    kernel_type: int  # A value of `KERNEL_TYPES`.
    like: torch.Tensor | None  # The model for the result of a small tensor. None for a large one.
    description: str
