"""Why an operation has failed, and how one rank tells another."""

from dataclasses import dataclass

from bluefog_lite.engine import frames
from bluefog_lite.errors import BluefogError, MismatchError, PeerLostError, StallError

_ERRORS = {error.__name__: error for error in (PeerLostError, StallError)}

UNEVEN_INPUTS = (
    "If ranks have different numbers of batches, put the training loop in `with optimizer.join():`."
)


@dataclass(frozen=True)
class Failure:
    """Why an operation failed, in words that are true on every rank."""

    error: str  # the name of the exception
    text: str
    ranks: tuple[int, ...] = ()

    @classmethod
    def mismatch(cls, text: str) -> "Failure":
        return cls(MismatchError.__name__, text)

    @classmethod
    def raised(cls, rank: int, error: BaseException) -> "Failure":
        cause = frames.shorten(f"{type(error).__name__}: {error}".removesuffix(": "))
        return cls.mismatch(f"the call failed on rank {rank} ({cause})")

    @classmethod
    def unlike(cls, rank: int, description: str, peer: int, theirs: str) -> "Failure":
        return cls.mismatch(
            f"rank {rank} called {description}, but rank {peer} called {theirs}. "
            "All ranks must make the same calls, with the same shapes and types."
        )

    def exception(self, title: str) -> BluefogError:
        message = f"{title}: {self.text}"
        error = _ERRORS.get(self.error)
        return MismatchError(message) if error is None else error(message, self.ranks)


@dataclass(frozen=True)
class Rejection:
    """A peer's word that it will send no more for an operation."""

    peer: int | None  # None speaks for all
    failure: Failure
    revoked: bool = False  # what it has lent is void too

    def close(self) -> None:
        pass
