"""Measures how soon each way to train reaches DDP's final validation loss, over slow links.

The benchmark has three stages. The first two run on fast links, because links do not change a loss.

1. With `--tune`, each method gets the same search for its hyperparameters. See `tuning.py`.
2. For each seed, DDP's loss at the end of its run is the target. Each other method gets the
   shortest learning rate schedule that reaches the target.
3. Those runs are repeated and timed on each profile of links.

It needs root, iproute2 and the extra [bench], and takes about 75 minutes.
"""

import argparse
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import namespaces
import tuning
from harness import print_machine, print_table, verdict
from matplotlib.figure import Figure
from training_runs import Link, Point, Run, job
from tuning import DDP, METHODS, STEPS

PROFILES = {"internet": Link(50, 40), "datacentre": Link(500, 1)}
PICTURE = Path(__file__).parents[1] / "docs" / "images" / "time_to_loss.png"
UNIT, MOST_STEPS = 60, 3000  # A run lasts whole units, and so whole periods of every DiLoCo.
LONGEST_SECONDS = 90  # A peer that would take longer is timed over one unit.
LOSS_PER_DOUBLING = 0.18  # This rough slope only guides the search for a run's length.
QUANTIZED = ", as if quantized"

Perform = Callable[[Run], list[Point]]


class Result(NamedTuple):
    """One method's run on one profile. If `is_projected`, only its first steps were timed."""

    curve: list[Point]
    is_projected: bool


def run_of(name: str, steps: int, seed: int) -> Run:
    marks = sorted({steps * part // 12 for part in range(1, 13)})
    return Run(METHODS[name].trainer, tuning.best_options(name), steps, seed, marks)


def shortest_run(perform: Perform, name: str, seed: int, target: float) -> list[Point]:
    """Return a run that reaches the target, while one that is a unit shorter does not."""
    too_few, enough, steps, curves = 0, MOST_STEPS + UNIT, STEPS, {}
    loss = tuning.best_loss(name) - tuning.best_loss(DDP) + target
    while enough - too_few > UNIT:
        guess = UNIT * round(steps * 2 ** ((loss - target) / LOSS_PER_DOUBLING) / UNIT)
        steps = min(max(guess, too_few + UNIT), enough - UNIT)
        curves[steps] = perform(run_of(name, steps, seed))
        loss = curves[steps][-1].loss
        too_few, enough = (too_few, steps) if loss <= target else (steps, enough)
    if enough > MOST_STEPS:
        raise RuntimeError(f"{name} does not reach {target:.3f} within {MOST_STEPS} steps")
    return curves[enough]


def timed(perform: Perform, name: str, seed: int, curve: list[Point]) -> Result:
    """Repeat a run of the fast links on slow ones."""
    run = run_of(name, curve[-1].step, seed)
    if not METHODS[name].is_ours:
        first, last = perform(run._replace(marks=[5, 5 + UNIT], evaluates=False))
        seconds = (last.seconds - first.seconds) / UNIT
        if seconds * run.steps > LONGEST_SECONDS:
            sent = (last.bytes_sent - first.bytes_sent) / UNIT
            return Result([Point(n, n * seconds, n * sent, loss) for n, *_, loss in curve], True)
    return Result(perform(run), False)


def measure(
    seeds: range, record: Path | None, is_timed: bool
) -> dict[str, dict[str, list[Result]]]:
    """Return the result of each seed, by the profile and the method."""
    with job(None, record) as perform:
        curves = {(seed, DDP): perform(run_of(DDP, STEPS, seed)) for seed in seeds}
        for (seed, _), ddp in list(curves.items()):
            for name in [name for name in METHODS if name != DDP]:
                curves[seed, name] = shortest_run(perform, name, seed, ddp[-1].loss)
    results = {profile: {} for profile in PROFILES}
    # torchft's 8-bit quantization needs a GPU. Four times the bandwidth stands in for it.
    quantized = [name for name in METHODS if METHODS[name].trainer == "diloco"]
    for profile, link in PROFILES.items() if is_timed else ():
        for names, factor, suffix in [(METHODS, 1, ""), (quantized, 4, QUANTIZED)]:
            with job(link._replace(megabits=factor * link.megabits), record) as perform:
                for seed in seeds:
                    for name in names:
                        curve, is_projected = timed(perform, name, seed, curves[seed, name])
                        curve = [
                            each._replace(bytes_sent=each.bytes_sent / factor) for each in curve
                        ]
                        if curve[-1].loss > curves[seed, DDP][-1].loss:
                            raise RuntimeError(f"{name} misses the target. Has the CPU changed?")
                        runs = results[profile].setdefault(name + suffix, [])
                        runs.append(Result(curve, is_projected))
    return results


def is_ours(name: str) -> bool:
    return METHODS[name.removesuffix(QUANTIZED)].is_ours


def mean(runs: list[Result], field: str) -> float:
    return statistics.mean(getattr(each.curve[-1], field) for each in runs)


def report(results: dict[str, dict[str, list[Result]]]) -> None:
    def seconds(runs: list[Result]) -> str:
        return ", ".join(f"{r.curve[-1].seconds:.0f} s" + " †" * r.is_projected for r in runs)

    internet, datacentre = results["internet"], results["datacentre"]
    heads = [f"{link.megabits} Mbit/s, {link.milliseconds} ms" for link in PROFILES.values()]
    rows = [
        [
            name,
            ", ".join(f"{each.curve[-1].loss:.3f}" for each in runs),
            ", ".join(str(each.curve[-1].step) for each in runs),
            f"{mean(runs, 'bytes_sent') / 1e6:.0f} MB",
            seconds(runs),
            seconds(datacentre[name]),
        ]
        for name, runs in internet.items()
    ]
    print_table(["One figure for each seed", "Loss", "Steps", "A host sends", *heads], rows)

    def fastest(runs: dict[str, list[Result]], ours: bool) -> str:
        names = [name for name in runs if is_ours(name) == ours]
        return min(names, key=lambda name: mean(runs[name], "seconds"))

    targets = []
    for profile, peer, factor in [
        ("internet", DDP, 10),
        ("internet", fastest(internet, False), 1.3),
        ("datacentre", fastest(datacentre, False), 1),
    ]:
        runs = results[profile]
        ours = fastest(runs, True)
        ratio = mean(runs[peer], "seconds") / mean(runs[ours], "seconds")
        case, target = f"{profile}, {ours}", f"{factor}× sooner than {peer}"
        targets.append([case, target, f"{ratio:.2f}×", verdict(ratio >= factor)])
    for name in filter(is_ours, METHODS):
        ratio = mean(internet[name], "step") / STEPS
        targets.append([name, "at most 1.3× DDP's steps", f"{ratio:.2f}×", verdict(ratio <= 1.3)])
    print_table(["Case", "Target", "Measured", ""], targets)


def plot(results: dict[str, dict[str, list[Result]]]) -> None:
    """Draw the first seed's curves, with each family's fastest setting on each profile."""
    figure = Figure(figsize=(12, 4), layout="constrained")
    panels = [("internet", "seconds"), ("datacentre", "seconds"), ("internet", "bytes_sent")]
    for axes, (profile, field) in zip(figure.subplots(1, 3, sharey=True), panels, strict=True):
        runs, link = results[profile], PROFILES[profile]
        for color, trainer in enumerate(["gossip", "diloco", "decent_dp", "powersgd", "ddp"]):
            family = [name for name in METHODS if METHODS[name].trainer == trainer]
            name = min(family, key=lambda name: mean(runs[name], "seconds"))
            curve, is_projected = runs[name][0]
            axes.semilogx(
                [getattr(each, field) / (1 if field == "seconds" else 1e6) for each in curve],
                [each.loss for each in curve],
                "--" if is_projected and field == "seconds" else "-",
                color=f"C{color}",
                linewidth=3 if is_ours(name) else 1.5,
                label=name.replace("`", ""),
            )
        axes.axhline(runs[DDP][0].curve[-1].loss, color="black", linestyle=":", linewidth=1)
        axes.tick_params("x", which="minor", labelbottom=False)
        axes.set_title(f"4 hosts, {link.megabits} Mbit/s, {link.milliseconds} ms")
        is_time = field == "seconds"
        axes.set_xlabel("seconds (dashed: projected)" if is_time else "MB sent by a host")
        axes.set_ylim(top=runs[DDP][0].curve[-1].loss + 1.35)
        axes.legend(fontsize="small", loc="upper left")
    figure.axes[0].set_ylabel("validation loss")
    figure.savefig(PICTURE, dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--tune", action="store_true", help="tune first, in 20 more minutes")
    parser.add_argument("--untimed", action="store_true", help="stop after the second stage")
    parser.add_argument("--record", type=Path, help="keep runs in this file, and resume from it")
    arguments = parser.parse_args()
    if reason := namespaces.why_unavailable():
        parser.error(reason)
    if arguments.tune:
        with job(None, arguments.record) as perform:
            tuning.tune(perform)
    measured = measure(range(1, arguments.seeds + 1), arguments.record, not arguments.untimed)
    if not arguments.untimed:
        print_machine()
        report(measured)
        plot(measured)
