"""Records the calls of the fast path in a timeline, as `TracedOperation` does for the engine's."""

from array import array
from collections.abc import Sequence

from bluefog_lite.engine.fast.header import HeaderTemplate
from bluefog_lite.engine.operation import Operation, Owner
from bluefog_lite.engine.task import Task
from bluefog_lite.engine.timeline import Timeline, TracedOperation
from bluefog_lite.engine.wire.frames import OpId

_TEXTS_KEPT = 4096


class Tracer:
    """What the traces of one `FastPath` share."""

    def __init__(self, timeline: Timeline, sources: Sequence[int]) -> None:
        self.timeline = timeline
        # C writes the start and the end of each mix here, and adds the third item to both.
        self.times = array("q", [0, 0, timeline.offset])
        self.texts: dict[bytes, tuple[bytes, bytes]] = {}  # By `HeaderTemplate.head`.
        self._sources = tuple(sources)

    def make_texts(self, template: HeaderTemplate) -> tuple[bytes, bytes]:
        """Return the byte templates of a call's start, and of its two spans and its end."""
        timeline, nbytes = self.timeline, len(self._sources) * template.nbytes
        begin = timeline.begin_template(template.key, template.description)
        waiting = timeline.span_template("waiting", self._sources, nbytes)
        mixing = timeline.span_template("mixing", self._sources, nbytes)
        if len(self.texts) > _TEXTS_KEPT:
            self.texts.clear()
        self.texts[template.head] = begin, waiting + mixing + timeline.end_template
        return self.texts[template.head]


class Trace:
    """The record of one call. A blocking call writes its start with its end, which is quicker."""

    __slots__ = ("_count", "_row", "_since", "_template", "_tracer")

    def __init__(self, tracer: Tracer, template: HeaderTemplate, count: int, blocks: bool) -> None:
        self._tracer, self._template, self._count = tracer, template, count
        self._since = tracer.timeline.now()
        self._row = None if blocks else self._write_start()

    def write_end(self) -> None:
        """Write the spans of the call, which has just ended, and its start if that is missing."""
        tracer, template, since, row = self._tracer, self._template, self._since, self._row
        timeline, (start, stop, _) = tracer.timeline, tracer.times
        begin, rest = tracer.texts.get(template.head) or tracer.make_texts(template)
        end = stop if template.is_small else timeline.now()
        if row is None:
            row = timeline.peek_row()
            text = begin % (row, since, self._count)
        else:
            text = b""
            timeline.free_row(row)
        text += rest % (row, since, start - since, row, start, stop - start, row, end)
        timeline.append(text)

    def continued_in(self, owner: Owner, op_id: OpId, task: Task) -> Operation:
        """Return an operation that finishes the call, and records that in the same row."""
        row = self._row or self._write_start()
        return TracedOperation(self._tracer.timeline, owner, op_id, task, row)

    def _write_start(self) -> int:
        timeline, template = self._tracer.timeline, self._template
        row = timeline.take_row()
        self._since = timeline.now()  # Another operation may have had the row meanwhile.
        begin = timeline.begin_template(template.key, template.description)
        timeline.append(begin % (row, self._since, self._count))
        return row
