"""From the events of the ranks: whether the job has failed, because of whom, and its exit code."""

import signal
from dataclasses import dataclass


@dataclass
class _Rank:
    stage: str = "running"  # then joining, joined, leaving, and left or dropped
    exception: str = ""
    hindrance: str = ""  # why it could not leave in order, after its script had ended
    code: int | None = None

    def blames_another(self) -> bool:
        story = self.exception or ("" if self.code else self.hindrance)
        return story.startswith("PeerLostError")

    def disagrees_with_others(self) -> bool:
        """Whether it ended over how the ranks' calls fit together, which no survivor can mend."""
        return self.exception.startswith(("MismatchError", "StallError"))


class Verdict:
    def __init__(self, processes: int = 1, is_one_host: bool = True) -> None:
        self.continues = False  # the job goes on after a loss, and has one process for each rank
        self._processes = processes
        self._is_one_host = is_one_host
        self._losses: dict[int, str] = {}
        self._resigned: dict[int, str] = {}  # when each rank left that the others still needed
        self._is_stranded = False
        self._ranks: dict[int, _Rank] = {}  # in the order in which they began to end
        self._all_must_join = False

    def record(self, rank: int, event: str) -> None:
        word, _, detail = event.partition(" ")
        if word == "lost":
            lost, _, story = detail.partition(" ")
            self._losses[int(lost)] = story
            return
        if word == "resigned":
            early, _, seconds = detail.partition(" ")
            self._resigned[int(early)] = seconds
            self._losses[int(early)] = (
                f"rank {early} was lost after {seconds} s: it left while others still needed it"
            )
            return
        if word == "stranded":  # on one host no rank is cut off, so the store is lost for all
            self._is_stranded = self._is_one_host
            return
        self.continues |= event == "joined to continue" and self._processes > 1
        state = self._ranks.setdefault(rank, _Rank())
        if word in ("joining", "joined"):
            self._all_must_join |= detail == "all"
        elif state.stage in ("running", "joining", "joined") and not state.exception:
            self._ranks[rank] = self._ranks.pop(rank)
        if word == "raised":
            state.exception = detail
        elif word == "hindered":
            state.hindrance = detail
        elif word == "exited":
            state.code = int(detail)
        else:
            state.stage = word

    def have_ended(self, ranks: list[int]) -> None:
        for rank in ranks:
            state = self._ranks.setdefault(rank, _Rank())
            state.code = 255 if state.code is None else state.code

    def is_decided(self) -> bool:
        """Whether a job that `continues` has nobody left to wait for."""
        # A rank that has finished early may still be writing its results.
        at_work = {rank for rank in self._resigned if not self._state(rank).exception}
        others = set(range(self._processes)) - (set(self._losses) - at_work)
        ended = {rank for rank, state in self._ranks.items() if state.code is not None}
        return self._is_stranded or (others <= ended and bool(others or ended))

    def summary(self) -> list[str]:
        lines = []
        for rank, story in self._losses.items():
            if self._has_finished_early(rank):
                lines.append(f"rank {rank} finished early, after {self._resigned[rank]} s")
                continue
            fault = self._fault(rank, self._state(rank))
            lines.append(story + (f" ({fault[1].removeprefix(f'rank {rank} ')})" if fault else ""))
        if lines and (finishers := self._finishers()):
            finishers += filter(self._has_finished_early, self._resigned)
            lines.append(f"{len(finishers)} of {self._processes} ranks have finished")
        return lines

    def _state(self, rank: int) -> _Rank:
        return self._ranks.get(rank, _Rank())

    def _has_finished_early(self, rank: int) -> bool:
        state = self._state(rank)
        is_clean = state.code == 0 and not (state.exception or state.hindrance)
        return rank in self._resigned and is_clean

    def _finishers(self) -> list[int]:
        return [rank for rank, state in self._ranks.items() if state.stage == "left"]

    def culprit(self) -> tuple[int, str] | None:
        """The exit code and the story of the first rank to go wrong, if one has."""
        ranks = self._ranks
        if self.continues and (finishers := self._finishers()):
            ranks = {
                rank: state
                for rank, state in ranks.items()
                if rank in finishers or state.disagrees_with_others()
            }
        # A rank that has lost a peer only reports another's fault.
        order = sorted(ranks, key=lambda rank: ranks[rank].blames_another())
        return next(filter(None, (self._fault(rank, ranks[rank]) for rank in order)), None)

    def _fault(self, rank: int, state: _Rank) -> tuple[int, str] | None:
        if state.exception:
            return max(state.code or 1, 1), f"rank {rank} raised {state.exception}"
        if state.code is None or self._has_finished_early(rank):
            return None
        if state.code < 0:
            return 128 - state.code, f"rank {rank} was killed by {_signal_name(-state.code)}"
        if state.code > 0:
            return state.code, f"rank {rank} exited with code {state.code}"
        if state.hindrance:
            return 1, f"rank {rank} could not shut down: {state.hindrance}"
        if state.stage in ("joining", "joined", "leaving"):
            return 1, f"rank {rank} ended without shutting down, as by os._exit()"
        if state.stage == "dropped":
            return 1, f"rank {rank} ended before the job did"
        if state.stage == "running" and self._all_must_join:
            return 1, f"rank {rank} ended without calling bf.init(), which the others did"
        return None

    def have_all_left(self) -> bool:
        """Whether the ranks have parted in order, so that none can be waiting for another."""
        return any(state.stage == "left" for state in self._ranks.values()) and not any(
            state.stage in ("joining", "joined") for state in self._ranks.values()
        )

    def is_someone_parting(self) -> bool:
        """Whether a rank that has finished is waiting for the others, with its exit code."""
        return any(s.stage == "leaving" and s.code is None for s in self._ranks.values())


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
