"""Checks of sharded and DDP replicas, which every rank of one real job of 4 runs."""

import sys
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import bluefog_lite as bf
from tests.support.data import close, of_rank, same
from tests.support.dense import nesterov
from tests.support.internals import matcher
from tests.support.training import seeded, train

OUTER = {"outer_optimizer": nesterov, "local_steps": 2}


def network(seed=0):
    """Its shards are uneven, and the last bias leaves one of them empty."""
    return seeded(nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1)).double(), seed)


def sharded(mesh, seed=0):
    model = network(seed)
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def wrap(model, **options):
    inner = torch.optim.AdamW(model.parameters(), lr=0.05, foreach=False)
    return bf.DistributedOptimizer(inner, model, **options)


def whole(model):
    values = model.state_dict().values()
    return torch.cat(
        [(x.full_tensor() if hasattr(x, "full_tensor") else x).flatten() for x in values]
    )


def shards_equal_whole_replicas(mesh, folder):
    replica, column = mesh["shard"].mesh.tolist(), bf.new_group(mesh["replicate"])
    for options in [
        {},
        {"broadcast": False, "compression": "bf16"},
        {"delay": 1},
        {**OUTER, "topology": "full"},
        {**OUTER, "delay": 1},
        {"algorithm": "gradient_tracking"},
    ]:
        model, plain = sharded(mesh["shard"], replica[0]), network(replica[0])
        options |= {"gain": False}  # Each shard measures its own.
        optimizer, expected = wrap(model, **options), wrap(plain, group=column, **options)
        train(model, optimizer, range(5), bf.rank())
        train(plain, expected, range(5), *replica)
        close(whole(model), whole(plain))
    assert bf.consensus_distance(model) == pytest.approx(bf.consensus_distance(plain, group=column))
    batch = of_rank(0, 2, 3)
    with torch.no_grad():
        own = model(batch)  # This leaves gathered parameters in the root module.
        with bf.averaged(model), bf.averaged(plain, group=column):
            close(model(batch), plain(batch))
        same(model(batch), own)


def a_chain_takes_one_automatic_choice_on_all_shards(mesh, folder):
    model = sharded(mesh["shard"])
    members = [torch.optim.AdamW(model[i].parameters(), 0.05, foreach=False) for i in (0, 2)]
    optimizer = bf.DistributedOptimizer(members, model, compression="auto")
    train(model, optimizer, range(5), bf.rank())
    choice = optimizer.state_dict()["bluefog"]["choice"]
    dist.all_gather_object(choices := [None] * 4, choice)
    assert choices == [choice] * 4 and choice["is_made"] and "algorithm" not in choice["options"]
    bf.save_checkpoint(folder / "chain", model, optimizer)
    train(model, optimizer, [5], bf.rank())
    expected = whole(model)
    bf.load_checkpoint(folder / "chain", model, optimizer)
    train(model, optimizer, [5], bf.rank())
    same(whole(model), expected)


def one_bit_overlaps_and_sends_only_the_shard(mesh, folder):
    model = fully_shard(seeded(nn.Linear(3, 20_000).double()), mesh=mesh["shard"])
    optimizer = wrap(model, compression="1bit", gain=False, drift_correction=False)
    calls, sent = sum(matcher().counts.values()), optimizer.gossip_stats()["bytes_sent"]
    model(of_rank(bf.rank(), 3)).sum().backward()
    assert sum(matcher().counts.values()) == calls + 1
    optimizer.step()
    assert 40_000 / 8 < optimizer.gossip_stats()["bytes_sent"] - sent < 40_000 / 6
    mean = bf.allreduce(whole(model))
    for _ in range(40):
        optimizer.zero_grad()
        optimizer.step()
    assert (whole(model) - mean).abs().max() < 1e-4


def ddp_within_replicas(mesh, folder):
    crossed = DeviceMesh("cpu", [[0, 3], [1, 2]], mesh_dim_names=("replicate", "shard"))
    replica, column = crossed["shard"].mesh.tolist(), bf.new_group(crossed["replicate"])
    model = DistributedDataParallel(network(replica[0]), process_group=crossed["shard"].get_group())
    plain = network(replica[0])
    optimizer = wrap(model, compression="1bit")
    train(model, optimizer, range(4), bf.rank())
    train(plain, wrap(plain, compression="1bit", group=column), range(4), *replica)
    close(whole(model), whole(plain))
    bf.save_checkpoint(folder / "ddp", model, optimizer)
    with bf.averaged(model):
        torch.save(model.module.state_dict(), folder / f"ddp mean {bf.rank()}.pt")


def only_a_measured_topology_in_force_is_refused(mesh, folder):
    model = DistributedDataParallel(network(), process_group=mesh["shard"].get_group())
    column = bf.new_group(mesh["replicate"])
    bf.set_topology("auto", group=column)
    with pytest.raises(ValueError, match="could choose different ones"):
        wrap(model, group=column)
    bf.set_topology("ring", group=column)
    bf.set_machine_topology("auto", group=column)
    train(model, wrap(model, group=column), range(1), bf.rank())
    with pytest.raises(ValueError, match="could choose different ones"):
        wrap(model, group=column, hierarchical=True)


def warnings_and_refusals(mesh, folder):
    def expect(text):
        return pytest.warns(match=text) if bf.rank() == 0 else warnings.catch_warnings()

    with expect("gossip saves nothing. Remove it"):
        wrap(DistributedDataParallel(network()))
    optimizer = wrap(inner := network())
    with expect("gossip saves nothing"):
        train(DistributedDataParallel(inner), optimizer, range(2), bf.rank())
    with expect("nobody to gossip with"):
        train(model := sharded(mesh), wrap(model), range(2), bf.rank())
    with pytest.raises(bf.MismatchError, match=r"the shard \[0\] of \[2\].*the shard \[1\]"):
        wrap(sharded(mesh["shard"]), group=bf.new_group(range(4)))
    with pytest.raises(ValueError, match="takes no sharded model"):
        wrap(sharded(mesh["shard"]), algorithm="gradient_allreduce")
    with pytest.raises(ValueError, match="before fully_shard"):
        bf.load_checkpoint(folder / "ddp", sharded(mesh["shard"]))


def mean_outer_momentum(optimizer, mesh):
    """Return that of the first weight, which is sharded over a mesh unless that is None."""
    outer = optimizer.state_dict()["bluefog"]["pipeline"]["outer"]
    own = outer["fragment 0"]["outer"]["state"][0]["momentum_buffer"]
    return bf.allreduce(own if mesh is None else bf.allgather(own, group=bf.new_group(mesh)))


def checkpoints(mesh, folder):
    for index, options in enumerate([{"compression": "1bit"}, {**OUTER, "delay": 1}]):
        first, second = sharded(mesh["shard"]), sharded(mesh["shard"], 7)
        optimizer, resumed = wrap(first, **options), wrap(second, **options)
        with bf.CheckpointManager(folder / "sharded", first, optimizer, background=True) as manager:
            train(first, optimizer, range(2), bf.rank())
            with bf.averaged(first):
                mean = whole(first)
            momentum = mean_outer_momentum(optimizer, mesh["shard"]) if index else None
            manager.save(index)
            train(first, optimizer, range(2, 5), bf.rank())
        assert bf.CheckpointManager(folder / "sharded", second, resumed).resume() == {"step": index}
        train(second, resumed, range(2, 5), bf.rank())
        same(whole(second), whole(first))
    torch.save(mean, folder / f"sharded mean {bf.rank()}.pt")
    for other, within in [(sharded(mesh["replicate"]), mesh["replicate"]), (network(), None)]:
        optimizer = wrap(other, **options)
        with warnings.catch_warnings(record=True, action="always") as warned:
            bf.load_checkpoint(folder / "sharded" / "step-1", other, optimizer)
        assert len(warned) == (bf.rank() == 0)
        close(whole(other), mean)
        assert optimizer.state[other[0].weight]["step"] == optimizer.steps_taken == 2
        close(mean_outer_momentum(optimizer, within), momentum)
        train(other, optimizer, range(2), bf.rank())


def a_replica_without_all_of_its_files_is_left_out(mesh, folder):
    model, other = sharded(mesh["shard"]), sharded(mesh["shard"], 7)
    train(model, optimizer := wrap(model), range(2), bf.rank())
    for index, pattern in enumerate(["rank1.pt", "replica0/*.distcp"]):
        bf.save_checkpoint(place := folder / f"incomplete {index}", model, optimizer)
        if bf.rank() == 0:
            next(place.glob(f"*/{pattern}")).unlink()
        with warnings.catch_warnings(record=True, action="always") as warned:
            bf.load_checkpoint(place, other, wrap(other))
        assert bf.rank() or "files of the ranks [0, 1]" in str(warned[0].message)
        same(whole(other), bf.broadcast(whole(model), 2))


def weights_are_the_same_within_a_replica(mesh, folder):
    ddp = DistributedDataParallel(network(), process_group=mesh["shard"].get_group())
    for model in (sharded(mesh["shard"]), ddp):
        optimizer = wrap(model)
        optimizer.set_samples(1 + bf.rank())
        train(model, optimizer, [0], bf.rank())
        assert optimizer.gossip_stats()["weight"] == (0.6 if bf.rank() < 2 else 1.4)


def buffers_are_averaged_within_a_replica_too(mesh, folder):
    model = network()
    model.register_buffer("statistic", torch.tensor(float(bf.rank())))
    fully_shard(model, mesh=mesh["shard"])
    with bf.averaged(model):
        assert model.statistic == 1.5
    assert model.statistic == bf.rank()
    under_ddp = DistributedDataParallel(network(), process_group=mesh["shard"].get_group())
    with pytest.raises(ValueError, match="would mix at its own times"):
        wrap(under_ddp, algorithm="async_push_sum")


if __name__ == "__main__":
    dist.init_process_group("gloo")  # bfrun has set its variables.
    bf.init(timeout=60)
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    warnings.filterwarnings("error", module="bluefog_lite|__main__")
    for check in [
        shards_equal_whole_replicas,
        a_chain_takes_one_automatic_choice_on_all_shards,
        one_bit_overlaps_and_sends_only_the_shard,
        ddp_within_replicas,
        only_a_measured_topology_in_force_is_refused,
        warnings_and_refusals,
        checkpoints,
        a_replica_without_all_of_its_files_is_left_out,
        weights_are_the_same_within_a_replica,
        buffers_are_averaged_within_a_replica_too,
    ]:
        check(grid, Path(sys.argv[1]))
    bf.barrier()
    dist.destroy_process_group()
    print("checked")
