"""Every implementation of the quantizers against a plain description of the format."""

import pytest
import torch

from bluefog_lite.compute import quantizer
from bluefog_lite.compute.mixing import Mixer
from bluefog_lite.compute.quantizer import Quantizer
from bluefog_lite.compute.scattered import Scattered
from tests.compute.support import CPU, QUANTIZERS, check_quantizers, scattered
from tests.support.data import of_rank
from tests.support.quantizing import quantized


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
