from array import array
from mmap import mmap
from typing import TypeAlias

MOST_PEERS: int

# The outgoing ring, its doorbell, the incoming ring, the addresses of tickets, the link's account.
Peer: TypeAlias = tuple[mmap | None, int, mmap | None, dict[bytes, int], array[int]]

class Route: ...

def new_route(
    destinations: tuple[Peer, ...],
    sources: tuple[Peer, ...],
    position: int,
    weights: tuple[float, ...],
    divisor: float,
    spin_seconds: float,
    /,
) -> Route:
    """`position` is this rank's among the inputs."""

def send_inline(
    route: Route, head: bytes, count: int, nbytes: int, kernel_type: int, address: int, /
) -> bytes | None:
    """Sends `head`, with the count filled in, and the payload, to all or none. Returns a copy."""

def receive_inline(
    route: Route,
    head: bytes,
    count: int,
    nbytes: int,
    kernel_type: int,
    own: bytes,
    out_address: int,
    spin: bool,
    /,
) -> bool:
    """Mixes the sources' next frames, if they are all the like of this one. Else it takes none."""

def average_shared(
    route: Route,
    head: bytes,
    count: int,
    nbytes: int,
    kernel_type: int,
    own_address: int,
    out_address: int,
    loan: bytes,
    threads: int,
    bypass_cache: bool,
    /,
) -> int:
    """Sends `head` and `loan`, expects the like, mixes, and waits for the loan to end.

    Returns how far it got (0 nothing, 1 sent, 2 mixed, 3 done), plus four times the number of
    destinations that have released the loan if it got to 2.
    """
