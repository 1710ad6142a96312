"""The task of `time_to_loss.py`: a small transformer that predicts the next byte of Python source.

The text is Python's standard library, so nothing is downloaded. Every tenth file is held out.
"""

import functools
import math
import sysconfig
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

VOCABULARY, CONTEXT, WIDTH, HEADS, LAYERS = 128, 32, 128, 4, 2
BATCH = 4  # Sequences for each rank.
VALIDATION_SEQUENCES, WARMUP_STEPS = 768, 50


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_in = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.attention_out = nn.Linear(WIDTH, WIDTH, bias=False)
        self.up = nn.Linear(WIDTH, 4 * WIDTH, bias=False)
        self.down = nn.Linear(4 * WIDTH, WIDTH, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        heads = self.attention_in(normalized(x)).unflatten(-1, (3, HEADS, -1))
        mixed = functional.scaled_dot_product_attention(
            *heads.permute(2, 0, 3, 1, 4), is_causal=True
        )
        x = x + self.attention_out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(self.up(normalized(x)).relu())


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.places = nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        for embedding in (self.tokens, self.places):
            nn.init.normal_(embedding.weight, std=0.3)

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        """Return the mean loss, in nats for each byte."""
        x = self.blocks(self.tokens(text[:, :-1]) + self.places.weight)
        return functional.cross_entropy(
            self.head(normalized(x)).flatten(0, 1), text[:, 1:].flatten()
        )

    def halves(self) -> list[nn.Module]:
        """Return two modules of about equal size that hold all the parameters."""
        first, second = self.blocks[: LAYERS // 2], self.blocks[LAYERS // 2 :]
        return [
            nn.ModuleList([self.tokens, self.places, first]),
            nn.ModuleList([second, self.head]),
        ]


def normalized(x: torch.Tensor) -> torch.Tensor:
    return functional.layer_norm(x, (WIDTH,))


@functools.cache
def corpus(is_held_out: bool) -> torch.Tensor:
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    chosen = [file for index, file in enumerate(files) if (index % 10 == 0) == is_held_out]
    data = bytearray(b"".join(file.read_bytes() for file in chosen))
    return torch.frombuffer(data, dtype=torch.uint8).clamp(max=VOCABULARY - 1)


def batches(seed: int, size: int = BATCH, is_held_out: bool = False) -> Iterator[torch.Tensor]:
    text, generator = corpus(is_held_out), torch.Generator().manual_seed(seed)
    while True:
        starts = torch.randint(len(text) - CONTEXT, (size, 1), generator=generator)
        yield text[starts + torch.arange(CONTEXT + 1)].long()


@torch.no_grad()
def validation_loss(model: Transformer) -> float:
    text = next(batches(0, VALIDATION_SEQUENCES, is_held_out=True))
    return float(torch.stack([model(part) for part in text.split(32)]).mean())


def schedule(optimizer: torch.optim.Optimizer, steps: int) -> torch.optim.lr_scheduler.LRScheduler:
    """Warm up, and then follow a cosine to zero at the end of the run."""

    def factor(step: int) -> float:
        return min((step + 1) / WARMUP_STEPS, 0.5 + 0.5 * math.cos(math.pi * step / steps))

    return torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
