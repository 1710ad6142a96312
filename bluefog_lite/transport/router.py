"""Chooses the transport for each peer, and waits on all of them at once."""

import os
from collections.abc import Collection

from bluefog_lite.transport.base import Arrival, Transport


class Router:
    """`local` carries what goes to the `local_peers`, and `remote` the rest. Either may be None."""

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
            remote.alarm = self._transports[0].wake

    def transport(self, peer: int) -> Transport:
        transport = self._local if peer in self._local_peers else self._remote
        assert transport is not None
        return transport

    def is_local(self, peer: int) -> bool:
        return peer in self._local_peers

    def poll(self) -> list[Arrival]:
        arrivals = []
        for transport in self._transports:
            arrivals += transport.poll()
        return arrivals

    def is_busy(self) -> bool:
        for transport in self._transports:  # noqa: SIM110 (a generator costs more than the test)
            if transport.is_busy():
                return True
        return False

    def local_backlog(self) -> Collection[int]:
        return () if self._local is None else self._local.backlogged

    def sleep(self, seconds: float, idle: float) -> None:
        """Sleeps in the first transport, but no longer than any of them can go unpolled."""
        for transport in self._transports:
            patience = transport.patience(idle)
            if patience == 0:
                os.sched_yield()
                return
            seconds = min(seconds, patience)
        if self._transports:
            self._transports[0].sleep(seconds, idle)

    def wake(self) -> None:
        if self._transports:
            self._transports[0].wake()

    def close_local(self) -> None:
        """The remote transport belongs to the job, which closes it."""
        if self._local is not None:
            self._local.close()
