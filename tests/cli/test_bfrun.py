import json
import os
import sys

import pytest

import bluefog_lite
from bluefog_lite.cli.launch.job_status import JobStatus
from bluefog_lite.cli.launch.shim import usable_cores
from bluefog_lite.cli.launch.supervisor import EventFilter
from tests.support import jobs


def test_ranks_get_their_numbers_their_arguments_and_a_share_of_the_cores(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    arguments = ["two words", "", ":", "-np", 'it\'s "quoted"', "$HOME"]
    script = jobs.python("""
        import json, os, sys
        print(json.dumps([os.environ[v] for v in ("PMI_RANK", "OMP_NUM_THREADS")] + sys.argv[1:]))
    """)
    for ranks in (1, os.cpu_count() + 3):
        lines = jobs.succeed([*jobs.bfrun(ranks), *script, *arguments]).splitlines()
        threads = str(max(1, usable_cores() // ranks))
        expected = [[str(rank), threads, *arguments] for rank in range(ranks)]
        assert sorted(map(json.loads, lines)) == sorted(expected)


@pytest.mark.parametrize("flag", ["--backend=mpi", "--backend=gloo", "--on-failure=continue"])
def test_ranks_get_the_variables_of_torchrun(flag):
    script = jobs.python("""
        import os
        names = "RANK LOCAL_RANK WORLD_SIZE LOCAL_WORLD_SIZE MASTER_ADDR MASTER_PORT".split()
        print(*(os.environ[name] for name in names))
    """)
    output = jobs.succeed([*jobs.bfrun(3, flag), *script], RANK="7")
    rows = sorted(map(str.split, output.splitlines()))
    port = rows[0][-1]
    assert rows == [[str(rank), str(rank), "3", "3", "127.0.0.1", port] for rank in range(3)]
    assert 1024 <= int(port) < 65536


def test_the_exit_code_is_passed_on():
    script = 'if [ "$PMI_RANK" = 1 ]; then printf unfinished; exit 7; fi; sleep 600'
    job = jobs.run([*jobs.bfrun(3), "sh", "-c", script], timeout=20)
    assert job.returncode == 7 and "unfinished" in job.stdout
    assert "bfrun: rank 1 exited with code 7" in job.stderr


@pytest.mark.parametrize(
    ("arguments", "code", "text"),
    [
        (["-v"], 0, bluefog_lite.__version__),
        (["-np", "0", sys.executable], 2, "positive"),
        (["-np", "2"], 2, "no command"),
        (["-np", "2", "no-such-program"], 127, "no-such-program: command not found"),
    ],
)
def test_usage(arguments, code, text):
    job = jobs.run([jobs.BIN / "bfrun", *arguments])
    assert job.returncode == code and text in job.stdout + job.stderr


@pytest.mark.parametrize(
    ("code", "code_of_peer", "culprit"),
    [
        (0, None, (1, "rank 0 could not shut down: PeerLostError: rank 1 is gone")),
        (0, -9, (137, "rank 1 was killed by SIGKILL")),
        (3, -9, (3, "rank 0 exited with code 3")),
    ],
)
def test_who_is_blamed_when_a_rank_cannot_leave(code, code_of_peer, culprit):
    verdict = JobStatus(2)
    for event in (
        "initialized",
        "leaving",
        "shutdown_error PeerLostError: rank 1 is gone",
        f"exited {code}",
    ):
        verdict.record(0, event)
    if code_of_peer is not None:
        verdict.record(1, f"exited {code_of_peer}")
    assert verdict.culprit() == culprit


def test_events_are_filtered_out_wherever_the_stream_is_cut():
    stream = b"a\x1eb\n50%\x1ebfrun T 1 exited -11\nend\n"
    for cut in range(len(stream)):
        verdict = JobStatus()
        events = EventFilter("T", verdict.record)
        assert events.feed(stream[:cut]) + events.feed(stream[cut:]) == b"a\x1eb\n50%end\n"
        assert verdict.culprit() == (139, "rank 1 was killed by SIGSEGV")
