"""Teaches a tiny GPT-2 to count, with the Trainer of Transformers and 1-bit gossip.

    bfrun -np 2 python examples/train_with_transformers.py

It needs the extra [transformers]. The two lines that differ from a DDP script are marked.
"""

import argparse

import torch


def main() -> None:
    from transformers import GPT2Config, GPT2LMHeadModel, TrainingArguments

    from bluefog_lite.integrations.transformers import GossipTrainer  # changed

    texts = (torch.arange(512)[:, None] + torch.arange(16)) % 64
    data = [{"input_ids": each, "labels": each} for each in texts]
    sizes = {"vocab_size": 64, "n_positions": 16, "n_embd": 32, "n_layer": 1, "n_head": 2}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    arguments = TrainingArguments("counting", learning_rate=0.01, logging_steps=32)
    trainer = GossipTrainer(  # changed
        model, arguments, train_dataset=data, eval_dataset=data[:64], gossip={"compression": "1bit"}
    )
    trainer.train()
    loss = trainer.evaluate()["eval_loss"]
    trainer.save_model()
    trainer.accelerator.print(f"The mean model's loss is {loss:.3f}")


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    main()
