"""Real ranks under `bfrun` that are restarted, added, preempted and refused."""

import os
import re
import signal
import sys
import time

import psutil
import pytest
import torch

import bluefog_lite as bf
from benchmarks import namespaces
from bluefog_lite.engine.wire.frames import PROTOCOL_VERSION
from bluefog_lite.membership.log import MembershipLog
from bluefog_lite.net.memory_store import MemoryStore
from bluefog_lite.rendezvous.stores import open_store
from bluefog_lite.runtime.settings import Options
from tests.support import jobs, parts
from tests.support.elastic import (
    CONTINUE,
    SECRET,
    invitation_of,
    result_of,
    running,
    script,
    wait_for,
)


def test_killed_and_frozen_ranks_return_and_a_preempted_one_leaves(tmp_path):
    with running(
        [*jobs.bfrun(4, *CONTINUE, "--max-restarts", "2"), *script("plain", tmp_path)]
    ) as job:
        wait_for(tmp_path, "rank * first *", job, 4)
        os.kill(wait_for(tmp_path, "rank 0 *")[0], signal.SIGKILL)
        os.kill(wait_for(tmp_path, "rank 0 late *", job)[0], signal.SIGSTOP)
        wait_for(tmp_path, "rank 0 late *", job, 2)
        (tmp_path / "preempted 2").touch()
        os.kill(leaver := wait_for(tmp_path, "rank 2 *")[0], signal.SIGTERM)
        psutil.wait_procs([psutil.Process(leaver)], 20)
        job.send_signal(signal.SIGUSR1)
        ended = jobs.finish(job)
    assert ended.returncode == 0 and "with [0, 1, 3] of 4" in result_of(tmp_path, 3), ended.stderr
    assert "rank 0 was killed by SIGKILL; restart 1 of 2" in ended.stderr
    assert re.search("rank 0 was lost .*silent.*; restart 2 of 2", ended.stderr)
    assert "4 of 4 ranks have finished" in ended.stderr
    assert "rank 0 has joined the running job" in ended.stderr


def test_a_job_without_further_flags_takes_a_lost_rank_back(tmp_path):
    with running([*jobs.bfrun(2, *CONTINUE), *script("plain", tmp_path)]) as job:
        wait_for(tmp_path, "rank * first *", job, 2)
        os.kill(wait_for(tmp_path, "rank 0 *")[0], signal.SIGKILL)
        with running([*jobs.bfrun(1, *invitation_of(job)), *script("plain", tmp_path)]) as other:
            wait_for(tmp_path, "rank 0 late *", other)
            (tmp_path / "done").touch()
            assert [jobs.finish(each).returncode for each in (job, other)] == [0, 0]
    assert "with [0, 1] of 2" in result_of(tmp_path, 2)


def test_a_job_grows_from_two_ranks_to_six_and_refuses_strangers(tmp_path):
    flags = [*CONTINUE, "--max-ranks", "6", "--network-interface", "lo"]
    with running([*jobs.bfrun(2, *flags), *script("plain", tmp_path)]) as job:
        invitation = invitation_of(job)
        secret = open(invitation[-1]).read().strip()  # noqa: SIM115
        wait_for(tmp_path, "rank * first *", job, 2)
        assert not any(secret in " ".join(x.cmdline()) for x in job.children(recursive=True))
        assert os.stat(invitation[-1]).st_mode & 0o777 == 0o600

        def join(count, *flags):
            return [*jobs.bfrun(count, *flags or invitation), *script("plain", tmp_path)]

        def refusal(command, **variables):
            refused = jobs.run(command, **variables)
            assert refused.returncode == 1
            return refused.stderr.splitlines()[-1]

        assert "the secret is wrong" in refusal(join(1, *invitation[:2]), BLUEFOG_SECRET=SECRET)
        assert "needs the same model" in refusal(join(1), OTHER_MODEL="1")
        with running(join(4)) as others:
            wait_for(tmp_path, "rank * late *", others, 4)
            assert "all 6 ranks are in use" in refusal(join(1))
            (tmp_path / "done").touch()
            assert [jobs.finish(each).returncode for each in (job, others)] == [0, 0]
    assert "with [0, 1, 2, 3, 4, 5] of 6" in result_of(tmp_path, 6)


def test_with_a_shared_folder_the_job_outlives_its_launcher_and_takes_another_host(tmp_path):
    parts.require(namespaces.why_unavailable())
    url, secret = f"file://{tmp_path}/store", ["--secret-file", tmp_path / "secret"]
    with namespaces.cluster(3) as cluster:
        variables = {"PATH": f"{cluster.ssh.parent}:{os.environ['PATH']}", "HIERARCHICAL": "1"}
        command = cluster.bfrun(jobs.BIN / "bfrun", [1, 2], *CONTINUE, "--store", url, *secret)
        with running([*command, *script("plain", tmp_path)], **variables) as job:
            wait_for(tmp_path, "rank * first *", job, 3)
            remote = job.children(recursive=True)
            try:
                os.kill(wait_for(tmp_path, "rank 0 *")[0], signal.SIGKILL)
                job.kill()
                late = [*jobs.bfrun(1, "--join", url, *secret), *script("plain", tmp_path)]
                with running(cluster.on(cluster.hosts[2], late), **variables) as other:
                    wait_for(tmp_path, "rank 0 late *", other)
                    (tmp_path / "done").touch()
                    assert jobs.finish(other).returncode == 0
                wait_for(tmp_path, "result *", count=3)
            finally:
                for each in psutil.wait_procs(remote, 5)[1]:
                    each.kill()
        assert cluster.bytes_sent(cluster.hosts[2]) > 1000
    assert "with [0, 1, 2] of 3" in result_of(tmp_path, 3)


@pytest.mark.skipif(torch.__version__ < "2.7", reason="sharded models need torch 2.7")
@pytest.mark.stress
def test_a_sharded_replica_leaves_and_returns_as_a_whole_through_redis(tmp_path):
    with parts.redis_server(tmp_path) as (port, _):
        flags = [
            "--store",
            f"redis://127.0.0.1:{port}",
            "--replica-size",
            "2",
            "--max-restarts",
            "1",
        ]
        with running([*jobs.bfrun(4, *CONTINUE, *flags), *script("sharded", tmp_path)]) as job:
            wait_for(tmp_path, "rank * first *", job, 4)
            os.kill(wait_for(tmp_path, "rank 1 *")[0], signal.SIGKILL)
            wait_for(tmp_path, "rank [01] late *", job, 2)
            (tmp_path / "done").touch()
            ended = jobs.finish(job)
    assert ended.returncode == 0 and "with [0, 1, 2, 3]" in result_of(tmp_path, 4), ended.stderr
    assert len(list(tmp_path.glob("checkpoint/*/replica*"))) == 2


@pytest.mark.stacks
def test_a_rank_of_a_gossip_trainer_returns(tmp_path):
    jobs.succeed([*jobs.bfrun(2, *CONTINUE, "--max-restarts", "1"), *script("trainer", tmp_path)])
    assert "with [0, 1]" in result_of(tmp_path, 2)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_stops_an_ordinary_job_at_one_step(tmp_path, number):
    with running([*jobs.bfrun(2), *script("plain", tmp_path)]) as job:
        wait_for(tmp_path, "rank * first *", job, 2)
        time.sleep(0.2)  # The first step has yet to ask, which installs the handlers.
        job.send_signal(number)
        jobs.finish(job)
    assert "with [0, 1] of 2" in result_of(tmp_path, 2)


def test_a_crash_of_all_ranks_is_reported_as_such():
    crash = jobs.warm_python("import os, bluefog_lite as bf; bf.init(); bf.barrier(); os._exit(9)")
    job = jobs.run([*jobs.bfrun(2, *CONTINUE, "--max-restarts", "3"), *crash])
    assert job.returncode == 9 and "exited with code 9" in job.stderr.splitlines()[-1], job.stderr


def test_the_example(tmp_path):
    example = jobs.warm(jobs.ROOT / "examples" / "come_and_go.py")
    output = jobs.succeed([*jobs.bfrun(3, *CONTINUE, "--max-restarts", "1"), *example])
    assert "Rank 1 starts again" in output and "0.0000, on the ranks [0, 1, 2]" in output


@pytest.mark.stress
def test_random_kills_and_returns():
    command = [jobs.ROOT / "benchmarks" / "returns.py", "--real=6", "--simulated=0", "--seed=1"]
    assert "| real processes | 1 | 6 |" in jobs.succeed([sys.executable, *command], timeout=150)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--max-restarts", "1"], "--max-restarts needs --on-failure continue"),
        ([*CONTINUE, "--max-ranks", "1"], "less than -np"),
        ([*CONTINUE, "--replica-size", "3"], "multiples of --replica-size"),
        ([*CONTINUE, "--store", "node1"], "a store is file://"),
        (["--listen", "127.0.0.1"], "must be HOST:PORT"),
        (["--listen", "127.0.0.1:0", "--backend", "gloo"], "gloo cannot reconnect"),
        (["--listen", "127.0.0.1:0", "--store", "file:///a"], "neither --join nor --store"),
        (["--join", "tcp://127.0.0.1:1"], "needs the job's secret"),
        (["--join", "tcp://127.0.0.1:1", "--secret-file", "README.md"], "must hold one line"),
    ],
)
def test_bad_flags(flags, words):
    job = jobs.run([*jobs.bfrun(2, *flags), "true"])
    assert job.returncode == 2 and words in job.stderr


def test_a_dry_run_shows_no_secret_and_no_password(tmp_path):
    (tmp_path / "secret").write_text(f"\ufeff{SECRET}\r\n")
    flags = ["--store", "redis://:hidden@127.0.0.1", "--secret-file", tmp_path / "secret"]
    output = jobs.succeed([*jobs.bfrun(2, *CONTINUE, *flags, "--dry-run"), "true"])
    assert "redis://" in output and "hidden" not in output and "characters" not in output


def test_another_version_and_a_missing_job_are_refused(tmp_path):
    url = f"file://{tmp_path}"
    join = jobs.warm_python(f"""
        import bluefog_lite as bf
        bf.init(join={url!r}, secret={SECRET!r}, timeout=0.2)
    """)
    assert "no job that has a secret" in jobs.run(join).stderr
    record = {"protocol": PROTOCOL_VERSION + 1}
    MembershipLog(open_store(url), "", Options(secret=SECRET).signing_key).write_record(record)
    assert "Install the job's version" in jobs.run(join).stderr
    with pytest.raises(ValueError, match="at least 16 characters"):
        bf.simulate(lambda: bf.init(join=url, secret="short"), 1)


def test_entries_without_the_jobs_signature_count_for_nothing():
    store = MemoryStore()
    log, stranger = (MembershipLog(store, "job", secret) for secret in (SECRET.encode(), b""))
    log.claim(0, {"start": 2})
    stranger.claim(1, {"end": 1})
    stranger.report(2, 0, {"started": []})
    store.claim("bluefog:members:job", "2", store.get("bluefog:members:job", "0"))
    assert [log.read(index) for index in range(3)] == [{"start": 2}, *[{"forged": 1}] * 2]
    assert not log.reports(2)
