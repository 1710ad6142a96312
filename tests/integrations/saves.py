"""Checks of saves that not all ranks make, and of what each rank gets back from a checkpoint."""

import contextlib
import copy
import os
import pickle
import signal
import time

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

import bluefog_lite as bf
from tests.integrations import small
from tests.integrations.small import STEPS, flat
from tests.integrations.swaps import assert_close

APART = {"local_steps": 99}  # No exchange is left half done if one rank stops.


class Counter:
    def __init__(self):
        self.count = 0

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class Pretrained(torch.nn.Sequential):
    def save_pretrained(self, path):
        if bf.rank() == 0:
            torch.save(self.state_dict(), path)


def weights_in(file, key=None):
    state = load_file(file) if file.suffix == ".safetensors" else torch.load(file)
    state = state if key is None else state[key]
    return flat(
        [state[name] for name in sorted(state, key=lambda x: (x.split(".")[-2], len(x) * -1))]
    )


def warns_on_rank_0(text):
    return contextlib.nullcontext() if bf.rank() else pytest.warns(match=text)


def untrained(stack, gossip=APART):
    made, plain = getattr(small, stack)(gossip), Pretrained(*small.network())
    prepare = made.setup if stack == "fabric" else made.prepare
    return made, *prepare(plain, small.sgd(plain.parameters()))


def trained(stack, gossip=APART):
    made, model, optimizer = untrained(stack, gossip)
    ema = small.Ema(model)
    small.train(made, model, optimizer, False, ema)
    return made, model, optimizer, ema


def lightning_fails_on_one_rank(folder, failing=(1,), error=ZeroDivisionError):
    from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint

    def fail(module, *_):
        if module.global_step == 2:
            if bf.rank() != rank:
                dist.barrier()  # This rank fails later, and must leave the file alone.
            raise error

    for rank in failing:
        place = folder / str(rank)
        last = ModelCheckpoint(place, "m", save_last=True, save_on_exception=True)
        made = small.lightning_trainer(APART, callbacks=[OnExceptionCheckpoint(place), last])
        module, handler = small.lightning_module(on_train_batch_end=fail), signal.getsignal(2)
        with pytest.raises((error, SystemExit)), pytest.warns():
            made.fit(module, small.loader(False))
        signal.signal(signal.SIGINT, handler)
        if bf.rank() == rank:
            dist.barrier()
        dist.barrier()
        for name in ["on_exception", "m", "last"]:
            saved = weights_in(place / f"{name}.ckpt", "state_dict")
            assert saved.equal(flat(module)) == (bf.rank() == rank)


def lightning_gets_a_signal(folder, hook="on_train_batch_end", number=signal.SIGTERM):
    from lightning.pytorch.callbacks import OnExceptionCheckpoint
    from lightning.pytorch.utilities.exceptions import SIGTERMException

    def send(module, *_):
        if bf.rank() == 1:
            os.kill(os.getpid(), number)

    module = small.lightning_module(**{hook: send})
    made = small.lightning_trainer({}, max_epochs=99, callbacks=[OnExceptionCheckpoint(folder)])
    with pytest.raises(SIGTERMException):
        made.fit(module, small.loader(False), small.loader(False))
    assert len(set(bf.allgather(torch.tensor([made.global_step])).tolist())) == 1
    saved = weights_in(folder / "on_exception.ckpt", "state_dict")
    assert saved.equal(bf.allreduce(flat(module)))
    assert (folder / "on_exception.ckpt.gossip").is_dir()


def lightning_resumes_own_objects(folder):
    import lightning.pytorch as pl

    class Callback(Counter, pl.Callback):
        def on_train_batch_end(self, *_):
            self.count += 1 + bf.rank()

    class Data(Counter, pl.LightningDataModule):
        def __init__(self):
            pl.LightningDataModule.__init__(self)
            self.count = 0

        def train_dataloader(self):
            return small.loader(False)

    def save(module, checkpoint):
        checkpoint["ema"] = module.ema.state_dict()
        if bf.rank() == 0:
            module.network.save_pretrained(folder / "exported.pt")

    def load(module, checkpoint):
        module.ema.load_state_dict(checkpoint["ema"])

    def fit(epochs, path=None, load=load):
        module = small.lightning_module(on_save_checkpoint=save, on_load_checkpoint=load)
        module.network, callback, data = Pretrained(*module.network), Callback(), Data()
        data.count = 0 if path else 7 + bf.rank()
        saver = pl.callbacks.ModelCheckpoint(folder, "{epoch}", every_n_epochs=int(not path))
        made = small.lightning_trainer({}, max_epochs=epochs, callbacks=[callback, saver])
        made.fit(module, data, ckpt_path=path)
        return made, module, (callback.count, data.count)

    folder.mkdir(parents=True, exist_ok=True)
    file, shadow = folder / "epoch=0.ckpt", flat(fit(1)[1].ema.shadow)
    assert_close(flat(torch.load(file)["ema"]["shadow"]), bf.allreduce(shadow))
    assert weights_in(folder / "exported.pt").equal(weights_in(file, "state_dict"))
    _, module, counts = fit(1, file)
    assert counts == (STEPS * (1 + bf.rank()), 7 + bf.rank())
    assert flat(module.ema.shadow).equal(shadow)

    def edit(module, checkpoint):
        checkpoint["state_dict"]["network.0.weight"].fill_(0.25)
        checkpoint["optimizer_states"][0]["param_groups"][0]["lr"] = 0.001

    with warns_on_rank_0("loaded values of 1 tensors"):
        made, module, _ = fit(2, file, edit)
    assert module.trained[0][:12].eq(0.25).all() and module.inner.param_groups[0]["lr"] == 0.001
    assert not bf.allreduce(module.trained[0]).equal(module.trained[0])

    for each in folder.glob(f"*.gossip/**/rank{bf.rank()}.pt") if bf.rank() else ():
        each.write_bytes(each.read_bytes()[:100])
    bf.barrier()
    with warns_on_rank_0("from the same state"):
        made, module, _ = fit(2, file)
    assert (made.global_step, len(module.trained)) == (2 * STEPS, STEPS)
    assert module.trained[0].equal(weights_in(file, "state_dict"))
    assert made.strategy.optimizers[0].steps_taken == 2 * STEPS


def lightning_saves_on_rank_0(folder):
    def save(module):
        if bf.rank() == 0:
            with pytest.raises(bf.MismatchError, match="save_checkpoint needs"):
                module.trainer.save_checkpoint(folder / "early.ckpt")

    module, made = small.lightning_module(on_train_epoch_end=save), small.lightning_trainer({})
    made.fit(module, small.loader(False))
    if bf.rank() == 0:
        made.save_checkpoint(folder / "late.ckpt")
    made.strategy.barrier()
    assert weights_in(folder / "late.ckpt", "state_dict").equal(flat(module))


def fabric_saves(folder):
    made, model, optimizer, ema = trained("fabric", {"compression": "1bit"})
    own, shadow, counter = flat(model), flat(ema.shadow), Counter()
    counter.count = bf.rank()
    state = {"model": model, "optimizer": optimizer, "ema": ema, "counter": counter}
    made.save(folder / "all.ckpt", state | {"position": 5 + bf.rank(), "rest": bf.rank()})
    assert_close(flat(torch.load(folder / "all.ckpt")["ema"]["shadow"]), bf.allreduce(shadow))
    dicts = {"model": copy.deepcopy(model.state_dict()), "optimizer": optimizer.state_dict()}
    made.save(folder / "dicts.ckpt", dicts)
    small.train(made, model, optimizer, False, ema)
    counter.count = state["position"] = None
    assert made.load(folder / "all.ckpt", state) == {"rest": bf.rank()}
    assert (counter.count, state["position"]) == (bf.rank(), 5 + bf.rank())
    assert flat(model).equal(own) and flat(ema.shadow).equal(shadow)

    bias = torch.load(folder / "all.ckpt")["model"]["2.bias"].numpy().tobytes()
    altered = folder / f"altered {bf.rank()}.ckpt"
    altered.write_bytes((folder / "all.ckpt").read_bytes().replace(bias, bias[::-1]))
    with pytest.raises(ValueError, match="ckpt is damaged"):
        made.load(altered, state)

    dicts = made.load(folder / "dicts.ckpt")
    model.load_state_dict(dicts["model"])
    optimizer.load_state_dict(dicts["optimizer"])
    assert flat(model).equal(bf.allreduce(own))
    small.train(made, model, optimizer, True)
    assert bf.consensus_distance(model) == 0

    small.train(made, model, optimizer, False)
    if bf.rank() == 0:
        with pytest.raises(bf.MismatchError, match=r"fabric\.save needs"):
            made.save(folder / "main.ckpt", state)
    made.barrier()
    if bf.rank() == 1:
        with pytest.raises(OSError), pytest.warns(match="that of rank 1"):
            fail_and_save(lambda: made.save(folder / "failed.ckpt", state))
        assert weights_in(folder / "failed.ckpt", "model").equal(flat(model))
    made.barrier()


def fail_and_save(save):
    try:
        raise OSError
    finally:
        save()


def accelerator_resumes_own_objects(folder):
    made, model, optimizer, ema = trained("accelerator")
    own, shadow, counter, seen = flat(model), flat(ema.shadow), Counter(), []
    counter.count = bf.rank()
    made.register_for_checkpointing(counter, ema)
    made.register_save_state_pre_hook(lambda models, *_: seen.append(flat(models[0])))
    made.save_state(folder)
    assert seen[0].equal(bf.allreduce(own))
    saved = torch.load(folder / "custom_checkpoint_1.pkl")["shadow"]
    assert flat(saved).equal(mean := bf.allreduce(shadow))
    with made.averaged():
        ema.swap()
        assert flat(model).equal(mean)
        ema.swap()
    assert flat(model).equal(own) and flat(ema.shadow).equal(shadow)
    small.train(made, model, optimizer, False, ema)
    counter.count = None
    made.load_state(folder)
    assert counter.count == bf.rank() and flat(ema.shadow).equal(shadow) and flat(model).equal(own)


def accelerator_saves_on_rank_0(folder):
    made, model, *_ = trained("accelerator")
    if bf.rank() == 0:
        with pytest.raises(bf.MismatchError, match="save_state needs"):
            made.save_state(folder)
        assert weights_in(folder / "model.safetensors").equal(flat(model))
    made.wait_for_everyone()
    time.sleep(0.6 * bf.rank())  # A slow rank is waited for.
    model.save_pretrained(folder / "mean.pt")
    made.wait_for_everyone()
    assert weights_in(folder / "mean.pt").equal(bf.allreduce(flat(model)))

    bf.allreduce_parameters(model.state_dict())
    if bf.rank() == 0:
        made.save_state(folder / "equal")
    made.wait_for_everyone()
    made, resumed, optimizer = untrained("accelerator")
    with warns_on_rank_0("from the same state"):
        made.load_state(folder / "equal")
    assert flat(resumed).equal(flat(model)) and optimizer.optimizer.steps_taken == STEPS


def accelerator_replaces_no_file_with_nan(folder):
    def contents():
        bf.barrier()
        found = {each: each.read_bytes() for each in folder.rglob("*") if each.is_file()}
        bf.barrier()
        return found

    made, model, optimizer, _ = trained("accelerator")
    made.save_state(folder)
    before = contents()
    if bf.rank() == 0:
        optimizer.state[model[0].bias]["momentum_buffer"][0] = torch.nan
    with pytest.raises(FloatingPointError), warns_on_rank_0("nothing was saved"):
        made.save_state(folder)
    model[0].bias.data[0] = torch.nan
    with pytest.raises(FloatingPointError, match=r"0\.bias"):
        made.save_model(model, folder)
    if bf.rank() == 1:
        with pytest.raises(FloatingPointError, match=r"0\.bias"):
            fail_and_save(lambda: made.save_state(folder))
    assert contents() == before


def accelerator_saves_alone_in_all_ways(folder):
    made, model, optimizer, _ = trained("accelerator", {})
    folder.mkdir(parents=True, exist_ok=True)
    calls = {
        "save_model": lambda: made.save_model(model, folder),
        "get_state_dict": lambda: made.get_state_dict(model),
        "save_pretrained": lambda: model.save_pretrained(folder / "x.pt"),
        "averaged": lambda: made.averaged().__enter__(),
    }
    sequels = [
        lambda: made.gather(torch.ones(1)),
        lambda: small.train(made, model, optimizer, False),
        bf.barrier,
        lambda: made.save_state(folder / "state"),
    ]
    for (name, call), sequel in zip(calls.items(), sequels, strict=True):
        if bf.rank() == 0 and name != "averaged":
            with pytest.raises(bf.MismatchError, match=f"{name} needs"):
                call()
        sequel()
    mean = bf.allreduce(flat(model))
    with made.averaged():
        if bf.rank() == 0:
            calls["save_model"]()
            assert weights_in(folder / "model.safetensors").equal(mean)
    made.save_state(folder / "state")
    if bf.rank() == 1:
        with pytest.raises(OSError), pytest.warns(match="that of rank 1"):
            fail_and_save(lambda: made.save_state(folder / "failed"))
        assert weights_in(folder / "failed" / "model.safetensors").equal(flat(model))
    made.wait_for_everyone()
    assert made.is_main_process == (bf.rank() == 0)
    with warns_on_rank_0("from the same state"):
        made.load_state(folder / "failed")
    for each in [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]:
        if bf.rank() == 0:
            each[0].weight.data.zero_()
            each.save_pretrained(folder / "copy.pt")
            assert weights_in(folder / "copy.pt").equal(flat(each))

    made, model, *_ = trained("accelerator", {"algorithm": "gradient_allreduce"})
    if bf.rank() == 0:
        made.save_state(folder / "equal")
    made.wait_for_everyone()
    assert weights_in(folder / "equal" / "model.safetensors").equal(flat(model))


def accelerator_waits_for_a_slow_rank(folder):
    for gossip in [{"algorithm": "async_push_sum"}, {"delay": 2}, {"deadline": 0.1}]:
        made, model, optimizer, _ = trained("accelerator", gossip)
        for _ in range(2):
            time.sleep(0.5 * bf.rank())
            small.train(made, model, optimizer, False)
        time.sleep(0.5 * bf.rank())
        made.save_state(folder)
        assert (folder / "gossip").is_dir()


def lightning_resumes_its_moving_averages(folder):
    import lightning.pytorch.callbacks as own

    def fit(make, path=None):
        saver = own.ModelCheckpoint(folder, "{epoch}", save_top_k=-1, enable_version_counter=False)
        module = small.lightning_module()
        made = small.lightning_trainer({}, max_epochs=3, callbacks=[make(), saver])
        made.fit(module, small.loader(False), small.loader(False), ckpt_path=path)
        return torch.stack([module.trained[-1], module.evaluated[-1], flat(module)])

    for make in [own.EMAWeightAveraging, lambda: own.StochasticWeightAveraging(0.05, 1)]:
        assert fit(make).equal(fit(make, folder / "epoch=1.ckpt"))


def accelerator_arguments(folder):
    from accelerate.utils import DDPCommunicationHookType, DistributedDataParallelKwargs

    handler = DistributedDataParallelKwargs(comm_hook=DDPCommunicationHookType.FP16)
    with pytest.warns(match="comm_hook has no effect"):
        small.accelerator({}, kwargs_handlers=[handler])
    made, model, optimizer, _ = trained("accelerator", {})
    with made.join_uneven_inputs([model]):
        for _ in range(1 + bf.rank()):
            small.train(made, model, optimizer, False)
    assert optimizer.optimizer.steps_taken == 3 * STEPS
    with pytest.warns(match="does not get local_steps"):
        small.accelerator(APART).prepare(optimizer.optimizer)


def trainer_saves(folder):
    import transformers
    from transformers.trainer_callback import ExportableState

    class Callback(transformers.TrainerCallback, ExportableState):
        count, fails, seen = 0, False, None

        def on_step_end(self, args, state, control, **_):
            self.count += 1 + bf.rank()
            if self.fails and state.global_step == STEPS + 2:
                raise OSError

        def on_save(self, *_, model, **__):
            Callback.seen = flat(model)

        def state(self):
            return {"args": {}, "attributes": {"count": self.count}}

    def make(**arguments):
        arguments |= {"restore_callback_states_from_checkpoint": True}
        return small.trainer(folder, APART, False, parts={"callbacks": [Callback()]}, **arguments)

    made = make(save_strategy="steps", save_steps=STEPS)
    made.train()
    assert Callback.seen.equal(flat(made.model))
    if bf.rank() == 0:
        made.save_model(folder / "main")
    dist.barrier()
    assert weights_in(folder / "main" / "model.safetensors").equal(flat(made.model))

    made.model.network[0].bias.data.fill_(torch.nan)
    made.state.global_step += 1
    with pytest.raises(FloatingPointError):
        made._save_checkpoint(made.model, None)
    assert len(list(folder.glob("checkpoint-*"))) == 2

    made, Callback.fails = make(), True
    with pytest.raises(OSError):
        made.train(str(folder / f"checkpoint-{STEPS}"))
    assert made.pop_callback(Callback).count == (STEPS + 2) * (1 + bf.rank())
    if bf.rank() == 0:
        with pytest.raises(bf.MismatchError, match="save_model needs"):
            made.save_model(folder / "early")
    dist.barrier()
    if bf.rank() == 1:
        with pytest.raises(OSError), pytest.warns(match="that of rank 1"):
            fail_and_save(lambda: made.save_model(folder / "failed"))
        assert weights_in(folder / "failed" / "model.safetensors").equal(flat(made.model))
    dist.barrier()


def trainer_with_its_own_save_model(folder):
    made = small.trainer(folder, APART, False, save_strategy="steps", save_steps=STEPS)
    stock, means = made.save_model, []

    def save_model(path, _internal_call):
        if made.state.global_step == STEPS:
            means.append(flat(made.model))
            if bf.rank() == 0:
                stock(path)
        else:
            ema = small.Ema(made.model)
            ema.shadow[0] += bf.rank()
            means.append(bf.allreduce(flat(ema.shadow)))
            ema.swap()
            stock(path)
            ema.swap()

    made.save_model = save_model
    made.train()
    assert means[0].equal(bf.allreduce(made.model.trained[STEPS]))
    for step, mean in zip([STEPS, 2 * STEPS], means, strict=True):
        assert weights_in(folder / f"checkpoint-{step}" / "model.safetensors").equal(mean)


CHECKS = {
    "lightning fails on rank 1": (lightning_fails_on_one_rank, {}),
    "lightning is interrupted on either rank": (
        lightning_fails_on_one_rank,
        {"failing": (0, 1), "error": KeyboardInterrupt},
    ),
    "lightning resumes own objects": (lightning_resumes_own_objects, {}),
    "lightning resumes its moving averages": (lightning_resumes_its_moving_averages, {}),
    "accelerator waits for a slow rank": (accelerator_waits_for_a_slow_rank, {}),
    "lightning saves on rank 0": (lightning_saves_on_rank_0, {}),
    "fabric saves": (fabric_saves, {}),
    "accelerator resumes own objects": (accelerator_resumes_own_objects, {}),
    "accelerator saves on rank 0": (accelerator_saves_on_rank_0, {}),
    "accelerator replaces no file with NaN": (accelerator_replaces_no_file_with_nan, {}),
    "accelerator saves alone in all ways": (accelerator_saves_alone_in_all_ways, {}),
    "accelerator's arguments": (accelerator_arguments, {}),
    "trainer saves": (trainer_saves, {}),
    "trainer with its own save_model": (trainer_with_its_own_save_model, {}),
    "SIGTERM in training": (lightning_gets_a_signal, {}),
    "SIGTERM in validation": (lightning_gets_a_signal, {"hook": "on_validation_start"}),
}
