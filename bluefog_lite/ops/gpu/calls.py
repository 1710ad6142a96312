"""Chooses between NCCL and the host for a call, and sets NCCL up for the first that needs it."""

import json
import socket
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

import torch

from bluefog_lite.compute.gpu import Gpu
from bluefog_lite.engine.gpu_queue import GpuQueue, Launch
from bluefog_lite.engine.handle import Handle, Result
from bluefog_lite.engine.task import Task
from bluefog_lite.errors import BluefogError, PeerLostError, StallError
from bluefog_lite.ops.host_gather import allgather_bytes
from bluefog_lite.runtime.context import Call, Context
from bluefog_lite.runtime.gpus import obstacle_among
from bluefog_lite.transport.nccl import NcclTransport, new_unique_id
from bluefog_lite.transport.threads import BackgroundThread

_KEY = "on the GPU"


class GpuCall(Call):
    """NCCL needs one order, so these calls are counted together, whatever their names."""

    __slots__ = ("_blocking", "_suffix", "queue")

    def __init__(self, queue: GpuQueue, name: str, among: str, blocking: bool) -> None:
        super().__init__(among=f"{_KEY} {among}".rstrip())
        self.queue = queue
        self._blocking = blocking
        self._suffix = f" named {name}" if name else ""
        if among:
            # A pair must agree on its place among all ranks' calls. And if the pair's earlier calls
            # have been agreed, no circle of pairs can come to wait for each other.
            self._suffix += f" after {self.context.engine.counts.get(_KEY, 0)} other GPU calls"
            queue.launch_all()

    def run(
        self,
        agreement: Task,
        inputs: Sequence[torch.Tensor],
        launch: Launch,
        finish: Callable[..., Result],
    ) -> Handle[Result]:
        self.queue.check()
        agreement.description += self._suffix
        self.started = True
        return self.queue.start(self.key, agreement, inputs, launch, finish, self._blocking)


def call_for(tensor: Any, name: str | None, blocking: bool, among: str = "") -> Call:
    """A `GpuCall` if NCCL is to carry this tensor, or this list."""
    call = Call(name, among)
    gpus = call.context.gpus
    if not gpus.are_present or (device := cuda_device_of(tensor)) is None:
        return call
    with gpus.setting_up:
        if gpus.queue is None and gpus.obstacle is None and not among:  # it takes all ranks
            _set_up(call.context, device)
    if gpus.queue is None:
        gpus.tell_of_obstacle(call.context.rank)
        return call
    return GpuCall(gpus.queue, call.key.removesuffix(among).rstrip(), among, blocking)


def cuda_device_of(given: Any) -> torch.device | None:
    tensors = given if isinstance(given, list | tuple) else [given]
    return next((t.device for t in tensors if isinstance(t, torch.Tensor) and t.is_cuda), None)


def _set_up(context: Context, device: torch.device) -> None:
    """Every rank makes every call, so also one without peers in this round comes here."""
    near = context.machines.ranks_beside(context.rank)
    groups = [list(range(context.size)), near][: 1 + (len(near) < context.size)]
    card: dict[str, Any] = {"gpu": "", "obstacle": None}
    try:
        gpu = Gpu(device)
        card["gpu"] = f"{socket.gethostname()} {gpu.identity}"
        card["ids"] = [new_unique_id().hex() if g[0] == context.rank else "" for g in groups]
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        card["obstacle"] = f"cannot use CuPy ({type(error).__name__}: {reason})"
    cards = list(map(json.loads, allgather_bytes(json.dumps(card).encode(), "to set up NCCL")))
    gpus = context.gpus
    gpus.obstacle = obstacle_among([c["obstacle"] for c in cards], [c["gpu"] for c in cards])
    if gpus.obstacle is not None:
        return

    def connect() -> list[NcclTransport]:
        ids = [bytes.fromhex(cards[ranks[0]]["ids"][level]) for level, ranks in enumerate(groups)]
        gpu.adopt_thread()
        with gpu.working():
            pairs = zip(ids, groups, strict=True)
            return [NcclTransport(each, ranks, context.rank, gpu.stream) for each, ranks in pairs]

    transports = _without_hanging(context, connect)
    gpus.queue = GpuQueue(context.progress, gpu, transports[0], transports[-1])


def _without_hanging(context: Context, connect: Callable[[], Result]) -> Result:
    """NCCL would wait for ever for a rank that dies meanwhile, and cannot be interrupted."""
    future: Future[Result] = Future()

    def run() -> None:
        try:
            future.set_result(connect())
        except Exception as error:
            future.set_exception(BluefogError(f"NCCL cannot connect the GPUs: {error}"))

    BackgroundThread("nccl", run, future.set_exception).start()
    stalls = context.engine.stalls
    deadline = time.monotonic() + stalls.timeout
    context.progress.wait_until(
        lambda: future.done() or bool(stalls.lost) or time.monotonic() > deadline, polled=True
    )
    if future.done():
        return future.result()
    if stalls.lost:
        raise PeerLostError(f"ranks {sorted(stalls.lost)} died while NCCL started", stalls.lost)
    raise StallError("NCCL has not connected the GPUs in time. NCCL_DEBUG=INFO tells more.")
