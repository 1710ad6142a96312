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
from bluefog_lite.backends.nccl.order import torch_uses_nccl
from tests.compute.support import check_quantizers
from tests.gpu import checks
from tests.gpu.kernel_checks import (
    check_drift,
    check_gathering_and_scattering,
    check_kernel,
    check_signs,
)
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
    "signs": check_signs,
    "drift": check_drift,
}


def through_the_host(device):
    checks.global_operations(device)
    checks.training(device)


def running_ahead(device):
    """A step returns while the GPU is still busy with the pass before it."""
    for options in ({"algorithm": "atc"}, {"algorithm": "gradient_allreduce"}):
        model = torch.nn.Linear(300, 300, device=device)
        optimizer = bf.DistributedOptimizer(torch.optim.AdamW(model.parameters()), model, **options)
        for step in range(12):
            optimizer.zero_grad()
            loss = model(torch.full((300,), bf.rank() + 1.0, device=device)).square().mean()
            is_slow = step > 8 and not IS_REHEARSAL
            if is_slow:
                torch.cuda._sleep(1_000_000_000)
                the_pass = torch.cuda.current_stream().record_event()
            loss.backward()
            optimizer.step()
            optimizer.gossip_stats()
            assert not (is_slow and the_pass.query())
        assert bf.consensus_distance(model) < 1e-5


def lightning(device):
    """SyncBatchNorm and `sync_dist` make NCCL calls of torch's in every step."""
    import lightning

    from bluefog_lite.integrations.lightning import GossipStrategy

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            layers = torch.nn.Linear(3, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 1)
            self.network = seeded(torch.nn.Sequential(*layers), 0)

        def training_step(self, batch, _):
            loss = (self.network(batch) - batch[:, :1]).square().mean()
            self.log("loss", loss, sync_dist=True)
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.05)

    trainer = lightning.Trainer(
        accelerator=device.type,
        devices=bf.size() if IS_REHEARSAL else gpu_jobs.count_gpus(),
        num_nodes=1 if IS_REHEARSAL else bf.size() // gpu_jobs.count_gpus(),
        strategy=GossipStrategy(),
        sync_batchnorm=not IS_REHEARSAL,
        max_epochs=3,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    data = torch.randn(1024, 3, generator=torch.Generator().manual_seed(0))
    trainer.fit(Module(), torch.utils.data.DataLoader(data, 32))
    assert trainer.callback_metrics["loss"] < 0.2 and torch_uses_nccl() != IS_REHEARSAL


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
        # Each shard would measure a gain of its own.
        optimizer = bf.DistributedOptimizer(inner, model, algorithm="atc", gain=False, **options)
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
