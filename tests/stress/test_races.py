"""Real ranks whose threads are paused at random lines."""

import importlib
import os
import signal
import threading

import pytest
import torch

import bluefog_lite as bf
from tests.support import everywhere, jobs
from tests.support.forked import Ranks
from tests.support.preemption import Preemption

pytestmark = [pytest.mark.stress, pytest.mark.timeout(1000)]


@pytest.mark.parametrize("kind", everywhere.REAL)
def test_every_check_of_real_ranks(kind):
    for path in sorted(jobs.ROOT.glob("tests/*/test_*.py")):
        if "\n@everywhere" in (text := path.read_text()) or "\n@on_real_ranks" in text:
            importlib.import_module(f"tests.{path.parent.name}.{path.stem}")
    passed, job = everywhere.run_all(kind, timeout=900, PREEMPT="1")
    assert job.returncode == 0 and len(passed) > 50, job.stderr


def preempt(rank):
    Preemption()


def sum_up_while_two_ranks_die():
    if bf.rank() in (0, 2):
        delay = 1 + torch.rand(1).item()
        threading.Timer(delay, os.kill, [os.getpid(), signal.SIGKILL]).start()
    sums = []
    while sums[-3:] != [[10.0]] * 3:
        x = torch.full((5 if len(sums) % 2 else 100_000,), 2.0 ** bf.rank())
        handles = [bf.neighbor_allreduce_nonblocking(x), bf.allreduce_nonblocking(x, False)]
        while not all(map(bf.poll, handles)):
            pass
        assert len(bf.wait(handles[0]).unique()) == 1
        sums.append(bf.wait(handles[1]).unique().tolist())
    return sums


@pytest.mark.parametrize("shared_memory", ["1", "0"])
@pytest.mark.parametrize("seed", range(10))
def test_survivors_agree(tmp_path, seed, shared_memory):
    options = {"rendezvous": f"file://{tmp_path}", "on_failure": "continue", "seed": seed}
    variables = {"BLUEFOG_SHARED_MEMORY": shared_memory}
    with Ranks(sum_up_while_two_ranks_die, 4, preempt, variables, **options) as ranks:
        first, second = ranks.outcomes([1, 3], 90)
    assert isinstance(first, list) and first == second
