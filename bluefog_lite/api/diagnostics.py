"""The functions that show where a rank's time and bytes go: its statistics and its timeline.

The timeline is a trace file with named rows of time spans. `timeline.depths` counts the user's open
spans in each row.
"""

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
    """Begin a span of your own in the timeline of this rank.

    End the span with `timeline_end_activity`, or use `timeline_context` for both steps. Spans may
    be nested. A timeline is recorded only if ``BLUEFOG_TIMELINE`` is set to a file prefix, as
    ``bfrun --timeline-filename`` does.

    Args:
        tensor_name: The name of the timeline row. It need not be the name of a tensor.
        activity_name: The label of the span.

    Returns:
        True if the span was begun, or False if no timeline is being recorded.

    Example:
        >>> import os
        >>> from unittest import mock
        >>> def main():
        ...     started = bf.timeline_start_activity("data", "load batch")
        ...     bf.timeline_end_activity("data")
        ...     return started
        >>> with mock.patch.dict(os.environ, BLUEFOG_TIMELINE="trace"):
        ...     bf.simulate(main, 2)
        [True, True]
    """
    timeline, row = current().engine.timeline, str(tensor_name)
    if timeline is None:
        return False
    timeline.depths[row] = timeline.depths.get(row, 0) + 1
    timeline.begin(timeline.row_named(row), str(activity_name))
    return True


def timeline_end_activity(tensor_name: str) -> bool:
    """End the most recent open span in a row of the timeline.

    Args:
        tensor_name: The name of the row, as passed to `timeline_start_activity`.

    Returns:
        True if a span was ended, or False if the row has no open span or no timeline is being
        recorded.

    Example:
        >>> import os
        >>> from unittest import mock
        >>> def main():
        ...     bf.timeline_start_activity("data", "load batch")
        ...     return bf.timeline_end_activity("data"), bf.timeline_end_activity("data")
        >>> with mock.patch.dict(os.environ, BLUEFOG_TIMELINE="trace"):
        ...     bf.simulate(main, 1)
        [(True, False)]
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

    With ``BLUEFOG_TIMELINE=prefix``, each rank writes a Chrome trace to ``prefix<rank>.json``.
    Without that variable, the block runs and nothing is recorded.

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
