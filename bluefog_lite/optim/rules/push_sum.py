"""The push-sum update rule, also known as stochastic gradient push."""

from collections.abc import Sequence

import torch

from bluefog_lite.optim.rules.base import EVERY_OPTION, Step, UpdateRule


class PushSum(UpdateRule):
    """Push-sum is an update rule that works on any strongly connected directed graph.

    The method is stochastic gradient push (Assran et al. 2019). One step is::

        U ← W(U − aG(X));  w ← Ww;  X = U/w

    Row i of X holds rank i's parameters, G holds the ranks' local gradients, a is the learning
    rate, and W is a mixing matrix whose columns sum to 1. U holds the weighted parameters, and w
    holds one weight for each rank, which starts at 1. The inner optimizer's step stands for −aG.

    Pass an instance, or the name "push_sum", as the `algorithm` of `DistributedOptimizer`. Each
    rank splits its values evenly over its links, unless the columns of the given weights already
    sum to 1 and every rank keeps a share. The default topology is "one_peer_exponential". The rule
    cannot be used with `local_steps`, `hierarchical`, `global_average_every` or `compression`.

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
