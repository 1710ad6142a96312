"""Checks the installation and the hardware, and says how to cure what is wrong.

Under a launcher it also tries the links between the ranks, and shows where they run.
"""

import argparse
import json
import socket
import statistics
import time
from typing import Any

import bluefog_lite as bf
from bluefog_lite.cli.arguments import add_joining_arguments, joining_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_joining_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    from bluefog_lite.cli.checks import Finding, examine_this_host

    findings = examine_this_host()
    try:
        bf.init(**joining_options(arguments))
    except bf.BluefogError as error:
        findings.append(Finding("joining", "problem", str(error), "see docs/clusters.md"))
        print(*findings, sep="\n")
        return 1
    reports = _from_all([socket.gethostname(), bf.machine_rank(), findings])
    shown: list[Any] = []
    for host, machine, theirs in reports if bf.rank() == 0 else ():
        if fresh := [finding for finding in theirs if finding not in shown]:
            if bf.size() > 1:
                print(f"{host} (machine {machine}){', where it differs' * bool(shown)}:")
            print(*(Finding(*finding) for finding in fresh), sep="\n")
            shown += fresh
    is_well = all(finding[1] != "problem" for *_, theirs in reports for finding in theirs)
    return 0 if (bf.size() == 1 or _try_the_links()) and is_well else 1


def _from_all(value: Any) -> list[Any]:
    import torch

    line = torch.frombuffer(bytearray(json.dumps(value).encode() + b"\n"), dtype=torch.uint8)
    return [json.loads(text) for text in bf.allgather(line).numpy().tobytes().splitlines()]


def _try_the_links() -> bool:
    """Each rank in turn swaps tensors with the next, while the others wait."""
    import torch

    from bluefog_lite.runtime.context import current

    context, rank, size = current(), bf.rank(), bf.size()
    result: dict[str, Any] = {"host": socket.gethostname(), "right": True}
    for first in range(size):
        pair = [first, (first + 1) % size]
        for key, length, calls in (("small", 1, 20), ("large", 1 << 20, 4)) if rank in pair else ():
            x, times = torch.full((length,), float(rank)), []
            for _ in range(calls):
                start = time.perf_counter()
                mean = bf.pair_gossip(x, sum(pair) - rank)
                times.append(time.perf_counter() - start)
                result["right"] &= bool(mean.eq(sum(pair) / 2).all())
            if rank == first:
                result[key] = statistics.median(times[1:])
        bf.barrier()
    is_near = context.engine.router.is_local((rank + 1) % size)
    result["by"] = "shared memory" if is_near else context.job.backend
    results = _from_all(result)
    if rank == 0:
        print(f"\n{size} ranks on {bf.machine_size()} machine(s); backend {context.job.backend}")
        print("rank  machine  host              link to the next rank")
        for each, row in enumerate(results):
            speed = f"{row['small'] * 1e6:.0f} µs, {(4 << 20) / row['large'] / 1e9:.2f} GB/s"
            link = f"{row['by']}: {speed}" if row["right"] else "WRONG VALUES"
            print(f"{each:>4}  {context.machines.of_rank[each]:>7}  {row['host']:<16}  {link}")
    return all(row["right"] for row in results)
