"""Functions that Bluefog's scripts call, and that have nothing to do in this library."""

from bluefog_lite.runtime.state import current


def mpi_threads_supported() -> bool:
    """Return whether operations may be called from any thread.

    Returns:
        Always True, on every backend.

    Example:
        >>> bf.mpi_threads_supported()
        True
    """
    return True


def unified_mpi_window_model_supported() -> bool:
    """Return True, for compatibility with Bluefog scripts.

    The window operations of this library do not use MPI windows, so they do not depend on MPI's
    memory model.

    Returns:
        Always True.

    Example:
        >>> bf.unified_mpi_window_model_supported()
        True
    """
    return True


def suspend() -> None:
    """Do nothing, for compatibility with Bluefog scripts.

    An idle rank sleeps automatically, so there is nothing to suspend.

    Example:
        >>> def main():
        ...     bf.suspend()
        ...     mean = bf.allreduce(torch.tensor(float(bf.rank())))  # Operations still work.
        ...     bf.resume()
        ...     return mean.item()
        >>> bf.simulate(main, 2)
        [0.5, 0.5]
    """


def resume() -> None:
    """Do nothing. This variant of `suspend` exists for compatibility with Bluefog scripts."""


def set_skip_negotiate_stage(value: bool) -> None:
    """Store a flag that has no effect, as this library has no negotiation stage to skip.

    This variant of `get_skip_negotiate_stage` sets the flag that the other returns.

    Args:
        value: The new value of the flag on this rank.
    """
    current().skips_negotiation = bool(value)


def get_skip_negotiate_stage() -> bool:
    """Return the flag that `set_skip_negotiate_stage` has stored.

    The flag has no effect, and exists for compatibility with Bluefog scripts.

    Returns:
        The value that was last set on this rank, or False if none was set.

    Example:
        >>> def main():
        ...     before = bf.get_skip_negotiate_stage()
        ...     bf.set_skip_negotiate_stage(True)
        ...     return before, bf.get_skip_negotiate_stage()
        >>> bf.simulate(main, 2)
        [(False, True), (False, True)]
    """
    return current().skips_negotiation
