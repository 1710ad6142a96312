"""The integrations, against the real packages. `make test-stacks` runs the longer cases."""

import json
import os
import signal
import sys
import time
from collections import Counter

import pytest
import torch

from tests.integrations.stacks import CHECKS
from tests.support import jobs

pytestmark = pytest.mark.timeout(600)

# Lightning comes first, because it cannot use a process group that Accelerate has made.
STACKS = ["lightning", "fabric", "trainer", "accelerator"]
QUICK = [
    "unusual uses",
    "chains",
    "lightning swaps",
    "lightning fails on rank 1",
    "lightning's other package names",
    "accelerator swaps",
    "accelerator resumes own objects",
    "accelerator saves on rank 0",
    "accelerator replaces no file with NaN",
    "trainer swaps",
    "trainer with unequal token counts",
    "SIGTERM in training",  # It comes last, since a request to stop lasts for the rest of a job.
]
SCRIPT = ["-m", "tests.integrations.stacks"]
MISHAPS = ["-m", "tests.integrations.mishaps"]
TORCHRUN = [jobs.BIN / "torchrun", "--nproc-per-node=2", "--local-addr=127.0.0.1", "--standalone"]
VARIABLES = {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", "PYTHONPATH": str(jobs.ROOT)}
TRANSFORMERS_4 = jobs.BIN.parent / "transformers4"


def run(launcher, folder, names, **variables):
    output = jobs.succeed(
        [*launcher, *SCRIPT, folder, *names], timeout=500, **VARIABLES | variables
    )
    assert all(output.count(f"{name} passed\n") == 2 for name in names), output


def mishap(ranks, *arguments):
    return [*jobs.bfrun(ranks), sys.executable, *MISHAPS, *arguments]


def test_each_stack_under_bfrun(tmp_path):
    # A secret alone does not make a job elastic, which most of the stacks would refuse.
    secret = {"BLUEFOG_SECRET": "the secret of a job that stops at a loss"}
    run([*jobs.bfrun(2), *jobs.warm()], tmp_path, [*STACKS, *QUICK], **secret)


@pytest.mark.stacks
def test_all_checks_under_torchrun(tmp_path):
    names = [name for name in CHECKS if "two devices" not in name]
    run(TORCHRUN, tmp_path, names)


@pytest.mark.stacks
def test_the_oldest_transformers(tmp_path):
    assert TRANSFORMERS_4.is_dir(), "make test-stacks installs it"
    path = {"PYTHONPATH": f"{TRANSFORMERS_4}:{jobs.ROOT}"}
    names = [name for name in CHECKS if name.startswith("trainer")]
    names.sort(key=lambda name: "bfloat16" in name)  # Version 4 leaves that in the environment.
    run([*jobs.bfrun(2), sys.executable], tmp_path, names, **path)
    flags = ["--on-failure", "continue", "--max-restarts", "1"]
    script = jobs.ROOT / "tests" / "elastic" / "scripts.py"
    jobs.succeed(
        [*jobs.bfrun(2, *flags), sys.executable, script, "trainer", tmp_path], timeout=300, **path
    )
    assert "with [0, 1]" in (tmp_path / "result 0").read_text()


@pytest.mark.stacks
@pytest.mark.parametrize(
    ("module", "owner", "name"),
    [
        ("transformers", "transformers.Trainer", "_load_scaler"),
        ("accelerate", "accelerate.Accelerator", "prepare_optimizer"),
        ("lightning", "lightning.pytorch.loops._TrainingEpochLoop", "_broadcast_sigterm_tensor"),
    ],
)
def test_a_version_that_lacks_an_overridden_name_is_refused(module, owner, name):
    source = f"import {module}; del {owner}.{name}; import bluefog_lite.integrations.{module}"
    last_line = jobs.run(jobs.python(source), timeout=200).stderr.splitlines()[-1]
    assert last_line.startswith("ImportError") and name in last_line


@pytest.mark.stacks
def test_pytorch_lightning_without_the_other_package(tmp_path):
    jobs.succeed(mishap(2, "without_lightning", tmp_path), timeout=200, **VARIABLES)


@pytest.mark.stacks
@pytest.mark.parametrize("rank", [0, 2])
def test_one_rank_raises_while_the_others_train_on(tmp_path, rank):
    job = jobs.run(mishap(3, "one_rank_raises", tmp_path, rank), timeout=200, **VARIABLES)
    assert job.stderr.splitlines()[-1] == f"bfrun: rank {rank} raised KeyError: 'a bad batch'"
    saved = torch.load(tmp_path / "on_exception.ckpt")["state_dict"]
    torch.testing.assert_close(saved, torch.load(tmp_path / "own.pt"), rtol=0, atol=0)


@pytest.mark.stacks
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_the_job_leaves_a_checkpoint(tmp_path, number):
    job = jobs.start(mishap(2, "trains_for_ever", tmp_path), **VARIABLES)
    while job.poll() is None and not (tmp_path / "training").exists():
        time.sleep(0.1)
    job.send_signal(number)
    stderr = jobs.finish(job).stderr
    assert torch.load(tmp_path / "on_exception.ckpt")["global_step"] > 0
    assert "Error" not in stderr and "killing" not in stderr, stderr


@pytest.mark.stacks
def test_slurms_signal_requeues_the_job_at_one_step(tmp_path):
    (tmp_path / "scontrol").write_text(f'#!/bin/sh\necho "$@" >> "{tmp_path}/calls"\n')
    (tmp_path / "scontrol").chmod(0o755)
    path = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    jobs.succeed(mishap(2, "gets_slurms_signal", tmp_path), timeout=200, **VARIABLES | path)
    assert (tmp_path / "calls").read_text() == "requeue 7\n"
    assert (tmp_path / "hpc_ckpt_1.ckpt.gossip").is_dir()


@pytest.mark.stacks
def test_each_stack_resumes_on_another_number_of_ranks(tmp_path):
    jobs.succeed(mishap(2, "saves_in_each_stack", tmp_path), timeout=200, **VARIABLES)
    jobs.succeed(mishap(3, "resumes_in_each_stack", tmp_path), timeout=200, **VARIABLES)


@pytest.mark.stacks
def test_accelerates_own_launcher(tmp_path):
    flags = ["--multi_gpu", "--num_processes=2", "--main_process_port=0"]  # This starts torchrun.
    run([jobs.BIN / "accelerate", "launch", *flags], tmp_path, [*STACKS[2:], "trainer saves"])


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


@pytest.mark.stacks
def test_replicas_that_are_sharded_train_save_and_resume_as_whole_models_do(tmp_path):
    command = [*jobs.bfrun(4), sys.executable, "-m", "tests.integrations.sharded", tmp_path]
    job = jobs.run(command, timeout=300, **VARIABLES)
    assert job.stdout.count(" passed\n") == 8 and "same state" not in job.stderr, job.stderr


def rows_of_a_job(folder, stack, *words):
    flags = ["--on-failure", "continue", "--max-restarts", "1"]
    script = ["-m", "tests.integrations.returning", stack, folder, *words]
    job = jobs.run([*jobs.bfrun(3, *flags), sys.executable, *script], timeout=300, **VARIABLES)
    assert job.returncode == 0 and "Traceback" not in job.stderr, job.stderr
    rows = list(map(json.loads, (folder / "rows").read_text().splitlines()))
    (folder / "rows").unlink()
    return rows


@pytest.mark.stacks
@pytest.mark.parametrize("stack", ["accelerator", "lightning", "fabric"])
def test_the_main_process_is_killed_and_returns(tmp_path, stack):
    rows = rows_of_a_job(tmp_path, stack)
    steps, losses = ([row for row in rows if key in row] for key in ("step", "loss"))
    assert all(row["rate"] == pytest.approx(1e-4 * 0.999 ** row["step"]) for row in steps)
    assert len({(row["step"], row["epoch"]) for row in steps}) == steps[-1]["step"] + 1
    last = [row for row in steps if row["epoch"] == steps[-1]["epoch"]]
    assert {(row["rank"], row["is_late"]) for row in last} == {(0, True), (1, False), (2, False)}
    for step in {row["step"] for row in last}:
        assert len({x for row in last if row["step"] == step for x in row["batch"]}) >= 5
    seen = Counter(x for row in steps for x in row["batch"])
    assert len(seen) == 60 and max(seen.values()) - min(seen.values()) <= 2 + len(losses) / 20
    assert len({row["loss"] for row in losses if row["epoch"] == steps[-1]["epoch"]}) == 1
    assert {row["rank"] for row in rows if row.get("is_main")} == {0}


@pytest.mark.stacks
@pytest.mark.parametrize("stack", ["accelerator", "lightning", "fabric"])
def test_a_job_whose_ranks_may_come_and_go_resumes_with_its_data(tmp_path, monkeypatch, stack):
    monkeypatch.setenv("BLUEFOG_SEED", "1")
    for name in ("whole", "parts"):
        (tmp_path / name).mkdir()
    whole = rows_of_a_job(tmp_path / "whole", stack, "calm", "2")
    parts = [row for end in "12" for row in rows_of_a_job(tmp_path / "parts", stack, "calm", end)]
    assert {str(row) for row in parts} == {str(row) for row in whole}
