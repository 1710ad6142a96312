"""`compression="auto"` and a chain of fused optimizers, on GPUs that are stood in for."""

import torch

import bluefog_lite as bf
from tests.gpu.stand_in.world import World
from tests.support.training import network, train


def test_all_ranks_time_their_gpus_and_make_one_choice():
    def main():
        model = network(bf.rank()).float()
        members = [torch.optim.AdamW(model[i].parameters(), fused=True) for i in (0, 2)]
        optimizer = bf.DistributedOptimizer(members, model, compression="auto")
        train(model, optimizer, range(5), loss=lambda: model(torch.ones(3) * bf.rank()).sum())
        return optimizer.state_dict()["bluefog"]["choice"]

    with World() as world:
        first, *others = world.run(main, 3)
    assert first["is_made"] and others == [first] * 2
