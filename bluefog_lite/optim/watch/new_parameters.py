"""Starts all ranks from the same values, at first and whenever the script adds parameters."""

from functools import partial
from itertools import zip_longest
from operator import is_

import torch

from bluefog_lite.api.calls import before_making_equal
from bluefog_lite.api.parameters import allreduce_parameters, broadcast_parameters
from bluefog_lite.group.group import Group
from bluefog_lite.replica.agreement import from_a_live_rank
from bluefog_lite.replica.inner import InnerOptimizer
from bluefog_lite.replica.tensors import shared_tensors, trained_ids, without_equal


class NewParameters:
    """Notices the parameters that were added to the optimizer or resized since the last look."""

    _broadcasts = False

    def __init__(self, group: Group, inner: InnerOptimizer) -> None:
        self._group, self._inner = group, inner
        self._parameters: list[torch.Tensor] | None = None
        self._shapes: list[torch.Size] = []
        self._in_model: dict[str, torch.Tensor] = {}
        self._gossiped_before = trained_ids()  # An older optimizer may hand its parameters over.

    def broadcast_model(self, later_too: bool) -> None:
        """Give all ranks the first rank's parameters and buffers, perhaps those added later too."""
        group, inner = self._group, self._inner
        tensors = shared_tensors(inner.modules, inner.parameters())
        with_caches = shared_tensors(inner.modules, inner.parameters(), with_caches=True)
        self._broadcasts, self._in_model = later_too, tensors
        self.accept()
        if group.is_alone:
            return
        # A cache may be a random constant, which must be equal too.
        caches = {name: x for name, x in with_caches.items() if name not in tensors}
        self._broadcast(tensors, caches)

    def accept(self) -> None:
        """Take the present parameters as known, for example because their values were loaded."""
        self._parameters = self._inner.all_parameters()
        self._shapes = [each.shape for each in self._parameters]

    def take(self) -> dict[int, torch.Size | None]:
        """Make the new and the resized parameters equal.

        Returns:
            The positions that have changed, each with the shape that was there before, if any.
        """
        known, old_shapes = self._parameters, self._shapes
        self.accept()
        parameters = self._parameters or []
        if known is None or (self._shapes == old_shapes and all(map(is_, parameters, known))):
            return {}
        before = dict(zip(map(id, known), old_shapes, strict=True))
        own = self._inner.local_positions()
        shared = (x for position, x in enumerate(parameters) if position not in own)
        changed = [x for x in shared if before.get(id(x)) != x.shape]
        if changed and self._broadcasts and not self._group.is_alone:
            self._make_equal(changed, before)
        places = enumerate(zip_longest(parameters, known, old_shapes))
        return {at: shape for at, (x, old, shape) in places if x is not old or x.shape != shape}

    def _make_equal(self, changed: list[torch.Tensor], before: dict[int, torch.Size]) -> None:
        before = {id(x): x.shape for x in changed if id(x) in self._gossiped_before} | before
        # The rows that a parameter has kept hold each rank's training, so take their mean.
        kept = [
            x.detach()[tuple(map(slice, before[id(x)]))]
            for x in changed
            if id(x) in before and len(before[id(x)]) == x.dim()
        ]
        if kept:
            allreduce_parameters(kept, group=self._group)
        others = trained_ids().difference(self._inner.trained)  # They gossip elsewhere already.
        distinct = {id(x): x for x in changed + self._new_in_model() if id(x) not in others}
        self._broadcast({f"new parameter {at}": x for at, x in enumerate(distinct.values())}, {})

    def _new_in_model(self) -> list[torch.Tensor]:
        """Return the new buffers, and the new parameters that are frozen or replace others."""
        if self._inner.is_sharded:  # In a pass, FSDP's modules hold other parameters.
            return []
        old, self._in_model = self._in_model, shared_tensors(self._inner.modules)
        old_ids, new = set(map(id, old.values())), []
        for name, x in self._in_model.items():
            if isinstance(x, torch.nn.Parameter):
                is_shared = name in old or not x.requires_grad
            else:  # A pass may put another tensor in a buffer's place.
                is_shared = name not in old
            if is_shared and id(x) not in old_ids:
                new.append(x)
        return new

    def _broadcast(self, tensors: dict[str, torch.Tensor], caches: dict[str, torch.Tensor]) -> None:
        group = self._group
        # An older optimizer's exchange must not move those apart either that need not travel.
        before_making_equal(group, list(tensors.values()))
        take = partial(broadcast_parameters, without_equal(tensors, group, caches), group=group)
        with self._inner.copies.following():
            from_a_live_rank(group, lambda: group.view.ranks[0], take)
