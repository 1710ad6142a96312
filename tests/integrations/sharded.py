"""Four ranks run this with a folder. Replicas of two ranks must train as whole models would."""

import sys
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch.utils.data import DataLoader

import bluefog_lite as bf
from tests.integrations.stacks import (
    CLIP,
    DATA,
    RATE,
    TEXTS,
    adamw,
    loss_of,
    make_model,
    record_batches,
)

STEPS, BATCH = 4, 2
TEXTBOOK = {"gain": False, "drift_correction": False}  # Each shard would have a gain of its own.


def expected_mean(batches):
    """Train two whole models in plain torch, each on two ranks' batches, and mix them."""
    models = [make_model(), make_model()]
    optimizers = list(map(adamw, models))
    for batch in batches:
        together = bf.allgather(batch).chunk(2)
        starts = [[x.detach().clone() for x in each.parameters()] for each in models]
        for model, optimizer, texts, own in zip(models, optimizers, together, starts, strict=True):
            optimizer.zero_grad()
            model(texts, labels=texts).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
            optimizer.step()
            for x, start, a, b in zip(model.parameters(), own, *starts, strict=True):
                x.data += (a + b) / 2 - start
    for a, b in zip(*(each.parameters() for each in models), strict=True):
        a.data.lerp_(b.data, 0.5)
    return models[0].eval()


def assert_equal(state, model, prefix=""):
    expected = model.state_dict()
    assert len(state) >= len(expected) - 1
    for name, value in state.items():
        value = value.full_tensor() if hasattr(value, "full_tensor") else value
        torch.testing.assert_close(value, expected[name.removeprefix(prefix)], rtol=0, atol=2e-4)


def trainer(folder):
    from transformers import TrainingArguments

    from bluefog_lite.integrations.transformers import GossipTrainer

    def make():
        options = {"max_steps": STEPS, "save_steps": 2, "per_device_train_batch_size": BATCH}
        options |= {"learning_rate": RATE, "lr_scheduler_type": "constant", "max_grad_norm": CLIP}
        options |= {"report_to": "none", "disable_tqdm": True, "logging_steps": 1}
        arguments = TrainingArguments(folder, **options)
        optimizer = {"optimizer_cls_and_kwargs": (torch.optim.AdamW, {"lr": RATE})}
        arguments.weight_decay = 0.01
        own = {"gossip": TEXTBOOK, "replica_size": 2}
        made = GossipTrainer(make_model(), arguments, train_dataset=DATA, **own, **optimizer)
        made.get_decay_parameter_names = lambda model: dict(model.named_parameters())
        return made

    first = make()
    batches = record_batches(first.model)
    first.train()
    mean, weight = expected_mean(batches), first.model.lm_head.weight
    assert weight.to_local().numel() * 2 == weight.numel()
    assert_equal(first.model.state_dict(), mean)
    assert abs(first.evaluate(DATA[:8])["eval_loss"] - loss_of(mean)) < 1e-3
    first.model.save_pretrained(folder / "pretrained")
    bf.barrier()
    for name in (f"checkpoint-{STEPS}", "pretrained"):
        assert_equal(load_file(folder / name / "model.safetensors"), mean)
    adamw(make_model()).load_state_dict(plain_state(folder / "checkpoint-2" / "optimizer.pt"))
    second = make()
    second.train(str(folder / "checkpoint-2"))
    assert_equal(second.model.state_dict(), mean)


def plain_state(file):
    state = torch.load(file)
    assert type(state["state"][0]["exp_avg"]) is torch.Tensor
    return state | {"param_groups": state["param_groups"][:1]}


def lightning(folder):
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint

    from bluefog_lite.integrations.lightning import GossipStrategy

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = make_model()

        def training_step(self, batch):
            return self.model(batch, labels=batch).loss

        def validation_step(self, batch):
            self.log("loss", self.model(batch, labels=batch).loss, sync_dist=True)

        def configure_optimizers(self):
            return adamw(self.model)

    def fit(module, checkpoint=None):
        made = lightning.Trainer(
            strategy=GossipStrategy(replica_size=2, **TEXTBOOK),
            callbacks=ModelCheckpoint(folder, "{epoch}", save_top_k=-1),
            max_epochs=2,
            gradient_clip_val=CLIP,
            logger=False,
            enable_progress_bar=False,
        )
        loaders = DataLoader(TEXTS[: 2 * STEPS * BATCH], BATCH), DataLoader(TEXTS[:8], 2)
        made.fit(module, *loaders, ckpt_path=checkpoint)
        return made

    first, second = Module(), Module()
    batches = record_batches(first.model)
    loss = fit(first).callback_metrics["loss"]
    mean, weight = expected_mean(batches), first.model.lm_head.weight
    assert len(batches) == STEPS and weight.to_local().numel() * 2 == weight.numel()
    assert abs(loss - loss_of(mean)) < 1e-3
    assert_equal(first.state_dict(), mean, "model.")
    assert_equal(torch.load(folder / "epoch=1.ckpt")["state_dict"], mean, "model.")
    fit(second, folder / "epoch=0.ckpt")
    assert_equal(second.state_dict(), mean, "model.")


if __name__ == "__main__":
    for check in (lightning, trainer):
        check(Path(sys.argv[1], check.__name__))
        print(f"{check.__name__} passed")
