"""The integrations, against the real packages. `make test-stacks` runs the longer cases."""

import sys

import pytest

from tests.integrations.stacks import CHECKS
from tests.support import jobs

pytestmark = pytest.mark.timeout(600)

# Lightning comes first, because it cannot use a process group that Accelerate has made.
STACKS = ["lightning", "fabric", "trainer", "accelerator"]
SCRIPT = jobs.ROOT / "tests" / "integrations" / "stacks.py"
TORCHRUN = [jobs.BIN / "torchrun", "--nproc-per-node=2", "--local-addr=127.0.0.1", "--standalone"]


def run(launcher, folder, names, **variables):
    variables |= {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", "PYTHONPATH": str(jobs.ROOT)}
    output = jobs.succeed([*launcher, SCRIPT, folder, *names], timeout=500, **variables)
    assert all(output.count(f"{name} passed\n") == 2 for name in names), output


def test_each_stack_under_bfrun(tmp_path):
    run([*jobs.bfrun(2), *jobs.warm()], tmp_path, [*STACKS, "unusual uses"])


@pytest.mark.stacks
def test_mixed_precision_overflows_and_delays_under_torchrun(tmp_path):
    run(TORCHRUN, tmp_path, [name for name in CHECKS if "two devices" not in name])


@pytest.mark.stacks
def test_accelerates_own_launcher(tmp_path):
    flags = ["--multi_gpu", "--num_processes=2", "--main_process_port=0"]  # This starts torchrun.
    run([jobs.BIN / "accelerate", "launch", *flags], tmp_path, STACKS[2:])


@pytest.mark.stacks
@pytest.mark.parametrize("stack", ["lightning", "fabric"])
def test_lightnings_own_launcher(tmp_path, stack):
    run([sys.executable], tmp_path, [f"{stack} on two devices"])


@pytest.mark.stacks
@pytest.mark.parametrize(
    ("example", "ranks"), [("transformers", 2), ("accelerate", 2), ("lightning", 2), ("fsdp", 4)]
)
def test_the_example_learns(tmp_path, example, ranks):
    script = jobs.ROOT / "examples" / f"train_with_{example}.py"
    output = jobs.succeed([*jobs.bfrun(ranks), sys.executable, script], timeout=300, cwd=tmp_path)
    assert float(output.rpartition("The mean model's loss is ")[2].split()[0]) < 0.5
