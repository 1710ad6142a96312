"""The synchronizers for gossip through windows, whose ranks may take different numbers of steps."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from bluefog_lite.api.broadcasting import barrier
from bluefog_lite.backends.buckets import Bucket
from bluefog_lite.group.topology import Topology
from bluefog_lite.optim.gossip.windows import PushSumWindows, Windows
from bluefog_lite.optim.synchronizer import Synchronizer
from bluefog_lite.replica.inner import Closure


class WindowSynchronizer(Synchronizer):
    """A synchronizer whose codec is a set of windows."""

    is_asynchronous = True
    windows_type: type[Windows]

    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        gossip = self.pipeline.gossip
        self.windows = gossip.codec = self.windows_type(self.group, gossip.replaced)

    def open_windows(self, topology: Topology) -> None:
        """Create the windows, which start from the current parameters. All ranks must call this."""
        self.windows.open(topology, self._buckets())

    def retire(self) -> None:
        """Also free the windows, whose contents would not fit what a newer optimizer trains."""
        super().retire()
        self.windows.close()

    def make_room_for_a_newer_optimizer(self) -> None:
        self.retire()

    def holds_the_topology(self) -> bool:
        return self.clock.counts_passes and self.windows.is_open  # That is Bluefog's rule.

    def join(self) -> Iterator[None]:
        yield
        barrier(self.group)  # No rank needs the steps of another, so there are none to follow.

    def _run_rule(
        self, is_due: bool, update: Closure | None, errors: list[Exception], has_closure: bool
    ) -> Any:
        if not self.windows.is_open and self.parameters():
            raise RuntimeError("this optimizer has been unregistered, or replaced by a newer one")
        if update is not None and not is_due:
            update = partial(self._update_locally, update)
        return super()._run_rule(is_due, update, errors, has_closure)

    def _update_locally(self, update: Closure) -> Any:
        """Run the inner optimizer in a step that does not communicate."""
        return update()

    def _buckets(self) -> list[Bucket]:
        return self.pipeline.gossip.buckets[""](self.parameters())


class PushSumSynchronizer(WindowSynchronizer):
    """The synchronizer of asynchronous push-sum, which must account for every rank's weight w."""

    windows_type = PushSumWindows
    windows: PushSumWindows

    def _run_rule(
        self, is_due: bool, update: Closure | None, errors: list[Exception], has_closure: bool
    ) -> Any:
        if (membership := self.group.membership) is not None:
            membership.recovery.raise_if_stopped()
            self.group.announce(self.group.view_in(membership.recovery.epoch))
            self.windows.follow(self.group.view)
        return super()._run_rule(is_due, update, errors, has_closure)

    def finish_exchanges(self) -> None:
        self.windows.flush()

    def make_room_for_newcomers(self) -> None:
        """Take in all that is in transit. Every weight is then 1 again, as at the start."""
        with torch.no_grad(), self.inner.copies.following():
            self.changes.detector.check()
            for bucket in self._buckets():
                self.windows.receive(bucket, None, consume=True)
        self.changes.detector.after_step()
        self.windows.weights = []

    def own_state(self) -> dict[str, Any]:
        return {"weights": self.windows.weights}

    def load_own_state(self, state: dict[str, Any]) -> None:
        self.windows.weights = state.get("weights", [])

    def receive_what_is_in_transit(self) -> None:
        if self.windows.is_open:
            with self.inner.copies.following():
                self.settle(consume=True)
            self.changes.detector.after_step()

    def weighted_parameters(self) -> list[torch.Tensor]:
        return self.parameters() if self.windows.is_open else []

    def settle(self, consume: bool) -> list[tuple[list[torch.Tensor], float]]:
        buckets = self._buckets()
        self.changes.detector.check()
        self.windows.flush()
        barrier(self.group)
        settled = [(each.tensors, self.windows.receive(each, None, consume)) for each in buckets]
        barrier(self.group)
        return settled

    def _update_locally(self, update: Closure) -> Any:
        return self.windows.update_locally(self._buckets(), update)
