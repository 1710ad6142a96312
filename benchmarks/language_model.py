"""The task of `time_to_loss.py`: a transformer that predicts the next byte of Python source.

The text is Python's standard library, so nothing is downloaded. Every tenth file is held out.
"""

import functools
import math
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import torch
from torch import nn
from torch.nn import functional

VOCABULARY, CONTEXT, HEADS = 128, 32, 4
BATCH = 4  # Sequences for each rank.
VALIDATION_SEQUENCES, WARMUP_STEPS = 1024, 50
# Without instructions for it, bfloat16 is over 20 times slower than float32.
HAS_BFLOAT16 = torch.cpu._is_avx512_bf16_supported()
BETAS, CLIP_NORM, WEIGHT_DECAY = (0.9, 0.99), 1.0, 0.01


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_in = nn.Linear(width, 3 * width, bias=False)
        self.attention_out = nn.Linear(width, width, bias=False)
        self.up = nn.Linear(width, 4 * width, bias=False)
        self.down = nn.Linear(4 * width, width, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        heads = self.attention_in(normalized(x)).float().unflatten(-1, (3, HEADS, -1))
        with torch.autocast("cpu", enabled=False):  # So short a context is quicker in float32.
            mixed = functional.scaled_dot_product_attention(
                *heads.permute(2, 0, 3, 1, 4), is_causal=True
            )
        x = x + self.attention_out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(self.up(normalized(x)).relu())


class Transformer(nn.Module):
    """It has 3.2 million float32 parameters by default, and multiplies in bfloat16 if it can."""

    def __init__(self, width: int = 256, layers: int = 4, autocast: bool = True) -> None:
        super().__init__()
        self.autocast = autocast and HAS_BFLOAT16
        self.tokens = nn.Embedding(VOCABULARY, width)
        self.places = nn.Embedding(CONTEXT, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(layers)))
        self.head = nn.Linear(width, VOCABULARY, bias=False)
        for embedding in (self.tokens, self.places):
            nn.init.normal_(embedding.weight, std=0.3)

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        """Return the mean loss, in nats for each byte."""
        with torch.autocast("cpu", torch.bfloat16, enabled=self.autocast):
            x = self.blocks(self.tokens(text[:, :-1]) + self.places.weight)
            logits = self.head(normalized(x))
        return functional.cross_entropy(logits.float().flatten(0, 1), text[:, 1:].flatten())

    def halves(self) -> list[nn.Module]:
        """Return two modules of about equal size that hold all the parameters."""
        middle = len(self.blocks) // 2
        return [
            nn.ModuleList([self.tokens, self.places, self.blocks[:middle]]),
            nn.ModuleList([self.blocks[middle:], self.head]),
        ]


def small_transformer() -> Transformer:
    """Return a model of 430,000 parameters, for benchmarks that need only short steps."""
    return Transformer(width=128, layers=2, autocast=False)


def normalized(x: torch.Tensor) -> torch.Tensor:
    return functional.layer_norm(x, x.shape[-1:])


def adamw(parameters, lr: float, betas: tuple[float, float] = BETAS) -> torch.optim.Optimizer:
    return torch.optim.AdamW(parameters, lr, betas, weight_decay=WEIGHT_DECAY, fused=True)


class MuonInFloat32(torch.optim.Muon):
    """Torch's Muon, which otherwise always orthogonalizes in bfloat16."""

    def step(self, closure=None):
        with mock.patch("torch.optim._muon._zeropower_via_newtonschulz", orthogonalized):
            return super().step(closure)


def orthogonalized(matrix: torch.Tensor, coefficients: tuple, steps: int, eps: float):
    """Return the result of Muon's Newton-Schulz iteration, with half of the arithmetic.

    Each step multiplies by a polynomial of the Gram matrix, so only their product is tracked.
    NumPy computes half of a matrix times its own transpose.
    """
    if len(matrix) > matrix.shape[1]:
        return orthogonalized(matrix.T, coefficients, steps, eps).T
    (a, b, c), start = coefficients, (matrix / matrix.norm().clamp(min=eps)).numpy()
    gram, product = start @ start.T, None
    for step in range(steps):
        factor = b * gram + c * (gram @ gram.T)
        factor.flat[:: len(factor) + 1] += a
        product = factor if product is None else factor @ product
        if step + 1 < steps:
            gram = gram @ (factor @ factor.T)
    return torch.from_numpy(product @ start)


def optimizers(
    model: Transformer, name: str, lr: float, is_only_timed: bool = False
) -> list[torch.optim.Optimizer]:
    """Return AdamW, or Muon for the blocks and AdamW for the rest, which then share one rate.

    If the loss does not matter, Muon leaves out its iteration, for which the padding stands.
    """
    if name == "adamw":
        return [adamw(model.parameters(), lr)]
    kind = torch.optim.Muon if HAS_BFLOAT16 or is_only_timed else MuonInFloat32
    options = {"adjust_lr_fn": "match_rms_adamw", "ns_steps": 0 if is_only_timed else 5}
    muon = kind(model.blocks.parameters(), lr, WEIGHT_DECAY, **options)
    return [muon, adamw([model.tokens.weight, model.places.weight, model.head.weight], lr)]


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
def validation_loss(model: Transformer, sequences: int = VALIDATION_SEQUENCES) -> float:
    text = next(batches(0, VALIDATION_SEQUENCES, is_held_out=True))[:sequences]
    return float(torch.stack([model(part) for part in text.split(32)]).mean())


def schedule(optimizer: torch.optim.Optimizer, steps: int) -> torch.optim.lr_scheduler.LRScheduler:
    """Warm up, and then follow a cosine to zero at the end of the run."""

    def factor(step: int) -> float:
        return min((step + 1) / WARMUP_STEPS, 0.5 + 0.5 * math.cos(math.pi * step / steps))

    return torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
