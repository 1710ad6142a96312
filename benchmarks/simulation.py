"""Times simulated ranks: 100 one-peer rounds on 1,000 floats, with set-up, in new processes."""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import time

from harness import duration, print_machine, print_table, verdict, within

RANKS = (128, 256, 512, 1024)
DEGREES = (1, 2, 4, 8)


def worker(ranks: int) -> None:
    import torch

    import bluefog_lite as bf

    def main() -> float:
        bf.set_topology("one_peer_exponential")
        x = torch.full((1000,), float(bf.rank()))
        for t in range(100):
            x = bf.neighbor_allreduce(x, round=t)
        return x[0].item()

    simulate, start = bf.simulate, time.perf_counter()
    assert set(simulate(main, ranks)) == {(ranks - 1) / 2}
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(json.dumps([time.perf_counter() - start, peak]))


def round_cost(ranks: int, degree: int) -> float:
    """Seconds for one rank's round. Those at either end overlap others' set-up and shutdown."""
    import torch

    import bluefog_lite as bf

    edges = [
        ((r + d) % ranks, r, 1 / (degree + 1)) for r in range(ranks) for d in range(degree + 1)
    ]
    schedule = bf.Schedule([bf.topology.Round(ranks, edges)])

    def main() -> float:
        bf.set_topology(schedule)
        x, times = torch.ones(1000), []
        for _ in range(50):
            x = bf.neighbor_allreduce(x)
            times.append(time.perf_counter())
        return (times[40] - times[10]) / 30

    return statistics.median(bf.simulate(main, ranks)) / ranks


def degrees(repeats: int) -> list[str]:
    cases = [(ranks, degree) for ranks in (32, 512) for degree in DEGREES]
    runs = [[round_cost(*case) for case in cases] for _ in range(repeats)]
    cost = dict(zip(cases, map(statistics.median, zip(*runs, strict=True)), strict=True))
    rows = [[f"{n} ranks", *(duration(cost[n, d]) for d in DEGREES)] for n in (32, 512)]
    print_table(["For a rank and round", *(f"degree {degree}" for degree in DEGREES)], rows)
    return within("degree 4, 512 ranks", cost[512, 4], cost[32, 4], "the cost on 32", 1.25)


def main(repeats: int) -> None:
    print_machine()
    runs: dict[int, list] = {ranks: [] for ranks in RANKS}
    for _ in range(repeats):
        for ranks in RANKS:
            command = [sys.executable, __file__, f"--worker={ranks}"]
            runs[ranks].append(json.loads(subprocess.check_output(command)))
    medians = {n: list(map(statistics.median, zip(*each, strict=True))) for n, each in runs.items()}
    rows = [
        [str(n), f"{s:.1f} s", f"{s / n / 100 * 1e6:.0f} µs", f"{b / 1e6:.0f} MB"]
        for n, (s, b) in medians.items()
    ]
    print_table(["Ranks", "Time", "For a rank and round", "Peak memory"], rows)
    seconds, peak = medians[1024]
    growth = seconds / 8 / medians[128][0]
    targets = [
        ["1,024 ranks", "under 30 s", f"{seconds:.1f} s", verdict(seconds < 30)],
        ["1,024 ranks", "under 2 GB", f"{peak / 1e9:.2f} GB", verdict(peak < 2e9)],
        [
            "a rank's cost, 1,024 against 128",
            "linear (at most 1.25×)",
            f"{growth:.2f}×",
            verdict(growth <= 1.25),
        ],
    ]
    targets.append(degrees(repeats))
    print_table(["Case", "Target", "Measured", ""], targets)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--worker", type=int, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    worker(arguments.worker) if arguments.worker else main(arguments.repeats)
