"""The searches of `time_to_loss.py`: for hyperparameters, and for the steps that reach DDP's loss.

DDP and each peer get the same search on the first seed. It moves one hyperparameter at a time along
its list of values, and a peer starts from DDP's best rate. Our methods take that rate as it is.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from methods import DDP, HOSTS, PEERS, SEEDS, STEPS, Method
from record import Point, Record, Run
from training_runs import period_of

TRIALS = 6
VALUES = {
    "lr": [0.0005, 0.0007, 0.001, 0.0014, 0.002, 0.0028, 0.004, 0.0056, 0.008, 0.011, 0.016],
    "outer_rate": [0.5, 0.7, 1, 1.4, 2, 2.8, 4],
    "outer": [[1, 0], [1, 0.3], [0.7, 0.6], [0.7, 0.8], [0.7, 0.9]],  # The rate and the momentum.
}
START = {"adamw": 0.002, "muon": 0.004, "outer_rate": 1, "outer": [0.7, 0.6]}
UNIT, MOST_STEPS, MOST_RUNS = 20, 4 * STEPS, 4
LOSS_PER_DOUBLING, NEAR = 0.25, 0.015  # The rough slope corrects only a loss that is this near.


def loss_run(method: Method, optimizer: str, tuned: dict, steps: int, seed: int, ranks: int) -> Run:
    optimizer = "adamw" if method.trainer == "demo" else optimizer  # DeMo has no inner optimizer.
    ranks = 1 if method.is_linear else ranks
    return Run(method.trainer, method.setting, optimizer, tuned, ranks, steps, seed)


def trials(record: Record, method: Method, optimizer: str) -> Iterator[tuple[float, dict]]:
    """Yield the loss and the hyperparameters of each trial. Our methods have only one."""
    point = _start(record, method, optimizer)
    done: list[tuple[float, dict]] = []
    while point is not None and len(done) < (1 if method.is_ours else TRIALS):
        loss = record[loss_run(method, optimizer, point, STEPS, SEEDS[0], HOSTS)].points[-1].loss
        done.append((math.inf if math.isnan(loss) else loss, point))
        yield done[-1]
        tried = [each for _, each in done]
        near = _neighbors(min(done, key=lambda trial: trial[0])[1], tried)
        point = next((each for each in near if each not in tried), None)


def _start(record: Record, method: Method, optimizer: str) -> dict:
    if method == DDP:
        return {"lr": START[optimizer]}
    point = best(record, DDP, "adamw" if method.trainer == "demo" else optimizer)
    # SparseLoCo's best outer rate is far from 1, so its later searches start from what one found.
    first = PEERS["sparseloco10"], "adamw"
    if method.knob == "outer_rate" and (method, optimizer) != first:
        return point | {"outer_rate": best(record, *first)["outer_rate"]}
    return point | ({method.knob: START[method.knob]} if method.knob else {})


def _neighbors(point: dict, tried: list[dict]) -> Iterator[dict]:
    """Yield the points one place away, first in the hyperparameter with the fewest values tried."""
    for key in sorted(point, key=lambda key: len({str(each[key]) for each in tried})):
        place = VALUES[key].index(point[key])
        for value in [*VALUES[key][place + 1 : place + 2], *VALUES[key][:place][-1:]]:
            yield point | {key: value}


def best(record: Record, method: Method, optimizer: str) -> dict:
    if method.is_ours:
        return best(record, DDP, optimizer)
    return min(trials(record, method, optimizer), key=lambda trial: trial[0])[1]


def tuned_run(record: Record, method: Method, optimizer: str, seed: int, ranks: int = HOSTS) -> Run:
    """Return the run that takes as many steps as DDP."""
    return loss_run(method, optimizer, best(record, method, optimizer), STEPS, seed, ranks)


def final(record: Record, method: Method, optimizer: str, seed: int, ranks: int = HOSTS) -> Point:
    return record[tuned_run(record, method, optimizer, seed, ranks)].points[-1]


def target(record: Record, seed: int) -> float:
    """Return the loss that all methods must reach with either optimizer."""
    return final(record, DDP, "adamw", seed).loss


def rough_steps(steps: float, excess_loss: float) -> float:
    return steps * 2 ** min(excess_loss / LOSS_PER_DOUBLING, 10)


class Reach(NamedTuple):
    """The steps to the target, or infinity if no run got there, and the run that came nearest."""

    steps: float
    run: Run


def reach(record: Record, method: Method, optimizer: str, seed: int, ranks: int = HOSTS) -> Reach:
    """Interpolate in log(steps) between whole runs, each of which has its own schedule."""
    run, goal = tuned_run(record, method, optimizer, seed, ranks), target(record, seed)
    unit, steps, excess = math.lcm(UNIT, period_of(method.setting)), STEPS, {}
    if seed != SEEDS[0]:
        steps = reach(record, method, optimizer, SEEDS[0], ranks).run.steps
    while steps not in excess and len(excess) < MOST_RUNS:
        loss = record[run._replace(steps=steps)].points[-1].loss
        excess[steps] = math.inf if math.isnan(loss) else loss - goal
        nearest = min(excess, key=lambda each: abs(excess[each]))
        estimate = rough_steps(nearest, excess[nearest])
        enough = min((each for each in excess if excess[each] <= 0), default=None)
        too_few = max((each for each in excess if enough and each < enough), default=None)
        if too_few:
            share = excess[too_few] / (excess[too_few] - excess[enough])
            estimate = too_few * (enough / too_few) ** share
        if too_few or abs(excess[nearest]) <= NEAR:
            return Reach(estimate, run._replace(steps=nearest))
        # Aiming a little past the target makes it likely that the next run brackets it.
        units = math.floor(0.97 * estimate / unit) if enough else math.ceil(1.03 * estimate / unit)
        steps = min(max(units, 1) * unit, MOST_STEPS)
    return Reach(enough or math.inf, run._replace(steps=enough or nearest))
