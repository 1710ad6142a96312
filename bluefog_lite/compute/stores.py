"""Chooses whether a result that peers will read next is written through the cache, or past it.

Between cores with a common cache, through is about twice as fast. Between sockets or chiplets it is
about twice as slow, as every line must be taken back from the other side. Where a rank runs is up
to the system and may change, so the other way is tried every so often. The bits are the same.
"""

from bluefog_lite.compute.mixing import BYPASS_CACHE_FROM

_CHOOSE_FROM = 256 << 10
_PERIOD = 256  # peers count alike, so their trials fall together
_TRIAL = 4  # the first two calls only move the buffers into the cache or out of it


class StoreChoice:
    def __init__(self) -> None:
        self._bypass = False
        self._calls = 0
        self._best = [float("inf")] * 2  # seconds a byte: just before the trial, and at its end

    def bypass_cache(self, nbytes: int) -> bool:
        if _CHOOSE_FROM <= nbytes < BYPASS_CACHE_FROM:
            return self._bypass != (self._calls >= _PERIOD - _TRIAL)
        return nbytes >= BYPASS_CACHE_FROM

    def record(self, nbytes: int, seconds: float) -> None:
        if not _CHOOSE_FROM <= nbytes < BYPASS_CACHE_FROM:
            return
        self._calls += 1
        left = _PERIOD - self._calls
        if left < 2 or _TRIAL <= left < _TRIAL + 8:
            self._best[left < 2] = min(self._best[left < 2], seconds / nbytes)
        if left == 0:
            usual, tried = self._best
            self._bypass ^= tried < 0.9 * usual
            self._calls, self._best = 0, [float("inf")] * 2
