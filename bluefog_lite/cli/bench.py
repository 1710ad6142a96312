"""Times an operation over a range of sizes.

Run it under any launcher or rendezvous, as in: bfrun -np 4 bluefog bench
"""

import argparse
import json
import os
import re
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import bluefog_lite as bf
from bluefog_lite.cli.arguments import BYTE_UNITS, add_joining_arguments, joining_options, positive

_ALGORITHMS = ["auto", "halving_doubling", "ring", "native"]

Row = dict[str, Any]


def _size(text: str) -> tuple[str, tuple[int, ...]]:
    """The text, and the shape of a float32 tensor."""
    if re.fullmatch(r"[1-9]\d*([x×][1-9]\d*)+", text):
        return text, tuple(map(int, re.split("[x×]", text)))
    if match := re.fullmatch(r"(\d+\.?\d*) ?([kmg]i?|)b?", text.lower()):
        return text, (max(1, round(float(match[1]) * BYTE_UNITS[match[2]] / 4)),)
    raise argparse.ArgumentTypeError(f"{text!r} is neither bytes (4KiB, 19MB) nor a shape (32x3x8)")


def _indices(text: str) -> list[int]:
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
    add("--sizes", nargs="+", type=_size, default=list(map(_size, default)), help=sizes)
    add("--repeats", type=positive, default=7, help="batches to take the median of")
    add("--json", nargs="?", const="-", metavar="FILE", help="the results, in place of the table")
    add("--plot", nargs="?", const="bluefog_bench.png", metavar="FILE")
    add("--device", choices=["cpu", "cuda"], help="default: cuda if a GPU flag is given")
    add("--gpus", type=_indices, metavar="0,1,…", help="the GPUs of each host (default: all)")
    add("--num-gpus", type=positive, help="GPUs for each rank; several time allreduce_replicas_")
    add("--gpu-direct", action="store_true", help="ask NCCL for GPUDirect RDMA")
    add_joining_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    if arguments.gpu_direct:
        os.environ.setdefault("NCCL_NET_GDR_LEVEL", "SYS")
    bf.init(arguments.topology, **joining_options(arguments))
    devices, way = choose_devices(arguments), "cpu"
    if devices != ["cpu"]:
        import torch

        torch.cuda.set_device(devices[0])
        bf.allreduce(torch.ones(1, device=devices[0]))  # settles the way
        way = "cuda, by NCCL" if bf.nccl_built() else "cuda, through the host"
    bf.set_machine_topology(arguments.topology)
    cases = [
        (op, algorithm)
        for op in arguments.op
        for algorithm in (arguments.algorithm if op == "allreduce" else [None])
    ]
    prints_table = bf.rank() == 0 and arguments.json != "-"
    if prints_table:
        print(f"{bf.size()} ranks on {bf.machine_size()} machine(s), {way}. GB/s is bytes ÷ time.")
        print(f"{'operation':<28}{'size':>14}{'latency':>14}{'GB/s':>9}")
    rows = []
    for op, algorithm in cases:
        for size, shape in arguments.sizes:
            call, nbytes = _operation(op, algorithm, shape, devices)
            seconds = median_seconds(call, arguments.repeats, devices=devices)
            rows.append({"op": op, "algorithm": algorithm, "size": size, "bytes": nbytes})
            rows[-1] |= {"seconds": seconds, "gb_per_second": nbytes / seconds / 1e9}
            if prints_table:
                speed = f"{seconds * 1e6:>11,.1f} µs{nbytes / seconds / 1e9:>9.3f}"
                print(f"{_label(rows[-1]):<28}{size:>14}{speed}", flush=True)
    if bf.rank() == 0 and arguments.json:
        text = json.dumps(
            {
                "ranks": bf.size(),
                "machines": bf.machine_size(),
                "device": way,
                "results": rows,
            }
        )
        print(text) if arguments.json == "-" else _writable(arguments.json).write_text(text + "\n")
    if bf.rank() == 0 and arguments.plot:
        _plot(rows, _writable(arguments.plot))
    return 0


def choose_devices(arguments: argparse.Namespace) -> list[str]:
    """This rank's. The ranks of a host take the GPUs in turn, and start again if those run out."""
    import torch

    from bluefog_lite.runtime.context import current

    wants_gpus = bool(arguments.gpus or arguments.num_gpus or arguments.gpu_direct)
    if arguments.device == "cpu" and wants_gpus:
        raise ValueError("--gpus, --num-gpus and --gpu-direct need --device cuda")
    if arguments.device != "cuda" and not wants_gpus:
        return ["cpu"]
    found, each = torch.cuda.device_count(), arguments.num_gpus or 1
    gpus = arguments.gpus or list(range(found))
    if len(gpus) < each or max(gpus) >= found:
        raise ValueError(f"{each} of the GPUs {gpus} cannot be had: this host has {found}")
    if each > 1 and arguments.op != ["allreduce"]:
        raise ValueError("--num-gpus above 1 is for --op allreduce")
    return [
        f"cuda:{gpus[(current().gpus.place * each + turn) % len(gpus)]}" for turn in range(each)
    ]


def median_seconds(
    call: Callable[[int], object],
    repeats: int,
    batch_seconds: float = 0.05,
    devices: Sequence[str] = (),
) -> float:
    """Of one call, on the slowest rank. `call` is given its round."""
    import torch

    def batch(calls: int) -> float:
        bf.barrier()
        start = time.perf_counter()
        for round in range(calls):
            call(round)
        for device in set(devices) - {"cpu"}:
            torch.cuda.synchronize(device)
        return float(bf.allgather(torch.tensor((time.perf_counter() - start) / calls)).max())

    batch(3)  # connects the peers, and fills the pool
    calls = max(1, int(batch_seconds / batch(2)))
    return statistics.median(batch(calls) for _ in range(repeats))


def _operation(
    op: str, algorithm: Any, shape: tuple[int, ...], devices: list[str]
) -> tuple[Callable[[int], None], int]:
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
    return f"{row['op']} {row['algorithm'] or ''}".strip()


def _writable(file: str) -> Path:
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    return Path(file)


def _plot(rows: list[Row], file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4), layout="constrained")
    figure.suptitle(f"{bf.size()} ranks on {bf.machine_size()} machine(s)")
    for axes, (key, title) in zip(
        figure.subplots(1, 2), [("seconds", "latency (s)"), ("gb_per_second", "GB/s")], strict=True
    ):
        for label in dict.fromkeys(map(_label, rows)):
            points = sorted((row["bytes"], row[key]) for row in rows if _label(row) == label)
            axes.loglog(*zip(*points, strict=True), "o-", label=label)
        axes.set(xlabel="bytes in the tensor", ylabel=title)
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(file, dpi=120)
