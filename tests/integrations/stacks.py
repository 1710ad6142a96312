"""Checks that train a tiny language model in each stack, and compare it with a bare loop.

Every rank of a real job runs this module with a folder and the names of some checks.
"""

import contextlib
import shutil
import sys
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.utils.data import DataLoader

import bluefog_lite as bf
from bluefog_lite.group.group import Call
from tests.integrations import saves, small, swaps

STEPS, BATCH, ACCUMULATE, RATE, CLIP = 6, 2, 2, 0.01, 0.5
GOSSIP = {"compression": "1bit"}
TEXTS = torch.randint(50, (2 * STEPS * BATCH * ACCUMULATE, 8), generator=torch.manual_seed(0))
DATA = [{"input_ids": each, "labels": each} for each in TEXTS]
TORCH_COLLECTIVES = ["all_reduce", "all_gather", "all_gather_into_tensor", "broadcast", "barrier"]


def make_model(lora=False):
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    no_dropout = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    sizes = {"vocab_size": 50, "n_positions": 8, "n_embd": 16, "n_layer": 1, "n_head": 2}
    model = GPT2LMHeadModel(GPT2Config(**sizes, **no_dropout, bos_token_id=0, eos_token_id=0))
    model.loss_type = "ForCausalLM"  # Otherwise `Trainer` counts one label too many in each text.
    if lora:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=2, fan_in_fan_out=True))
    return model


def adamw(model):
    return torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], RATE)


def flat(model):
    return torch.cat([each.detach().flatten() for each in model.parameters() if each.requires_grad])


def record_batches(model):
    """Return a list that gets each training batch of the model."""
    batches, embedding = [], model.get_input_embeddings()
    embedding.register_forward_pre_hook(lambda m, x: batches.append(x[0]) if m.training else None)
    return batches


def bare_loop(batches, lora=False, bf16=False, skipped=(), spoiled=(), gossip=GOSSIP):
    model = make_model(lora)
    optimizer = bf.DistributedOptimizer(adamw(model), model, **gossip)
    for step in range(STEPS):
        for batch in batches[step * ACCUMULATE : (step + 1) * ACCUMULATE]:
            with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
                loss = model(batch, labels=batch).loss
            (loss / ACCUMULATE).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        if step in skipped:
            optimizer.zero_grad()
        if step in spoiled:  # Unlike a step without gradients, this takes no sample for the gain.
            next(x for x in model.parameters() if x.grad is not None).grad.fill_(torch.nan)
        optimizer.step()
        optimizer.zero_grad()
    return model


def compare_with_the_bare_loop(own, batches, **options):
    """Check the ranks' data, and their parameters after the last step. Return the mean model."""
    seen = bf.allgather(torch.cat(batches))
    assert len(batches) == STEPS * ACCUMULATE and len(seen.unique(dim=0)) == len(seen)
    expected = bare_loop(batches, **options)
    torch.testing.assert_close(own, flat(expected), rtol=0, atol=1e-5)
    assert (own - bf.allreduce(own)).norm() > 1e-2  # Under DDP it would be 0.
    bf.allreduce_parameters(expected.state_dict())
    return expected.eval()


def assert_is_the_mean(state, mean, prefix=""):
    values = mean.state_dict()
    assert len(state) > 1
    for name, value in state.items():
        name = name.removeprefix(prefix).replace("lora_A.", "lora_A.default.")
        expected = values[name.replace("lora_B.", "lora_B.default.")]
        torch.testing.assert_close(value, expected, rtol=0, atol=1e-5)


def loss_of(model):
    with torch.no_grad():
        return model(TEXTS[:8], labels=TEXTS[:8]).loss.item()


class Watch(contextlib.ExitStack):
    """Lists what a rank communicates, so that a check can look at some ordinary steps."""

    def __enter__(self):
        self.calls = []

        def spy(owner, name, describe):
            real = getattr(owner, name)

            def call(*args, **kwargs):
                self.calls.append(describe(*args))
                return real(*args, **kwargs)

            self.enter_context(mock.patch.object(owner, name, call))

        for name in [*TORCH_COLLECTIVES, "all_gather_object", "broadcast_object_list"]:
            spy(dist, name, lambda *_, name=name: name)

        def name_of(call, task, *_):
            is_poll = "stop_requested" in call.key.name and not call.blocking
            is_extra = is_poll or "statistics" in call.key.name or "samples" in call.key.name
            return None if is_extra else task.description.partition(" ")[0]

        spy(Call, "start", name_of)
        ddp = torch.nn.parallel.DistributedDataParallel
        self.enter_context(mock.patch.object(ddp, "__init__", side_effect=AssertionError("DDP")))
        return self

    def mark(self, step):
        self.calls.append(step)

    def assert_only_gossip(self, first, last):
        calls = self.calls[self.calls.index(first) : self.calls.index(last)]
        assert [x for x in calls if isinstance(x, str)] == ["optimizer.step"] * (last - first), (
            calls
        )


def trainer(folder, lora=True, bf16=False, gossip=GOSSIP):
    import transformers

    from bluefog_lite.integrations.transformers import GossipTrainer

    # Version 4 gathers the number of tokens, and counts one label too many in each text.
    is_old = transformers.__version__.startswith("4.")

    class Marks(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            watch.mark(state.global_step)
            model.own_values = flat(model)

    def make(name):
        arguments = transformers.TrainingArguments(
            folder / name,
            per_device_train_batch_size=BATCH,
            gradient_accumulation_steps=ACCUMULATE,
            max_steps=STEPS,
            max_grad_norm=CLIP,
            lr_scheduler_type="constant",
            logging_steps=1,
            save_steps=4,
            eval_strategy="steps",
            eval_steps=5,
            include_num_input_tokens_seen="no" if is_old else "all",
            disable_tqdm=True,
            report_to="none",
            **({"bf16": True, "use_cpu": True} if bf16 else {}),
        )
        model = make_model(lora)
        parts = {"optimizers": (adamw(model), None), "callbacks": [Marks()], "gossip": gossip}
        made = GossipTrainer(model, arguments, train_dataset=DATA, eval_dataset=DATA[:8], **parts)
        made.model_accepts_loss_kwargs &= not is_old
        return made

    with Watch() as watch:
        first = make("first")
        batches = record_batches(first.model)
        first.train()
    if "delay" not in gossip:
        watch.assert_only_gossip(1, 4)
    own = first.model.own_values
    mean = compare_with_the_bare_loop(own, batches, lora=lora, bf16=bf16, gossip=gossip)
    torch.testing.assert_close(flat(first.model), flat(mean), rtol=0, atol=1e-5)
    assert abs(first.evaluate()["eval_loss"] - loss_of(mean)) < (0.02 if bf16 else 1e-5)
    first.save_model(folder / "model")
    bf.barrier()
    assert_is_the_mean(load_file(next((folder / "model").glob("*.safetensors"))), mean)
    logged = [each for each in first.state.log_history if "loss" in each][-1]
    assert logged["gossip/live_ranks"] == 2 and logged["gossip/neighbor_distance"] > 0
    assert is_old or logged["num_input_tokens_seen"] == TEXTS.numel()
    second = make("second")
    second.train(str(folder / "first" / "checkpoint-4"))
    assert second.model.own_values.equal(own)


def accelerator(folder, lora=False, bf16=False, gossip=GOSSIP, overflows=False):
    from accelerate.state import AcceleratorState
    from accelerate.tracking import GeneralTracker

    from bluefog_lite.integrations.accelerate import GossipAccelerator

    class Tracker(GeneralTracker):
        name, requires_logging_directory, tracker = "test", False, None

        def log(self, values, step=None):
            logs.append(values)

    def run(resumes):
        AcceleratorState._reset_state()
        options = {"mixed_precision": "bf16" if bf16 else "no", "gossip": gossip}
        made = GossipAccelerator(gradient_accumulation_steps=ACCUMULATE, **options)
        made.trackers, model = [Tracker()], make_model(lora)
        if overflows:  # Accelerate makes a scaler only on a GPU.
            made.scaler = torch.amp.GradScaler("cpu", 4.0)
            made.unscale_gradients = lambda: made.scaler.unscale_(optimizer.optimizer)
        optimizer, model, loader = made.prepare(adamw(model), model, DataLoader(DATA, BATCH))
        batches, start = record_batches(model), 4 * ACCUMULATE * resumes
        if resumes:
            made.load_state(folder / "state")
        for index, batch in enumerate(made.skip_first_batches(loader, start), start):
            with made.accumulate(model):
                is_bad = overflows and (index, bf.rank()) == (2, 1)
                made.backward(model(**batch).loss * (torch.inf if is_bad else 1))
                if made.sync_gradients:
                    made.clip_grad_norm_(model.parameters(), CLIP)
                optimizer.step()
                optimizer.zero_grad()
            if made.sync_gradients:
                watch.mark(step := (index + 1) // ACCUMULATE)
                made.log({"step": step})
                if step == 4:
                    made.save_state(folder / "state")
        return made, model, batches

    logs = []
    with Watch() as watch:
        made, model, batches = run(resumes=False)
    if "delay" not in gossip:
        watch.assert_only_gossip(1, 4)
    options = {"lora": lora, "bf16": bf16, "gossip": gossip}
    mean = compare_with_the_bare_loop(
        flat(model), batches, spoiled=[1] * overflows * bf.rank(), **options
    )
    with made.averaged():
        assert abs(loss_of(model.eval()) - loss_of(mean)) < (0.02 if bf16 else 1e-5)
    made.save_model(model, folder / "model")
    bf.barrier()
    if not lora:
        assert_is_the_mean(load_file(folder / "model" / "model.safetensors"), mean)
    assert bf.rank() or logs[-1]["gossip/bytes_sent"] > logs[0]["gossip/bytes_sent"]
    assert flat(run(resumes=True)[1]).equal(flat(model))


def precision_for(stack, bf16, overflows):
    if overflows:  # Lightning makes a scaler only on a GPU.
        plugin = stack.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 4.0))
        plugin.forward_context = contextlib.nullcontext
        plugin.convert_input = lambda data: data
        return {"plugins": [plugin]}
    return {"precision": "bf16-mixed" if bf16 else "32-true"}


def lightning(folder, lora=False, bf16=False, gossip=GOSSIP, overflows=False, devices="auto"):
    import lightning.pytorch as pl

    from bluefog_lite.integrations.lightning import GossipStrategy

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = make_model(lora)

        def training_step(self, batch, index):
            if index == 4:
                assert "optimizer.step" in watch.calls[-3:] or "delay" in gossip  # It overlaps.
            is_bad = overflows and (self.current_epoch, index, bf.rank()) == (0, 2, 1)
            return self.model(**batch).loss * (torch.inf if is_bad else 1)

        def on_train_batch_end(self, outputs, batch, index):
            if index % ACCUMULATE == ACCUMULATE - 1:
                watch.mark(self.global_step)
            self.own_values = flat(self)

        def validation_step(self, batch, index):
            self.log("loss", self.model(**batch).loss, sync_dist=True)

        def configure_optimizers(self):
            return adamw(self)

        def train_dataloader(self):
            half = len(DATA) // 2
            data = DATA[half * self.current_epoch :][:half]
            return DataLoader(
                data,
                BATCH,
                sampler=torch.utils.data.DistributedSampler(data, shuffle=False)
                if self.current_epoch
                else None,
            )

    def make(name):
        return pl.Trainer(
            strategy=GossipStrategy(**gossip),
            devices=devices,
            max_epochs=2,
            reload_dataloaders_every_n_epochs=1,
            accumulate_grad_batches=ACCUMULATE,
            gradient_clip_val=CLIP,
            callbacks=pl.callbacks.ModelCheckpoint(
                folder / name, "{epoch}", save_top_k=-1, save_on_train_epoch_end=False
            ),
            logger=pl.loggers.CSVLogger(folder / name),
            log_every_n_steps=1,
            enable_progress_bar=False,
            enable_model_summary=False,
            **precision_for(pl, bf16, overflows),
        )

    validation = DataLoader(DATA[:8], 4)
    with Watch() as watch:
        first, module = make("first"), Module()
        batches = record_batches(module.model)
        first.fit(module, val_dataloaders=validation)
    if "delay" not in gossip:
        watch.assert_only_gossip(1, 3)
    options = {"lora": lora, "bf16": bf16, "gossip": gossip, "skipped": [1] * overflows * bf.rank()}
    mean = compare_with_the_bare_loop(own := module.own_values, batches, **options)
    torch.testing.assert_close(flat(module), flat(mean), rtol=0, atol=1e-5)
    losses = [
        first.callback_metrics["loss"],
        first.validate(module, validation, verbose=False)[0]["loss"],
    ]
    assert all(abs(each - loss_of(mean)) < (0.02 if bf16 else 1e-5) for each in losses)
    if not lora:
        state = torch.load(folder / "first" / "epoch=1.ckpt")["state_dict"]
        assert_is_the_mean(state, mean, "model.")
    assert "gossip/round" in next(folder.glob("first/**/metrics.csv")).read_text()
    second, resumed = make("second"), Module()
    with Watch() as watch:
        second.fit(resumed, val_dataloaders=validation, ckpt_path=folder / "first" / "epoch=0.ckpt")
    assert resumed.own_values.equal(own)
    second.strategy.remove_checkpoint(folder / "second" / "epoch=1.ckpt")
    bf.barrier()
    assert not list(folder.glob("second/epoch=1*"))


def fabric(folder, lora=True, bf16=False, gossip=GOSSIP, overflows=False, devices="auto"):
    import lightning.fabric

    from bluefog_lite.integrations.lightning import GossipStrategy

    def run(resumes):
        precision = precision_for(lightning.fabric, bf16, overflows)
        made = lightning.Fabric(strategy=GossipStrategy(**gossip), devices=devices, **precision)
        made.launch()
        plain = make_model(lora)
        model, optimizer = made.setup(plain, adamw(plain))
        batches, state = record_batches(plain), {"model": model, "optimizer": optimizer, "step": 0}
        if resumes:
            made.load(folder / "state.ckpt", state)
        for index, batch in enumerate(made.setup_dataloaders(DataLoader(DATA, BATCH))):
            if index < state["step"] * ACCUMULATE:
                continue
            is_last = index % ACCUMULATE == ACCUMULATE - 1
            with made.no_backward_sync(model, enabled=not is_last):
                is_bad = overflows and (index, bf.rank()) == (2, 1)
                made.backward(model(**batch).loss / ACCUMULATE * (torch.inf if is_bad else 1))
            if is_last:
                made.clip_gradients(model, optimizer, max_norm=CLIP, error_if_nonfinite=False)
                optimizer.step()
                optimizer.zero_grad()
                state["step"] += 1
                watch.mark(state["step"])
                if state["step"] == 4:
                    made.save(folder / "state.ckpt", state)
        made.save(folder / "model.ckpt", {"model": model})
        return plain, batches

    with Watch() as watch:
        model, batches = run(resumes=False)
    if "delay" not in gossip:
        watch.assert_only_gossip(1, 4)
    options = {"lora": lora, "bf16": bf16, "gossip": gossip, "skipped": [1] * overflows * bf.rank()}
    mean = compare_with_the_bare_loop(flat(model), batches, **options)
    saved = torch.load(folder / "model.ckpt")["model"]
    torch.testing.assert_close(saved, mean.state_dict(), rtol=0, atol=1e-5, check_device=False)
    assert flat(run(resumes=True)[0]).equal(flat(model))


def unusual_uses(folder):
    import lightning
    from accelerate.state import AcceleratorState

    from bluefog_lite.integrations.accelerate import GossipAccelerator
    from bluefog_lite.integrations.lightning import GossipStrategy

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.line = torch.nn.Linear(8, 1)
            self.register_buffer("validations", torch.zeros(()))

        def on_train_start(self):
            self.first_values = flat(self)

        def training_step(self, batch):
            return self.line(batch).square().mean()

        def validation_step(self, batch):
            self.validated_values = flat(self)

        def on_validation_epoch_end(self):
            self.validations += 1

        def configure_optimizers(self):
            return adamw(self)

    def fit(module, epochs, ckpt_path=None, **options):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        options |= {"enable_checkpointing": False, "num_sanity_val_steps": 0, **quiet}
        made = lightning.Trainer(
            strategy=GossipStrategy(local_steps=99), max_epochs=epochs, **options
        )
        made.fit(module, loader, loader, ckpt_path=ckpt_path)
        return made

    def saved(name):
        state = torch.load(folder / name)["state_dict"]
        return torch.cat([state["line.weight"].flatten(), state["line.bias"]])

    def warns_on_rank_0():
        return contextlib.nullcontext() if bf.rank() else pytest.warns(match="from the same state")

    loader, module = DataLoader(TEXTS[:8] - 25.0, 1), Module()
    fit(module, 1).save_checkpoint(folder / "old.ckpt")
    mean = bf.allreduce(flat(module))
    fit(module, 2).save_checkpoint(folder / "new.ckpt")
    torch.testing.assert_close(module.first_values, mean)
    assert module.validations == 3
    if bf.rank() == 0:
        shutil.copy(folder / "new.ckpt", folder / "old.ckpt")
    bf.barrier()
    with warns_on_rank_0():
        fit(module, 3, folder / "old.ckpt")
    assert module.first_values.equal(saved("new.ckpt"))

    moving = lightning.pytorch.callbacks.WeightAveraging()
    fit(module, 1, callbacks=[moving]).save_checkpoint(folder / "moving.ckpt")
    mean = bf.allreduce(flat(moving._average_model))
    torch.testing.assert_close(module.validated_values, mean)
    torch.testing.assert_close(saved("moving.ckpt"), mean)

    made = lightning.Fabric(strategy=GossipStrategy(broadcast=False))
    made.launch()
    model = made.setup(module)
    with pytest.warns(match="no optimizer gossips"):
        made.backward(module.training_step(TEXTS.float()))
    state = {"model": model, "optimizer": made.setup_optimizers(adamw(module))}
    module.line.bias.data += bf.rank()
    made.save(folder / "f.ckpt", state | {"copy": Module(), "state_dict": module.state_dict()})
    torch.testing.assert_close(saved("f.ckpt"), bf.allreduce(flat(module)))
    with warns_on_rank_0():
        made.load(folder / "f.ckpt", state)

    AcceleratorState._reset_state()
    made = GossipAccelerator()
    first, second = made.prepare(Module(), Module())
    with pytest.warns(match="no optimizer gossips"):
        made.backward(first.training_step(TEXTS.float()))
    second.validations += bf.rank()
    with made.averaged(first):
        assert made.get_state_dict(second)["validations"] == 0.5
        with pytest.raises(ValueError, match="own model"):
            made.save_state(folder / "state")


def chains_with_an_automatic_choice(folder):
    """Each stack trains a chain, passes the options on, and resumes with the choice."""
    if not bf.is_initialized():
        small.fabric({})
    gossip = {"compression": "auto", "gain": False, "drift_correction": False}
    gossip |= {"offload_references": True}

    def chain(parameters):
        first, *rest = parameters
        return bf.Chain([small.sgd([first]), torch.optim.AdamW(rest, 0.05)])

    def check(optimizer, steps):
        assert optimizer.state_dict()["bluefog"]["choice"]["is_made"]
        assert optimizer.steps_taken == steps and all(each.state for each in optimizer.optimizers)
        assert not (optimizer._plan.gain or optimizer._plan.drift_correction)

    for epochs, path in [(1, None), (2, folder / "a.ckpt")]:
        made = small.lightning_trainer(gossip, max_epochs=epochs, limit_val_batches=0)
        made.fit(small.lightning_module(chain), small.loader(equal=False), ckpt_path=path)
        made.save_checkpoint(folder / "a.ckpt")
        check(made.optimizers[0], epochs * small.STEPS)

    for path in (None, str(folder / "checkpoint-4")):
        model = small.ForTrainer()
        parts = {"optimizers": (chain(model.parameters()), None)}
        saving = {"save_strategy": "steps", "save_steps": 4}
        made = small.trainer(folder, gossip, False, model, parts, **saving)
        made.train(resume_from_checkpoint=path)
        check(made.optimizer.optimizer, 2 * small.STEPS)

    made, model = small.accelerator(gossip), small.network()
    model, optimizer = made.prepare(model, chain(model.parameters()))
    small.train(made, model, optimizer, equal=False)
    made.save_state(folder / "state")
    made.load_state(folder / "state")
    check(optimizer.optimizer, small.STEPS)


LATE = {"delay": 1, "fragments": 2, "compression": "4bit"}
CHECKS = {each.__name__: (each, {}) for each in (lightning, fabric, trainer, accelerator)}
for name, (check, _) in list(CHECKS.items()):
    CHECKS[f"{name} in bfloat16"] = (
        check,
        {"bf16": True, "lora": name in ("accelerator", "lightning")},
    )
    CHECKS[f"{name} with a delay"] = check, {"gossip": LATE}
    if check is not trainer:
        CHECKS[f"{name} with an overflow"] = check, {"overflows": True}
    if check in (lightning, fabric):
        CHECKS[f"{name} on two devices"] = check, {"devices": 2}
CHECKS["unusual uses"] = unusual_uses, {}
CHECKS["chains"] = chains_with_an_automatic_choice, {}
CHECKS |= swaps.CHECKS | saves.CHECKS

if __name__ == "__main__":
    warnings.filterwarnings("error", module="bluefog_lite")
    for name in sys.argv[2:]:
        check, options = CHECKS[name]
        check(Path(sys.argv[1], name), **options)
        sys.stdout.write(f"{name} passed\n")
    bf.barrier()
