"""Replaces a synchronizer with one that has another plan, between two steps."""

import torch

from bluefog_lite.optim.clock import Clock
from bluefog_lite.optim.gossip.exchange import ChooseMatrix
from bluefog_lite.optim.gradients.synchronizer import GradientSynchronizer
from bluefog_lite.optim.plan import Plan
from bluefog_lite.optim.synchronizer import Synchronizer


def successor_of(
    old: Synchronizer, plan: Plan, choose_matrix: ChooseMatrix, common: list[torch.Tensor]
) -> Synchronizer:
    """Return a synchronizer that goes on from the old one's step, under the same name.

    The old pipeline's state is valid only under its plan, so the new pipeline starts without any.

    Args:
        common: Recent values of the parameters that all ranks should have, or an empty list. The
            references of a compression start from them, so that no link needs a whole model.
    """
    if old.pipeline.early is not None:
        old.pipeline.finish_early(old.parameters(), is_stale=True)
    old.finish_exchanges()
    group = old.group
    kind = GradientSynchronizer if plan.rule.averages_gradients else Synchronizer
    made, group.optimizers_made = group.optimizers_made, old.number - 1
    new = kind(group, old.inner, plan, Clock(plan.period), choose_matrix)
    group.optimizers_made = made
    new.gifts, new.is_syncing, new.may_warn_of_ddp = old.gifts, old.is_syncing, old.may_warn_of_ddp
    new.changes.new_parameters = old.changes.new_parameters
    new.pipeline.corrections.set_off(old.pipeline.corrections.is_off)
    new.pipeline.corrections.weights = old.pipeline.corrections.weights
    new.pipeline.corrections.weights.restart()
    new.replica = old.replica
    if old.is_retired:
        new.retire()
    old.retire()
    new.runtime.optimizers[group, new.number] = new
    _start_references(new, common)
    new.clock.steps, new.clock.rounds = old.clock.steps, old.clock.rounds
    return new


@torch.no_grad()
def _start_references(synchronizer: Synchronizer, common: list[torch.Tensor]) -> None:
    parameters = synchronizer.parameters()
    if [x.shape for x in common] != [x.shape for x in parameters]:
        return
    pairs = zip(parameters, common, strict=True)
    swapped = [(x, values, x.clone()) for x, values in pairs if x is not values]
    for x, values, _ in swapped:
        x.copy_(values)
    try:
        synchronizer.pipeline._parameters = parameters
        synchronizer.pipeline._show_initial_values(parameters)
    finally:
        for x, _, own in swapped:
            x.copy_(own)
