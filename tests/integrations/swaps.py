"""Checks of hooks, callbacks and optimizers that change the weights around an evaluation or a save.

With equal data on all ranks, the truth is the same run under the stack's DDP. With unequal data, it
is the run without any evaluation, and the mean of the weights that it would have swapped in.
"""

import contextlib
import importlib
import os
from functools import partial

import torch
from safetensors.torch import load_file

import bluefog_lite as bf
from tests.integrations import small
from tests.integrations.small import DDP, STEPS, flat


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=2e-6)


def compare_with_ddp(name, run, gossip=None):
    """Compare the lists of weights that `run` returns."""
    actual, expected = (torch.stack(run(each)) for each in (gossip or {}, DDP))
    if bf.rank() == 0 and "SHOW_DIFFERENCES" in os.environ:
        print(f"{name}: {(actual - expected).abs().max():.1e}")
    assert not expected[0].equal(expected[-1])
    assert_close(actual, expected)


def schedule_free(parameters):
    import schedulefree

    made = schedulefree.AdamWScheduleFree(parameters, 0.05)
    made.train()
    return made


def stock(name, **options):
    module, _, kind = name.rpartition(".")
    return lambda parameters: getattr(importlib.import_module(module), kind)(parameters, **options)


OPTIMIZERS = {
    "schedule-free": schedule_free,
    "MADGRAD": stock("madgrad.MADGRAD", lr=0.01),
    "torchao's 8-bit AdamW": stock("torchao.optim.AdamW8bit", lr=0.01),
    "bitsandbytes' 8-bit AdamW": stock("bitsandbytes.optim.AdamW8bit", lr=0.01),
}
WIDE = 4096  # Smaller tensors get no 8-bit state.


def prune(module, *_):
    module.network[0].weight.data[0] = 0


def swapping(first, second, kind="swap"):
    """Return the arguments for a Lightning module that swaps weights in two hooks."""
    if kind == "schedule-free":
        hooks = {first: lambda x, *_: x.inner.eval(), second: lambda x, *_: x.inner.train()}
        return {"optimizer": schedule_free, **hooks}
    return dict.fromkeys([first, second], lambda x, *_: getattr(x.ema, kind)())


PAIRS = [
    ("on_validation_start", "on_validation_end"),
    ("on_validation_epoch_start", "on_validation_epoch_end"),
    ("on_validation_model_eval", "on_validation_model_train"),
]
CROSSED = [
    ("on_validation_start", "on_validation_epoch_end"),
    ("on_validation_epoch_start", "on_validation_end"),
    ("on_validation_epoch_start", "on_train_epoch_end"),
    ("on_validation_batch_start", "on_validation_batch_end"),
]
KINDS = ["swap", "swap_memory", "schedule-free"]


def fit(folder, gossip, equal=True, callbacks=list, validates=True, **module):
    """Return the module, and the weights in a checkpoint from the end of the last validation."""
    from lightning.pytorch.callbacks import ModelCheckpoint

    module, data = small.lightning_module(**module), small.loader(equal)
    saver = ModelCheckpoint(
        folder, "x", save_on_train_epoch_end=False, enable_version_counter=False
    )
    made = small.lightning_trainer(gossip, callbacks=[*callbacks(), *[saver] * validates])
    made.fit(module, data, data if validates else None)
    return module, flat(torch.load(folder / "x.ckpt")["state_dict"]) if validates else None


def lightning_like_ddp(folder, name, gossip=None, **options):
    def run(gossip):
        module, saved = fit(folder, gossip, **options)
        return [*module.trained, *module.evaluated, saved, flat(module)]

    compare_with_ddp(f"Lightning, {name}", run, gossip)


def lightning_with_unequal_data(folder, pair, kind):
    options, expected = swapping(*pair, kind), []

    def note_mean(module):
        options[pair[0]](module)
        expected.append(bf.allreduce(flat(module)))
        options[pair[1]](module)

    plain, _ = fit(folder, {}, False, validates=False, on_train_epoch_end=note_mean, **options)
    module, saved = fit(folder, {}, False, **options)
    assert (module.trained[-1] - bf.allreduce(module.trained[-1])).norm() > 1e-2
    assert_close(module.trained, plain.trained)
    assert_close(module.evaluated[::STEPS], expected)
    if pair is not PAIRS[1]:  # The callback saves before the other pairs have swapped back.
        assert_close(saved, expected[-1])


def lightning_swaps(folder):
    lightning_like_ddp(folder, "EMA", **swapping(*PAIRS[0]))
    lightning_like_ddp(folder, "a lasting edit", on_validation_epoch_end=prune)
    lightning_with_unequal_data(folder, PAIRS[1], "schedule-free")


def lightning_swaps_in_all_hooks(folder):
    for kind in KINDS:
        for pair in PAIRS + CROSSED:
            lightning_like_ddp(folder, f"{kind} in {pair}", **swapping(*pair, kind))
        for pair in PAIRS:
            lightning_with_unequal_data(folder, pair, kind)
    for hook in ["start", "epoch_start", "batch_end", "epoch_end", "end"]:
        edits = {f"on_validation_{hook}": prune}
        lightning_like_ddp(folder, f"an edit in on_validation_{hook}", **edits)
        assert fit(folder, {}, False, **edits)[0].trained[STEPS][:3].eq(0).all()
    lightning_like_ddp(folder, "an edit in on_save_checkpoint", on_save_checkpoint=prune)
    for stage in ["test", "predict"]:
        module = small.lightning_module(**swapping(f"on_{stage}_start", f"on_{stage}_end"))
        module.ema.shadow[0] += bf.rank()
        own, mean = flat(module), bf.allreduce(flat(module.ema.shadow))
        getattr(small.lightning_trainer({}), stage)(module, small.loader(True))
        assert module.evaluated[0].equal(mean) and flat(module).equal(own)
    seen = []
    module, _ = fit(folder, {}, False, on_validation_end=lambda x: seen.append(flat(x)))
    assert seen[-1].equal(module.evaluated[-1])  # A hook that only reads gets the mean.


def lightnings_own_callbacks(folder):
    import lightning.pytorch.callbacks as own

    pruning = partial(own.ModelPruning, "l1_unstructured", parameter_names=["weight"], amount=0.25)
    makers = {
        "WeightAveraging": own.WeightAveraging,
        "EMAWeightAveraging": partial(own.EMAWeightAveraging, decay=0.7),
        "StochasticWeightAveraging": partial(own.StochasticWeightAveraging, 0.05, 1),
        "ModelPruning": pruning,
        "ModelPruning after validation": partial(pruning, prune_on_train_epoch_end=False),
    }
    for name, make in makers.items():
        lightning_like_ddp(folder, name, callbacks=lambda make=make: [make()])
        module, saved = fit(folder, {}, False, callbacks=lambda make=make: [make()])
        assert bf.consensus_distance(module) == 0
        assert bf.allreduce(module.evaluated[-1]).equal(module.evaluated[-1])
        if make is pruning:  # Each epoch prunes a quarter of the weights that are left, of 16.
            assert (saved.eq(0).sum(), flat(module).eq(0).sum()) == (4, 7)
    lightning_like_ddp(
        folder, "gradient_allreduce", {"algorithm": "gradient_allreduce"}, equal=False
    )


def loop_like_ddp(stack, name, optimizer=small.sgd, inside=None, after=None, width=4):
    """`inside` runs in the averaged block, and `after` follows it."""

    def run(gossip):
        made, plain = getattr(small, stack)(gossip), small.network(width)
        inner, ema, seen = optimizer(plain.parameters()), small.Ema(plain), []
        model, outer = (made.setup if stack == "fabric" else made.prepare)(plain, inner)
        owner = made.strategy if stack == "fabric" else made
        for _ in range(2):
            small.train(made, model, outer, True, ema)
            with contextlib.nullcontext() if gossip is DDP else owner.averaged():
                if inside is not None:
                    inside(inner, ema)
                seen.append(flat(plain))
            if after is not None:
                after(inner, ema)
        return [*seen, flat(plain), flat(ema.shadow)]

    compare_with_ddp(f"{stack}, {name}", run)


def loop_swaps(folder, stack):
    def swap(_, ema):
        ema.swap()

    loop_like_ddp(stack, "EMA", inside=swap, after=swap)
    loop_like_ddp(stack, "a lasting edit", inside=lambda _, ema: ema.parameters[0].data[0].zero_())
    modes = {"inside": lambda x, _: x.eval(), "after": lambda x, _: x.train()}
    loop_like_ddp(stack, "schedule-free eval()", schedule_free, **modes)

    made, plain = getattr(small, stack)({}), small.network()
    inner = schedule_free(plain.parameters())
    model, outer = (made.setup if stack == "fabric" else made.prepare)(plain, inner)
    small.train(made, model, outer, False)
    own, _, mean, _ = flat(plain), inner.eval(), bf.allreduce(flat(plain)), inner.train()
    with (made.strategy if stack == "fabric" else made).averaged():
        inner.eval()
        assert_close(flat(plain), mean)
        inner.train()
    assert_close(flat(plain), own)


def run_trainer(folder, gossip, equal=True, evaluates=True, swaps=False, parts=None, **arguments):
    import transformers

    class Swap(transformers.TrainerCallback):
        def on_train_begin(self, *_, model, **__):
            self.ema = small.Ema(model)

        def on_step_end(self, args, state, control, **_):
            self.ema.update()
            if state.global_step % STEPS == 0:
                means.append(bf.allreduce(flat(self.ema.shadow)))
            if control.should_evaluate:
                self.ema.swap()

        def on_save(self, *_, **__):
            self.ema.swap()

    means, parts = [], {"callbacks": [Swap()] * swaps} | (parts or {})
    if evaluates:
        arguments |= {"eval_strategy": "steps", "eval_steps": STEPS}
        arguments |= {"save_strategy": "steps", "save_steps": STEPS}
    made = small.trainer(folder, gossip, equal, parts=parts, **arguments)
    made.train()
    bf.barrier()
    if not evaluates:
        return made.model, means
    saved = load_file(folder / f"checkpoint-{2 * STEPS}" / "model.safetensors")
    bf.barrier()
    return made.model, flat([saved[name] for name in made.model.state_dict()])


def trainer_like_ddp(folder, name, **options):
    def run(gossip):
        model, saved = run_trainer(folder, gossip, **options)
        return [*model.trained, *model.evaluated, saved, flat(model)]

    compare_with_ddp(f"Trainer, {name}", run)


def trainer_swaps(folder):
    trainer_like_ddp(folder, "schedule_free_adamw", optim="schedule_free_adamw")


def trainer_swaps_of_all_kinds(folder):
    trainer_like_ddp(folder, "EMA", swaps=True)
    best = {"load_best_model_at_end": True, "greater_is_better": True, "learning_rate": 0.01}
    trainer_like_ddp(folder, "load_best_model_at_end", **best)
    model, _ = run_trainer(folder, {}, False, **best)
    assert flat(model).equal(model.evaluated[0])

    plain, means = run_trainer(folder, {}, False, evaluates=False, swaps=True)
    model, saved = run_trainer(folder, {}, False, swaps=True)
    assert_close(model.trained, plain.trained)
    assert_close([*model.evaluated, saved], [*means, means[-1]])

    plain, _ = run_trainer(folder, {}, False, evaluates=False, optim="schedule_free_adamw")
    model, saved = run_trainer(folder, {}, False, optim="schedule_free_adamw")
    assert_close(model.trained, plain.trained)
    assert_close(model.evaluated[-1], saved)


def stock_optimizers(folder, stack):
    for name, make in OPTIMIZERS.items():
        if "bitsandbytes" in name and not importlib.util.find_spec("bitsandbytes"):
            continue
        if stack == "lightning":
            lightning_like_ddp(folder, name, optimizer=make, width=WIDE)
        elif stack == "trainer":

            def run(gossip, make=make):
                model = small.ForTrainer(WIDE)
                parts = {"optimizers": (make(model.parameters()), None)}
                _, saved = run_trainer(folder, gossip, model=model, parts=parts)
                return [*model.trained, *model.evaluated, saved]

            compare_with_ddp(f"Trainer, {name}", run)
        else:
            loop_like_ddp(stack, name, make, width=WIDE)


def token_counts(folder):
    from transformers import LlamaConfig, LlamaForCausalLM

    texts = torch.randint(16, (2, 12), generator=torch.Generator().manual_seed(0))
    labels = texts.clone()
    labels[0, :10] = -100
    data = [{"input_ids": x, "labels": y} for x, y in zip(texts, labels, strict=True)]

    def run(gossip, **arguments):
        torch.manual_seed(0)
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
        model = LlamaForCausalLM(LlamaConfig(vocab_size=16, num_hidden_layers=1, **sizes))
        arguments |= {"per_device_train_batch_size": 1, "optim": "sgd", "max_steps": 2}
        first = flat(model)
        small.trainer(folder, gossip, False, model, {"train_dataset": data}, **arguments).train()
        return [first, flat(model)]

    compare_with_ddp("Trainer, token counts", run, {"algorithm": "gradient_allreduce"})

    def change(gossip, **arguments):
        first, last = run(gossip, max_grad_norm=0, **arguments)
        return last - first

    gossip, expected = {"algorithm": "atc"}, change({"algorithm": "gradient_allreduce"})
    assert (change(gossip) - expected).norm() < 0.02 * expected.norm()
    unweighted = change(gossip, average_tokens_across_devices=False)
    assert (unweighted - expected).norm() > 0.2 * expected.norm()


def other_package_names(folder):
    import lightning_fabric
    import pytorch_lightning

    module = small.lightning_module(package=pytorch_lightning)
    made = small.lightning_trainer({}, pytorch_lightning)
    made.fit(module, small.loader(False), small.loader(False))
    assert_close(module.trained, fit(folder, {}, False)[0].trained)
    assert bf.allreduce(module.evaluated[-1]).equal(module.evaluated[-1])

    made, plain = small.fabric({}, lightning_fabric), small.network()
    model, optimizer = made.setup(plain, small.sgd(plain.parameters()))
    with made.no_backward_sync(model):
        small.train(made, model, optimizer, False)
    assert_close(flat(plain), module.trained[STEPS])


CHECKS = {
    "lightning swaps": (lightning_swaps, {}),
    "lightning swaps in all hooks": (lightning_swaps_in_all_hooks, {}),
    "lightning's own callbacks": (lightnings_own_callbacks, {}),
    "lightning's other package names": (other_package_names, {}),
    "fabric swaps": (loop_swaps, {"stack": "fabric"}),
    "accelerator swaps": (loop_swaps, {"stack": "accelerator"}),
    "trainer swaps": (trainer_swaps, {}),
    "trainer swaps of all kinds": (trainer_swaps_of_all_kinds, {}),
    "trainer with unequal token counts": (token_counts, {}),
}
for each in ["lightning", "fabric", "trainer", "accelerator"]:
    CHECKS[f"{each} with stock optimizers"] = stock_optimizers, {"stack": each}
