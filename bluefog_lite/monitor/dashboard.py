"""Serves a job's status on loopback: as a page, as JSON, and as metrics. It changes nothing."""

import socket
import threading
from collections.abc import Iterable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib import resources
from typing import Any
from urllib.parse import urlsplit

import msgspec
from prometheus_client import CONTENT_TYPE_LATEST

from bluefog_lite.monitor.metrics import metrics_of
from bluefog_lite.monitor.status import Job, Status
from bluefog_lite.net.addresses import LOOPBACK

_FILES = {
    "/": ("index.html", "text/html; charset=utf-8"),
    "/page.css": ("page.css", "text/css; charset=utf-8"),
    "/page.js": ("page.js", "text/javascript; charset=utf-8"),
}
# Another site could give its own name the address of loopback, and so read the page.
_OWN_NAMES = (LOOPBACK, "localhost", "::1")
_POLICY = "default-src 'self'; img-src data:; frame-ancestors 'none'"


class _Server(ThreadingHTTPServer):
    status: Status
    json: bytes

    def show(self, job: Job, status: Status) -> None:
        page = msgspec.structs.asdict(status) | {"charts": list(job.charts.values())}
        self.status, self.json = status, msgspec.json.encode(page)

    def handle_error(self, *_: Any) -> None:
        """A browser that hangs up is not worth a traceback in the job's output."""


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = 10

    def do_GET(self) -> None:
        path = urlsplit(self.path).path
        if urlsplit(f"//{self.headers.get('Host')}").hostname not in _OWN_NAMES:
            self.send_error(HTTPStatus.FORBIDDEN, f"Open this page as {LOOPBACK} or localhost")
        elif path == "/status.json":
            self._send(self.server.json, "application/json")
        elif path == "/metrics":
            self._send(metrics_of(self.server.status), CONTENT_TYPE_LATEST)
        elif path in _FILES:
            name, kind = _FILES[path]
            self._send((resources.files(__package__) / "page" / name).read_bytes(), kind)
        else:
            self.send_error(HTTPStatus.NOT_FOUND)

    def _send(self, body: bytes, kind: str) -> None:
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Content-Security-Policy", _POLICY)
        self.send_header("X-Content-Type-Options", "nosniff")
        self.send_header("Cache-Control", "no-store")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: Any) -> None:
        pass


def serve(listener: socket.socket, updates: Iterable[tuple[Job, Status]]) -> None:
    """Answer on a listening socket until `updates` ends."""
    with _Server(listener.getsockname(), _Handler, bind_and_activate=False) as server:
        server.socket.close()
        server.socket = listener
        server.show(Job(), Job().status(0))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            for job, status in updates:
                server.show(job, status)
        finally:
            server.shutdown()
