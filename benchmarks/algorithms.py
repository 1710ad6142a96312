"""Compression on a slow link, and the accuracy and bytes of each rule on digit images."""

import argparse
import copy
import runpy
import statistics
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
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
from training import ALONE, DDP, MEGABITS, make_model, sgd, stepper

RANKS, SEEDS, SKEW = 16, 3, 0.9
RULES = ["awc", "atc", "async_push_sum", "exact_diffusion", "gradient_tracking", "push_sum"]
RULES += ["push_diging", "quasi_global_momentum", "decentlam"]
LINKED = ("1bit", "2bit", "4bit", "sparse:0.01")
ADAM_RATE, STEPS = 0.003, 150
REMEDIES = {  # For plain gossip with AdamW.
    "`gradient_allreduce`": {"algorithm": "gradient_allreduce"},
    "`awc`": {},
    "`1bit`": {"compression": "1bit"},
    "`1bit`, `delay=2`": {"compression": "1bit", "delay": 2},
    "`awc` with `AccumAdamW`": {"inner": "AccumAdamW"},
    "`awc`, exact means in the last fifth": {"exact_from": STEPS * 4 // 5},
}
CASES = {
    "`gradient_allreduce`": {"algorithm": "gradient_allreduce"},
    **{f"`{name}`": {"algorithm": name} for name in RULES},
    "outer optimizer, 5 local steps, `full`": {"local_steps": 5, "topology": "full"},
    **{
        f"`{name}`": {"compression": name}
        for name in ("bf16", "fp16", "int8", "topk:0.01", "sign", *LINKED)
    },
    "no communication": None,
}


def on_the_link(folder: str, repeats: int) -> None:
    import peers
    import torch

    import bluefog_lite as bf

    def ours(**options):
        model = make_model()
        return stepper(
            model, bf.DistributedOptimizer(sgd(model.parameters()), model, **options), 256
        )

    def bytes_a_step(step) -> float:
        counter, counts = Path(f"/sys/class/net/{namespaces.INTERFACE}/statistics/tx_bytes"), []
        for _ in range(4):
            step()
            bf.barrier()
            counts.append(int(counter.read_text()))
        return (counts[-1] - counts[0]) / 3

    bf.init()
    peers.start_gloo(folder, bf.rank(), bf.size())
    ddp = torch.nn.parallel.DistributedDataParallel(make_model())
    contenders = {name: ours(compression=name) for name in ("bf16", "1bit")}
    for name, model in ((DDP, ddp), (ALONE, make_model())):
        contenders[name] = stepper(model, sgd(model.parameters()), 256)
    times = time_interleaved(contenders, repeats, batch_seconds=2.0)
    names = (None, "bf16", "int8", "topk:0.01", "sign", *LINKED)
    sent = {str(name): bytes_a_step(ours(compression=name, topology="ring")) for name in names}
    report({"times": times, "bytes": sent})


def link_tables(repeats: int) -> None:
    if reason := namespaces.why_unavailable():
        print(f"The slow link is left out: {reason}.\n")
        return
    with namespaces.cluster(4, MEGABITS) as cluster, tempfile.TemporaryDirectory() as folder:
        bfrun = cluster.bfrun(Path(sys.executable).with_name("bfrun"), [1] * 4)
        flags = [folder, f"--repeats={repeats}"]
        result = run_job(bfrun, __file__, *flags, GLOO_SOCKET_IFNAME=namespaces.INTERFACE)
    times, sent = result["times"], result["bytes"]
    fewer = {name: sent["None"] / nbytes for name, nbytes in sent.items()}
    rows = [[f"`{name}`", f"{sent[name] / 1e6:.2f} MB", f"{fewer[name]:.1f}×"] for name in sent]
    print_table(["`compression`", "A host's bytes a step", "Fewer"], rows)
    names = [DDP, "bf16", "1bit", ALONE]
    print_table(["", *names], [["One step", *(duration(times[name]) for name in names)]])
    targets = [faster("`bf16`", times["bf16"], times[DDP], DDP, 2.1)]
    targets.append(within("`1bit`", times["1bit"], times[ALONE], ALONE, 1.25))
    for name, least in (("1bit", 25), ("int8", 3.5), ("topk:0.01", 30)):
        targets.append(
            [
                f"`{name}`",
                f"{least}× fewer bytes",
                f"{fewer[name]:.1f}×",
                verdict(fewer[name] >= least),
            ]
        )
    print_table(["Case", "Target", "Measured", ""], targets)


def on_digits(
    case: str, inner: str, skew: float, adam_rate: float = ADAM_RATE
) -> list[tuple[float, float]] | None:
    """For each seed, the averaged model's accuracy and a rank's bytes a step. None if refused."""
    import torch

    import bluefog_lite as bf

    torch.set_num_threads(1)
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "train_classifier.py"))
    training, test = example["load_data"]("digits", None)
    options = copy.copy((CASES | REMEDIES)[case])
    inner, exact_from = (options or {}).pop("inner", inner), (options or {}).pop("exact_from", None)
    if case.startswith("outer"):
        nesterov = {"lr": 0.7, "momentum": 0.9, "nesterov": True}
        options = {**options, "outer_optimizer": lambda x: torch.optim.SGD(x, **nesterov)}

    def main(seed: int) -> tuple[float, float]:
        torch.manual_seed(seed)
        model, shards = example["make_model"]("mlp", 1, 8), example["skewed"](training, skew, seed)
        images, labels = (each[bf.rank() :: RANKS] for each in shards.tensors)
        adam = bf.AccumAdamW if inner == "AccumAdamW" else torch.optim.AdamW
        optimizer = adam(model.parameters(), lr=adam_rate)
        if inner == "SGD":
            optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
        if options is not None:
            optimizer = bf.DistributedOptimizer(optimizer, model, **options)
        before = sum(each.bytes_sent for each in bf.stats().values())
        for step, batch in enumerate(torch.randint(len(labels), (STEPS, 16))):
            if step == exact_from:
                bf.set_topology("full")
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()
        sent = (sum(each.bytes_sent for each in bf.stats().values()) - before) / STEPS
        return 100 * example["accuracy_of_the_mean"](model, test, "cpu"), bf.allreduce(
            torch.tensor(sent)
        ).item()

    if inner == "AdamW" and any(name in case for name in ("momentum", "decentlam")):
        return None
    return [bf.simulate(lambda s=seed: main(s), RANKS, seed=seed)[0] for seed in range(SEEDS)]


def accuracy_cell(runs: list[tuple[float, float]] | None) -> str:
    values = [accuracy for accuracy, _ in runs or ()]
    return f"{statistics.mean(values):.1f} ± {statistics.stdev(values):.1f}" if values else ""


def rates_table() -> None:
    rates = [ADAM_RATE * factor for factor in (1, 2, 4, 8, 16)]
    with ProcessPoolExecutor() as processes:
        futures = {
            case: [processes.submit(on_digits, case, "AdamW", 0, rate) for rate in rates]
            for case in REMEDIES
        }
    rows = [
        [case, *(accuracy_cell(each.result()) for each in row)] for case, row in futures.items()
    ]
    print_table(["AdamW's rate", *(f"{rate:g}" for rate in rates)], rows)


def digits_table() -> None:
    columns = [(inner, skew) for inner in ("SGD", "AdamW") for skew in (0, SKEW)]
    with ProcessPoolExecutor() as processes:
        futures = {case: [processes.submit(on_digits, case, *c) for c in columns] for case in CASES}
    rows = []
    for case, row in futures.items():
        runs = [future.result() for future in row]
        rows.append([case, *map(accuracy_cell, runs), f"{runs[0][0][1] / 1e3:.1f} kB"])
    head = [f"{inner}, {'skewed' if skew else 'like'}" for inner, skew in columns]
    print_table(["", *head, "A rank's bytes a step"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--only", choices=["link", "digits", "rates"])
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.worker:
        on_the_link(arguments.worker, arguments.repeats)
    else:
        print_machine()
        if arguments.only in (None, "link"):
            link_tables(arguments.repeats)
        if arguments.only in (None, "digits"):
            digits_table()
        if arguments.only in (None, "rates"):
            rates_table()
