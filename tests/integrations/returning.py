"""Each rank runs this with a stack's name and a folder. Rank 0 kills itself once, and returns."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import torch
from torch.utils.data import DataLoader

import bluefog_lite as bf

SAMPLES, BATCH, KILL_AT, DECAY = 60, 2, 7, 0.999
DATA = torch.arange(SAMPLES, dtype=torch.float32)[:, None]


def note(**row):
    with (FOLDER / "rows").open("a") as file:
        file.write(json.dumps({"rank": bf.rank(), "is_late": bf.joined_late(), **row}) + "\n")


def on_step(step, epoch, batch, optimizer):
    """Note a step that is about to be taken."""
    rate = optimizer.param_groups[0]["lr"]
    note(step=step, epoch=epoch, batch=batch.flatten().tolist(), rate=rate, live=bf.live_ranks())
    if (bf.rank(), step, bf.joined_late()) == (0, KILL_AT, False) and "calm" not in sys.argv:
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(0.05 * (len(bf.live_ranks()) < bf.size()))


def is_done(epoch):
    """Return on all ranks whether a whole epoch has passed with the late rank."""
    (late_since,) = bf.allgather(torch.tensor([[FIRST.setdefault("epoch", epoch)]])).max(0).values
    return epoch > late_since > 0 or ("calm" in sys.argv and epoch >= int(sys.argv[-1]))


def parts():
    torch.manual_seed(0)
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 1e-4, momentum=0.5)
    loaders = DataLoader(DATA, BATCH, shuffle=True), DataLoader(DATA, 16)
    return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, DECAY), *loaders


def loss_of(model, batch):
    return (model(batch) - batch).square().mean()


def own_loop(stack, backward, save, model, optimizer, scheduler, loader, held_out):
    for epoch in range(stack.epoch, 10_000):
        for batch in loader:
            optimizer.zero_grad()
            backward(loss_of(model, batch))
            on_step(stack.steps_taken, epoch, batch, optimizer)
            optimizer.step()
            scheduler.step()
        with stack.averaged(), torch.no_grad():
            note(epoch=epoch, loss=sum(loss_of(model, batch).item() for batch in held_out))
        save()
        if is_done(epoch):
            break


def accelerator():
    from accelerate.utils import ProjectConfiguration

    from bluefog_lite.integrations.accelerate import GossipAccelerator

    saves = ProjectConfiguration(FOLDER / "run", automatic_checkpoint_naming=True, total_limit=2)
    stack = GossipAccelerator(project_config=saves)
    prepared = stack.prepare(*parts())
    if (FOLDER / "run" / "checkpoints").exists():
        stack.load_state()
        saves.iteration = stack.epoch
    assert len(prepared[3]) == SAMPLES // (3 * BATCH)
    own_loop(stack, stack.backward, stack.save_state, *prepared)
    note(is_main=stack.is_main_process)


def fabric():
    import lightning

    from bluefog_lite.integrations.lightning import GossipStrategy

    stack = lightning.Fabric(accelerator="cpu", strategy=GossipStrategy())
    stack.launch()
    model, optimizer, scheduler, *loaders = parts()
    model, optimizer = stack.setup(model, optimizer)
    bf.register_state(scheduler=scheduler)
    loaders, file = stack.setup_dataloaders(*loaders), FOLDER / "last.ckpt"
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    if file.exists():
        stack.load(file, state)
    prepared = model, optimizer, scheduler, *loaders
    own_loop(stack.strategy, stack.backward, lambda: stack.save(file, state), *prepared)
    note(is_main=stack.is_global_zero)


def lightning():
    import lightning
    from lightning.pytorch.callbacks import EarlyStopping, EMAWeightAveraging, ModelCheckpoint

    from bluefog_lite.integrations.lightning import GossipStrategy

    model, optimizer, scheduler, loader, held_out = parts()

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            on_step(self.global_step, self.current_epoch, batch, optimizer)
            self.log("rank", float(bf.rank()), sync_dist=True)
            return loss_of(model, batch)

        def on_train_start(self):
            if bf.joined_late():
                assert average._average_model.n_averaged >= self.global_step - 1 > KILL_AT
                assert "loss" in trainer.callback_metrics

        def validation_step(self, batch):
            self.log("loss", loss_of(model, batch))

        def on_train_epoch_end(self):
            if len(bf.live_ranks()) == 3:
                assert trainer.callback_metrics["rank"] == 1
            note(epoch=self.current_epoch, loss=trainer.callback_metrics["loss"].item())
            trainer.should_stop = bool(is_done(self.current_epoch))

        def configure_optimizers(self):
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    module, file = Module(), FOLDER / "run" / "last.ckpt"
    module.model = model
    saves = ModelCheckpoint(file.parent, monitor="loss", save_top_k=2, save_last=True)
    average = EMAWeightAveraging(decay=0.5)
    trainer = lightning.Trainer(
        strategy=GossipStrategy(),
        callbacks=[saves, average, EarlyStopping("loss", patience=10_000)],
        default_root_dir=FOLDER,
        max_epochs=10_000,
        enable_progress_bar=False,
    )
    trainer.fit(module, loader, held_out, ckpt_path=file if file.exists() else None)
    assert len(list(file.parent.glob("epoch*.ckpt"))) == 2 and Path(saves.best_model_path).exists()
    note(is_main=trainer.is_global_zero)


if __name__ == "__main__":
    FOLDER, FIRST = Path(sys.argv[2]), {}
    globals()[sys.argv[1]]()
