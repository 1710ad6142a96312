"""`bf.DistributedOptimizer`."""

from functools import partial

import torch

from bluefog_lite.ops.parameters import broadcast_parameters, from_a_live_rank
from bluefog_lite.optim.agreement import checksum, describe, gather_rows, require_alike
from bluefog_lite.optim.combinations import choose_rule, suited
from bluefog_lite.optim.compressors import Compressor, choose_compression
from bluefog_lite.optim.differences import Choco, HalfWidth, Pull
from bluefog_lite.optim.mailboxes import Shares
from bluefog_lite.optim.models import Models, shared_tensors
from bluefog_lite.optim.routes import Neighbors, Route, everyone, identical_mean
from bluefog_lite.optim.rules.async_push_sum import AsyncPushSum
from bluefog_lite.optim.rules.base import UpdateRule
from bluefog_lite.optim.rules.outer import MakeOptimizer, Outer
from bluefog_lite.optim.wrapper import Wrapper
from bluefog_lite.runtime.topologies import Topology, TopologyLike
from bluefog_lite.topology.families import whole_number


class DistributedOptimizer(Wrapper):
    """A distributed optimizer wraps any torch optimizer for decentralized training.

    All ranks must make it with matching models and settings, and then train as before, each on its
    own shard of the data. All ranks must take the same number of steps, except inside `join` or
    under "async_push_sum". A step of the default algorithm, adapt-with-combine, is::

        X ← WX − U

    Row i of X holds rank i's parameters, W is this round's mixing matrix, and U holds the inner
    optimizers' updates. The exchange for WX overlaps the forward and backward passes.

    Buffers stay local, and so does a parameter group with `"gossip": False`. The ranks' models
    differ during training, so evaluate their mean with `averaged`, and save them with
    `save_checkpoint`.

    Args:
        optimizer: The inner optimizer. It is kept as the attribute `optimizer`, and is never
            rebuilt.
        model: The module, or a list of modules, whose forward pass starts the exchange.
        algorithm: The update rule. It is an `UpdateRule`, or one of "awc" (adapt-with-combine),
            "atc" (adapt-then-combine), "gradient_allreduce", "async_push_sum", "exact_diffusion",
            "gradient_tracking", "push_sum", "push_diging", "quasi_global_momentum" and "decentlam".
        topology: Anything that `set_topology` takes. The default is the topology given to `init` or
            `set_topology`. If there is none, the algorithm chooses one, which is "base2" for most
            algorithms.
        hierarchical: Whether to average within each machine, and use the topology between machines.
            The default topology is then the one given to `set_machine_topology`, if there is one.
        local_steps: Communicate once every `local_steps` calls of `step()`.
        global_average_every: If this is k, every k-th communication takes the exact mean over all
            ranks.
        broadcast: Whether to start all ranks from rank 0's parameters and buffers.
        outer_optimizer: A function that takes a list of parameters and returns an optimizer. After
            the local steps, that optimizer takes a step with the ranks' mixed change as its
            gradient. With the topology "full", this is SlowMo or DiLoCo.
        compression: How to compress what is sent. It is a `Compressor`, or one of "bf16", "fp16",
            "int8", "sign" and "topk:0.01", where the number is the fraction to send.

    Raises:
        ValueError: If the algorithm does not support the options, the topology or the inner
            optimizer.
        MismatchError: If the ranks' models or settings differ.

    Example:
        Rank i minimizes ½(x − i)². The mean model reaches the optimum of the mean loss.

        >>> def main():
        ...     model = torch.nn.Linear(1, 1, bias=False)
        ...     sgd = torch.optim.SGD(model.parameters(), lr=0.5)
        ...     optimizer = bf.DistributedOptimizer(sgd, model)
        ...     for _ in range(12):
        ...         optimizer.zero_grad()
        ...         ((model(torch.ones(1)) - bf.rank()) ** 2 / 2).backward()
        ...         optimizer.step()
        ...     with bf.averaged(model):
        ...         return round(model.weight.item(), 2)
        >>> bf.simulate(main, 4)
        [1.5, 1.5, 1.5, 1.5]
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        model: Models,
        *,
        algorithm: str | UpdateRule = "awc",
        topology: TopologyLike = None,
        hierarchical: bool = False,
        local_steps: int = 1,
        global_average_every: int | None = None,
        broadcast: bool = True,
        outer_optimizer: MakeOptimizer | None = None,
        compression: str | Compressor | None = None,
    ) -> None:
        period = global_average_every
        period = None if period is None else whole_number("global_average_every", period, 1)
        local_steps = whole_number("local_steps", local_steps, 1)
        packing = choose_compression(compression)
        options = {
            "topology": topology is not None,
            "hierarchical": bool(hierarchical),
            "local_steps": local_steps > 1 and local_steps,
            "global_average_every": period,
            "compression": packing,
        }
        options = {name: value for name, value in options.items() if value}
        rule, self._title = choose_rule(algorithm, outer_optimizer, options)
        rule.check(optimizer)
        super().__init__(optimizer, model, rule)
        context, parameters = self._context, self._parameters()
        if packing is not None and any(each.is_complex() for each in parameters):
            raise ValueError("compression takes no complex parameters: leave it out")
        self._local_steps, self._global_period, self._packing = local_steps, period, packing
        self._is_hierarchical, self._is_given = bool(hierarchical), topology is not None
        self._nodes = (
            (len(context.machines.members), "machines") if hierarchical else (context.size, "ranks")
        )
        own = rule.default_topology if topology is None else topology
        self._own_topology = Topology(own, False, *self._nodes)
        self._suited: tuple[Topology, Topology] | None = None
        in_force = self._topology()

        tensors = shared_tensors(self._modules, context, extra=parameters)
        gossips = set(map(id, parameters))
        compressor = type(packing).__name__ if isinstance(packing, Compressor) else packing
        facts = [
            f"the algorithm {type(rule).__name__}",
            in_force.summary(),
            f"hierarchical={bool(hierarchical)}, {local_steps=}, global_average_every={period}",
            f"broadcast={bool(broadcast)}",
            f"compression={compressor} {getattr(packing, 'gamma', '')}",
            *(describe(name, t) + ", trained" * (id(t) in gossips) for name, t in tensors.items()),
        ]
        require_alike("DistributedOptimizer", context, facts)
        if broadcast:
            from_a_live_rank(
                lambda: context.members.ranks[0], partial(broadcast_parameters, tensors)
            )
        if isinstance(rule, AsyncPushSum):  # it makes its own weights
            self._mailboxes = Shares(context, in_force, self._buckets(parameters), self._detector)
        elif context.rank == 0 and self._is_given:
            in_force.warn_of_flaws(stacklevel=3)
        if isinstance(rule, Outer) and self._is_given and in_force.is_full:
            rule.compare_ranks = partial(_compare_anchors, f"the anchors of {self._name}")

    def _is_due(self, pass_is_coming: bool = False) -> bool:
        return (self._counters["steps"] + 1) % self._local_steps == 0

    def _topology(self) -> Topology:
        context = self._context
        given = context.machine_topology if self._is_hierarchical else context.topology
        if self._is_given or given is None or not given.is_chosen:
            given = self._own_topology
        if self._suited is not None and self._rule.needs == "fixed and symmetric":
            return self._suited[1]  # the rule's state holds for that W alone
        if self._suited is None or self._suited[0] is not given:
            schedule = suited(self._rule, self._title, given.schedule)
            self._rule.check_topology(schedule, self.optimizer)
            is_same = schedule is given.schedule
            self._suited = given, given if is_same else Topology(schedule, True, *self._nodes)
        return self._suited[1]

    def _pull_route(self) -> Route:
        if self._is_hierarchical or self._global_period or self._packing or self._mailboxes:
            return super()._pull_route()
        return Pull(self._topology(), self._counters["rounds"])

    def _route(self) -> Route:
        if isinstance(self._mailboxes, Shares):
            return self._mailboxes
        round, topology = self._counters["rounds"], self._topology()
        if isinstance(self._rule, Outer) and topology.is_full:
            return identical_mean  # also between unequal machines, whose full graph is not exact
        if self._global_period and (round + 1) % self._global_period == 0:
            return everyone
        if isinstance(self._packing, Compressor):
            return Choco(topology, round, self._packing, self._rule_state, self._detector)
        if self._packing is not None:
            return HalfWidth(topology, round, self._packing)
        return Neighbors(topology, round, self._is_hierarchical)


def _compare_anchors(
    name: str, anchors: list[torch.Tensor], replaced: list[bool]
) -> tuple[bool, list[bool]]:
    rows = gather_rows([checksum(anchors), *replaced], name).values()
    checksums, *flags = zip(*rows, strict=True)
    return len(set(checksums)) == 1, list(map(any, flags))
