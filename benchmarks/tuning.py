"""The methods that `time_to_loss.py` compares, and the one search that tunes each of them.

The search starts every method from the same hyperparameters. It moves one hyperparameter at a time
along its list of values while the loss falls, for at most `TRIALS` runs. Seed 0 is used only here.
`tuning.json` holds all trials, and running this file prints the best ones.
"""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from harness import print_table
from training_runs import Point, Run

STEPS, TRIALS = 600, 9
FILE = Path(__file__).with_suffix(".json")
VALUES = {
    "lr": [0.002, 0.003, 0.004, 0.006, 0.008, 0.011],
    "outer": [[0.7, 0], [1, 0], [1.3, 0], [1, 0.3], [0.7, 0.6], [0.7, 0.9]],  # Rate and momentum.
    "beta1": [0.3, 0.5, 0.7, 0.8, 0.9],
}
START = {"lr": 0.004, "outer": [1.3, 0], "beta1": 0.7}


class Method(NamedTuple):
    trainer: str
    options: dict

    @property
    def is_ours(self) -> bool:
        return self.trainer == "gossip"

    @property
    def has_outer_optimizer(self) -> bool:
        return self.trainer == "diloco" or "local_steps" in self.options.get("options", ())


def ours(**options) -> Method:
    return Method("gossip", {"options": options})


DDP = "DDP"
METHODS = {
    "bluefog-lite, 1 bit": ours(compression="1bit"),
    "bluefog-lite, 1 bit, delay 2": ours(compression="1bit", delay=2),
    "bluefog-lite, 1 bit, outer, H = 6": ours(compression="1bit", local_steps=6, topology="full"),
    "bluefog-lite, 4 bits, outer, H = 10": ours(
        compression="4bit", local_steps=10, topology="full"
    ),
    DDP: Method("ddp", {}),
    "PowerSGD, rank 8": Method("powersgd", {"rank": 8}),
    "Decent-DP": Method("decent_dp", {}),
    "DiLoCo, H = 10": Method("diloco", {"sync_every": 10}),
    "DiLoCo, H = 30": Method("diloco", {"sync_every": 30}),
    "Streaming DiLoCo, H = 10": Method("diloco", {"sync_every": 10, "fragments": 2, "delay": 2}),
    "Streaming DiLoCo, H = 60": Method("diloco", {"sync_every": 60, "fragments": 2, "delay": 20}),
}


def tune(perform: Callable[[Run], list[Point]]) -> None:
    trials = {name: search(perform, method) for name, method in METHODS.items()}
    lines = (f"{json.dumps(name)}: {json.dumps(each)}" for name, each in trials.items())
    FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def search(perform: Callable[[Run], list[Point]], method: Method) -> list[tuple[float, dict]]:
    """Return the loss and the hyperparameters of each trial."""
    trials: list[tuple[float, dict]] = []
    point = {key: x for key, x in START.items() if key != "outer" or method.has_outer_optimizer}
    while point is not None and len(trials) < TRIALS:
        (end,) = perform(Run(method.trainer, method.options | point, STEPS, 0, [STEPS]))
        trials.append((round(end.loss, 4), point))
        tried = [each for _, each in trials]
        # The search goes on from the best trial that still has an untried neighbor.
        ranked = (each for _, each in sorted(trials, key=lambda trial: trial[0]))
        point = next((x for each in ranked for x in neighbors(each, tried) if x not in tried), None)
    return trials


def neighbors(point: dict, tried: list[dict]) -> Iterator[dict]:
    """Yield the points one place away, first in the hyperparameter with the fewest values tried."""
    for key in sorted(point, key=lambda key: len({str(each[key]) for each in tried})):
        place = VALUES[key].index(point[key])
        for value in [*VALUES[key][place + 1 : place + 2], *VALUES[key][:place][-1:]]:
            yield point | {key: value}


def _best(name: str) -> tuple[float, dict]:
    return min(json.loads(FILE.read_text())[name], key=lambda trial: trial[0])


def best_loss(name: str) -> float:
    return _best(name)[0]


def best_options(name: str) -> dict:
    return METHODS[name].options | _best(name)[1]


if __name__ == "__main__":
    rows = []
    for name in METHODS:
        loss, best = _best(name)
        outer = "{}, {}".format(*best["outer"]) if "outer" in best else ""
        rows.append([name, f"{loss:.3f}", str(best["lr"]), str(best["beta1"]), outer])
    print_table(["", f"Loss after {STEPS} steps", "Rate", "β₁", "Outer rate, momentum"], rows)
