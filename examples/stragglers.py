"""One slow rank holds up allreduce and synchronous gossip, but not asynchronous gossip.

    bfrun -np 4 python examples/stragglers.py

The ranks fit a linear model. A step's computation is stood in for by a sleep, which is longer on
the last rank.
"""

import argparse
import time
from pathlib import Path

import torch

import bluefog_lite as bf

ALGORITHMS = {
    "allreduce": "gradient_allreduce",
    "synchronous gossip": "awc",
    "asynchronous gossip": "async_push_sum",
}
FEATURES = 200


def train(algorithm: str, seconds: float, pause: float) -> torch.Tensor:
    """A row for each of this rank's steps: the time, and the distance from the true weights."""
    truth = torch.randn(FEATURES, generator=torch.Generator().manual_seed(0))
    model = torch.nn.Linear(FEATURES, 1, bias=False)
    inner = torch.optim.SGD(model.parameters(), lr=0.01)
    optimizer = bf.DistributedOptimizer(inner, model, algorithm=algorithm)
    rows, start = [], time.perf_counter()
    with optimizer.join():
        while time.perf_counter() - start < seconds:
            inputs = torch.randn(32, FEATURES)
            optimizer.zero_grad()
            loss = (model(inputs)[:, 0] - inputs @ truth).square().mean()
            time.sleep(pause)
            loss.backward()
            optimizer.step()
            error = (model.weight.detach()[0] - truth).norm() / truth.norm()
            rows.append([time.perf_counter() - start, error])
    return torch.tensor(rows)


def plot(curves: dict[str, torch.Tensor], title: str, file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4), layout="constrained")
    figure.suptitle(title)
    steps, errors = figure.subplots(1, 2)
    for (name, rows), style in zip(curves.items(), ("-", "--", "-"), strict=True):
        steps.plot(rows[:, 0], range(1, len(rows) + 1), style, label=name)
        errors.semilogy(rows[:, 0], rows[:, 1], style, label=name)
    for axes, label in ((steps, "steps taken by rank 0"), (errors, "relative error on rank 0")):
        axes.set(xlabel="seconds", ylabel=label)
        axes.grid(alpha=0.3)
        axes.legend()
    file.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(file, dpi=120)
    print(f"plot: {file.resolve()}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--seconds", type=float, default=4.0, help="for each algorithm")
    add("--step-seconds", type=float, default=0.01, help="of a usual rank")
    add("--slowdown", type=float, default=5.0, help="of the last rank")
    add("--save-plot-file", type=Path, default=Path("stragglers_plot.png"), metavar="FILE")
    arguments = parser.parse_args()
    if min(arguments.seconds, arguments.step_seconds, arguments.slowdown) <= 0:
        parser.error("the times and the slowdown must be positive")
    bf.init()
    torch.manual_seed(1 + bf.rank())
    pause = arguments.step_seconds * (arguments.slowdown if bf.rank() == bf.size() - 1 else 1)
    curves = {name: train(each, arguments.seconds, pause) for name, each in ALGORITHMS.items()}
    if bf.rank() == 0:
        for name, rows in curves.items():
            print(f"{name:<20}{len(rows):>5} steps on rank 0, relative error {rows[-1, 1]:.1e}")
        title = f"{bf.size()} ranks, of which one is {arguments.slowdown:g} times slower"
        plot(curves, title, arguments.save_plot_file)


if __name__ == "__main__":
    main()
