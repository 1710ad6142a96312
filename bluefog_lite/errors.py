"""The public exceptions of the library. Every layer may raise them, so they import nothing."""

from collections.abc import Iterable


class BluefogError(Exception):
    """The base class of the exceptions that this library defines.

    Catch this class to handle `MismatchError`, `PeerLostError` and `StallError` together. The
    class itself is raised, for example, when a signal handler tries to communicate in the middle
    of another call, and after an error on one of the library's background threads. A bad argument
    raises a plain `TypeError` or `ValueError` instead.

    Example:
        >>> def main():
        ...     try:
        ...         bf.allreduce(torch.zeros(1 + bf.rank()))  # The shapes differ.
        ...     except bf.BluefogError as error:
        ...         return type(error).__name__
        >>> bf.simulate(main, 2)
        ['MismatchError', 'MismatchError']
    """


class MismatchError(BluefogError, ValueError):
    """The error raised when ranks disagree on an operation.

    For example, the ranks passed tensors of different shapes or dtypes, called different
    operations, or are waiting for each other in a deadlock. A global operation fails on all ranks,
    and a neighbor operation fails only on the ranks that the disagreement affects. The job remains
    usable, so the next operation works. This error is also a `ValueError`.

    Example:
        >>> def main():
        ...     try:
        ...         bf.allreduce(torch.zeros(1 + bf.rank()))  # The shapes differ.
        ...     except bf.MismatchError:
        ...         return bf.allreduce(torch.tensor(float(bf.rank()))).item()
        >>> bf.simulate(main, 2)
        [0.5, 0.5]
    """


JOB_HAS_ENDED = "the job has ended"  # An uncaught `JoinError` that says this has no traceback.


class JoinError(BluefogError):
    """The error raised in a process that cannot join a running job. The job itself goes on.

    The process may have a wrong secret, another model or an incompatible version, or the job may
    have ended or have no free rank.

    Example:
        >>> issubclass(bf.JoinError, bf.BluefogError)
        True
    """


class _RanksError(BluefogError):
    """An error that names the ranks that caused it."""

    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = sorted(ranks)


class PeerLostError(_RanksError):
    """The error raised when an operation needs a rank that has left the job or died.

    To let the other ranks go on without a lost rank, pass ``on_failure="continue"`` to `init`.

    Attributes:
        ranks: The lost ranks, in ascending order.

    Example:
        >>> def main():
        ...     if bf.rank() == 1:
        ...         return "left early"
        ...     try:
        ...         bf.barrier()
        ...     except bf.PeerLostError as error:
        ...         return error.ranks
        >>> bf.simulate(main, 2)
        [[1], 'left early']
    """


class StallError(_RanksError, TimeoutError):
    """The error raised when some ranks do not take part in an operation before the timeout.

    The ``timeout`` argument of `init` sets how long an operation may make no progress; the default
    is 30 minutes. This error is also a `TimeoutError`.

    Attributes:
        ranks: The late ranks, in ascending order.

    Example:
        >>> def main():
        ...     bf.init(timeout=2)
        ...     try:
        ...         for _ in range(20):
        ...             bf.barrier()
        ...     except bf.StallError as error:
        ...         return error.ranks
        >>> freeze = bf.Fault("freeze", rank=1, after_messages=10, seconds=10)
        >>> bf.simulate(main, 2, faults=[freeze])[0]
        [1]
    """
