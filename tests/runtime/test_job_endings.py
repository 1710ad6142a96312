"""How real jobs end. After a fault, a job must end within 10 s."""

import os
import re
import signal
import textwrap
import time

import psutil
import pytest

from tests.support import jobs
from tests.support.parts import under_stress

NETWORK = {"BLUEFOG_SHARED_MEMORY": "0"}
MPIEXEC = [jobs.BIN / "mpiexec", "-n", "2"]
GLOO, TLS = (jobs.bfrun(2, "--backend", name) for name in ("gloo", "tls"))
PRELUDE = """
import os, signal, sys, time, torch, bluefog_lite as bf
bf.init()
x = bf.neighbor_allreduce(torch.ones(500_000))
"""


def rank_script(source, python=jobs.warm_python):
    return python(PRELUDE + textwrap.dedent(source))


@pytest.fixture(autouse=True)
def warm_ranks_exit_in_full(monkeypatch):
    monkeypatch.setenv("TESTS_FULL_EXIT", "1")


@pytest.fixture(autouse=True)
def nothing_is_left_in_dev_shm():
    before = set(os.listdir("/dev/shm"))
    yield
    new, deadline = set(os.listdir("/dev/shm")) - before, time.monotonic() + 60
    new = {name for name in new if not name.startswith("sem.mp-")}  # Other tests' queues.
    while left := new & set(os.listdir("/dev/shm")):  # The other worker's files go away in time.
        assert time.monotonic() < deadline, left
        time.sleep(0.1)


@pytest.mark.parametrize(
    ("fault", "launcher", "variables", "code", "story"),
    [
        ("1 / 0", jobs.bfrun(2), {}, 1, "bfrun: rank 1 raised ZeroDivisionError"),
        ("1 / 0", MPIEXEC, NETWORK, 1, "rank 1 failed"),
        ("os._exit(0)", jobs.bfrun(2), NETWORK, 1, "rank 1 ended without shutting down"),
        ("os.kill(os.getpid(), 9)", TLS, NETWORK, 137, "rank 1 was killed by SIGKILL"),
        ("sys.exit(3)", jobs.bfrun(3), {}, 3, "rank 1 exited with code 3"),
        *under_stress(
            ("os.kill(os.getpid(), 9)", jobs.bfrun(2), {}, 137, "rank 1 was killed by SIGKILL"),
            ("sys.exit(0)", MPIEXEC, NETWORK, 1, "needs rank 1, which has left"),
        ),
    ],
)
def test_a_fault_ends_the_job_and_names_the_rank(fault, launcher, variables, code, story):
    script = rank_script(f"""
        if bf.rank() == 1:
            print("fault at", time.time(), flush=True)
            {fault}
        while True:
            x = bf.neighbor_allreduce(x)
    """)
    job = jobs.run([*launcher, *script], **variables)
    assert time.time() - float(re.search(r"fault at (\S+)", job.stdout)[1]) < 10
    assert job.returncode == code and story in job.stderr, job.stderr


def test_an_exception_on_its_way_through_shutdown_ends_the_job():
    script = rank_script("""
        try:
            time.sleep(600) if bf.rank() == 0 else 1 / 0
        finally:
            bf.shutdown()
    """)
    job = jobs.run([*jobs.bfrun(2), *script], timeout=40)
    assert job.returncode == 1 and "rank 1 raised ZeroDivisionError" in job.stderr


def test_a_frame_that_went_uncounted_does_not_hold_up_the_end():
    script = rank_script("""
        from bluefog_lite.runtime.state import current
        current().network.transport.sent -= bf.rank()
    """)
    job = jobs.run([*MPIEXEC, *script], timeout=40, **NETWORK)
    assert (job.returncode, job.stderr) == (0, "")


def test_a_rank_that_never_joins_ends_the_job():
    script = (
        "import os\nif os.environ['PMI_RANK'] == '0':\n    import bluefog_lite as bf; bf.init()"
    )
    job = jobs.run([*jobs.bfrun(2), *jobs.python(script)])  # bfrun inspects its own child.
    assert job.returncode == 1 and "rank 1 ended without calling bf.init()" in job.stderr


@pytest.mark.parametrize(
    ("launcher", "variables"),
    [(jobs.bfrun(2), {}), (TLS, NETWORK), *under_stress((GLOO, NETWORK), (MPIEXEC, NETWORK))],
)
def test_ranks_end_at_different_times_with_messages_in_flight(launcher, variables):
    script = rank_script("""
        bf.shutdown()
        bf.init()
        if os.fork() == 0:
            sys.exit()  # runs the exit handlers, which must leave the parent's job alone
        os.wait()
        for length in (5, 2_000_000):
            bf.neighbor_allreduce_nonblocking(torch.ones(length), name=f"only {bf.rank()}")
        bf.neighbor_allreduce_nonblocking(torch.ones(9_000_000), name="both, unfinished")
        last = bf.allreduce_nonblocking(x + bf.rank()) if bf.rank() else None
        if bf.rank() == 0:
            time.sleep(1.5)
            assert bf.allreduce(x).eq(1.5).all()
    """)
    job = jobs.run([*launcher, *script], **variables)
    assert (job.returncode, job.stdout, job.stderr) == (0, "", "")


@pytest.mark.parametrize(
    ("number", "launcher"),
    [
        (signal.SIGINT, jobs.bfrun(2, "--grace-period", "2")),
        (signal.SIGKILL, jobs.bfrun(2)),
        *under_stress((signal.SIGKILL, GLOO)),
    ],
)
def test_stopping_bfrun_leaves_no_process(number, launcher):
    source = """
        import subprocess
        subprocess.Popen(["sleep", "600"])
        if bf.rank() == 0:
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        bf.barrier()
        print("ready")
        time.sleep(600) if bf.rank() == 0 else bf.barrier()
    """
    job = jobs.start(
        [*launcher, *rank_script(source, jobs.python)]
    )  # They must descend from bfrun.
    assert job.stdout.readline() == "ready\n"
    family = job.children(recursive=True)
    job.send_signal(number)
    assert jobs.finish(job, timeout=20).returncode == (130 if number == signal.SIGINT else -9)

    def survivors():
        return [p for p in family if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]

    deadline = time.monotonic() + (0 if number == signal.SIGINT else 10)
    while survivors() and time.monotonic() < deadline:
        time.sleep(0.1)
    left = survivors()
    for process in left:
        process.kill()
    assert len(family) >= 6 and not left


def test_plain_python_is_one_rank_and_loads_neither_mpi_nor_matplotlib():
    jobs.succeed(
        jobs.python("""
            import sys, bluefog_lite as bf
            bf.topology.build("ring", 4)
            assert "torch" not in sys.modules
            import torch
            bf.init()
            for x in torch.randn(5), torch.randn(100_000):
                assert bf.neighbor_allreduce(x).equal(x) and bf.allreduce(x).equal(x)
                assert bf.pair_gossip(x, 0).equal(x) and len(bf.neighbor_allgather(x)) == 0
            assert (bf.rank(), bf.size()) == (0, 1)
            assert not {"mpi4py.MPI", "matplotlib"} & set(sys.modules)
        """)
    )
