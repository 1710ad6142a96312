"""Trains a classifier while two ranks are killed, and plots the loss.

    bfrun -np 6 --on-failure continue python examples/survive_failures.py

It needs the extra [examples].
"""

import argparse
import os
import signal
from collections.abc import Callable
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch import nn

import bluefog_lite as bf

BATCH = 96  # over all ranks


def train(steps: int, before_step: Callable[[int], None]) -> tuple[float, list[float], dict]:
    """The averaged model's test accuracy, the losses, and the ranks that were lost by step."""
    digits = load_digits()
    images, labels = torch.tensor(digits.data).float() / 16, torch.tensor(digits.target)
    is_test = torch.arange(len(images)) % 5 == 0
    examples, order = (~is_test).nonzero().flatten(), torch.Generator().manual_seed(0)

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    optimizer = bf.DistributedOptimizer(optimizer, model)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)

    losses, lost_at = [], {}
    bf.on_ranks_lost(lambda lost: lost_at.setdefault(len(losses), []).extend(lost))
    for step in range(steps):
        before_step(step)
        # The survivors share out the data of the lost.
        batch = examples[torch.randperm(len(examples), generator=order)[:BATCH]]
        live = bf.live_ranks()
        mine = batch.tensor_split(len(live))[live.index(bf.rank())]
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images[mine]), labels[mine])
        loss.backward()
        optimizer.step()
        scheduler.step()
        losses.append(loss.item())

    with bf.averaged(model), torch.no_grad():
        accuracy = (model(images[is_test]).argmax(1) == labels[is_test]).float().mean().item()
    return accuracy, bf.allreduce(torch.tensor(losses)).tolist(), lost_at


def plot(losses: list[float], lost_at: dict, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.5), layout="constrained")
    axes = figure.subplots()
    axes.plot(losses, label="mean over the survivors")
    for color, (step, ranks) in enumerate(lost_at.items(), 1):
        label = f"rank {', '.join(map(str, ranks))} lost"
        axes.axvline(step, color=f"C{color}", linestyle="--", label=label)
    axes.set(xlabel="step", ylabel="training loss", yscale="log")
    axes.set_title(f"{len(bf.live_ranks())} of {bf.size()} ranks finish")
    axes.legend()
    axes.grid(alpha=0.3)
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--save-plot-file", type=Path, default=Path("survive_failures_plot.png"))
    arguments = parser.parse_args()
    bf.init(on_failure="continue")
    if bf.size() < 3:
        raise SystemExit("this example kills two ranks, so it needs at least three")
    doomed = {0: arguments.steps // 4, bf.size() // 2: arguments.steps // 2}

    def die_when_due(step: int) -> None:
        if doomed.get(bf.rank()) == step:
            os.kill(os.getpid(), signal.SIGKILL)

    accuracy, losses, lost_at = train(arguments.steps, die_when_due)
    if bf.rank() == bf.live_ranks()[0]:
        plot(losses, lost_at, arguments.save_plot_file)
        print(f"the ranks {bf.live_ranks()} reached {accuracy:.1%}")
        print(f"plot: {arguments.save_plot_file.resolve()}")


if __name__ == "__main__":
    main()
