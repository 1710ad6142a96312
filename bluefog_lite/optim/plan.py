"""Turns the options of `DistributedOptimizer` into a `Plan`, or refuses them with the reason.

Nothing here communicates or looks at the job. All other parts are built once, from the plan.
"""

import math
import numbers
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, get_args

from bluefog_lite.arguments import whole_number
from bluefog_lite.optim.gossip.codecs import choose_codec
from bluefog_lite.optim.gossip.offloading import Shelf
from bluefog_lite.optim.gossip.references import LinkReferences
from bluefog_lite.optim.gossip.round import Codec, Needs
from bluefog_lite.optim.outer import MakeOptimizer, check_outer
from bluefog_lite.optim.rules import UpdateRule
from bluefog_lite.optim.rules.basic import (
    AdaptThenCombine,
    AdaptWithCombine,
    AsyncPushSum,
    GradientAllreduce,
)
from bluefog_lite.optim.rules.corrected import ExactDiffusion, GradientTracking, PushDIGing, PushSum
from bluefog_lite.optim.rules.momentum import DecentLaM, QuasiGlobalMomentum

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

SHARDED, UNDER_DDP = "sharded model", "model in DistributedDataParallel"
MEASURED_GROUP = 'group= whose topology is "auto"'
_COARSE = "sparse or CHOCO compression"
_LOW_RANK = "lowrank compression"
_STATEFUL = "a rule that keeps a state"
_GRADIENT_BITS = {"2bit": 2, "4bit": 4, "8bit": 8, "int8": 8}
_NOT_FOR_GRADIENTS = 'compression other than "2bit", "4bit" and "8bit"'
_LAGGING = 'it would add up the errors of estimates that lag behind. Use compression="1bit"'

# Each row has something that is in use, what cannot go with it, and why.
REFUSALS: list[tuple[str, tuple[str, ...], str]] = [
    (
        "gradient_allreduce",
        ("topology", "local_steps", "delay", "fragments", "deadline", "outer_optimizer"),
        "its replicas stay identical only if every update has the mean of all gradients. For local "
        'SGD, use algorithm="atc" with topology="full"',
    ),
    (
        "gradient_allreduce",
        (_NOT_FOR_GRADIENTS,),
        "it carries no error over to the next step. So the error must be unbiased and smaller than "
        'the gradient, which rules out 1 bit and sparse forms. In place of 16 bits, use "8bit"',
    ),
    ("gradient_allreduce", (SHARDED,), "FSDP does that itself, with a two-dimensional mesh"),
    ("gradient_allreduce", (UNDER_DDP,), "DDP would overwrite the mean. Use only one of the two"),
    ("async_push_sum", ("hierarchical", "global_average_every"), "a mean would wait for all ranks"),
    ("async_push_sum", ("delay", "deadline"), "it never waits for a message"),
    ("async_push_sum", ("compression", "outer_optimizer"), "that needs the ranks' rounds to match"),
    ("async_push_sum", ("fragments",), "its one weight belongs to the whole model"),
    ("async_push_sum", (UNDER_DDP,), "each of DDP's ranks would mix at its own times"),
    ("exact_diffusion", ("global_average_every",), "its correction is stable only on a fixed W"),
    ("exact_diffusion", ("outer_optimizer",), "outer momentum makes its correction oscillate"),
    ("exact_diffusion", (_COARSE,), _LAGGING),
    ("decentlam", (_COARSE,), _LAGGING),
    ("gradient_tracking", ("deadline",), "a link that only one end uses spoils the tracked sum"),
    ("push_diging", ("deadline",), "a link that only one end uses spoils the tracked sum"),
    ("quasi_global_momentum", ("outer_optimizer",), "both momenta would amplify the same movement"),
    ("decentlam", ("outer_optimizer",), "both momenta would amplify the same movement"),
    ("decentlam", ("global_average_every",), "its momentum is stable only on a fixed W"),
    ("decentlam", ("delay", "fragments"), "its momentum is stable only if mixing acts at once"),
    ("a method for a fixed graph", ("deadline",), "leaving out a link changes W"),
    ("deadline", (_LOW_RANK,), "all ranks must follow the same directions in every round"),
    (_STATEFUL, (_LOW_RANK,), "its state counts on a mean that is kept exactly"),
    ("deadline", ("hierarchical",), "the mean of a machine needs all of its ranks"),
    ("deadline", (UNDER_DDP,), "each of DDP's ranks would mix at its own times"),
    ("gradient_allreduce", ("extra_steps",), "every update needs the gradients of all ranks"),
    ("async_push_sum", ("extra_steps",), "it never waits for a message"),
    (_STATEFUL, ("extra_steps",), "its state counts on equally many updates on all ranks"),
    ("extra_steps", ("hierarchical",), "the mean of a machine needs all of its ranks at once"),
    (f"a {SHARDED}", ("extra_steps",), "each of its ranks would mix at its own times"),
    (f"a {UNDER_DDP}", ("extra_steps",), "each of DDP's ranks would mix at its own times"),
    (
        f"a {UNDER_DDP}",
        (MEASURED_GROUP,),
        'DDP\'s ranks could choose different ones. Leave out group=, and pass topology="auto"',
    ),
]

_STATELESS = (AdaptWithCombine, AdaptThenCombine, GradientAllreduce, AsyncPushSum)
_WHEN_BALANCED: dict[type, type] = {PushSum: AdaptThenCombine, PushDIGing: GradientTracking}
_DEFAULT_TOPOLOGIES = {"symmetric": "base2", "fixed and symmetric": "hypercube", "full": "full"}
_MOST_FRAGMENTS = 1024


@dataclass(frozen=True)
class Plan:
    """What an optimizer does. The fields that are not listed are its options.

    Attributes:
        period: The number of steps from one snapshot of a fragment to the next.
        lag: The number of steps from a snapshot to its change, which is at most `period`.
        gradient_bits: The bits for each value of a mean of gradients, or 0 if that is exact.
        needs: What the rule, the codec and the options together require of W.
        demander: Which of those requires it, for error messages.
    """

    rule: UpdateRule
    codec: Codec
    period: int = 1
    lag: int = 0
    fragments: int = 1
    outer_optimizer: MakeOptimizer | None = None
    hierarchical: bool = False
    global_average_every: int | None = None
    deadline: float | None = None
    extra_steps: int = 0
    broadcast: bool = False
    gain: bool = False
    drift_correction: bool = False
    repairs_nonfinite: bool = True
    measures_distance: bool = False
    gradient_bits: int = 0
    needs: Needs = "any"
    demander: str = ""

    @property
    def is_buffered(self) -> bool:
        """Whether a mix first leaves its change in a buffer, and not in the tensors themselves."""
        return bool(self.lag or self.fragments > 1 or self.outer_optimizer)

    @property
    def overlaps(self) -> bool:
        """Whether a training pass starts the exchange that its step finishes."""
        is_choco = self.codec.needs == "fixed and symmetric"
        return self.rule.overlaps and not (self.is_buffered or is_choco)

    @property
    def is_stateless(self) -> bool:
        """Whether the rule is known to keep no state and never to read the gradients."""
        return type(self.rule) in _STATELESS

    @property
    def survives_a_broken_step(self) -> bool:
        """Whether each rank's state stays valid whatever happens to the other ranks' state."""
        is_choco = self.codec.needs == "fixed and symmetric"
        return self.is_stateless and not (self.lag or self.fragments > 1 or is_choco)

    @property
    def remembers_parameters(self) -> bool:
        return self.rule.remembers_parameters or self.codec.has_state or self.is_buffered

    @property
    def default_topology(self) -> str:
        is_the_rules = self.needs == self.rule.needs or self.needs not in _DEFAULT_TOPOLOGIES
        return self.rule.default_topology if is_the_rules else _DEFAULT_TOPOLOGIES[self.needs]

    def facts(self) -> list[str]:
        """Return the settings that must be the same on all ranks."""
        return [
            f"the algorithm {type(self.rule).__name__}",
            f"hierarchical={self.hierarchical}, local_steps={self.period}",
            f"global_average_every={self.global_average_every}, deadline={self.deadline}",
            f"changes that come {self.lag} steps late, fragments={self.fragments}",
            f"extra_steps={self.extra_steps}",
            f"outer_optimizer={self.outer_optimizer is not None}, broadcast={self.broadcast}",
            f"gain={self.gain}, drift_correction={self.drift_correction}",
            f"on_nonfinite={'repair' if self.repairs_nonfinite else 'warn'}",
            f"compression={None if self.codec.is_exact else self.codec.describe()}",
            f"compression of gradients to {self.gradient_bits or 'all their'} bits",
        ]


def make_plan(
    algorithm: Any,
    circumstances: Collection[str],
    *,
    hierarchical: Any,
    local_steps: Any,
    global_average_every: Any,
    broadcast: Any,
    outer_optimizer: Any,
    compression: Any,
    delay: Any,
    fragments: Any,
    on_nonfinite: Any,
    deadline: Any,
    extra_steps: Any,
    gain: Any,
    drift_correction: Any,
    offload_references: Any,
) -> Plan:
    """Check the options. `circumstances` has the other words of `REFUSALS` that apply."""
    if on_nonfinite not in ("warn", "repair"):
        raise ValueError(f'on_nonfinite must be "warn" or "repair", not {on_nonfinite!r}')
    if global_average_every is not None:
        global_average_every = whole_number("global_average_every", global_average_every, 1)
    local_steps, delay = (
        whole_number("local_steps", local_steps, 1),
        whole_number("delay", delay, 0),
    )
    extra_steps = whole_number("extra_steps", extra_steps, 0)
    if (fragments := whole_number("fragments", fragments, 1)) > _MOST_FRAGMENTS:
        raise ValueError(f"fragments must be at most {_MOST_FRAGMENTS}, not {fragments}")
    is_number = isinstance(deadline, numbers.Real)
    if deadline is not None and not (is_number and 0 < float(deadline) < math.inf):
        raise ValueError(f"deadline must be a positive number of seconds, not {deadline!r}")
    if outer_optimizer is not None:
        check_outer(outer_optimizer)
    rule, title = _rule_and_title(algorithm)
    gradient_bits = 0
    if rule.averages_gradients and isinstance(compression, str) and compression in _GRADIENT_BITS:
        gradient_bits, compression = _GRADIENT_BITS[compression], None
    # The other rules add up the changes of the rounds, and rely on their sum being zero.
    codec = choose_codec(compression, type(rule) in _STATELESS)
    if offload_references and isinstance(codec, LinkReferences):
        codec.shelf = Shelf(offloads=True)
    is_used = {
        "hierarchical": hierarchical,
        "local_steps": local_steps > 1,
        "global_average_every": global_average_every,
        "compression": gradient_bits or not codec.is_exact,
        _NOT_FOR_GRADIENTS: not codec.is_exact,
        _LOW_RANK: codec.needs == "full",
        _COARSE: codec.has_state and codec.bits < 1 and codec.needs != "full",
        "delay": delay,
        "fragments": fragments > 1,
        "outer_optimizer": outer_optimizer,
        "deadline": deadline,
        "extra_steps": extra_steps,
    }
    used = {*circumstances, *filter(is_used.get, is_used)}
    _check_refusals(rule, title, codec, used)

    demands: dict[str, Needs] = {title: rule.needs, "this compression": codec.needs}
    demands["a deadline"] = "symmetric" if deadline else "any"
    if rule.needs == "column stochastic" and (outer_optimizer or fragments > 1):
        demands[f"with these options, {title}"] = "doubly stochastic"
    demander, needs = max(demands.items(), key=lambda each: get_args(Needs).index(each[1]))
    if needs != "column stochastic" and type(rule) in _WHEN_BALANCED:
        rule = _WHEN_BALANCED[type(rule)]()
    is_hidden = rule.overlaps and not (outer_optimizer or codec.needs == "fixed and symmetric")
    if extra_steps and not is_hidden:  # Extra steps need an exchange that runs beside them.
        delay = max(delay, 1)
    period, lag = _timing(rule, local_steps, delay, fragments, outer_optimizer is not None)
    starts_late = lag or outer_optimizer or codec.needs == "fixed and symmetric"
    if type(rule) is AdaptWithCombine and starts_late:
        rule = AdaptThenCombine()  # Its snapshot after one update is the other's before the next.
    return Plan(
        rule,
        codec,
        period,
        lag,
        fragments,
        outer_optimizer,
        bool(hierarchical),
        global_average_every,
        None if deadline is None else float(deadline),
        extra_steps,
        bool(broadcast),
        gain=bool(gain) and not (rule.averages_gradients or isinstance(rule, AsyncPushSum)),
        # A deadline lets ranks lose steps and links, so their corrections would not sum to zero.
        drift_correction=bool(drift_correction) and rule.takes_drift_correction and not deadline,
        repairs_nonfinite=on_nonfinite == "repair",
        measures_distance=not isinstance(rule, AsyncPushSum),
        gradient_bits=gradient_bits,
        needs=needs,
        demander=demander,
    )


def _rule_and_title(algorithm: Any) -> tuple[UpdateRule, str]:
    if isinstance(algorithm, UpdateRule):
        return algorithm, type(algorithm).__name__
    if not isinstance(algorithm, str):
        raise TypeError(f"algorithm must be a name or an instance of UpdateRule, not {algorithm!r}")
    if algorithm not in RULES:
        raise ValueError(f"algorithm must be one of {', '.join(RULES)}, not {algorithm!r}")
    return RULES[algorithm](), algorithm


def _check_refusals(rule: UpdateRule, title: str, codec: Codec, used: set[str]) -> None:
    subjects = {name: title for name, kind in RULES.items() if isinstance(rule, kind)}
    subjects |= {"gradient_allreduce": title} if rule.averages_gradients else {}
    subjects |= {name: f"a {name}" for name in used} | {f"a {name}": f"a {name}" for name in used}
    subjects |= {"extra_steps": "extra_steps"} if "extra_steps" in used else {}
    subjects |= {} if type(rule) in _STATELESS else {_STATEFUL: title}
    for name, part in [(title, rule), ("this compression", codec)]:
        if part.needs == "fixed and symmetric":  # type: ignore[attr-defined]
            subjects["a method for a fixed graph"] = name
    refused = [*rule.refuses, *(("delay", "fragments") if "local_steps" in rule.refuses else ())]
    rows = [
        (subjects[each], others, reason) for each, others, reason in REFUSALS if each in subjects
    ]
    for subject, others, reason in [*rows, (title, refused, "its attribute `refuses` says so")]:
        if found := [each for each in others if each in used]:
            raise ValueError(f"{subject} takes no {' or '.join(found)}, because {reason}.")


def _timing(
    rule: UpdateRule, local_steps: int, delay: int, fragments: int, has_outer: bool
) -> tuple[int, int]:
    """Return the period and the lag.

    A fragment has at most one exchange in flight. Several would each correct the same difference,
    which diverges. So the period is at least the lag.
    """
    is_early = rule.overlaps and not has_outer and (delay > 0 or fragments > 1)
    lag = delay + is_early  # Adapt-with-combine already takes its snapshot a step early.
    # Any other rule may use `pull`, and add that change only after the step's own snapshot.
    least = lag if type(rule) in _STATELESS else lag + 1
    if local_steps < least and (local_steps > 1 or has_outer):
        raise ValueError(
            f"with {delay=}, local_steps must be at least {least}, not {local_steps}, because an "
            "exchange must be applied before the next one starts"
        )
    return max(local_steps, least), lag
