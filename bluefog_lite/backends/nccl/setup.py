"""Finds each rank's GPU, decides whether NCCL can be used, and connects a group when it is needed.

An *obstacle* is the reason that NCCL cannot be used, so that CUDA tensors go through the host. All
ranks of a group find the same obstacle. CUDA is not started before the first call on a CUDA tensor.

In a job that goes on after a rank is lost, the communicators last for one epoch. They are aborted
when the members change, and the first call of the next epoch makes new ones.
"""

import contextlib
import importlib.util
import logging
import os
import socket
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import torch

from bluefog_lite.backends.buckets import cuda_device_of
from bluefog_lite.backends.host.gathering import allgather_json
from bluefog_lite.backends.nccl.call import GpuCall
from bluefog_lite.backends.nccl.order import LaunchOrder, torch_uses_nccl
from bluefog_lite.backends.nccl.queue import GpuQueue, first_line_of
from bluefog_lite.compute.gpu import Gpu, kernels
from bluefog_lite.engine.wire.failure import Failure
from bluefog_lite.errors import PeerLostError
from bluefog_lite.group.group import Group
from bluefog_lite.rendezvous.protocol import PeerInfo
from bluefog_lite.transport.nccl import NcclTransport, nccl_version, new_unique_id

logger = logging.getLogger(__name__)

_MOST_ERRORS = 3  # After this many in a row with the same ranks, a job goes on without NCCL.
_VIEW_CHANGE = Failure.mismatch("the members of the job have changed")


class Gpus:
    """This rank's GPU, and the NCCL state of each group.

    Args:
        index: The index of this rank among the ranks of its host.
        obstacle: The obstacle that the ranks found when they joined. It applies to all groups.

    Attributes:
        own_obstacle: One that only this rank knows of, because it has joined late.
    """

    own_obstacle: str | None = None
    _has_given_up_overlap = False

    def __init__(self, index: int, obstacle: str | None) -> None:
        self.index = index
        self.are_present = torch.cuda.device_count() > 0
        self.first_obstacle = obstacle
        self.order = LaunchOrder()
        self._connections: dict[str, _Connection] = {}
        self._streams: dict[torch.device, Gpu] = {}

    @classmethod
    def from_peers(cls, rank: int, peers: Sequence[PeerInfo]) -> "Gpus":
        """Decide from the `gpu_info` and the host of every rank."""
        indices, taken, counts = [], {}, dict[str, int]()
        for peer, info in enumerate(peers):
            indices.append(index := counts.get(info["host"], 0))
            counts[info["host"]] = index + 1
            visible = info["gpus"] or [None]
            gpu = f"{info['nccl_host'] or info['host']} {visible[index % len(visible)]}"
            taken[peer] = {"gpu": gpu, "obstacle": info["gpu_obstacle"]}
        return cls(indices[rank], _obstacle_among(taken))

    def device(self) -> torch.device:
        count = torch.cuda.device_count()
        return torch.device("cuda", self.index % count) if count else torch.device("cpu")

    def are_in_use(self) -> bool:
        """Return whether any call has gone through NCCL."""
        return any(each.queue is not None for each in list(self._connections.values()))

    def obstacle(self, group: Group) -> str | None:
        connection = self._connections.get(group.id)
        return self.first_obstacle if connection is None else connection.obstacle

    def may_overlap(self, group: Group, tensors: list[torch.Tensor]) -> bool:
        """Return whether calls on some tensors may start within a forward or a backward pass.

        There, the ranks could start them in different orders among torch's own NCCL calls.
        """
        if self.obstacle(group) or not torch_uses_nccl() or cuda_device_of(tensors) is None:
            return True
        if not self._has_given_up_overlap and group.engine.rank == 0:
            logger.warning(
                "communication does not overlap with the training pass, because it could deadlock "
                'with torch\'s own use of NCCL. If torch sends little, give it the backend "gloo".'
            )
        self._has_given_up_overlap = True
        return False

    def stream_on(self, device: torch.device) -> Gpu:
        """Return the one stream of a device. torch caches memory for each stream, so it is kept."""
        queues = [each.queue for each in self._connections.values() if each.queue is not None]
        gpu = self._streams.get(device)
        if gpu is None or any(each.gpu is gpu and each.blocks_its_stream() for each in queues):
            gpu = self._streams[device] = Gpu(device)
        return gpu

    def queue_of(self, group: Group) -> GpuQueue | None:
        return self._connection_of(group).queue

    def begin(
        self, group: Group, device: torch.device, name: str | None, pair: str, blocking: bool
    ) -> GpuCall | None:
        """Begin a call on CUDA tensors, or return None if they must go through the host."""
        connection = self._connection_of(group)
        # Connecting takes all ranks of the group, so a pair cannot do it, nor do it again.
        cannot_connect = pair and (connection.queue is None or group.membership is not None)
        if self.first_obstacle is None and not (cannot_connect or group.is_alone):
            with connection.lock:
                while (call := GpuCall(group, name, pair, blocking)).epoch > connection.epoch:
                    connection.connect(device, call.epoch)
            if connection.queue is not None:
                call.use(connection.queue)
                return call
            if group.membership is not None:
                group.membership.recovery.use_up_count(call.key)
        connection.warn_of_obstacle()
        return None

    def close(self, graceful: bool) -> None:
        """Close all queues, in the same order on all ranks. If graceful, let their work finish."""
        found = [each for _, each in sorted(self._connections.items()) if each.queue is not None]
        queues = [each.queue for each in found if each.queue is not None]
        for queue in queues:
            if graceful:
                queue.drain()
            else:
                queue.fail(Failure.mismatch("this rank has failed"))
        for connection in found:
            connection.queue = None
        for queue in queues:
            queue.close()

    def _connection_of(self, group: Group) -> "_Connection":
        if (connection := self._connections.get(group.id)) is not None:
            return connection
        connection = _Connection(group, self)
        return self._connections.setdefault(group.id, connection)


class _Connection:
    """One group's use of NCCL over time.

    Attributes:
        epoch: The epoch for which the ranks have last tried to connect, or -1.
        queue: The queue of that epoch, unless they found an obstacle.
    """

    def __init__(self, group: Group, gpus: Gpus) -> None:
        self.obstacle, self.epoch, self._gpus = gpus.first_obstacle, -1, gpus
        self.queue: GpuQueue | None = None
        self.lock = threading.RLock()
        self._group, self._abort_message = group, f"abort NCCL {group.id}"
        self._warned_of: str | None = None
        self._errors: list[Sequence[int]] = []  # The live ranks at each of this rank's errors.
        self._last_error = ""
        self._failure: Failure | None = None  # A peer's may arrive before the queue has been made.
        control = group.engine.control
        control.on_tick.append(self._watch)
        control.on_disconnect.append(self._on_disconnect)
        control.on_view_change.append(self._on_view_change)
        control.subscribe(self._abort_message, lambda _, why: self._abort(Failure(**why)))

    def warn_of_obstacle(self) -> None:
        if self.obstacle not in (None, self._warned_of):
            self._warned_of = self.obstacle
            is_first_rank = self._group.rank == self._group.view.ranks[0]
            level = logging.WARNING if is_first_rank else logging.DEBUG
            logger.log(level, "CUDA tensors go through host memory, not NCCL: %s", self.obstacle)

    def connect(self, device: torch.device, epoch: int) -> None:
        """Make the queue of an epoch, or find the obstacle to that. All live ranks call this.

        There is one communicator for the whole group and, if the group spans machines, one for this
        machine. `members` lists the ranks of each. The first of those ranks makes its NCCL id.
        """
        group, rank, view = self._group, self._group.engine.rank, self._group.view_in(epoch)
        members = [view.job_ranks, view.local] if len(view.machines) > 1 else [view.job_ranks]
        own: dict[str, Any] = {"rank": rank, "gpu": "", "obstacle": self._gpus.own_obstacle}
        order = self._gpus.order
        for transfer in order.waiting():  # Connecting launches work too.
            order.wait_for_turn(transfer)
        try:
            gpu = self._gpus.stream_on(device)
            kernels.load("mix.cu", device)
            own["gpu"] = f"{_nccl_host() or socket.gethostname()} {gpu.identity}"
            own["ids"] = [new_unique_id().hex() if ranks[0] == rank else "" for ranks in members]
        except Exception as error:
            own["obstacle"] = f"cannot use CuPy ({first_line_of(error)})"
        if self._errors[-_MOST_ERRORS:] == [view.job_ranks] * _MOST_ERRORS:
            own["obstacle"] = f"has had {_MOST_ERRORS} errors of NCCL, the last: {self._last_error}"
        infos = allgather_json(group, own, "to set up NCCL")
        if self.epoch >= epoch:  # A callback has made a call meanwhile.
            return
        peers = {info["rank"]: info for info in infos}
        self.epoch, self.obstacle, self.queue = epoch, _obstacle_among(peers), None
        if self.obstacle is not None:
            return

        def connect() -> Iterator[NcclTransport]:
            for index, ranks in enumerate(members):
                unique_id = bytes.fromhex(peers[ranks[0]]["ids"][index])
                yield NcclTransport(unique_id, ranks, rank, gpu.stream)

        membership, on_error = group.membership, partial(self._on_error, epoch)
        queue = GpuQueue(group.engine, gpu, order, connect, on_error, membership is not None)
        self.queue = queue
        if membership is not None and membership.recovery.has_ended(epoch):
            queue.fail(_VIEW_CHANGE)
        elif self._failure is not None:
            queue.fail(self._failure)
        else:
            queue.connect()
        if membership is None:  # Otherwise a failure ends the epoch, and the ranks try again.
            self._agree_on_the_start(queue)

    def _agree_on_the_start(self, queue: GpuQueue) -> None:
        """Make it an obstacle on all ranks if NCCL has not started on any of them."""
        texts = allgather_json(self._group, queue.failure and queue.failure.text, "to start NCCL")
        if (text := next(filter(None, texts), None)) is not None:
            queue.fail(Failure.mismatch(text))
            self.obstacle, self.queue = text, None

    def _on_error(self, epoch: int, failure: Failure) -> None:
        """Have all ranks abort. If the job goes on, they start a new epoch for that."""
        group, engine = self._group, self._group.engine
        if epoch != self.epoch or self.queue is None or self.queue.failure is not None:
            return
        if group.membership is None:
            for peer in set(group.ranks) - {engine.rank}:
                engine.control.send(peer, self._abort_message, **asdict(failure))
            self._abort(failure)
        elif self.queue.fail(failure):
            logger.warning("rank %d connects NCCL anew: %s", engine.rank, failure.text)
            self._errors = [*self._errors[-_MOST_ERRORS:], group.view_in(epoch).job_ranks]
            self._last_error = failure.text
            group.membership.end_epoch(epoch)

    def _abort(self, failure: Failure) -> None:
        self._failure, queue = failure, self.queue
        if queue is not None and queue.fail(failure) and queue.is_connected:
            logger.error("rank %d aborts NCCL: %s", self._group.engine.rank, failure.text)

    def _watch(self) -> None:
        if self.queue is not None:
            self.queue.watch()

    def _on_disconnect(self, peer: int) -> None:
        if peer in self._group.ranks:
            self._on_error(0, Failure(PeerLostError.__name__, f"rank {peer} died.", (peer,)))

    def _on_view_change(self) -> None:
        if self.queue is not None:
            self.queue.fail(_VIEW_CHANGE)


def _nccl_host() -> str:
    """Return this rank's host for NCCL, if the user has made that differ from the real one.

    NCCL refuses two ranks on one GPU, unless it is told to allow that or takes them for two hosts.
    """
    with contextlib.suppress(ImportError):  # `connect` reports that.
        if os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE") == "1" and nccl_version() >= (2, 30, 3):
            return f"{socket.gethostname()} {os.getpid()} {threading.get_ident()}"
    return os.environ.get("NCCL_HOSTID", "")


def gpu_info(is_disabled: bool, visible_devices: str | None) -> PeerInfo:
    """Return what this rank tells the others about its GPUs when it joins the job."""
    gpus, obstacle = _visible_gpus(visible_devices), None
    if is_disabled:
        obstacle = "has BLUEFOG_OPS_ON_CPU set"
    elif not gpus:
        obstacle = "has no GPU"
    elif importlib.util.find_spec("cupy") is None:
        obstacle = "has no CuPy (the extra [cuda12] or [cuda13])"
    return {"gpus": gpus, "gpu_obstacle": obstacle, "nccl_host": _nccl_host()}


def _visible_gpus(listed: str | None) -> list[str]:
    """Name the GPUs, by UUID if possible, because SLURM may call each task's own GPU number 0."""
    cuda: Any = torch.cuda
    indices = range(cuda.device_count())
    try:
        uuids = cuda._raw_device_uuid_nvml() if indices else []
        return [uuids[cuda._get_nvml_device_index(index)] for index in indices]
    except (AttributeError, LookupError, OSError, RuntimeError, TypeError):
        return listed.split(",")[: len(indices)] if listed else list(map(str, indices))


def _obstacle_among(peers: Mapping[int, PeerInfo]) -> str | None:
    """Return the obstacle of these ranks, given each rank's "obstacle" and "gpu"."""
    for rank, info in peers.items():
        if info["obstacle"] is not None:
            return f"rank {rank} {info['obstacle']}"
    first_user: dict[str, int] = {}
    for rank, info in peers.items():
        if (first := first_user.setdefault(info["gpu"], rank)) != rank:
            return f"the ranks {first} and {rank} share a GPU"
    return None
