"""The functions that show where a rank's time and bytes go: its statistics and its timeline."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from bluefog_lite.runtime.state import current


class PeerStats(NamedTuple):
    bytes_sent: int
    seconds_waiting: float


def stats() -> dict[int, PeerStats]:
    """Return how much this rank has sent to each peer, and how long it has waited for each peer.

    The counts start at `init`, and reading them involves no communication. To find a straggler,
    look for the rank that its peers have waited for longest.

    The byte count covers payloads only, including those that a peer read in place from shared
    memory. A wait for several peers counts toward each of those peers. The first millisecond of a
    wait for a peer on the same host may not be counted.

    Returns:
        A dict that maps the rank of each peer that this rank has communicated with to a named
        tuple with the fields ``bytes_sent`` and ``seconds_waiting``.

    Example:
        >>> def main():
        ...     peer = 1 - bf.rank()
        ...     before = bf.stats()[peer].bytes_sent
        ...     bf.neighbor_allreduce(torch.zeros(100, dtype=torch.float32))
        ...     return bf.stats()[peer].bytes_sent - before
        >>> bf.simulate(main, 2)
        [400, 400]
    """
    return {peer: PeerStats(*figures) for peer, figures in current().engine.traffic().items()}


def timeline_start_activity(tensor_name: str, activity_name: str) -> bool:
    """Begin a span in this rank's timeline, and return whether a timeline is being recorded.

    In this variant of `timeline_context`, you end the span with `timeline_end_activity`.
    """
    timeline, row = current().engine.timeline, str(tensor_name)
    if timeline is None:
        return False
    timeline.depths[row] = timeline.depths.get(row, 0) + 1
    timeline.begin(timeline.row_named(row), str(activity_name))
    return True


def timeline_end_activity(tensor_name: str) -> bool:
    """End the latest open span in a row of the timeline, and return whether there was one.

    This variant of `timeline_context` ends a span that `timeline_start_activity` has begun.
    """
    timeline, row = current().engine.timeline, str(tensor_name)
    if timeline is None or not timeline.depths.get(row):
        return False
    timeline.depths[row] -= 1
    timeline.end(timeline.row_named(row))
    return True


@contextlib.contextmanager
def timeline_context(tensor_name: str, activity_name: str) -> Iterator[None]:
    """Record a ``with`` block as a span in the timeline of this rank.

    With ``BLUEFOG_TIMELINE=prefix``, which ``bfrun --timeline-filename`` sets, each rank writes a
    Chrome trace to ``prefix<rank>.json``. Without it, nothing is recorded. Spans may be nested.

    Args:
        tensor_name: The name of the timeline row. It need not be the name of a tensor.
        activity_name: The label of the span.

    Yields:
        None. The span ends when the block exits, even by an exception.

    Example:
        >>> import os
        >>> from pathlib import Path
        >>> from unittest import mock
        >>> def main():
        ...     with bf.timeline_context("model", "forward pass"):
        ...         torch.nn.Linear(4, 1)(torch.ones(4))
        >>> with mock.patch.dict(os.environ, BLUEFOG_TIMELINE="trace"):
        ...     _ = bf.simulate(main, 2)
        >>> "forward pass" in Path("trace0.json").read_text()
        True
    """
    timeline_start_activity(tensor_name, activity_name)
    try:
        yield
    finally:
        timeline_end_activity(tensor_name)
