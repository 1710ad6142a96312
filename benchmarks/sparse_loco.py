"""SparseLoCo's outer step, written for this benchmark because no package has it.

With Δ as a rank's change in its local steps, e as its error and θ as the shared model:

    e ← βe + Δ,   q = Q(top-k(e)),   e ← e − q,   θ ← θ − α mean(q)

The top k are taken within each chunk of 64 × 64 values. Q keeps a value's sign, and one of its
chunk's two magnitudes. An index takes 7 bits in the Elias-Fano code, and the least possible is 6.4.
"""

from collections.abc import Iterable

import numpy as np
import torch
import torch.distributed as dist

CHUNK, KEPT, ERROR_DECAY = 4096, 128, 0.95
_LOW_BITS = 5
_BITMAP = KEPT + (CHUNK >> _LOW_BITS)


class SparseLoCo:
    def __init__(self, parameters: Iterable[torch.Tensor], rate: float) -> None:
        self._tiles = [_tiles(each.detach()) for each in parameters]
        self._rate, self._shared = rate, self._chunks()
        self._error = torch.zeros_like(self._shared)

    def _chunks(self) -> torch.Tensor:
        return torch.cat([each.reshape(-1, CHUNK) for each in self._tiles])

    def step(self) -> None:
        self._error.mul_(ERROR_DECAY).add_(self._shared - self._chunks())
        copies = encode(self._error).repeat(dist.get_world_size(), 1, 1)
        messages = torch.empty_like(copies)
        dist.all_to_all_single(messages, copies)  # This takes one hop, and gloo's allgather n − 1.
        for rank, message in enumerate(messages):
            indices, values = decode(message)
            self._shared.scatter_add_(1, indices, values * (-self._rate / len(messages)))
            if rank == dist.get_rank():
                self._error.scatter_add_(1, indices, -values)
        parts = self._shared.flatten().split([each.numel() for each in self._tiles])
        for tiles, part in zip(self._tiles, parts, strict=True):
            tiles.copy_(part.view(tiles.shape))


def _tiles(matrix: torch.Tensor) -> torch.Tensor:
    rows = min(len(matrix), 64)
    return matrix.unflatten(1, (-1, CHUNK // rows)).unflatten(0, (-1, rows)).transpose(1, 2)


def encode(chunks: torch.Tensor) -> torch.Tensor:
    """Return a row of 148 bytes for each chunk."""
    indices = chunks.abs().topk(KEPT, sorted=False).indices.sort().values
    values = chunks.gather(1, indices)
    sizes = values.abs()
    is_large = sizes > sizes.mean(1, keepdim=True)
    levels = [(sizes * each).sum(1) / each.sum(1).clamp(min=1) for each in (~is_large, is_large)]
    bitmap = torch.zeros(len(chunks), _BITMAP, dtype=torch.bool)
    bitmap.scatter_(1, (indices >> _LOW_BITS) + torch.arange(KEPT), True)
    low = [(indices >> bit & 1).bool() for bit in range(_LOW_BITS)]
    bits = np.packbits(torch.cat([bitmap, values < 0, is_large, *low], 1).numpy(), 1)
    return torch.cat([torch.stack(levels, 1).bfloat16().view(torch.uint8), torch.tensor(bits)], 1)


def decode(message: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the indices and the values."""
    levels = message[:, :4].contiguous().view(torch.bfloat16).float()
    bits = torch.from_numpy(np.unpackbits(message[:, 4:].numpy(), 1))
    is_negative, is_large, *low = bits[:, _BITMAP:].split(KEPT, 1)
    high = bits[:, :_BITMAP].nonzero()[:, 1].view(-1, KEPT) - torch.arange(KEPT)
    indices = (high << _LOW_BITS) + sum(each << bit for bit, each in enumerate(low))
    return indices, levels.gather(1, is_large.long()) * (1 - 2.0 * is_negative)
