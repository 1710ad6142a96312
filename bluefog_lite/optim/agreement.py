"""Checks, once, that all ranks wrap the same model in the same way."""

import hashlib
import itertools
import json
from typing import Any

import torch

from bluefog_lite.engine.fusion import type_name
from bluefog_lite.errors import MismatchError
from bluefog_lite.ops.allgather import allgather
from bluefog_lite.ops.broadcast import broadcast_


def describe(name: str, tensor: torch.Tensor) -> str:
    return f"{name} ({type_name(tensor.dtype)}{list(tensor.shape)})"


def require_alike(function: str, rank: int, facts: list[str]) -> None:
    """Raises on all ranks, with the first fact in which some rank differs from rank 0."""
    text = json.dumps(facts).encode()
    digest = int.from_bytes(hashlib.blake2b(text, digest_size=7).digest())
    summaries = allgather(torch.tensor([[digest, len(text)]], device="cpu")).tolist()
    odd = next((other for other, each in enumerate(summaries) if each != summaries[0]), None)
    if odd is None:
        return

    def facts_of(root: int) -> Any:
        mine = bytearray(text if rank == root else summaries[root][1])
        broadcast_(torch.frombuffer(mine, dtype=torch.uint8), root)
        return json.loads(mine)

    pairs = itertools.zip_longest(facts_of(0), facts_of(odd), fillvalue="nothing more")
    first, second = next(pair for pair in pairs if pair[0] != pair[1])
    raise MismatchError(
        f"{function}: rank 0 has {first}, where rank {odd} has {second}. "
        "All ranks must have the same model and the same settings."
    )
