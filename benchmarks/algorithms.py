"""Compression on a slow link, and the accuracy and bytes of each rule on digit images."""

import argparse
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
LINKED = ("1bit", "2bit", "4bit", "sparse:0.01")
ADAM_RATE, STEPS = 0.003, 150
TEXTBOOK = {"gain": False, "drift_correction": False}
RULES = ["atc", "async_push_sum", "exact_diffusion", "gradient_tracking", "decentlam"]
CASES = {
    "`gradient_allreduce`": {"algorithm": "gradient_allreduce"},
    "`awc`, the default": {},
    "The same without gain and drift correction": TEXTBOOK,
    "`1bit`": {"compression": "1bit"},
    "`1bit` without gain and drift correction": {"compression": "1bit", **TEXTBOOK},
    "`lowrank:0.04`": {"compression": "lowrank:0.04"},
    "`sparse:0.01`": {"compression": "sparse:0.01"},
    **{f"`{name}`": {"algorithm": name} for name in RULES},
    "outer optimizer, 5 local steps, `full`": {"local_steps": 5, "topology": "full"},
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


def on_digits(case: str, inner: str, skew: float) -> list[tuple[float, float, float]] | None:
    """For each seed, the accuracy of the mean and of a rank's own model, and its bytes a step."""
    import torch

    import bluefog_lite as bf

    torch.set_num_threads(1)
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "train_classifier.py"))
    training, test = example["load_data"]("digits", None)
    options = CASES[case]
    if case.startswith("outer"):
        nesterov = {"lr": 0.7, "momentum": 0.9, "nesterov": True}
        options = {**options, "outer_optimizer": lambda x: torch.optim.SGD(x, **nesterov)}

    def main(seed: int) -> tuple[float, float, float]:
        torch.manual_seed(seed)
        model, shards = example["make_model"]("mlp", 1, 8), example["skewed"](training, skew, seed)
        images, labels = (each[bf.rank() :: RANKS] for each in shards.tensors)
        optimizer = torch.optim.AdamW(model.parameters(), lr=ADAM_RATE)
        if inner == "SGD":
            optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
        if options is not None:
            optimizer = bf.DistributedOptimizer(optimizer, model, **options)
        before = sum(each.bytes_sent for each in bf.stats().values())
        for batch in torch.randint(len(labels), (STEPS, 16)):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()
        sent = (sum(each.bytes_sent for each in bf.stats().values()) - before) / STEPS
        own = (model(test.tensors[0]).argmax(1) == test.tensors[1]).float().mean()
        own, sent = bf.allreduce(torch.tensor([own, sent])).tolist()
        return 100 * example["accuracy_of_the_mean"](model, test, "cpu"), 100 * own, sent

    if inner == "AdamW" and "decentlam" in case:  # That rule takes only SGD.
        return None
    return [bf.simulate(lambda s=seed: main(s), RANKS, seed=seed)[0] for seed in range(SEEDS)]


def accuracy_cell(runs: list[tuple[float, float, float]] | None) -> str:
    if runs is None:
        return ""
    of_the_mean, own, _ = zip(*runs, strict=True)
    spread = statistics.stdev(of_the_mean)
    return f"{statistics.mean(of_the_mean):.1f} ± {spread:.1f} ({statistics.mean(own):.1f})"


def digits_table() -> None:
    columns = [(inner, skew) for inner in ("SGD", "AdamW") for skew in (0, SKEW)]
    with ProcessPoolExecutor() as processes:
        futures = {case: [processes.submit(on_digits, case, *c) for c in columns] for case in CASES}
    rows = []
    for case, row in futures.items():
        runs = [future.result() for future in row]
        rows.append([case, *map(accuracy_cell, runs), f"{runs[0][0][2] / 1e3:.1f} kB"])
    head = [f"{inner}, {'skewed' if skew else 'IID'}" for inner, skew in columns]
    print_table(["", *head, "A rank's bytes a step"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--only", choices=["link", "digits"])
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
