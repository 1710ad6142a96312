import itertools

import pytest
import torch

from bluefog_lite.compute import mixing, scattered
from bluefog_lite.compute.buffer import bytes_of
from bluefog_lite.compute.mixing import Mixer, factors, mix_with_torch
from tests.compute.support import FLOATS, in_order


@pytest.fixture(params=["portable", "avx2", "avx512", "torch"])
def mixer(request, monkeypatch):
    if request.param == "torch":
        monkeypatch.setattr(mixing, "NATIVE", False)
        yield Mixer()
        return
    kernel = pytest.importorskip("bluefog_lite.compute._kernel")
    if request.param not in kernel.instruction_sets():
        pytest.skip(f"this processor has no {request.param}")
    kernel.use(request.param)
    yield Mixer(cores=3)
    kernel.use(kernel.instruction_sets()[-1])


def check(mixer, out, inputs, weights, bypass_cache=False):
    expected = in_order(inputs, *weights)
    mixer.mix(bytes_of(out), list(map(bytes_of, inputs)), weights, out.dtype, bypass_cache)
    torch.testing.assert_close(out, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", FLOATS)
def test_any_length_and_alignment_gives_the_same_bits(mixer, dtype):
    generator = torch.Generator().manual_seed(0)
    for length, shift, count in itertools.product(
        [0, 1, 15, 64, 257, 1031], [0, 1, 3], [1, 2, 3, 7]
    ):
        inputs = [torch.randn(length + i, generator=generator).to(dtype)[i:] for i in range(count)]
        for weights in ([1 / count] * count, torch.randn(count, generator=generator).tolist()):
            guarded = torch.full((shift + length + 70,), 7, dtype=dtype)
            check(mixer, guarded[shift:][:length], inputs, factors(weights), bypass_cache=count % 2)
            assert (guarded[:shift] == 7).all() and (guarded[shift + length :] == 7).all()
        check(mixer, inputs[-1], inputs, factors(weights))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_value_widens_and_rounds_as_in_torch(mixer, dtype):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    for weights in [(1.0, 0.0), (0.5, 0.5), (1.0, 1.0), (0.3, 1e-3), (2**-11, 2**-12)]:
        check(mixer, torch.empty_like(every), [every, every.roll(1)], (weights, 1.0))


def test_large_tensors_on_several_threads(mixer):
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        inputs = list(torch.randn(2, 5_000_001))
        check(mixer, out := torch.empty(5_000_001), inputs, factors([0.25, 0.75]), True)
        mixer.copy(bytes_of(out)[3:], bytes_of(inputs[0])[:-3])
        assert bytes_of(out)[3:].tobytes() == bytes_of(inputs[0])[:-3].tobytes()
    finally:
        torch.set_num_threads(threads)


def test_the_mean_of_equal_whole_numbers_is_exact(mixer):
    for count in range(1, 30):
        x, out = torch.arange(1000.0), torch.empty(1000)
        mixer.mix(bytes_of(out), [bytes_of(x)] * count, factors([1 / count] * count), x.dtype)
        assert out.equal(x)


def test_integers_are_summed_exactly():
    x, out = torch.tensor([2**61 + 1]), torch.tensor([0])
    mix_with_torch(bytes_of(out), [bytes_of(x)] * 3, ((1.0,) * 3, 1.0), x.dtype)
    assert out.item() == 3 * (2**61 + 1)


def test_the_kernel_refuses_buffers_of_unlike_length():
    pytest.importorskip("bluefog_lite.compute._kernel")
    out, short = torch.empty(4), torch.empty(3)
    with pytest.raises(ValueError, match="one length"):
        Mixer().mix(bytes_of(out), [bytes_of(short)], ((1.0,), 1.0), torch.float32)


@pytest.mark.parametrize("dtype", [*FLOATS, torch.complex64])
def test_gathering_finds_a_single_value_that_is_not_finite(mixer, dtype, monkeypatch):
    monkeypatch.setattr(scattered, "NATIVE", mixing.NATIVE)
    monkeypatch.setattr(scattered, "BYPASS_CACHE_FROM", 500)
    for length, bad in itertools.product([1, 33, 301], [torch.nan, torch.inf, -torch.inf]):
        tensors = [torch.full([n], -torch.finfo(dtype).max, dtype=dtype) for n in (3, length)]
        parts, out = scattered.Scattered(tensors, mixer), torch.empty(3 + length, dtype=dtype)
        assert parts.is_finite() and parts.gather(bytes_of(out)) and out.equal(torch.cat(tensors))
        for place in {0, length // 2, length - 1}:
            tensors[1][place] = bad
            assert not parts.is_finite() and not parts.gather(bytes_of(out))
            tensors[1][place] = 0


def test_adding_to_tensors_in_parts_equals_adding_at_once():
    values, change = torch.arange(100.0), torch.rand(100)
    x = scattered.Scattered([x.clone() for x in values.tensor_split([3, 3, 40, 41])], Mixer())
    if not x.is_native():
        pytest.skip("the kernel is not compiled")
    for start, stop in itertools.pairwise([0, 3, 20, 40, 77, 100]):
        x.add_part(x.part(4 * start, 4 * stop), [bytes_of(change[start:stop])], (0.5,))
    assert torch.cat(x.tensors).equal(values + 0.5 * change)
