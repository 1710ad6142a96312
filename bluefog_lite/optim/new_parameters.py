"""Starts all ranks from the same values, at first and whenever the script adds parameters."""

from functools import partial
from operator import is_

import torch

from bluefog_lite.api.parameters import allreduce_parameters, broadcast_parameters
from bluefog_lite.group.group import Group
from bluefog_lite.optim.agreement import from_a_live_rank
from bluefog_lite.optim.inner import InnerOptimizer
from bluefog_lite.optim.models import shared_tensors, trained_ids, without_equal_constants


class NewParameters:
    """Notices the parameters that were added to the optimizer or resized since the last look.

    Attributes:
        broadcasts: Whether to give new parameters the first rank's values.
    """

    broadcasts = False

    def __init__(self, group: Group, inner: InnerOptimizer) -> None:
        self._group, self._inner = group, inner
        self._parameters: list[torch.Tensor] | None = None
        self._shapes: list[torch.Size] = []
        self._in_model: dict[int, torch.Tensor] = {}

    def broadcast_model(self) -> None:
        """Give all ranks the first rank's parameters and buffers, and do so for later ones too."""
        group, inner = self._group, self._inner
        tensors = shared_tensors(inner.modules, inner.parameters())
        with_caches = shared_tensors(inner.modules, inner.parameters(), with_caches=True)
        self.broadcasts, self._in_model = True, {id(x): x for x in tensors.values()}
        self.take()
        if group.is_alone:
            return
        # A cache may be a random constant, which must be equal too.
        caches = {name: x for name, x in with_caches.items() if name not in tensors}
        self._broadcast(without_equal_constants(tensors, group, caches))

    def take(self) -> list[torch.Tensor]:
        """Return the new and the resized parameters, after making them equal on all ranks."""
        inner, known, old_shapes = self._inner, self._parameters, self._shapes
        parameters = inner.all_parameters()
        shapes = [each.shape for each in parameters]
        if known is not None and shapes == old_shapes and all(map(is_, parameters, known)):
            return []
        self._parameters, self._shapes = parameters, shapes
        if known is None:
            return []
        before, own = dict(zip(map(id, known), old_shapes, strict=True)), inner.local_positions()
        shared = (x for position, x in enumerate(parameters) if position not in own)
        changed = [x for x in shared if before.get(id(x)) != x.shape]
        inner.resized.update(id(x) for x in changed if id(x) in before)
        if changed and self.broadcasts and not self._group.is_alone:
            self._make_equal(changed, before)
        return changed

    def _make_equal(self, changed: list[torch.Tensor], before: dict[int, torch.Size]) -> None:
        # The rows that a resized parameter has kept hold each rank's training, so take their mean.
        kept = [
            x.detach()[tuple(map(slice, before[id(x)]))]
            for x in changed
            if id(x) in before and len(before[id(x)]) == x.dim()
        ]
        if kept:
            allreduce_parameters(kept, group=self._group)
        others = trained_ids().difference(self._inner.trained)  # They gossip elsewhere already.
        tensors = [x for x in changed if id(x) not in others]
        if not self._inner.is_sharded:  # In a pass, FSDP's modules hold other parameters.
            now = shared_tensors(self._inner.modules).values()
            added = (x for x in now if isinstance(x, torch.nn.Parameter) and not x.requires_grad)
            tensors += [x for x in added if id(x) not in self._in_model]
            self._in_model = {id(x): x for x in now}
        distinct = {id(x): x for x in tensors}.values()
        self._broadcast({f"new parameter {index}": x for index, x in enumerate(distinct)})

    def _broadcast(self, tensors: dict[str, torch.Tensor]) -> None:
        group = self._group
        take = partial(broadcast_parameters, tensors, group=group)
        with self._inner.copies.following():
            from_a_live_rank(group, lambda: group.view.ranks[0], take)
