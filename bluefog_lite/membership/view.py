"""The ranks that take part in an operation."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from bluefog_lite.runtime.machines import Machines


@dataclass(frozen=True, slots=True)
class View:
    epoch: int  # how often they have changed
    ranks: Sequence[int]
    machines: Sequence[Sequence[int]]  # the ranks of each machine that has any
    machine_numbers: Sequence[int]  # of those
    near: Sequence[int]  # the ranks of this rank's machine

    @classmethod
    def everyone(cls, rank: int, machines: Machines) -> "View":
        ranks, numbers = range(len(machines.of_rank)), range(len(machines.members))
        return cls(0, ranks, machines.members, numbers, machines.ranks_beside(rank))

    def without(self, lost: Collection[int]) -> "View":
        def rest(ranks: Sequence[int]) -> tuple[int, ...]:
            return tuple(rank for rank in ranks if rank not in lost)

        pairs = zip(self.machine_numbers, map(rest, self.machines), strict=True)
        left = {number: ranks for number, ranks in pairs if ranks}
        machines, numbers = tuple(left.values()), tuple(left)
        return View(self.epoch + 1, rest(self.ranks), machines, numbers, rest(self.near))
