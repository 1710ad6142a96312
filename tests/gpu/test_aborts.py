"""After NCCL fails, nothing is mixed and the call raises. A job may also go on without a rank."""

import contextlib
import logging
import threading
from unittest import mock

import pytest
import torch

import bluefog_lite as bf
from bluefog_lite.backends.nccl.queue import GpuQueue
from bluefog_lite.engine.wire.failure import Failure
from bluefog_lite.runtime.state import current
from tests.gpu import checks
from tests.gpu.stand_in.streams import here
from tests.gpu.stand_in.world import Killed, World, on_host, queue
from tests.support.data import close, mine, of_all, of_rank, raises_soon, same
from tests.support.groups import grid, inputs_of
from tests.support.training import TEXTBOOK, flat, network, sgd, train

GOES_ON = {"on_failure": "continue", "failure_timeout": 5}
IN_PLACE = {
    "average": bf.neighbor_allreduce_,
    "allreduce": bf.allreduce_,
    "broadcast": lambda x: bf.broadcast_(x, 0),
    "hierarchical": lambda x: x.copy_(bf.hierarchical_neighbor_allreduce(x)),
    "allgather": lambda x: x.copy_(bf.allgather(x)[:9]),
}
OPTIONS = [
    {},
    {"algorithm": "gradient_allreduce"},
    {"compression": "1bit"},
    {"compression": "bf16", "algorithm": "atc"},
    {"hierarchical": True},
]


@pytest.fixture
def world(monkeypatch):
    monkeypatch.setenv("BLUEFOG_NODES_PER_MACHINE", "2")
    with World() as made:
        yield made


def stall_the_next_transfer(world, error=None):
    """Hold up this rank's next transfer until it aborts. Return an event for the start of that."""
    own, has_begun = {queue().everyone._comm, queue().machine._comm}, threading.Event()

    def stall(communicator):
        if communicator in own:
            communicator._error, changed = error, communicator._clique.changed
            has_begun.set()
            with changed:
                changed.wait_for(lambda: communicator._state != "open", 20)

    world.before_transfer = stall
    return has_begun


def break_the_next_transfer(world):
    stall_the_next_transfer(world, "NCCL_ERROR_REMOTE_ERROR")


def die_in_a_transfer(world, start):
    """Agree to a call, launch it, and die before any byte has moved."""
    has_begun = stall_the_next_transfer(world)
    start()
    assert has_begun.wait(20)
    raise Killed


@pytest.mark.parametrize("name", IN_PLACE)
def test_an_aborted_call_raises_on_all_ranks_and_changes_nothing(world, name):
    def main():
        bf.set_topology("full")
        bf.allreduce(x := mine(9))
        if bf.rank() == 2:
            break_the_next_transfer(world)
        meeting.wait(20)
        for _ in range(2):
            with pytest.raises(bf.BluefogError, match="rank 2"):
                IN_PLACE[name](x)
            same(x, mine(9))

    meeting = threading.Barrier(4)
    world.run(main, 4)
    assert {each._state for each in world.communicators} == {"aborted"}


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_an_aborted_step_raises_and_mixes_nothing(world, options):
    def main():
        model = network(bf.rank())
        optimizer = bf.DistributedOptimizer(sgd(model, 0), model, broadcast=False, **options)
        train(model, optimizer, range(2), bf.rank())
        before = flat(model)
        bf.allreduce(before)
        meeting.wait(20)
        if bf.rank() == 1:
            break_the_next_transfer(world)
        meeting.wait(20)
        with pytest.raises(bf.BluefogError, match="rank 1"):
            train(model, optimizer, [2, 3], bf.rank())  # A step may run ahead of its transfer.
        same(flat(model), before)

    meeting = threading.Barrier(2)
    world.run(main, 2)


def test_a_transfer_that_never_ends_is_aborted_at_the_timeout(world):
    world.run(lambda: checks.an_abort_mixes_nothing(torch.device("cpu")), 2)
    assert {each._state for each in world.communicators} == {"aborted"}


def test_a_peers_silent_abort_cannot_pass_garbage_for_a_result(world):
    def main():
        bf.allreduce(x := mine(9))
        if bf.rank():
            die_in_a_transfer(world, lambda: bf.neighbor_allreduce_nonblocking(x))
        with pytest.raises(bf.BluefogError, match="rank 1"):
            bf.neighbor_allreduce_(x)
        same(x, mine(9))
        raise Killed

    world.run(main, 2)


@pytest.mark.parametrize("options", [*OPTIONS[:4], {**OPTIONS[1], "compression": "4bit"}], ids=str)
def test_a_step_that_runs_ahead_mixes_nothing_from_an_aborted_transfer(world, monkeypatch, options):
    """Rank 1 aborts while rank 0's stream waits. Rank 0's host hears of it only after the step."""

    def main():
        model = network(bf.rank())
        inner = sgd(model, 1 if options.get("algorithm") == "gradient_allreduce" else 0)
        optimizer = bf.DistributedOptimizer(inner, model, broadcast=False, **options, **TEXTBOOK)
        train(model, optimizer, range(2), bf.rank())
        bf.allreduce(before := flat(model))
        inner.state.clear()
        if bf.rank() == 1:
            stall_the_next_transfer(world)
        meeting.wait(20)
        own = queue()

        def abort_in_silence():
            here.on_wait_of_the_stream = bool
            meeting.wait(20)
            if bf.rank() == 1:
                own.fail(Failure.mismatch("rank 1 has aborted"))
                meeting.wait(20)
                raise Killed

        here.on_wait_of_the_stream = abort_in_silence
        with mock.patch.multiple(own, check=bool, _release_finished=bool):
            train(model, optimizer, [2], bf.rank())
        assert own.failure is None
        same(flat(model), before)
        meeting.wait(20)
        raise Killed

    monkeypatch.setenv("BLUEFOG_FUSION_THRESHOLD", "1")  # The last receipt stands for all buckets.
    meeting = threading.Barrier(2)
    world.run(main, 2)


@pytest.mark.parametrize("place", ["before_connecting", "in_a_call", "before_transfer"])
@pytest.mark.parametrize("settings", [{}, GOES_ON], ids=["abort", "continue"])
def test_if_nccl_does_not_start_all_ranks_learn_why_and_use_the_host(
    world, caplog, place, settings
):
    def fail(communicator):
        if communicator._rank == 1 and place == "before_transfer":
            communicator._error = "NCCL_ERROR_SYSTEM_ERROR: no route"
            with communicator._clique.changed:
                communicator._clique.changed.wait_for(lambda: communicator._state != "open", 20)
        elif communicator._rank == 1:
            communicator._caller = None
            communicator._state = "never made" if place == "before_connecting" else "open"
            raise RuntimeError("NCCL_ERROR_SYSTEM_ERROR: no route\nand more")

    def main():
        while bf.allreduce(on_host(torch.tensor(int(bf.nccl_built()))), average=False):
            close(bf.allreduce(mine(3)), of_all(3).mean(0))
        close(bf.neighbor_allreduce(mine(3)), of_all(3).mean(0))

    setattr(world, place, fail)
    world.run(main, 2, **settings)
    (line,) = [each for each in caplog.messages if "through host memory" in each]
    assert line.endswith("1 could not start NCCL (RuntimeError: NCCL_ERROR_SYSTEM_ERROR: no route)")


@pytest.mark.parametrize("place", ["before_connecting", "in_a_call"])
def test_nothing_is_aborted_while_a_thread_hangs_in_nccl(world, place):
    def hang(communicator):
        if communicator._rank == 0:
            assert has_raised.wait(20)

    def main():
        bf.init(timeout=0.6)
        close(bf.allreduce(mine(3)), of_all(3).mean(0))
        assert "NCCL has not connected" in current().gpus.obstacle(current().world)
        meeting.wait(20)
        assert all(each._state == "open" for each in world.communicators if each._rank == 0)
        meeting.wait(20)
        has_raised.set()
        bf.init(timeout=20)

    has_raised, meeting = threading.Event(), threading.Barrier(2)
    setattr(world, place, hang)
    world.run(main, 2)
    assert {each._state for each in world.communicators} == {"aborted"}


@pytest.mark.parametrize("name", [*IN_PLACE, "reduce_scatter"])
def test_running_out_of_memory_spoils_only_that_call(world, name):
    def main():
        bf.set_topology("full")
        bf.allreduce(x := mine(9))
        call = IN_PLACE.get(name, bf.reduce_scatter)
        with contextlib.ExitStack() as stack:
            if bf.rank() == 3:
                error = torch.OutOfMemoryError("CUDA out of memory")
                stack.enter_context(mock.patch.object(queue().gpu, "empty", side_effect=error))
            with pytest.raises(torch.OutOfMemoryError if bf.rank() == 3 else bf.MismatchError):
                call(x)
        same(x, mine(9))
        close(bf.allreduce(x), of_all(9).mean(0))

    world.run(main, 4)


def test_an_abort_in_one_group_leaves_the_others_working(world):
    def main():
        row, column = grid(2)
        for group in (row, column):
            bf.allreduce(mine(1), group=group)
        if bf.rank() == 0:
            queue(row).everyone.allreduce = lambda *_: 1 / 0
        with raises_soon(bf.BluefogError, "rank 0.*ZeroDivisionError", ranks=[0, 1]):
            bf.allreduce(mine(1), group=row)
        close(bf.allreduce(mine(3), group=column), inputs_of(column, 3).mean(0))

    world.run(main, 4)
    assert [each._state for each in world.communicators].count("aborted") == 2


@pytest.mark.parametrize("call", [bf.allreduce, bf.hierarchical_neighbor_allreduce])
def test_a_rank_that_gives_up_after_its_signal_cannot_shift_later_results(world, call):
    def main():
        bf.allreduce(mine(1))
        if bf.rank() == 0:
            bf.init(timeout=0.5)
            with pytest.raises(bf.StallError):
                call(mine(3))
            bf.init(timeout=20)
        bf.barrier()
        if bf.rank() == 1:
            with pytest.raises(bf.BluefogError, match="rank 0"):
                call(mine(3))
        bf.barrier()
        with pytest.raises(bf.BluefogError, match="aborted"):
            bf.allreduce(mine(3))

    world.run(main, 2)


def test_a_rank_that_is_interrupted_in_its_transfer_aborts(world):
    def main():
        bf.allreduce(mine(3))
        has_begun = stall_the_next_transfer(world) if bf.rank() == 0 else None
        meeting.wait(20)
        handle = bf.neighbor_allreduce_nonblocking(mine(3))
        if has_begun:
            assert has_begun.wait(20)
            with current().engine._matcher.lock:
                queue()._running[0].operation.abort(Failure.raised(0, KeyboardInterrupt()))
        with pytest.raises(bf.BluefogError, match="rank 0"):
            handle.wait()
        with raises_soon(bf.BluefogError, "aborted"):
            bf.neighbor_allreduce(mine(3))

    meeting = threading.Barrier(2)
    world.run(main, 2)


A, B, C = (of_rank(rank, 6) for rank in range(3))
WITHOUT_RANK_3 = {
    "neighbor_allreduce": [(2 * A + B) / 3, (A + B + C) / 3, (B + 2 * C) / 3],
    "neighbor_allgather": [B, torch.cat([A, C]), B],
    "allreduce": [(A + B + C) / 3] * 3,
    "allgather": [torch.cat([A, B, C])] * 3,
    "reduce_scatter": ((A + B + C) / 3).split(2),
    "hierarchical_neighbor_allreduce": [3 * (A + B) / 8 + C / 4] * 2 + [(A + B) / 4 + C / 2],
}


@pytest.mark.parametrize("name", WITHOUT_RANK_3)
def test_the_survivors_finish_a_call_as_on_the_host_and_connect_anew(world, name):
    def main():
        bf.set_topology("ring")
        bf.allreduce(x := mine(6))
        start = getattr(bf, f"{name}_nonblocking")
        if bf.rank() == 3:
            meeting.wait(20)
            die_in_a_transfer(world, lambda: start(x))
        handle = start(x)
        x.fill_(torch.nan)
        meeting.wait(20)
        close(handle.wait(), WITHOUT_RANK_3[name][bf.rank()])
        for call in (bf.allreduce, bf.allreduce, bf.neighbor_allreduce):
            close(call(mine(6)), (A + B + C) / 3)
        assert bf.nccl_built() and queue().failure is None and queue().everyone._comm._size == 3

    meeting = threading.Barrier(4)
    world.run(main, 4, **GOES_ON)
    assert len(world.streams) == 4  # A new stream would strand the memory of the old one.


def test_a_two_stage_mean_is_repeated_through_the_host(world):
    def main():
        model = network()
        optimizer = bf.DistributedOptimizer(sgd(model), model, compression="8bit", topology="full")
        train(model, optimizer, range(2), bf.rank())
        meeting.wait(20)
        if bf.rank() == 3:
            die_in_a_transfer(world, optimizer.start_gossip)
        train(model, optimizer, range(3), bf.rank())
        model.zero_grad()
        for _ in range(4):
            optimizer.step()
        assert (flat(model) - bf.allreduce(flat(model))).abs().max() < 1e-6

    meeting = threading.Barrier(4)
    world.run(main, 4, **GOES_ON)


def test_an_error_of_nccl_is_no_loss_and_three_in_a_row_lead_to_the_host(world, caplog):
    def main():
        for epoch, call in enumerate([bf.allreduce, bf.neighbor_allreduce, bf.allreduce]):
            close(bf.allreduce(mine(3)), of_all(3).mean(0))
            if bf.rank() == 1:
                break_the_next_transfer(world)
            meeting.wait(20)
            close(call(mine(3)), of_all(3).mean(0))
            while agreed_epoch() == epoch:
                pass
        close(bf.allreduce(mine(3)), of_all(3).mean(0))
        uses_nccl = bf.nccl_built()
        if bf.rank() == 0:
            current().world.membership.end_epoch(3)
        while agreed_epoch() == 3:
            pass
        for _ in range(2):
            close(bf.allreduce(mine(3)), of_all(3).mean(0))
        return bf.live_ranks(), uses_nccl, current().gpus._connection_of(current().world).epoch

    def agreed_epoch():
        epoch = torch.tensor(current().world.membership.recovery.epoch)
        return bf.allgather(on_host(epoch)).min().item()

    meeting = threading.Barrier(2)
    assert world.run(main, 2, **GOES_ON) == [([0, 1], False, 4)] * 2
    warnings = [each.getMessage() for each in caplog.records if each.levelno == logging.WARNING]
    assert len(warnings) == 4 and "rank 1 has had 3 errors" in warnings[-1]


def test_a_rank_that_dies_while_nccl_connects_holds_up_nobody(world, monkeypatch):
    def connect_unless_doomed(queue, connect=GpuQueue.connect):
        if bf.rank() == 2:
            raise Killed
        connect(queue)

    def main():
        for _ in range(2):
            close(bf.allreduce(mine(3)), (of_rank(0, 3) + of_rank(1, 3)) / 2)
        return queue().failure is None

    monkeypatch.setattr(GpuQueue, "connect", connect_unless_doomed)
    assert world.run(main, 3, **GOES_ON) == [True, True, None]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_training_stays_on_nccl_when_a_rank_dies_and_returns(world, options):
    def main():
        model = network()
        optimizer = bf.DistributedOptimizer(sgd(model), model, **options)
        while not returned_at or optimizer.steps_taken < returned_at[0] + 3:
            if (bf.rank(), optimizer.steps_taken, bf.joined_late()) == (1, 3, False):
                has_died.set()
                raise Killed
            if bf.joined_late():
                returned_at.append(optimizer.steps_taken)
            train(model, optimizer, [optimizer.steps_taken % 10])
        assert queue().failure is None and queue().everyone._comm._size == 3
        return flat(model), optimizer.steps_taken

    has_died, returned_at = threading.Event(), []
    results = world.run(main, 3, late=[(1, has_died)], secret="s" * 16, **GOES_ON)
    plain = network()
    train(plain, sgd(plain), [step % 10 for step in range(results[0][1])])
    for values, _ in results[:1] + results[2:]:  # With equal data, gossip changes nothing.
        close(values, flat(plain))
