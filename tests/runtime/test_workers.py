"""A rank's worker processes never join the job, and ranks that the user starts still do."""

import multiprocessing
import os
import sys
from unittest import mock

import pytest
import torch

import bluefog_lite as bf
from bluefog_lite.runtime import workers
from bluefog_lite.runtime.settings import Options
from bluefog_lite.runtime.state import Slot, current, process_slot
from tests.support import jobs, parts

SCRIPT = """
import multiprocessing, os, sys, torch, bluefog_lite as bf
from torch.utils.data import DataLoader

bf.init()
os.environ.update(RANK=str(bf.rank()), WORLD_SIZE=str(bf.size()))  # for other libraries
bf.set_topology("ring")
bf.barrier()
PLACE = [bf.rank(), bf.size(), bf.local_rank(), bf.seed(), *bf.in_neighbor_ranks()]

class Places:
    def __len__(self):
        return 1

    def __getitem__(self, index):
        bf.init()
        return PLACE

if __name__ == "__main__":
    method = sys.argv[1 + bf.rank()]
    multiprocessing.set_forkserver_preload(sys.argv[3:])
    loader = DataLoader(Places(), None, num_workers=1, multiprocessing_context=method)
    assert list(loader) == [PLACE]
    assert bf.allreduce(torch.ones(1), average=False) == 2
    print("checked\\n", end="")
"""


def run_script(folder, launcher, *arguments):
    (folder / "script.py").write_text(SCRIPT)
    command = [*launcher, "python", "script.py", *arguments]
    job = jobs.run(command, cwd=folder, timeout=150, BLUEFOG_TIMELINE=str(folder / "timeline"))
    assert (job.returncode, job.stdout) == (0, "checked\n" * 2), job.stderr


def test_init_at_module_level_with_data_loaders(tmp_path):
    run_script(tmp_path, jobs.bfrun(2), "spawn", "forkserver")


@pytest.mark.stress
@pytest.mark.parametrize("name", ["Open MPI", "gloo", "continue", "PMI_ID"])
def test_the_same_under_other_launchers_with_a_preloaded_script(tmp_path, open_mpi, name):
    launcher = {
        "Open MPI": [*parts.bfrun_in(open_mpi), "-np", "2"],
        "gloo": jobs.bfrun(2, "--backend", "gloo"),
        "continue": jobs.bfrun(2, "--on-failure", "continue"),
        "PMI_ID": jobs.bfrun(2, "--extra-mpi-flags", "-pmi-port"),
    }[name]
    run_script(tmp_path, launcher, "spawn", "forkserver", "script")


@pytest.mark.stress
def test_ranks_that_torch_multiprocessing_starts(tmp_path):
    (tmp_path / "script.py").write_text("""
import os, sys, torch, bluefog_lite as bf
bf.init()

def main(rank):
    bf.init(rendezvous=f"file://{os.getcwd()}", rank=rank, world_size=2)
    assert bf.allgather(torch.tensor(bf.rank())).tolist() == [0, 1]
    bf.shutdown()
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1")
    bf.init()
    assert bf.allgather(torch.tensor(bf.rank())).tolist() == [0, 1]
    bf.shutdown()

if __name__ == "__main__":
    torch.multiprocessing.spawn(main, nprocs=2)
""")
    port = str(parts.free_port())
    jobs.succeed([sys.executable, "script.py"], cwd=tmp_path, MASTER_PORT=port)


TORCHRUN = {"RANK": "2", "WORLD_SIZE": "3", "MASTER_ADDR": "127.0.0.1"}
EXPLICIT = {"rendezvous": "redis://:secret@127.0.0.1", "rank": 2, "world_size": 3}


@pytest.fixture
def become_child(monkeypatch):
    """Makes this process look like a child of the last rank of a job."""

    def become(stage, variables, options, size=3):
        os.environ.update(variables)
        contexts = bf.simulate(current, size, ranks_per_machine=2, seed=7)
        workers.describe_to_workers(contexts[-1], Options(**options))
        if stage != "no child":
            monkeypatch.setattr(sys, "orig_argv", ["-c", "from multiprocessing.spawn import main"])
        parent = mock.Mock() if stage in ("running", "loading data") else None
        monkeypatch.setattr(multiprocessing, "parent_process", lambda: parent)
        monkeypatch.setattr(workers, "get_worker_info", lambda: stage == "loading data" or None)
        return contexts[-1]

    with mock.patch.dict(os.environ), mock.patch.dict(vars(process_slot), vars(Slot())):
        yield become


def is_taken_for_a_worker(**options):
    return workers.init_in_worker(Options(**options), None, False)


@pytest.mark.parametrize(
    ("stage", "parent", "variables", "options", "is_worker"),
    [
        ("importing", (TORCHRUN, {}), {}, {}, True),
        ("importing", (TORCHRUN, {}), {"MASTER_PORT": "1"}, {}, True),
        ("importing", (TORCHRUN, {}), {"RANK": "0"}, {}, False),
        ("importing", ({}, EXPLICIT), {}, EXPLICIT | {"run_id": "drawn at random"}, True),
        ("importing", ({}, EXPLICIT), {}, EXPLICIT | {"rank": 1}, False),
        ("importing", ({}, {}, 1), {}, {}, True),
        ("importing", ({}, {}, 1), TORCHRUN | {"RANK": "0"}, {}, False),
        ("running", (TORCHRUN, {}), {}, {}, True),
        ("running", (TORCHRUN, {}), {"MASTER_PORT": "1"}, {}, False),
        ("running", (TORCHRUN, {}), {}, EXPLICIT, False),
        ("running", ({}, EXPLICIT), {}, EXPLICIT, True),
        ("running", ({}, EXPLICIT), {}, EXPLICIT | {"run_id": "another job"}, False),
        ("running", ({}, {}, 1), {}, {"seed": 1}, False),
        ("loading data", ({}, EXPLICIT), {}, {}, True),
        ("no child", (TORCHRUN, {}), {}, {}, False),
    ],
)
def test_who_is_a_worker(become_child, stage, parent, variables, options, is_worker):
    become_child(stage, *parent)
    os.environ.update(variables)
    assert is_taken_for_a_worker(**options) == is_worker


def test_a_child_may_take_the_place_of_a_rank_that_has_left(become_child):
    become_child("running", TORCHRUN, {})
    workers.note_shutdown()
    assert not is_taken_for_a_worker()


def test_a_data_loaders_worker_does_not_join_before_its_parent(become_child):
    become_child("loading data", TORCHRUN, {})
    del os.environ[workers._VARIABLE]
    with pytest.raises(bf.BluefogError, match="worker cannot join"):
        bf.init(timeout=1)


def test_a_worker_knows_its_parents_place_and_cannot_communicate(become_child):
    parent = become_child("importing", TORCHRUN, {})
    bf.init("directed_ring", on_failure="continue", timeout=1)
    assert (bf.rank(), bf.size(), bf.local_rank(), bf.machine_rank()) == (2, 3, 0, 1)
    assert bf.seed() == parent.seed and len(bf.in_neighbor_ranks()) == 1
    model = torch.nn.Linear(2, 2)
    for call in (
        lambda: bf.allreduce(torch.ones(1)),
        lambda: bf.neighbor_allreduce(torch.ones(1)),
        lambda: bf.neighbor_allreduce_nonblocking(torch.ones(100_000)),
        lambda: bf.win_create(torch.ones(1), "window"),
        lambda: bf.DistributedOptimizer(torch.optim.SGD(model.parameters()), model),
    ):
        with pytest.raises(bf.BluefogError, match=r"worker of rank 2.*__main__"):
            call()
    bf.shutdown()
    assert not bf.is_initialized()
