"""Kills training ranks at random moments and lets them return, and checks every step of every rank.

Each job draws its rule, its transport and its victims from the seed. Kills follow each other
closely, so they also hit ranks that are joining, and their donors. Simulated jobs also have freezes
and partitions. The loss is linear, so the sum of the ranks' parameters is known in advance.
"""

import argparse
import json
import multiprocessing
import os
import random
import secrets
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch._dynamo  # each optimizer loads it: once, then, for all the forked ranks

import bluefog_lite as bf

RANKS, REAL_KILLS_A_JOB, JOB_SECONDS = 5, 20, 120
RATE, DECAY = 0.01, 0.999
# The sum is not kept near a change: a rank may lag behind one that dies, or have a delayed mix.
STEPS_TO_SETTLE = 4
SETTINGS = [
    {},
    {"compression": "1bit"},
    {"algorithm": "atc", "topology": "ring"},
    {"algorithm": "gradient_allreduce"},
    {"compression": "4bit", "delay": 1, "fragments": 2},
    {"compression": "1bit", "hierarchical": True},
    {"algorithm": "gradient_tracking"},
    {"outer_optimizer": lambda x: torch.optim.SGD(x, 1.0), "local_steps": 2, "topology": "full"},
    {"compression": "int8", "topology": "ring"},
    {"hierarchical": True, "on_nonfinite": "repair"},
]

Row = dict  # What one process has noted about one step.


def train(settings: dict, width: int, note: Callable[[Row], None], is_done: Callable) -> int:
    """Train until `is_done(step)` on some rank, and return the number of steps."""
    rank, model = bf.rank(), torch.nn.Linear(width, 1, dtype=torch.float64)
    bf.set_topology("base2")
    optimizer = bf.DistributedOptimizer(
        torch.optim.SGD(model.parameters(), RATE), model, **settings
    )
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, DECAY)
    bf.register_state(scheduler=scheduler)
    sampler = bf.ElasticSampler(1000, 1, endless=True, shuffle=False)
    inputs = torch.full((width,), rank + 1.0, dtype=torch.float64)
    is_first, life = bf.joined_late(), secrets.token_hex(8)
    for _ in sampler:
        step, before = optimizer.steps_taken, model.weight.sum().item()
        if is_first:
            note({"step": step, "rank": rank, "fetched": before})
        optimizer.zero_grad()
        model(inputs).backward()
        optimizer.step()
        scheduler.step()
        if step % 3 == 2:  # This raises unless all ranks make the call in the same step.
            ranks = bf.allgather(torch.tensor([[rank, step]])).tolist()
            assert ranks == [[each, step] for each in bf.live_ranks()], ranks
        shared = [bf.live_ranks(), scheduler.last_epoch, sampler.state_dict()["starts"][0]]
        after, is_first = model.weight.sum().item(), False
        row = {"step": step, "rank": rank, "life": life, "shared": shared}
        note(row | {"before": before, "after": after})
        if is_done(step):
            bf.request_stop()
        if bf.stop_requested():
            return step
    raise AssertionError("the sampler has ended")


def check(rows: list[Row], width: int) -> Counter:
    """Raise an AssertionError if any value is wrong. Return how much has been checked."""
    fetched, taken = ([row for row in rows if key in row] for key in ("fetched", "after"))
    last_of = {row["life"]: row["step"] for row in sorted(taken, key=lambda row: row["step"])}
    end, counts = max(last_of.values()), Counter()
    assert {row["step"] for row in taken} == set(range(end + 1)), "a step is missing"
    steps, last_rows = {step: {} for step in range(end + 1)}, []
    for row in taken:
        assert row["shared"][1] == row["step"] + 1, f"the scheduler is elsewhere: {row}"
        # Only survivors agree. A process may run ahead of them just before it dies.
        if last_of[row["life"]] == end or last_of[row["life"]] >= row["step"] + STEPS_TO_SETTLE:
            assert steps[row["step"]].setdefault(row["rank"], row) is row, f"taken twice: {row}"
        else:
            last_rows.append(row)
    check_sizes_of_changes(taken, width)
    for row in last_rows:
        check_last_step(row, steps[row["step"]], fetched)
        counts["last steps"] += 1
    for row in fetched:
        known = [each["after"] for each in taken if each["step"] == row["step"] - 1]
        # A donor notes its step before it pauses, so its row is there even if it has died since.
        assert row["fetched"] in known or not row["step"], f"no donor had {row}"
        counts["returns"] += 1
    is_whole, last_live = [], None  # Whether the same ranks as before have all taken each step.
    for step, ranks in sorted(steps.items()):
        live, *_ = shared = next(iter(ranks.values()), {"shared": [None] * 3})["shared"]
        assert all(row["shared"] == shared for row in ranks.values()), f"step {step}: {ranks}"
        has_newcomer = any(row["step"] == step for row in fetched)
        is_whole.append(live == last_live and sorted(ranks) == live and not has_newcomer)
        last_live = live
    for step in range(STEPS_TO_SETTLE, len(is_whole) - STEPS_TO_SETTLE):
        if all(is_whole[step - STEPS_TO_SETTLE : step + STEPS_TO_SETTLE]):
            change = sum(row["after"] - row["before"] for row in steps[step].values())
            expected = -RATE * DECAY**step * width * sum(rank + 1 for rank in steps[step])
            assert abs(change / expected - 1) < 1e-6, f"step {step}: {change}, not {expected}"
            counts["sums"] += 1
    return counts


def check_sizes_of_changes(rows: list[Row], width: int) -> None:
    """Also where the sum is not kept, no step moves much farther than the ranks are apart."""
    values = defaultdict(list)
    for row in rows:
        values[row["step"]].append(row["before"])
    for row in rows:
        near = [
            x for at in range(row["step"] - STEPS_TO_SETTLE, row["step"] + 1) for x in values[at]
        ]
        limit = max(near) - min(near) + 2 * RATE * width * RANKS
        assert abs(row["after"] - row["before"]) <= limit, f"it has moved too far: {row}"


def check_last_step(row: Row, survivors: dict[int, Row], fetched: list[Row]) -> None:
    """A process that is about to be lost may miss a loss, but must not go on without survivors."""
    first = row["step"] - STEPS_TO_SETTLE
    newcomers = {each["rank"] for each in fetched if first <= each["step"] <= row["step"]}
    assert survivors.keys() - newcomers <= set(row["shared"][0]), f"it has split off: {row}"


def simulated_job(seed: int, kills_a_rank: int = 5) -> Counter:
    draw, rows, faults = random.Random(seed), [], []
    quiet_before = draw.randrange(1, kills_a_rank)  # Sums can be checked only while no rank dies.
    victims = draw.sample(range(RANKS), RANKS - 1)  # One rank must stay to hold the model.
    for rank in victims:
        sent = 12  # By then it has made its optimizer.
        for life in range(kills_a_rank):
            sent += draw.randint(1, draw.choice([6, 20, 60])) + 250 * (life == quiet_before)
            kind = draw.choice(["kill"] * 37 + ["freeze"] + ["cut"] * 3)
            mates = draw.sample(victims, draw.randint(0, 1)) if kind == "cut" else ()
            faults.append(bf.Fault(kind, rank, sent, 5, mates, draw.choice([0, 3, 30])))

    def main() -> int:
        bf.init(failure_timeout=2)
        lives[rank := bf.rank()] += 1

        def is_done(step: int) -> bool:
            are_all_back = len(bf.live_ranks()) == RANKS
            return (
                are_all_back and lives.total() >= RANKS + len(faults)
            ) or step > 60 * kills_a_rank

        try:
            return train(SETTINGS[seed % len(SETTINGS)], 3, rows.append, is_done)
        except bf.PeerLostError:
            shut_out.add(rank)
            raise

    lives, shut_out = Counter(), set()
    try:
        last_steps = bf.simulate(main, RANKS, ranks_per_machine=2, seed=seed, faults=faults)
    except (bf.PeerLostError, bf.JoinError):
        if shut_out <= set(victims):
            raise
        return Counter()  # The other side of a partition has gone on, and has then been killed.
    assert len(set(last_steps) - {None}) == 1, last_steps
    return check(rows, 3) + Counter(kills=sum(lives.values()) - RANKS)


def be_a_rank(rank: int, is_late: bool, folder: Path, seed: int, secret: str, has_stepped) -> None:
    os.environ.update(BLUEFOG_SHARED_MEMORY=str(seed // len(SETTINGS) % 2 ^ seed % 2))
    os.environ.update(BLUEFOG_LOG_LEVEL="error", BLUEFOG_NODES_PER_MACHINE="2")
    torch.set_num_threads(1)
    url, options = (
        f"file://{folder}/store",
        {"rank": rank, "secret": secret, "timeout": JOB_SECONDS},
    )
    if is_late:
        bf.init(join=url, **options)
    else:
        bf.init(rendezvous=url, world_size=RANKS, on_failure="continue", **options)
    with (folder / f"{os.getpid()}.rows").open("ab", buffering=0) as file:

        def note(row: Row) -> None:
            file.write(json.dumps(row).encode() + b"\n")
            has_stepped[rank] = "after" in row

        settings = SETTINGS[seed % len(SETTINGS)]
        train(settings, 20_000, note, lambda step: (folder / "done").exists())
    bf.shutdown()


def real_job(seed: int, kills: int) -> Counter:
    draw, forking = random.Random(seed), multiprocessing.get_context("fork")
    has_stepped, secret = forking.Array("b", RANKS, lock=False), secrets.token_hex(16)
    counts, deadline = Counter(kills=kills), time.monotonic() + JOB_SECONDS

    def start(rank: int, is_late: bool) -> multiprocessing.Process:
        has_stepped[rank], arguments = False, (rank, is_late, folder, seed, secret, has_stepped)
        process = forking.Process(target=be_a_rank, args=arguments)
        process.start()
        return process

    def wait_until_training(count: int) -> None:
        while sum(has_stepped) < count:
            codes = [each.exitcode for each in ranks]
            assert time.monotonic() < deadline and set(codes) == {None}, f"they end with {codes}"
            time.sleep(0.01)

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        ranks = [start(rank, False) for rank in range(RANKS)]
        try:
            wait_until_training(RANKS)
            for _ in range(kills):
                wait_until_training(draw.choice([2, 4, RANKS]))
                time.sleep(draw.uniform(0, draw.choice([0.1, 0.8])))
                ranks[victim := draw.randrange(RANKS)].kill()
                ranks[victim].join()
                ranks[victim] = start(victim, True)
            wait_until_training(RANKS)
            time.sleep(0.5)
            (folder / "done").touch()
            for process in ranks:
                process.join(deadline - time.monotonic())
            assert {each.exitcode for each in ranks} == {0}, [each.exitcode for each in ranks]
        finally:
            for process in ranks:
                process.kill()
        lines = (line for file in folder.glob("*.rows") for line in file.read_text().splitlines())
        return counts + check(list(map(json.loads, lines)), 20_000)


def until(kills: int, job: Callable[[int], Counter], seed: int) -> Counter:
    total = Counter()
    while total["kills"] < kills:
        try:
            total += job(seed + total["jobs"]) + Counter(jobs=1)
        except BaseException as error:
            error.add_note(f"The job's seed was {seed + total['jobs']}.")
            raise
    return total


def in_two_processes(kills: int, seed: int) -> Counter:
    with multiprocessing.get_context("fork").Pool(2) as pool:
        half = partial(until, -(-kills // 2), simulated_job)
        return sum(pool.imap_unordered(half, [seed, seed + 1_000_000]), Counter())


def main() -> None:
    from harness import print_table

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--real", type=int, default=200, help="the number of real kills")
    parser.add_argument("--simulated", type=int, default=10_000, help="and of simulated ones")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    os.environ["BLUEFOG_LOG_LEVEL"] = "error"
    bf.init  # noqa: B018 (loads the library before the forks)
    kills = min(arguments.real, REAL_KILLS_A_JOB)
    totals = {
        "real processes": until(arguments.real, lambda seed: real_job(seed, kills), arguments.seed),
        "simulated ranks": in_two_processes(arguments.simulated, arguments.seed),
    }
    heads = [
        "No hang and no wrong value",
        "Jobs",
        "Kills",
        "States fetched",
        "Sums checked",
        "Last steps checked",
    ]
    fields = ["jobs", "kills", "returns", "sums", "last steps"]
    rows = [[name, *(f"{each[x]:,}" for x in fields)] for name, each in totals.items() if each]
    print_table(heads, rows)


if __name__ == "__main__":
    main()
