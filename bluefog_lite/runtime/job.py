"""What a rank needs from the library that connects it to other hosts."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from bluefog_lite.engine.progress import Progress
from bluefog_lite.rendezvous.base import Rendezvous
from bluefog_lite.transport.base import Transport


class Helpers(NamedTuple):
    progress: Progress
    allgather: Callable[[bytes], list[bytes]]


class NetworkBackend:
    """This one connects to nothing: it is a lone process's, or a simulated rank's."""

    backend = "none"
    has_allreduce = False

    def connect(self, meeting: Rendezvous, timeout: float) -> Transport | None:
        """The transport to other hosts. All ranks call it, or none."""
        return None

    def allreduce(self, flat: torch.Tensor, helpers: Helpers) -> None:
        """The library's own sum, in place. All ranks are known to be making this call."""
        raise TypeError("this job has no library with an allreduce")

    def close(self, progress: Progress) -> None:
        """Lets the messages in flight land, and frees the transport. All ranks have left."""

    def abort(self) -> None:
        """Frees what would keep a failed process from exiting, and waits for nobody."""

    def drop_in_child(self) -> None:
        """Keeps a forked child from hiding its parent's death."""
