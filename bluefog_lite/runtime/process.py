"""A real process's side of its job: what it tells its peers, how it reaches them, and its runtime.

Peers on the same host are reached through shared memory, and all others through the network.
"""

import contextlib
import functools
import logging
import os
import socket
import sys
from typing import Any

from bluefog_lite.backends.nccl.setup import Gpus, gpu_info
from bluefog_lite.compute.mixing import Mixer
from bluefog_lite.compute.pool import Pool, SharedFile
from bluefog_lite.engine.engine import Engine
from bluefog_lite.group.view import Machines
from bluefog_lite.membership.fallback import FallbackStore
from bluefog_lite.membership.heartbeat import Heartbeats
from bluefog_lite.membership.log import History, MembershipLog
from bluefog_lite.membership.membership import Membership
from bluefog_lite.membership.service import MembershipService
from bluefog_lite.rendezvous.protocol import PeerInfo
from bluefog_lite.rendezvous.stores import open_store
from bluefog_lite.runtime import settings
from bluefog_lite.runtime.network import NetworkBackend
from bluefog_lite.runtime.state import Runtime
from bluefog_lite.runtime.supervision import report
from bluefog_lite.transport.base import Router, Transport
from bluefog_lite.transport.shared_memory import HAS_RINGS, SharedMemoryTransport
from bluefog_lite.transport.tls import TlsTransport

logger = logging.getLogger(__name__)

_SPIN_SECONDS = 1e-3
_CROWDED_SPIN_SECONDS = 300e-6  # When ranks share cores, the peer may be waiting for this core.

JobRecord = dict[str, Any]  # A job's settings, and the peer info of its founders.


class Process:
    """Opens this process's listeners, and builds its runtime. `undo` closes them after an error."""

    def __init__(self, endpoint: int, undo: contextlib.ExitStack) -> None:
        self._undo = undo
        self._local = _listen_locally(endpoint)
        if self._local is not None:
            undo.callback(self._local.close)
        self._remote: Transport | None = None
        self._file = self._local.file if self._local else None  # That of the pool.
        self._gpu_obstacle: str | None = None
        self.nearby: dict[int, str] = {}  # The shared-memory addresses of peers, by endpoint.
        host, namespace = socket.gethostname(), _network_namespace()
        is_gpu_disabled = settings.switch("BLUEFOG_OPS_ON_CPU", default=False)
        self.info: PeerInfo = {
            "endpoint": endpoint,
            "host": host,
            "namespace": namespace,
            "machine": f"{host} {namespace}",
            "cores": _own_cores(),
            "user": os.geteuid(),
            "rings": HAS_RINGS,
            "local": self._local and self._local.address,
            **gpu_info(is_gpu_disabled, settings.text("CUDA_VISIBLE_DEVICES")),
        }

    def shares_memory_with(self, peer: PeerInfo) -> bool:
        is_alike = all(self.info[field] == peer[field] for field in ("namespace", "user", "rings"))
        return is_alike and bool(self.info["local"] and peer["local"])

    def listen(self, network: NetworkBackend, is_one_host: bool, always_encrypts: bool) -> PeerInfo:
        """Open the transport to other hosts, and return what that changes in the peer info."""
        self._undo.callback(network.abort)
        if network.is_encrypted and self._file is None:  # The gateway reads payloads from the pool.
            with contextlib.suppress(OSError, AttributeError):
                self._file = SharedFile()
        self._remote = network.listen(self._file)
        changes = {"remote": self._remote.address}
        if not is_one_host:
            self._remote.pieces_in_flight *= 4  # A real network has more latency to hide.
            if always_encrypts:
                self._gpu_obstacle = "must encrypt what it sends, which NCCL cannot"
                changes["gpu_obstacle"] = self.info["gpu_obstacle"] or self._gpu_obstacle
        return changes

    @functools.cached_property
    def heartbeats(self) -> Heartbeats:
        assert isinstance(self._remote, TlsTransport)
        return Heartbeats(self._remote)

    def add_peer(self, peer: PeerInfo) -> None:
        endpoint = peer["endpoint"]
        if self._remote is not None:
            self._remote.add_peer(endpoint, peer["remote"])
        if endpoint != self.info["endpoint"] and self.shares_memory_with(peer):
            self.nearby[endpoint] = peer["local"]

    def build_runtime(
        self, rank: int, job: JobRecord, peers: list[PeerInfo], network: NetworkBackend
    ) -> Runtime:
        """Return the runtime of this process. `peers` has all processes, including this one."""
        for peer in peers:
            self.add_peer(peer)
        local, size, founders = self._local, job["size"], job["founders"]
        cores = self._share_of_cores(peers)
        if local is not None and (self.nearby or job["continues"]):
            spin_seconds = _SPIN_SECONDS if cores >= 1 else _CROWDED_SPIN_SECONDS
            local.set_peers(self.nearby, HAS_RINGS, spin_seconds)
            local.expects_newcomers = job["continues"]
        elif local is not None:
            local.close()
            local = None
        router = Router(self._remote, local, self.nearby)
        if job["continues"]:
            router.assign({})  # No frame may be read before it is known which rank has sent it.
        is_pool_shared = local is not None or (network.is_encrypted and self._remote is not None)
        pool, mixer = Pool(self._file if is_pool_shared else None), Mixer(max(1, int(cores)))
        # Each reserved rank counts as a machine, so that every newcomer can bring one.
        hosts = [*(info["machine"] for info in founders), *range(len(founders), size)]
        gpus = Gpus.from_peers(0, founders)  # All ranks must start from the same obstacle.
        gpus.index, gpus.own_obstacle = self.info["index"], self._gpu_obstacle
        engine = Engine(rank, size, router, pool, mixer)
        return Runtime(engine, network, Machines(hosts, job["ranks_per_machine"]), gpus)

    def follow_log(
        self,
        runtime: Runtime,
        job: JobRecord,
        log: MembershipLog,
        history: History,
        url: str,
        secret: str | None,
    ) -> None:
        """Start the failure detector, and go on reading the membership log where `history` ends."""
        limits = job["min_ranks"], job["failure_timeout"]
        membership = Membership(runtime.engine, log, history, *limits)
        membership.on_newcomer = self.add_peer
        if job["has_own_store"]:
            reopen = functools.partial(open_store, url, secret=secret)
            membership.fallback = FallbackStore(runtime.engine, log, history, job, reopen)
        runtime.world.follow(membership)
        runtime.store_url = url
        runtime.membership_service = MembershipService(
            membership, self.heartbeats, self.info["endpoint"], report
        )

    def _share_of_cores(self, peers: list[PeerInfo]) -> float:
        """Return this process's number of cores, divided by the ranks that may run on them."""
        cores, kernel = set(self.info["cores"]), self.info["namespace"].partition("/")[0]
        on_this_kernel = [peer for peer in peers if peer["namespace"].startswith(kernel)]
        return len(cores) / sum(not cores.isdisjoint(peer["cores"]) for peer in on_this_kernel)


def _listen_locally(endpoint: int) -> SharedMemoryTransport | None:
    if not settings.switch("BLUEFOG_SHARED_MEMORY", default=True) or sys.platform != "linux":
        return None
    try:
        return SharedMemoryTransport(endpoint)
    except (OSError, AttributeError) as error:
        logger.warning("this rank cannot share memory (%s), and uses the network", error)
        return None


def _network_namespace() -> str:
    """Return a text that is the same for processes with one kernel and one network namespace."""
    with contextlib.suppress(OSError), open("/proc/sys/kernel/random/boot_id") as boot_id:
        return f"{boot_id.read().strip()}/{os.stat('/proc/self/ns/net').st_ino}"
    return socket.gethostname()


def _own_cores() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))
