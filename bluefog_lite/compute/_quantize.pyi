"""The Python interface to the quantizer in C. `quantizer.py` describes the messages.

`parts` is a table of float32 tensors, as in `_kernel.pyi`. They must cover the reference exactly.
That file also describes the last two functions. With `has_words`, the reference is in the format of
`fixed_point.py`, and otherwise in float32.
"""

from array import array

def encode(
    parts: array[int],
    reference: memoryview,
    message: memoryview,
    bits: int,
    block: int,
    has_words: bool,
    /,
) -> bool:
    """Write the message for the tensors minus the reference. Return whether that was finite."""

def apply(
    parts: array[int],
    reference: memoryview,
    own: memoryview,
    other: memoryview,
    bits: int,
    block: int,
    has_words: bool,
    weight: float,
    /,
) -> None:
    """Add `weight * (other - own)` to the tensors, and `(own + other) / 2` to the reference."""

def differences(parts: array[int], words: memoryview, out: memoryview, /) -> None:
    """Write the tensors minus a reference of words to `out`, in float32."""

def add(parts: array[int], words: memoryview, /) -> None:
    """Add the finite part of the tensors to a reference of words."""

def instruction_sets() -> list[str]: ...
def use(instruction_set: str, /) -> None: ...
