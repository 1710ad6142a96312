import threading

import pytest
import torch

import bluefog_lite as bf


def test_many_ranks_reach_the_exact_mean():
    def main():
        bf.set_topology("base2")
        x = torch.tensor(float(bf.rank()), dtype=torch.float64)
        for t in range(len(bf.load_schedule())):
            x = bf.neighbor_allreduce(x, round=t)
        return x.item()

    assert bf.simulate(main, 200) == pytest.approx([99.5] * 200, abs=1e-10)


def test_an_exception_surfaces_with_its_rank_and_leaves_no_thread():
    def main():
        if bf.rank() == 2:
            raise KeyError("the cause")
        bf.barrier()

    threads = threading.active_count()
    with pytest.raises(KeyError, match="the cause") as caught:
        bf.simulate(main, 5)
    assert "rank 2" in caught.value.__notes__[0]
    assert threading.active_count() == threads and not bf.is_initialized()


def test_bad_arguments():
    with pytest.raises(ValueError, match="n must be at least 1"):
        bf.simulate(bf.rank, 0)
    with pytest.raises(TypeError, match="fn"):
        bf.simulate(4, bf.rank)
