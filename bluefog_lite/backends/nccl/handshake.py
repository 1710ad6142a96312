"""How neighbors agree on a round, so that every NCCL send has its receive, whatever goes wrong.

First each rank sends each peer an *offer*, which says what it will send and whether it will
receive. It checks the offers that it gets, and allocates its receive buffers. It then sends an
*acceptance*, which it cannot take back. A transfer is made exactly if both of its ends have
accepted. A rank whose source has failed therefore still serves its other peers, and only then
raises its error.

After the transfer, each rank tells each peer whether it has ended without an abort. In a job that
goes on after a rank is lost, a message is sent again through the host if either end has aborted.

In a hierarchical average, the ranks of a machine act as one *team*. They accept only if the offers
fit on all of them, and afterwards tell each other whether all of their sources have accepted.
"""

import struct
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch

from bluefog_lite.backends.nccl.call import GpuCall
from bluefog_lite.backends.nccl.transfer import Receipt, Substitutes, Transfer
from bluefog_lite.backends.operand import Operand
from bluefog_lite.compute.buffer import NOTHING, Buffer, as_tensor, on_device
from bluefog_lite.compute.mixing import Mixer
from bluefog_lite.engine.task import Exchange, Place, Task
from bluefog_lite.engine.wire.failure import Failure
from bluefog_lite.engine.wire.messages import Message
from bluefog_lite.errors import BluefogError, MismatchError

_OFFER = struct.Struct("<??dQ")
_ENDED, _ABORTED = b"e", b"a"  # A lost peer seems to send no bytes.


class Offer(NamedTuple):
    sends: bool
    receives: bool
    weight: float
    nbytes: int
    extra: bytearray


class Handshake:
    """One rank's side of an exchange of bytes with its neighbors.

    Args:
        messages: The bytes on the GPU for each destination.
        weights: The weights that the destinations apply, unless they are 1.
        senders: Further peers that may offer to send, although their tensors are not wanted.
        extra: Bytes that go to every peer with the offer.
        own: The bytes that stand in for those of a source that gets no message itself.
    """

    def __init__(
        self,
        call: GpuCall,
        messages: Mapping[int, torch.Tensor],
        sources: Sequence[int],
        weights: Mapping[int, float] | None = None,
        senders: Sequence[int] = (),
        extra: bytes = b"",
        own: torch.Tensor | None = None,
    ) -> None:
        # The offer of each peer that is not lost, once the first step is over.
        self.offers: dict[int, Offer] = {}
        self._engine, self._queue, self._goes_on = call.engine, call.queue, call.may_be_retried
        self._messages, self._sources, self._extra, self._own = messages, sources, extra, own
        self._receipt: Receipt | None = call.new_receipt(len(sources)) if call.runs_ahead else None
        self._own_offers = {}
        for peer in sorted({*messages, *sources, *senders}):
            weight = 1.0 if weights is None else weights.get(peer, 0.0)
            nbytes = len(messages[peer]) if peer in messages else 0
            offer = _OFFER.pack(peer in messages, peer in sources, weight, nbytes)
            self._own_offers[peer] = offer + extra
        self.inboxes: dict[int, torch.Tensor] = {}  # The receive buffer of each source.
        self._resent: dict[int, bytearray] = {}
        self._outcomes: dict[int, bytearray] = {}
        self._failed: dict[int, Failure] = {}  # The peers that failed, before or after accepting.
        self._failed_before: set[int] | None = None  # Those known when the transfer was launched.
        self._team_problems: dict[int, bytearray] = {}  # The text is empty for a rank without one.
        self._advice = ""

    def task(self, description: str, advice: str) -> tuple[Task, Transfer]:
        """Return the task of a plain exchange. `advice` ends the error for offers that do not fit.

        The task *commits* at the step with the acceptances. From then on, a peer's failure does not
        fail the task, and is only recorded in `_failed`.
        """
        peers, ready = list(self._own_offers), self._queue.gpu.take_over([*self._messages.values()])
        transfer = Transfer(self._queue, self.exchange, ready, 1, may_fail=True)
        transfer.receipt, transfer.substitutes = self._receipt, self._substitutes
        outcome = signal(peers)
        outcome.sink = _ReadAll(self._outcomes.update)

        def add_outcome() -> None:
            own = Buffer(memoryview(_ENDED if transfer.has_ended else _ABORTED))
            outcome.sends = [(peer, own, 1.0) for peer in peers]

        outcome.prepare = add_outcome
        steps = [self._offer(advice), signal(peers), Exchange(sink=transfer), outcome]
        if self._goes_on:
            steps.append(resend := signal(peers))
            resend.sink = _ReadAll(self._resent.update)
            resend.prepare = lambda: self._resend(resend, transfer)
        task = Task(description, steps, advice=advice, commits_at=1, left_out=self._failed)
        return task, transfer

    def team_task(
        self,
        description: str,
        advice: str,
        team: Sequence[int],
        own: torch.Tensor,
        launch: Callable[[], None],
    ) -> tuple[Task, Transfer]:
        """Return the task of a team, whose `launch` works on `own` and calls `exchange`."""
        self._receipt = None  # It could not confirm the team's collectives.
        peers, mates = list(self._own_offers), [rank for rank in team if rank != self._engine.rank]
        report = signal(mates)

        def add_problem() -> None:
            text = Buffer(memoryview((self.problem() or "").encode()))
            report.sends = [(mate, text, 1.0) for mate in mates]

        def launch_with_all_mates() -> None:
            if failed := self._failed.keys() & mates:  # The team's collectives would hang.
                raise BluefogError(self._failed[min(failed)].text)
            self._failed_before = set(self._failed)
            launch()

        report.prepare, report.sink = add_problem, _ReadAll(self._team_problems.update)
        transfer = Transfer(self._queue, launch_with_all_mates, self._queue.gpu.take_over([own]), 2)
        # The confirmations take the same way as the data.
        confirmations = [signal(mates), signal(peers), signal(mates)]
        for step in confirmations:
            step.prepare = self.require_no_late_failure
        steps = [self._offer(advice), signal(mates), signal(peers), report, Exchange(sink=transfer)]
        task = Task(description, steps + confirmations, advice=advice, commits_at=2)
        task.left_out = self._failed
        return task, transfer

    def exchange(self) -> None:
        """Queue the transfers with the peers that have accepted."""
        if self._failed_before is None:
            self._failed_before = set(self._failed)
        sends = [(peer, self._messages[peer]) for peer in self._destinations()]
        receives = [each for each in self.inboxes.items() if each[0] not in self._failed_before]
        self._queue.everyone.exchange(sends, receives)
        if self._receipt is not None:
            self._receipt.exchange(self._queue.everyone, list(dict(sends)), list(dict(receives)))
        for peer, message in sends:
            self._engine.add_bytes_sent(peer, len(message))

    def received(self, kind: str) -> dict[int, torch.Tensor]:
        """Return each source's bytes for the current stream, or raise. Lost ones are left out."""
        self.require_success(kind)
        gpu = self._queue.gpu
        lost = {peer for peer, outcome in self._outcomes.copy().items() if not outcome}
        received = {peer: inbox for peer, inbox in self.inboxes.items() if peer not in lost}
        gpu.hand_back(list(received.values()))
        for peer, data in self._resent.items():
            if len(data) == len(received[peer]):
                received[peer] = on_device(as_tensor(memoryview(data), torch.uint8), gpu.device)
            else:
                del received[peer]
        return received

    def problem(self) -> str | None:
        """Return why a source of this rank or of its team will send nothing, if that is so."""
        own = (self._failed[peer].text for peer in self._sources if peer in self._failed)
        of_the_team = (text.decode() for text in self._team_problems.values() if text)
        return next(own, None) or next(of_the_team, None)

    def require_success(self, kind: str) -> None:
        """Raise an error if NCCL has failed, or a source of this rank or of its team has."""
        self._queue.check()
        if failed := self._failed.keys() & self._sources:
            raise self._failed[min(failed)].exception(kind)
        if problem := self.problem():
            raise MismatchError(f"{kind}: {problem}")

    def _substitutes(self) -> Substitutes | None:
        """Return this rank's message for each source, if it has the same form as the source's."""
        substitutes: Substitutes = []
        for peer, inbox in self.inboxes.items():
            own = self._messages.get(peer, self._own)
            if own is None or len(own) != len(inbox) or self.offers[peer].extra != self._extra:
                return None
            substitutes.append((inbox, own))
        return substitutes

    def _destinations(self) -> list[int]:
        """Return the peers that receive from this rank."""
        failed = self._failed if self._failed_before is None else self._failed_before
        peers = (peer for peer in self._messages if peer in self.offers and peer not in failed)
        return [peer for peer in peers if self.offers[peer].receives]

    def require_no_late_failure(self) -> None:
        """Raise an error if a peer has failed since the launch, and may have sent garbage."""
        if failed := self._failed.keys() - (self._failed_before or ()):
            raise self._failed[min(failed)].exception("NCCL has been aborted")

    def _offer(self, advice: str) -> Exchange:
        step, self._advice = signal(list(self._own_offers)), advice
        step.sends = [(peer, Buffer(memoryview(x)), 1.0) for peer, x in self._own_offers.items()]
        step.sink = _ReadAll(self._take_offers)
        return step

    def _take_offers(self, messages: dict[int, bytearray]) -> None:
        """Check the offers and allocate. A rank that runs out of memory here can still withdraw."""
        for peer, message in messages.items():
            if message:
                sends, receives, weight, nbytes = _OFFER.unpack_from(message)
                self.offers[peer] = Offer(sends, receives, weight, nbytes, message[_OFFER.size :])
        for peer in self._sources:
            if peer not in self.offers:  # It is lost.
                continue
            if not self.offers[peer].sends:
                raise MismatchError(
                    f"rank {self._engine.rank} expects data from rank {peer}, but rank {peer} does "
                    f"not send to it. {self._advice}"
                )
            self.inboxes[peer] = self._queue.gpu.empty(self.offers[peer].nbytes)

    def _resend(self, step: Exchange, transfer: Transfer) -> None:
        """Fill in the step that sends through the host what NCCL may have spoilt."""
        alive = (peer for peer, outcome in self._outcomes.items() if outcome)
        spoilt = {
            peer for peer in alive if self._outcomes[peer] != _ENDED or not transfer.has_ended
        }
        step.sources = [peer for peer in self.inboxes if peer in spoilt]
        if peers := spoilt.intersection(self._destinations()):
            transfer.ready.synchronize()  # This thread's stream may not be the caller's.
        step.sends = [
            (peer, Operand(self._engine, self._messages[peer]).staged(), 1.0) for peer in peers
        ]


class _ReadAll(Place):
    """Receives the payloads of all sources, and passes them to a function as a dict by rank."""

    def __init__(self, use: Callable[[dict[int, bytearray]], None]) -> None:
        self._use = use
        self._inboxes = inboxes = dict[int, bytearray]()

        def places(messages: list[Message]) -> list[Buffer]:
            inboxes.update({each.peer: bytearray(each.nbytes) for each in messages})
            return [Buffer(memoryview(inboxes[each.peer])) for each in messages]

        super().__init__(places)

    def drain(self, mixer: Mixer) -> bool:
        if is_done := super().drain(mixer):
            self._use(self._inboxes)
        return is_done


def signal(peers: Sequence[int]) -> Exchange:
    """Return a step that sends an empty message to each peer, and receives one from each."""
    return Exchange([(peer, NOTHING, 1.0) for peer in peers], peers, substitute=(NOTHING, 0))
