from mmap import mmap
from typing import TypeAlias

MOST_PEERS: int

# The outgoing ring, its doorbell, the incoming ring, and the addresses of the peer's tickets.
Peer: TypeAlias = tuple[mmap | None, int, mmap | None, dict[bytes, int]]
# Destinations, sources, this rank's place among the inputs, weights, divisor, seconds to spin.
Route: TypeAlias = tuple[tuple[Peer, ...], tuple[Peer, ...], int, tuple[float, ...], float, float]

def average(
    route: Route,
    head: bytes,
    loan: bytes,
    own_address: int,
    out_address: int,
    nbytes: int,
    kernel_type: int,
    threads: int,
    bypass_cache: bool,
    /,
) -> int:
    """Sends `head` and then `loan`, or the payload if that is empty, and expects the like.

    Returns how far it got (0 nothing, 1 sent, 2 mixed, 3 done), plus four times the number of
    destinations that have released the loan if it got to 2.
    """
