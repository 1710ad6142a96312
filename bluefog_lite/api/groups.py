"""The functions that make groups, and that say where this rank is in a group or in the job."""

import json
from collections.abc import Callable, Iterable
from typing import TypeVar

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from bluefog_lite.backends.host.gathering import gather_bytes_in
from bluefog_lite.engine.reentry import guarded
from bluefog_lite.engine.wire.frames import shorten
from bluefog_lite.errors import MismatchError
from bluefog_lite.group.group import SETUP, Call, Group
from bluefog_lite.group.view import Machines
from bluefog_lite.group.weights import checked_ranks
from bluefog_lite.runtime.state import current, resolve
from bluefog_lite.runtime.workers import is_worker

Callback = TypeVar("Callback", bound=Callable[[list[int]], object])

_RANKS_IN_ID = 8


class InOrder(list[int]):
    """Ranks for `new_group` that it does not sort."""


@guarded
def new_group(ranks: "Iterable[int] | dist.ProcessGroup | DeviceMesh") -> Group:
    """Create a group of ranks that can communicate without the others.

    All ranks of the job must call this function. Each passes the ranks of the group that it belongs
    to, so one call can create several disjoint groups. For groups that overlap, make several calls.

    Pass the group to an operation or an optimizer as ``group=``. Only its members then make the
    call, and ranks in arguments and results count from 0 within the group. A group has its own
    topology, which is the exponential graph until `set_topology` changes it. The calls of different
    groups are matched separately, so they may start in any order and never wait for each other.

    Args:
        ranks: The ranks of the members in the whole job. A list is sorted, so the lowest rank is
            rank 0 of the group. This may also be a ``torch.distributed.ProcessGroup`` or a
            one-dimensional ``DeviceMesh``, whose order is kept. A rank that belongs to no group
            passes an empty list, or the ranks of a group that it is not in.

    Returns:
        The `Group`. On a rank that is not a member, `rank` and `size` return -1 for this group, and
        operations refuse it.

    Raises:
        ValueError: A rank does not exist or is listed twice, or the mesh has several dimensions.
        MismatchError: The members of a group have passed different ranks.

    Example:
        Each rank of a 2×2 grid takes the mean of its row and the mean of its column.

        >>> def main():
        ...     i, j = divmod(bf.rank(), 2)
        ...     row, column = bf.new_group([2 * i, 2 * i + 1]), bf.new_group([j, j + 2])
        ...     x = torch.tensor(float(bf.rank()))
        ...     return bf.allreduce(x, group=row).item(), bf.allreduce(x, group=column).item()
        >>> bf.simulate(main, 4)
        [(0.5, 1.0), (0.5, 2.0), (2.5, 1.0), (2.5, 2.0)]
    """
    runtime = current()
    world = runtime.world
    with Call(world, scope=SETUP) as call:
        members = _members_of(ranks, world)
        own = json.dumps([world.rank, members]).encode()
        # A DataLoader's worker cannot communicate, and its parent has made this check already.
        texts = [] if is_worker(runtime) else gather_bytes_in(call, own, "new_group")
    _require_agreement(dict(map(json.loads, texts)))
    world.subgroups_made += 1
    # The groups of one call are disjoint, so their first ranks are enough to tell them apart.
    shown = ", ".join(map(str, members[:_RANKS_IN_ID]))
    if len(members) > _RANKS_IN_ID:
        shown += ", ..."
    group_id = f"group {world.subgroups_made} (ranks {shown})"
    machines = Machines(world.machines.hosts, world.machines.ranks_per_machine, members)
    group = Group(group_id, tuple(members), runtime.engine, machines, world.membership)
    if world.view.epoch > 0:
        group.announce(group.view_in(world.view.epoch))
    world.subgroups.add(group)
    return group


def _members_of(given: object, world: Group) -> list[int]:
    """Return the job ranks of a new group, in the order of the group."""
    if isinstance(given, int) and given == dist.GroupMember.NON_GROUP_MEMBER:
        return []  # This is what `torch.distributed.new_group` gives a rank that it leaves out.
    if isinstance(given, DeviceMesh):
        if given.ndim != 1:
            raise ValueError(
                f"the mesh has {given.ndim} dimensions, but a group needs one. "
                'Choose it by name, as in bf.new_group(mesh["replicate"]).'
            )
        ranks = given.mesh.tolist()
    elif isinstance(given, dist.ProcessGroup):
        ranks = dist.get_process_group_ranks(given)
    elif isinstance(given, InOrder):
        return checked_ranks("ranks", given, world.size)
    else:
        return sorted(checked_ranks("ranks", given, world.size))
    return checked_ranks("ranks", job_ranks_of(ranks), world.size)


def job_ranks_of(torch_ranks: Iterable[int]) -> list[int]:
    """Translate ranks of torch.distributed, whose world may be only this rank's replica."""
    world, first = current().world, 0
    if world.membership is not None and dist.is_initialized():
        replica = world.membership.history.replica_of(world.rank)
        first = replica[0] if dist.get_world_size() == len(replica) else 0
    if dist.is_initialized() and first + dist.get_rank() != world.rank:
        raise ValueError(
            f"this process is rank {dist.get_rank()} in torch.distributed, but rank {world.rank} "
            "in bluefog_lite. Give both the same ranks, or pass bf.new_group a list of ranks."
        )
    return [first + rank for rank in torch_ranks]


def _require_agreement(passed: dict[int, list[int]]) -> None:
    """Raise an error unless each rank that is listed in a group has passed that very group."""
    first_to_pass: dict[tuple[int, ...], int] = {}  # Each list gets a rank as a cheap id.
    same_as = {rank: first_to_pass.setdefault(tuple(each), rank) for rank, each in passed.items()}
    for members, rank in first_to_pass.items():
        for member in members:
            if same_as.get(member, rank) != rank:  # A rank that is lost has passed nothing.
                raise MismatchError(
                    f"new_group: rank {rank} passed {shorten(str(passed[rank]))}, but rank "
                    f"{member} passed {shorten(str(passed[member]))}. All members of a group must "
                    "pass the same ranks. For groups that overlap, call bf.new_group once for each."
                )


def rank(group: Group | None = None) -> int:
    """Return the rank of this process, in the whole job or in a group.

    Returns:
        A number from 0 to ``size(group) - 1``, or -1 if this process is not in the group. It does
        not change when another rank is lost.

    Example:
        >>> bf.simulate(bf.rank, 3)
        [0, 1, 2]
    """
    return resolve(group, must_be_member=False).rank


def size(group: Group | None = None) -> int:
    """Return the number of ranks in the whole job or in a group.

    Returns:
        The number of ranks, or -1 if this process is not in the group. It does not change when a
        rank is lost; see `live_ranks`.

    Example:
        >>> bf.simulate(bf.size, 3)
        [3, 3, 3]
    """
    group = resolve(group, must_be_member=False)
    return group.size if group.rank >= 0 else -1


def live_ranks(group: Group | None = None) -> list[int]:
    """Return the ranks that are in the job now.

    The list differs from all ranks only with ``on_failure="continue"``, as ranks leave or join. It
    changes inside a call that communicates, and in the same call on all surviving ranks, so a
    script can branch on it. A loop that calls only `live_ranks` never sees a change. Each group
    has its own list, which changes only inside a call in that group.

    Returns:
        The live ranks, in ascending order.

    Example:
        >>> def main():
        ...     for _ in range(10):
        ...         bf.barrier()
        ...     return bf.live_ranks()
        >>> bf.simulate(main, 3, faults=[bf.Fault("kill", rank=1, after_messages=5)])
        [[0, 2], None, [0, 2]]
    """
    return list(resolve(group).live_view().ranks)


def on_ranks_lost(callback: Callback, *, group: Group | None = None) -> Callback:
    """Register a function to be called whenever `live_ranks` has lost ranks.

    The callback runs inside a call of this library, on the thread that made the call. It should
    record the loss and leave communication to the training loop. This function can also be used
    as a decorator.

    Args:
        callback: A function that takes the list of newly lost ranks, in ascending order.
        group: The group to watch, from `new_group`. The callback then runs inside a call in that
            group, and gets ranks within the group. The default is the whole job.

    Returns:
        The callback, unchanged.

    Example:
        >>> def main():
        ...     lost = []
        ...     bf.on_ranks_lost(lost.extend)
        ...     for _ in range(10):
        ...         bf.barrier()
        ...     return lost
        >>> bf.simulate(main, 3, faults=[bf.Fault("kill", rank=1, after_messages=5)])
        [[1], None, [1]]
    """
    resolve(group).loss_callbacks.append(_checked(callback))
    return callback


def on_ranks_joined(callback: Callback, *, group: Group | None = None) -> Callback:
    """Register a function to be called whenever ranks have joined or returned.

    In this variant of `on_ranks_lost`, the callback gets the new ranks. It runs at the start of a
    training pass, in the same step on all ranks that were there before, and before the newcomers
    fetch their state. It must not communicate.
    """
    resolve(group).join_callbacks.append(_checked(callback))
    return callback


def _checked(callback: Callback) -> Callback:
    if not callable(callback):
        raise TypeError(f"callback must be a function, not {type(callback).__name__}")
    return callback


def local_rank(group: Group | None = None) -> int:
    """Return the index of this rank among the ranks on its machine.

    This variant of `rank` counts from 0 to ``local_size(group) - 1``.
    """
    group = resolve(group)
    return group.full_view.local.index(group.engine.rank)


def local_size(group: Group | None = None) -> int:
    """Return the number of ranks on this machine, including this rank.

    This variant of `size` can differ between machines.
    """
    return len(resolve(group).full_view.local)


def machine_rank(group: Group | None = None) -> int:
    """Return the index of the machine that this rank runs on.

    This variant of `rank` counts the machines, in the order of their lowest ranks.
    """
    return resolve(group).full_view.machine


def machine_size(group: Group | None = None) -> int:
    """Return the number of machines in the whole job or in a group.

    A machine is the set of ranks that share a host name and a network namespace. With
    ``BLUEFOG_NODES_PER_MACHINE=k``, each block of k consecutive ranks counts as a machine instead.

    Returns:
        The number of machines.

    Example:
        >>> bf.simulate(bf.machine_size, 6, ranks_per_machine=3)
        [2, 2, 2, 2, 2, 2]
    """
    return len(resolve(group).full_view.machines)


def is_homogeneous(group: Group | None = None) -> bool:
    """Return whether all machines have the same number of ranks.

    Returns:
        True if `local_size` is the same on all ranks.

    Example:
        >>> bf.simulate(bf.is_homogeneous, 4, ranks_per_machine=2)
        [True, True, True, True]
        >>> bf.simulate(bf.is_homogeneous, 3, ranks_per_machine=2)
        [False, False, False]
    """
    return len(set(map(len, resolve(group).full_view.machines))) == 1
