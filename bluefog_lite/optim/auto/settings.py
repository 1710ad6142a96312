"""Adds the user's options to each rung of the ladder, and keeps the rungs that they allow."""

import contextlib
from collections.abc import Callable
from functools import partial
from statistics import fmean
from typing import Any

import torch

from bluefog_lite.optim.auto.ladder import LADDER, TRIALS, Rung, Traffic
from bluefog_lite.optim.matrices import MatrixChooser
from bluefog_lite.optim.plan import Plan

Options = dict[str, Any]
Setup = tuple[Plan, MatrixChooser]


class Settings:
    """The settings among which `compression="auto"` may choose.

    Args:
        set_up: Returns the setup for some options, and the user's for the rest, or refuses them.
        stated: The options that the user has passed, of those that a rung may have.
        has_full_rank: Whether the optimizer spreads its updates over all directions, as Muon does.

    Attributes:
        allowed: The rungs that go with the user's options, each with its setup.
        trial: The options for the steps that are timed.
    """

    def __init__(
        self, set_up: Callable[[Options], Setup], stated: Options, has_full_rank: bool
    ) -> None:
        self._set_up, self.stated = set_up, stated
        self.allowed: list[tuple[Rung, Setup]] = []
        for rung in LADDER:
            if has_full_rank and rung.is_low_rank:
                continue
            if (setup := self.setup_of(rung.options)) is not None:
                self.allowed.append((rung, setup))
        options = [rung.options for rung, _ in self.allowed]
        self.trial = next((each for each in TRIALS if each in options), options[0])

    def setup_of(self, options: Options) -> Setup | None:
        """Return a new setup for a rung's options, or None if the user's rule them out."""
        if "algorithm" in options and "topology" in self.stated:  # A mean would ignore it.
            return None
        own = {name: value for name, value in options.items() if name not in self.stated}
        if "outer_optimizer" in own:
            own["outer_optimizer"] = partial(torch.optim.SGD, **own["outer_optimizer"])
        with contextlib.suppress(ValueError):
            plan, chooser = self._set_up(own)
            chooser.topology()  # This raises if the topology does not suit the plan.
            # A delay lengthens a period that is too short for it.
            period = self.stated.get("local_steps", plan.period)
            keeps_period = "delay" not in own or plan.period == period
            if keeps_period and plan.rule.averages_gradients == ("algorithm" in options):
                return plan, chooser
        return None

    def describe(self, options: Options) -> str:
        """Return those of a rung's options that take effect, as a call would have them."""
        options = {"algorithm": "awc"} | options
        own = ((name, value) for name, value in options.items() if name not in self.stated)
        return ", ".join(f"{name}={_as_argument(value)}" for name, value in own)


def _as_argument(value: Any) -> str:
    if isinstance(value, dict):
        return f"SGD({', '.join(f'{name}={each}' for name, each in value.items())})"
    return f'"{value}"' if isinstance(value, str) else str(value)


def message_bytes(plan: Plan, parameters: list[torch.Tensor]) -> int:
    if plan.gradient_bits:
        return sum(x.numel() for x in parameters) * plan.gradient_bits // 8
    return round(plan.codec.bytes_for(parameters))


def traffic_of(setup: Setup, message: int, ranks: int, machines: int) -> Traffic:
    """Estimate what a rank sends, if a message for the whole model has this many bytes."""
    plan, chooser = setup
    topology, bits = chooser.topology(), plan.gradient_bits or plan.codec.bits
    is_mean = plan.rule.averages_gradients
    # The ranks of a machine then share one message, and otherwise each sends its own.
    is_shared = machines > 1 and (plan.hierarchical or (is_mean and not bits))
    nodes = machines if is_shared else ranks
    if is_mean or (topology.is_full and (plan.outer_optimizer or bits)):
        messages, stages = 2 * (nodes - 1) / nodes, 2
    else:
        rounds = topology.schedule
        peers = (max(len(each.destinations(i)) for i in range(each.size)) for each in rounds)
        messages, stages = fmean(peers), 1
    window = plan.lag or int(plan.overlaps)
    return Traffic(messages * message * nodes / ranks, stages, plan.period, window, plan.fragments)
