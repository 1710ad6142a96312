"""Projects the time and the bytes of a whole run from a short window with padded steps.

A window runs AdamW on the first seed. Neither changes what a method sends, and the padding stands
for the computing of either optimizer. "auto" also has windows with Muon, to see what it chooses.
"""

import contextlib
import math
from typing import NamedTuple

import tuning
from methods import ALONE, AUTO, DDP, HOSTS, LINKS, METHODS, PEERS, SEEDS, STEPS, Method, ours
from record import Link, NotRunError, Record, Run
from training_runs import PADDING_SECONDS

WINDOW_STEPS, WINDOW_SECONDS = 12, 18
SAVED_BY_TUNING = 0.2  # The share of its steps that a search is assumed to save a peer at most.


class Cost(NamedTuple):
    """The seconds or the bytes of a run. The fixed part is for start-up and the final average."""

    each_step: float
    fixed: float = 0.0

    def of(self, steps: float) -> float:
        return self.fixed + steps * self.each_step


class Timing(NamedTuple):
    """If `is_bound`, the method was not timed, and the seconds are what its bytes alone take."""

    seconds: Cost
    is_bound: bool


def _window(method: Method, ranks: int, link: Link | None, steps: int) -> Run:
    tuned = {key: tuning.START[key] for key in [method.knob] if key} | {"lr": tuning.START["adamw"]}
    link = link and link._replace(megabits=link.megabits * method.shrinkage)
    return Run(method.trainer, method.setting, "adamw", tuned, ranks, STEPS, SEEDS[0], link, steps)


def _cost(record: Record, run: Run, field: str) -> Cost:
    points = record[run].points
    start, end, before, after = (getattr(each, field) for each in points)
    each_step = (end - start) / (points[1].step - points[0].step)
    # A rank runs ahead of an exchange that overlaps, which the final average makes up for.
    return Cost(each_step, max(end - each_step * points[1].step + after - before, 0))


def traffic(record: Record, method: Method, ranks: int = HOSTS) -> Cost:
    """Return the bytes on a host's interface. Three steps are a cycle of the default topology."""
    cost = _cost(record, _window(method, ranks, None, 3), "bytes_sent")
    return Cost(*(each / method.shrinkage for each in cost))


def _seconds_on_the_link(record: Record, method: Method, link: Link) -> float:
    return traffic(record, method).each_step * 8 / (link.megabits * 1e6)


def timed_window(
    record: Record, method: Method, link: Link, optimizer: str = "adamw"
) -> Run | None:
    """Return None if the link is so much too slow for the method that timing it is a waste."""
    if method == AUTO:
        return _window(method, HOSTS, link, WINDOW_STEPS)._replace(optimizer=optimizer)
    if method == ALONE:
        return _window(method, HOSTS, link, WINDOW_STEPS)
    steps = WINDOW_SECONDS / _seconds_on_the_link(record, method, link)
    if steps < WINDOW_STEPS and method != DDP:
        return None
    return _window(method, HOSTS, link, min(math.ceil(steps), WINDOW_STEPS))


def timing(record: Record, method: Method, link: Link, optimizer: str = "adamw") -> Timing:
    if in_force(record, method, link, optimizer) == in_force(record, method, link, "adamw"):
        optimizer = "adamw"  # As in the peers' windows. Muon's own work is not all padded.
    if run := timed_window(record, method, link, optimizer):
        return Timing(_cost(record, run, "seconds"), False)
    return Timing(Cost(_seconds_on_the_link(record, method, link)), True)


def compute_seconds(record: Record) -> float:
    """Return the time of a padded step without communication."""
    return timing(record, ALONE, LINKS["fast"]).seconds.each_step


def in_force(record: Record, method: Method, link: Link, optimizer: str) -> Method:
    """Return the method itself, or for "auto" the setting that it chose on the link."""
    if method != AUTO:
        return method
    setting = record[timed_window(record, AUTO, link, optimizer)].setting
    return ours(", ".join(f"{key}={value}" for key, value in setting.items()), **setting)


def whole_run(record: Record, method: Method, optimizer: str, seed: int, link: Link) -> Run:
    """Return the padded run on the link that checks a projection."""
    run = tuning.reach(record, in_force(record, method, link, optimizer), optimizer, seed).run
    link = _window(method, HOSTS, link, 0).link
    return run._replace(setting=method.setting, ranks=HOSTS, link=link)


def could_be_best(record: Record, peer: Method, optimizer: str) -> bool:
    """Judge from a peer's first trial whether it might beat the peers listed before it on a link.

    It gets the benefit of the doubt: fewer steps, no latency, and all its traffic hidden.
    """
    loss, _ = next(tuning.trials(record, peer, optimizer))
    steps = tuning.rough_steps(STEPS, loss - tuning.target(record, SEEDS[0]))
    rivals = list(PEERS.values())[: list(METHODS.values()).index(peer)]
    for link in LINKS.values():
        step_seconds = max(PADDING_SECONDS, _seconds_on_the_link(record, peer, link))
        least = (1 - SAVED_BY_TUNING) * steps * step_seconds
        if all(least < _seconds_of_a_rival(record, each, optimizer, link) for each in rivals):
            return True
    return False


def _seconds_of_a_rival(record: Record, method: Method, optimizer: str, link: Link) -> float:
    record = record.without_running()
    try:
        steps = tuning.reach(record, method, optimizer, SEEDS[0]).steps
        seconds = Cost(PADDING_SECONDS + _seconds_on_the_link(record, method, link))
    except NotRunError:
        return math.inf
    with contextlib.suppress(NotRunError):  # Once it has been timed, its latency counts too.
        seconds = timing(record, method, link).seconds
    return seconds.of(steps)
