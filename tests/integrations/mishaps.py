"""Scripts that need a job of their own. The arguments are a function's name and a folder."""

import contextlib
import os
import signal
import sys
from pathlib import Path

import pytest
import torch

import bluefog_lite as bf
from tests.integrations import small
from tests.integrations.small import STEPS, flat


def fit_until_stopped(folder, **hooks):
    from lightning.pytorch.callbacks import OnExceptionCheckpoint

    made = small.lightning_trainer({}, max_epochs=-1, callbacks=[OnExceptionCheckpoint(folder)])
    made.fit(small.lightning_module(**hooks), small.loader(False), small.loader(False))


def one_rank_raises(folder, rank):
    def fail(module, *_):
        if (bf.rank(), module.global_step) == (int(rank), STEPS + 1):
            torch.save(module.state_dict(), folder / "own.pt")
            raise KeyError("a bad batch")

    fit_until_stopped(folder, on_before_backward=fail)


def trains_for_ever(folder):
    fit_until_stopped(folder, on_train_epoch_end=lambda _: (folder / "training").touch())


def gets_slurms_signal(folder):
    import lightning.pytorch as pl

    from bluefog_lite.integrations.lightning import GossipStrategy

    def send(module, *_):
        if (bf.rank(), module.global_step) == (1, 2):
            os.kill(os.getpid(), signal.SIGUSR1)

    rank = os.environ.pop("RANK")
    os.environ.update(SLURM_JOB_ID="7", SLURM_NTASKS="2", SLURM_NTASKS_PER_NODE="2")
    os.environ.update(SLURM_PROCID=rank, SLURM_LOCALID=rank, SLURM_NODEID="0")
    made = pl.Trainer(strategy=GossipStrategy(), devices=2, max_epochs=-1, default_root_dir=folder)
    made.fit(small.lightning_module(on_train_batch_end=send), small.loader(False))


def without_lightning(folder):
    sys.modules["lightning"] = None
    import pytorch_lightning

    module = small.lightning_module(package=pytorch_lightning)
    small.lightning_trainer({}, pytorch_lightning).fit(module, small.loader(False))
    assert not bf.allreduce(module.trained[-1]).equal(module.trained[-1])
    assert bf.consensus_distance(module) == 0


def loop_in(stack):
    made, plain = getattr(small, stack)({"compression": "1bit"}), small.network()
    prepare = made.setup if stack == "fabric" else made.prepare
    return made, *prepare(plain, small.sgd(plain.parameters()))


def saves_in_each_stack(folder):
    made = small.lightning_trainer({"compression": "1bit"})
    made.fit(small.lightning_module(), small.loader(False))
    made.save_checkpoint(folder / "lightning.ckpt")
    made, model, optimizer = loop_in("fabric")
    small.train(made, model, optimizer, False)
    made.save(folder / "fabric.ckpt", {"model": model, "optimizer": optimizer, "step": STEPS})
    torch.save(bf.allreduce(flat(model)), folder / f"mean {bf.rank()}.pt")
    made, model, optimizer = loop_in("accelerator")
    small.train(made, model, optimizer, False)
    made.save_state(folder / "accelerator")
    small.trainer(folder, {}, False, save_strategy="steps", save_steps=STEPS).train()


def resumes_in_each_stack(folder):
    def warns():
        return contextlib.nullcontext() if bf.rank() else pytest.warns(match="2 ranks")

    module = small.lightning_module()
    made = small.lightning_trainer({"compression": "1bit"}, max_epochs=3)
    with warns():
        made.fit(module, small.loader(False), ckpt_path=folder / "lightning.ckpt")
    assert (made.global_step, len(module.trained)) == (3 * STEPS, STEPS)
    for stack in ["fabric", "accelerator"]:
        made, model, optimizer = loop_in(stack)
        state = {"model": model, "optimizer": optimizer, "step": 0}
        with warns():
            if stack == "fabric":
                made.load(folder / "fabric.ckpt", state)
                assert state["step"] == STEPS
            else:
                made.load_state(folder / "accelerator")
        torch.testing.assert_close(flat(model), torch.load(folder / "mean 0.pt"))
        small.train(made, model, optimizer, False)
    made = small.trainer(folder, {}, False)
    with warns():
        made.train(str(folder / f"checkpoint-{STEPS}"))
    assert (made.state.global_step, len(made.model.trained)) == (2 * STEPS, STEPS)


if __name__ == "__main__":
    bf.init()
    globals()[sys.argv[1]](Path(sys.argv[2]), *sys.argv[3:])
