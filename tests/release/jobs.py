"""The stored runs that need a torch process group, and therefore real processes.

Each job returns its training, and the functions that save and load it. As in `runs.py`, the stored
values depend on every number here.
"""

from dataclasses import replace
from functools import partial

import torch.distributed as dist

import bluefog_lite as bf
from tests.release import runs

COMPRESSED = replace(runs.rounding("1bit", delay=2), inner=runs.adamw)


def sharded(folder, seed):
    """Two replicas of two shards each gossip with one another."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))

    def shard(model):
        return runs.adamw(fully_shard(model, mesh=mesh["shard"]))

    training = runs.Training(replace(COMPRESSED, inner=shard), seed)
    saved = folder, training.model, training.optimizer
    return training, partial(bf.save_checkpoint, *saved), partial(bf.load_checkpoint, *saved)


def torch_checkpoint(folder, seed):
    """This is the manual's recipe for `torch.distributed.checkpoint`."""
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    training, key = runs.Training(COMPRESSED, seed), f"rank{bf.rank()}"
    model, optimizer = training.model, training.optimizer

    def save():
        dcp.save({key: list(get_state_dict(model, optimizer))}, checkpoint_id=folder)

    def load():
        state = {key: list(get_state_dict(model, optimizer))}
        dcp.load(state, checkpoint_id=folder)
        values, optimizer_state = state[key]
        set_state_dict(model, optimizer, model_state_dict=values, optim_state_dict=optimizer_state)

    return training, save, load


def accelerate(folder, seed):
    from bluefog_lite.integrations.accelerate import GossipAccelerator

    accelerator = GossipAccelerator(cpu=True, gossip={"compression": "1bit"})

    def prepare(inner, model):
        return accelerator.prepare(model, inner)[1]

    training = runs.Training(replace(COMPRESSED, wrap=prepare), seed)
    save, load = accelerator.save_state, accelerator.load_state
    return training, partial(save, str(folder)), partial(load, str(folder))


JOBS = {job.__name__: job for job in (sharded, torch_checkpoint, accelerate)}


def run(job, folder, is_saving=False):
    """Train and save, or else load. Return the parameters then, and after some more steps."""
    dist.init_process_group("gloo")
    bf.init()
    training, save, load = job(folder, seed=0 if is_saving else 50)
    if is_saving:
        training.train(0, runs.STEPS_BEFORE)
        save()
    else:
        load()
    saved = runs.flat(training.model).tolist()
    training.train(runs.STEPS_BEFORE, runs.STEPS_AFTER)
    later = runs.flat(training.model).tolist()
    bf.shutdown()
    dist.barrier()
    return saved, later
