"""The pipeline, which runs the update rule, and decides when each of its mixes starts and ends.

Every `period` steps, a mix takes a snapshot S, and `lag` steps later it adds (W − I)S. There are
two ways to do that, and every pending exchange of either kind is in one dict.

- A *direct* mix changes the tensors themselves, within one step. Under adapt-with-combine, the
  training pass before that step starts it early.
- A *buffered* mix serves a delay, fragments and an outer optimizer. It leaves (W − I)S in a buffer,
  which is added in the step that is due. A checkpoint can therefore finish the exchange early, and
  the tensors still change in the same step and by the same bits.
"""

import copy
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from bluefog_lite.optim.clock import Clock
from bluefog_lite.optim.corrections.stage import Corrections
from bluefog_lite.optim.fragments import Entry, assign_fragments, divide
from bluefog_lite.optim.gossip.exchange import Gossip, PendingMix
from bluefog_lite.optim.gossip.references import LinkReferences
from bluefog_lite.optim.outer import OuterOptimizer, stable_share
from bluefog_lite.optim.plan import Plan
from bluefog_lite.optim.rules.step import Step, Tensors, buffers_in
from bluefog_lite.replica.inner import Closure, InnerOptimizer

_MODEL = ""  # The part for a step's first direct mix, which a training pass may start.
_STEPS_BETWEEN_MIXES_OF_Z = 16


class Pipeline:
    """Runs one optimizer's steps.

    Attributes:
        rule_state: The rule's own state.
        is_in_step: Whether a step is running. The passes of its closure must start nothing.
        _state: For buffered mixes, the "changes" and the "anchors" by their keys, the "fragment of"
            each position, each part's "outer" state, and the step and keys that are "due" for it.
        _pending: The exchanges that have started, by part.
    """

    is_in_step = False

    def __init__(self, plan: Plan, clock: Clock, gossip: Gossip, inner: InnerOptimizer) -> None:
        self.gossip, self._plan, self._clock, self._inner = gossip, plan, clock, inner
        self.rule_state: dict[str, Any] = {}
        self.corrections = Corrections(plan, clock, gossip, inner)
        self._state: dict[str, dict[Any, Any]] = defaultdict(dict)
        self._pending: dict[str, PendingMix] = {}
        self._outers: dict[str, OuterOptimizer] = {}
        self._is_buffered, self._overlaps = plan.is_buffered, plan.overlaps
        plan.codec.period = plan.period

    @property
    def early(self) -> PendingMix | None:
        """The mix that a training pass has started, until its step is over."""
        return None if self._is_buffered else self._pending.get(_MODEL)

    def start_early(self, parameters: list[torch.Tensor]) -> None:
        self._show_initial_values(parameters)
        mix = self.gossip.start(parameters, self._clock.rounds, measured=len(parameters))
        self.corrections.add_statistics(mix, parameters, self._clock.rounds)
        if mix.buckets:
            self._pending[_MODEL] = mix

    def finish_early(self, parameters: list[torch.Tensor], is_stale: bool) -> None:
        """Finish the early mix outside a step, after starting it if necessary."""
        if self.early is None:
            self.start_early(parameters)
        mix = self._pending.pop(_MODEL, PendingMix())
        mix.is_stale |= is_stale
        with self._inner.copies.following():
            mix.wait()

    def run_step(
        self,
        parameters: list[torch.Tensor],
        is_due: bool,
        update: Closure | None,
        has_closure: bool,
        errors: list[Exception],
    ) -> Any:
        """Run the rule, and return the loss. The arguments are the fields of `Step`."""
        inner, period = self._inner, self._clock.period
        state = self.rule_state
        step = Step(parameters, state, is_due, period, inner, self, update, has_closure, errors)
        self._parameters, self._is_due, self._errors = parameters, is_due, errors
        self._calls, self._has_combined = int(self._overlaps), False
        try:
            self.is_in_step = True
            with torch.no_grad(), inner.copies.following():
                if parameters:
                    self._prepare(parameters)
                    self._plan.rule.step(step)
                    if update is None:
                        self.corrections.skip_update(parameters)
                else:
                    step.adapt()
                step._finish_deferred()
            if self._overlaps and self.early is not None and not self._has_combined:
                raise RuntimeError(
                    "an update rule that `overlaps` must call `combine` in every step"
                )
            for mix in () if self._is_buffered else self._pending.values():
                mix.wait()
        except BaseException:
            for mix in () if self._is_buffered else self._pending.values():
                mix.cancel()
            raise
        finally:
            self.is_in_step, self._errors = False, []
            if not self._is_buffered:
                self._pending.clear()
        return step._loss

    def would_wait(self) -> bool:
        """Return whether the next step needs an exchange that has not ended yet."""
        now, parts = self._clock.steps + 1, [_MODEL]
        if self._is_buffered:
            parts = [part for part, (step, _) in self._state["due"].items() if step <= now]
        return not all(self._pending[part].is_ready() for part in parts if part in self._pending)

    def update_only(
        self,
        parameters: list[torch.Tensor],
        update: Closure | None,
        has_closure: bool,
        errors: list[Exception],
    ) -> Any:
        """Take the inner optimizer's step without the rule, and return the loss."""
        step = Step(parameters, {}, False, 1, self._inner, self, update, has_closure, errors)
        try:
            self.is_in_step = True
            with torch.no_grad(), self._inner.copies.following():
                step.adapt()
        finally:
            self.is_in_step = False
        return step._loss

    def _prepare(self, parameters: list[torch.Tensor]) -> None:
        if self._plan.outer_optimizer is not None:
            flags = self.gossip.replaced.take("anchor", parameters)
            for x, anchor in compress(
                zip(parameters, self._anchors(parameters), strict=True), flags
            ):
                anchor.copy_(x)
        if self._overlaps and self._is_due and self.early is None:  # No forward hook has fired.
            self.start_early(parameters)
        else:
            self._show_initial_values(parameters)

    def _show_initial_values(self, parameters: list[torch.Tensor]) -> None:
        """Let the codec start from values that all ranks may have, before a step changes them."""
        codec = self._plan.codec
        if isinstance(codec, LinkReferences):  # It finds out by itself whether they are equal.
            if self.gossip.state or self._state["due"]:
                return
        elif self._clock.steps or not (self._plan.broadcast and codec.has_state):
            return
        if not self._is_buffered:
            return self.gossip.begin(parameters)
        for number, entries in enumerate(self._fragments(0, parameters, parameters)):
            self.gossip.begin(self._snapshots(entries), _part(number, 0))

    def take_replaced(self, parameters: Tensors) -> list[bool]:
        if not self._plan.rule.remembers_parameters:
            raise TypeError("set remembers_parameters = True in a rule that uses step.replaced")
        return self.gossip.replaced.take("rule", parameters)

    def start_mix(self, tensors: Tensors | None, into: Tensors | None = None) -> Callable[[], None]:
        """Start adding (W − I)T to the tensors T, or `into` others. None stands for `combine`."""
        if tensors is None and self._overlaps and not self._has_combined:
            self._has_combined = True
            if self.early is None:
                return PendingMix().finish
            return self._finisher(self.early, self._parameters)
        tensors = self._parameters if tensors is None else tensors
        call, self._calls = self._calls, self._calls + 1
        if into is not None and self._plan.outer_optimizer is not None:
            raise ValueError("`pull` takes no outer_optimizer, whose anchors follow only `mix_`")
        if self._is_buffered:
            return partial(self._mix_in_buffers, call, tensors, into)
        if not (self._is_due and tensors):
            return PendingMix().finish
        if into is not None:
            torch._foreach_copy_(list(into), list(tensors))
        part, measured = (f"mix {call}", 0) if call else (_MODEL, len(self._parameters))
        originals, round = into and tensors, self._clock.rounds
        mix = self.gossip.start(into or tensors, round, part, originals, measured, bool(into))
        self._pending[part] = mix
        if call:
            return mix.finish
        self.corrections.add_statistics(mix, self._parameters, round)
        return self._finisher(mix, into or tensors)

    def _finisher(self, mix: PendingMix, tensors: Tensors) -> Callable[[], None]:
        """Return the function that finishes a step's first direct mix."""
        if self.corrections.gamma and tensors[0] is self._parameters[0]:
            return partial(self.corrections.learn_while_finishing, self._parameters, mix)
        return mix.finish

    def _mix_in_buffers(self, call: int, tensors: Tensors, into: Tensors | None) -> None:
        """Apply the changes that are due, and start the fragments whose turn it is."""
        plan, now, due = self._plan, self._clock.steps + 1, self._state["due"]
        parts = [_part(number, call) for number in range(plan.fragments)]
        ending = [number for number, part in enumerate(parts) if due.get(part, [now + 1])[0] <= now]
        # The fragments' turns are spread over the period, with the last one at its end.
        turns = (-(-(number + 1) * plan.period // plan.fragments) for number in range(len(parts)))
        rounds = [divmod(now - turn, plan.period) for turn in turns]
        starting = {number: round for number, (round, phase) in enumerate(rounds) if phase == 0}
        if not (ending or starting):
            return
        fragments = self._fragments(call, tensors, into or tensors)
        for number in ending:
            self._apply(parts[number], fragments[number])
        for number, round in starting.items():
            if entries := fragments[number]:
                self._start(parts[number], round, entries, call, is_precise=into is not None)
                if call == 0 and not any(fragments[:number]):
                    mix = self._pending[parts[number]]
                    self.corrections.add_statistics(mix, self._parameters, round)
                if not plan.lag:
                    self._apply(parts[number], entries)

    def _start(
        self, part: str, round: int, entries: list[Entry], call: int, is_precise: bool
    ) -> None:
        """Take a fragment's outer step, if there is one, and start its exchange."""
        plan, replaced = self._plan, self.gossip.replaced
        self._pending.pop(part, PendingMix()).wait()  # A state loaded since may not know of it.
        parameters = [each.tensor for each in entries if each.is_parameter]
        replaced.take("change", parameters)
        if plan.outer_optimizer is not None and parameters and call == 0:
            outer = self._outers.setdefault(part, OuterOptimizer(plan.outer_optimizer))
            positions = [int(each.key) for each in entries if each.is_parameter]
            state, flags = (
                self._state["outer"].setdefault(part, {}),
                replaced.take("momentum", parameters),
            )
            try:
                outer.step(state, parameters, self._anchors(parameters), positions, flags)
            except Exception as error:  # The peers still need this rank's exchanges.
                self._errors.append(error)
        changes, originals = self._snapshots(entries), [each.tensor for each in entries]
        measured = 0 if call else len(parameters)
        mix = self.gossip.start(changes, round, part, originals, measured, is_precise)
        if (share := self._share(round)) != 1:
            mix.then = partial(torch._foreach_mul_, changes, share)
        self._pending[part] = mix
        self._state["due"][part] = self._clock.steps + 1 + plan.lag, [each.key for each in entries]

    def _apply(self, part: str, entries: list[Entry]) -> None:
        """Add a fragment's changes, except to the parameters replaced after its snapshot."""
        keys, changes = set(self._state["due"].pop(part)[1]), self._state["changes"]
        self._pending.pop(part, PendingMix()).wait()
        entries = [each for each in entries if each.key in keys and each.key in changes]
        flags = self.gossip.replaced.take("change", [each.target for each in entries], forget=False)
        if any(flags) and self._plan.needs == "column stochastic":  # U and w go only together.
            flags = [each.is_parameter or each.tensor.dim() == 0 for each in entries]
        entries = [
            each for each, is_replaced in zip(entries, flags, strict=True) if not is_replaced
        ]
        targets = [each.target for each in entries]
        added = buffers_in(changes, [each.key for each in entries], targets, torch.zeros_like)
        are_mixed = [each.is_parameter and each.target is each.tensor for each in entries]
        parameters, moves = list(compress(targets, are_mixed)), list(compress(added, are_mixed))
        self.corrections.learn_from(parameters, moves)
        if self._plan.outer_optimizer is not None:  # The anchors move along.
            targets += self._anchors(parameters)
            added += moves
        if targets:
            torch._foreach_add_(targets, added)

    def _share(self, round: int) -> float:
        """Return how much of a round's change to apply, so that outer momentum stays stable."""
        plan, view = self._plan, self.gossip.group.view
        if plan.outer_optimizer is None or (matrix := self.gossip.choose_matrix(round)) is None:
            return 1.0
        # A change that arrives only just before the next outer step needs some more damping.
        share = 0.9 if plan.lag > 0.9 * plan.period else 1.0
        if matrix.topology is None:
            return share
        live = matrix.topology.over(view.machine_numbers if matrix.hierarchical else view.ranks)
        return share * stable_share(live.schedule[round % len(live.schedule)])

    def _fragments(self, call: int, tensors: Tensors, targets: Tensors) -> list[list[Entry]]:
        count, fragment_of = self._plan.fragments, self._state["fragment of"]
        by_position = dict(zip(self._positions(self._parameters), self._parameters, strict=True))
        # The buckets leave out a tensor that lies within another, so none is changed twice.
        buckets = self.gossip.buckets[f"all of mix {call}"](tensors)
        distinct = {id(x) for bucket in buckets for x in bucket.tensors}
        if not fragment_of.keys() >= by_position.keys():
            assign_fragments({at: x.numel() for at, x in by_position.items()}, count, fragment_of)
        return divide(call, tensors, targets, by_position, fragment_of, count, distinct)

    def _snapshots(self, entries: list[Entry]) -> list[torch.Tensor]:
        """Copy the tensors to their buffers. A parameter's anchor is the more precise copy."""
        anchors = self._state["anchors"]
        values = [anchors.get(x.key, x.tensor) if x.is_parameter else x.tensor for x in entries]
        keys = [each.key for each in entries]
        buffers = buffers_in(self._state["changes"], keys, values, torch.zeros_like)
        if buffers:
            torch._foreach_copy_(buffers, values)
        return buffers

    def _anchors(self, parameters: Tensors) -> list[torch.Tensor]:
        def start(x: torch.Tensor) -> torch.Tensor:
            return x.to(torch.promote_types(x.dtype, torch.float32), copy=True)

        return buffers_in(self._state["anchors"], self._positions(parameters), parameters, start)

    def _positions(self, parameters: Tensors) -> list[int]:
        return [position for position, _ in self._inner.positions_and_groups(list(parameters))]

    def mix_fast_sequence(self, parameters: list[torch.Tensor]) -> None:
        """Now and then mix a schedule-free optimizer's z, which would otherwise drift apart."""
        rounds_between = -(-_STEPS_BETWEEN_MIXES_OF_Z // self._clock.period)
        round, rest = divmod(self._clock.rounds, rounds_between)
        if not rest and (sequence := self._inner.copies.fast_sequence(parameters)):
            self.gossip.start(sequence, round, "z").wait()

    # The methods below react to what happens outside the steps.

    def finish_exchanges(self) -> None:
        """Bring the results of the buffered mixes into the state. One rank may do this alone."""
        for mix in self._pending.values() if self._is_buffered else ():
            mix.finish()

    def drop_early_change(self) -> None:
        if (early := self.early) is not None:
            early.is_stale = True

    def keep_equal(self, parameters: list[torch.Tensor], old_values: list[torch.Tensor]) -> None:
        """Let no pending change move parameters apart that all ranks have made equal."""
        if (early := self.early) is not None:
            early.kept = [*early.kept, *parameters]
        if self._clock.steps:
            self.gossip.replaced.add(parameters, ["rule", "change", "codec"])
        if old_values and self._plan.outer_optimizer is not None and self._clock.steps:
            # The rank's progress in this round still counts in the outer step.
            moves = [x.detach() - old for x, old in zip(parameters, old_values, strict=True)]
            torch._foreach_add_(self._anchors(parameters), moves)

    def forget_position(self, position: int, old_shape: torch.Size) -> None:
        """Drop the state of a parameter that has been resized, replaced or removed."""
        for kept in [*self.rule_state.values(), self._state["anchors"], self._state["changes"]]:
            for key in list(kept) if isinstance(kept, dict) else ():
                is_its = key == position or str(key).endswith(f".{position}")
                if is_its and getattr(kept[key], "shape", None) == old_shape:
                    del kept[key]
        self.corrections.forget_position(position)
        self.forget_values(self._inner.all_parameters()[position : position + 1])

    def forget_values(self, parameters: list[torch.Tensor]) -> None:
        """Forget what was computed from the old values of parameters that have been replaced."""
        self.drop_early_change()
        if self._clock.steps:
            self.gossip.replaced.add(parameters)
        for each in tree_leaves(self.rule_state):
            if isinstance(each, torch.Tensor) and each.is_floating_point():
                each.nan_to_num_(0.0, 0.0, 0.0)

    def restart(self) -> None:
        """Drop whatever is valid only among the same ranks. All ranks do so before one step."""
        self._plan.rule.restart(self.rule_state)
        self.corrections.restart()
        if self._plan.codec.needs == "fixed and symmetric":
            self.gossip.state.clear()
        if not self._plan.is_stateless:  # The changes belong to the state that was dropped.
            self._state["due"].clear()

    def state_dict(self) -> dict[str, Any]:
        self.finish_exchanges()
        self._plan.codec.settle()
        replaced = self.gossip.replaced.state_dict(self._inner.all_parameters())
        state: dict[str, Any] = {**self._state, "codec": self.gossip.state, "replaced": replaced}
        state["keeps links"] = self._plan.codec.keeps_links
        return {"rule": self.rule_state, "pipeline": {key: x for key, x in state.items() if x}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Load a state. If it was saved under other options, drop what has no use under these."""
        self.finish_exchanges()
        self.drop_early_change()
        plan, own = self._plan, copy.deepcopy(state.get("pipeline", {}))
        self.rule_state = {} if plan.is_stateless else copy.deepcopy(state.get("rule", {}))
        codec = own.get("codec", {}).items()
        self.gossip.state = {key: x for key, x in codec if key.split()[0] == plan.codec.state_name}
        # The corrections came with the common reference. Unlike links, they are in every state.
        is_older = bool(state.get("steps")) and "corrections" not in state
        plan.codec.keeps_links = plan.codec.has_state and own.get("keeps links", is_older)
        self.gossip.replaced.load_state_dict(own.get("replaced", {}), self._inner.all_parameters())
        wanted = ["changes", "due", "fragment of"] if plan.is_buffered else []
        wanted += ["anchors", "outer"] if plan.outer_optimizer else []
        self._state = defaultdict(dict, {key: own[key] for key in wanted if key in own})


def _part(fragment: int, call: int) -> str:
    return f"fragment {fragment}, mix {call}" if call else f"fragment {fragment}"
