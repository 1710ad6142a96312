"""Small collective operations by which the ranks compare their models, settings and values."""

import hashlib
import itertools
import json
import struct
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from bluefog_lite.api.broadcasting import broadcast_
from bluefog_lite.api.gathering import allgather
from bluefog_lite.api.reductions import allreduce
from bluefog_lite.backends.layout import type_name
from bluefog_lite.errors import MismatchError, PeerLostError
from bluefog_lite.group.group import Group

_CHECKSUM_COLUMNS = 1021  # With an even number, equal values could overflow to a sum of zero.
_DIGEST_CHUNK = 16 << 20  # So many bytes come from a GPU at a time.


def describe(name: str, tensor: torch.Tensor) -> str:
    """Return a tensor's name, dtype and shape, as a fact for `require_alike`."""
    return f"{name} ({type_name(tensor.dtype)}{list(tensor.shape)})"


def require_alike(function: str, group: Group, facts: list[str]) -> None:
    """If any rank's facts differ from the first rank's, raise on all ranks and name the fact.

    A fact is a short text, such as a setting or a tensor's shape. Only hashes are gathered at
    first. The texts themselves are sent only if the hashes differ.
    """
    text = json.dumps(facts).encode()
    hashed = int.from_bytes(hashlib.blake2b(text, digest_size=7).digest())
    summaries = gather_rows(group, [hashed, len(text)])
    rank, lowest = group.rank, group.view.ranks[0]
    odd = next((other for other, each in summaries.items() if each != summaries[lowest]), None)
    if odd is None:
        return

    def facts_of(root: int) -> Any:
        data = bytearray(text if rank == root else summaries[root][1])
        broadcast_(torch.frombuffer(data, dtype=torch.uint8), root, group=group)
        return json.loads(data)

    pairs = itertools.zip_longest(facts_of(lowest), facts_of(odd), fillvalue="nothing more")
    first, second = next(pair for pair in pairs if pair[0] != pair[1])
    raise MismatchError(
        f"{function}: rank {group.ranks[lowest]} has {first}, where rank {group.ranks[odd]} has "
        f"{second}. All ranks must have the same model and the same settings."
    )


def checksum(tensors: Iterable[torch.Tensor]) -> int:
    """Return a 32-bit checksum of the bits of some tensors."""
    sums = []
    for tensor in tensors:
        # Row and column sums shrink the data a lot, on its own device, and still depend on order.
        word = {1: torch.int8, 2: torch.int16}.get(tensor.element_size(), torch.int32)
        words = _flat(tensor).view(word)
        whole = len(words) - len(words) % _CHECKSUM_COLUMNS
        table = words[:whole].view(-1, _CHECKSUM_COLUMNS)
        sums += [table.sum(axis, dtype=word) for axis in (0, 1) if whole] + [words[whole:]]
    if not sums:
        return 0
    return zlib.crc32(torch.cat([each.to(sums[0].device) for each in sums]).cpu().numpy().data)


def digest(tensor: torch.Tensor) -> tuple[int, ...]:
    """Return 128 bits of the SHA-256 of a tensor's values, as two whole numbers.

    Unlike a `checksum`, it proves that two tensors are equal. It runs on the host, and is slower.
    """
    hashed = hashlib.sha256()
    for chunk in torch.split(_flat(tensor).view(torch.uint8), _DIGEST_CHUNK):
        hashed.update(chunk.cpu().numpy().data)
    return struct.unpack_from("<2q", hashed.digest())


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return dense.as_strided([dense.numel()], [1])  # One value may have any stride.


def gather_rows(group: Group, row: Sequence[int], name: str | None = None) -> dict[int, list[int]]:
    """Return every live rank's row of whole numbers, by its rank in the group."""
    own = torch.tensor([row], dtype=torch.int64, device="cpu")
    rows = allgather(own, name=name, group=group).tolist()
    return dict(zip(group.view.ranks, rows, strict=True))


def mean_of(group: Group, value: float, name: str | None = None) -> float:
    """Return the mean of a number over all live ranks."""
    own = torch.tensor(value, dtype=torch.float64, device="cpu")
    return allreduce(own, name=name, group=group).item()


def from_a_live_rank(group: Group, choose: Callable[[], int], take: Callable[[int], None]) -> None:
    """Call `take(root)` with the rank that `choose` returns, and retry if that rank is lost."""
    while True:
        root = choose()
        try:
            return take(root)
        except PeerLostError:
            if root in group.view.ranks:
                raise
