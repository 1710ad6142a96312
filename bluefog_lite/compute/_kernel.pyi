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
) -> None: ...
def gather(
    parts: array[int], out: memoryview | None, dtype: int, threads: int, bypass_cache: bool, /
) -> bool: ...
def scatter_add(
    parts: array[int],
    inputs: list[memoryview],
    weights: tuple[float, ...],
    dtype: int,
    threads: int,
    /,
) -> None: ...
def view(address: int, nbytes: int, /) -> memoryview: ...
def instruction_sets() -> list[str]: ...
def use(instruction_set: str, /) -> None: ...
