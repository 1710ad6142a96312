"""`make test-gpu` runs these. One GPU is enough, since several ranks then share it."""

import contextlib
import sys

import pytest
import torch

from benchmarks import gpu_jobs
from benchmarks.gpu_jobs import IS_REHEARSAL
from tests.compute.support import check_quantizers
from tests.gpu.kernel_checks import check_gathering_and_scattering, check_kernel
from tests.gpu.stand_in.world import World
from tests.support import jobs
from tests.support.rotating import check_rotations

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(120)]
BY_NCCL = "passed by the host" if IS_REHEARSAL else "passed by NCCL"


def run(program, ranks, *flags, **variables):
    command = [*gpu_jobs.bfrun(ranks, *flags), sys.executable, "-m", "tests.gpu.programs", program]
    job = jobs.run(command, timeout=100, **variables)
    assert job.returncode == 0, job.stdout + job.stderr
    return job


def test_the_kernels():
    gpu_jobs.count_gpus()
    device = torch.device("cpu") if IS_REHEARSAL else torch.device("cuda", 0)
    with World() if IS_REHEARSAL else contextlib.nullcontext():
        for check in (check_quantizers, check_kernel, check_gathering_and_scattering):
            check(device)
        check_rotations(device)


def test_operations_and_training_on_two_machines():
    ranks = max(gpu_jobs.count_gpus(), 3)
    assert run("everything", ranks, BLUEFOG_NODES_PER_MACHINE="2").stdout.count(BY_NCCL) == ranks


def test_an_abort_mixes_nothing():
    assert run("abort", 2).stdout.count(BY_NCCL) == 2


def test_nccl_is_connected_anew_after_a_loss():
    assert run("loss", 3, "--on-failure", "continue").stdout.count(BY_NCCL) == 2


def test_fsdp2():
    assert run("fsdp", 4).stdout.count(BY_NCCL) == 4


def test_ranks_that_share_a_gpu_use_the_host_by_default():
    ranks = gpu_jobs.count_gpus() + 1
    job = run("through_the_host", ranks, NCCL_MULTI_RANK_GPU_ENABLE="0")
    assert job.stdout.count("passed by the host") == ranks
    assert job.stderr.count("share a GPU") == (not IS_REHEARSAL)
