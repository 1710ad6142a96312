"""Inputs that any rank can compute for any other rank, and checks of the results."""

import contextlib
import functools
import math
import time

import numpy as np
import pytest
import torch

import bluefog_lite as bf

SMALL, LARGE = 37, 300_001  # A tensor that is sent inline, and one that takes several pieces.
LENGTHS = (SMALL, LARGE)


def of_rank(rank, *shape, dtype=torch.float64, seed=0):
    return _drawn(rank, shape, dtype, seed).clone()


@functools.lru_cache(maxsize=64)
def _drawn(rank, shape, dtype, seed):
    if math.prod(shape) > 10_000:  # NumPy draws doubles several times as fast as torch.
        generator = np.random.default_rng(1000 * seed + rank)
        values = 10 * generator.standard_normal(shape)
        if dtype.is_complex:
            values = values + 10j * generator.standard_normal(shape)
        return torch.from_numpy(values).to(dtype)
    generator = torch.Generator().manual_seed(1000 * seed + rank)
    wide = torch.complex128 if dtype.is_complex else torch.float64
    return (10 * torch.randn(shape, generator=generator, dtype=wide)).to(dtype)


def mine(*shape, **options):
    return of_rank(bf.rank(), *shape, **options)


def of_all(*shape, **options):
    return torch.stack([of_rank(rank, *shape, **options) for rank in range(bf.size())])


def my_row_of(matrix, stacked):
    """This rank's part of the dense product WX, computed in double precision."""
    wide = torch.complex128 if stacked.is_complex() else torch.float64
    row = torch.as_tensor(matrix)[bf.rank()].to(wide)
    return torch.tensordot(row, stacked.to(wide), 1).to(stacked.dtype)


def mixed(*shape, **options):
    """What a neighbor average of `mine(...)` must give under the topology in force."""
    return my_row_of(bf.load_schedule().matrix(), of_all(*shape, **options))


def close(actual, expected):
    if expected.dtype == torch.float64:
        if not (_alike(actual, expected) and (actual - expected).abs().le(1e-12).all()):
            torch.testing.assert_close(actual, expected, rtol=1e-12, atol=1e-12)
    elif not (_alike(actual, expected) and actual.equal(expected)):
        torch.testing.assert_close(actual, expected)


def same(actual, expected):
    if not (_alike(actual, expected) and actual.equal(expected)):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def _alike(*pair):
    """Return True for two dense tensors that differ at most in their values.

    `assert_close` is slow, so such tensors first get a quicker and stricter comparison.
    """
    return (
        all(type(x) is torch.Tensor and x.layout == torch.strided for x in pair)
        and len({(x.shape, x.dtype, x.device) for x in pair}) == 1
    )


@contextlib.contextmanager
def raises_soon(error, match, ranks=None):
    """Expect the block to raise long before the timeout, on `ranks` only or else on all ranks."""
    start = time.monotonic()
    if ranks is None or bf.rank() in ranks:
        with pytest.raises(error, match=match):
            yield
    else:
        yield
    assert time.monotonic() - start < 5


def next_operation_works():
    for length in LENGTHS:
        close(bf.neighbor_allreduce(mine(length, seed=99)), mixed(length, seed=99))
    close(bf.allreduce(mine(3)), of_all(3).mean(0))


def prefetched(iterable, depth):
    """Run ahead as a DataLoader with workers does."""
    waiting = []
    for each in iterable:
        waiting.append(each)
        if len(waiting) > depth:
            yield waiting.pop(0)
    yield from waiting
