"""The interface through which ranks first learn each other's addresses."""

from typing import Any, Protocol

PeerInfo = dict[str, Any]  # What a rank tells all others when it joins. It is sent as JSON.


class Rendezvous(Protocol):
    def exchange(self, info: PeerInfo, timeout: float, /) -> list[PeerInfo]:
        """Publish this rank's info, and return the info of all ranks in rank order."""

    def close(self) -> None: ...
