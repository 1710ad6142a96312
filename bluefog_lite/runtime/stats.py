"""What this rank has sent to each peer, and how long it has waited for each."""

from typing import NamedTuple

from bluefog_lite.engine.link import BYTES_SENT
from bluefog_lite.runtime.context import current


class PeerStats(NamedTuple):
    bytes_sent: int
    seconds_waiting: float


def stats() -> dict[int, PeerStats]:
    """Return how much this rank has sent to each peer, and how long it has waited for each peer.

    The counts start at `init`, and reading them involves no communication. To find a straggler,
    look for the rank that its peers have waited for longest.

    The byte count covers payloads only, including those that a peer read in place from shared
    memory. A wait for several peers counts toward each of those peers. The first millisecond of a
    wait for a peer on the same host may not be counted.

    Returns:
        A dict that maps the rank of each peer that this rank has communicated with to a named
        tuple with the fields ``bytes_sent`` and ``seconds_waiting``.

    Example:
        >>> def main():
        ...     peer = 1 - bf.rank()
        ...     before = bf.stats()[peer].bytes_sent
        ...     bf.neighbor_allreduce(torch.zeros(100, dtype=torch.float32))
        ...     return bf.stats()[peer].bytes_sent - before
        >>> bf.simulate(main, 2)
        [400, 400]
    """
    engine = current().engine
    with engine.lock:
        links = sorted(engine.links.items())
        return {
            peer: PeerStats(link.account[BYTES_SENT], link.seconds_waited) for peer, link in links
        }
