"""Measures the latency and bandwidth of operations over a range of tensor sizes.

Run it under any launcher or rendezvous, as in: bfrun -np 4 bluefog bench
"""

import argparse
import json
import os
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import bluefog_lite as bf
from bluefog_lite.cli.arguments import BYTE_UNITS, add_init_arguments, init_options, positive_int

_ALGORITHMS = ["auto", "halving_doubling", "ring", "native"]
_BATCH_SECONDS = 0.05

Row = dict[str, Any]  # The result for one operation and size, as it appears in the JSON output.


def _parse_size(text: str) -> tuple[str, tuple[int, ...]]:
    """Parse a size such as 4KiB or 32x3x8. Return the text, and the shape of a float32 tensor."""
    if re.fullmatch(r"[1-9]\d*([x×][1-9]\d*)+", text):
        return text, tuple(map(int, re.split("[x×]", text)))
    if match := re.fullmatch(r"(\d+\.?\d*) ?([kmg]i?|)b?", text.lower()):
        return text, (max(1, round(float(match[1]) * BYTE_UNITS[match[2]] / 4)),)
    raise argparse.ArgumentTypeError(f"{text!r} is neither bytes (4KiB, 19MB) nor a shape (32x3x8)")


def _parse_indices(text: str) -> list[int]:
    if not re.fullmatch(r"\d+(,\d+)*", text):
        raise argparse.ArgumentTypeError(f"must be numbers with commas between, not {text!r}")
    return list(map(int, text.split(",")))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--op", nargs="+", choices=["allreduce", "neighbor", "hierarchical"], default=["allreduce"])
    add("--algorithm", nargs="+", choices=_ALGORITHMS, default=["auto"], help="of allreduce")
    add("--topology", default="exponential", help="between ranks, or between machines")
    default = ["4KiB", "64KiB", "1MiB", "32x3x224x224"]
    sizes = f"bytes or shapes of float32 (default: {' '.join(default)})"
    add("--sizes", nargs="+", type=_parse_size, default=list(map(_parse_size, default)), help=sizes)
    add("--repeats", type=positive_int, default=7, help="batches to take the median of")
    add("--json", nargs="?", const="-", metavar="FILE", help="the results, in place of the table")
    add("--plot", nargs="?", const="bluefog_bench.png", metavar="FILE")
    add("--device", choices=["cpu", "cuda"], help="default: cuda if a GPU flag is given")
    add("--gpus", type=_parse_indices, metavar="0,1,…", help="the GPUs of each host (default: all)")
    add(
        "--num-gpus", type=positive_int, help="GPUs for each rank; several time allreduce_replicas_"
    )
    add("--gpu-direct", action="store_true", help="ask NCCL for GPUDirect RDMA")
    add_init_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    """Time each operation at each size on all ranks. Rank 0 prints and saves the results."""
    if arguments.gpu_direct:
        os.environ.setdefault("NCCL_NET_GDR_LEVEL", "SYS")
    bf.init(arguments.topology, **init_options(arguments))
    devices, device = choose_devices(arguments), "cpu"
    if devices != ["cpu"]:
        import torch

        torch.cuda.set_device(devices[0])
        bf.allreduce(torch.ones(1, device=devices[0]))  # The first call decides on NCCL.
        device = "cuda, by NCCL" if bf.nccl_built() else "cuda, through the host"
    bf.set_machine_topology(arguments.topology)
    cases = [
        (op, algorithm)
        for op in arguments.op
        for algorithm in (arguments.algorithm if op == "allreduce" else [None])
    ]
    prints_table = bf.rank() == 0 and arguments.json != "-"
    if prints_table:
        print(
            f"{bf.size()} ranks on {bf.machine_size()} machine(s), {device}. GB/s is bytes ÷ time."
        )
        print(f"{'operation':<28}{'size':>14}{'latency':>14}{'GB/s':>9}")
    rows = []
    for op, algorithm in cases:
        for size, shape in arguments.sizes:
            call, nbytes = _make_call(op, algorithm, shape, devices)
            seconds = _median_seconds(call, arguments.repeats, devices)
            rows.append({"op": op, "algorithm": algorithm, "size": size, "bytes": nbytes})
            rows[-1] |= {"seconds": seconds, "gb_per_second": nbytes / seconds / 1e9}
            if prints_table:
                speed = f"{seconds * 1e6:>11,.1f} µs{nbytes / seconds / 1e9:>9.3f}"
                print(f"{_label(rows[-1]):<28}{size:>14}{speed}", flush=True)
    if bf.rank() == 0 and arguments.json:
        job = {"ranks": bf.size(), "machines": bf.machine_size(), "device": device}
        text = json.dumps({**job, "results": rows})
        if arguments.json == "-":
            print(text)
        else:
            _with_folder(arguments.json).write_text(text + "\n")
    if bf.rank() == 0 and arguments.plot:
        _plot(rows, _with_folder(arguments.plot))
    return 0


def choose_devices(arguments: argparse.Namespace) -> list[str]:
    """Return the devices of this rank: ["cpu"], or its GPUs.

    The ranks of a host take the GPUs in order, and wrap around if there are too few.
    """
    import torch

    from bluefog_lite.runtime.state import current

    wants_gpus = bool(arguments.gpus or arguments.num_gpus or arguments.gpu_direct)
    if arguments.device == "cpu" and wants_gpus:
        raise ValueError("--gpus, --num-gpus and --gpu-direct need --device cuda")
    if arguments.device != "cuda" and not wants_gpus:
        return ["cpu"]
    found, per_rank = torch.cuda.device_count(), arguments.num_gpus or 1
    gpus = arguments.gpus or list(range(found))
    if len(gpus) < per_rank or max(gpus) >= found:
        raise ValueError(f"{per_rank} of the GPUs {gpus} cannot be had: this host has {found}")
    if per_rank > 1 and arguments.op != ["allreduce"]:
        raise ValueError("--num-gpus above 1 is for --op allreduce")
    first = current().gpus.index * per_rank
    return [f"cuda:{gpus[index % len(gpus)]}" for index in range(first, first + per_rank)]


def _median_seconds(call: Callable[[int], object], repeats: int, devices: list[str]) -> float:
    """Return the time of one call on the slowest rank, as the median of `repeats` batches of calls.

    `call` takes the number of the round, which selects the peers in a changing topology.
    """
    import torch

    def time_batch(calls: int) -> float:
        bf.barrier()
        start = time.perf_counter()
        for round in range(calls):
            call(round)
        for device in set(devices) - {"cpu"}:
            torch.cuda.synchronize(device)
        return float(bf.allgather(torch.tensor((time.perf_counter() - start) / calls)).max())

    time_batch(3)  # Warm up: connect the peers, and fill the buffer pool.
    calls = max(1, int(_BATCH_SECONDS / time_batch(2)))
    return statistics.median(time_batch(calls) for _ in range(repeats))


def _make_call(
    op: str, algorithm: Any, shape: tuple[int, ...], devices: list[str]
) -> tuple[Callable[[int], None], int]:
    """Return a function that runs the operation once, and the size of its tensor in bytes."""
    import torch

    replicas = [torch.randn(shape, device=device) for device in devices]
    x = replicas[0]

    def call(round: int) -> None:
        nonlocal x
        if len(replicas) > 1:
            bf.allreduce_replicas_(replicas)
        elif op == "allreduce":
            bf.allreduce_(x, algorithm=algorithm)
        elif op == "neighbor":
            x = bf.neighbor_allreduce(x, round=round)
        else:
            x = bf.hierarchical_neighbor_allreduce(x, round=round)

    return call, x.nbytes


def _label(row: Row) -> str:
    """Return the name of a row's operation, such as "allreduce ring"."""
    return f"{row['op']} {row['algorithm'] or ''}".strip()


def _with_folder(file: str) -> Path:
    """Create the folder of a file if it is missing, and return the file's path."""
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    return Path(file)


def _plot(rows: list[Row], file: Path) -> None:
    """Plot latency and bandwidth against the size, with a line for each operation."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4), layout="constrained")
    figure.suptitle(f"{bf.size()} ranks on {bf.machine_size()} machine(s)")
    panels = [("seconds", "latency (s)"), ("gb_per_second", "GB/s")]
    for axes, (key, title) in zip(figure.subplots(1, 2), panels, strict=True):
        for label in dict.fromkeys(map(_label, rows)):
            points = sorted((row["bytes"], row[key]) for row in rows if _label(row) == label)
            axes.loglog(*zip(*points, strict=True), "o-", label=label)
        axes.set(xlabel="bytes in the tensor", ylabel=title)
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(file, dpi=120)
