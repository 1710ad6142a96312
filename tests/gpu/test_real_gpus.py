"""`make test-gpu` runs these, on one GPU or more."""

import sys

import pytest
import torch

from bluefog_lite.compute.gpu import Gpu
from tests.compute.test_quantizer import check_quantizers
from tests.gpu.kernel_checks import check_kernel
from tests.support import jobs

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(400)]


@pytest.fixture(autouse=True)
def gpus():
    assert torch.cuda.device_count(), "there is no GPU, or this torch has no CUDA"
    return torch.cuda.device_count()


def checks(ranks, **variables):
    command = [*jobs.bfrun(ranks), sys.executable, "-m", "tests.gpu.checks"]
    job = jobs.run(command, timeout=360, **variables)
    assert job.returncode == 0, job.stdout + job.stderr
    return job


def test_the_kernels():
    check_quantizers(torch.device("cuda", 0))
    check_kernel(Gpu(torch.device("cuda", 0)))


@pytest.mark.parametrize("ranks_per_machine", ["", "2"])
def test_a_rank_on_each_gpu(gpus, ranks_per_machine):
    job = checks(gpus, BLUEFOG_NODES_PER_MACHINE=ranks_per_machine)
    assert job.stdout.count("passed by NCCL") == gpus


def test_more_ranks_than_gpus(gpus):
    job = checks(gpus + 1, NCCL_MULTI_RANK_GPU_ENABLE="0")
    assert job.stdout.count("passed by the host") == gpus + 1
    assert job.stderr.count("share a GPU") == 1
