"""Kills training ranks at random moments, and checks what the survivors end with.

    python benchmarks/chaos.py --kills 100

Each job draws its rule, its topology, its transport and its victims from the seed.
"""

import argparse
import hashlib
import json
import multiprocessing
import os
import random
import statistics
import tempfile
import time
import warnings
from itertools import pairwise
from pathlib import Path

import networkx as nx
import torch
import torch._dynamo  # each optimizer loads it: once, then, for all the forked ranks
from harness import print_table, verdict

import bluefog_lite as bf

RANKS, KILLS_A_JOB, JOB_SECONDS = 7, 5, 90
SETTINGS = [
    {},
    {"topology": "ring"},
    {"algorithm": "atc", "topology": nx.cycle_graph(RANKS)},
    {"algorithm": "gradient_allreduce"},
    {"algorithm": "gradient_tracking"},
    {"algorithm": "push_sum"},
    {"algorithm": "exact_diffusion"},
    {"compression": "int8"},
    {"compression": "bf16", "global_average_every": 5},
]


def be_a_rank(rank: int, folder: Path, settings: dict, shared: bool, survivors: int, go) -> None:
    os.environ.update(BLUEFOG_SHARED_MEMORY=str(int(shared)), BLUEFOG_LOG_LEVEL="error")
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    place = {"rendezvous": f"file://{folder}", "rank": rank, "world_size": RANKS}
    bf.init(**place, on_failure="continue", timeout=JOB_SECONDS)
    go.wait(JOB_SECONDS)
    model = torch.nn.Sequential(torch.nn.Linear(512, 512), torch.nn.Tanh(), torch.nn.Linear(512, 1))
    inner = torch.optim.SGD(model.parameters(), lr=1e-3)
    optimizer = bf.DistributedOptimizer(inner, model, **settings)
    seen, times, last_steps = hashlib.sha256(), [time.monotonic()], 8
    while last_steps:
        inputs = torch.randn(8, 512)
        optimizer.zero_grad()
        (model(inputs) - inputs[:, :1]).square().mean().backward()
        optimizer.step()
        if len(times) % 3 == 0:
            with bf.averaged(model):
                assert all(each.isfinite().all() for each in model.parameters())
                seen.update(model[0].weight.detach().numpy())
            assert bf.allgather(torch.tensor(rank)).tolist() == bf.live_ranks()
        if len(times) % 8 == 0:
            bf.save_checkpoint(folder / "checkpoint", model, optimizer)
            with warnings.catch_warnings(action="ignore"):  # that it is from more ranks
                bf.load_checkpoint(folder / "checkpoint", model, optimizer)
        seen.update(bytes(bf.live_ranks()))
        times.append(time.monotonic())
        last_steps -= len(bf.live_ranks()) == survivors
    pause = max(later - earlier for earlier, later in pairwise(times))
    (folder / f"{rank}.json").write_text(json.dumps([seen.hexdigest(), bf.live_ranks(), pause]))
    bf.shutdown()


def run_one(seed: int, kills: int) -> float:
    """The longest step of any survivor, in seconds. Raises if anything went wrong."""
    draw, forking = random.Random(seed), multiprocessing.get_context("fork")
    settings, victims = SETTINGS[seed % len(SETTINGS)], draw.sample(range(RANKS), kills)
    go, left = forking.Barrier(RANKS + 1), sorted(set(range(RANKS)) - set(victims))
    with tempfile.TemporaryDirectory() as name:
        shared = (Path(name), settings, seed % 2 == 0, len(left), go)
        ranks = [forking.Process(target=be_a_rank, args=(r, *shared)) for r in range(RANKS)]
        try:
            for process in ranks:
                process.start()
            go.wait(JOB_SECONDS)
            time.sleep(0.05)  # until all have left that barrier
            for victim in victims:  # often while the others are healing
                time.sleep(draw.uniform(0, draw.choice([0.2, 1.2])))
                ranks[victim].kill()
            deadline = time.monotonic() + JOB_SECONDS
            for rank in left:
                ranks[rank].join(deadline - time.monotonic())
            codes = [ranks[rank].exitcode for rank in left]
        finally:
            for process in ranks:
                process.kill()
        if set(codes) != {0}:
            raise RuntimeError(f"seed {seed}: the survivors {left} ended with {codes} (None hangs)")
        views = [json.loads(Path(name, f"{rank}.json").read_text()) for rank in left]
    if any(view[:2] != [views[0][0], left] for view in views):
        raise RuntimeError(f"seed {seed}: the survivors {left} disagree: {views}")
    return max(view[2] for view in views)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    bf.init  # noqa: B018 (loads the library before the forks)
    jobs = enumerate(range(arguments.kills, 0, -KILLS_A_JOB), arguments.seed)
    pauses = [run_one(seed, min(rest, KILLS_A_JOB)) for seed, rest in jobs]
    case = f"{arguments.kills} kills in {len(pauses)} jobs"
    longest = f"{max(pauses):.2f} s (the jobs' median: {statistics.median(pauses):.2f} s)"
    print_table(
        ["", "Target", "Measured", ""],
        [
            [f"hangs or wrong values, {case}", "none", "none", "met"],
            ["the longest step of a survivor", "at most 2 s", longest, verdict(max(pauses) <= 2)],
        ],
    )


if __name__ == "__main__":
    main()
