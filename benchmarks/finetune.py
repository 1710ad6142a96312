"""Fine-tunes distilgpt2 on Python source with DDP, and with our methods at DDP's hyperparameters.

All methods take the same steps on the same batches, on 4 ranks of this machine. The figure is the
loss of the ranks' mean model on held-out files. It needs the extra [language], and the model from
Hugging Face.
"""

import argparse
import contextlib
import math
import sys
import tempfile

from harness import print_machine, print_table, report, run_job
from methods import OURS
from training_runs import REUSE_MEMORY

MODEL, RANKS = "distilbert/distilgpt2", 4
BATCH, CONTEXT, HELD_OUT_SEQUENCES, CHARACTERS = 2, 64, 64, 400_000
METHODS = {"ddp": "DDP"} | {name: each.title for name, each in OURS.items()}


def sequences(is_held_out: bool, seed: int):
    """Return a random choice of rows of tokens."""
    import language_model
    import torch
    from transformers import AutoTokenizer

    pieces = language_model.corpus(is_held_out).split(1000)
    generator = torch.Generator().manual_seed(seed)
    order = torch.randperm(len(pieces), generator=generator)[: CHARACTERS // 1000]
    text = b"".join(pieces[each].numpy().tobytes() for each in order).decode()
    text = text.replace("    ", " ")  # GPT-2 takes a token for each space of an indentation.
    tokens = torch.tensor(AutoTokenizer.from_pretrained(MODEL)(text, verbose=False).input_ids)
    rows = tokens.unfold(0, CONTEXT, CONTEXT)
    return rows[torch.randperm(len(rows), generator=generator)]


def be_a_rank(arguments: argparse.Namespace) -> None:
    import language_model
    import peers
    import torch
    from trainers import options_of
    from transformers import AutoModelForCausalLM, get_cosine_schedule_with_warmup
    from transformers.utils import logging

    import bluefog_lite as bf

    @torch.no_grad()
    def held_out_loss() -> float:
        losses = torch.stack([model(rows, labels=rows).loss for rows in held_out.split(8)])
        return bf.allreduce(losses.mean()).item()

    bf.init()
    logging.disable_progress_bar()
    logging.set_verbosity_error()
    (method,), (seed,), steps = arguments.methods, arguments.seeds, arguments.steps
    training = sequences(False, seed)[bf.rank() :: RANKS]
    held_out = sequences(True, 0)[:HELD_OUT_SEQUENCES][bf.rank() :: RANKS]
    # It stays in evaluation mode, because so short a run needs no dropout.
    model = wrapped = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    before, optimizer = held_out_loss(), language_model.adamw(model.parameters(), arguments.lr)
    if method == "ddp":
        peers.start_gloo(arguments.worker, bf.rank(), RANKS)
        wrapped = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    else:
        optimizer = bf.DistributedOptimizer(optimizer, model, **options_of(OURS[method].setting))
    scheduler = get_cosine_schedule_with_warmup(optimizer, math.ceil(steps / 10), steps)
    for rows in torch.arange(steps * BATCH).split(BATCH):
        optimizer.zero_grad()
        batch = training[rows % len(training)]
        with torch.autocast("cpu", torch.bfloat16, enabled=language_model.HAS_BFLOAT16):
            loss = wrapped(batch, labels=batch, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), language_model.CLIP_NORM)
        optimizer.step()
        scheduler.step()
    with contextlib.nullcontext() if method == "ddp" else bf.averaged(model):
        report({"before": before, "after": held_out_loss()})


def measure(arguments: argparse.Namespace, method: str, seed: int) -> dict:
    words = f"--methods={method} --seeds={seed} --steps={arguments.steps} --lr={arguments.lr}"
    with tempfile.TemporaryDirectory() as folder:
        result = run_job(RANKS, __file__, folder, *words.split(), **REUSE_MEMORY)
    print(words, result, file=sys.stderr)
    return result


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=["ddp", "1bit", "lowrank"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[1])
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--lr", type=float, default=2e-4)
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.worker:
        be_a_rank(arguments)
    else:
        rows = []
        for name in arguments.methods:
            results = [measure(arguments, name, seed) for seed in arguments.seeds]
            after = ", ".join(f"{each['after']:.3f}" for each in results)
            rows.append([METHODS[name], f"{results[0]['before']:.3f}", after])
        print_machine()
        print_table(["Held-out loss", "Before", f"After {arguments.steps} steps"], rows)
