"""A roll call gives up on a rank that has passed a call by, and never on one that is slow."""

import math

import pytest
import torch

import bluefog_lite as bf
from bluefog_lite.runtime.state import current


def attend(name="save", is_optional=False, patience=math.inf):
    return current().engine.roll_call.attend(name, "", patience, is_optional)


def idle(seconds):
    """Let the simulated time pass, while this rank answers its peers."""
    engine = current().engine
    end = engine.clock() + seconds
    engine.progress.wait_until(lambda: engine.clock() > end, polled=True)


@pytest.mark.parametrize("slow", [0, 2])
def test_a_slow_rank_is_waited_for(slow):
    def main():
        idle(1.5 * (bf.rank() == slow))
        return attend(), attend()

    assert bf.simulate(main, 3) == [(True, True)] * 3


@pytest.mark.parametrize("callers", [[0], [2], [0, 1], [1, 2]])
def test_ranks_that_wait_elsewhere_are_absent_and_no_trace_is_left(callers):
    def main():
        first = attend() if bf.rank() in callers else False
        return first, bf.allreduce(torch.tensor(float(bf.rank()))).item(), attend()

    assert bf.simulate(main, 3) == [(False, 1, True)] * 3


def test_a_rank_that_has_left_is_absent():
    assert bf.simulate(lambda: bf.rank() == 1 and attend(), 2) == [False, False]


def test_a_rank_with_a_higher_count_is_absent():
    def main():
        rank = bf.rank()
        current().engine.roll_call.counts = lambda is_asked: {"steps": rank}
        has_given_up = []
        current().engine.control.subscribe("done", lambda *_: has_given_up.append(True))
        if rank == 0:
            have_all_come = attend()
            current().engine.control.send(1, "done")
            return have_all_come
        current().engine.progress.wait_until(lambda: bool(has_given_up))

    assert bf.simulate(main, 2) == [False, None]


def test_a_rank_in_an_optional_call_may_still_come():
    def main():
        return bf.rank() == 0 and attend("export", is_optional=True), attend()

    assert bf.simulate(main, 2) == [(False, True)] * 2


def test_the_first_rank_to_claim_a_path_keeps_it():
    def main():
        roll_call = current().engine.roll_call
        for rank in (2, 0):
            if bf.rank() == rank:
                roll_call.claim("file")
            bf.barrier()
            idle(0.05)
        return roll_call.claimant("file"), roll_call.claimant("other")

    assert bf.simulate(main, 3) == [(2, None)] * 3
