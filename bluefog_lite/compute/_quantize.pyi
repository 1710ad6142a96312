"""The Python interface to the quantizer in C. `quantizer.py` describes the messages.

`parts` is a table of float32 tensors, as in `_kernel.pyi`. They must cover the reference exactly.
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

def instruction_sets() -> list[str]:
    """Return the versions that this processor can run, with the fastest last."""

def use(instruction_set: str, /) -> None:
    """Switch to another version, so that tests can compare the versions."""
