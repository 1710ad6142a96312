"""Trains the language model on 6 ranks while one is killed every 20 seconds and returns.

It compares bluefog-lite with torchft, and each with its own undisturbed run, on the same tokens and
with the same hyperparameters. A setting that ends at a higher loss is run again for longer.

The ranks share this machine's cores, so each step is padded to a fixed time, as if each rank had a
machine to itself. Otherwise the survivors of a kill would speed up. A restart is a real one, which
imports torch anew. It needs the extra [bench].
"""

import argparse
import contextlib
import json
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from datetime import timedelta
from itertools import pairwise
from pathlib import Path

RANKS, STEP_SECONDS, KILL_EVERY, FAILURE_TIMEOUT = 6, 0.1, 20, 2
RATE, BETA1 = 0.004, 0.5  # They are tuned for the exact allreduce.
COMPRESSIONS, LONGER_RUNS = ("auto", "1bit"), (1.2, 1.4, 1.7)
VARIABLES = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "RUST_LOG": "error"}


def be_a_rank(trainer: str, folder: Path, steps: int, rank: int, lighthouse: str) -> None:
    import language_model
    import torch

    import bluefog_lite as bf

    torch.manual_seed(0)
    model = language_model.small_transformer()
    inner, total = language_model.adamw(model.parameters(), RATE, (BETA1, 0.99)), steps * RANKS
    language_model.corpus(False)
    if trainer == "torchft":
        manager, optimizer = with_torchft(model, inner, rank, lighthouse)
        batches_done, step_of = manager.batches_committed, manager.current_step
    else:
        bf.init()
        rank, counter = bf.rank(), bf.ElasticSampler(total, 1, endless=True)
        optimizer = bf.DistributedOptimizer(inner, model, compression=trainer)
        draws, step_of = iter(counter), lambda: optimizer.steps_taken

        def batches_done() -> int:
            return counter.state_dict()["starts"][0]

    with (folder / f"{rank} {os.getpid()}.times").open("w", buffering=1) as times:
        while (done := batches_done()) < total:
            start, warm = time.monotonic(), (step_of() + 1) / language_model.WARMUP_STEPS
            batch = next(language_model.batches(1 + step_of() * RANKS + rank))
            if trainer != "torchft":
                next(draws)
            optimizer.zero_grad()
            loss = model(batch)
            time.sleep(max(start + STEP_SECONDS - time.monotonic(), 0))
            loss.backward()
            if trainer == "torchft":
                average_gradients(manager, [each.grad for each in model.parameters()])
            torch.nn.utils.clip_grad_norm_(model.parameters(), language_model.CLIP_NORM)
            cosine = 0.5 + 0.5 * math.cos(math.pi * done / total)
            inner.param_groups[0]["lr"] = RATE * min(warm, cosine)
            optimizer.step()
            print(json.dumps([step_of(), time.monotonic()]), file=times)
    with contextlib.nullcontext() if trainer == "torchft" else bf.averaged(model):
        (folder / f"{rank}.loss").write_text(str(language_model.validation_loss(model, 768)))
    if trainer == "torchft":
        os._exit(0)


def average_gradients(manager, gradients: list) -> None:
    """Use one bucket, and not torchft's DDP class, which raised on the survivors of a kill."""
    import torch

    flat = torch.nn.utils.parameters_to_vector(gradients)
    manager.allreduce(flat).wait()
    torch.nn.utils.vector_to_parameters(flat, gradients)


def with_torchft(model, inner, rank: int, lighthouse: str) -> tuple:
    """Set up torchft's fault-tolerant allreduce, with a replica group for each rank."""
    import torch.distributed as dist
    import torchft
    from torchft.checkpointing.pg_transport import PGTransport

    def load(state: dict) -> None:
        model.load_state_dict(state["model"])
        inner.load_state_dict(state["inner"])

    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    group = torchft.ProcessGroupGloo(timedelta(seconds=FAILURE_TIMEOUT))
    manager = torchft.Manager(
        group,
        load,
        lambda: {"model": model.state_dict(), "inner": inner.state_dict()},
        min_replica_size=RANKS - 1,
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store.port,
        lighthouse_addr=lighthouse,
        replica_id=f"replica{rank}",
        hostname="127.0.0.1",
        init_sync=False,
        checkpoint_transport=PGTransport(group, timedelta(seconds=FAILURE_TIMEOUT), "cpu"),
    )
    manager.own_store = store
    return manager, torchft.Optimizer(manager, inner)


@contextlib.contextmanager
def job(trainer: str, folder: Path, steps: int) -> Iterator:
    """Start the ranks, and give a function that restarts any that the launcher does not."""
    command = [sys.executable, __file__, "--worker", trainer, str(folder), f"--steps={steps}"]

    def start(*words: object) -> None:
        variables = os.environ | VARIABLES | {"BLUEFOG_SHARED_MEMORY": "0"}
        processes.append(
            subprocess.Popen(list(map(str, words)), env=variables, stdout=log, stderr=log)
        )

    processes: list[subprocess.Popen] = []
    with (folder / "log").open("w") as log:
        try:
            if trainer == "torchft":
                from torchft.coordination import LighthouseServer

                limits = {"join_timeout_ms": 100, "heartbeat_timeout_ms": 500}
                server = LighthouseServer("127.0.0.1:0", RANKS - 1, quorum_tick_ms=10, **limits)
                command.append(
                    f"--lighthouse=http://127.0.0.1:{server.address().rpartition(':')[2]}"
                )
                for rank in range(RANKS):
                    start(*command, f"--rank={rank}")
                yield lambda rank: start(*command, f"--rank={rank}")
                server.shutdown()
            else:
                flags = (
                    f"--on-failure continue --failure-timeout {FAILURE_TIMEOUT} --max-restarts 9"
                )
                start(
                    Path(sys.executable).with_name("bfrun"), "-np", RANKS, *flags.split(), *command
                )
                yield lambda rank: None
        finally:
            for process in processes:
                process.terminate()
                process.wait(60)


def measure(trainer: str, steps: int, has_kills: bool) -> dict:
    with (
        tempfile.TemporaryDirectory() as name,
        job(trainer, folder := Path(name), steps) as restart,
    ):

        def lives() -> list[Path]:
            files = sorted(folder.glob("*.times"), key=lambda file: int(file.stem.split()[1]))
            return [file for file in files if file.stat().st_size]

        deadline, kills, next_kill = time.monotonic() + 120 + 4 * steps * STEP_SECONDS, 0, math.inf
        while len(list(folder.glob("*.loss"))) < RANKS - has_kills:
            if time.monotonic() > deadline:
                raise RuntimeError(f"{trainer} hangs:\n{(folder / 'log').read_text()[-3000:]}")
            if next_kill == math.inf and has_kills and len(lives()) == RANKS:
                next_kill = time.monotonic() + KILL_EVERY / 2
            if time.monotonic() > next_kill:
                victim = [file for file in lives() if file.stem.split()[0] == str(kills % RANKS)][
                    -1
                ]
                os.kill(int(victim.stem.split()[1]), signal.SIGKILL)
                restart(kills % RANKS)
                kills, next_kill = kills + 1, next_kill + KILL_EVERY
            time.sleep(0.25)
        runs = [list(map(json.loads, file.read_text().splitlines())) for file in lives()]
        loss = float(min(folder.glob("*.loss"), key=os.path.getmtime).read_text())
    # The first steps connect the ranks, and say nothing about failures.
    first, last = min(row for run in runs for row in run if row[0] >= 20), max(map(max, runs))
    # A step that torchft gives up is part of the next one that counts.
    ends = [
        [min(t for n, t in run if n == step) for step in sorted({n for n, _ in run if n >= 20})]
        for run in runs
    ]
    gaps = (later - earlier for run in ends for earlier, later in pairwise(run))
    rate = (last[0] - first[0]) / (last[1] - first[1])
    figures = {"loss": loss, "rate": rate, "longest": max(gaps), "kills": kills, "lives": len(runs)}
    return figures | {"seconds": last[1] - min(run[0][1] for run in runs)}


def main(steps: int) -> None:
    from harness import print_machine, print_table, verdict

    rows, targets = [], []

    def run(trainer: str, has_kills: bool, length: float = 1) -> dict:
        each = measure(trainer, round(steps * length), has_kills)
        name = trainer if trainer == "torchft" else f'`compression="{trainer}"`'
        kills = f"{each['kills']}, {each['lives'] - RANKS}"
        times = f"{each['seconds']:.0f} s", f"{each['longest']:.2f} s"
        rows.append([name, f"{length:g}×", kills, f"{each['loss']:.3f}", *times])
        return each

    run("torchft", has_kills=False)
    peer = run("torchft", has_kills=True)
    for trainer in COMPRESSIONS:
        calm, rough = run(trainer, has_kills=False), run(trainer, has_kills=True)
        gap, kept, longest = rough["loss"] - peer["loss"], rough["rate"] / calm["rate"], rough
        for length in LONGER_RUNS:
            if longest["loss"] > peer["loss"]:
                longest = run(trainer, True, length)
        share = (
            longest["seconds"] / peer["seconds"] if longest["loss"] <= peer["loss"] else math.inf
        )
        targets += [
            [f"{trainer}: loss", "within 0.03 of torchft's", f"{gap:+.3f}", verdict(gap <= 0.03)],
            [f"{trainer}: time to that loss", "under 1×", f"{share:.2f}×", verdict(share < 1)],
            [f"{trainer}: rate of steps", "90% kept", f"{kept:.0%}", verdict(kept >= 0.9)],
        ]
    print_machine()
    print_table(["", "Tokens", "Kills, returns", "Loss", "Time", "The longest step"], rows)
    print_table(["Case", "Target", "Measured", ""], targets)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=600, help="of an undisturbed run")
    parser.add_argument("--worker", nargs=2, help=argparse.SUPPRESS)
    parser.add_argument("--rank", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--lighthouse", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.worker:
        be_a_rank(given.worker[0], Path(given.worker[1]), given.steps, given.rank, given.lighthouse)
    else:
        os.environ.update(VARIABLES)
        main(given.steps)
