"""Makes the context of a real process: meets the other ranks, and chooses the transports."""

import logging
import os
import socket
import sys
from typing import TYPE_CHECKING

from bluefog_lite.compute.mixing import Mixer
from bluefog_lite.compute.pool import Pool
from bluefog_lite.engine.engine import Engine
from bluefog_lite.engine.frames import PROTOCOL_VERSION
from bluefog_lite.engine.progress import Progress
from bluefog_lite.errors import MismatchError
from bluefog_lite.runtime import launchers, settings
from bluefog_lite.runtime.context import Context
from bluefog_lite.runtime.job import Card, LoneJob, ProcessJob
from bluefog_lite.runtime.machines import Machines
from bluefog_lite.runtime.mpi_job import MpiJob
from bluefog_lite.transport import shared_memory
from bluefog_lite.transport.channels import HAS_RINGS
from bluefog_lite.transport.router import Router

if TYPE_CHECKING:
    from bluefog_lite.transport.shared_memory import SharedMemoryTransport

logger = logging.getLogger(__name__)

_SPIN_SECONDS = 1e-3
_CROWDED_SPIN_SECONDS = 100e-6  # when ranks share cores, the peer may be waiting for this one


def join_process(timeout: float) -> Context:
    ranks_per_machine = settings.integer("BLUEFOG_NODES_PER_MACHINE", least=1)
    share_memory = settings.switch("BLUEFOG_SHARED_MEMORY", default=True)
    size = launchers.launched_size()
    launchers.report("joining")
    if size is None or size == 1:
        engine = Engine(0, 1, Router(None), Pool(), Mixer(len(_my_cores())))
        return Context(LoneJob(), engine, Progress(engine), Machines([0]))

    job: ProcessJob = MpiJob(size, timeout)
    local = _listen_locally(job.rank) if share_memory else None
    card = {
        "protocol": PROTOCOL_VERSION,
        "host": socket.gethostname(),
        "ranks_per_machine": ranks_per_machine,
        "cores": _my_cores(),
        "reach": local and shared_memory.reach(),
        "address": local and local.address,
        "rings": HAS_RINGS,
    }
    cards = job.exchange_cards(card, timeout)
    _require_same(cards, "protocol", "protocol version", "Install one version on all machines.")
    _require_same(cards, "ranks_per_machine", "BLUEFOG_NODES_PER_MACHINE", "Set it alike on all.")

    cores = _share_of_cores(card, cards)
    near = {
        peer: other["address"]
        for peer, other in enumerate(cards)
        if local and peer != job.rank and other["reach"] == card["reach"]
    }
    if local and near:
        use_rings = all(cards[peer]["rings"] for peer in [job.rank, *near])
        local.introduce(near, use_rings, _SPIN_SECONDS if cores >= 1 else _CROWDED_SPIN_SECONDS)
    elif local:
        local.close()
        local = None
    router = Router(job.transport if len(near) < job.size - 1 else None, local, near)
    pool = Pool(local.file if local else None)
    engine = Engine(job.rank, job.size, router, pool, Mixer(max(1, int(cores))))
    logger.info("rank %d of %d: %d peers by shared memory", job.rank, job.size, len(near))
    machines = Machines([other["host"] for other in cards], ranks_per_machine)
    return Context(job, engine, Progress(engine), machines)


def _listen_locally(rank: int) -> "SharedMemoryTransport | None":
    if sys.platform != "linux":
        return None
    try:
        shared_memory.reach()
        return shared_memory.SharedMemoryTransport(rank)
    except (OSError, AttributeError) as error:
        logger.warning("rank %d cannot share memory (%s), and uses the network", rank, error)
        return None


def _my_cores() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def _share_of_cores(card: Card, cards: list[Card]) -> float:
    mine = set(card["cores"])
    users = sum(other["host"] == card["host"] and bool(mine & {*other["cores"]}) for other in cards)
    return len(mine) / users


def _require_same(cards: list[Card], field: str, title: str, cure: str) -> None:
    for rank, card in enumerate(cards):
        if card[field] != cards[0][field]:
            raise MismatchError(
                f"bf.init: the {title} is {cards[0][field]} on rank 0, "
                f"but {card[field]} on rank {rank}. {cure}"
            )
