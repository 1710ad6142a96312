"""Every environment variable of the release still has its effect."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch

import bluefog_lite as bf
from tests.release.stored import RECORD

BAD_VALUES = {
    "BLUEFOG_BACKEND": "pigeon",
    "BLUEFOG_FAILURE_TIMEOUT": "soon",
    "BLUEFOG_INTERFACE": "no-such-interface",
    "BLUEFOG_LOG_LEVEL": "loud",
    "BLUEFOG_MAX_RANKS": "many",
    "BLUEFOG_MIN_RANKS": "few",
    "BLUEFOG_NODES_PER_MACHINE": "many",
    "BLUEFOG_ON_FAILURE": "panic",
    "BLUEFOG_OPS_ON_CPU": "perhaps",
    "BLUEFOG_RANK": "first",
    "BLUEFOG_REPLICA_SIZE": "large",
    "BLUEFOG_SEED": "lucky",
    "BLUEFOG_SHARED_MEMORY": "perhaps",
    "BLUEFOG_TIMEOUT": "soon",
    "BLUEFOG_TRANSPORT": "pigeon",
    "BLUEFOG_WORLD_SIZE": "many",
}
# Only the tests of their effects cover these.
OTHERS = [
    "BLUEFOG_FUSION_THRESHOLD",
    "BLUEFOG_JOIN",
    "BLUEFOG_RENDEZVOUS",
    "BLUEFOG_REQUIRE_NATIVE",
    "BLUEFOG_RUN_ID",
    "BLUEFOG_SECRET",
    "BLUEFOG_TIMELINE",
]


@pytest.fixture
def job(tmp_path):
    """Return a function that gives the variables for each rank of a job without a launcher."""

    def variables(size, **more):
        shared = {"RENDEZVOUS": f"file://{tmp_path}/store", "WORLD_SIZE": size, **more}
        ranks = [shared | {"RANK": rank} for rank in range(size)]
        return [{f"BLUEFOG_{name}": value for name, value in each.items()} for each in ranks]

    return variables


def join_and_look():
    bf.init()
    seen = {
        "rank": bf.rank(),
        "sum": bf.allreduce(torch.tensor(bf.rank() + 1), average=False).item(),
        "seed": bf.seed(),
        "machines": bf.machine_size(),
        "nccl": bf.nccl_built(),
        "tcp": any(each.raddr for each in psutil.Process().net_connections("tcp")),
    }
    bf.shutdown()
    return seen


def look(processes, ranks, *keys):
    outcomes = processes.run(join_and_look, *ranks)
    assert all(isinstance(each, dict) for each in outcomes), outcomes
    return [tuple(each[key] for key in keys) for each in outcomes]


def average_gradients():
    model = torch.nn.Linear(2, 2)
    inner = torch.optim.SGD(model.parameters(), lr=0.1)
    optimizer = bf.DistributedOptimizer(inner, model, algorithm="gradient_allreduce")
    model(torch.ones(2)).sum().backward()
    optimizer.step()


def test_every_documented_variable_is_tested():
    assert sorted([*BAD_VALUES, *OTHERS]) == RECORD["documented"]["variables"]


@pytest.mark.parametrize(("name", "value"), BAD_VALUES.items())
def test_a_bad_value_is_refused(name, value, processes):
    (error,) = processes.run(join_and_look, {name: value})
    assert isinstance(error, ValueError | bf.BluefogError) and value in str(error), error


def test_the_variables_stand_in_for_the_arguments_of_init(processes, job):
    wiring = {"BACKEND": "gloo", "TRANSPORT": "tcp", "INTERFACE": "lo", "OPS_ON_CPU": 1}
    ranks = job(2, SEED=77, NODES_PER_MACHINE=1, SHARED_MEMORY=0, **wiring)
    seen = look(processes, ranks, "rank", "sum", "seed", "machines", "tcp", "nccl")
    assert seen == [(rank, 3, 77, 2, True, False) for rank in range(2)]


def test_the_backend_is_followed(processes, job):
    (error,) = processes.run(join_and_look, job(2, BACKEND="mpi", TIMEOUT=5)[0])
    assert isinstance(error, bf.BluefogError) and "MPI" in str(error), error


def test_the_run_id_keeps_jobs_apart(processes, job):
    ranks = job(2, RUN_ID="a", SEED=1) + job(3, RUN_ID="b", SEED=2)
    assert look(processes, ranks, "sum", "seed") == [(3, 1)] * 2 + [(6, 2)] * 3


def test_the_timeout_ends_the_wait_for_a_missing_rank(processes, job):
    (error,) = processes.run(join_and_look, job(2, TIMEOUT=0.2)[1])
    assert isinstance(error, bf.StallError), error


def lose_the_last_rank():
    bf.init()
    bf.barrier()
    if bf.rank() == bf.size() - 1:
        os._exit(1)
    total = bf.allreduce(torch.ones(1), average=False).item()
    bf.shutdown()
    return total


def test_the_survivors_continue(processes, job):
    assert processes.run(lose_the_last_rank, *job(3, ON_FAILURE="continue")) == [2, 2, None]


def live_ranks_after_a_freeze():
    def main():
        bf.init()
        for _ in range(20):
            bf.allreduce(torch.ones(1))
        return bf.live_ranks()

    return bf.simulate(main, 3, faults=[bf.Fault("freeze", 2, after_messages=10, seconds=10)])[0]


def test_the_failure_timeout_and_the_least_number_of_ranks_are_followed(monkeypatch):
    assert live_ranks_after_a_freeze() == [0, 1, 2]
    monkeypatch.setenv("BLUEFOG_FAILURE_TIMEOUT", "2")
    assert live_ranks_after_a_freeze() == [0, 1]
    monkeypatch.setenv("BLUEFOG_MIN_RANKS", "3")
    with pytest.raises(bf.PeerLostError):
        live_ranks_after_a_freeze()


def test_a_simulation_follows_the_variables(monkeypatch):
    monkeypatch.setenv("BLUEFOG_NODES_PER_MACHINE", "2")
    monkeypatch.setenv("BLUEFOG_SEED", "77")
    seen = bf.simulate(lambda: (bf.machine_rank(), bf.seed()), 4)
    assert seen == [(0, 77), (0, 77), (1, 77), (1, 77)]


def test_each_rank_writes_a_timeline(tmp_path, monkeypatch):
    def main():
        with bf.timeline_context("a row", "an activity"):
            bf.barrier()

    monkeypatch.setenv("BLUEFOG_TIMELINE", f"{tmp_path}/rank")
    bf.simulate(main, 2)
    for rank in range(2):
        events = json.loads((tmp_path / f"rank{rank}.json").read_text())
        assert "an activity" in [event.get("name") for event in events]


def test_a_lower_fusion_threshold_makes_more_operations(tmp_path, monkeypatch):
    def events(prefix):
        monkeypatch.setenv("BLUEFOG_TIMELINE", f"{tmp_path}/{prefix}")
        bf.simulate(average_gradients, 2)
        return len(json.loads((tmp_path / f"{prefix}0.json").read_text()))

    fused = events("fused")
    monkeypatch.setenv("BLUEFOG_FUSION_THRESHOLD", "1")
    assert events("apart") > fused


def test_joining_needs_the_secret(processes, tmp_path):
    joining = {"BLUEFOG_JOIN": f"file://{tmp_path}", "BLUEFOG_TIMEOUT": 0.2}
    without, given = processes.run(join_and_look, joining, joining | {"BLUEFOG_SECRET": "s" * 32})
    assert "BLUEFOG_SECRET" in str(without)
    assert isinstance(given, bf.BluefogError) and "BLUEFOG_SECRET" not in str(given), given


@pytest.mark.parametrize(
    ("rank", "size"),
    [
        ("RANK", "WORLD_SIZE"),
        ("PMI_RANK", "PMI_SIZE"),
        ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
        ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ],
)
def test_a_rendezvous_takes_the_rank_from_the_launcher(rank, size, processes, tmp_path):
    shared = {"BLUEFOG_RENDEZVOUS": f"file://{tmp_path}", size: 2}
    ranks = [shared | {rank: each} for each in range(2)]
    assert look(processes, ranks, "rank", "sum") == [(0, 3), (1, 3)]


@pytest.mark.parametrize(
    ("rank", "size"), [("RANK", "WORLD_SIZE"), ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")]
)
def test_ranks_meet_at_the_master(rank, size, processes):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": probe.getsockname()[1], size: 2}
    ranks = [shared | {rank: each} for each in range(2)]
    assert look(processes, ranks, "rank", "sum") == [(0, 3), (1, 3)]


def test_a_build_can_require_the_extensions(tmp_path):
    build = subprocess.run(
        [sys.executable, "setup.py", "build_ext", "-b", tmp_path, "-t", tmp_path],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"CC": "no-such-compiler", "BLUEFOG_REQUIRE_NATIVE": "1"},
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert build.returncode != 0 and "no-such-compiler" in build.stderr
