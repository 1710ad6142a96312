"""Who drives the engine, and who holds a sender back."""

import contextlib
import functools
import itertools
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

import bluefog_lite as bf
from bluefog_lite.compute.mixing import Mixer
from bluefog_lite.compute.pool import Pool
from bluefog_lite.engine.engine import Engine
from bluefog_lite.engine.handle import Handle
from bluefog_lite.engine.task import Exchange, Task
from bluefog_lite.engine.wire.frames import OpKey
from bluefog_lite.engine.wire.link import CREDIT, WINDOW
from bluefog_lite.runtime.state import current
from bluefog_lite.transport.base import NullTransport, Router
from tests.support.data import LARGE, LENGTHS, close, mine, mixed, of_all, same
from tests.support.everywhere import everywhere, on_real_ranks
from tests.support.internals import matcher


@on_real_ranks
def test_operations_finish_while_the_caller_makes_no_call():
    x = mine(LARGE)
    handles = [bf.neighbor_allreduce_nonblocking_(x), bf.allreduce_nonblocking(mine(LARGE))]
    deadline = time.monotonic() + 30
    while matcher().active:
        assert time.monotonic() < deadline
        time.sleep(0.01)
    close(x, mixed(LARGE))
    close(bf.wait(handles[1]), of_all(LARGE).mean(0))


@on_real_ranks
def test_a_poll_does_not_overtake_the_thread_that_ends_the_operation():
    engine, is_ending = current().engine, threading.Event()
    retire, caller, key = matcher().retire, threading.current_thread(), OpKey(name="slow")

    def retire_slowly(operation):
        if threading.current_thread() is not caller and operation.op_id.key == key:
            is_ending.set()
            time.sleep(0.2)
        retire(operation)

    with mock.patch.object(matcher(), "retire", retire_slowly):
        ends = []
        task = Task("nothing", [Exchange()], finish=ends.copy, on_end=lambda: ends.append("end"))
        handle = Handle(engine.progress, engine.start(key, task))
        assert is_ending.wait(30)
        assert bf.poll(handle)
    assert bf.wait(handle) == ["end"]


@on_real_ranks
def test_several_threads_call_at_once():
    def work(seed):
        length = LENGTHS[seed % 2]
        x, expected = mine(length, seed=seed), mixed(length, seed=seed)
        for _ in range(20):
            result = bf.neighbor_allreduce(x, name=f"thread {seed}")
            assert torch.allclose(result, expected)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))


@pytest.mark.timeout(60)
@pytest.mark.parametrize("has_company", [False, True], ids=["leading", "following"])
def test_an_interrupt_anywhere_in_a_wait_stays_itself_and_leaves_no_lock(monkeypatch, has_company):
    monkeypatch.setattr("bluefog_lite.engine.progress.CHECK_EVERY", 1e-3)
    transport, is_asleep, is_over = NullTransport(), threading.Event(), threading.Event()
    progress = Engine(0, 1, Router(transport), Pool(), Mixer()).progress
    company = threading.Thread(target=progress.wait_until, args=[is_over.is_set], daemon=True)
    if has_company:  # it stays asleep in the transport, so that the other thread must follow
        transport.sleep = lambda *_: (is_asleep.set(), is_over.wait())
        company.start()
        is_asleep.wait()

    def wait_briefly():
        looks = itertools.count()
        progress.wait_until(lambda: next(looks) > 2)

    def interrupt(frame, event, _):
        """Python runs signal handlers as a function begins, and after a native call."""
        nonlocal events_left
        if event in ("call", "c_return") and (events_left := events_left - 1) == 0:
            raise KeyboardInterrupt

    for place in itertools.count(1):
        events_left = place
        with contextlib.suppress(KeyboardInterrupt):
            sys.setprofile(interrupt)
            wait_briefly()
            sys.setprofile(None)
        assert not progress._matcher.lock._is_owned()
        wait_briefly()
        if events_left > 0:
            break
    assert place > 10
    is_over.set()
    progress.stop()


@on_real_ranks
def test_a_forked_child_neither_changes_nor_loses_a_result():
    kept, dropped = (bf.neighbor_allreduce(mine(LARGE, seed=seed)) for seed in (0, 1))
    expected = dropped.numpy().copy()
    go, tell = os.pipe()
    if (child := os.fork()) == 0:
        try:
            kept.numpy()[:] = 0
            os.read(go, 1)
            with pytest.raises(bf.BluefogError, match="forked"):
                bf.barrier()
            os._exit(0 if (dropped.numpy() == expected).all() else 1)
        finally:
            os._exit(2)
    del dropped
    for seed in range(2, 6):
        bf.neighbor_allreduce(mine(LARGE, seed=seed))
    current().engine.pool.trim(0)
    os.write(tell, b"!")
    assert os.waitpid(child, 0)[1] == 0
    close(kept, mixed(LARGE))
    os.close(go)
    os.close(tell)


@pytest.mark.parametrize("length", [0, 1000, LARGE])
def test_a_rank_that_runs_ahead_waits(length):
    sent, x = [], torch.ones(length)
    most = max(1, CREDIT // max(x.nbytes, 512))

    def main():
        if bf.rank() == 0:
            for _ in range(most + 20):
                sent.append(
                    bf.neighbor_allreduce(x, self_weight=1, src_weights={}, dst_weights=[1])
                )
            return None
        never = bf.neighbor_allreduce_nonblocking(torch.ones(1), name="passes the time")
        for _ in range(100):
            bf.poll(never)
        ahead = len(sent)
        for _ in range(most + 20):
            same(bf.neighbor_allreduce(x, self_weight=1, src_weights={0: 1}, dst_weights=[]), 2 * x)
        return ahead

    assert bf.simulate(main, 2)[1] <= most


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_a_failure_in_mid_stream_restores_a_tensor_averaged_in_place(monkeypatch, error):
    monkeypatch.setenv("BLUEFOG_SHARED_MEMORY", "0")

    def main():
        x, mixer = mine(3_000_000), current().engine.mixer
        if bf.rank() == 1:
            bf.neighbor_allreduce_(x)
            return
        mix = mixer.mix

        def fail_after_the_first_piece(*arguments):
            mix(*arguments)
            raise error

        mixer.mix = fail_after_the_first_piece
        with pytest.raises(error):
            bf.neighbor_allreduce_(x)
        same(x, mine(3_000_000))

    bf.simulate(main, 2)


@functools.partial(everywhere, places=("tls",))
def test_a_pushed_payload_needs_no_receiver_but_stays_within_its_window():
    rank, peer, link = bf.rank(), bf.rank() ^ 1, matcher().links[bf.rank() ^ 1]
    sending = {"self_weight": 1, "src_weights": {}, "dst_weights": [peer]}
    receiving = {"self_weight": 0, "src_weights": {peer: 1}, "dst_weights": []}
    tensors = [torch.arange(WINDOW // 4 * share // 8, dtype=torch.float32) for share in (5, 11)]

    def settled_window():
        for _ in range(2):
            bf.pair_gossip(torch.ones(1), peer)
        return link._window

    before = settled_window()  # Earlier checks leave messages that no call ever takes.
    if rank == 0:
        bf.neighbor_allreduce(tensors[0], name="fits", **sending)  # The peer has not called yet.
        rest = bf.neighbor_allreduce_nonblocking(tensors[1], name="too much", **sending)
        time.sleep(0.2)
        assert not bf.poll(rest) and link._window == 0
    bf.barrier()
    if rank == 0:
        bf.wait(rest)
        bf.neighbor_allreduce(tensors[1], name="unwanted", **sending)
    elif rank == 1:
        same(bf.neighbor_allreduce(tensors[1] * 0, name="too much", **receiving), tensors[1])
        same(bf.neighbor_allreduce(tensors[0] * 0, name="fits", **receiving), tensors[0])
        bf.neighbor_allreduce(tensors[1], name="unwanted", **receiving | {"src_weights": {}})
    assert settled_window() == before
