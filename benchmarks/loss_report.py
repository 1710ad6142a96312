"""The tables and the plot of `time_to_loss.py`, from a record that may be partial."""

import contextlib
import itertools
import math
from collections.abc import Callable
from pathlib import Path

import projection
import tuning
from harness import print_table, verdict
from matplotlib.figure import Figure
from methods import (
    AUTO,
    DDP,
    HOSTS,
    LINKS,
    MEANS,
    MEANS_RANKS,
    METHODS,
    ONE_BIT,
    OPTIMIZERS,
    OURS,
    PEERS,
    SEEDS,
    STEPS,
    Method,
)
from record import Link, NotRunError, Record
from training_runs import GLOBAL_BATCH

NOT_RUN = "not run"
BY_HAND = [each for each in OURS.values() if each != AUTO]


def _known(compute: Callable, *arguments):
    """Return the result, or None if the record lacks a run for it."""
    with contextlib.suppress(NotRunError):
        return compute(*arguments)
    return None


def _cell(compute: Callable[..., str], *arguments) -> str:
    return _known(compute, *arguments) or NOT_RUN


def _for_each_seed(compute: Callable[..., str], *arguments) -> str:
    cells = [_cell(compute, *arguments, seed) for seed in SEEDS]
    return NOT_RUN if set(cells) == {NOT_RUN} else ", ".join(cells)


class Report:
    def __init__(self, record: Record) -> None:
        self._record = record

    def _steps(self, method: Method, optimizer: str, seed: int, ranks: int = HOSTS) -> float:
        return tuning.reach(self._record, method, optimizer, seed, ranks).steps

    def _seconds(self, method: Method, optimizer: str, link: Link, seed: int) -> float:
        chosen = projection.in_force(self._record, method, link, optimizer)
        cost = projection.timing(self._record, method, link, optimizer).seconds
        return cost.of(self._steps(chosen, optimizer, seed))

    def _loss_cell(self, method: Method, optimizer: str, seed: int) -> str:
        if seed != SEEDS[0]:
            return f"{tuning.final(self._record, method, optimizer, seed).loss:.3f}"
        if not (trials := self._trials(method, optimizer)):
            raise NotRunError
        is_searched = _known(tuning.best, self._record, method, optimizer)
        return f"{min(loss for loss, _ in trials):.3f}" + ("" if is_searched else " ‡")

    def _trials(self, method: Method, optimizer: str) -> list[tuple[float, dict]]:
        trials = []
        with contextlib.suppress(NotRunError):
            trials.extend(tuning.trials(self._record, method, optimizer))
        return trials

    def _steps_cell(self, method: Method, optimizer: str, seed: int) -> str:
        steps = self._steps(method, optimizer, seed)
        return "not reached" if math.isinf(steps) else f"{steps:.0f}"

    def _seconds_cell(self, method: Method, optimizer: str, link: Link, seed: int) -> str:
        if math.isinf(seconds := self._seconds(method, optimizer, link, seed)):
            return "not reached"
        return "≥ " * projection.timing(self._record, method, link).is_bound + f"{seconds:.0f} s"

    def _traffic_cell(self, method: Method) -> str:
        return f"{projection.traffic(self._record, method).each_step / 1e6:.3g} MB"

    def print_methods(self, optimizer: str) -> None:
        rows = []
        for method in METHODS.values():
            figures = [
                _for_each_seed(self._loss_cell, method, optimizer),
                _for_each_seed(self._steps_cell, method, optimizer),
                _cell(self._traffic_cell, method),
            ]
            times = [
                _for_each_seed(self._seconds_cell, method, optimizer, x) for x in LINKS.values()
            ]
            rows.append([method.title, *(["by link"] * 3 if method == AUTO else figures), *times])
        head = [f"Loss after {STEPS} steps", "Steps to the target", "A host sends in a step"]
        links = [f"Projected time at {link}" for link in LINKS.values()]
        done = [row for row in rows if row[1] != NOT_RUN]
        print_table([f"{OPTIMIZERS[optimizer]}, a figure for each seed", *head, *links], done)
        if missing := [row[0] for row in rows if row not in done]:
            print(f"Not run with {OPTIMIZERS[optimizer]}: {'; '.join(missing)}.\n")

    def print_links(self) -> None:
        def wait(link: Link) -> str:
            step = projection.timing(self._record, DDP, link).seconds.each_step
            compute = projection.compute_seconds(self._record)
            return f"{step / compute - 1:.3g}× its {compute * 1e3:.0f} ms of computing"

        def choice(link: Link, optimizer: str) -> str:
            title = projection.in_force(self._record, AUTO, link, optimizer).title
            return title.removeprefix("bluefog-lite, ")

        rows = [
            [str(link), _cell(wait, link), *(_cell(choice, link, each) for each in OPTIMIZERS)]
            for link in LINKS.values()
        ]
        choices = (f'With {name}, "auto" chooses' for name in OPTIMIZERS.values())
        print_table(["Link", "DDP waits", *choices], rows)

    def print_trials(self) -> None:
        def cell(method: Method, optimizer: str) -> str:
            trials = sorted(self._trials(method, optimizer), key=lambda trial: trial[0])
            words = (f"{', '.join(map(str, x.values()))}: {loss:.3f}" for loss, x in trials)
            return "; ".join(words) or NOT_RUN

        rows = [[each.title, *(cell(each, x) for x in OPTIMIZERS)] for each in PEERS.values()]
        rows = [row for row in rows if set(row[1:]) != {NOT_RUN}]
        print_table(["The rate, any outer setting, and the loss", *OPTIMIZERS.values()], rows)

    def print_checks(self) -> None:
        """Print each whole run that has been timed, beside its projection."""
        rows = []
        for case in itertools.product(METHODS.values(), OPTIMIZERS, SEEDS, LINKS.values()):
            method, optimizer, seed, link = case
            with contextlib.suppress(NotRunError):
                end = self._record[projection.whole_run(self._record, *case)].points[-1]
                projected = projection.timing(self._record, method, link, optimizer).seconds.of(
                    end.step
                )
                name = f"{method.title}, {OPTIMIZERS[optimizer]}, {link}, {end.step} steps"
                loss = f"{end.loss - tuning.target(self._record, seed):+.3f}"
                rows.append([name, f"{projected:.0f} s", f"{end.seconds:.0f} s", loss])
        if rows:
            print_table(["A whole run", "Projected", "Timed", "Loss above the target"], rows)

    def _one_bit(self, ranks: int, most: float, seed: int) -> tuple[str, bool]:
        ratio = self._steps(ONE_BIT, "adamw", seed, ranks) / STEPS
        return f"{ratio:.2f}×", ratio <= most

    def _means(self, ranks: int, seed: int) -> tuple[str, bool]:
        end = tuning.final(self._record, MEANS, "adamw", seed, ranks)
        gap = end.loss - tuning.target(self._record, seed)
        saving = projection.traffic(self._record, DDP, ranks).of(STEPS) / end.bytes_sent
        return f"{gap:+.3f} on 1/{saving:.1f}", gap <= 0.015 and saving >= 7

    def _muon(self, method: Method, seed: int) -> tuple[str, bool | None]:
        steps = self._steps(method, "muon", seed)
        sent = projection.traffic(self._record, method).of(steps)
        saving = projection.traffic(self._record, DDP).of(STEPS) / sent
        is_met = None if method == DDP else steps <= STEPS and saving >= 100
        return f"{steps / STEPS:.2f}× on 1/{saving:.3g}", is_met

    def _sooner(
        self, rivals: list[Method], least: float, optimizer: str, link: Link, seed: int
    ) -> tuple[str, bool | None]:
        """A goal is not met until every rival that could be the best has been run."""
        ours, times, missing = self._seconds(AUTO, optimizer, link, seed), {}, 0
        for each in rivals:
            if seconds := _known(self._seconds, each, optimizer, link, seed):
                times[each.title] = seconds
            elif each.is_ours:
                missing += 1
            else:
                could_be_best = _known(projection.could_be_best, self._record, each, optimizer)
                missing += could_be_best is not False
        if not times:
            raise NotRunError
        rival = min(times, key=times.get)
        ratio = times[rival] / ours
        text = f"{ratio:.2f}× the speed of {rival}" + f" ({missing} {NOT_RUN})" * bool(missing)
        return text, None if missing and ratio >= least else ratio >= least

    def print_targets(self) -> None:
        rows = []

        def add(case: str, target: str, judge: Callable, *arguments) -> None:
            results = [_known(judge, *arguments, seed) or (NOT_RUN, None) for seed in SEEDS]
            texts, are_met = zip(*results, strict=True)
            is_open = None in are_met and False not in are_met
            rows.append([case, target, "; ".join(texts), "" if is_open else verdict(all(are_met))])

        for ranks, most in [(4, 1.15), (8, 1.3)]:
            add(f"1 bit, {ranks} ranks", f"{most}× DDP's steps", self._one_bit, ranks, most)
        for ranks in MEANS_RANKS:
            add(f"4-bit means, {ranks} ranks", "+0.015 on 1/7 of DDP's bytes", self._means, ranks)
        for method in [DDP, ONE_BIT, OURS["outer"]]:
            target = "1× the steps of DDP with AdamW on 1/100 of its bytes"
            add(f"Muon, {method.title}", "" if method == DDP else target, self._muon, method)
        for optimizer, link in itertools.product(OPTIMIZERS, LINKS.values()):
            case = f'"auto", {OPTIMIZERS[optimizer]}, {link}'
            least, peers = 1 if link == LINKS["fast"] else 2, list(PEERS.values())
            add(case, f"{least}× the best peer", self._sooner, peers, least, optimizer, link)
            if link != LINKS["fast"]:
                target = "within 15% of our best"
                add(case, target, self._sooner, BY_HAND, 1 / 1.15, optimizer, link)
        print_table(["Case", "Target", "Measured", ""], rows)

    def _curve(self, method: Method, optimizer: str, axis: str | Link) -> tuple[list, list]:
        from language_model import CONTEXT

        chosen = projection.in_force(self._record, method, axis, optimizer)
        points = self._record[tuning.reach(self._record, chosen, optimizer, SEEDS[0]).run].points
        if axis == "tokens":
            cost = projection.Cost(GLOBAL_BATCH * CONTEXT)
        elif axis == "bytes":
            cost = projection.traffic(self._record, method)
        else:
            cost = projection.timing(self._record, method, axis, optimizer).seconds
        return [cost.of(each.step) for each in points], [each.loss for each in points]

    def plot(self, file: Path) -> None:
        """Draw the first seed's runs that end nearest to the target."""
        figure, lines = Figure(figsize=(16, 7.5), layout="constrained"), {}
        labels = {"tokens": "tokens", "bytes": "bytes sent by a host"}
        labels |= {link: f"projected seconds at {link}" for link in LINKS.values()}
        grid = figure.subplots(len(OPTIMIZERS), len(labels), sharex="col", sharey=True)
        for optimizer, row in zip(OPTIMIZERS, grid, strict=True):
            row[0].set_ylabel(f"validation loss with {OPTIMIZERS[optimizer]}")
            for (axis, label), axes in zip(labels.items(), row, strict=True):
                axes.set(xlabel=label, xscale="linear" if axis == "tokens" else "log")
                axes.tick_params("x", which="minor", labelbottom=False)
                for index, method in enumerate(METHODS.values()):
                    is_drawn = method != AUTO or isinstance(axis, Link)
                    if is_drawn and (curve := _known(self._curve, method, optimizer, axis)):
                        color = "black" if method == AUTO else f"C{index}"
                        style = "-" if method.is_ours else "--"
                        (lines[method.title],) = axes.plot(*curve, style, color=color)
                if not axes.lines:
                    axes.text(0.5, 0.5, NOT_RUN, ha="center", transform=axes.transAxes)
                elif target := _known(tuning.target, self._record, SEEDS[0]):
                    axes.axhline(target, color="gray", linestyle=":")
        figure.legend(lines.values(), lines, loc="outside lower center", ncols=5)
        figure.savefig(file, dpi=100)
