"""The formats of the frames that ranks send each other. The first byte says which it is.

`_fast_path.c` knows some of the numbers, where the count lies, and how a shared body begins.
"""

import hashlib
import re
import struct
from functools import lru_cache

from bluefog_lite.errors import BluefogError

PROTOCOL_VERSION = 2

# A message: this header, its label, and a body.
INLINE = 1  # the body is the payload
SHARED = 2  # the body is the number of a loan, and a ticket for reading the payload in place
OFFERED = 3  # the body is the number of a loan: the receiver pulls the payload when it has room
REVOCABLE = 9  # the same, but the payload counts only once its SEAL has come
# kind, addressed, length of the label, step, count, bytes of payload, rows, weight
HEADER = struct.Struct("<B?HIQQQd8x")
LOAN = struct.Struct("<Q")

PULL = 4  # loan, start, stop, bytes a piece
PULL_FRAME = struct.Struct("<BQQQQ")
RELEASE = 5  # loan
CREDIT = 6  # bytes
SEAL = 10  # loan: all of it has left the sender's memory
NUMBER_KINDS = (RELEASE, CREDIT, SEAL)
NUMBER_FRAME = struct.Struct("<BQ")
PIECE = 7  # pulled bytes, on a transport without a bulk channel
NOTICE = 8  # JSON, for the diagnosis of stalls

_LONGEST_TEXT = 600

# An operation's key (its name, or its pair) and its count under that key, from 1.
Identity = tuple[str, int]
# The key of the barriers at which ranks part: the only thing that one starts after leaving.
FAREWELL = "at the end"
# How the keys begin under which a rank answers by itself, without a call of the user's.
ONE_SIDED = "from rank "


def corrupt(peer: int, frame: bytes | bytearray, fault: str) -> BluefogError:
    return BluefogError(
        f"rank {peer} sent a corrupt frame ({len(frame)} bytes, from {frame[:16].hex()}): {fault}. "
        "Do all ranks run the same version of bluefog_lite?"
    )


def key_again(key: str, epoch: int) -> str:
    """The key of a global operation's new attempt, after the members have changed."""
    return f"{key} again in epoch {epoch}".lstrip()


def first_key(key: str) -> str:
    return re.sub(r" ?again in epoch \d+$", "", key)


def shorten(text: str) -> str:
    """Bounds a text, and keeps different texts different."""
    if len(text) <= _LONGEST_TEXT:
        return text
    digest = hashlib.blake2b(text.encode(), digest_size=8).hexdigest()
    return f"{text[: _LONGEST_TEXT - 40]}... (digest {digest})"


@lru_cache(maxsize=4096)
def make_label(key: str, description: str) -> bytes:
    """What both ends of a message must agree on, padded so that the body is aligned."""
    label = f"{key}\n{description}".encode()
    return label + b"\n" * (-len(label) % 16)


@lru_cache(maxsize=4096)
def read_label(label: bytes) -> tuple[str, str]:
    key, description = label.decode().split("\n")[:2]
    return key, description
