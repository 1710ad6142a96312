"""What this rank has sent to each peer, and how long it has waited for each."""

from typing import NamedTuple

from bluefog_lite.engine.link import BYTES_SENT
from bluefog_lite.runtime.context import current


class PeerStats(NamedTuple):
    bytes_sent: int
    seconds_waiting: float


def stats() -> dict[int, PeerStats]:
    """By peer, since `init`. A slow rank is the one that its peers have waited for longest.

    Bytes are those of the payloads, also where a peer has read them in place. A wait for several
    peers counts for each. The first millisecond of a wait within a host may go uncounted.
    """
    engine = current().engine
    with engine.lock:
        links = sorted(engine.links.items())
        return {
            peer: PeerStats(link.account[BYTES_SENT], link.seconds_waited) for peer, link in links
        }
