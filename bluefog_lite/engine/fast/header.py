"""The part of a message that the fast path builds only once."""

import math
from dataclasses import dataclass
from functools import cache

import torch

from bluefog_lite.compute.mixing import KERNEL_TYPES
from bluefog_lite.engine.wire import frames
from bluefog_lite.engine.wire.frames import OpKey
from bluefog_lite.transport.base import MAX_BODY_BYTES


@dataclass(frozen=True, slots=True)  # A named tuple would be slower to read.
class HeaderTemplate:
    """What is the same for all calls that have one key, shape and dtype."""

    key: OpKey
    head: bytes  # The header, with the count left at zero, and the label.
    nbytes: int
    kernel_type: int  # A value of `KERNEL_TYPES`.
    like: torch.Tensor | None  # The model for the result of a small tensor. None for a large one.
    description: str
    start: int  # This and the next are the range of each payload's bytes that the result needs.
    stop: int


def make_template(
    key: OpKey,
    description: str,
    addressed: bool,
    nbytes: int,
    dtype: torch.dtype,
    shape: tuple[int, ...],
    rows: int = 0,
    part: tuple[int, int] | None = None,
) -> HeaderTemplate:
    """Build the template for a payload of `nbytes`, and a result of this dtype and shape.

    The zeros in the header are the step and the count, and the 1.0 is the sender's weight.
    """
    label, kind, like = frames.make_label(key, description), frames.SHARED, None
    if nbytes <= MAX_BODY_BYTES:
        kind, one = frames.INLINE, _one_element(dtype)
        like = one.view(shape) if math.prod(shape) == 1 else one.expand(shape)
    head = frames.HEADER.pack(kind, addressed, len(label), 0, 0, nbytes, rows, 1.0) + label
    kernel_type = KERNEL_TYPES.get(dtype, 0)  # A copy needs none.
    return HeaderTemplate(key, head, nbytes, kernel_type, like, description, *part or (0, nbytes))


@cache
def _one_element(dtype: torch.dtype) -> torch.Tensor:
    """Return one element for all templates. Thousands of small storages would fragment the heap."""
    return torch.empty((), dtype=dtype, device="cpu")
