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
    """Begins a span in the row `tensor_name`. Spans may nest. False if there is no timeline."""
    if (timeline := current().timeline) is None:
        return False
    row = str(tensor_name)
    timeline.depths[row] = timeline.depths.get(row, 0) + 1
    timeline.begin(timeline.row_named(row), str(activity_name))
    return True


def timeline_end_activity(tensor_name: str) -> bool:
    """Ends the latest span in that row. False if none is open."""
    timeline, row = current().timeline, str(tensor_name)
    if timeline is None or not timeline.depths.get(row):
        return False
    timeline.depths[row] -= 1
    timeline.end(timeline.row_named(row))
    return True


@contextlib.contextmanager
def timeline_context(tensor_name: str, activity_name: str) -> Iterator[None]:
    """A span for this block."""
    timeline_start_activity(tensor_name, activity_name)
    try:
        yield
    finally:
        timeline_end_activity(tensor_name)
