"""Stochastic gradient push (Assran et al. 2019), for any strongly connected directed graph.

    U ← C(U − aG(X));  w ← Cw;  X = U/w;  w₀ = 1

The columns of C sum to 1. The inner optimizer's step stands for −aG.
"""

from collections.abc import Sequence

import torch

from bluefog_lite.optim.rules.base import EVERY_OPTION, Step, UpdateRule


class PushSum(UpdateRule):
    default_topology = "one_peer_exponential"
    needs = "column stochastic"
    refuses = EVERY_OPTION

    def step(self, step: Step) -> None:
        push(step)


def push(step: Step, tracked: Sequence[torch.Tensor] | None = None) -> None:
    """With `tracked`, that is the gradient, and is mixed in the same exchange."""
    first, before = step.parameters[0], [x.clone() for x in step.parameters]
    wide = torch.promote_types(first.dtype.to_real(), torch.float32)
    weight = step.state["weight"] = step.state.get("weight", torch.ones(())).to(first.device, wide)
    step.adapt(tracked)
    for x, old in zip(step.parameters, before, strict=True):
        x += old.mul_(weight.to(x.device) - 1)  # now it is U − aG
    step.mix_([*step.parameters, *(tracked or ()), weight])
    for x in step.parameters:
        x /= weight.to(x.device)
