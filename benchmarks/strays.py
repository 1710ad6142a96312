"""The kinds of stray connection that a port on the internet gets."""

import contextlib
import os
import socket
import ssl
import struct

from bluefog_lite.net.credentials import credentials_for

_DATA = {
    "health check": b"",
    "reset": b"",
    "HTTP": b"GET / HTTP/1.1\r\nHost: example\r\n\r\n",
    "oversized frame": b"\x16\x03\x01\xff\xff" + os.urandom(70_000),
    "half a handshake": b"\x16\x03\x01\x02\x00\x01",
    "wrong ticket": b"T" + b"0" * 32,
}
KINDS = [*_DATA, "wrong secret"]

_context = credentials_for("not the secret of the job").client_context()
_context.verify_mode = ssl.CERT_NONE


def visit(address: tuple[str, int], kind: str) -> None:
    with (
        socket.create_connection(address, 30) as link,
        contextlib.suppress(ssl.SSLError, ConnectionError),
    ):
        if kind == "reset":
            link.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        elif kind == "wrong secret":
            with _context.wrap_socket(link) as encrypted:
                encrypted.recv(1)
        else:
            link.sendall(_DATA[kind])
