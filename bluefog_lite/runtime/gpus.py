"""Which GPU is a rank's, and whether NCCL can connect them. Nothing here starts CUDA."""

import importlib.util
import logging
import threading
from typing import Any

import torch

from bluefog_lite.engine.gpu_queue import GpuQueue
from bluefog_lite.rendezvous.base import PeerInfo
from bluefog_lite.runtime import settings

logger = logging.getLogger(__name__)


class Gpus:
    """`obstacle` says why CUDA tensors go through the host, and is the same on all ranks."""

    def __init__(self, place: int, obstacle: str | None) -> None:
        self.place = place  # among the ranks of this host
        self.obstacle = obstacle
        self.are_present = torch.cuda.device_count() > 0
        self.queue: GpuQueue | None = None  # from the first operation on a CUDA tensor
        self.setting_up = threading.Lock()
        self._has_told = False

    @classmethod
    def of(cls, rank: int, cards: list[PeerInfo]) -> "Gpus":
        places, taken, counts = [], [], dict[str, int]()
        for card in cards:
            places.append(place := counts.get(card["host"], 0))
            counts[card["host"]] = place + 1
            visible = card["gpus"] or [None]
            taken.append(f"{card['host']} {visible[place % len(visible)]}")
        return cls(places[rank], obstacle_among([card["gpu_obstacle"] for card in cards], taken))

    def device(self) -> torch.device:
        count = torch.cuda.device_count()
        return torch.device("cuda", self.place % count) if count else torch.device("cpu")

    def tell_of_obstacle(self, rank: int) -> None:
        if self.obstacle is not None and not self._has_told:
            self._has_told = True
            level = logging.DEBUG if rank else logging.WARNING
            logger.log(level, "CUDA tensors go through host memory, not NCCL: %s", self.obstacle)


def gpu_card() -> PeerInfo:
    gpus, obstacle = _visible_gpus(), None
    if settings.switch("BLUEFOG_OPS_ON_CPU", default=False):
        obstacle = "has BLUEFOG_OPS_ON_CPU set"
    elif not gpus:
        obstacle = "has no GPU"
    elif importlib.util.find_spec("cupy") is None:
        obstacle = "has no CuPy (the extra [cuda12] or [cuda13])"
    return {"gpus": gpus, "gpu_obstacle": obstacle}


def obstacle_among(obstacles: list[str | None], gpus: list[str]) -> str | None:
    """From each rank's own obstacle, and the GPU that it takes."""
    for rank, obstacle in enumerate(obstacles):
        if obstacle is not None:
            return f"rank {rank} {obstacle}"
    first: dict[str, int] = {}
    for rank, gpu in enumerate(gpus):
        if first.setdefault(gpu, rank) != rank and not _may_share():
            return f"the ranks {first[gpu]} and {rank} share a GPU"
    return None


def _may_share() -> bool:
    return settings.text("NCCL_MULTI_RANK_GPU_ENABLE") == "1"


def _visible_gpus() -> list[str]:
    """By UUID where that can be had, as SLURM may call each task's own GPU number 0."""
    cuda: Any = torch.cuda
    indices = range(cuda.device_count())
    try:
        uuids = cuda._raw_device_uuid_nvml() if indices else []
        return [uuids[cuda._get_nvml_device_index(index)] for index in indices]
    except (AttributeError, LookupError, OSError, RuntimeError, TypeError):
        listed = settings.text("CUDA_VISIBLE_DEVICES")
        return listed.split(",")[: len(indices)] if listed else list(map(str, indices))
