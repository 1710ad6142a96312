"""Which rule, topology and options go together. What is known to diverge is refused at once."""

from typing import Any

from bluefog_lite.optim.compressors import Compressor
from bluefog_lite.optim.rules.adapt_then_combine import AdaptThenCombine
from bluefog_lite.optim.rules.adapt_with_combine import AdaptWithCombine
from bluefog_lite.optim.rules.async_push_sum import AsyncPushSum
from bluefog_lite.optim.rules.base import UpdateRule
from bluefog_lite.optim.rules.decentlam import DecentLaM
from bluefog_lite.optim.rules.exact_diffusion import ExactDiffusion
from bluefog_lite.optim.rules.gradient_allreduce import GradientAllreduce
from bluefog_lite.optim.rules.gradient_tracking import GradientTracking
from bluefog_lite.optim.rules.outer import MakeOptimizer, Outer
from bluefog_lite.optim.rules.push_diging import PushDIGing
from bluefog_lite.optim.rules.push_sum import PushSum
from bluefog_lite.optim.rules.quasi_global_momentum import QuasiGlobalMomentum
from bluefog_lite.topology import Schedule, weighted
from bluefog_lite.topology.analysis import is_doubly_stochastic, is_symmetric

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


class _Choco(AdaptThenCombine):
    default_topology = "hypercube"
    needs = "fixed and symmetric"
    remembers_parameters = True
    _has_independent_state = False


class _HalfWidthWith(AdaptWithCombine):
    needs = "doubly stochastic"


class _HalfWidthThen(AdaptThenCombine):
    needs = "doubly stochastic"


def choose_rule(
    algorithm: str | UpdateRule, outer: MakeOptimizer | None, options: dict[str, Any]
) -> tuple[UpdateRule, str]:
    """With its name for messages. `options` are those that are not at their defaults."""
    if isinstance(algorithm, UpdateRule):
        rule, title = algorithm, type(algorithm).__name__
    elif not isinstance(algorithm, str):
        raise TypeError(f"algorithm must be a name or an instance of UpdateRule, not {algorithm!r}")
    elif algorithm not in RULES:
        raise ValueError(f"algorithm must be one of {', '.join(RULES)}, not {algorithm!r}")
    else:
        rule, title = RULES[algorithm](), algorithm
    is_plain = type(rule) in (AdaptWithCombine, AdaptThenCombine)
    if outer is not None and not is_plain:
        raise ValueError(f"{title} takes no outer_optimizer: leave algorithm at its default")
    if outer is not None:
        rule, title = Outer(outer), "an outer_optimizer"
    if rule.averages_gradients and options:
        raise ValueError(
            f"{title} is over all ranks in every step, so it takes no {' or '.join(options)}. "
            'For local SGD, use algorithm="atc" with topology="full".'
        )
    for option in options.keys() & rule.refuses:
        raise ValueError(
            f'{title} cannot be used with {option}. Leave that out, or use it with plain "awc".'
        )
    if "compression" in options and "hierarchical" in options:
        raise ValueError("compression cannot be used with hierarchical: either works alone")
    if is_plain and isinstance(options.get("compression"), Compressor):
        return _Choco(), "this compression"
    if is_plain and "compression" in options:
        return _HalfWidthWith() if rule.overlaps else _HalfWidthThen(), "this compression"
    return rule, title


def suited(rule: UpdateRule, title: str, schedule: Schedule) -> Schedule:
    """The schedule as the rule needs it."""
    if rule.needs == "column stochastic":
        if not schedule.is_connected():
            raise ValueError(f'{title} needs a strongly connected graph, such as "directed_ring"')
        has_loops = all(each.weights(rank)[0] > 0 for each in schedule for rank in range(each.size))
        is_ready = schedule.keeps_mean() and has_loops
        return schedule if is_ready else weighted(schedule, "column_stochastic")
    fault = None
    if rule.needs != "any" and not is_doubly_stochastic(schedule):
        fault = "has weights that do not sum to 1 both ways"
    elif rule.needs == "fixed and symmetric" and len(schedule) > 1:
        fault = "changes from round to round"
    elif rule.needs == "fixed and symmetric" and not is_symmetric(schedule):
        fault = "is directed"
    if fault is not None:
        raise ValueError(
            f"{title} needs a {rule.needs} W, but {schedule.name or 'this topology'} {fault}. Use "
            f'topology="{rule.default_topology}", or bf.topology.weighted(graph) for an undirected '
            'graph of your own. algorithm="push_diging" takes any connected graph.'
        )
    return schedule
