from array import array
from mmap import mmap
from typing import TypeAlias

MOST_PEERS: int

# The outgoing ring, its doorbell, the incoming ring, ticket addresses, and the link's counters.
Peer: TypeAlias = tuple[mmap | None, int, mmap | None, dict[bytes, int], array[int]]

class Route: ...

def new_route(
    destinations: tuple[Peer, ...],
    sources: tuple[Peer, ...],
    position: int,
    weights: tuple[float, ...],
    divisor: float,
    spin_seconds: float,
    times: array[int] | None,
    /,
) -> Route:
    """Bundle the peers and the weights. `position` is this rank's place among the inputs.

    With a divisor of 0 the inputs are copied, each to the place that its weight gives, if that is
    not -1.

    `times` gets the monotonic clock's microseconds at the start and at the end of each mix, plus
    its own third item.
    """

def send_inline(
    route: Route, head: bytes, count: int, nbytes: int, kernel_type: int, address: int, /
) -> bytes | None:
    """Send the message to all destinations and return a copy of the payload, or send nothing."""

def receive_inline(
    route: Route,
    head: bytes,
    count: int,
    nbytes: int,
    kernel_type: int,
    own: bytes,
    out_address: int,
    spin: bool,
    start: int,
    stop: int,
    /,
) -> bool:
    """Mix a range of bytes of each source's next frame, but consume none if any header differs."""

def average_shared(
    route: Route,
    head: bytes,
    count: int,
    nbytes: int,
    kernel_type: int,
    own_address: int,
    out_address: int,
    offer: bytes,
    threads: int,
    bypass_cache: bool,
    /,
) -> int:
    """Offer a payload in the pool, mix the payloads of the sources, and wait for the releases.

    Returns:
        The stage that was reached (0 nothing, 1 sent, 2 mixed from what may have been revoked,
        3 mixed, 4 done), plus five times the number of destinations that have released the payload.
    """
