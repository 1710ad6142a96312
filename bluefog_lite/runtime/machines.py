"""Which ranks count as one machine."""

from collections.abc import Hashable, Sequence


class Machines:
    """Machines are numbered in the order of their lowest ranks."""

    def __init__(self, hosts: Sequence[Hashable], ranks_per_machine: int | None = None) -> None:
        """`hosts` names each rank's host. `ranks_per_machine` overrides it, in runs of ranks."""
        if ranks_per_machine is not None:
            hosts = [rank // ranks_per_machine for rank in range(len(hosts))]
        numbers = {host: number for number, host in enumerate(dict.fromkeys(hosts))}
        self.of_rank = [numbers[host] for host in hosts]
        self.members: list[list[int]] = [[] for _ in numbers]
        for rank, machine in enumerate(self.of_rank):
            self.members[machine].append(rank)

    def ranks_beside(self, rank: int) -> list[int]:
        """The ranks of this rank's machine, itself included."""
        return self.members[self.of_rank[rank]]

    def is_homogeneous(self) -> bool:
        return len({len(ranks) for ranks in self.members}) == 1
