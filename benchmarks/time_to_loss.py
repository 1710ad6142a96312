"""Measures the steps, the bytes and the time in which each way to train reaches DDP's loss.

The target is the validation loss of tuned DDP with AdamW. Each stage adds to a record the runs that
it lacks. With no stage, this only prints the tables and draws the plot from that record.

  equal   Runs each method for DDP's steps. A peer gets only its first trial.
  losses  Also tunes each peer that could be the best on a link, and finds the steps to the target.
  ranks   Runs 1 bit on 4 ranks too, and 4-bit means on 4 and 32, with AdamW.
  times   Times a short window of padded steps on each link. It needs an idle machine.
  whole   Times whole runs, to check the times that are projected from the windows.

Links do not change a loss, so the first three stages use fast links and no padding. The losses of
"auto" are those of the settings that it chose in its windows, so they need `times` first.

The stages need root, iproute2 and the extra [bench], and take hours on two cores. Times can be
compared only within one machine, so on another one, begin with `--forget times`.
"""

import argparse
import itertools
import signal
from collections.abc import Iterator
from pathlib import Path

import namespaces
import projection
import tuning
from harness import print_machine
from loss_report import Report
from methods import (
    AUTO,
    DDP,
    LINKS,
    MEANS,
    MEANS_RANKS,
    METHODS,
    ONE_BIT,
    ONE_BIT_RANKS,
    OPTIMIZERS,
    OURS,
    PEERS,
    SEEDS,
    Method,
)
from record import FILE, Link, NotRunError, Record
from training_runs import performer

PICTURE = Path(__file__).parents[1] / "docs" / "images" / "time_to_loss.png"
FORGOTTEN = {
    "ours": lambda run: run.trainer == "ours",  # This includes the settings that "auto" has chosen.
    "times": lambda run: run.link is not None,
}
GROUPS = {"peers": PEERS, "ours": OURS}


class Stages:
    def __init__(
        self,
        record: Record,
        methods: list[Method],
        optimizers: list[str],
        seeds: list[int],
        links: list[Link],
    ) -> None:
        self._record, self._methods, self._links = record, methods, links
        self._optimizers, self._seeds = optimizers, seeds

    def _settings(self) -> Iterator[tuple[str, Method]]:
        """Yield each optimizer and method, with "auto" replaced by what it has chosen."""
        record = self._record.without_running()
        for optimizer, method in itertools.product(self._optimizers, self._methods):
            for link in self._links if method == AUTO else self._links[:1]:
                try:
                    yield optimizer, projection.in_force(record, method, link, optimizer)
                except NotRunError:
                    print(f'"auto" is skipped at {link}, because it has not been timed there.')

    def equal(self) -> None:
        for optimizer, method in self._settings():
            next(tuning.trials(self._record, method, optimizer))
            for seed in self._seeds if method.is_ours or method == DDP else ():
                tuning.final(self._record, method, optimizer, seed)
            projection.traffic(self._record, method)

    def losses(self) -> None:
        for optimizer, method in self._settings():
            projection.traffic(self._record, method)
            if method.is_ours or projection.could_be_best(self._record, method, optimizer):
                for seed in self._seeds:
                    tuning.reach(self._record, method, optimizer, seed)

    def ranks(self) -> None:
        for count, seed in itertools.product(ONE_BIT_RANKS, self._seeds):
            if ONE_BIT in self._methods:
                tuning.reach(self._record, ONE_BIT, "adamw", seed, count)
        for count, seed in itertools.product(MEANS_RANKS, self._seeds):
            if MEANS in self._methods:
                tuning.final(self._record, MEANS, "adamw", seed, count)
                projection.traffic(self._record, DDP, count)

    def times(self) -> None:
        # Counting all bytes first saves starting the ranks anew for each method.
        for method in self._methods:
            projection.timed_window(self._record, method, LINKS["fast"])
        projection.compute_seconds(self._record)
        methods = sorted(self._methods, key=lambda each: each.shrinkage)
        for link, method, optimizer in itertools.product(self._links, methods, self._optimizers):
            projection.timing(self._record, method, link, optimizer)

    def whole(self) -> None:
        for link, *case in itertools.product(
            self._links, self._methods, self._optimizers, self._seeds
        ):
            self._record[projection.whole_run(self._record, *case, link)]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add, stages = parser.add_argument, ["equal", "losses", "ranks", "times", "whole"]
    add("--run", nargs="+", choices=stages, default=[], help="the stages, in order")
    add("--methods", nargs="+", choices=[*GROUPS, *METHODS], default=list(GROUPS))
    add("--optimizer", nargs="+", choices=OPTIMIZERS, default=list(OPTIMIZERS))
    add("--seeds", nargs="+", type=int, choices=SEEDS, default=list(SEEDS))
    add("--links", nargs="+", choices=LINKS, default=list(LINKS))
    add("--forget", nargs="+", choices=[*FORGOTTEN, *METHODS], default=[], help="drop runs first")
    add("--record", type=Path, default=FILE)
    add("--picture", type=Path, default=PICTURE)
    arguments = parser.parse_args()
    if arguments.run and (reason := namespaces.why_unavailable()):
        parser.error(reason)
    return arguments


def forget(record: Record, name: str) -> None:
    if name in FORGOTTEN:
        record.forget(FORGOTTEN[name])
    else:
        method = METHODS[name]
        record.forget(lambda run: (run.trainer, run.setting) == (method.trainer, method.setting))


def main() -> None:
    arguments = parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # This removes the hosts too.
    for name in arguments.forget:
        forget(Record(arguments.record), name)
    if arguments.run:
        methods = [METHODS[each] for name in arguments.methods for each in GROUPS.get(name, [name])]
        links = [LINKS[name] for name in arguments.links]
        with performer() as perform:
            record = Record(arguments.record, perform)
            stages = Stages(record, methods, arguments.optimizer, arguments.seeds, links)
            for stage in arguments.run:
                getattr(stages, stage)()
    elif not arguments.forget:
        report = Report(Record(arguments.record))
        print_machine()
        report.print_links()
        for optimizer in OPTIMIZERS:
            report.print_methods(optimizer)
        print(
            "Times are projected from short windows of padded steps. ≥ marks the time that the "
            "bytes alone take, and ‡ a search that was not finished.\n"
        )
        report.print_targets()
        report.print_checks()
        report.print_trials()
        report.plot(arguments.picture)


if __name__ == "__main__":
    main()
