"""The functions that show where a rank's time and bytes go: its figures and its timeline."""

import contextlib
import numbers
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch

from bluefog_lite.monitor.report import LONGEST_NAME, MOST_SCALARS
from bluefog_lite.runtime.state import current

Scalar = float | torch.Tensor


class PeerStats(NamedTuple):
    bytes_sent: int
    seconds_waiting: float


def stats() -> dict[int, PeerStats]:
    """Return how much this rank has sent to each peer, and how long it has waited for each peer.

    The counts start at `init`, and reading them involves no communication. A peer may be late only
    because it waits for another, so use ``bluefog status`` to find a straggler.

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
    traffic = current().engine.traffic().items()
    return {peer: PeerStats(each.bytes_sent, each.seconds_waited) for peer, each in traffic}


def report(values: Mapping[str, Scalar] | None = None, /, **named: Scalar) -> None:
    """Show numbers of your own, such as the loss, beside this rank on the dashboard.

    Each name keeps its latest value. The call does not communicate, and does not wait for a GPU.

    Args:
        values: Numbers or tensors of one element, by names of up to 64 characters.
        **named: More of them. A rank can report up to 32 names in all.

    Returns:
        None.

    Example:
        >>> def main():
        ...     return bf.report({"eval/accuracy": 0.9}, loss=torch.tensor(0.25))
        >>> bf.simulate(main, 2)
        [None, None]
    """
    meter, given = current().meter, {**(values or {}), **named}
    if len(meter.scalar_names().union(given)) > MOST_SCALARS:
        raise ValueError(f"bf.report takes at most {MOST_SCALARS} names on a rank")
    for name, value in given.items():
        if not isinstance(name, str) or not 0 < len(name) <= LONGEST_NAME:
            raise ValueError(f"bf.report takes names of 1 to {LONGEST_NAME} characters")
        if isinstance(value, torch.Tensor) and value.numel() == 1 and not value.is_complex():
            value = value.detach()
        elif not isinstance(value, numbers.Real):
            raise TypeError(f"bf.report: {name} must be a real number, or a tensor that holds one")
        meter.set_scalar(name, value)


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
