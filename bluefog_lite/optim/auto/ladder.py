"""The ladder of settings for `compression="auto"`, and the choice of a rung from measurements.

Each rung waits less for the links than the one before it, and needs more steps to reach a loss. The
best rung has the least product of its steps and the time of one step. That is the first rung whose
traffic hides behind the computation, or one before it whose traffic almost hides.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

_HIDING_SHARE = 0.6  # Of the backward pass. Nothing travels until the first bucket is complete.
_USABLE_SHARE = 0.85  # Of the bandwidth, since a link pauses between messages.
_OWN_LATENCY = 0.001  # So much is the processors' own work, which no rung can hide.
_LAST_BUCKET = 0.2  # This share of the gradients travels after the backward pass in any case.


class Rung(NamedTuple):
    """One setting of the ladder.

    Attributes:
        options: Those of `DistributedOptimizer`. Checkpoints hold them, so they are plain data, and
            "outer_optimizer" has the arguments of SGD.
        extra_steps: How many more steps than DDP it needs on 8 ranks, as a share.
        growth: The power of the number of ranks with which that share grows.
    """

    options: dict[str, Any]
    extra_steps: float
    growth: float = 0.0

    @property
    def averages_gradients(self) -> bool:
        return "algorithm" in self.options

    @property
    def is_low_rank(self) -> bool:
        return str(self.options["compression"]).startswith("lowrank")

    def extra_steps_on(self, ranks: int) -> float:
        return float(self.extra_steps * (ranks / 8) ** self.growth)


def _means(compression: str | None) -> dict[str, Any]:
    return {"algorithm": "gradient_allreduce", "compression": compression}


def _outer(compression: str, local_steps: int, fragments: int, delay: int) -> dict[str, Any]:
    outer = {"lr": 0.7, "momentum": 0.6, "nesterov": True}
    timing = {"local_steps": local_steps, "fragments": fragments, "delay": delay}
    return {"compression": compression, "topology": "full", "outer_optimizer": outer, **timing}


# The extra steps are those of the transformer of benchmarks/time_to_loss.py with AdamW. Those of
# the other fractions than 0.04, the longer delays and periods, and the growths are estimates.
LADDER = [
    Rung(_means(None), 0.0),
    Rung(_means("8bit"), 0.01),
    Rung(_means("4bit"), 0.02),
    Rung(_means("2bit"), 0.06),
    Rung({"compression": None}, 0.3, growth=0.8),
    Rung({"compression": "1bit", "topology": "full"}, 0.31, growth=0.7),
    Rung({"compression": "lowrank:0.08"}, 0.32, growth=0.7),
    Rung({"compression": "lowrank:0.06"}, 0.38, growth=0.7),
    Rung({"compression": "1bit"}, 0.39, growth=0.8),
    Rung({"compression": "lowrank:0.04"}, 0.47, growth=0.7),
    Rung({"compression": "lowrank:0.03"}, 0.58, growth=0.65),
    Rung({"compression": "lowrank:0.1", "local_steps": 2, "fragments": 2, "delay": 1}, 0.72, 0.6),
    Rung({"compression": "lowrank:0.02"}, 0.8, growth=0.6),
    Rung({"compression": "lowrank:0.015"}, 0.95, growth=0.55),
    Rung({"compression": "1bit", "delay": 1, "local_steps": 2}, 1.0, growth=0.7),
    Rung(_outer("2bit", local_steps=10, fragments=10, delay=2), 1.03, growth=0.5),
    Rung({"compression": "lowrank:0.01"}, 1.2, growth=0.5),
    Rung(_outer("1bit", local_steps=10, fragments=10, delay=2), 1.3, growth=0.5),
    Rung({"compression": "1bit", "delay": 2, "local_steps": 3}, 1.5, growth=0.7),
    Rung(_outer("1bit", local_steps=30, fragments=10, delay=6), 2.3, growth=0.5),
    Rung(_outer("1bit", local_steps=100, fragments=10, delay=20), 4.0, growth=0.5),
]

TRIALS = [_means("2bit"), {"compression": "1bit"}]
"""The steps that are timed use the first of these that is allowed, since the links may be slow."""


class Measurements(NamedTuple):
    """The figures of the slowest rank. Times are in seconds, and leave out the waits.

    Attributes:
        step: The computation of one step.
        backward: One backward pass.
        passes: How many backward passes of a step are outside `no_sync`.
        bandwidth: The bytes per second that a rank sends while all ranks do.
        latency: The time of a small message, one way.
        trips: How many such times a large message takes, apart from its bytes.
    """

    ranks: int
    step: float
    backward: float
    passes: int
    bandwidth: float
    latency: float
    trips: int


class Traffic(NamedTuple):
    """What a rung sends, once the user's options have been added to it.

    Attributes:
        nbytes: What a rank sends in one period.
        stages: The number of messages that must follow one another in an exchange.
        window: The number of steps that an exchange may take without a wait.
        work: The seconds of compressing in one period, which nothing overlaps.
    """

    nbytes: float
    stages: int
    period: int = 1
    window: int = 1
    fragments: int = 1
    work: float = 0.0


def seconds_of_waiting(rung: Rung, traffic: Traffic, measured: Measurements) -> float:
    """Estimate how long a step waits for the links and the codec, on average."""
    transfer = traffic.nbytes / (_USABLE_SHARE * measured.bandwidth)
    latency = traffic.stages * measured.trips * max(measured.latency - _OWN_LATENCY, 0.0)
    if rung.averages_gradients:
        in_the_open = max(transfer - _HIDING_SHARE * measured.backward, _LAST_BUCKET * transfer)
        return measured.passes * (latency + in_the_open)
    of_a_fragment = transfer / traffic.fragments + latency - traffic.window * measured.step
    of_the_link = transfer - traffic.period * measured.step
    waits = max(traffic.fragments * of_a_fragment, of_the_link, 0.0)
    return (waits + traffic.work) / traffic.period


def choose(candidates: Sequence[tuple[Rung, Traffic]], measured: Measurements) -> int:
    """Return the index of the candidate that is expected to reach a loss soonest."""

    def time_to_a_loss(index: int) -> float:
        rung, traffic = candidates[index]
        steps = 1 + rung.extra_steps_on(measured.ranks)
        return steps * (measured.step + seconds_of_waiting(rung, traffic, measured))

    return min(range(len(candidates)), key=time_to_a_loss)
