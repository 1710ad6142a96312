"""Inputs that every rank can work out for every other, so that each can compute the truth."""

import contextlib
import functools
import time

import pytest
import torch

import bluefog_lite as bf

SMALL, LARGE = 37, 300_001  # elements: sent inline, and lent in several pieces
LENGTHS = (SMALL, LARGE)


def of_rank(rank, *shape, dtype=torch.float64, seed=0):
    return _drawn(rank, shape, dtype, seed).clone()


@functools.lru_cache(maxsize=64)
def _drawn(rank, shape, dtype, seed):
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
    tolerance = {"rtol": 1e-12, "atol": 1e-12} if expected.dtype == torch.float64 else {}
    torch.testing.assert_close(actual, expected, **tolerance)


def same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@contextlib.contextmanager
def raises_soon(error, match, ranks=None):
    """On these ranks (or all) the block raises, and not by the timeout. On the rest it does not."""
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
