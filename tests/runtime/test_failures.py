"""Jobs with on_failure="continue" whose real processes are killed, frozen or disconnected."""

import ctypes
import functools
import os
import runpy
import shutil
import signal
import socket
import threading
import time
from functools import partial

import pytest
import torch

import bluefog_lite as bf
from benchmarks import namespaces
from tests.support import jobs, parts
from tests.support.forked import Ranks

EXAMPLE = jobs.ROOT / "examples" / "survive_failures.py"
STEPS = 200
BY_NETWORK = {"BLUEFOG_SHARED_MEMORY": "0"}


def surviving(main, size, folder, **options):
    defaults = {"rendezvous": f"file://{folder}", "on_failure": "continue", "failure_timeout": 1}
    return Ranks(main, size, **defaults | options)


def die(number=signal.SIGKILL):
    os.kill(os.getpid(), number)


def run_the_example(victim=None, fault=None):
    def before_step(step):
        if (bf.rank(), step) == (victim, STEPS // 3):
            fault()

    return runpy.run_path(str(EXAMPLE))["train"](STEPS, before_step)[0], bf.live_ranks()


@functools.cache
def undisturbed():
    return bf.simulate(run_the_example, 4)[0][0]


def assert_finished(outcomes, live):
    assert outcomes == [(outcomes[0][0], live)] * len(live)
    assert abs(outcomes[0][0] - undisturbed()) <= 0.01 < 0.9 < undisturbed()


def assert_stopped(outcomes, words):
    for error in outcomes:
        assert isinstance(error, bf.PeerLostError) and words in str(error), outcomes


def consensus():
    bf.set_topology("ring")
    x = torch.full((300_000,), float(bf.rank()) ** 2, dtype=torch.float64)
    for t in range(45):
        handle = bf.neighbor_allreduce_nonblocking(x)
        if (bf.rank(), t) in ((0, 2), (3, 2)):
            die()
        x = bf.wait(handle)
        assert x.min() == x.max()
    return x[0].item(), bf.live_ranks(), bf.in_neighbor_ranks(), bf.size()


@pytest.mark.parametrize("variables", [{}, BY_NETWORK], ids=["shared-memory", "tls"])
def test_a_ring_that_loses_two_ranks_in_mid_transfer_reaches_consensus(tmp_path, variables):
    with surviving(consensus, 6, tmp_path, variables=variables, failure_timeout=30) as ranks:
        values, lives, neighbors, sizes = zip(*ranks.outcomes([1, 2, 4, 5], 25), strict=True)
    assert max(values) - min(values) < 1e-9 and 1 < values[0] < 25
    assert lives == ([1, 2, 4, 5],) * 4 and sizes == (6,) * 4
    assert neighbors == ([2, 5], [1, 4], [2, 5], [1, 4])


def average_large_tensors():
    x = bf.neighbor_allreduce(torch.ones(12_000_000))
    if bf.rank() in (1, 3):
        threading.Timer(0.1 * bf.rank(), die).start()
    while len(bf.live_ranks()) > 2:
        x = bf.neighbor_allreduce(x)
    return bf.live_ranks()


def test_survivors_shut_down_after_a_half_done_transfer(tmp_path):
    options = {"variables": BY_NETWORK, "failure_timeout": 30}
    with surviving(average_large_tensors, 4, tmp_path, **options) as ranks:
        assert ranks.outcomes([0, 2], 40) == [[0, 2]] * 2


def overwrite_after_an_interrupt(folder, name):
    """Rank 0 is interrupted while it waits, and rank 1 reads its tensor only afterwards."""
    x = torch.ones(500_000)
    for _ in range(3):  # A result lies in memory that peers can read, and the route gets ready.
        x = bf.neighbor_allreduce(x)
    if bf.rank() == 1:
        while not (folder / "overwritten").exists():
            time.sleep(0.01)
        return getattr(bf, name)(x).unique().tolist()
    signal.signal(signal.SIGALRM, lambda *_: die(signal.SIGINT))
    signal.setitimer(signal.ITIMER_REAL, 0.2)
    with pytest.raises(KeyboardInterrupt):
        getattr(bf, name)(x)
    x.fill_(999)
    (folder / "overwritten").touch()
    time.sleep(60)


@pytest.mark.parametrize("name", ["neighbor_allreduce", "neighbor_allgather"])
def test_the_input_of_an_interrupted_call_may_be_overwritten_at_once(tmp_path, name):
    with surviving(partial(overwrite_after_an_interrupt, tmp_path, name), 2, tmp_path) as ranks:
        assert ranks.outcomes([1]) == [[1.0]]


@pytest.mark.stress
def test_training_outlives_rank_0_with_a_store_of_its_own(tmp_path):
    url = f"tcp://127.0.0.1:{parts.free_port()}"
    store = jobs.start(jobs.warm(jobs.BIN / "bluefog", "store", url))
    try:
        assert url in store.stdout.readline()
        with surviving(partial(run_the_example, 0, die), 4, tmp_path, rendezvous=url) as ranks:
            assert_finished(ranks.outcomes([1, 2, 3]), [1, 2, 3])
    finally:
        store.send_signal(signal.SIGINT)
        assert jobs.finish(store, 10).returncode == 0


@pytest.mark.parametrize("variables", [{}, BY_NETWORK], ids=["shared-memory", "tls"])
def test_a_frozen_rank_is_left_behind_and_shut_out_when_it_wakes(tmp_path, variables):
    main = partial(run_the_example, 1, partial(die, signal.SIGSTOP))
    with surviving(main, 4, tmp_path, variables=variables) as ranks:
        assert_finished(ranks.outcomes([0, 2, 3]), [0, 2, 3])
        os.kill(ranks.processes[1].pid, signal.SIGCONT)
        assert_stopped(ranks.outcomes([1]), "shut out")


def on_its_host(cluster, rank):
    cluster.enter(cluster.hosts[rank])


def test_of_two_sides_of_a_cut_the_larger_goes_on(tmp_path):
    parts.require(namespaces.why_unavailable() or (not shutil.which("nft") and "no nftables"))
    with namespaces.cluster(4) as cluster:
        main = partial(
            run_the_example, 0, partial(cluster.cut, cluster.hosts[0], cluster.hosts[1:])
        )
        with surviving(main, 4, tmp_path, prepare=partial(on_its_host, cluster)) as ranks:
            assert_finished(ranks.outcomes([1, 2, 3]), [1, 2, 3])
            assert_stopped(ranks.outcomes([0]), "shut out")


def be_busy():
    if bf.rank() == 1:
        ctypes.PyDLL(None).sleep(3)  # it keeps the GIL
    return bf.allreduce(torch.ones(1), average=False).item()


def test_a_busy_rank_is_not_dead_and_a_quiet_job_leaves_nothing_behind(tmp_path):
    with surviving(be_busy, 3, tmp_path) as ranks:
        assert ranks.outcomes(range(3)) == [3, 3, 3]
    assert not list(tmp_path.iterdir())


def gossip_until_it_stops(freeze_store=None):
    if bf.rank() == 0 and freeze_store:
        freeze_store()
    for _ in range(20):
        time.sleep(0.08 if freeze_store else 0)  # In all, longer than the failure timeout.
        bf.barrier()
    if bf.rank() == 2:
        die()
    try:
        while True:
            bf.neighbor_allreduce(torch.ones(1))
    except bf.PeerLostError as error:
        with pytest.raises(bf.PeerLostError):
            bf.barrier()
        return error


def test_too_few_ranks_stop(tmp_path):
    with surviving(gossip_until_it_stops, 3, tmp_path, min_ranks=3) as ranks:
        assert_stopped(ranks.outcomes([0, 1]), "fewer than min_ranks=3")


def test_without_its_store_a_job_goes_on_until_the_next_failure(tmp_path):
    with parts.redis_server(tmp_path) as (port, server):
        url = f"redis://127.0.0.1:{port}"
        main = partial(gossip_until_it_stops, partial(os.kill, server.pid, signal.SIGSTOP))
        with surviving(main, 3, tmp_path, rendezvous=url) as ranks:
            assert_stopped(errors := ranks.outcomes([0, 1]), "the store redis://")
    assert all(2 in error.ranks for error in errors)


def test_what_cannot_survive_says_so(tmp_path):
    with socket.socket() as unserved:
        unserved.bind(("127.0.0.1", 0))
        url = "tcp://{}:{}".format(*unserved.getsockname())
        for options, words in [
            ({"backend": "mpi"}, "cannot run on MPI"),
            ({"min_ranks": 3}, "the job has 2 ranks"),
            ({"backend": "gloo"}, "cannot run on gloo"),
            ({"rendezvous": url, "timeout": 0.2}, f"{url}. It cannot be reached"),
        ]:
            with surviving(bf.size, 2, tmp_path, **options) as ranks:
                assert all(words in str(error) for error in ranks.outcomes([0, 1]))
    refused = jobs.run([*jobs.bfrun(2, "--on-failure", "continue", "--backend", "mpi"), "true"])
    assert refused.returncode == 2 and "runs on tls" in refused.stderr


EVERY_ENDING = (
    jobs.WITHOUT_NATIVE
    + """
import os, signal, sys, time, torch, bluefog_lite as bf
bf.init()
interrupted = int(bf.broadcast(torch.tensor(os.getpid()), 3))
endings = [
    lambda: 1 / 0,
    lambda: sys.exit(3),
    lambda: os.kill(os.getpid(), signal.SIGSTOP),
    lambda: signal.setitimer(signal.ITIMER_REAL, 0.1),
]
signal.signal(signal.SIGALRM, lambda *_: os.kill(os.getpid(), signal.SIGINT))
for turn, ending in enumerate(endings):
    while (bf.rank(), turn) == (4, 3) and os.path.exists(f"/proc/{interrupted}"):
        time.sleep(0.01)  # Otherwise the call of rank 3 could end before its signal comes.
    ending() if bf.rank() == turn else time.sleep(0.4)
    count = int(bf.allreduce(torch.ones(1), average=False))
    if bf.rank() == 4:
        print(count)
"""
)


def test_bfrun_sums_up_every_kind_of_loss_and_succeeds():
    flags = ["--on-failure", "continue", "--failure-timeout", "2"]
    job = jobs.run([*jobs.bfrun(5, *flags), *jobs.warm_python(EVERY_ENDING)], TESTS_FULL_EXIT="1")
    assert (job.returncode, job.stdout.split()) == (0, ["4", "3", "2", "1"]), job.stderr
    _, *lines = [line for line in job.stderr.splitlines() if line.startswith("bfrun: ")]
    causes = ["ZeroDivisionError", "it left", "silent for 2 s", "KeyboardInterrupt"]
    for rank, (line, cause) in enumerate(zip(lines[:-1], causes, strict=True)):
        assert f"rank {rank} was lost after" in line and cause in line, job.stderr
    assert lines[-1] == "bfrun: 1 of 5 ranks have finished"


def test_bfrun_fails_if_no_rank_finishes():
    script = "import bluefog_lite as bf; bf.init(); bf.rank() or 1 / 0; bf.barrier()"
    flags = ["--on-failure", "continue", "--min-ranks", "2"]
    job = jobs.run([*jobs.bfrun(2, *flags), *jobs.warm_python(script)])
    assert job.returncode == 1 and "rank 0 raised ZeroDivisionError" in job.stderr.splitlines()[-1]


def test_the_example_on_two_hosts_by_ssh(tmp_path):
    parts.require(namespaces.why_unavailable())
    with namespaces.cluster(2) as cluster:
        hosts = ",".join(f"{host}:2" for host in cluster.hosts)
        bfrun = jobs.bfrun(4, "--on-failure", "continue", "-H", hosts)
        command = cluster.on(cluster.hosts[0], [*bfrun, *jobs.warm(EXAMPLE, "--steps", "100")])
        job = jobs.run(command, cwd=tmp_path, PATH=f"{cluster.ssh.parent}:{os.environ['PATH']}")
    assert job.returncode == 0 and "the ranks [1, 3] reached 9" in job.stdout, job.stderr
    assert job.stderr.count("killed by SIGKILL") == 2
    assert (tmp_path / "survive_failures_plot.png").read_bytes().startswith(b"\x89PNG")


def test_a_short_chaos_run():
    chaos = jobs.warm(jobs.ROOT / "benchmarks" / "chaos.py", "--kills", "5", "--seed", "3")
    assert " 5 kills in 1 jobs |" in jobs.succeed(chaos, timeout=170)
