"""`choose`, which picks the schedule that reaches the mean soonest on a network, and says why."""

import math
from dataclasses import dataclass

import numpy as np

from bluefog_lite.topology.analysis import rounds_to_error
from bluefog_lite.topology.auto.candidates import candidates
from bluefog_lite.topology.auto.timing import Timing, site_numbers
from bluefog_lite.topology.named import FAMILIES
from bluefog_lite.topology.network import LOCAL_BANDWIDTH, Network, format_rate, format_seconds
from bluefog_lite.topology.schedule import Schedule

DEFAULT_MODEL_BYTES = 10e6
_MARGIN = 1.2  # Measurements vary too much to tell a smaller gain from noise.
_MAX_NAMES = 8


@dataclass(frozen=True)
class Choice:
    """The result of `choose`. Printing it says what was chosen, and why.

    Args:
        name: The name of the chosen candidate.
        schedule: The chosen schedule, to pass to `set_topology` or `save`.
        candidates: The schedule of each candidate that the network's links allow, by name.
        seconds: The predicted time of each of them to reach the error, with the shortest first.
        network: The network that the choice is for.
        model_bytes: The size of one message.
        error: The consensus error that the times refer to.

    Example:
        >>> network = bf.topology.Network(["a", "b"], {(0, 1): (80e6, 0.0)})
        >>> choice = bf.topology.choose(network, model_bytes=10e6)
        >>> choice.name, round(choice.seconds[choice.name], 2)
        ('base2', 1.0)
    """

    name: str
    schedule: Schedule
    candidates: dict[str, Schedule]
    seconds: dict[str, float]
    network: Network
    model_bytes: float
    error: float

    def __str__(self) -> str:
        hosts, sites = self.network.hosts, Timing(self.network, self.model_bytes).sites()
        lines = [f"The network has {self.network}."]
        has_sites = 1 < len(sites) < len(hosts)
        if len(hosts) == 1:
            lines.append(f"Its memory is assumed to carry {format_rate(LOCAL_BANDWIDTH)}.")
        if has_sites:
            named = _first_few([f"({_first_few([hosts[i] for i in site])})" for site in sites])
            lines.append(f"Slow links divide the hosts into {len(sites)} sites: {named}.")
        lines.append(
            f"These are the predicted times to a consensus error of {self.error:g}, "
            f"with messages of {_format_bytes(self.model_bytes)}:"
        )
        site_of = site_numbers(sites)[list(self.network.host_of_rank)]
        for name, seconds in self.seconds.items():
            schedule = self.candidates[name]
            line = f"  {name:<28}{format_seconds(seconds):>10}   period {len(schedule)}"
            if has_sites:
                ends = (each.arrays()[:2] for each in schedule)
                crossings = sum(np.count_nonzero(site_of[u] != site_of[v]) for u, v in ends)
                line += f", with {crossings} transfers between sites"
            lines.append(line)
        is_fastest = self.seconds[self.name] == min(self.seconds.values())
        reason = "none is faster" if is_fastest else f"none is {_MARGIN} times as fast"
        return "\n".join([*lines, f'The choice is "{self.name}", because {reason}.'])


def choose(
    network: Network,
    model_bytes: float = DEFAULT_MODEL_BYTES,
    *,
    error: float = 1e-3,
    fixed: bool = False,
) -> Choice:
    """Choose the schedule with the least predicted time to consensus on a network.

    The candidates are the usual named topologies, schedules that average within each site and cross
    between the sites with few transfers, and a schedule of greedily chosen pairs. All are symmetric
    and preserve the mean. The default topology is kept unless another is 1.2 times as fast.

    Args:
        network: The result of `measure_links` or `load_network`.
        model_bytes: The size of one message. It decides how much latency matters beside bandwidth.
        error: The fraction of the ranks' distance from their mean that may remain.
        fixed: Whether to consider only schedules of one round, which some update rules need.

    Returns:
        A `Choice`, whose ``schedule`` can be passed to `set_topology`.

    Raises:
        ValueError: ``model_bytes`` is not positive, or ``error`` is not between 0 and 1.

    Example:
        >>> fast, slow = (10e9, 0.0001), (100e6, 0.02)
        >>> network = bf.topology.Network("abcd", {(0, 2): fast, (1, 3): fast, (0, 1): slow})
        >>> choice = bf.topology.choose(network, model_bytes=100e6)
        >>> choice.name, [each.destinations(0) for each in choice.schedule]
        ('by site', [[2], [1], [2]])
    """
    if not isinstance(network, Network):
        kind = type(network).__name__
        raise TypeError(f"network must come from measure_links or load_network, not be a {kind}")
    if not 0 < model_bytes < math.inf:
        raise ValueError(f"model_bytes must be positive, not {model_bytes}")
    if not 0 < error < 1:
        raise ValueError(f"error must lie between 0 and 1, not {error}")
    timing = Timing(network, model_bytes)
    schedules = candidates(timing, error, fixed)
    times = {name: _seconds_to_error(each, timing, error) for name, each in schedules.items()}
    possible = [name for name in times if times[name] < math.inf]
    if not possible:
        raise ValueError("the links differ too much for any candidate to reach the mean")
    ranked = sorted(possible, key=times.__getitem__)
    usual = next(iter(schedules))
    name = usual if times[usual] <= _MARGIN * times[ranked[0]] else ranked[0]
    labels = [network.hosts[host] for host in network.host_of_rank]
    schedule = Schedule(schedules[name], name if name in FAMILIES else f"auto ({name})", labels)
    schedules = {each: schedules[each] for each in ranked}
    times = {each: times[each] for each in ranked}
    return Choice(name, schedule, schedules, times, network, model_bytes, error)


def _seconds_to_error(schedule: Schedule, timing: Timing, error: float) -> float:
    """Return the predicted time to the error, or infinity if the schedule uses a missing link."""
    times = [timing.seconds(each) for each in schedule]
    if math.inf in times or (rounds := rounds_to_error(schedule, error)) == math.inf:
        return math.inf
    periods, rest = divmod(int(rounds), len(times))
    return periods * sum(times) + sum(times[:rest])


def _format_bytes(nbytes: float) -> str:
    return f"{nbytes / 1e6:,.1f} MB" if nbytes >= 1e6 else f"{nbytes:,.0f} bytes"


def _first_few(names: list[str]) -> str:
    return ", ".join(names[:_MAX_NAMES]) + ", …" * (len(names) > _MAX_NAMES)
