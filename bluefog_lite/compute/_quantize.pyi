"""The Python interface to the quantizer in C. `quantizer.py` describes the messages.

`parts` is a table of float32 tensors, as in `_kernel.pyi`. They must cover the reference exactly.
That file also describes the last two functions.
"""

from array import array

def encode(
    parts: array[int], reference: memoryview, message: memoryview, bits: int, block: int, /
) -> bool:
    """Write the message for the tensors minus the reference. Return whether that was finite."""

def apply(
    parts: array[int],
    reference: memoryview,
    own: memoryview,
    other: memoryview,
    bits: int,
    block: int,
    weight: float,
    /,
) -> None:
    """Add `weight * (other - own)` to the tensors, and `(own + other) / 2` to the reference."""

def instruction_sets() -> list[str]: ...
def use(instruction_set: str, /) -> None: ...
