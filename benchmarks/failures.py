"""Times training steps with on_failure="continue" against the default, when nothing fails."""

import argparse
import random
import statistics
import sys
from pathlib import Path

from harness import duration, print_table, report, run_job, time_interleaved, within
from training import make_model, sgd, stepper

MODES = ["stop", "continue"]
CASES = {
    "`awc`, shared memory": ("awc", "1"),
    "`awc`, tls": ("awc", "0"),
    "`gradient_allreduce`, shared memory": ("gradient_allreduce", "1"),
}


def worker(algorithm: str, repeats: int) -> None:
    """The mode is fixed while ranks are joined, so they join anew for each batch."""
    import bluefog_lite as bf

    model, times, shuffler = make_model(), {mode: [] for mode in MODES}, random.Random(0)
    for _ in range(repeats):
        for mode in shuffler.sample(MODES, 2):
            bf.shutdown()
            bf.init(on_failure=mode)
            optimizer = bf.DistributedOptimizer(sgd(model.parameters()), model, algorithm=algorithm)
            times[mode] += time_interleaved({mode: stepper(model, optimizer, 32)}, 2, 0.2).values()
    report({mode: statistics.median(values) for mode, values in times.items()})


def main(repeats: int) -> None:
    bfrun = [Path(sys.executable).with_name("bfrun"), "-np", "2", "--backend", "tls"]
    rows = []
    for case, (algorithm, shared) in CASES.items():
        flags = ["--algorithm", algorithm, "--repeats", str(repeats)]
        times = run_job(bfrun, __file__, *flags, BLUEFOG_SHARED_MEMORY=shared)
        _, *target = within(case, times["continue"], times["stop"], "the default", 1.05)
        rows.append([case, *(duration(times[mode]) for mode in MODES), *target])
    print_table(["One step, 2 ranks", "`stop`", "`continue`", "Target", "Measured", ""], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=15)
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--algorithm", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    worker(arguments.algorithm, arguments.repeats) if arguments.worker else main(arguments.repeats)
