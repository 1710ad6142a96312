"""Times what the wrapper adds to a transformer's step on a GPU. `gpus.py` runs it.

With one GPU, two ranks that compute would take turns on it, and each would hide the other's pauses.
So rank 1 then only answers: it makes every call, but computes nothing. A copy within the GPU takes
the place of each transfer, as if the link were as fast as the GPU's memory.
"""

from collections.abc import Callable

import torch
from gpu_jobs import IS_REHEARSAL
from torch import nn

import bluefog_lite as bf
from bluefog_lite.compute.gpu import kernels
from bluefog_lite.compute.quantizer import HEADER_BYTES
from bluefog_lite.transport.nccl import NcclTransport

# GPT-2's smallest size, which has 124 million parameters.
VOCABULARY, WIDTH, LAYERS, CONTEXT, BATCH = (50_304, 768, 12, 1024, 16)
if IS_REHEARSAL:
    VOCABULARY, WIDTH, LAYERS, CONTEXT, BATCH = (100, 64, 1, 8, 2)
PLAIN = "No wrapper"
CASES = {
    "The default": {},
    "`atc`": {"algorithm": "atc"},
    "`gradient_allreduce`": {"algorithm": "gradient_allreduce"},
    "`gradient_allreduce` in 4 bits": {"algorithm": "gradient_allreduce", "compression": "4bit"},
    "1 bit": {"compression": "1bit"},
    "1 bit, `delay=1`": {"compression": "1bit", "delay": 1},
    "The default, on non-IID data": {"corrects": True},
    "1 bit, on non-IID data": {"compression": "1bit", "corrects": True},
}


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        options = {"dropout": 0, "activation": "gelu", "batch_first": True, "norm_first": True}
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, WIDTH // 64, 4 * WIDTH, **options)
            for _ in range(LAYERS)
        )
        self.mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        nn.init.normal_(self.tokens.weight, std=0.02)

    def forward(self, text: torch.Tensor | None) -> torch.Tensor:
        if text is None:
            return _NoWork.apply(*self.parameters())
        x = self.tokens(text[:, :-1]) + self.places.weight
        for layer in self.layers:
            x = layer(x, self.mask, is_causal=True)
        logits = nn.functional.layer_norm(x, (WIDTH,)) @ self.tokens.weight.T
        return nn.functional.cross_entropy(logits.flatten(0, 1), text[:, 1:].flatten())


class _NoWork(torch.autograd.Function):
    """Gives each parameter a gradient without launching a kernel."""

    @staticmethod
    def forward(context, *parameters: torch.Tensor) -> torch.Tensor:
        context.parameters = parameters
        return torch.zeros(())

    @staticmethod
    def backward(context, _: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(map(torch.empty_like, context.parameters))


def copy_in_place_of_transfers(only_answers: bool) -> None:
    """Give each receive buffer what this rank has sent. The rank that answers copies a header."""

    def exchange(_, sends, receives) -> None:
        for (_, sent), (_, inbox) in zip(sends, receives, strict=True):
            length = min(sent.numel(), inbox.numel(), HEADER_BYTES if only_answers else 1 << 62)
            inbox.flatten()[:length].copy_(sent.flatten()[:length])
            if not only_answers:
                inbox.flatten()[length:].zero_()

    def allreduce(_, out, tensor, average) -> None:
        if not only_answers:
            out.copy_(tensor).mul_(1 if average else 2)

    NcclTransport.exchange, NcclTransport.allreduce = exchange, allreduce
    if only_answers:
        kernels.launch = lambda *_: None


def _fix_the_drift_correction(
    optimizer: bf.DistributedOptimizer, is_on: bool, only_answers: bool
) -> None:
    """The ranks go on comparing their gradients, but the result is given."""
    statistics = optimizer._synchronizer.pipeline.corrections._statistics
    strength = property(lambda _: float(is_on), lambda *_: None)
    statistics.__class__ = type("Fixed", (type(statistics),), {"strength": strength})
    if only_answers:  # Its gradients are garbage.
        statistics.begin_step = bool


def stepper(device: torch.device, options: dict | None, only_answers: bool) -> Callable[[], None]:
    torch.manual_seed(0)
    with device:
        model = Transformer()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    if only_answers:
        optimizer.step = lambda closure=None: None
    if options is not None:
        options = dict(options)
        corrects = options.pop("corrects", False) and not only_answers
        optimizer = bf.DistributedOptimizer(optimizer, model, **options)
        _fix_the_drift_correction(optimizer, corrects, only_answers)
    text = None if only_answers else torch.randint(VOCABULARY, (BATCH, CONTEXT + 1), device=device)

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.bfloat16):
            loss = model(text)
        loss.backward()
        optimizer.step()

    return step


def steppers(device: torch.device, shares_a_gpu: bool) -> dict[str, Callable[[], None]]:
    only_answers = shares_a_gpu and bf.rank() == 1
    steps = {
        name: stepper(device, options, only_answers)
        for name, options in {PLAIN: None, **CASES}.items()
    }
    for step in steps.values():  # The links are set up through NCCL itself.
        step()
    if shares_a_gpu:
        copy_in_place_of_transfers(only_answers)
    for step in steps.values():
        for _ in range(16):  # The gradients are sampled more often in the first steps.
            step()
    return steps
