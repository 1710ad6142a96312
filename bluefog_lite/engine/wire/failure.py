"""Why an operation failed, how peers are told, and what is done about a missing peer."""

from dataclasses import dataclass

from bluefog_lite.engine.wire.frames import OpId, shorten
from bluefog_lite.errors import BluefogError, MismatchError, PeerLostError, StallError

_ERRORS = {error.__name__: error for error in (PeerLostError, StallError)}

UNEVEN_INPUTS = (
    "If ranks have different numbers of batches, put the training loop in `with optimizer.join():`."
)


@dataclass(frozen=True)
class Failure:
    """The reason that an operation failed. It is sent to peers, so its text names the ranks."""

    error: str  # The name of the exception class to raise.
    text: str
    ranks: tuple[int, ...] = ()

    @classmethod
    def mismatch(cls, text: str) -> "Failure":
        return cls(MismatchError.__name__, text)

    @classmethod
    def raised(cls, rank: int, error: BaseException) -> "Failure":
        """Describe an exception that the call raised on one rank."""
        cause = shorten(f"{type(error).__name__}: {error}".removesuffix(": "))
        return cls.mismatch(f"the call failed on rank {rank} ({cause})")

    @classmethod
    def different_calls(cls, rank: int, call: str, peer: int, peer_call: str) -> "Failure":
        return cls.mismatch(
            f"rank {rank} called {call}, but rank {peer} called {peer_call}. "
            "All ranks must make the same calls, with the same shapes and types."
        )

    def exception(self, title: str) -> BluefogError:
        message = f"{title}: {self.text}"
        error = _ERRORS.get(self.error)
        return MismatchError(message) if error is None else error(message, self.ranks)


@dataclass(frozen=True)
class Rejection:
    """Tells an operation that a peer will send nothing more for it."""

    peer: int | None  # The rank that rejects the operation, or None if it fails on all ranks.
    failure: Failure
    revoked: bool = False  # Whether the payloads that the peer has already offered are invalid too.

    def close(self) -> None:
        """Do nothing. A rejection is delivered like a message, but holds no resources."""


_SKIPPED = Failure.mismatch("a peer has a deadline, and has gone on without this rank")


@dataclass(frozen=True)
class Skip(Rejection):
    """Says that a peer has gone on without this rank, which should likewise do without the peer."""

    peer: int
    failure: Failure = _SKIPPED


class PeerPolicy:
    """Decides what happens when a peer is missing. The engine calls it with its lock held.

    This default policy handles nothing, so every operation that needs a missing peer fails. With
    ``on_failure="continue"``, `Recovery` takes its place.
    """

    substitutes_lost_peers = False
    can_revoke = True  # Whether peers learn in time that an interrupted call's payload is invalid.
    mismatch_hint = ""  # A likely cause of any mismatch at present, for the user.

    def handle_disconnect(self, peer: int) -> bool:
        """Return True if the policy deals with the closed connection, so that nothing need fail."""
        return False

    def handle_request_after_leaving(self) -> bool:
        """Return True if the policy deals with a peer that needs this rank after it has left."""
        return False

    def on_abort(self) -> None:
        """Called when this rank gives up on an operation by itself."""

    def on_thread_error(self, text: str) -> None:
        """Called when a background thread has failed, so that this rank cannot go on."""

    def raise_if_stopped(self) -> None:
        """Raise an error if this rank may start no more operations."""

    def earlier_failure(self, op_id: OpId) -> Failure | None:
        """If `op_id` retries a collective that has already failed here, return that failure."""
        return None
