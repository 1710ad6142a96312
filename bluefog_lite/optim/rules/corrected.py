"""Update rules that remove the bias of plain gossip.

Exact diffusion and gradient tracking remove the bias that comes from differences between the ranks'
data. Push-sum removes the bias of an unbalanced directed graph, and Push-DIGing removes both.
A bias here is a lasting distance from the optimum.
"""

from collections.abc import Sequence

import torch

from bluefog_lite.optim.rules import UpdateRule
from bluefog_lite.optim.rules.step import Step, wide_buffers


class ExactDiffusion(UpdateRule):
    """Exact diffusion is an update rule that corrects for ranks whose data differ.

    The method is from Yuan et al., and is also known as D². With SGD it reaches the optimum at a
    constant learning rate, where plain gossip stops short. One step is::

        P = X − aG;  X ← ½(I + W)(P + C);  C ← X − P

    The correction C starts at 0, and cancels the part of each gradient that is specific to its
    rank. With local steps it is added in each of them, and so it changes more slowly.

    Its name is "exact_diffusion". It needs a fixed, symmetric and doubly stochastic W, and its
    default topology is "hypercube".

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

    def step(self, step: Step) -> None:
        corrections = wide_buffers(step, "correction")
        rates = step.buffers("rate", lambda _: torch.zeros((), dtype=torch.float64, device="cpu"))
        step.adapt()
        for x, c, last, group in zip(step.parameters, corrections, rates, step.groups, strict=True):
            # C is proportional to a. It is never scaled up, which would magnify rounding errors.
            if (rate := float(group.get("lr") or 0)) < last:
                c *= rate / float(last)
            last.fill_(rate)
            x += c
        # Computing C as X − P would add X's rounding errors to the mean of C, which must stay 0.
        pulls = step.pull(step.parameters)
        for x, c, pull in zip(step.parameters, corrections, pulls, strict=True):
            x.add_(pull, alpha=0.5)
            c.add_(pull, alpha=0.5 / (2 * step.period - 1))


class GradientTracking(UpdateRule):
    """Gradient tracking is an update rule that steps along an estimate of the mean gradient.

    It reaches the optimum at a constant learning rate even if the ranks' data differ. One step is::

        X′ = W(X − aY);  Y′ = WY + G(X′) − G(X);  Y₀ = G(X₀)

    The mean of Y over the ranks is always the mean gradient. The inner optimizer gets Y in place of
    G, so Adam scales what all ranks have in common instead of each rank's own gradient. Both X and
    Y are sent, which doubles the traffic.

    Its name is "gradient_tracking". It needs a doubly stochastic W, which may be directed and may
    change between rounds. The inner optimizer cannot be LBFGS or SparseAdam.

    Example:
        Rank i minimizes ½(x − i)², so the optimum of the mean loss on four ranks is 1.5.

        >>> def main():
        ...     model = torch.nn.ParameterList([torch.zeros(())])
        ...     sgd = torch.optim.SGD(model.parameters(), lr=0.5)
        ...     optimizer = bf.DistributedOptimizer(sgd, model, algorithm=bf.GradientTracking())
        ...     for _ in range(20):
        ...         optimizer.zero_grad()
        ...         ((model[0] - bf.rank()) ** 2 / 2).backward()
        ...         optimizer.step()
        ...     return round(model[0].item(), 2)
        >>> bf.simulate(main, 4)
        [1.5, 1.5, 1.5, 1.5]
    """

    needs = "doubly stochastic"

    def check(self, optimizer: torch.optim.Optimizer) -> None:
        _require_dense_first_order(self, optimizer)

    def step(self, step: Step) -> None:
        tracked, gradients = wide_buffers(step, "tracked"), step.gradients  # Y − G between steps.
        torch._foreach_add_(tracked, gradients)
        step.adapt(tracked)
        step.mix_([*step.parameters, *tracked])
        torch._foreach_sub_(tracked, gradients)


class PushSum(UpdateRule):
    """Push-sum is an update rule that works on any strongly connected directed graph.

    The method is stochastic gradient push (Assran et al. 2019). One step is::

        U ← W(U − aG(X));  w ← Ww;  X = U/w

    The columns of W sum to 1. U holds the weighted parameters, and w holds one weight for each
    rank, which starts at 1.

    Its name is "push_sum". Each rank splits its values evenly over its links, unless the columns of
    the given weights already sum to 1 and every rank keeps a part. The default topology is
    "one_peer_exponential". Compression, fragments, a deadline and an outer optimizer need a doubly
    stochastic W. There w stays 1, and the rule is adapt-then-combine.

    Example:
        Without gradients, the ranks converge to the mean of their starting values, although the
        edge from rank 0 to rank 2 makes this graph unbalanced.

        >>> import networkx as nx
        >>> graph = nx.DiGraph([(0, 1), (1, 2), (2, 0), (0, 2)])
        >>> def main():
        ...     model = torch.nn.ParameterList([torch.tensor(float(bf.rank()))])
        ...     sgd = torch.optim.SGD(model.parameters(), lr=0.5)
        ...     optimizer = bf.DistributedOptimizer(
        ...         sgd, model, algorithm=bf.PushSum(), topology=graph, broadcast=False
        ...     )
        ...     for _ in range(10):
        ...         optimizer.step()
        ...     return round(model[0].item(), 2)
        >>> bf.simulate(main, 3)
        [1.0, 1.0, 1.0]
    """

    default_topology = "one_peer_exponential"
    needs = "column stochastic"

    def step(self, step: Step) -> None:
        _push(step)


class PushDIGing(PushSum):
    """Push-DIGing is gradient tracking for any strongly connected directed graph.

    It combines `PushSum` with `GradientTracking`, and so reaches the optimum at a constant learning
    rate even if the ranks' data differ. One step is::

        U′ = W(U − aY);  w′ = Ww;  X′ = U′/w′;  Y′ = WY + G(X′) − G(X)

    Its name is "push_diging". The weights and the topologies are those of `PushSum`, and the
    traffic and the inner optimizers are those of `GradientTracking`.

    Example:
        Rank i minimizes ½(x − i)², so the optimum of the mean loss on four ranks is 1.5.

        >>> def main():
        ...     model = torch.nn.ParameterList([torch.zeros(())])
        ...     sgd = torch.optim.SGD(model.parameters(), lr=0.5)
        ...     optimizer = bf.DistributedOptimizer(sgd, model, algorithm=bf.PushDIGing())
        ...     for _ in range(20):
        ...         optimizer.zero_grad()
        ...         ((model[0] - bf.rank()) ** 2 / 2).backward()
        ...         optimizer.step()
        ...     return round(model[0].item(), 2)
        >>> bf.simulate(main, 4)
        [1.5, 1.5, 1.5, 1.5]
    """

    def check(self, optimizer: torch.optim.Optimizer) -> None:
        _require_dense_first_order(self, optimizer)

    def step(self, step: Step) -> None:
        tracked, gradients = wide_buffers(step, "tracked"), step.gradients  # Y − G between steps.
        torch._foreach_add_(tracked, gradients)
        _push(step, tracked)
        torch._foreach_sub_(tracked, gradients)


def _push(step: Step, tracked: Sequence[torch.Tensor] | None = None) -> None:
    """Take a step of push-sum. If given, `tracked` serves as the gradient and is mixed too.

    U is not stored, because it equals wX. `weight` is w.
    """
    first, before = step.parameters[0], [x.clone() for x in step.parameters]
    wide = torch.promote_types(first.dtype.to_real(), torch.float32)
    weight = step.state["weight"] = step.state.get("weight", torch.ones(())).to(first.device, wide)
    step.adapt(tracked)
    for x, old in zip(step.parameters, before, strict=True):
        x += old.mul_(weight.to(x.device) - 1)  # This makes x equal to U − aG.
    step.mix_([*step.parameters, *(tracked or ()), weight])
    for x in step.parameters:
        x /= weight.to(x.device)


def _require_dense_first_order(rule: UpdateRule, optimizer: torch.optim.Optimizer) -> None:
    """Raise ValueError if the optimizer cannot step along a dense gradient that it is given."""
    if isinstance(optimizer, torch.optim.LBFGS | torch.optim.SparseAdam):
        raise ValueError(
            f"{type(rule).__name__} hands the optimizer a dense gradient of its own, which "
            f'{type(optimizer).__name__} cannot take. Use SGD or AdamW, or algorithm="atc".'
        )
