"""Ranks that disagree get an error that explains it, and the next operation works."""

import contextlib
import functools
import signal
import threading
import time
import traceback
from unittest import mock

import pytest
import torch

import bluefog_lite as bf
from bluefog_lite.engine.task import Place
from bluefog_lite.engine.wire import frames
from bluefog_lite.runtime.state import current
from tests.support.data import (
    LARGE,
    LENGTHS,
    close,
    mine,
    mixed,
    next_operation_works,
    of_all,
    of_rank,
    raises_soon,
    same,
)
from tests.support.everywhere import everywhere, on_real_ranks, with_short_timers


@everywhere
def test_unlike_shapes_and_types():
    bf.set_topology("directed_ring")
    for odd, usual, text in [
        (torch.ones(3), torch.ones(4), r"\[3\].*\[4\]|\[4\].*\[3\]"),
        (torch.ones(2, 3), torch.ones(3, 2), r"\[2, 3\]"),
        (torch.ones(3), torch.ones(LARGE), str(LARGE)),
        (torch.ones(LARGE).double(), torch.ones(LARGE), "float64"),
    ]:
        with raises_soon(bf.MismatchError, f"rank {bf.rank()} called.*({text})", ranks=[0, 1]):
            bf.neighbor_allreduce(odd if bf.rank() == 0 else usual)
    with raises_soon(bf.MismatchError, "float32.*int32|int32.*float32", ranks=[0, 1]):
        bf.neighbor_allgather(torch.ones(3, dtype=torch.float32 if bf.rank() else torch.int32))
    next_operation_works()


@everywhere
@with_short_timers
def test_one_gathers_while_the_others_reduce():
    bf.set_topology("full")
    with raises_soon(bf.MismatchError, "called neighbor_allgather"):
        (bf.neighbor_allreduce if bf.rank() else bf.neighbor_allgather)(torch.ones(LARGE))
    with raises_soon(bf.MismatchError, "called barrier"):
        bf.allreduce(torch.ones(3)) if bf.rank() else bf.barrier()
    next_operation_works()


@everywhere
@with_short_timers
def test_a_source_that_sends_elsewhere():
    rank = bf.rank()
    for length, check in zip(LENGTHS, (True, False), strict=True):
        x = mine(length)
        text = (
            rf"rank {rank} expects data from rank {(rank - 1) % 4}, .* only to \[{(rank + 1) % 4}\]"
        )
        with raises_soon(ValueError, text):
            bf.neighbor_allreduce_(
                x,
                self_weight=0.5,
                src_weights={(rank - 1) % 4: 0.5},
                dst_weights=[(rank + 2) % 4],
                enable_topo_check=check,
            )
        same(x, mine(length))
    next_operation_works()


@everywhere
def test_an_unwanted_message_releases_its_sender():
    for length in LENGTHS:
        options = {"self_weight": 1, "src_weights": {}, "dst_weights": [(bf.rank() + 1) % 4]}
        same(bf.neighbor_allreduce(mine(length), **options), mine(length))
    next_operation_works()


@everywhere
def test_a_call_that_fails_on_one_rank_uses_up_its_count():
    bf.set_topology("ring")
    x = torch.ones(LARGE, dtype=torch.float32 if bf.rank() else torch.int32)
    error = bf.MismatchError if bf.rank() else TypeError
    with raises_soon(error, "cannot average a tensor of int32", ranks=[0, 1, 3]):
        bf.neighbor_allreduce(x)
    next_operation_works()


@everywhere
def test_an_error_in_a_collective_reaches_every_rank():
    for length in LENGTHS:
        with raises_soon(bf.MismatchError, rf"\[{length + 1}\]"):
            bf.allreduce(torch.ones(length + (bf.rank() == 2)))
    with raises_soon(bf.MismatchError, "the sum"):
        bf.allreduce(torch.ones(1), average=bf.rank() > 0)
    next_operation_works()


@pytest.mark.parametrize("size", [3, 6, 11])
def test_an_error_in_a_collective_reaches_any_number_of_ranks(size):
    def main():
        for culprit in range(size):
            with pytest.raises(bf.MismatchError, match=r"\[20001\]"):
                bf.allreduce(torch.ones(20_000 + (bf.rank() == culprit)))
        next_operation_works()

    bf.simulate(main, size)


@everywhere
@with_short_timers
def test_unlike_names_are_a_cycle():
    bf.set_topology("full")
    for length in LENGTHS:
        with raises_soon(bf.MismatchError, "wait for each other.*'odd one"):
            bf.neighbor_allreduce(
                mine(length), name=f"{'usual' if bf.rank() else 'odd one'} {length}"
            )
    next_operation_works()


@pytest.mark.parametrize("size", [2, 4, 6])
@pytest.mark.parametrize("slip", [["b", "a"], ["extra", "a", "b"]])
def test_after_one_slip_later_steps_never_mix_with_each_other(size, slip):
    def main():
        bf.set_topology("ring")
        failed = set()
        for step in range(6):
            for name in slip if step == 1 and bf.rank() == 0 else ["a", "b"]:
                x = torch.tensor(float(step))
                try:
                    same(bf.neighbor_allreduce(x, name=name), x)
                except bf.MismatchError:
                    failed.add(step)
        return failed

    assert set.union(*bf.simulate(main, size)) == {1}


@on_real_ranks
def test_an_interrupted_call_does_not_mislead_its_peer():
    def interrupt(_, frame):
        """Only within the call: before it, this rank would just have made one call fewer."""
        if not is_armed:
            return
        if any(each.f_code.co_name == "average" for each, _ in traceback.walk_stack(frame)):
            raise KeyboardInterrupt
        signal.setitimer(signal.ITIMER_REAL, 50e-6)

    signal.signal(signal.SIGINT, interrupt)  # which `init` then guards
    signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGINT))
    bf.init("full")
    for delay in (50e-6, 300e-6, 0.02):
        x = torch.ones(LARGE)
        for _ in range(4):
            x = bf.neighbor_allreduce(x)
        bf.barrier()
        is_armed = True
        with contextlib.suppress(KeyboardInterrupt, bf.MismatchError):
            if bf.rank() == 0:
                signal.setitimer(signal.ITIMER_REAL, 0.002 + delay)
                busy_until = time.perf_counter() + 0.0018
                while time.perf_counter() < busy_until:
                    pass
            else:
                time.sleep(0.1)
            same(bf.neighbor_allreduce(x, name=f"interrupted after {delay}"), torch.ones(LARGE))
        is_armed = False
        x.fill_(999)
    next_operation_works()


@functools.partial(everywhere, places=("mpi", "gloo", "tls"))
def test_data_that_overtakes_its_revocation_is_not_used():
    engine, sender, x = current().engine, bf.rank() & 2, torch.ones(LARGE)
    transport, held, control = engine.router.transport(sender), [], bytes([frames.CONTROL])
    poll = transport.poll

    def poll_with_late_control_messages():
        arrivals = []
        for arrival in poll():
            (held if held or arrival[1].startswith(control) else arrivals).append(arrival)
        while held and time.monotonic() > start + 1.5:
            arrivals.append(held.pop(0))
        return arrivals

    bf.barrier()
    start = time.monotonic()
    if bf.rank() == sender:
        with (
            mock.patch.object(engine.progress.stalls, "timeout", 0.2),
            contextlib.suppress(bf.StallError),
        ):
            bf.neighbor_allreduce(x, self_weight=1.0, src_weights={}, dst_weights=[sender + 1])
        x.fill_(999)
    else:
        with mock.patch.object(transport, "poll", poll_with_late_control_messages):
            time.sleep(1)
            with contextlib.suppress(bf.StallError):
                options = {"self_weight": 0.5, "src_weights": {sender: 0.5}, "dst_weights": []}
                same(bf.neighbor_allreduce(x, **options), torch.ones(LARGE))
            while held:
                time.sleep(0.01)
    next_operation_works()


@functools.partial(everywhere, places=("mpi", "gloo", "tls"))
def test_nothing_is_written_into_a_tensor_after_its_call_has_raised():
    x, drain = mine(LARGE), Place.drain

    def interrupted_drain(sink, mixer):
        if bf.rank() == 0:  # with the receives of the last step posted
            raise KeyboardInterrupt
        return drain(sink, mixer)

    interrupting = mock.patch.object(Place, "drain", interrupted_drain)
    expected = mine(LARGE)
    with interrupting, contextlib.suppress(KeyboardInterrupt, bf.MismatchError):
        bf.allreduce_(x)
        expected = of_all(LARGE).mean(0)
    next_operation_works()
    close(x, expected)


@everywhere
@with_short_timers
def test_a_cycle_through_all_ranks():
    with raises_soon(bf.MismatchError, "wait for each other(.*pair_gossip){4}"):
        bf.pair_gossip(mine(3), (bf.rank() + 1) % 4, name="round the ring")
    close(bf.pair_gossip(mine(3), bf.rank() ^ 2), (mine(3) + of_rank(bf.rank() ^ 2, 3)) / 2)


@on_real_ranks
@with_short_timers
def test_a_slow_rank_is_no_error():
    if bf.rank() == 1:
        time.sleep(0.6)
    next_operation_works()


@on_real_ranks
@with_short_timers
def test_a_call_that_another_thread_will_make_is_no_cycle():
    results = {}

    def call(name, delay=0):
        time.sleep(delay)
        results[name] = bf.neighbor_allreduce(mine(5), name=name)

    if bf.rank() == 0:
        thread = threading.Thread(target=call, args=["first", 0.5], daemon=True)
        thread.start()
        call("second")
        thread.join()
    else:
        call("first")
        call("second")
    close(results["first"], mixed(5))
    close(results["second"], mixed(5))


@on_real_ranks
def test_a_timeout_names_the_rank_and_takes_back_the_tensor():
    bf.init("full", timeout=0.5)
    with mock.patch.object(current().engine.progress.stalls, "timeout", 60):  # for a busy host
        x = bf.neighbor_allreduce(mine(LARGE))  # one that peers read in place
        bf.barrier()
    if bf.rank() == 3:
        time.sleep(2)
    if bf.rank() == 3 and current().engine.is_pushed_to([0]):  # Copies stay valid.
        close(bf.neighbor_allreduce(x), of_all(LARGE).mean(0))
    else:
        with pytest.raises(bf.StallError, match="for rank 3") as caught:
            bf.neighbor_allreduce(x)
        x.zero_()
        assert caught.value.ranks == [3] and isinstance(caught.value, TimeoutError)
    bf.init("full", timeout=60)
    next_operation_works()


def test_an_extra_call_says_that_the_peers_have_left():
    def main():
        for _ in range(3 if bf.rank() else 4):
            bf.neighbor_allreduce(torch.ones(1))

    with pytest.raises(
        bf.PeerLostError, match=r"rank 0 needs rank 1, .* left.*extra batch"
    ) as caught:
        bf.simulate(main, 2)
    assert caught.value.ranks == [1]


def test_a_long_wait_is_warned_of_once(caplog):
    def main():
        if bf.rank() == 1:  # busy with something that never ends, in simulated time
            handle = bf.neighbor_allreduce_nonblocking(torch.ones(1), name="other")
            for _ in range(62_000):
                bf.poll(handle)
        bf.barrier()

    bf.simulate(main, 2)
    warnings = [message for message in caplog.messages if message.startswith("barrier")]
    assert len(warnings) == 1 and "rank 0 has waited 60 s for rank 1" in warnings[0]
