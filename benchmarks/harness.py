"""What the benchmarks share: interleaved timing inside a job, and tables outside it."""

import json
import math
import os
import platform
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

RESULT_MARK = "RESULT "
SIZES = {"4 KiB": 4 << 10, "1 MiB": 1 << 20, "19 MB": 32 * 3 * 224 * 224 * 4, "100 MiB": 100 << 20}


def time_interleaved(
    contenders: dict[str, Callable[[], object]],
    repeats: int,
    batch_seconds: float = 0.1,
    after_batch: Callable[[], object] = bool,
    end_batch: Callable[[], object] = bool,
    long_seconds: float = math.inf,
) -> dict[str, float]:
    """Median seconds a call. Each repeat times a batch of every contender, in a new order.

    All ranks call this. A batch takes as long as its slowest rank. `end_batch` is timed with it,
    and `after_batch` is not. A call of more than `long_seconds` is a batch by itself.
    """
    import torch

    import bluefog_lite as bf

    def batch(call: Callable[[], object], calls: int) -> float:
        if calls > 1:  # A long call needs no warming up.
            call()
            end_batch()
        bf.barrier()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        end_batch()
        mine = torch.zeros(bf.size(), dtype=torch.float64)
        mine[bf.rank()] = (time.perf_counter() - start) / calls
        after_batch()
        return float(bf.allreduce(mine, average=False).max())

    calls = {}
    for name, call in contenders.items():
        is_long = all(batch(call, 1) > long_seconds for _ in range(2))
        calls[name] = 1 if is_long else max(2, round(batch_seconds / batch(call, 3)))
    times: dict[str, list[float]] = {name: [] for name in contenders}
    order, shuffler = list(contenders), random.Random(0)
    for _ in range(repeats):
        shuffler.shuffle(order)
        for name in order:
            times[name].append(batch(contenders[name], calls[name]))
    return {name: statistics.median(values) for name, values in times.items()}


def report(result: dict) -> None:
    """Hands a result from rank 0 to the process that started the job."""
    import bluefog_lite as bf

    if bf.rank() == 0:
        print(RESULT_MARK + json.dumps(result), flush=True)


def run_job(ranks: int | list, script: str, *arguments: str, **variables: str) -> dict:
    """Runs `script --worker` under bfrun, with one thread a rank, and returns what it reports.

    `ranks` is their number, or the start of a command that launches them.
    """
    bfrun = [Path(sys.executable).with_name("bfrun"), "-np", str(ranks)]
    command = [
        *(ranks if isinstance(ranks, list) else bfrun),
        sys.executable,
        script,
        "--worker",
        *arguments,
    ]
    environment = {**os.environ, "OMP_NUM_THREADS": "1", **variables}
    output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True)
    return parse_report(output.stdout)


def parse_report(output: str) -> dict:
    (line,) = (line for line in output.splitlines() if line.startswith(RESULT_MARK))
    return json.loads(line.removeprefix(RESULT_MARK))


def duration(seconds: float) -> str:
    if seconds >= 0.9995:
        return f"{seconds:.3g} s"
    return f"{seconds * 1e6:.3g} µs" if seconds < 0.9995e-3 else f"{seconds * 1e3:.3g} ms"


def print_table(head: list[str], rows: list[list[str]]) -> None:
    for row in [head, ["---"] * len(head), *rows]:
        print("| " + " | ".join(row) + " |")
    print()


def faster(case: str, ours: float, peer: float, peer_name: str, least: float) -> list[str]:
    ratio = peer / ours
    return [case, f"{least}× faster than {peer_name}", f"{ratio:.2f}×", verdict(ratio >= least)]


def within(case: str, ours: float, peer: float, peer_name: str, most: float) -> list[str]:
    ratio = ours / peer
    return [case, f"at most {most}× {peer_name}", f"{ratio:.2f}×", verdict(ratio <= most)]


def verdict(met: bool) -> str:
    return "met" if met else "**missed**"


def print_machine() -> None:
    print(machine() + "\n")


def machine() -> str:
    from importlib.metadata import version

    lines = Path("/proc/cpuinfo").read_text().splitlines()
    model = next(
        (line.split(": ")[1] for line in lines if "model name" in line), platform.machine()
    )
    return (
        f"{model}, {len(os.sched_getaffinity(0))} cores; Python {platform.python_version()}, "
        f"torch {version('torch')}, mpi4py {version('mpi4py')}"
    )
