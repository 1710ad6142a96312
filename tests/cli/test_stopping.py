"""A signal to `bfrun` gives the ranks time to save, however they were started."""

import os
import signal
import sys
import time

import psutil
import pytest

from benchmarks import namespaces
from bluefog_lite.cli.launch.shim import KILL_AFTER_SECONDS
from tests.support import jobs, parts

LONGER_THAN_AFTER_A_FAILURE = KILL_AFTER_SECONDS + 1.5

# Rank 0 saves for so many seconds, rank 1 has no handler, and rank 2 ends well at once.
SAVE = """
import os, signal, sys, time
rank = int(os.environ.get("PMI_RANK") or os.environ["OMPI_COMM_WORLD_RANK"])
stop = []
for number in signal.SIGTERM, signal.SIGINT:
    signal.signal(number, signal.SIG_DFL if rank == 1 else lambda number, _: stop.append(number))
os.write(1, b"ready\\n")
while not stop:
    time.sleep(0.02)
time.sleep(0 if rank else float(sys.argv[1]))
os.write(1, b"saved %d after %d signal\\n" % (rank, len(stop)))
"""
SAVED = ["saved 0 after 1 signal", "saved 2 after 1 signal"]


@pytest.fixture
def start():
    """Starts jobs side by side, and returns them when their three ranks are ready."""
    family = []

    def start_jobs(commands):
        started = {name: jobs.start(command) for name, command in commands.items()}
        family.extend(started.values())
        for name, job in started.items():
            lines = [job.stdout.readline() for _ in range(3)]
            assert lines == ["ready\n"] * 3, (name, lines, jobs.finish(job))
            family.extend(job.children(recursive=True))
        return started

    yield start_jobs
    deadline = time.monotonic() + 10
    while (left := list(filter(is_alive, family))) and time.monotonic() < deadline:
        time.sleep(0.05)
    for process in left:
        process.kill()
    assert not left


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def on_one_host(open_mpi, *flags):
    return {
        "MPICH": jobs.bfrun(3, *flags),
        "Open MPI": [*parts.bfrun_in(open_mpi), "-np", "3", *flags],
        "no MPI": jobs.bfrun(3, "--backend", "tls", *flags),
    }


def running(launchers, *command):
    return {name: [*launcher, *command] for name, launcher in launchers.items()}


def saving_for(seconds):
    return sys.executable, "-c", SAVE, seconds


def assert_all_save(started, number=signal.SIGTERM):
    for job in started.values():
        job.send_signal(number)
    for name, process in started.items():
        job = jobs.finish(process, timeout=25)  # so it does not use up the grace period
        saved = sorted(line for line in job.stdout.splitlines() if line.startswith("saved"))
        assert (job.returncode, saved) == (128 + number, SAVED), (name, job.stderr)


def test_ranks_have_time_to_save(start, open_mpi):
    commands = running(on_one_host(open_mpi), *saving_for(LONGER_THAN_AFTER_A_FAILURE))
    wrapper = [*jobs.bfrun(3), "sh", "-c", '"$@"; true', "-"]  # the shell itself dies at once
    commands["a shell script"] = [*wrapper, *saving_for(LONGER_THAN_AFTER_A_FAILURE)]
    assert_all_save(start(commands))


@pytest.mark.stress
def test_ctrl_c_gives_time_too(start, open_mpi):
    assert_all_save(start(running(on_one_host(open_mpi), *saving_for(0.5))), signal.SIGINT)


@pytest.fixture
def on_two_hosts(open_mpi, monkeypatch):
    """Rank 0 is on the other host."""
    parts.require(namespaces.why_unavailable())
    with namespaces.cluster(2) as cluster:
        monkeypatch.setenv("PATH", f"{cluster.ssh.parent}:{os.environ['PATH']}")
        here, there = cluster.hosts
        flags = ["-H", f"{there}:1,{here}:2", "--network-interface", namespaces.INTERFACE]
        launchers = on_one_host(open_mpi, *flags)
        launchers["no MPI"] += ["--on-failure", "continue"]
        launchers["MPICH"] += ["--extra-mpi-flags", f"-launcher ssh -launcher-exec {cluster.ssh}"]
        launchers["Open MPI"] += ["--prefix", open_mpi.parent]
        launchers["Open MPI"] += ["--extra-mpi-flags", f"--prtemca plm_ssh_agent {cluster.ssh}"]
        yield {name: cluster.on(here, launcher) for name, launcher in launchers.items()}


def test_ranks_on_other_hosts_have_time_to_save(start, on_two_hosts):
    assert_all_save(start(running(on_two_hosts, *saving_for(1))))


@pytest.mark.stress
@pytest.mark.parametrize("signals", [[signal.SIGKILL], [signal.SIGTERM, signal.SIGTERM]])
def test_nothing_is_left_on_other_hosts(start, on_two_hosts, signals):
    if signals == [signal.SIGKILL]:  # A job that survives failures would also survive this one.
        on_two_hosts["no MPI"][-1] = "stop"
    started = start(running(on_two_hosts, *saving_for(600)))
    for number in signals:
        for job in started.values():
            job.send_signal(number)
        time.sleep(2)
    for job in started.values():
        jobs.finish(job, timeout=15)


def test_a_second_signal_or_the_deadline_kills_the_ranks(start, open_mpi):
    commands = running(on_one_host(open_mpi, "--grace-period", "600"), *saving_for(600))
    commands["deadline"] = [*jobs.bfrun(3, "--grace-period", "1"), *saving_for(600)]
    started = start(commands)
    for job in started.values():
        job.terminate()
        job.terminate()  # as `timeout` does it, which counts once
    for name, job in started.items():
        if name != "deadline":
            assert any("bfrun: waiting up to 600 s for the ranks [0" in x for x in job.stderr)
            job.terminate()
    for name, process in started.items():
        job = jobs.finish(process, timeout=15)
        assert job.returncode == 143 and "bfrun: killing the ranks [0" in job.stderr, name


def test_a_failure_gives_no_grace_period(start, open_mpi):
    script = """
        trap "" TERM; echo ready; rank=${PMI_RANK:-$OMPI_COMM_WORLD_RANK}
        [ $rank = 1 ] && exit 7; sleep 600
    """
    launchers = on_one_host(open_mpi, "--grace-period", "600")
    for name, job in start(running(launchers, "sh", "-c", script)).items():
        assert jobs.finish(job, timeout=20).returncode == 7, name


REAL_RANKS = """
import os, signal, time, torch, bluefog_lite as bf
bf.init()
stop = []
signal.signal(signal.SIGTERM, lambda *_: stop.append(True))
os.write(1, b"ready\\n")
while bf.allreduce(torch.tensor(len(stop)), average=False) < 3:
    time.sleep(0.02)
if bf.rank() == 1:
    raise RuntimeError("this must not cost the others their work")
time.sleep(0 if bf.rank() else 10)
os.write(1, b"saved %d after %d signal\\n" % (bf.rank(), len(stop)))
"""


@pytest.mark.stress
@pytest.mark.parametrize("name", ["MPICH", "Open MPI", "no MPI", "continue"])
def test_real_ranks_save_for_ten_seconds_while_one_fails(start, open_mpi, name):
    launchers = on_one_host(open_mpi) | {"continue": jobs.bfrun(3, "--on-failure", "continue")}
    assert_all_save(start({name: [*launchers[name], "python", "-c", REAL_RANKS]}))
