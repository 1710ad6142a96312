"""Counts the library's share of one training step on the stand-in. Run it to print a table."""

from collections import Counter

import torch
from torch.autograd.graph import _engine_run_backward

import bluefog_lite as bf
from tests.gpu.stand_in.counting import Counts
from tests.gpu.stand_in.world import World

CASES = {
    "`awc`": {},
    "`awc` with a `GradScaler` and fused AdamW": {"scaler": True},
    "`atc`": {"algorithm": "atc"},
    "`gradient_allreduce`": {"algorithm": "gradient_allreduce"},
    '`compression="1bit"`': {"compression": "1bit"},
    '`compression="bf16"`': {"compression": "bf16"},
    '`compression="int8"`': {"compression": "int8"},
    '`compression="sign"`': {"compression": "sign"},
}


class Model(torch.nn.ParameterList):
    __call__ = torch.nn.Module.__call__

    def forward(self):
        return sum((each - 9 * bf.rank()).square().sum() for each in self)


def count_a_step(world, tensors, length, scaler=False, steps=3, **options):
    """Return what the wrapper adds to the last step, with bytes in units of the model's size."""

    def count(is_wrapped):
        model, counts = Model(torch.randn(length) for _ in range(tensors)), Counts()
        optimizer = torch.optim.AdamW(model, fused=True)
        if is_wrapped:
            optimizer = bf.DistributedOptimizer(optimizer, model, **options)
        with counts.torch_work():
            for step in range(steps):
                bf.barrier()
                counts.clear()
                if is_wrapped and (bf.rank(), step) == (0, steps - 1):
                    world.count_this_rank(counts)
                optimizer.zero_grad()
                loss = model()
                world.note_compute()
                # `loss.backward()` would hide the hooks from the counting.
                _engine_run_backward((loss,), (torch.ones(()),), False, False, (), True, True)
                if scaler:
                    optimizer.grad_scale, optimizer.found_inf = torch.ones(()), torch.zeros(())
                optimizer.step()
        return Counter(counts)

    def main():
        plain, wrapped = count(False), count(True)
        wrapped.subtract(plain)
        return wrapped

    result = world.run(main, 2)[0]
    result["bytes"] /= 4 * tensors * torch.empty(length).numel()
    return result


if __name__ == "__main__":
    from benchmarks.harness import print_table

    rows = []
    for name, case in CASES.items():
        with World() as made:
            found = count_a_step(made, 148, 2048, **case)
        numbers = [found[key] for key in ("calls", "launches", "transfers", "bytes", "waits")]
        rows.append([name, *(f"{each:.3g}" if each < 100 else f"{each:,}" for each in numbers)])
    heads = ["Calls", "Launches", "NCCL calls", "Bytes moved, in models", "Waits for the stream"]
    print_table(["One step, 148 tensors", *heads], rows)
