"""What the ranks of `test_real_gpus.py` run. The argument is a function's name."""

import contextlib
import faulthandler
import os
import signal
import sys

import torch

import bluefog_lite as bf
from benchmarks import gpu_jobs
from benchmarks.gpu_jobs import IS_REHEARSAL
from tests.compute.support import check_quantizers
from tests.gpu import checks
from tests.gpu.kernel_checks import check_gathering_and_scattering, check_kernel
from tests.gpu.stand_in.world import World
from tests.support.data import close, mine, of_all, of_rank
from tests.support.rotating import check_rotations
from tests.support.training import seeded

SECONDS = 60  # After this time, a rank prints the stacks of its threads and ends.
KERNEL_CHECKS = {
    "mixing": check_kernel,
    "gathering": check_gathering_and_scattering,
    "quantizing": check_quantizers,
    "rotating": check_rotations,
}


def through_the_host(device):
    checks.global_operations(device)
    checks.training(device)


def abort(device):
    if not IS_REHEARSAL:  # `make test` runs this check on the stand-in.
        checks.an_abort_mixes_nothing(device)


def loss(device):
    """Rank 2 dies with an average under way, in which the others must stand in for it."""
    bf.set_topology("full")
    x, values = mine(1 << 22).to(device), of_all(1 << 22)
    close(bf.allreduce(x).cpu(), values.mean(0))
    if bf.rank() == 2:
        bf.neighbor_allreduce_nonblocking(x)
        os.kill(os.getpid(), signal.SIGKILL)
    third = 3 * bf.neighbor_allreduce(x).cpu() - values[:2].sum(0)
    allowed = values[2], values[bf.rank()], values[:2].mean(0)  # The last is the healed graph's.
    assert any(torch.allclose(third, each) for each in allowed)
    for call in (bf.allreduce, bf.allreduce, bf.neighbor_allreduce):
        close(call(x).cpu(), values[:2].mean(0))


def fsdp(device):
    """Two replicas of two shards must equal two whole models that gossip."""
    import torch.distributed as dist
    from torch.distributed.fsdp import fully_shard

    def fit(model, ranks, **options):
        inner = torch.optim.AdamW(model.parameters(), 0.05, foreach=False)
        optimizer = bf.DistributedOptimizer(inner, model, algorithm="atc", **options)
        for step in range(4):
            optimizer.zero_grad()
            batch = torch.cat([of_rank(each, 4, 3, seed=step) for each in ranks]) / 10
            model(batch.to(device)).square().mean().backward()
            optimizer.step()
        return model.weight

    def network():
        return seeded(torch.nn.Linear(3, 5).double(), 0).to(device)

    dist.init_process_group("gloo" if IS_REHEARSAL else "nccl")
    mesh = dist.init_device_mesh(device.type, (2, 2), mesh_dim_names=("replicate", "shard"))
    sharded = fit(fully_shard(network(), mesh=mesh["shard"]), [bf.rank()]).full_tensor()
    whole = fit(network(), mesh["shard"].mesh.tolist(), group=bf.new_group(mesh["replicate"]))
    torch.testing.assert_close(sharded.detach(), whole.detach())
    dist.destroy_process_group()


def main(name):
    faulthandler.dump_traceback_later(SECONDS, exit=True)
    device = gpu_jobs.join(may_share=name != "through_the_host", timeout=SECONDS)
    if name in KERNEL_CHECKS:
        with World() if IS_REHEARSAL else contextlib.nullcontext():
            KERNEL_CHECKS[name](device)
    else:
        (globals() | vars(checks))[name](device)
    sys.stdout.write(f"passed by {'NCCL' if bf.nccl_built() else 'the host'}\n")


if __name__ == "__main__":
    main(sys.argv[1])
