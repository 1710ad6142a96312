"""From the events of the ranks: whether the job has failed, because of whom, and its exit code."""

import signal
from dataclasses import dataclass


@dataclass
class _Rank:
    stage: str = "running"  # then joining, joined, leaving, left
    exception: str = ""
    code: int | None = None


class Verdict:
    def __init__(self) -> None:
        self._ranks: dict[int, _Rank] = {}  # in the order in which they began to end
        self._all_must_join = False

    def record(self, rank: int, event: str) -> None:
        word, _, detail = event.partition(" ")
        state = self._ranks.setdefault(rank, _Rank())
        if word in ("joining", "joined"):
            self._all_must_join |= detail == "all"
        elif state.stage in ("running", "joining", "joined") and not state.exception:
            self._ranks[rank] = self._ranks.pop(rank)
        if word == "raised":
            state.exception = detail
        elif word == "exited":
            state.code = int(detail)
        else:
            state.stage = word

    def culprit(self) -> tuple[int, str] | None:
        """The exit code and the story of the first rank to go wrong, if one has."""
        # A rank that has lost a peer only reports another's fault.
        for rank, state in sorted(
            self._ranks.items(), key=lambda item: item[1].exception.startswith("PeerLostError")
        ):
            if state.exception:
                return max(state.code or 1, 1), f"rank {rank} raised {state.exception}"
            if state.code is None:
                continue
            if state.code < 0:
                return 128 - state.code, f"rank {rank} was killed by {_signal_name(-state.code)}"
            if state.code > 0:
                return state.code, f"rank {rank} exited with code {state.code}"
            if state.stage in ("joining", "joined", "leaving"):
                return 1, f"rank {rank} ended without shutting down, as by os._exit()"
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
