"""Finds each rank's GPU, decides whether NCCL can be used, and connects a group when it is needed.

An *obstacle* is the reason that NCCL cannot be used, so that CUDA tensors go through the host. All
ranks of a group find the same obstacle. CUDA is not started before the first call on a CUDA tensor.
A group's *queue* holds its NCCL communicators, and runs its GPU calls in order.
"""

import importlib.util
import json
import logging
import socket
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import torch

from bluefog_lite.backends.host.gathering import allgather_bytes
from bluefog_lite.backends.nccl.queue import GpuQueue
from bluefog_lite.compute.gpu import Gpu
from bluefog_lite.engine.handle import Result
from bluefog_lite.errors import BluefogError, PeerLostError, StallError
from bluefog_lite.group.group import Group
from bluefog_lite.rendezvous.protocol import PeerInfo
from bluefog_lite.transport.nccl import NcclTransport, new_unique_id
from bluefog_lite.transport.threads import BackgroundThread

logger = logging.getLogger(__name__)


@dataclass
class _GroupState:
    obstacle: str | None
    has_warned: bool = False
    lock: threading.Lock = field(default_factory=threading.Lock)


class Gpus:
    """This rank's GPU, and the NCCL state of each group.

    Args:
        index: The index of this rank among the ranks of its host.
        obstacle: The obstacle that the ranks found when they joined. It applies to all groups.
        may_share: Whether NCCL has been told to allow several ranks on one GPU.

    Attributes:
        queues: The queue of each group that NCCL has connected, by the id of the group.
    """

    def __init__(self, index: int, obstacle: str | None, may_share: bool = False) -> None:
        self.index = index
        self.are_present = torch.cuda.device_count() > 0
        self.queues: dict[str, GpuQueue] = {}
        self._first_obstacle = obstacle
        self._may_share = may_share
        self._states: dict[str, _GroupState] = {}

    @classmethod
    def from_peers(cls, rank: int, peers: Sequence[PeerInfo], may_share: bool) -> "Gpus":
        """Decide from the `gpu_info` and the host of every rank."""
        indices, taken, counts = [], {}, dict[str, int]()
        for peer, info in enumerate(peers):
            indices.append(index := counts.get(info["host"], 0))
            counts[info["host"]] = index + 1
            visible = info["gpus"] or [None]
            gpu = f"{info['host']} {visible[index % len(visible)]}"
            taken[peer] = {"gpu": gpu, "obstacle": info["gpu_obstacle"]}
        return cls(indices[rank], _obstacle_among(taken, may_share), may_share)

    def device(self) -> torch.device:
        count = torch.cuda.device_count()
        return torch.device("cuda", self.index % count) if count else torch.device("cpu")

    def obstacle(self, group: Group) -> str | None:
        return self._state_of(group).obstacle

    def queue_for(self, group: Group, device: torch.device, may_connect: bool) -> GpuQueue | None:
        """Return a group's queue, or None if it must use the host.

        Connecting takes all ranks of the group, so `may_connect` is False if only some call.
        """
        state = self._state_of(group)
        with state.lock:
            if may_connect and group.id not in self.queues and state.obstacle is None:
                state.obstacle = self._connect(group, device)
        if state.obstacle is not None and not state.has_warned:
            state.has_warned = True
            level = logging.DEBUG if group.rank else logging.WARNING
            logger.log(level, "CUDA tensors go through host memory, not NCCL: %s", state.obstacle)
        return self.queues.get(group.id)

    def close(self, graceful: bool) -> None:
        """Close all queues, in the same order on all ranks. If graceful, let their work finish."""
        queues = [queue for _, queue in sorted(self.queues.items())]
        for queue in queues if graceful else ():
            queue.drain()
        for queue in queues:
            queue.close(graceful)
            del self.queues[queue.group.id]

    def _state_of(self, group: Group) -> _GroupState:
        state = self._states.get(group.id)
        return state or self._states.setdefault(group.id, _GroupState(self._first_obstacle))

    def _connect(self, group: Group, device: torch.device) -> str | None:
        """Make the group's communicators and queue, or return the obstacle to that.

        There is one communicator for the whole group and, if the group spans machines, one for this
        machine. `members` lists the ranks of each. The first of those ranks makes its NCCL id.
        """
        rank, local = group.engine.rank, group.full_view.local
        members = [group.ranks, local] if len(local) < group.size else [group.ranks]
        own: dict[str, Any] = {"gpu": "", "obstacle": None}
        try:
            gpu = Gpu(device)
            own["gpu"] = f"{socket.gethostname()} {gpu.identity}"
            own["ids"] = [new_unique_id().hex() if ranks[0] == rank else "" for ranks in members]
        except Exception as error:
            reason = str(error).strip().partition("\n")[0]
            own["obstacle"] = f"cannot use CuPy ({type(error).__name__}: {reason})"
        texts = allgather_bytes(group, json.dumps(own).encode(), "to set up NCCL")
        peers = dict(zip(group.ranks, map(json.loads, texts), strict=True))
        if obstacle := _obstacle_among(peers, self._may_share):
            return obstacle

        def connect() -> list[NcclTransport]:
            ids = [bytes.fromhex(peers[ranks[0]]["ids"][i]) for i, ranks in enumerate(members)]
            gpu.adopt_thread()
            with gpu.working():
                pairs = zip(ids, members, strict=True)
                return [NcclTransport(each, ranks, rank, gpu.stream) for each, ranks in pairs]

        transports = _without_hanging(group, connect)
        self.queues[group.id] = GpuQueue(group, gpu, transports[0], transports[-1])
        return None


def gpu_info(is_disabled: bool, visible_devices: str | None) -> PeerInfo:
    """Return what this rank tells the others about its GPUs when it joins the job."""
    gpus, obstacle = _visible_gpus(visible_devices), None
    if is_disabled:
        obstacle = "has BLUEFOG_OPS_ON_CPU set"
    elif not gpus:
        obstacle = "has no GPU"
    elif importlib.util.find_spec("cupy") is None:
        obstacle = "has no CuPy (the extra [cuda12] or [cuda13])"
    return {"gpus": gpus, "gpu_obstacle": obstacle}


def _visible_gpus(listed: str | None) -> list[str]:
    """Name the GPUs, by UUID if possible, because SLURM may call each task's own GPU number 0."""
    cuda: Any = torch.cuda
    indices = range(cuda.device_count())
    try:
        uuids = cuda._raw_device_uuid_nvml() if indices else []
        return [uuids[cuda._get_nvml_device_index(index)] for index in indices]
    except (AttributeError, LookupError, OSError, RuntimeError, TypeError):
        return listed.split(",")[: len(indices)] if listed else list(map(str, indices))


def _obstacle_among(peers: Mapping[int, PeerInfo], may_share: bool) -> str | None:
    """Return the obstacle of these ranks, given each rank's "obstacle" and "gpu"."""
    for rank, info in peers.items():
        if info["obstacle"] is not None:
            return f"rank {rank} {info['obstacle']}"
    first_user: dict[str, int] = {}
    for rank, info in peers.items():
        if (first := first_user.setdefault(info["gpu"], rank)) != rank and not may_share:
            return f"the ranks {first} and {rank} share a GPU"
    return None


def _without_hanging(group: Group, connect: Callable[[], Result]) -> Result:
    """Connect on another thread. NCCL waits for ever for a dead rank, and cannot be interrupted."""
    future: Future[Result] = Future()

    def run() -> None:
        try:
            future.set_result(connect())
        except Exception as error:
            future.set_exception(BluefogError(f"NCCL cannot connect the GPUs: {error}"))

    def dead() -> list[int]:
        return sorted(group.engine.dead_peers.intersection(group.ranks))

    BackgroundThread("nccl", run, future.set_exception).start()
    deadline = time.monotonic() + group.engine.timeout
    group.engine.progress.wait_until(
        lambda: future.done() or bool(dead()) or time.monotonic() > deadline, polled=True
    )
    if future.done():
        return future.result()
    if ranks := dead():
        raise PeerLostError(f"ranks {ranks} died while NCCL started", ranks)
    raise StallError("NCCL has not connected the GPUs in time. NCCL_DEBUG=INFO tells more.")
