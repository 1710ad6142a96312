"""Every implementation of the quantizers against a plain description of the format."""

import itertools

import pytest
import torch

from bluefog_lite.compute import quantizer
from bluefog_lite.compute.mixing import Mixer
from bluefog_lite.compute.quantizer import Quantizer
from bluefog_lite.compute.scattered import Scattered
from tests.support.data import of_rank, same
from tests.support.quantizing import message_of, quantized

CPU = torch.device("cpu")
QUANTIZERS = [*map(Quantizer, (1, 2, 4, 8)), *(Quantizer(0, block) for block in (1, 7, 100, 700))]


@pytest.fixture(params=["torch", "portable", "avx2", "avx512"])
def implementation(request, monkeypatch):
    if request.param == "torch":
        monkeypatch.setattr(quantizer, "NATIVE", False)
        yield request.param
        return
    kernel = pytest.importorskip("bluefog_lite.compute._quantize")
    if request.param not in kernel.instruction_sets():
        pytest.skip(f"this processor has no {request.param}")
    kernel.use(request.param)
    yield request.param
    kernel.use(kernel.instruction_sets()[-1])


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
    for form, (x, other, reference) in itertools.product(QUANTIZERS, cases()):
        ends = [(scattered(each, device), reference.to(device, copy=True)) for each in (x, other)]
        messages = [form.encode(*end)[0] for end in ends]
        for message, values in zip(messages, (x, other), strict=True):
            expected = message_of(values, reference, form.bits, form.block)
            assert message.cpu().numpy().tobytes() == expected
        own, theirs = (quantized(each - reference, form.bits, form.block) for each in (x, other))
        form.apply(*ends[0], *messages, 0.3)
        form.apply(*ends[1], *reversed(messages), 0.3)
        same(torch.cat(ends[0][0].tensors).cpu(), x + (theirs - own) * 0.3)
        same(torch.cat(ends[1][0].tensors).cpu(), other - (theirs - own) * 0.3)
        for _, kept in ends:
            same(kept.cpu(), reference + (own + theirs) * 0.5)


def test_messages_and_results_have_the_same_bits_everywhere(implementation):
    check_quantizers(CPU)


@pytest.mark.parametrize(("bits", "error"), [(1, 0.62), (2, 0.36), (4, 0.12), (8, 0.01)])
def test_the_error_on_normal_values_is_near_that_of_the_best_uniform_quantizer(bits, error):
    values = of_rank(0, 8192).float()
    assert (quantized(values, bits) - values).norm() < error * values.norm()


def test_other_types_and_layouts(implementation):
    form, reference = Quantizer(2), of_rank(2, 300).float()
    for dtype in (torch.bfloat16, torch.float16, torch.float32, torch.float64):
        kept = reference.to(torch.promote_types(dtype, torch.float32), copy=True)
        matrix = of_rank(0, 20, 15).to(dtype).T
        values, x = matrix.flatten().to(kept.dtype), Scattered([matrix], Mixer())
        own, _ = form.encode(x, kept)
        nothing, _ = form.encode(Scattered([kept.clone()], Mixer()), kept)
        expected = values - quantized(values - kept, 2)
        form.apply(x, kept, own, nothing, 1.0)
        torch.testing.assert_close(matrix.flatten(), expected.to(dtype), atol=0.1, rtol=0.01)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_a_value_that_is_not_finite_is_reported_and_not_applied(implementation, bad):
    for form in QUANTIZERS:
        values, reference = of_rank(0, 600).float(), torch.zeros(600)
        clean, is_finite = form.encode(other := scattered(values), reference)
        assert is_finite is (None if implementation == "torch" else True)
        values[400] = bad
        message, is_finite = form.encode(scattered(values), reference)
        form.apply(other, reference, clean, message, 0.5)
        assert not is_finite and torch.cat([*other.tensors, reference]).isfinite().all()


def test_the_kernel_refuses_buffers_that_do_not_fit():
    pytest.importorskip("bluefog_lite.compute._quantize")
    form, x = Quantizer(1), scattered(torch.ones(300))
    message, _ = form.encode(x, reference := torch.zeros(300))
    with pytest.raises(ValueError, match="do not fit"):
        form.encode(x, torch.zeros(301))
    with pytest.raises(ValueError, match="wrong size"):
        form.apply(x, reference, message, message[:-1], 0.5)
