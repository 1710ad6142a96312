"""Makes all ranks of a Lightning `Trainer` act on a signal at the same batch.

Lightning's own handlers communicate, and it broadcasts in every step whether rank 0 has got
SIGTERM. Here a handler only takes note, and the ranks learn of it through `bf.stop_requested`.
"""

import importlib
from typing import Any

import bluefog_lite as bf
from bluefog_lite.integrations._mean import holds_on_any_rank


class Signals:
    """The signals that this rank has got, until the ranks have acted on them."""

    def __init__(self) -> None:
        self._has_sigterm = self._must_requeue = False

    def take_over(self, trainer: Any) -> None:
        """Replace the handlers, before the trainer installs them, and the broadcast."""
        self._connector = connector = trainer._signal_connector
        connector._sigterm_notifier_fn = self._on_sigterm
        connector._slurm_sigusr_handler_fn = self._on_requeue_signal
        trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = self.stop_if_signalled
        package = type(connector).__module__.partition(".trainer.")[0]
        self._exceptions = f"{package}.utilities.exceptions"

    def _on_sigterm(self, *_: object) -> None:
        self._has_sigterm = True
        bf.request_stop()

    def _on_requeue_signal(self, *_: object) -> None:
        self._must_requeue = True
        bf.request_stop()

    def stop_if_signalled(self) -> None:
        """Raise Lightning's exception for SIGTERM on all ranks, if any rank has got a signal."""
        if not bf.stop_requested():
            return
        # The script itself may have asked, and will then stop in its own way.
        has_sigterm, must_requeue = holds_on_any_rank([self._has_sigterm, self._must_requeue])
        if must_requeue:
            type(self._connector)._slurm_sigusr_handler_fn(self._connector, "from SLURM", None)
        if has_sigterm or must_requeue:
            self._has_sigterm = self._must_requeue = False
            self._connector.received_sigterm = True
            raise importlib.import_module(self._exceptions).SIGTERMException
