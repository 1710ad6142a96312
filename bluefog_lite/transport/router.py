"""Presents a rank's transports to the engine as one.

A rank has up to two transports: shared memory for the peers on its host, and the network for the
others. The router picks the transport for each peer, and polls and sleeps on both at once.
"""

import os
from collections.abc import Collection

from bluefog_lite.transport.base import Arrival, Transport


class Router:
    """Routes the `local_peers` through `local`, and all other peers through `remote`.

    Either transport may be None if no peer needs it.
    """

    def __init__(
        self,
        remote: Transport | None,
        local: Transport | None = None,
        local_peers: Collection[int] = (),
    ) -> None:
        self._remote = remote
        self._local = local
        self._local_peers = local_peers
        self._transports = [transport for transport in (local, remote) if transport is not None]
        if remote is not None:
            remote.notify = self._transports[0].wake

    def transport(self, peer: int) -> Transport:
        """Return the transport that reaches `peer`."""
        transport = self._local if peer in self._local_peers else self._remote
        assert transport is not None
        return transport

    def is_local(self, peer: int) -> bool:
        """Return whether `peer` is reached through shared memory."""
        return peer in self._local_peers

    def poll(self) -> list[Arrival]:
        """Poll every transport, and return all that arrived."""
        arrivals = []
        for transport in self._transports:
            arrivals += transport.poll()
        return arrivals

    def is_busy(self) -> bool:
        """Return whether any transport has queued work that advances only when it is polled."""
        for transport in self._transports:  # noqa: SIM110 (`any` with a generator is slower)
            if transport.is_busy():
                return True
        return False

    def local_backlog(self) -> Collection[int]:
        """Return the peers whose frames wait for room in a ring, as a set that stays up to date."""
        return () if self._local is None else self._local.backlogged

    def sleep(self, seconds: float, idle: float) -> None:
        """Block for at most `seconds`, and no longer than any transport can go without a poll.

        A thread can block in only one transport, so it blocks in the first. The remote transport
        wakes the first by calling `notify`, or else limits the sleep with its `patience` method.
        """
        for transport in self._transports:
            patience = transport.patience(idle)
            if patience == 0:
                os.sched_yield()
                return
            seconds = min(seconds, patience)
        if self._transports:
            self._transports[0].sleep(seconds, idle)

    def wake(self) -> None:
        """End the `sleep` of another thread."""
        if self._transports:
            self._transports[0].wake()

    def close_local(self) -> None:
        """Close the local transport. The network backend owns the remote one, and closes it."""
        if self._local is not None:
            self._local.close()
