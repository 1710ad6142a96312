"""The exceptions that every layer may raise."""

from collections.abc import Iterable


class BluefogError(Exception):
    """The base of this library's own errors."""


class MismatchError(BluefogError, ValueError):
    """Ranks disagree on an operation. The next operation works."""


class _RanksError(BluefogError):
    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = sorted(ranks)


class PeerLostError(_RanksError):
    """The ranks in `.ranks` have left or died, and this operation needs them."""


class StallError(_RanksError, TimeoutError):
    """The ranks in `.ranks` did not take part before the timeout."""
