"""The exact diffusion update rule."""

import torch

from bluefog_lite.optim.rules.base import EVERY_OPTION, Step, UpdateRule, wide_buffers


class ExactDiffusion(UpdateRule):
    """Exact diffusion is an update rule that corrects for ranks whose data differ.

    The method is from Yuan et al., and is also known as D². With SGD it reaches the optimum at a
    constant learning rate, where plain gossip stops short. One step is::

        P = X − aG;  X ← ½(I + W)(P + C);  C ← X − P

    Row i of X holds rank i's parameters, G holds the ranks' local gradients, a is the learning
    rate, W is the mixing matrix, and I is the identity. The inner optimizer's step stands for −aG.
    The correction C starts at 0, and cancels the part of each gradient that is specific to its
    rank.

    Pass an instance, or the name "exact_diffusion", as the `algorithm` of `DistributedOptimizer`.
    The rule needs a fixed, symmetric and doubly stochastic W, and its default topology is
    "hypercube". It cannot be used with `local_steps`, `hierarchical`, `global_average_every` or
    `compression`.

    Example:
        Rank i minimizes ½(x − i)², so the optimum of the mean loss on four ranks is 1.5.

        >>> def main():
        ...     model = torch.nn.ParameterList([torch.zeros(())])
        ...     sgd = torch.optim.SGD(model.parameters(), lr=0.5)
        ...     optimizer = bf.DistributedOptimizer(sgd, model, algorithm=bf.ExactDiffusion())
        ...     for _ in range(20):
        ...         optimizer.zero_grad()
        ...         ((model[0] - bf.rank()) ** 2 / 2).backward()
        ...         optimizer.step()
        ...     return round(model[0].item(), 2)
        >>> bf.simulate(main, 4)
        [1.5, 1.5, 1.5, 1.5]
    """

    default_topology = "hypercube"
    needs = "fixed and symmetric"
    refuses = EVERY_OPTION

    def step(self, step: Step) -> None:
        corrections = wide_buffers(step, "correction")
        rates = step.buffers("rate", lambda _: torch.zeros((), dtype=torch.float64, device="cpu"))
        step.adapt()
        for x, c, last, group in zip(step.parameters, corrections, rates, step.groups, strict=True):
            # C is in proportion to a. It may only shrink, as growing would magnify its rounding.
            if (rate := float(group.get("lr") or 0)) < last:
                c *= rate / float(last)
            last.fill_(rate)
            x += c
        # Not as X − P′: the rounding of X would pile up in the mean of C, which must stay 0.
        for x, c, pull in zip(
            step.parameters, corrections, step.pull(step.parameters), strict=True
        ):
            x.add_(pull, alpha=0.5)
            c.add_(pull, alpha=0.5)
