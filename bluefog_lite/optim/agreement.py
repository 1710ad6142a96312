"""Checks that all ranks have the same: model and settings, or values."""

import hashlib
import itertools
import json
import zlib
from collections.abc import Sequence
from typing import Any

import torch

from bluefog_lite.engine.fusion import type_name
from bluefog_lite.errors import MismatchError
from bluefog_lite.ops.allgather import allgather
from bluefog_lite.ops.broadcast import broadcast_
from bluefog_lite.runtime.context import Context

_CHECKSUM_COLUMNS = 1024


def describe(name: str, tensor: torch.Tensor) -> str:
    return f"{name} ({type_name(tensor.dtype)}{list(tensor.shape)})"


def require_alike(function: str, context: Context, facts: list[str]) -> None:
    """Raises on all ranks, with the first fact in which some rank differs from rank 0."""
    text = json.dumps(facts).encode()
    digest = int.from_bytes(hashlib.blake2b(text, digest_size=7).digest())
    rows = allgather(torch.tensor([[digest, len(text)]], device="cpu")).tolist()
    summaries = dict(zip(context.members.ranks, rows, strict=True))
    rank, lowest = context.rank, context.members.ranks[0]
    odd = next((other for other, each in summaries.items() if each != summaries[lowest]), None)
    if odd is None:
        return

    def facts_of(root: int) -> Any:
        mine = bytearray(text if rank == root else summaries[root][1])
        broadcast_(torch.frombuffer(mine, dtype=torch.uint8), root)
        return json.loads(mine)

    pairs = itertools.zip_longest(facts_of(lowest), facts_of(odd), fillvalue="nothing more")
    first, second = next(pair for pair in pairs if pair[0] != pair[1])
    raise MismatchError(
        f"{function}: rank {lowest} has {first}, where rank {odd} has {second}. "
        "All ranks must have the same model and the same settings."
    )


def are_equal_everywhere(tensors: Sequence[torch.Tensor], name: str) -> bool:
    """Return whether all ranks' tensors, of float32 or a wider type, have the same checksum."""
    sums = []
    for tensor in tensors:
        # Row and column sums shrink the data a lot, on its own device, and still depend on order.
        words = tensor.contiguous().view(-1).view(torch.int32)
        whole = len(words) - len(words) % _CHECKSUM_COLUMNS
        table = words[:whole].view(-1, _CHECKSUM_COLUMNS)
        sums += [table.sum(axis, dtype=torch.int32) for axis in (0, 1) if whole] + [words[whole:]]
    joined = torch.cat([each.to(sums[0].device) for each in sums]).cpu()
    checksums = allgather(torch.tensor(zlib.crc32(joined.numpy().data), device="cpu"), name=name)
    return bool(checksums.min() == checksums.max())
