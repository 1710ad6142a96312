"""The quantizer that rotates its blocks first."""

import pytest
import torch

from bluefog_lite.compute.fixed_point import widened
from bluefog_lite.compute.mixing import Mixer
from bluefog_lite.compute.rotation import Rotation, padded
from bluefog_lite.compute.scattered import Scattered
from tests.support.data import of_rank
from tests.support.rotating import check_rotations


def received(tensors, bits, seed=0):
    copies = Scattered([each.float().clone() for each in tensors], Mixer())
    Rotation(seed).decode(Rotation(seed).encode(copies, bits), copies)
    return copies.tensors


@pytest.mark.parametrize("name", ["portable", "avx2", "avx512"])
def test_c_gives_the_bits_of_torch(name):
    kernel = pytest.importorskip("bluefog_lite.compute.rotation._rotate")
    if name not in kernel.instruction_sets():
        pytest.skip(f"this processor has no {name}")
    kernel.use(name)
    try:
        check_rotations("cpu")
    finally:
        kernel.use(kernel.instruction_sets()[-1])


@pytest.mark.parametrize(("bits", "least"), [(2, 0.1188), (4, 0.01154), (8, 0.0000877)])
def test_heavy_tails_get_the_error_of_the_best_quantizer_for_normal_values(bits, least):
    """`least` is that quantizer's squared error, D. Without its bias, the error is D/(1 − D)."""
    values = of_rank(0, 50_000) ** 3
    (result,) = received([values], bits)
    assert (result - values).square().sum() < 1.1 * least / (1 - least) * values.square().sum()
    assert (result * values).sum() / values.square().sum() == pytest.approx(1, abs=1e-3)


def test_fresh_signs_average_the_error_away():
    values = of_rank(0, 1000) ** 3
    mean = sum(received([values], 2, seed)[0] for seed in range(200)) / 200
    assert (mean - values).norm() < 0.04 * values.norm()  # One message has an error of 0.37.


def test_a_tensor_is_not_drowned_by_its_neighbor_and_unused_rows_stay_zero():
    table = of_rank(0, 30, 48)
    table[1::2] = 0
    tensors = [of_rank(1, 100) * 1e30, of_rank(2, 100) * 1e-30, table, of_rank(3, 1)]
    results = received(tensors, 4)
    for result, values in zip(results, tensors, strict=True):
        assert (result - values).norm() < 0.12 * values.norm()
    assert not results[2][1::2].any()


def test_with_a_reference_what_is_left_always_shrinks():
    x = Scattered([(of_rank(0, 700) ** 5).float()], Mixer())
    reference, left = torch.zeros(768, dtype=torch.int16), padded(x).norm(dim=1)
    for seed in range(12):
        rows = Rotation(seed).encode(x, 1, reference)
        Rotation(seed).apply(rows, rows, x, reference)
        before, left = left, (padded(x) - widened(reference, 768).view(3, -1)).norm(dim=1)
        assert (left < 0.75 * before).all()
