import gc
import os

import pytest
import torch

from bluefog_lite.compute.mixing import CacheBypassTuner
from bluefog_lite.compute.pool import Pool, SharedFile

MIB = 1 << 20


@pytest.fixture
def pool():
    return Pool(SharedFile())


def tensor(pool, nbytes):
    return pool.tensor((nbytes // 8, 2), torch.float32, nbytes)


def resident(pool):
    return os.fstat(pool.file.fd).st_blocks * 512


def test_a_block_comes_back_when_its_last_view_dies(pool):
    first = tensor(pool, MIB)
    address, view = first.data_ptr(), first[3]
    del first
    second = tensor(pool, MIB)
    assert second.data_ptr() != address
    del view
    assert tensor(pool, MIB).data_ptr() == address


def test_ever_new_sizes_keep_only_two_tensors_idle(pool):
    for size in range(10, 60, 3):
        tensor(pool, size * MIB)
        assert resident(pool) <= (2 * size * 1.07 + 16) * MIB
    pool.trim(0)
    assert resident(pool) == 0


def test_a_loop_over_several_sizes_settles_on_its_blocks(pool):
    def one_pass():
        for size in (40, 19, 33, 12, 1):
            staged, result = tensor(pool, size * MIB), tensor(pool, size * MIB)
            assert staged.data_ptr() != result.data_ptr()
            del staged, result
        return os.fstat(pool.file.fd).st_size  # it grows with every new block

    one_pass()
    assert one_pass() == one_pass() and resident(pool) <= (2 * 40 + 32) * MIB


def test_many_results_cost_no_descriptors(pool):
    before = len(os.listdir("/proc/self/fd"))
    kept = [tensor(pool, 128 << 10) for _ in range(300)]
    assert len(os.listdir("/proc/self/fd")) <= before
    assert len({each.data_ptr() for each in kept}) == 300


def test_a_result_outlives_its_pool():
    pool = Pool(SharedFile())
    result = tensor(pool, MIB).fill_(3)
    pool.close()
    del pool
    gc.collect()
    assert (result == 3).all()
    with pytest.raises(RuntimeError, match="not resizable"):
        result.resize_(MIB)


@pytest.mark.parametrize("faster", [False, True])
def test_the_faster_kind_of_store_is_found(faster):
    choice, chosen = CacheBypassTuner(), []
    for _ in range(3000):
        chosen.append(choice.bypass_cache(MIB))
        choice.record(MIB, 1.0 if chosen[-1] == faster else 2.0)
    assert chosen[1000:].count(faster) > 0.97 * 2000
