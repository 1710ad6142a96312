"""Decides which rules, codecs and options of `DistributedOptimizer` go together.

A combination that is known to diverge is refused when the optimizer is made. A rule is *plain* if
it only mixes the parameters, with or without an outer optimizer, and so works with every option.
"""

import math
import numbers
from typing import Any

from bluefog_lite.engine.task import Deadline
from bluefog_lite.group.group import Group
from bluefog_lite.group.topology import Topology, TopologyLike
from bluefog_lite.optim.gossip_round import Codec
from bluefog_lite.optim.rules import UpdateRule
from bluefog_lite.optim.rules.basic import (
    AdaptThenCombine,
    AdaptWithCombine,
    AsyncPushSum,
    GradientAllreduce,
)
from bluefog_lite.optim.rules.corrected import ExactDiffusion, GradientTracking, PushDIGing, PushSum
from bluefog_lite.optim.rules.momentum import DecentLaM, QuasiGlobalMomentum
from bluefog_lite.optim.rules.outer import MakeOptimizer
from bluefog_lite.optim.rules.streaming import Streaming

RULES: dict[str, type[UpdateRule]] = {
    "awc": AdaptWithCombine,
    "atc": AdaptThenCombine,
    "gradient_allreduce": GradientAllreduce,
    "async_push_sum": AsyncPushSum,
    "exact_diffusion": ExactDiffusion,
    "gradient_tracking": GradientTracking,
    "push_sum": PushSum,
    "push_diging": PushDIGing,
    "quasi_global_momentum": QuasiGlobalMomentum,
    "decentlam": DecentLaM,
}
"""The names that `algorithm` accepts."""

_BASIC = (AdaptWithCombine, AdaptThenCombine)
_MOST_FRAGMENTS = 1024


def is_plain(rule: UpdateRule) -> bool:
    return type(rule) in (*_BASIC, Streaming)


def choose_rule(
    algorithm: Any, outer: MakeOptimizer | None, options: list[str]
) -> tuple[UpdateRule, str]:
    """Return the rule, and its name for messages. `options` names the options that are in use."""
    if isinstance(algorithm, UpdateRule):
        rule, title = algorithm, type(algorithm).__name__
    elif not isinstance(algorithm, str):
        raise TypeError(f"algorithm must be a name or an instance of UpdateRule, not {algorithm!r}")
    elif algorithm not in RULES:
        raise ValueError(f"algorithm must be one of {', '.join(RULES)}, not {algorithm!r}")
    else:
        rule, title = RULES[algorithm](), algorithm
    is_basic = type(rule) in _BASIC
    if outer is not None and not is_basic:
        raise ValueError(f"{title} takes no outer_optimizer: leave algorithm at its default")
    if outer is not None:
        return AdaptThenCombine(), "an outer_optimizer"
    if rule.averages_gradients and options:
        raise ValueError(
            f"{title} is over all ranks in every step, so it takes no {' or '.join(options)}. "
            'For local SGD, use algorithm="atc" with topology="full".'
        )
    refused = (*rule.refuses, *(() if is_basic else ("delay", "fragments")))
    for option in set(options).intersection(refused):
        raise ValueError(
            f'{title} cannot be used with {option}. Leave that out, or use it with plain "awc".'
        )
    return rule, title


def streaming_rule(
    rule: UpdateRule, outer: MakeOptimizer | None, local_steps: int, delay: int, fragments: int
) -> Streaming:
    """Return the form of a plain rule or of an outer optimizer whose exchanges outlast a step."""
    if fragments > _MOST_FRAGMENTS:
        raise ValueError(f"fragments must be at most {_MOST_FRAGMENTS}, not {fragments}")
    steps = delay + rule.overlaps  # Adapt-with-combine already takes its snapshot a step early.
    if local_steps < steps and (local_steps > 1 or outer is not None):
        raise ValueError(
            f"with {delay=}, local_steps must be at least {steps}, not {local_steps}, because an "
            "exchange must be applied before the next one starts"
        )
    return Streaming(max(local_steps, steps), steps, fragments, outer)


def checked_deadline(seconds: Any, rule: UpdateRule, codec: Codec, hierarchical: bool) -> Deadline:
    if not isinstance(seconds, numbers.Real) or not 0 < float(seconds) < math.inf:
        raise ValueError(f"deadline must be a positive number of seconds, not {seconds!r}")
    if hierarchical:
        raise ValueError("a deadline takes no hierarchical, whose mean needs all of a machine")
    if not is_plain(rule) or (codec.has_state and not codec.repairs_state):
        raise ValueError(
            "this algorithm or compression is right only if no round leaves out a link, so it "
            'takes no deadline. Use "awc" or "atc", and compression="1bit" or none.'
        )
    return Deadline(float(seconds))


def rule_for_codec(rule: UpdateRule, codec: Codec) -> UpdateRule:
    """Return a rule that requires nothing itself, with the requirements of the codec."""
    if not isinstance(rule, Streaming):
        rule = AdaptWithCombine() if rule.overlaps and codec.overlaps else AdaptThenCombine()
        rule.remembers_parameters = codec.has_state
        rule._has_independent_state = codec.repairs_state or not codec.has_state
    elif codec.has_state:
        rule._has_independent_state = False
    rule.needs, rule.default_topology = codec.needs, codec.default_topology
    return rule


def advice_for_slow_links(group: Group, codec: Codec, options: list[str]) -> str:
    """Name the next option to try, if a plain rule with these options mostly waits."""
    if not codec.repairs_state:
        return 'compression="1bit" on a symmetric topology, which sends 27 times fewer bytes'
    if not {"hierarchical", "deadline"}.intersection(options) and len(group.view.local) > 1:
        return "hierarchical=True, with which each value leaves a machine only once"
    if "delay" not in options:
        return "delay=2, which trains on during an exchange. Any local_steps must exceed it"
    return "a larger delay, with local_steps to match, or a larger batch"


def asked_topology(group: Group, topology: TopologyLike, hierarchical: bool) -> Topology | None:
    """Return the topology that the script has passed or set, if any."""
    if topology is not None:
        return group.make_topology(topology, False, hierarchical)
    given = group.machine_topology if hierarchical else group.topology
    return given if given.is_chosen else None
