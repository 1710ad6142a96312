"""Runs each function of the rotating quantizer, for comparing its implementations."""

from unittest import mock

import torch

from bluefog_lite.compute import rotation
from bluefog_lite.compute.mixing import Mixer
from bluefog_lite.compute.rotation import Rotation, padded, row_bytes, words_of
from bluefog_lite.compute.scattered import Scattered
from tests.support.data import of_rank


def tensors_of(rank, device="cpu", dtype=torch.float32):
    shapes = [(256,), (0,), (), (20, 32), (7, 3), (300,), (9,), (40,), (5,)]
    x = [of_rank(rank, *shape, seed=seed).to(dtype) for seed, shape in enumerate(shapes)]
    x[3][2:17], x[5][:] = 0, 0
    x[6] *= 1e-38
    x[7] *= 1e25 if dtype.itemsize > 2 else 1
    x[8][0] = [1, torch.inf, torch.nan][rank]
    if dtype != torch.float32:
        x[4] = x[4].T
    return Scattered([each.to(device) for each in x], Mixer())


def results(device, bits, dtype):
    signs, found = Rotation(2**40 + bits), []
    for has_feedback in (False, True):
        x, others = tensors_of(0, device, dtype), [tensors_of(r, device, dtype) for r in (1, 2)]
        smaller = x.like([each * 0.3 for each in x.tensors])
        reference = words_of(smaller, only_finite=True) if has_feedback else None
        given_bits = bits if has_feedback else 8
        given = torch.stack([signs.encode(each, given_bits, reference) for each in (x, *others)])
        mean = given.new_empty(given.shape[1], row_bytes(bits))
        errors = padded(x) * 0.14 if has_feedback else None
        for rows in (slice(0, 3), slice(3, 3), slice(3, None)):
            part = errors[rows] if has_feedback else None
            signs.average(given[:, rows].contiguous(), mean[rows], 3, rows.start, part)
        if has_feedback:
            signs.apply(mean, given[0], x, reference)
            found += [reference, errors]
        else:
            signs.decode(mean, x)
        found += [given, mean, *x.tensors]
    return [each.cpu() for each in found]


def check_rotations(device):
    cases = [(bits, torch.float32) for bits in (1, 2, 4, 8)]
    for case in [*cases, (4, torch.bfloat16), (2, torch.float64)]:
        with mock.patch.object(rotation, "_has_kernels", lambda rows: False):
            expected = results("cpu", *case)
        with mock.patch.object(rotation.in_torch, "_hadamard", None):
            found = results(device, *case)
        torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
