from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from bluefog_lite.compute.pool import Pool
from bluefog_lite.simulation.in_process import InProcessTransport, Network, Scheduler
from bluefog_lite.transport.shared_memory import HAS_RINGS, SharedMemoryTransport
from tests.support import jobs
from tests.transport.contract import CHECKS, End


@pytest.fixture(scope="module")
def real_job():
    return jobs.run([*jobs.bfrun(2), *jobs.warm("-m", "tests.transport.contract")])


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize(
    "transport", ["mpi", "gloo", "tls", "tls without a pool", "rings", "sockets"]
)
def test_between_processes(real_job, transport, check):
    assert real_job.stdout.count(f"{transport} {check.__name__}\n") == 2, real_job.stderr


@pytest.mark.parametrize("check", CHECKS)
def test_in_process(check):
    scheduler = Scheduler(2)
    network = Network(scheduler)

    def run(rank):
        scheduler.wait_for_turn(rank)
        try:
            check(End(InProcessTransport(network, rank), rank))
        finally:
            scheduler.pass_turn()

    scheduler.pass_turn()
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(run, range(2)))


def test_blocks_that_a_peer_has_freed_are_unmapped():
    reader, writer = ends = [SharedMemoryTransport(rank) for rank in range(2)]
    for end in ends:
        end.set_peers({rank: ends[rank].address for rank in range(2)}, False, 0)
    pool = Pool(writer.file)
    for _ in range(100):
        writer.send(0, writer.share(lent := pool.take(16 << 20)))
        reader.borrow(1, memoryview(reader.poll()[0][1]), len(lent.view))
        del lent
        pool.trim(0)
    assert len(reader._mappings) < 40
    for end in ends:
        end.close()


@pytest.mark.parametrize("rings", [False, HAS_RINGS])
@pytest.mark.parametrize("have_met", [False, True])
@pytest.mark.parametrize("sends_first", [False, True])
def test_shared_memory_reports_a_closed_peer_after_its_last_frame(rings, have_met, sends_first):
    ends = [SharedMemoryTransport(rank) for rank in range(2)]
    for end in ends:
        end.set_peers({rank: ends[rank].address for rank in range(2)}, rings, 0)
    for rank in range(2 * have_met):
        ends[rank].send(1 - rank, b"hello")
        assert ends[1 - rank].poll() == [(rank, b"hello")]
    ends[1].send(0, b"last words")
    ends[1].close()
    if sends_first:  # and so learns of the end before it has read
        ends[0].send(1, b"anyone there?")
    assert ends[0].poll() + ends[0].poll() == [(1, b"last words"), (1, None)]
    ends[0].send(1, b"too late")
    assert ends[0].poll() == []
    ends[0].close()


@pytest.mark.skipif(not HAS_RINGS, reason="the rings are not compiled")
def test_a_sleeper_wakes_although_another_thread_has_taken_its_wake_up_byte():
    """Otherwise it would sleep on, while the writer takes it for awake and sends no more bytes."""
    reader, writer = ends = [SharedMemoryTransport(rank) for rank in range(2)]
    for end in ends:
        end.set_peers({rank: ends[rank].address for rank in range(2)}, True, 0)
    writer.send(0, b"first")
    assert reader.poll() == [(1, b"first")]
    poller, events = reader._sleep_poller, []

    def poll_after_another_thread(_):
        writer.send(0, b"second")
        assert reader.poll() + reader.poll() == [(1, b"second")]
        events.extend(poller.poll(0))

    reader._sleep_poller = SimpleNamespace(poll=poll_after_another_thread)
    reader.sleep(1, 1)
    assert events
    for end in ends:
        end.close()
