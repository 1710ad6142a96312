"""Trains on hosts of unequal speed, and lets a newcomer fetch 100 MB. It needs root and iproute2.

The hosts are network namespaces. A sleep pads each training pass to a fixed time, as if each host
had a processor of its own, and only that pass counts as computing.
"""

import argparse
import json
import os
import secrets
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import namespaces
from harness import print_machine, print_table, report, run_job, verdict

BFRUN = Path(sys.executable).with_name("bfrun")
SPEEDS, PASS_SECONDS, RATE = (1, 1, 1 / 2, 1 / 3), 0.08, 0.004
SLOW_LINK, NEWCOMERS_LINK = (20, 20), (50, 10)  # In Mbit/s, and milliseconds one way.
LARGE_PASS_SECONDS, LARGE_WIDTH = 0.5, 2887  # With Adam's moments, that layer has 100 MB.
# The speeds, the options, and the hosts' batches together for each counted step.
WAITING, BUSY, EQUAL = "Unequal hosts", "Unequal hosts, `extra_steps=8`", "Equal hosts"
CASES = {
    WAITING: (SPEEDS, {}, 4),
    BUSY: (SPEEDS, {"extra_steps": 8}, sum(SPEEDS) / min(SPEEDS)),
    EQUAL: ((1, 1, 1, 1), {}, 4),
    "Equal hosts, `local_steps=2`": ((1, 1, 1, 1), {"local_steps": 2}, 4),
}


def train(case: str, batches: int, seed: int) -> None:
    import language_model
    import torch

    import bluefog_lite as bf

    bf.init()
    torch.manual_seed(seed)
    (speeds, options, batches_a_step), model = CASES[case], language_model.small_transformer()
    inner, steps = language_model.adamw(model.parameters(), RATE), round(batches / batches_a_step)
    optimizer = bf.DistributedOptimizer(inner, model, compression="1bit", **options)
    language_model.WARMUP_STEPS = language_model.WARMUP_STEPS * 4 / batches_a_step
    scheduler = language_model.schedule(optimizer, steps)
    data = language_model.batches(1 + bf.rank() + bf.size() * seed)
    seconds, drawn, began = PASS_SECONDS / speeds[bf.rank()], 0, time.monotonic()
    while optimizer.steps_taken < steps:
        end, drawn = time.monotonic() + seconds, drawn + 1
        optimizer.zero_grad()
        model(next(data)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), language_model.CLIP_NORM)
        time.sleep(max(end - time.monotonic(), 0))
        optimizer.step()
        if not optimizer.took_extra_step:
            scheduler.step()
    took = time.monotonic() - began
    with bf.averaged(model):
        loss = language_model.validation_loss(model)
    busy, counts = bf.allgather(torch.tensor([[drawn * seconds / took, drawn]])).T.tolist()
    report({"busy": busy, "batches": sum(counts), "seconds": took, "loss": loss})


def compare_speeds(batches: int, seeds: int) -> list[list[str]]:
    rows, results, counts = [], {}, [batches] * seeds
    with namespaces.cluster(4, *SLOW_LINK) as hosts:
        for case in CASES:
            # Waiting changes no value, so a short run shows all there is to see.
            runs = enumerate([batches // 10] if case == WAITING else counts)
            words = [(case, f"--batches={count:.0f}", f"--seeds={seed}") for seed, count in runs]
            launch = hosts.bfrun(BFRUN, [1] * 4)
            results[case] = each = [run_job(launch, __file__, *x) for x in words]
            if case == BUSY:  # The equal hosts get as many as these have taken.
                counts = [x["batches"] for x in each]
            losses = ", ".join(f"{x['loss']:.3f}" for x in each if case != WAITING)
            busy = ", ".join(f"{share:.0%}" for share in each[0]["busy"])
            rows.append([case, busy, f"{each[0]['batches'] / each[0]['seconds']:.1f}", losses])
    print_table(["", "The hosts compute", "Batches a second", "Loss, by seed"], rows)
    least = min(min(each["busy"]) for each in results[BUSY])
    pairs = zip(results[BUSY], results[EQUAL], strict=True)
    gap = statistics.mean(a["loss"] - b["loss"] for a, b in pairs)
    return [
        ["the least busy host", "90%", f"{least:.0%}", verdict(least >= 0.9)],
        ["the loss", "within 0.03 of equal hosts'", f"{gap:+.3f}", verdict(gap <= 0.03)],
    ]


def compare_averages(steps: int = 400, every: int = 50) -> None:
    """Count on simulated ranks what an evaluation sends, in steps' worth of 1-bit traffic."""
    import language_model
    import torch

    import bluefog_lite as bf

    def bytes_sent() -> int:
        return sum(each.bytes_sent for each in bf.stats().values())

    def main() -> list[list[str]]:
        torch.manual_seed(0)
        model, data = language_model.small_transformer(), language_model.batches(1 + bf.rank())
        inner, rows = language_model.adamw(model.parameters(), RATE), []
        optimizer = bf.DistributedOptimizer(inner, model, compression="1bit")
        scheduler = language_model.schedule(optimizer, steps)
        for step in range(1, steps + 1):
            before = bytes_sent()
            optimizer.zero_grad()
            model(next(data)).backward()
            optimizer.step()
            scheduler.step()
            one_step, row = bytes_sent() - before, [str(step)]
            for exact in (True, False) if step % every == 0 else ():
                before = bytes_sent()
                with bf.averaged(model, exact=exact):
                    loss = bf.rank() or language_model.validation_loss(model, 256)
                row += [f"{(bytes_sent() - before) / one_step:.1f}", f"{loss:.4f}"]
            rows += [row] * (step % (2 * every) == 0)
        return rows

    head = ["At step", "Exact: steps' worth", "Loss", "Default: steps' worth", "Loss"]
    print_table(head, bf.simulate(main, 4)[0])


def train_a_large_layer(folder: Path) -> None:
    import psutil
    import torch

    import bluefog_lite as bf

    bf.init()
    model = torch.nn.Linear(LARGE_WIDTH, LARGE_WIDTH)
    inner, inputs = torch.optim.AdamW(model.parameters(), fused=True), torch.randn(2, LARGE_WIDTH)
    began, memory = time.monotonic(), psutil.Process().memory_info().rss
    optimizer = bf.DistributedOptimizer(inner, model, compression="1bit")
    if bf.joined_late():
        peak = 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
        (folder / "fetch").write_text(json.dumps([began, time.monotonic(), peak - memory]))
    ends, steps_with_all = [], 0
    while not bf.stop_requested():
        end = time.monotonic() + LARGE_PASS_SECONDS
        optimizer.zero_grad()
        (model(inputs.normal_()) - inputs).square().mean().backward()
        time.sleep(max(end - time.monotonic(), 0))
        optimizer.step()
        ends.append(time.monotonic())
        if optimizer.steps_taken == 20:
            (folder / "ready").touch()
        if (steps_with_all := steps_with_all + (len(bf.live_ranks()) == 4)) == 20:
            bf.request_stop()
    (folder / str(bf.rank())).write_text(json.dumps(ends))


def admit_a_newcomer() -> list[list[str]]:
    variables = os.environ | {"OMP_NUM_THREADS": "1", "BLUEFOG_SECRET": secrets.token_hex(16)}
    with namespaces.cluster(4, *NEWCOMERS_LINK) as hosts, tempfile.TemporaryDirectory() as name:
        folder, url = Path(name), f"file://{name}/store"
        script = [sys.executable, __file__, "--worker", "newcomer", f"--folder={name}"]
        flags = ["--on-failure", "continue", "--max-ranks", "4", "--store", url]
        with subprocess.Popen(
            [*hosts.bfrun(BFRUN, [1] * 3, *flags), *script], env=variables
        ) as job:
            try:
                while not (folder / "ready").exists() and job.poll() is None:
                    time.sleep(0.1)
                join = [
                    BFRUN,
                    "--join",
                    url,
                    "--network-interface",
                    namespaces.INTERFACE,
                    "-np",
                    "1",
                ]
                subprocess.run(hosts.on(hosts.hosts[3], join + script), env=variables, check=True)
                job.wait(60)
            finally:
                job.terminate()
        began, ended, memory = json.loads((folder / "fetch").read_text())
        members = [json.loads((folder / str(rank)).read_text()) for rank in range(3)]
    usual = statistics.mean(b - a for ends in members for a, b in pairwise(ends[8:20]))
    gaps = [(a, b - a) for ends in members for a, b in pairwise(ends[20:])]
    kept = usual / statistics.mean(gap for at, gap in gaps if began <= at <= ended)
    pause = max(gap for _, gap in gaps) / usual - 1
    head = [
        "100 MB arrive in",
        "Its peak memory grows by",
        "The others keep",
        "Their longest pause",
    ]
    figures = f"{ended - began:.1f} s", f"{memory / 1e6:.0f} MB", f"{kept:.0%} of their step rate"
    print_table(head, [[*figures, f"{pause:.1f} steps of {usual:.2f} s"]])
    return [
        ["the step rate during the download", "80%", f"{kept:.0%}", verdict(kept >= 0.8)],
        ["the longest pause", "2 steps", f"{pause:.1f}", verdict(pause <= 2)],
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, default=2400, help="of all hosts together")
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--only", choices=["speeds", "newcomer", "averages"])
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.worker == "newcomer":
        train_a_large_layer(given.folder)
    elif given.worker:
        train(given.worker, given.batches, given.seeds)
    else:
        print_machine()
        targets = (
            compare_speeds(given.batches, given.seeds) if given.only in (None, "speeds") else []
        )
        targets += admit_a_newcomer() if given.only in (None, "newcomer") else []
        if given.only in (None, "averages"):
            compare_averages()
        print_table(["Case", "Target", "Measured", ""], targets)
