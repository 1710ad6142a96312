"""Gossip whose exchanges run in the background for several steps, one part of the model at a time.

The model is cut into *fragments*. Every `period` steps, each fragment at its own offset, a rank
takes a snapshot S of the fragment and starts to exchange it. After `delay` more steps of training
it adds (W − I)S to the fragment, where W is the mixing matrix and I is the identity.

A fragment has at most one exchange in flight. Starting one in every step would correct the same
difference `delay` times over, which diverges from a delay of 2.

With an outer optimizer, a rank first takes the outer step of `outer.py`. Its result is the
snapshot, and (W − I)S is later added to both the parameters and their anchors.
"""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import torch

from bluefog_lite.optim.gossip import Fragment, Gossip, PendingMix
from bluefog_lite.optim.rules import Step, UpdateRule, wide_buffers
from bluefog_lite.optim.rules.outer import MakeOptimizer, OuterOptimizer, check_outer, stable_share


class _StepWithGossip(Step, Protocol):
    @property
    def gossip(self) -> Gossip: ...

    def positions(self) -> list[int]: ...

    def deferring_errors(self) -> contextlib.AbstractContextManager[None]: ...


class Streaming(UpdateRule):
    """The rule behind `delay` and `fragments`, and behind an outer optimizer.

    A mix runs on a fragment's *change* buffers. They hold S while the mix starts, and are then set
    to zero, so that finishing it leaves (W − I)S in them. A checkpoint can therefore finish a mix
    early, and the parameters still change in the same step and by the same bits.

    The rule's state holds, for each fragment whose change is not applied yet, its entry in "due":
    the step in which to apply it, and the positions of its parameters in the optimizer.
    "replaced" lists the parameters that the script has overwritten since their last snapshot, and
    "fragment of" gives each position's fragment.

    Args:
        period: The number of steps from one snapshot of a fragment to the next.
        delay: The number of steps from a snapshot to the change, which is at most `period`.
        make_outer: The function that makes the outer optimizer, if there is one.
    """

    refuses = ()
    remembers_parameters = _mixes_fragments = True

    def __init__(
        self, period: int, delay: int, fragments: int, make_outer: MakeOptimizer | None
    ) -> None:
        self.period, self.delay, self.fragments = period, delay, fragments
        self.make_outer = make_outer
        self._outers: dict[int, OuterOptimizer] = {}
        self._has_independent_state = delay == 0 and fragments == 1
        self._in_flight: dict[int, tuple[PendingMix, list[torch.Tensor], float]] = {}
        self._finished: dict[int, PendingMix] = {}  # The peers may still need their snapshots.

    def check(self, optimizer: torch.optim.Optimizer) -> None:
        if self.make_outer is not None:
            check_outer(self.make_outer)

    def restart(self, state: dict[str, Any]) -> None:
        """Keep all but CHOCO's estimates, which are valid only for the old mixing matrix."""
        for key in [key for key in state if key.startswith("choco")]:
            del state[key]

    def _finish_exchanges(self) -> None:
        for number in list(self._in_flight):
            self._receive(number)

    def keep_equal(self, state: dict[str, Any], moves: dict[int, torch.Tensor]) -> None:
        """Drop the pending changes of parameters that all ranks have made equal.

        `moves` holds how far each has moved, by its position. Its anchor moves along.
        """
        self._finish_exchanges()
        for position, move in moves.items():
            if position in state.get("fragment of", ()):
                state["change"][position].zero_()
                if self.make_outer is not None:
                    anchor = state["start"][position]
                    anchor.add_(move.to(anchor.device))
                key = f"replaced in fragment {state['fragment of'][position] % self.fragments}"
                state.setdefault(key, []).append(position)

    def step(self, step: Any) -> None:
        model = _Model(step, self.fragments, has_anchors=self.make_outer is not None)
        now, due = step.gossip.clock.steps + 1, step.state.setdefault("due", {})
        if now == 1:
            for number, indices in enumerate(model.fragments):
                model.copy_to_changes(indices)
                step.gossip.begin(model.pick(model.changes, indices), Fragment(number))
        step.adapt()
        for number in sorted(due):
            if due[number][0] <= now:
                self._finish(number)
                model.apply_changes(due.pop(number)[1])
        for number, indices in enumerate(model.fragments):
            offset = -(-(number + 1) * self.period // self.fragments)  # The last one is `period`.
            round, phase = divmod(now - offset, self.period)
            if phase == 0 and indices:
                self._start(step, model, number, round)
                positions = model.pick(model.positions, indices)
                if self.delay:
                    due[number] = now + self.delay, positions
                else:
                    self._finish(number)
                    model.apply_changes(positions)

    def _start(self, step: _StepWithGossip, model: "_Model", number: int, round: int) -> None:
        """Take a fragment's outer step, if there is one, and start its exchange."""
        fragment, indices = Fragment(number, round), model.fragments[number]
        self._finish(number)  # A state that was loaded since may not know of the last exchange.
        replaced, positions = model.take_replaced(indices), model.pick(model.positions, indices)
        if self.make_outer is not None:
            parameters, anchors = (model.pick(x, indices) for x in (model.values, model.anchors))
            outer = self._outers.setdefault(number, OuterOptimizer(self.make_outer))
            state = step.state.setdefault(f"fragment {number}", {})
            with step.deferring_errors():
                outer.step(state, parameters, anchors, positions, replaced)
        model.copy_to_changes(indices)
        changes = model.pick(model.changes, indices)
        replaced = _replaced_for_the_codec(step, fragment, positions, replaced)
        mix = step.gossip.start(changes, fragment=fragment._replace(replaced=replaced))
        self._in_flight[number] = mix, changes, self._share(step.gossip, round)
        torch._foreach_zero_(changes)

    def _share(self, gossip: Gossip, round: int) -> float:
        """Return how much of a round's change to apply, so that outer momentum stays stable."""
        if self.make_outer is None or (matrix := gossip.choose_matrix(round)) is None:
            return 1.0
        # A change that arrives only just before the next outer step needs some more damping.
        share, view = 0.9 if self.delay > 0.9 * self.period else 1.0, gossip.group.view
        if matrix.topology is None:
            return share
        live = matrix.topology.over(view.machine_numbers if matrix.hierarchical else view.ranks)
        return share * stable_share(live.schedule[round % len(live.schedule)])

    def _receive(self, number: int) -> None:
        """Wait until a fragment's change buffers hold (W − I)S. One rank may do this alone."""
        if number in self._in_flight:
            mix, changes, share = self._in_flight.pop(number)
            with _cancelled_on_error(mix):
                mix.finish()
            if share != 1:
                torch._foreach_mul_(changes, share)
            self._finished[number] = mix

    def _finish(self, number: int) -> None:
        """Also wait until the peers have read this rank's snapshot."""
        self._receive(number)
        if (mix := self._finished.pop(number, None)) is not None:
            with _cancelled_on_error(mix):
                mix.wait()


@contextlib.contextmanager
def _cancelled_on_error(mix: PendingMix) -> Iterator[None]:
    try:
        yield
    except BaseException:
        mix.cancel()
        raise


def _replaced_for_the_codec(
    step: _StepWithGossip, fragment: Fragment, positions: list[int], flags: list[bool]
) -> list[bool]:
    """Add the replacements that the codec has missed, because an exact mean bypasses it."""
    key = f"replaced in fragment {fragment.number}"
    replaced = {*step.state.pop(key, ()), *itertools.compress(positions, flags)}
    if replaced:
        matrix = step.gossip.choose_matrix(fragment.round)
        if matrix is None or matrix.topology is None:
            step.state[key] = sorted(replaced)
    return [position in replaced for position in positions]


class _Model:
    """The parameters of one step, with their buffers and their division into fragments.

    An *index* is a place in these lists. A *position* is a place in the optimizer, which stays the
    same when more parameters are unfrozen.

    Attributes:
        anchors: What a snapshot copies. Without an outer optimizer, these are the parameters.
        fragments: The indices of each fragment.
    """

    def __init__(self, step: _StepWithGossip, fragments: int, has_anchors: bool) -> None:
        self.values, self.positions = step.parameters, step.positions()
        self.anchors = wide_buffers(step, "start", torch.clone) if has_anchors else self.values
        self.changes = wide_buffers(step, "change") if has_anchors else step.buffers("change")
        self._replaced: list[int] = step.state.setdefault("replaced", [])
        for index in itertools.compress(itertools.count(), step.replaced):
            self.anchors[index].copy_(self.values[index])
            if self.positions[index] not in self._replaced:
                self._replaced.append(self.positions[index])
        # The buckets leave out a parameter that lies within another, so none is changed twice.
        distinct = {id(x) for bucket in step.gossip.buckets(self.values) for x in bucket.tensors}
        sizes = {i: x.numel() for i, x in enumerate(self.values) if id(x) in distinct}
        self.fragments = self._divide(sizes, fragments, step.state.setdefault("fragment of", {}))

    def _divide(
        self, sizes: dict[int, int], count: int, fragment_of: dict[int, int]
    ) -> list[list[int]]:
        """Return the fragments. No parameter ever moves, since each fragment has its own state."""
        if not fragment_of:
            for number, run in enumerate(even_runs(sizes, count)):
                fragment_of.update(dict.fromkeys(self.pick(self.positions, run), number))
        fragments: list[list[int]] = [[] for _ in range(count)]
        for index in sorted(sizes, key=lambda index: self.positions[index] not in fragment_of):
            if self.positions[index] not in fragment_of:  # It joins the smallest fragment.
                totals = [sum(sizes[each] for each in fragment) for fragment in fragments]
                fragment_of[self.positions[index]] = totals.index(min(totals))
            fragments[fragment_of[self.positions[index]] % count].append(index)
        return list(map(sorted, fragments))

    @staticmethod
    def pick(items: Sequence[Any], indices: list[int]) -> list[Any]:
        return [items[index] for index in indices]

    def take_replaced(self, indices: list[int]) -> list[bool]:
        """Return whether each parameter was replaced since its last snapshot, and forget that."""
        positions = self.pick(self.positions, indices)
        flags = [position in self._replaced for position in positions]
        self._replaced[:] = set(self._replaced).difference(positions)
        return flags

    def copy_to_changes(self, indices: list[int]) -> None:
        if indices:
            torch._foreach_copy_(self.pick(self.changes, indices), self.pick(self.anchors, indices))

    def apply_changes(self, positions: list[int]) -> None:
        """Add the changes, except to the parameters that were replaced after the snapshot."""
        wanted = set(positions).difference(self._replaced)
        indices = [index for index, position in enumerate(self.positions) if position in wanted]
        if not indices:
            return
        targets = [self.values] if self.anchors is self.values else [self.values, self.anchors]
        for target in targets:
            torch._foreach_add_(self.pick(target, indices), self.pick(self.changes, indices))


def even_runs(sizes: dict[int, int], count: int) -> list[list[int]]:
    """Cut the keys into `count` runs of about equal total size. Some runs may be empty."""
    runs: list[list[int]] = [[] for _ in range(count)]
    total = sum(sizes.values()) + 1
    for (key, size), end in zip(sizes.items(), itertools.accumulate(sizes.values()), strict=True):
        runs[(2 * end - size) * count // (2 * total)].append(key)  # The middle decides.
    return runs
