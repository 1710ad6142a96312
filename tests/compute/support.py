"""Checks of the kernels, which the tests on GPUs and under sanitizers run too."""

import itertools

import numpy as np
import torch

from bluefog_lite.compute.fixed_point import narrowed
from bluefog_lite.compute.mixing import Mixer
from bluefog_lite.compute.quantizer import Quantizer
from bluefog_lite.compute.scattered import Scattered
from tests.support.data import of_rank, same
from tests.support.quantizing import in_16_bits, message_of, quantized

CPU = torch.device("cpu")
QUANTIZERS = [*map(Quantizer, (1, 2, 4, 8)), *(Quantizer(0, block) for block in (1, 7, 100, 700))]
FLOATS = [torch.float32, torch.float64, torch.bfloat16, torch.float16]


def in_order(inputs, weights, divisor):
    """The definition, in NumPy: one rounding for each product and sum, and one to narrow."""
    wide = np.float64 if inputs[0].dtype == torch.float64 else np.float32
    with np.errstate(all="ignore"):
        terms = [
            x.double().numpy().astype(wide) * wide(w) for x, w in zip(inputs, weights, strict=True)
        ]
        return torch.from_numpy(sum(terms[1:], terms[0]) / wide(divisor)).to(inputs[0].dtype)


def cases():
    """Yield the values of two ranks and their reference."""
    for length in (1, 31, 256, 257, 2100):
        yield [of_rank(rank, length).float() for rank in range(3)]
    x, other, reference = (of_rank(rank, 600).float() for rank in range(3))
    yield [reference.clone(), reference + (torch.arange(600) == 300), reference]  # Zero blocks.
    yield [x.sign(), other.round(), 0 * reference]  # Ties, and negative zeros.
    yield [x * 1e-40, other * 1e-38, reference * 1e-41]  # Subnormal numbers.
    yield [x * 1e33, other * 1e-20, reference * 1e-20]


def scattered(values, device=CPU):
    parts = values.tensor_split([3, 3, 290])
    return Scattered([each.to(device, copy=True) for each in parts], Mixer())


def check_quantizers(device):
    dtypes = torch.float32, torch.int16
    for form, (x, other, reference), dtype in itertools.product(QUANTIZERS, cases(), dtypes):
        stored = narrowed(reference, dtype)
        if dtype == torch.int16:
            words, reference = in_16_bits(reference)
            same(stored, words)
        ends = [(scattered(each, device), stored.to(device, copy=True)) for each in (x, other)]
        messages = [form.encode(*end)[0] for end in ends]
        for message, values in zip(messages, (x, other), strict=True):
            expected = message_of(values, reference, form.bits, form.block)
            assert message.cpu().numpy().tobytes() == expected
        own, theirs = (quantized(each - reference, form.bits, form.block) for each in (x, other))
        form.apply(*ends[0], *messages, 0.3)
        form.apply(*ends[1], *reversed(messages), 0.3)
        same(torch.cat(ends[0][0].tensors).cpu(), x + (theirs - own) * 0.3)
        same(torch.cat(ends[1][0].tensors).cpu(), other - (theirs - own) * 0.3)
        moved = reference + (own + theirs) * 0.5
        for _, kept in ends:
            same(kept.cpu(), in_16_bits(moved)[0] if dtype == torch.int16 else moved)
