"""`make test-gpu` runs these. One GPU is enough, since several ranks then share it.

Each test is a job of its own with a time limit, so one that hangs costs no other its verdict. Those
that abort NCCL or kill a rank come last.
"""

import sys

import pytest

from benchmarks import gpu_jobs
from benchmarks.gpu_jobs import IS_REHEARSAL
from tests.gpu import checks, programs
from tests.support import jobs

pytestmark = pytest.mark.gpu
BY_NCCL = "passed by the host" if IS_REHEARSAL else "passed by NCCL"


def run(program, ranks, *flags, **variables):
    command = [*gpu_jobs.bfrun(ranks, *flags), sys.executable, "-m", "tests.gpu.programs", program]
    job = jobs.run(command, timeout=programs.SECONDS + 10, **variables)
    assert job.returncode == 0, job.stdout + job.stderr
    return job


@pytest.mark.parametrize("check", programs.KERNEL_CHECKS)
def test_the_kernels(check):
    assert "passed" in run(check, 1).stdout


def test_ranks_that_share_a_gpu_use_the_host_by_default():
    ranks = gpu_jobs.count_gpus() + 1
    job = run("through_the_host", ranks, NCCL_MULTI_RANK_GPU_ENABLE="0")
    assert job.stdout.count("passed by the host") == ranks
    assert job.stderr.count("share a GPU") == (not IS_REHEARSAL)


@pytest.mark.parametrize("check", [each.__name__ for each in checks.CHECKS])
def test_on_two_machines(check):
    ranks = max(gpu_jobs.count_gpus(), 3)
    assert run(check, ranks, BLUEFOG_NODES_PER_MACHINE="2").stdout.count(BY_NCCL) == ranks


def test_the_cpu_runs_ahead():
    assert run("running_ahead", 2).stdout.count(BY_NCCL) == 2


def test_lightning_beside_torchs_own_nccl_calls():
    ranks = max(gpu_jobs.count_gpus(), 2)
    assert run("lightning", ranks).stdout.count(BY_NCCL) == ranks


def test_fsdp2():
    assert run("fsdp", 4).stdout.count(BY_NCCL) == 4


def test_an_abort_mixes_nothing():
    assert run("abort", 2).stdout.count(BY_NCCL) == 2


def test_nccl_is_connected_anew_after_a_loss():
    assert run("loss", 3, "--on-failure", "continue").stdout.count(BY_NCCL) == 2
