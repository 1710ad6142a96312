"""Which ranks of a group are alive, and which of them share a machine."""

import copy
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass


class Machines:
    """Sorts ranks into machines, which are numbered in the order of their first ranks.

    Args:
        hosts: The host of each rank of the job.
        ranks_per_machine: If given, each block of this many consecutive ranks counts as one host.
        ranks: The job ranks to sort, in the order of their group. The default is all ranks.
    """

    def __init__(
        self,
        hosts: Sequence[Hashable],
        ranks_per_machine: int | None = None,
        ranks: Sequence[int] | None = None,
    ) -> None:
        self.hosts, self.ranks_per_machine = hosts, ranks_per_machine
        self._ranks = range(len(hosts)) if ranks is None else ranks
        by_host: dict[Hashable, list[int]] = {}
        for rank in self._ranks:
            host = hosts[rank] if ranks_per_machine is None else rank // ranks_per_machine
            by_host.setdefault(host, []).append(rank)
        self.members = list(by_host.values())  # The job ranks of each machine.
        # The number of the machine of each job rank.
        self.of_rank = {rank: number for number, each in enumerate(self.members) for rank in each}

    def after_move(self, rank: int, host: Hashable, present: Sequence[int]) -> "Machines":
        """Return the machines once a rank has come to a host. The `present` ranks keep theirs.

        The number of machines must not change. So the rank joins the others on its host, or else
        takes over a machine that has no ranks present. If there is none, it stays in its old one.
        """
        if rank not in self.of_rank or self.ranks_per_machine is not None:
            return self
        others, own = [each for each in present if each in self.of_rank], self.of_rank[rank]
        shared = [self.of_rank[each] for each in others if self.hosts[each] == host]
        taken = {self.of_rank[each] for each in others}
        free = [number for number in (own, *range(len(self.members))) if number not in taken]
        moved = copy.copy(self)
        moved.hosts = [*self.hosts[:rank], host, *self.hosts[rank + 1 :]]
        choices = [*shared, *free, own]  # The best comes first.
        moved.of_rank = self.of_rank | {rank: choices[0]}
        moved.members = [[] for _ in self.members]
        for each in self._ranks:
            moved.members[moved.of_rank[each]].append(each)
        return moved

    def as_list(self) -> list[int]:
        """Return the machine of each rank of the job. Call this only if all ranks were sorted."""
        return [self.of_rank[rank] for rank in range(len(self.of_rank))]


@dataclass(frozen=True, slots=True)
class View:
    """The live ranks of a group, as one rank sees them. All lists are in the order of the group."""

    epoch: int  # The epoch of the job in which these became the live ranks. The first epoch is 0.
    ranks: Sequence[int]  # The live group ranks.
    job_ranks: Sequence[int]  # The same ranks, as job ranks.
    machines: Sequence[Sequence[int]]  # The live job ranks of each machine that has any.
    machine_numbers: Sequence[int]  # The numbers of those machines.
    machine: int  # The number of this rank's machine.
    local: Sequence[int]  # The live job ranks of this rank's machine.

    @classmethod
    def full(cls, job_rank: int, job_ranks: Sequence[int], machines: Machines) -> "View":
        """Return the view in which all ranks of the group are alive."""
        ranks, numbers = range(len(job_ranks)), range(len(machines.members))
        machine = machines.of_rank.get(job_rank, -1)
        local = machines.members[machine] if machine >= 0 else []
        return cls(0, ranks, job_ranks, machines.members, numbers, machine, local)

    def restricted_to(self, live: Collection[int], epoch: int) -> "View":
        """Return the part of this view that consists of the `live` job ranks."""

        def alive(job_ranks: Sequence[int]) -> tuple[int, ...]:
            return tuple(rank for rank in job_ranks if rank in live)

        pairs = zip(self.ranks, self.job_ranks, strict=True)
        ranks = tuple(rank for rank, job_rank in pairs if job_rank in live)
        numbered = zip(self.machine_numbers, map(alive, self.machines), strict=True)
        left = {number: members for number, members in numbered if members}
        machines = tuple(left.values()), tuple(left), self.machine, alive(self.local)
        return View(epoch, ranks, alive(self.job_ranks), *machines)
