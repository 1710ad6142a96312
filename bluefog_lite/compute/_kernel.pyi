"""The Python interface to the mixing kernel in C.

`dtype` is a value of `mixing.KERNEL_TYPES`. `parts` describes many tensors with three numbers each:
the tensor's address, its offset in a flat buffer, and its size in bytes.
"""

from array import array

def mix(
    out: memoryview,
    inputs: list[memoryview],
    weights: tuple[float, ...],
    divisor: float,
    dtype: int,
    threads: int,
    bypass_cache: bool,
    /,
) -> None:
    """Compute `out = sum(weight * input) / divisor`."""

def gather(
    parts: array[int], out: memoryview | None, dtype: int, threads: int, bypass_cache: bool, /
) -> bool:
    """Copy the tensors to `out`, unless it is None. Return whether all their values are finite."""

def scatter(parts: array[int], flat: memoryview, threads: int, /) -> None:
    """Overwrite each tensor with its range of a flat buffer."""

def scatter_add(
    parts: array[int],
    inputs: list[memoryview],
    weights: tuple[float, ...],
    dtype: int,
    threads: int,
    /,
) -> None:
    """Add to each tensor its range of `sum(weight * input)`, wherever that sum is finite."""

def drift(kernel: int, rows: bytes, /) -> None:
    """Run a kernel of drift.h on a table of rows."""

def view(address: int, nbytes: int, /) -> memoryview:
    """Return a writable view of raw memory."""

def instruction_sets() -> list[str]:
    """Return the versions of the kernel that this processor can run, with the fastest last."""

def use(instruction_set: str, /) -> None:
    """Switch to another version of the kernel, so that tests can compare the versions."""
