"""`Runtime`, which holds all the state of one rank, and the way in which a call finds it."""

import secrets
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any, Protocol, TypeVar
from weakref import WeakValueDictionary

import torch

from bluefog_lite.backends.host.windows import TensorWindow
from bluefog_lite.backends.nccl.setup import Gpus
from bluefog_lite.engine.engine import Engine
from bluefog_lite.engine.timeline import Timeline
from bluefog_lite.errors import BluefogError
from bluefog_lite.group.group import Group
from bluefog_lite.group.view import Machines
from bluefog_lite.membership.service import MembershipService
from bluefog_lite.monitor.board import Publisher
from bluefog_lite.monitor.meter import Meter
from bluefog_lite.rendezvous.protocol import Rendezvous
from bluefog_lite.runtime.network import NetworkBackend
from bluefog_lite.topology import named

Part = TypeVar("Part")


class NotInitializedError(BluefogError, ValueError):
    """This is also a ValueError, as in Bluefog, so that scripts written for it catch it."""


class RunningOptimizer(Protocol):
    """What the lower layers need to know of a distributed optimizer."""

    def gossiping_ids(self) -> set[int]:
        """Return the ids of the parameters that it mixes, even if they are frozen now."""

    def local_ids(self) -> set[int]:
        """Return the ids of its parameters that stay local."""

    def holds_the_topology(self) -> bool:
        """Return whether `set_topology` must refuse another graph while it exists."""

    def before_making_equal(self, group: Group, tensors: list[torch.Tensor]) -> None:
        """Take note of tensors that a global operation is about to overwrite."""


class Runtime:
    """The state that all groups of one rank share. Each simulated rank has its own runtime.

    Attributes:
        publisher: The thread that posts the meter's reports, if the job has a store for them.
        store_url: That of a real job with on_failure="continue".
        rendezvous: How the ranks have found each other. It is closed once all have a runtime.
        membership_service: The threads that detect lost ranks. Only a real job with
            on_failure="continue" has them.
        publish: Writes the record by which newcomers find the job. `bf.init` calls it once.
        seed: The job's seed. It starts random, and `bf.init` replaces it with one that all ranks
            share. The simulator and a worker process set it themselves.
        has_called_init: Whether `bf.init` has run on this runtime. It may be called again.
        windows: The user's windows, by group and name.
        windows_carry_p: Whether window operations also carry the push-sum weight p.
        optimizers: The distributed optimizers that exist, by group and order of creation in it.
        skips_negotiation: A setting of Bluefog's, which is only stored so that it can be read back.
        averaged_blocks: The group of each `bf.averaged` block that is open, on any thread.
        replica_groups: For the ranks of this rank's replica of a model, the group that gossips.
        saving_groups: For the same ranks, the torch process group that saves their shards.
    """

    def __init__(
        self, engine: Engine, network: NetworkBackend, machines: Machines, gpus: Gpus
    ) -> None:
        self.engine = engine
        self.network = network
        self.gpus = gpus
        self.world = Group("", range(engine.size), engine, machines)
        if network.has_allreduce:
            self.world.native_allreduce = partial(network.allreduce, engine)
        self.meter = Meter(self.world, gpus.are_in_use)
        self.publisher: Publisher | None = None
        self.store_url: str | None = None
        self.rendezvous: Rendezvous | None = None
        self.membership_service: MembershipService | None = None
        self.publish: Callable[[], None] | None = None
        self.seed = secrets.randbits(32)
        self.has_called_init = False
        self.windows: dict[tuple[Group, str], TensorWindow] = {}
        self.windows_carry_p = False
        self.optimizers = WeakValueDictionary[tuple[Group, int], RunningOptimizer]()
        self.averaged_blocks: list[Group] = []
        self.replica_groups: dict[tuple[int, ...], Group] = {}
        self.saving_groups: dict[tuple[int, ...], Any] = {}
        self.skips_negotiation = False
        self._parts: dict[Any, Any] = {}

    def part(self, kind: Callable[..., Part], *arguments: Any) -> Part:
        """Return this rank's `kind(*arguments)`, an object of a higher layer that is made once."""
        if (key := (kind, *arguments)) not in self._parts:
            self._parts[key] = kind(*arguments)
        part: Part = self._parts[key]
        return part


class Slot:
    """Holds a rank's runtime between `init` and `shutdown`.

    Attributes:
        make_runtime: If set, `init` calls it instead of looking for the launcher's job. The
            simulator sets it, and in a forked child it raises an error.
        timeline: The rank's trace file, which a later `init` goes on writing.
        why_empty: What to tell a user who makes a call while there is no runtime.
    """

    def __init__(self, make_runtime: Callable[[], Runtime] | None = None) -> None:
        self.runtime: Runtime | None = None
        self.make_runtime = make_runtime
        self.timeline: Timeline | None = None
        self.why_empty = "call bf.init() first"


process_slot = Slot()
slot: ContextVar[Slot] = ContextVar("bluefog_slot", default=process_slot)  # The simulator sets it.


def current() -> Runtime:
    """Return the runtime of the calling rank."""
    runtime = slot.get().runtime
    if runtime is None:
        raise NotInitializedError(f"bluefog_lite is not initialized: {slot.get().why_empty}")
    return runtime


def resolve(group: Group | None, must_be_member: bool = True) -> Group:
    """Check the `group` argument of a public function, and return the group that it stands for."""
    runtime = current()
    if group is None:
        return runtime.world
    if not isinstance(group, Group):
        raise TypeError(
            f"group must be None or come from bf.new_group, not be a {type(group).__name__}. "
            "bf.new_group takes a list of ranks, a ProcessGroup or a DeviceMesh."
        )
    if group.engine is not runtime.engine:
        raise ValueError(
            "this group was made before bf.shutdown, or by another simulated rank. "
            "Make it again with bf.new_group."
        )
    if must_be_member and group.rank < 0:
        raise ValueError(
            f"rank {runtime.engine.rank} is not in the group of the ranks {list(group.ranks)}. "
            "Only members may use a group: check for bf.rank(group) >= 0."
        )
    return group


def _job_seed() -> int:
    """Return the seed with which random topologies come out the same on all ranks.

    `topology/` may not import this layer, so the function is handed to it below.
    """
    runtime = slot.get().runtime
    return 0 if runtime is None else runtime.seed


named.default_seed = _job_seed
