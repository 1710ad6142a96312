"""Ways to pack a flat tensor into fewer bytes. They are plain torch, and run on any device."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import torch

_BLOCK = 256  # values that share a scale; with more, a few large ones would hold `Sign` back


class Compressor(ABC):
    """Subclass it, and give an instance as `compression=`. CHOCO makes up for what it loses."""

    gamma: float = 0.1
    """CHOCO's step toward the neighbors, up to 1. The more is lost, the smaller it must be."""

    @abstractmethod
    def compress(self, flat: torch.Tensor) -> list[torch.Tensor]:
        """The message: 1-D tensors on the same device, whose lengths may vary."""

    @abstractmethod
    def decompress(self, message: Sequence[torch.Tensor], like: torch.Tensor) -> torch.Tensor:
        """A new tensor like `like`. All ranks must get the same from one message."""


@dataclass
class Int8(Compressor):
    """A byte for each value, and a scale for each 256."""

    gamma: float = 1.0

    def compress(self, flat: torch.Tensor) -> list[torch.Tensor]:
        blocks = _in_blocks(flat)
        scales = (blocks.abs().amax(1) / 127).clamp_(min=torch.finfo(flat.dtype).tiny)
        return [(blocks / scales[:, None]).round_().to(torch.int8).view(-1)[: len(flat)], scales]

    def decompress(self, message: Sequence[torch.Tensor], like: torch.Tensor) -> torch.Tensor:
        return _scaled(message[0].to(like.dtype), message[1])


@dataclass
class TopK(Compressor):
    """The largest values, with their places."""

    fraction: float = 0.01
    gamma: float = 0.0  # which stands for one that suits the fraction

    def __post_init__(self) -> None:
        if not 0 < self.fraction <= 1:
            raise ValueError(f"topk's fraction must be above 0 and at most 1, not {self.fraction}")
        self.gamma = self.gamma or self.fraction

    def compress(self, flat: torch.Tensor) -> list[torch.Tensor]:
        places = (
            flat.abs().topk(math.ceil(round(self.fraction * len(flat), 6)), sorted=False).indices
        )
        return [flat[places], places.int() if len(flat) <= 2**31 else places]

    def decompress(self, message: Sequence[torch.Tensor], like: torch.Tensor) -> torch.Tensor:
        return torch.zeros_like(like).index_put_((message[1],), message[0])


@dataclass
class Sign(Compressor):
    """A bit for each value, and the mean magnitude of each 256."""

    gamma: float = 0.2

    def compress(self, flat: torch.Tensor) -> list[torch.Tensor]:
        blocks = _in_blocks(flat)
        counts = len(flat) - _BLOCK * torch.arange(len(blocks), device=flat.device)
        packed = ((blocks > 0).view(-1, 8) * _bits(flat.device)).sum(1, dtype=torch.uint8)
        return [packed[: -(-len(flat) // 8)], blocks.abs().sum(1) / counts.clamp_(max=_BLOCK)]

    def decompress(self, message: Sequence[torch.Tensor], like: torch.Tensor) -> torch.Tensor:
        is_positive = (message[0][:, None] & _bits(like.device)).bool().view(-1)[: len(like)]
        return _scaled(is_positive.to(like.dtype).mul_(2).sub_(1), message[1])


def choose_compression(given: object) -> Compressor | torch.dtype | None:
    """A type stands for the half-width exchange."""
    if given is None or isinstance(given, Compressor):
        if given is not None and not 0 < given.gamma <= 1:
            raise ValueError(
                f"a compressor's gamma must be above 0 and at most 1, not {given.gamma}"
            )
        return given
    if not isinstance(given, str):
        raise TypeError(f"compression must be a name or an instance of Compressor, not {given!r}")
    if match := re.fullmatch(r"topk(?::(\d*\.?\d+(?:e-\d+)?))?", given):
        return TopK(float(match[1] or 0.01))
    named: dict[str, Compressor | torch.dtype] = {"bf16": torch.bfloat16, "fp16": torch.float16}
    named |= {"int8": Int8(), "sign": Sign()}
    if given not in named:
        raise ValueError(f"compression must be one of {', '.join(named)}, topk:0.01, not {given!r}")
    return named[given]


def _in_blocks(flat: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.pad(flat, (0, -len(flat) % _BLOCK)).view(-1, _BLOCK)


def _scaled(values: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    return _in_blocks(values).mul_(scales[:, None]).view(-1)[: len(values)]


def _bits(device: torch.device) -> torch.Tensor:
    return torch.tensor([1 << bit for bit in range(8)], dtype=torch.uint8, device=device)
