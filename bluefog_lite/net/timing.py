"""Measures a session from end to end, so also through a relay.

Records carry the sender's time. The two clocks differ by an unknown offset, which is in each
direction's *lag* with opposite signs. So the sum of the two least lags is the round trip.
"""

import math
import struct
from collections import deque
from typing import NamedTuple

_STATUS = struct.Struct("<dd")  # The sender's time, and the least lag that it has seen.
_LAGS_KEPT = 64  # Clocks drift, and routes change.


class LinkTiming(NamedTuple):
    """`busy_seconds` is the total time for which the other end's data has been under way."""

    round_trip_seconds: float
    busy_seconds: float


class Stopwatch:
    """One end's measurements. Each method takes the present time of this end's clock."""

    def __init__(self) -> None:
        self.timing: LinkTiming | None = None
        self._lags: deque[float] = deque(maxlen=_LAGS_KEPT)
        self._offset = self._last_arrival = 0.0

    def status(self, now: float) -> bytes:
        return _STATUS.pack(now, min(self._lags, default=math.nan))

    def on_status(self, body: memoryview, now: float) -> None:
        if len(body) != _STATUS.size:
            return
        sent, their_lag = _STATUS.unpack(body)
        self._lags.append(now - sent)
        if math.isfinite(round_trip := min(self._lags) + their_lag):
            self._offset = min(self._lags) - round_trip / 2
            busy = self.timing.busy_seconds if self.timing else 0.0
            self.timing = LinkTiming(max(round_trip, 0.0), busy)

    def on_data(self, sent: float | None, now: float) -> None:
        """Count a record's time under way. A payload's parts follow its frame without a pause."""
        start, self._last_arrival = self._last_arrival, now
        if self.timing is not None:
            start = start if sent is None else max(start, sent + self._offset)
            round_trip, busy = self.timing
            self.timing = LinkTiming(round_trip, busy + max(now - start, 0.0))
