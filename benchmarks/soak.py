"""Runs mixed operations for long, and shows whether memory, descriptors or threads grow.

    python benchmarks/soak.py --minutes 60

Three jobs run at once: on shared memory, on MPI, and on tls with on_failure="continue".
It compares the second fifth of the run with the last. Memory is the mean of a job's ranks;
descriptors and threads are their sum.
"""

import argparse
import os
import random
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import print_table, report, run_job, verdict

NETWORK_BACKENDS = {
    "shared memory": ([], "1"),
    "MPI": ([], "0"),
    "tls, going on after failures": (["--on-failure", "continue"], "0"),
}


def worker(minutes: float) -> None:
    import torch
    from footprint import memory

    import bluefog_lite as bf

    bf.init()
    rank, size, draw = bf.rank(), bf.size(), random.Random(0)
    model = torch.nn.Linear(300, 300)
    optimizer = bf.DistributedOptimizer(torch.optim.AdamW(model.parameters()), model)
    has_windows = os.environ.get("BLUEFOG_ON_FAILURE") != "continue"

    def train(x: torch.Tensor) -> torch.Tensor:
        optimizer.zero_grad()
        model(torch.randn(4, 300)).square().mean().backward()
        optimizer.step()
        return x

    def many(x: torch.Tensor) -> torch.Tensor:
        handles = [bf.neighbor_allreduce_nonblocking(x[:50], name=str(i)) for i in range(20)]
        return torch.cat([bf.wait(handle) for handle in handles[::2]])

    def window(x: torch.Tensor) -> torch.Tensor:
        bf.win_create(x, "soak")
        bf.win_put(x, "soak")
        bf.barrier()
        result = bf.win_update("soak")
        bf.win_free("soak")
        return result

    def mismatch(x: torch.Tensor) -> torch.Tensor:
        try:
            bf.allreduce(torch.ones(len(x) + rank))
        except bf.MismatchError:
            return x
        raise AssertionError("unlike shapes went unnoticed")

    calls = [bf.neighbor_allreduce, bf.neighbor_allreduce_, bf.neighbor_allgather, bf.allreduce]
    calls += [bf.allgather, lambda x: bf.broadcast(x, size - 1), train, many, mismatch]
    calls += [window] * has_windows
    samples, start, count = [], time.monotonic(), 0
    while bf.broadcast(torch.tensor(time.monotonic() < start + 60 * minutes), 0):
        for _ in range(50):
            x = torch.ones(int(10 ** draw.uniform(0, 5.7)))
            assert draw.choice(calls)(x).sub(1).abs().max() < 1e-5
        count += 50
        samples.append([memory(), *(len(os.listdir(f"/proc/self/{d}")) for d in ("fd", "task"))])
        time.sleep(0.7)
    fifth = len(samples) // 5
    early, late = (
        [statistics.median(column) for column in zip(*part, strict=True)]
        for part in (samples[fifth : 2 * fifth], samples[-fifth:])
    )
    (early[1:], late[1:]) = bf.allreduce(
        torch.tensor([early[1:], late[1:]]).double(), False
    ).tolist()
    report({"calls": count, "early": early, "late": late})


def main(minutes: float) -> None:
    def run(flags: list[str], shared: str) -> dict:
        bfrun = [Path(sys.executable).with_name("bfrun"), "-np", "3", *flags]
        return run_job(bfrun, __file__, "--minutes", str(minutes), BLUEFOG_SHARED_MEMORY=shared)

    with ThreadPoolExecutor() as threads:
        results = threads.map(run, *zip(*NETWORK_BACKENDS.values(), strict=True))
    rows = []
    for name, result in zip(NETWORK_BACKENDS, results, strict=True):
        (bytes_before, *before), (bytes_after, *after) = result["early"], result["late"]
        is_flat = bytes_after - bytes_before < 10e6 and after <= before
        counts = [f"{a:.0f} → {b:.0f}" for a, b in zip(before, after, strict=True)]
        memory = f"{bytes_before / 1e6:.0f} → {bytes_after / 1e6:.0f} MB"
        rows.append([name, f"{result['calls']:,}", memory, *counts, verdict(is_flat)])
    print_table([f"{minutes:g} minutes", "Calls", "Memory", "Descriptors", "Threads", ""], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=60)
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    worker(arguments.minutes) if arguments.worker else main(arguments.minutes)
