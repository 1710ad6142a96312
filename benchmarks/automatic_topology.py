"""Times gossip to a consensus error of 1e-3 with "auto" and with "base2", on 8 hosts."""

import argparse
import random
import statistics
import sys
import time
from pathlib import Path

import namespaces
from harness import print_machine, print_table, report, run_job

HOSTS, MEGABITS, MEGABITS_BETWEEN_SITES = 8, 500, 25
VALUES, ERROR = 500_000, 1e-3


def measure(repeats: int) -> dict:
    import torch

    import bluefog_lite as bf

    bf.init()
    start = time.perf_counter()
    bf.set_topology("auto")
    choosing = time.perf_counter() - start
    schedules = {"auto": bf.load_schedule(), "base2": bf.topology.build("base2", HOSTS)}
    values = torch.randn(HOSTS, VALUES, generator=torch.Generator().manual_seed(0))
    own, mean = values[bf.rank()].clone(), values.mean(0)

    def distance(x) -> float:
        return float(bf.allreduce((x - mean).square().sum()).sqrt())

    rounds, times = {}, {name: [] for name in schedules}
    for name, schedule in schedules.items():  # Count the rounds apart, so that no check is timed.
        bf.set_topology(schedule)
        x, rounds[name] = own, 0
        while distance(x) > ERROR * distance(own):
            x = bf.neighbor_allreduce(x, round=rounds[name])
            rounds[name] += 1
    for repeat in range(repeats):
        for name in sorted(schedules, reverse=repeat % 2):
            bf.set_topology(schedules[name])
            x, start = own, time.perf_counter()
            for t in range(rounds[name]):
                x = bf.neighbor_allreduce(x, round=t)
            bf.barrier()
            times[name].append(time.perf_counter() - start)
    medians = {name: statistics.median(each) for name, each in times.items()}
    return medians | {"choice": schedules["auto"].name, "choosing": choosing}


def run(second_site: list[int], repeats: int) -> list[str]:
    sites = {"second_site": second_site, "megabits_between_sites": MEGABITS_BETWEEN_SITES}
    with namespaces.cluster(HOSTS, MEGABITS, **sites) as cluster:
        launch = cluster.bfrun(Path(sys.executable).with_name("bfrun"), [1] * HOSTS)
        result = run_job(launch, __file__, "--repeats", str(repeats), BLUEFOG_BACKEND="tls")
    network = f"ranks {', '.join(map(str, second_site))} apart" if second_site else "even"
    times = [f"{result[name]:.3g} s" for name in ("base2", "auto")]
    ratio = f"{result['base2'] / result['auto']:.2f}×"
    return [network, result["choice"], f"{result['choosing']:.1f} s", *times, ratio]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shuffles", type=int, default=3)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.worker:
        return report(measure(arguments.repeats))
    if reason := namespaces.why_unavailable():
        sys.exit(reason)
    print_machine()
    seeds = range(arguments.shuffles)
    sites = [sorted(random.Random(seed).sample(range(HOSTS), HOSTS // 2)) for seed in seeds]
    rows = [run(each, arguments.repeats) for each in [*sites, []]]
    print_table(["Network", "Choice", "Time to choose", "`base2`", "`auto`", "Speed-up"], rows)


if __name__ == "__main__":
    main()
