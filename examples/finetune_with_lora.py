"""Fine-tunes a pretrained language model on a text file, with LoRA and 1-bit gossip.

    bfrun -np 2 python examples/finetune_with_lora.py book.txt

It needs the extra [lora]. Only the adapter travels, and only the adapter is saved.
"""

import argparse
from pathlib import Path

import torch

BLOCK, HELD_OUT = 64, 16  # The tokens in a sample, and the samples for validation.


def main(text: Path, model: str, output: str, steps: int) -> None:
    import peft
    from transformers import AutoModelForCausalLM, AutoTokenizer, TrainingArguments

    from bluefog_lite.integrations.transformers import GossipTrainer

    tokenizer = AutoTokenizer.from_pretrained(model)
    tokens = torch.tensor(tokenizer(text.read_text("utf-8-sig"), verbose=False).input_ids)
    data = [{"input_ids": x, "labels": x} for x in tokens.split(BLOCK) if len(x) == BLOCK]
    if len(data) < 2 * HELD_OUT:
        raise SystemExit(f"{text} is too short: it needs {2 * HELD_OUT * BLOCK} tokens")
    pretrained = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    arguments = TrainingArguments(
        output, max_steps=steps, per_device_train_batch_size=2, learning_rate=2e-3, logging_steps=10
    )
    trainer = GossipTrainer(
        peft.get_peft_model(pretrained, peft.LoraConfig(task_type="CAUSAL_LM", lora_alpha=16)),
        arguments,
        train_dataset=data[HELD_OUT:],
        eval_dataset=data[:HELD_OUT],
        gossip={"compression": "1bit"},
    )
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    after = trainer.evaluate()["eval_loss"]
    trainer.save_model()
    trainer.accelerator.print(f"The validation loss went from {before:.3f} to {after:.3f}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name, or a folder")
    parser.add_argument("--output", default="adapter")
    parser.add_argument("--steps", type=int, default=30)
    main(**vars(parser.parse_args()))
