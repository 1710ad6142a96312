"""The identity of an operation, and the formats of the frames that ranks send each other.

The first byte of a frame gives its kind. `_fast_path.c` repeats some of these numbers, the offset
of the count in the header, and the layout of a SHARED body.
"""

import hashlib
import struct
from functools import lru_cache
from typing import Any, NamedTuple

from bluefog_lite.errors import BluefogError

PROTOCOL_VERSION = 5

# A message is a header, a label and a body. Its kind says what the body holds.
INLINE = 1  # The payload itself.
SHARED = 2  # The number of a pending send, and a ticket for reading the payload in place.
OFFERED = 3  # The number of a pending send. The receiver pulls the payload when it has room.
REVOCABLE = 9  # Like OFFERED, but the payload is valid only once its CONFIRM frame has arrived.
PUSHED = 11  # Like OFFERED, with the number of its bytes that follow without a pull.
# kind, addressed, length of the label, step, count, bytes of payload, rows, weight
HEADER = struct.Struct("<B?HIQQQd8x")
SEND_NUMBER = struct.Struct("<Q")
PUSHED_BODY = struct.Struct("<QQ")

PULL = 4  # Asks for a part of a pending send: its number, start, stop and piece size.
PULL_FRAME = struct.Struct("<BQQQQ")
RELEASE = 5  # The receiver no longer needs the pending send with this number.
CREDIT = 6  # The sender may send this many more bytes inline.
CONFIRM = 10  # All of the pending send with this number has left the sender's memory.
WINDOW = 12  # The sender may push this many more bytes.
NUMBER_KINDS = (RELEASE, CREDIT, CONFIRM, WINDOW)
NUMBER_FRAME = struct.Struct("<BQ")
PIECE = 7  # Pulled bytes, on a transport that can carry nothing but frames.
CONTROL = 8  # A JSON object for the control channel.
# 0 is the router's `VISIT`.

# Operation names that start with these have a meaning to the engine. Users' names are quoted.
SHUTDOWN = "at the end"  # The final barriers, which a rank still starts after it has left.
ONE_SIDED = "from rank "  # Window requests, which the target answers without a call by the user.
REQUEST = "request"  # The same for the requests of `requests.py`.

ALONE = -1  # The epoch of the calls that a newcomer makes before it takes part in the job.

_LONGEST_TEXT = 600


class OpKey(NamedTuple):
    """Names a sequence of operations, which all participants start in the same order."""

    group: str = ""  # The id of the group. It is empty for the world.
    name: str = ""  # The name of the sequence. It is empty for the user's unnamed calls.
    # Zero or `ALONE`, except for a collective that is retried after a loss. The retry carries the
    # new epoch, so that it cannot match a message of the first attempt.
    epoch: int = 0

    def in_epoch(self, epoch: int) -> "OpKey":
        return OpKey(self.group, self.name, epoch)


class OpId(NamedTuple):
    """Identifies an operation on all ranks: its key, and its sequence number, counted from 1."""

    key: OpKey
    count: int  # type: ignore[assignment]

    @classmethod
    def from_json(cls, value: Any) -> "OpId":
        key, count = value
        return cls(OpKey(*key), count)

    def first_attempt(self) -> "OpId":
        return OpId(self.key.in_epoch(0), self.count)

    def __str__(self) -> str:
        group, name, epoch = self.key
        retry = f"again in epoch {epoch}" if epoch > 0 else ""
        return " ".join(filter(None, [name, retry, group and f"in {group}", f"#{self.count}"]))


@lru_cache(maxsize=4096)
def make_label(key: OpKey, description: str) -> bytes:
    """Encode what both ends of a message must agree on, padded so that the body is aligned."""
    label = f"{key.group}\n{key.name}\n{key.epoch}\n{description}".encode()
    return label + b"\n" * (-len(label) % 16)


@lru_cache(maxsize=4096)
def read_label(label: bytes) -> tuple[OpKey, str]:
    group, name, epoch, description = label.decode().split("\n")[:4]
    return OpKey(group, name, int(epoch)), description


def shorten(text: str) -> str:
    """Limit the length of a text. A digest keeps different texts different."""
    if len(text) <= _LONGEST_TEXT:
        return text
    digest = hashlib.blake2b(text.encode(), digest_size=8).hexdigest()
    return f"{text[: _LONGEST_TEXT - 40]}... (digest {digest})"


def corrupt(peer: int, frame: bytes | bytearray, fault: str) -> BluefogError:
    """Return the error for a frame that cannot be right."""
    return BluefogError(
        f"rank {peer} sent a corrupt frame ({len(frame)} bytes, from {frame[:16].hex()}): {fault}. "
        "Do all ranks run the same version of bluefog_lite?"
    )
