"""Push-DIGing: gradient tracking on any strongly connected directed graph.

    U′ = C(U − aY);  w′ = Cw;  X′ = U′/w′;  Y′ = CY + G(X′) − G(X)

The inner optimizer gets Y in place of G.
"""

import torch

from bluefog_lite.optim.rules.base import Step, require_dense_first_order, wide_buffers
from bluefog_lite.optim.rules.push_sum import PushSum, push


class PushDIGing(PushSum):
    def check(self, optimizer: torch.optim.Optimizer) -> None:
        require_dense_first_order(self, optimizer)

    def step(self, step: Step) -> None:
        tracked, gradients = wide_buffers(step, "tracked"), step.gradients  # Y − G between steps
        torch._foreach_add_(tracked, gradients)
        push(step, tracked)
        torch._foreach_sub_(tracked, gradients)
