"""The interface to whatever connects the hosts, and its implementations for TLS and Gloo."""

import math
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from bluefog_lite.compute.pool import SharedFile
from bluefog_lite.engine.engine import Engine
from bluefog_lite.errors import PeerLostError, StallError
from bluefog_lite.group.group import AllgatherBytes
from bluefog_lite.net.addresses import HubAddress
from bluefog_lite.net.credentials import credentials_for
from bluefog_lite.runtime.settings import DEFAULT_FAILURE_TIMEOUT
from bluefog_lite.transport.base import Transport
from bluefog_lite.transport.gloo import GlooGroup, GlooTransport, new_device, new_group
from bluefog_lite.transport.tls import TlsTransport

_FIRST_CONTACT_SECONDS = 12.0


class NetworkOptions(NamedTuple):
    """What a backend is made from.

    Attributes:
        host: The address at which to listen.
        hub: The address of the job's relay, if it has one.
        failure_timeout: That of `init`, if it was given.
        continues: Whether a failure detector decides who is lost.
    """

    endpoint: int
    size: int
    host: str
    secret: str
    hub: HubAddress | None = None
    failure_timeout: float | None = None
    continues: bool = False


class NetworkBackend:
    """Opens and closes the transport to other hosts.

    This base class connects to nothing, which suits a job of one rank and a simulated rank.
    """

    backend = "none"
    has_allreduce = is_encrypted = False

    def listen(self, file: SharedFile | None) -> Transport:
        """Return the transport to other hosts, which knows its own address but no peer's.

        `file` is that of the rank's pool, if it has one.
        """
        raise TypeError("this job has no network")

    def after_first_contact(self) -> None:
        """Take note that all ranks have passed their first barrier."""

    def allreduce(self, engine: Engine, flat: torch.Tensor, allgather: AllgatherBytes) -> None:
        """Sum a tensor in place with the library's own allreduce.

        Call this only once all ranks are known to be making the call. On first use, Gloo calls
        `allgather` to exchange the ranks' addresses.
        """
        raise TypeError("this job has no library with an allreduce")

    def close(self, engine: Engine) -> None:
        """After the shutdown barrier, let the messages in flight arrive and free the transport."""

    def abort(self) -> None:
        """Free whatever would keep a failed process from exiting, without waiting for any peer."""

    def drop_in_child(self) -> None:
        """Close a forked child's copies of the sockets, which would hide the parent's death."""


class TlsNetwork(NetworkBackend):
    """Connects the hosts with our own transport. It starts nothing until `listen`.

    Without a failure detector, the transport must give a peer up by itself. It does so soon at the
    start, where the likely cause is a firewall. Later it waits for as long as `timeout` allows.
    """

    backend = "tls"
    is_encrypted = True

    def __init__(self, options: NetworkOptions) -> None:
        self._options = options
        self.transport: TlsTransport | None = None

    def listen(self, file: SharedFile | None) -> TlsTransport:
        endpoint, _, host, secret, hub, failure_timeout, continues = self._options
        timeout, credentials = failure_timeout or DEFAULT_FAILURE_TIMEOUT, credentials_for(secret)
        self.transport = TlsTransport(endpoint, host, credentials, hub, file, timeout)
        if not continues:
            self.transport.refusal_limit = timeout
            self.transport.silence_limit = failure_timeout or _FIRST_CONTACT_SECONDS
        return self.transport

    def after_first_contact(self) -> None:
        if self.transport is not None and self._options.failure_timeout is None:
            self.transport.silence_limit = math.inf

    def close(self, engine: Engine) -> None:
        if self.transport is not None:
            self.transport.close()

    def abort(self) -> None:
        if self.transport is not None:
            self.transport.leave()

    def drop_in_child(self) -> None:
        if self.transport is not None:
            self.transport.close_descriptors()


class GlooNetwork(NetworkBackend):
    """Connects the hosts with Gloo. It opens no socket until `listen` or `allreduce` needs one."""

    backend = "gloo"
    has_allreduce = True

    def __init__(self, options: NetworkOptions) -> None:
        self._rank, self._size, self._host = options.endpoint, options.size, options.host
        self._device: Any = None  # Gloo's term for a listening socket and its thread.
        self._world_group: GlooGroup = None
        self._transport: GlooTransport | None = None

    def listen(self, file: SharedFile | None) -> GlooTransport:
        self._device = new_device(self._host)
        self._transport = GlooTransport(self._rank, self._host, self._device)
        return self._transport

    def allreduce(self, engine: Engine, flat: torch.Tensor, allgather: AllgatherBytes) -> None:
        options = dist.AllreduceOptions()
        options.timeout = timedelta(seconds=min(engine.timeout, 1e8))  # It cannot be infinite.
        summed = flat.int() if flat.dtype == torch.int16 else flat  # Gloo has no int16.
        try:
            if self._world_group is None:
                self._device = self._device or new_device(self._host)
                self._world_group = new_group(self._device, self._rank, self._size, allgather)
            self._world_group.allreduce([summed], options).wait()
        except RuntimeError as error:
            kind = StallError if "Timed out" in str(error) else PeerLostError
            raise kind(f"gloo's own allreduce failed on rank {self._rank}: {error}") from None
        flat.copy_(summed)

    def close(self, engine: Engine) -> None:
        if self._transport is not None:
            self._transport.close()
        self._world_group = self._transport = self._device = None

    def abort(self) -> None:
        if self._transport is not None:
            self._transport.close(graceful=False)

    def drop_in_child(self) -> None:
        if self._transport is not None:
            self._transport.drop_in_child()
