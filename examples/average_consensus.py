"""Average consensus: each rank starts from a random vector, and all reach the mean by gossip.

bfrun -np 4 python examples/average_consensus.py --virtual-topology ring expo2 base2
"""

import argparse
import itertools
import random
import time
from pathlib import Path

import numpy as np
import torch

import bluefog_lite as bf
from bluefog_lite import topology

ROUNDING = 3e-15  # relative error at which float64 has nothing more to give


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--virtual-topology",
        nargs="+",
        default=["expo2"],
        metavar="NAME",
        help=f"one of {', '.join(topology.names())}; or several, to compare them in one plot. "
        "Bluefog's demo meant our directed_ring by ring, and our ring by mesh. (default: expo2)",
    )
    parser.add_argument(
        "--enable-dynamic-topology",
        action="store_true",
        help="send to only one out-neighbor a round, each in turn",
    )
    parser.add_argument(
        "--asynchronous-mode", action="store_true", help="push-sum on windows, with random delays"
    )
    parser.add_argument("--data-size", type=int, default=100_000, help="length of the vector")
    parser.add_argument("--max-iters", type=int, default=200, help="rounds at most")
    parser.add_argument("--seed", type=int, default=2020, help="for the starting vectors")
    parser.add_argument("--no-cuda", action="store_true", help="stay on the CPU")
    parser.add_argument("--save-plot-file", default="average_consensus_plot.png", metavar="FILE")
    parser.add_argument("--plot-interactive", action="store_true", help="also show the plot")
    arguments = parser.parse_args()
    arguments.virtual_topology = [
        name for names in arguments.virtual_topology for name in names.split(",") if name
    ]
    for name in arguments.virtual_topology:
        try:
            topology.build(name, 1)
        except ValueError as error:
            parser.error(str(error))
    if arguments.data_size < 1 or arguments.max_iters < 1:
        parser.error("--data-size and --max-iters must be at least 1")
    return arguments


def one_peer_at_a_time(schedule: topology.Schedule) -> topology.Schedule:
    """Splits a fixed graph into rounds in which a rank has one peer, and that keep the mean."""
    size, matrix = schedule.size, schedule.matrix()
    if len(schedule) > 1 or size == 1:
        return schedule
    stay = np.eye(size)
    if np.allclose(matrix, np.roll(matrix, (1, 1), (0, 1))):  # all ranks alike: one shift a round
        shifts = [shift for shift in range(1, size) if matrix[shift, 0]]
        return topology.Schedule([(stay + np.roll(stay, shift, 0)) / 2 for shift in shifts])
    swaps: list[np.ndarray] = []  # otherwise each link goes in the first round with both ends free
    for u, v in zip(*np.nonzero(np.triu(matrix, 1)), strict=True):
        free = next((swap for swap in swaps if swap[u, u] and swap[v, v]), None)
        if free is None:
            swaps.append(free := stay.copy())
        free[[u, v]] = free[[v, u]]
    return topology.Schedule([(stay + swap) / 2 for swap in swaps])


def run_consensus(start: torch.Tensor, max_iters: int) -> list[float]:
    """The distance of all ranks from the true mean, relative to the start, after each round."""
    mean = bf.allreduce(start)

    def distance(x: torch.Tensor) -> float:
        return bf.allreduce((x - mean).square().sum()).sqrt().item()

    x, first = start, distance(start)
    errors = [1.0 if first else 0.0]
    for t in range(max_iters):
        if errors[-1] < ROUNDING:
            break
        x = bf.neighbor_allreduce(x, round=t)
        errors.append(distance(x) / first)
    return errors


def run_push_sum(start: torch.Tensor, max_iters: int, one_peer: bool) -> list[float]:
    """The same, after each rank's own t-th turn. No rank waits for another until the end."""
    mean, x, peers = bf.allreduce(start), start.clone(), bf.out_neighbor_ranks()
    bf.turn_on_win_ops_with_associated_p()
    bf.win_create(x, "x", zero_init=True)
    squares = [(x - mean).square().sum()]
    for t in range(max_iters):
        time.sleep(random.uniform(0, 0.002))
        targets = [peers[t % len(peers)]] if one_peer and peers else peers
        share = 1 / (len(targets) + 1)
        if bf.win_associated_p("x") > 1e-6:  # or it would vanish into ranks that have finished
            bf.win_accumulate(x, "x", share, dict.fromkeys(targets, share))
        bf.win_update_then_collect("x")
        squares.append((x / bf.win_associated_p("x") - mean).square().sum())
    bf.win_free("x")
    distances = bf.allreduce(torch.stack(squares)).sqrt()
    errors = (distances / distances[0]).nan_to_num().tolist()
    return errors[: 1 + next((t for t, error in enumerate(errors) if error < ROUNDING), max_iters)]


def predicted_errors(schedule: topology.Schedule, rounds: int) -> list[float]:
    """Theory's bound after t rounds: the spectral norm of W(t−1)···W(0) − J."""
    centre = np.eye(schedule.size) - 1 / schedule.size
    steps = (centre @ schedule.matrix(t) for t in range(rounds))
    products = itertools.accumulate(steps, lambda total, step: step @ total, initial=centre)
    return [np.linalg.norm(product, 2) for product in products]


def print_errors(name: str, errors: list[float], predicted: list[float]) -> None:
    print(
        f"{name} on {bf.size()} ranks\n  round  relative error"
        + "  theory's bound" * bool(predicted)
    )
    last = len(errors) - 1
    for t in sorted({*range(0, last, max(1, last // 8)), last}):
        print(f"  {t:5d}  {errors[t]:14.2e}" + (f"  {predicted[t]:14.2e}" if predicted else ""))
    if errors[-1] < ROUNDING:
        print(f"  reached rounding level in round {last}")


def plot(curves: dict[str, tuple[list[float], list[float]]], file: str, show: bool) -> None:
    import matplotlib

    if not show:
        matplotlib.use("Agg")
    from matplotlib import pyplot, ticker

    figure, axes = pyplot.subplots(figsize=(7, 4.5), layout="constrained")
    for name, (errors, predicted) in curves.items():
        floor = ROUNDING / 50  # an exact zero has no place on a logarithmic axis
        (line,) = axes.semilogy(np.maximum(errors, floor), ".-", label=f"{name}, measured")
        theory = {"color": line.get_color(), "linewidth": 4, "alpha": 0.3, "linestyle": "--"}
        if predicted:
            axes.semilogy(np.maximum(predicted, floor), label=f"{name}, theory", **theory)
    axes.set_title(f"Average consensus on {bf.size()} ranks")
    axes.set(xlabel="round", ylabel="distance from the mean, relative to the start")
    axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    axes.grid(alpha=0.3)
    axes.legend()
    path = Path(file).resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=120)
    print(f"plot: {path}")
    if show:
        pyplot.show()


def main() -> None:
    arguments = parse_arguments()
    bf.init()
    generator = torch.Generator().manual_seed(arguments.seed * bf.size() + bf.rank())
    start = torch.randn(arguments.data_size, dtype=torch.float64, generator=generator)
    if torch.cuda.is_available() and not arguments.no_cuda:
        start = start.to(bf.device())

    curves = {}
    for name in arguments.virtual_topology:
        schedule = topology.build(name, bf.size())
        if arguments.enable_dynamic_topology:
            schedule, name = one_peer_at_a_time(schedule), f"{name} (dynamic)"
        bf.set_topology(schedule)
        if arguments.asynchronous_mode:
            name = f"{name} (push-sum)"
            errors = run_push_sum(start, arguments.max_iters, arguments.enable_dynamic_topology)
        else:
            errors = run_consensus(start, arguments.max_iters)
        if bf.rank() == 0:
            rounds = len(errors) - 1
            bound = [] if arguments.asynchronous_mode else predicted_errors(schedule, rounds)
            curves[name] = errors, bound
            print_errors(name, *curves[name])
    if bf.rank() == 0:
        plot(curves, arguments.save_plot_file, arguments.plot_interactive)


if __name__ == "__main__":
    main()
