"""Times training steps against DistributedDataParallel and Decent-DP, and compares accuracy.

It needs the extras [examples] and [bench].
"""

import argparse
import runpy
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import namespaces
from harness import (
    duration,
    faster,
    print_machine,
    print_table,
    report,
    run_job,
    time_interleaved,
    verdict,
    within,
)

MEGABITS, SKEWS, SEEDS = 500, (0.9, 0.99), 3
OURS, ALONE, DDP, DECENT = (
    "bluefog-lite",
    "no communication",
    "DistributedDataParallel",
    "Decent-DP",
)


def make_model(depth: int = 4):
    import torch

    layers = [each for _ in range(depth) for each in (torch.nn.Linear(1024, 1024), torch.nn.ReLU())]
    return torch.nn.Sequential(*layers, torch.nn.Linear(1024, 10))


def sgd(parameters):
    import torch

    return torch.optim.SGD(parameters, lr=1e-3, momentum=0.9)


def stepper(model, optimizer, batch_size: int) -> Callable[[], None]:
    """Without an optimizer, the model steps by itself in the backward pass."""
    import torch

    inputs, labels = torch.randn(batch_size, 1024), torch.randint(10, (batch_size,))

    def step() -> None:
        if optimizer is not None:
            optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(inputs), labels).backward()
        if optimizer is not None:
            optimizer.step()

    return step


def steps(batch_size: int, repeats: int, folder: str) -> dict:
    import peers
    import torch
    from decent_dp.ddp import DecentralizedDataParallel

    import bluefog_lite as bf

    peers.start_gloo(folder, bf.rank(), bf.size())
    ours, alone, ddp = (
        make_model(),
        make_model(),
        torch.nn.parallel.DistributedDataParallel(make_model()),
    )
    decent = DecentralizedDataParallel(
        make_model(), lambda named: sgd([p for _, p in named]), topology="one-peer-exp"
    )

    def settle() -> None:
        """Decent-DP leaves its exchange running, which must not slow the next contender."""
        for work in decent._comm_ops:
            if work is not None:
                work.wait()

    contenders = {
        OURS: stepper(ours, bf.DistributedOptimizer(sgd(ours.parameters()), ours), batch_size),
        DDP: stepper(ddp, sgd(ddp.parameters()), batch_size),
        DECENT: stepper(decent, None, batch_size),
        ALONE: stepper(alone, sgd(alone.parameters()), batch_size),
    }
    seconds = 0.3 if batch_size < 256 else 2.0
    return time_interleaved(contenders, repeats, seconds, after_batch=settle)


def many_small_tensors(repeats: int) -> dict:
    """A step with no work but the optimizer's, whose gradients stay as they are."""
    import torch

    import bluefog_lite as bf

    class Idle(torch.nn.ParameterList):
        __call__ = torch.nn.Module.__call__

        def forward(self) -> None:
            pass

    def step_of(wrap: Callable) -> Callable[[], object]:
        model = Idle(torch.randn(256) for _ in range(300))
        for parameter in model:
            parameter.grad = torch.randn(256)
        optimizer = wrap(sgd(model.parameters()), model)
        return lambda: (model(), optimizer.step())

    contenders = {OURS: step_of(bf.DistributedOptimizer), ALONE: step_of(lambda inner, _: inner)}
    return time_interleaved(contenders, repeats)


def extra_memory(depth: int) -> dict:
    from footprint import memory

    import bluefog_lite as bf

    model = make_model(depth)
    inner = sgd(model.parameters())
    for _ in range(3):
        stepper(model, inner, 32)()
    before, step = memory(), stepper(model, bf.DistributedOptimizer(inner, model), 32)
    for _ in range(10):
        step()
    return {"extra": memory() - before, "model": sum(each.nbytes for each in model.parameters())}


def worker(case: str, folder: str, repeats: int) -> None:
    import bluefog_lite as bf

    bf.init()
    if case.startswith("memory"):
        report(extra_memory(depth=int(case.split()[1])))
    else:
        report(
            many_small_tensors(repeats) if case == "small" else steps(int(case), repeats, folder)
        )


def accuracy(algorithm: str | None, skew: float, seed: int) -> float:
    """Of the averaged model of examples/train_classifier.py, on 8 simulated ranks."""
    import copy

    import torch

    import bluefog_lite as bf

    torch.set_num_threads(1)
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "train_classifier.py"))
    arguments = example["parse_arguments"]([f"--seed={seed}", f"--label-skew={skew}"])
    training, test = example["load_data"]("digits", None)
    torch.manual_seed(seed)
    start = example["make_model"]("mlp", 1, 8)

    def main() -> float:
        model, data = copy.deepcopy(start), example["skewed"](training, skew, seed)
        optimizer = torch.optim.SGD(model.parameters(), lr=arguments.lr, momentum=0.9)
        if algorithm is not None:
            optimizer = bf.DistributedOptimizer(optimizer, model, algorithm=algorithm)
        for epoch in range(arguments.epochs):
            example["train_epoch"](model, optimizer, data, arguments, epoch, "cpu")
        return 100 * example["accuracy_of_the_mean"](model, test, "cpu")

    return bf.simulate(main, 8)[0]


def projected(times: dict, model_bytes: float) -> list[list[str]]:
    """Holds the estimates of `bluefog topology compare` against the measured times."""
    from bluefog_lite import topology

    projection = topology.Projection(model_bytes, times[ALONE], MEGABITS * 1e6, latency=50e-6)
    estimates = {
        OURS: projection.gossip(topology.build("base2", 4)),
        DDP: projection.ring_allreduce(4),
    }
    misses = {name: estimate / times[name] - 1 for name, estimate in estimates.items()}
    return [
        [f"the projection of {name}", "within 20%", f"{miss:+.0%}", verdict(abs(miss) <= 0.2)]
        for name, miss in misses.items()
    ]


def speed_targets(repeats: int) -> list[list[str]]:
    def measure(ranks: int | list, case: str, **variables: str) -> dict:
        with tempfile.TemporaryDirectory() as folder:
            flags = [case, folder, f"--repeats={repeats}"]
            return run_job(ranks, __file__, *flags, LOGURU_LEVEL="ERROR", **variables)

    case, targets = "2 ranks on one machine, batch 32", []
    columns = {case: (times := measure(2, "32"))}
    targets += [faster(case, times[OURS], times[peer], peer, 1) for peer in (DDP, DECENT)]
    targets.append(within(case, times[OURS], times[ALONE], ALONE, 1.25))
    if reason := namespaces.why_unavailable():
        print(f"The slow link is left out: {reason}.\n")
    else:
        with namespaces.cluster(4, MEGABITS) as cluster:
            bfrun = cluster.bfrun(Path(sys.executable).with_name("bfrun"), [1] * 4)
            case = f"4 hosts at {MEGABITS} Mbit/s, batch 256"
            columns[case] = times = measure(bfrun, "256", GLOO_SOCKET_IFNAME=namespaces.INTERFACE)
        wire = sum(each.nbytes for each in make_model().parameters()) * 8 / (MEGABITS * 1e6)
        targets.append(faster(case, times[OURS], times[DDP], DDP, 1.7))
        targets.append(faster(case, times[OURS], times[DECENT], DECENT, 1))
        targets.append(within(case, times[OURS], wire, "one model on the wire", 1.1))
        targets += projected(times, wire * MEGABITS * 1e6 / 8)
    rows = [[name, *(duration(each[name]) for each in columns.values())] for name in times]
    print_table(["One step", *columns], rows)

    small = measure(2, "small")
    added = small[OURS] - small[ALONE]
    costs = [["300 small tensors", "adds under 0.6 ms", duration(added), verdict(added < 6e-4)]]
    for name, shared in (("shared memory", "1"), ("MPI", "0")):
        # With a fixed threshold the allocator returns freed tensors, and hides nothing of ours.
        variables = {"BLUEFOG_SHARED_MEMORY": shared, "MALLOC_MMAP_THRESHOLD_": "65536"}
        small, large = (measure(2, f"memory {depth}", **variables) for depth in (4, 16))
        copies = (large["extra"] - small["extra"]) / (large["model"] - small["model"])
        found = f"{copies:.2f} copies + {(small['extra'] - copies * small['model']) / 1e6:.1f} MB"
        costs.append([f"memory, {name}", "at most 2 more copies", found, verdict(copies < 2.01)])
    print_table(["The wrapper adds", "Target", "Measured", ""], costs)
    return targets


def accuracy_targets() -> list[list[str]]:
    algorithms = ["awc", "atc", "gradient_allreduce", None]
    mean = {
        (algorithm, skew): statistics.mean(accuracy(algorithm, skew, seed) for seed in range(SEEDS))
        for algorithm in algorithms
        for skew in SKEWS
    }
    rows = [[f"`{a}`" if a else ALONE, *(f"{mean[a, s]:.1f}%" for s in SKEWS)] for a in algorithms]
    print_table(["Accuracy", *(f"label skew {skew}" for skew in SKEWS)], rows)
    skew = SKEWS[0]
    gap, alone = (mean["gradient_allreduce", skew] - mean[name, skew] for name in ("awc", None))
    return [
        [
            f"`awc`, skew {skew}",
            "within 1.5 points of allreduce",
            f"{gap:.1f}",
            verdict(gap <= 1.5),
        ],
        [f"{ALONE}, skew {skew}", "10 points worse or more", f"{alone:.1f}", verdict(alone >= 10)],
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--only", choices=["speed", "accuracy"])
    parser.add_argument("--worker", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.worker:
        worker(*arguments.worker, arguments.repeats)
    else:
        print_machine()
        targets = speed_targets(arguments.repeats) if arguments.only != "accuracy" else []
        targets += accuracy_targets() if arguments.only != "speed" else []
        print_table(["Case", "Target", "Measured", ""], targets)
