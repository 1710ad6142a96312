"""Real processes in a job that goes on get the default mode's diagnoses, and hide no error."""

import contextlib
import logging.handlers
import time
from functools import partial

import pytest
import torch

import bluefog_lite as bf
from bluefog_lite.cli.launch.job_status import JobStatus
from bluefog_lite.runtime.state import current
from bluefog_lite.transport.gloo import GlooTransport
from tests.support.data import mine, next_operation_works
from tests.support.forked import Ranks
from tests.support.training import network, sgd, train

BY_NETWORK = {"BLUEFOG_SHARED_MEMORY": "0"}


def mismatch(words):
    """A diagnosis that is missed ends in a StallError."""
    return pytest.raises(bf.MismatchError, match=words)


def disagree_in_every_way(folder):
    rank, following = bf.rank(), (bf.rank() + 1) % 3
    bf.set_topology("full")
    with mismatch(r"called allreduce .*\[4\]"):
        bf.allreduce(torch.ones(4 if rank else 3))
    with mismatch(r"expects data from .* sent only to"):
        weights = {"self_weight": 0.5, "src_weights": {following: 0.5}, "dst_weights": [following]}
        bf.neighbor_allreduce(mine(3), **weights)
    next_operation_works()

    model = network()
    optimizer = bf.DistributedOptimizer(sgd(model), model)
    with mismatch(r"wait for each other.*save_checkpoint.*optimizer\.join\(\)"):
        train(model, optimizer, range(2 if rank else 3))
        bf.save_checkpoint(folder, model, optimizer)

    records = logging.handlers.BufferingHandler(100)
    logging.getLogger("bluefog_lite").addHandler(records)
    if rank < 2:  # and the last rank makes fewer calls
        bf.allreduce(torch.ones(1), name="the end")
    return bf.live_ranks(), [record.getMessage() for record in records.buffer]


def test_disagreements_are_diagnosed_and_an_early_end_is_no_loss(tmp_path):
    main = partial(disagree_in_every_way, tmp_path / "checkpoint")
    options = {"rendezvous": f"file://{tmp_path}", "on_failure": "continue", "timeout": 30}
    variables = BY_NETWORK | {"BLUEFOG_TIMELINE": str(tmp_path / "timeline")}
    with Ranks(main, 3, variables=variables, **options) as ranks:
        outcomes = ranks.outcomes(range(3), 100)
    assert not any(isinstance(outcome, Exception) for outcome in outcomes), outcomes
    live, messages = outcomes[0]
    assert live == [0, 1] and messages[-1].startswith("rank 2 finished early"), messages


def test_a_simulated_rank_that_finishes_early_keeps_its_result(caplog):
    def main():
        for _ in range(1 + bf.rank()):
            bf.barrier()
        return bf.live_ranks()

    assert bf.simulate(main, 2, faults=[]) == [[0, 1], [1]]
    assert "rank 0 finished early" in caplog.text and "lost" not in caplog.text


def verdict_after(*events_of_rank_0):
    verdict = JobStatus(2)
    for rank in range(2):
        verdict.record(rank, "initialized to continue")
    for rank, event in [*events_of_rank_0, (1, "leaving"), (1, "left"), (1, "exited 0")]:
        verdict.record(rank, event)
    return verdict


def test_bfrun_waits_for_a_rank_that_has_finished_early_and_says_so():
    for code, summary in [
        (0, ["rank 0 finished early, after 1.5 s", "2 of 2 ranks have finished"]),
        (3, ["rank 0 was lost after 1.5 s: it left", "1 of 2 ranks have finished"]),
    ]:
        verdict = verdict_after((0, "leaving"), (1, "left_early 0 1.5"), (0, "dropped"))
        assert not verdict.is_decided()
        verdict.record(0, f"exited {code}")
        assert verdict.is_decided() and verdict.culprit() is None
        assert all(map(str.startswith, verdict.summary(), summary))


@pytest.mark.parametrize("error", ["MismatchError", "StallError", "ZeroDivisionError"])
def test_bfrun_fails_if_ranks_disagreed_though_one_has_finished(error):
    verdict = verdict_after((0, f"raised {error}: why"), (1, "lost 0 story"), (0, "exited 1"))
    is_survived = error == "ZeroDivisionError"
    assert verdict.culprit() == (None if is_survived else (1, f"rank 0 raised {error}: why"))


def fail(*_):
    raise ZeroDivisionError("a bug")


def fail_on_the_progress_thread(runtime):
    runtime.engine.pool.trim = fail


def fail_on_a_gloo_thread(runtime):
    GlooTransport.report_arrival = fail


def fail_on_the_listening_thread(runtime):
    runtime.membership_service._detector.tick = fail


def fail_on_the_store_thread(runtime):
    runtime.world.membership._propose = fail


BREAKAGES = [
    ("progress", fail_on_the_progress_thread),
    ("membership", fail_on_the_listening_thread),
    ("membership", fail_on_the_store_thread),
]


def lose_a_thread(breakages):
    """Each rank but the last has a thread fail. The last one goes on for as long as it can."""
    bf.barrier()
    if bf.rank() == len(breakages):
        with contextlib.suppress(bf.MismatchError, bf.PeerLostError):
            while len(bf.live_ranks()) > 1:
                bf.barrier()
        with contextlib.suppress(bf.PeerLostError):
            live = bf.live_ranks()
            bf.shutdown()
        return live
    job, sabotage = breakages[bf.rank()]
    sabotage(current())
    words = f"rank {bf.rank()} cannot go on: its {job} thread failed with ZeroDivisionError"
    with pytest.raises(bf.BluefogError, match=words) as caught:
        while True:
            bf.barrier()
            time.sleep(0.01)
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    for call in (partial(bf.neighbor_allreduce, torch.ones(1)), bf.shutdown):
        with pytest.raises(bf.BluefogError, match=words):
            call()
    return "told"


def test_an_error_on_a_background_thread_reaches_the_user_and_the_others_go_on(tmp_path):
    options = {
        "rendezvous": f"file://{tmp_path}",
        "on_failure": "continue",
        "variables": BY_NETWORK,
    }
    with Ranks(partial(lose_a_thread, BREAKAGES), 4, **options) as ranks:
        assert ranks.outcomes(range(4), 100) == ["told"] * 3 + [[3]]


@pytest.mark.parametrize("breakage", [BREAKAGES[0], ("gloo", fail_on_a_gloo_thread)])
def test_an_error_on_a_background_thread_ends_a_job_in_the_default_mode(tmp_path, breakage):
    options = {"rendezvous": f"file://{tmp_path}", "backend": "gloo", "variables": BY_NETWORK}
    with Ranks(partial(lose_a_thread, [breakage]), 2, **options) as ranks:
        assert ranks.outcomes(range(2), 100) == ["told", [0, 1]]


def lose_the_gateway():
    bf.barrier()
    with pytest.raises(bf.BluefogError) as caught:
        bf.barrier()  # Rank 0's message for this one may be lost with its gateway.
        if bf.rank() == 0:
            current().network.transport._process.kill()
        while True:
            bf.barrier()
    with contextlib.suppress(bf.BluefogError):
        bf.shutdown()
    return str(caught.value)


def test_the_end_of_a_gateway_is_told_to_its_rank_and_to_the_peers(tmp_path):
    options = {"rendezvous": f"file://{tmp_path}", "failure_timeout": 1, "variables": BY_NETWORK}
    with Ranks(lose_the_gateway, 2, **options) as ranks:
        own, peers = ranks.outcomes(range(2))
    assert "its gateway process failed" in own and "it has been killed" in own
    assert "rank 0, which has been out of reach" in peers and ": connection refused" in peers
