"""Turns the timeline on, and lets the user add to it."""

import contextlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from bluefog_lite.engine.timeline import Timeline, TracedOperation
from bluefog_lite.errors import BluefogError
from bluefog_lite.runtime import settings
from bluefog_lite.runtime.context import Context, current, slot


def follow_timeline_variable(context: Context) -> None:
    prefix, mine = settings.text("BLUEFOG_TIMELINE"), slot.get()
    if not prefix:
        return
    path = Path(f"{prefix}{context.rank}.json").absolute()
    if mine.timeline is None or mine.timeline.path != path or not path.exists():
        try:
            mine.timeline = Timeline(path, context.rank)
        except OSError as error:
            raise BluefogError(f"BLUEFOG_TIMELINE: cannot write {path}: {error.strerror}") from None
    context.timeline = mine.timeline
    context.engine.make_operation = partial(TracedOperation, mine.timeline)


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
    if (timeline := current().timeline) is None:
        return False
    row = str(tensor_name)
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
    timeline, row = current().timeline, str(tensor_name)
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
