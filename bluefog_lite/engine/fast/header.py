"""The part of a message that the fast path builds only once."""

import math
from dataclasses import dataclass
from functools import cache, lru_cache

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
    is_small: bool  # Whether the payload travels inline.
    like: torch.Tensor  # It has the dtype and the shape of the result.
    description: str
    start: int  # This and the next are the range of each payload's bytes that the result needs.
    stop: int


@lru_cache(maxsize=4096)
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
    label, is_small = frames.make_label(key, description), nbytes <= MAX_BODY_BYTES
    kind, one = frames.INLINE if is_small else frames.SHARED, _one_element(dtype)
    head = frames.HEADER.pack(kind, addressed, len(label), 0, 0, nbytes, rows, 1.0) + label
    like = one.view(shape) if math.prod(shape) == 1 else one.expand(shape)
    kernel_type, part = KERNEL_TYPES.get(dtype, 0), part or (0, nbytes)  # A copy needs no type.
    return HeaderTemplate(key, head, nbytes, kernel_type, is_small, like, description, *part)


@cache
def _one_element(dtype: torch.dtype) -> torch.Tensor:
    """Return one element for all templates. Thousands of small storages would fragment the heap."""
    return torch.empty((), dtype=dtype, device="cpu")
