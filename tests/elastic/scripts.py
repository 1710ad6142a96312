"""What the ranks of the real elastic jobs run. The arguments are a function's name and a folder.

A rank leaves a file for each life once it trains, and the job goes on until the file "done" exists.
"""

import os
import signal
import sys
import time
from pathlib import Path

import torch

import bluefog_lite as bf
from tests.support.training import flat, network, sgd, train

FOLDER = Path(sys.argv[2])


def note_life():
    (FOLDER / f"rank {bf.rank()} {'late' if bf.joined_late() else 'first'} {os.getpid()}").touch()


def loop(model, optimizer):
    for step in range(optimizer.steps_taken, 100_000):
        train(model, optimizer, [step % 10], bf.rank())
        note_life()
        time.sleep(0.03)  # Ranks that are starting need the cores.
        if (FOLDER / "done").exists():
            bf.request_stop()
        if (FOLDER / f"preempted {bf.rank()}").exists() and bf.preempted():
            return bf.leave()
        if bf.stop_requested():
            assert bf.consensus_distance(model) < 0.2
            result = f"stopped at {step} with {bf.live_ranks()} of {bf.size()}"
            return (FOLDER / f"result {bf.rank()}").write_text(result)


def plain():
    bf.init()
    model = torch.nn.Linear(3, 3) if "OTHER_MODEL" in os.environ else network()
    hierarchical = "HIERARCHICAL" in os.environ
    options = {"compression": "1bit", "hierarchical": hierarchical}
    loop(model, bf.DistributedOptimizer(sgd(model), model, **options))


def sharded():
    import torch.distributed as dist
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group("gloo")
    bf.init()
    model = fully_shard(network(), mesh=dist.init_device_mesh("cpu", (2,)))
    inner = torch.optim.AdamW(model.parameters(), 0.01, foreach=False)
    optimizer = bf.DistributedOptimizer(inner, model, compression="1bit")
    if bf.joined_late():
        assert inner.state[model[0].weight]["step"] == optimizer.steps_taken > 0
    loop(model, optimizer)
    bf.save_checkpoint(FOLDER / "checkpoint", model, optimizer)
    dist.destroy_process_group()


def trainer():
    import transformers

    from bluefog_lite.integrations.transformers import GossipTrainer
    from tests.integrations.stacks import DATA, make_model

    class Events(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if (bf.rank(), state.global_step) == (0, 5):
                os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(0.02)
            assert state.global_step == made.optimizer.optimizer.steps_taken
            assert state.global_step == made.lr_scheduler.last_epoch
            if state.global_step > 5 and bf.joined_late():
                bf.request_stop()
            control.should_training_stop = control.should_save = bf.stop_requested()

    options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    options |= {
        "max_steps": 50_000,
        "save_steps": 50_000,
        "disable_tqdm": True,
        "report_to": "none",
    }
    arguments = transformers.TrainingArguments(FOLDER / "run", **options)
    made = GossipTrainer(make_model(), arguments, train_dataset=DATA, callbacks=[Events()])
    made.train()
    loss, step = made.evaluate(DATA[:4])["eval_loss"], made.state.global_step
    result, values = f"stopped at {step} with {bf.live_ranks()}, {loss}", flat(made.model)
    (FOLDER / f"result {bf.rank()}").write_text(result)
    if not bf.joined_late():
        assert (FOLDER / "run" / f"checkpoint-{step}" / "model.safetensors").exists()
    assert values.isfinite().all() and made.args.should_save == (bf.rank() == 0)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
