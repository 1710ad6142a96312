"""Carries the ranks' reports through the job's store, so that no step depends on them.

A watcher keeps changing one key. The ranks read that key once a second, and post their reports only
while it changes. With a secret, all values are encrypted and authenticated.
"""

import contextlib
import logging
import secrets
import time
import zlib
from collections.abc import Callable

import msgspec

from bluefog_lite.errors import BluefogError
from bluefog_lite.monitor.report import Report
from bluefog_lite.net.credentials import credentials_for
from bluefog_lite.rendezvous.stores import open_store
from bluefog_lite.transport.threads import BackgroundThread, Doorbell

logger = logging.getLogger(__name__)

POST_EVERY_SECONDS = 1.0
_WATCHED_FOR_SECONDS = 10.0  # A watcher on a slow link may be late.
_PAUSE_AFTER_AN_ERROR = 3.0
_CLOSE_SECONDS = 0.5
_LONGEST_REPORT = 1 << 20


class Board:
    """The part of a store that holds the reports of the jobs with one secret."""

    def __init__(self, url: str, secret: str | None) -> None:
        self.store, self._credentials = open_store(url, secret=secret), credentials_for(secret)
        self._topic = f"bluefog:reports:{self._credentials.fingerprint}"
        self._watching = f"{self._topic}:watching", "mark"
        self._seen: dict[str, bytes] | None = None

    def mark_of_watchers(self) -> bytes | None:
        return self.store.get(*self._watching)

    def post(self, report: Report) -> None:
        key, value = f"{report.job}-{report.rank}", zlib.compress(msgspec.msgpack.encode(report))
        self.store.put(self._topic, key, self._credentials.sealed(self._topic, key, value))

    def new_reports(self) -> list[Report]:
        """Ask for reports, and return those that have been posted since the last call."""
        values = self.store.read_all(self._topic)
        self.store.put(*self._watching, secrets.token_hex(8).encode())
        seen, self._seen = values if self._seen is None else self._seen, values
        reports = []
        for key, sealed in values.items():
            if sealed != seen.get(key):
                with contextlib.suppress(zlib.error, msgspec.DecodeError):
                    value = self._credentials.opened(self._topic, key, sealed) or b""
                    data = zlib.decompressobj().decompress(value, _LONGEST_REPORT)
                    reports.append(msgspec.msgpack.decode(data, type=Report))
        return reports


class Publisher:
    """Posts a rank's reports from a thread. Nothing that happens there disturbs the training."""

    def __init__(self, board: Board, job: str, make_report: Callable[[], Report]) -> None:
        self._board, self._job, self._make_report = board, job, make_report
        self._doorbell, self._is_closed = Doorbell(), False
        self._marks: list[bytes | None] = []  # The latest one, once there is any.
        self._watched_until = 0.0
        self._thread = BackgroundThread("reports", self._run, self._on_error)
        self._thread.start()

    def close(self) -> None:
        """Post a last report if anybody watches. A thread that is stuck in the store is left."""
        self._is_closed = True
        self._doorbell.ring()
        self._thread.join(_CLOSE_SECONDS)

    def _run(self) -> None:
        with contextlib.closing(self._board.store):
            while not self._is_closed:
                self._doorbell.sleep(POST_EVERY_SECONDS)
                try:
                    self._post_if_watched()
                except (OSError, BluefogError) as error:
                    logger.debug("the store takes no reports: %s", error)
                    self._doorbell.sleep(0 if self._is_closed else _PAUSE_AFTER_AN_ERROR)

    def _post_if_watched(self) -> None:
        if not self._is_closed:
            before, self._marks = self._marks, [self._board.mark_of_watchers()]
            if before not in ([], self._marks):
                self._watched_until = time.monotonic() + _WATCHED_FOR_SECONDS
        if time.monotonic() < self._watched_until:
            self._board.post(msgspec.structs.replace(self._make_report(), job=self._job))

    def _on_error(self, error: BaseException) -> None:
        logger.warning("this rank sends no more reports, because %s", error)
