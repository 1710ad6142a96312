"""Fine-tunes a Hugging Face causal language model on a text file, by gossip.

    bfrun -np 2 python examples/finetune_language_model.py book.txt

It needs the extra [language].
"""

import argparse
import itertools
from pathlib import Path

import torch
from torch.utils.data import DataLoader, DistributedSampler
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging

import bluefog_lite as bf


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("text", type=Path, help="a UTF-8 text file")
    add("--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder")
    add("--output", type=Path, default=Path("finetuned"))
    add("--steps", type=int, default=30)
    add("--batch-size", type=int, default=2, help="on each rank")
    add("--block-size", type=int, default=64, help="tokens in a sample")
    add("--lr", type=float, default=5e-5)
    add("--algorithm", choices=["awc", "atc", "gradient_allreduce"], default="awc")
    return parser.parse_args()


@torch.no_grad()
def mean_loss(model, blocks: torch.Tensor) -> float:
    """Each rank takes its share of the blocks."""
    model.eval()
    mine = blocks[bf.rank() :: bf.size()].to(model.device)
    total = sum(model(block[None], labels=block[None]).loss for block in mine)
    model.train()
    return bf.allreduce(total, average=False).item() / len(blocks)


def batches(blocks: torch.Tensor, batch_size: int):
    sampler = DistributedSampler(blocks, bf.size(), bf.rank())
    for epoch in itertools.count():
        sampler.set_epoch(epoch)
        yield from DataLoader(blocks, batch_size, sampler=sampler)


def main() -> None:
    arguments = parse_arguments()
    bf.init()
    say = print if bf.rank() == 0 else lambda *_: None
    logging.disable_progress_bar()
    torch.manual_seed(bf.rank())
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    text = arguments.text.read_text(encoding="utf-8-sig")
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids, dtype=torch.long)
    count, length = len(tokens) // arguments.block_size, arguments.block_size
    held_out = max(bf.size(), min(count // 10, 32))
    if count < held_out + bf.size():
        raise SystemExit(f"{arguments.text} is too short: it has {count} blocks of {length} tokens")
    training, validation = tokens[: count * length].view(count, length).tensor_split([-held_out])

    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    model.to(bf.device())
    optimizer = torch.optim.AdamW(model.parameters(), lr=arguments.lr)
    optimizer = bf.DistributedOptimizer(optimizer, model, algorithm=arguments.algorithm)

    say(f"validation loss before: {mean_loss(model, validation):.3f}")
    steps = range(1, arguments.steps + 1)
    for step, batch in zip(steps, batches(training, arguments.batch_size), strict=False):
        optimizer.zero_grad()
        loss = model(batch.to(model.device), labels=batch.to(model.device)).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if step % 10 == 0:
            say(f"step {step}: training loss {bf.allreduce(loss).item():.3f}")

    with bf.averaged(model):
        say(f"validation loss after: {mean_loss(model, validation):.3f}")
        if bf.rank() == 0:
            model.save_pretrained(arguments.output)
            tokenizer.save_pretrained(arguments.output)
    say(f"the averaged model is in {arguments.output}")


if __name__ == "__main__":
    main()
