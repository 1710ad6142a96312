"""What `new_group` accepts and refuses, and who may use the result."""

import copy
import json
import sys

import numpy as np
import pytest
import torch

import bluefog_lite as bf
from tests.support import jobs
from tests.support.data import close, mine, next_operation_works, raises_soon
from tests.support.groups import inputs_of


@pytest.mark.parametrize("kind", [list, tuple, set, iter, np.array, torch.tensor])
def test_any_collection_of_ranks_is_sorted(kind):
    assert bf.simulate(lambda: bf.new_group(kind([2, 0])).ranks, 3) == [(0, 2)] * 3


@pytest.mark.parametrize(
    ("ranks", "error", "text"),
    [
        ([0, 3], ValueError, "names 3, but only 0 to 2 exist"),
        ([0, -1], ValueError, "names -1"),
        ([0, 0], ValueError, "more than once"),
        ([0.0], TypeError, "must be an integer"),
        ([[0], [1]], TypeError, "must be an integer"),
        (2, TypeError, "must list ranks"),
        (None, TypeError, "must list ranks"),
    ],
)
def test_bad_ranks_on_one_rank_are_an_error_on_all(ranks, error, text):
    def main():
        with raises_soon(bf.MismatchError if bf.rank() else error, text):
            bf.new_group([1, 2] if bf.rank() else ranks)
        group = bf.new_group([0, 1, 2])
        close(bf.allreduce(mine(3), group=group), inputs_of(group, 3).mean(0))

    bf.simulate(main, 3)


@pytest.mark.parametrize("passed", [[[0, 1], [1, 2], [1, 2]], [[0, 1], [], []], [[0], [1], [0, 1]]])
def test_members_that_disagree_are_an_error_on_all_ranks(passed):
    def main():
        with raises_soon(bf.MismatchError, r"rank . passed \[0(, 1)?\], but rank . passed"):
            bf.new_group(passed[bf.rank()])
        next_operation_works()

    bf.simulate(main, 3)


@pytest.mark.parametrize("outsider_passes", [[], [0, 1]])
def test_a_rank_outside_the_group_cannot_use_it(outsider_passes):
    def main():
        group, model = (
            bf.new_group(outsider_passes if bf.rank() == 2 else [0, 1]),
            torch.nn.Linear(1, 1),
        )
        if bf.rank() == 2:
            for call in (
                lambda: bf.allreduce(mine(3), group=group),
                lambda: bf.set_topology("ring", group=group),
                lambda: bf.live_ranks(group),
                lambda: bf.DistributedOptimizer(
                    torch.optim.SGD(model.parameters()), model, group=group
                ),
            ):
                with pytest.raises(ValueError, match="rank 2 is not in the group"):
                    call()
        next_operation_works()
        return bf.rank(group), bf.size(group)

    assert bf.simulate(main, 3) == [(0, 2), (1, 2), (-1, -1)]


def test_only_a_group_of_this_job_is_accepted():
    def main():
        old = bf.new_group([0, 1])
        assert copy.deepcopy({"group": old})["group"] is old
        with pytest.raises(TypeError, match=r"come from bf\.new_group, not be a list"):
            bf.allreduce(mine(3), group=[0, 1])
        bf.shutdown()
        bf.init()
        with pytest.raises(ValueError, match=r"before bf\.shutdown"):
            bf.allreduce(mine(3), group=old)

    bf.simulate(main, 2)


def test_large_groups_that_differ_only_late_are_apart():
    def main():
        groups = [bf.new_group([*range(10), last]) for last in (10, 11)]
        own = [group for group in groups if bf.rank(group) >= 0][:: (-1) ** bf.rank()]
        handles = [bf.allreduce_nonblocking(mine(3), group=group) for group in own]
        for group, handle in zip(own, handles, strict=True):
            close(bf.wait(handle), inputs_of(group, 3).mean(0))

    bf.simulate(main, 12)


WITH_TORCH = """
import json, os, sys, torch, torch.distributed as dist, bluefog_lite as bf
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

def refusal(call):
    try:
        call()
    except (TypeError, ValueError) as error:
        return str(error)

def members(given):
    group = bf.new_group(given)
    return bf.allgather(torch.tensor(bf.rank()), group=group).tolist() if bf.size(group) > 0 else []

bf.init()
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
dist.init_process_group("gloo", f"file://{sys.argv[1]}/store", rank=bf.rank(), world_size=4)
mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
given = [mesh["replicate"], mesh.get_group("shard"), dist.new_group([1, 2, 3]), dist.group.WORLD]
given.append(DeviceMesh("cpu", [3, 1]))
found = [members(each) for each in given]
found += [refusal(lambda: bf.new_group(mesh)), refusal(lambda: bf.barrier(dist.group.WORLD))]
dist.destroy_process_group()
dist.init_process_group("gloo", f"file://{sys.argv[1]}/other", rank=3 - bf.rank(), world_size=4)
found.append(refusal(lambda: bf.new_group(dist.group.WORLD)))
bf.barrier()  # A slower rank may still be connecting to this one.
dist.destroy_process_group()
with open(f"{sys.argv[1]}/{bf.rank()}.json", "w") as file:
    json.dump(found, file)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it names the loopback interface")
def test_the_groups_and_meshes_of_torch(tmp_path):
    jobs.succeed(
        [*jobs.bfrun(4, "--backend", "gloo"), *jobs.warm_python(WITH_TORCH), str(tmp_path)]
    )
    for rank in range(4):
        *groups, grid, direct, renumbered = json.loads((tmp_path / f"{rank}.json").read_text())
        column, row = [rank % 2, rank % 2 + 2], [rank & 2, (rank & 2) + 1]
        assert groups == [column, row, [1, 2, 3] * (rank > 0), [0, 1, 2, 3], [3, 1] * (rank % 2)]
        assert "2 dimensions" in grid and "not be a ProcessGroup" in direct
        assert f"rank {3 - rank} in torch.distributed" in renumbered
