"""Addresses and listening sockets, for IPv4 and IPv6 alike."""

import contextlib
import errno
import ipaddress
import os
import socket
import ssl
from collections.abc import Sequence
from typing import Any, NamedTuple
from urllib.parse import urlsplit

LOOPBACK = "127.0.0.1"

Address = tuple[str, int]


class HubAddress(NamedTuple):
    """The numeric address at which a hub has answered, and the name that has led there, if any."""

    host: str
    port: int
    name: str = ""


def show(address: Sequence[Any]) -> str:
    host, port = address[:2]
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def host_and_port(url: str, default_port: int | None = None) -> tuple[str, int]:
    """Return the host and the port of a URL, or raise a ValueError that does not quote the URL."""
    with contextlib.suppress(ValueError):  # Its message could quote a part of the password.
        parts = urlsplit(url)
        if parts.hostname and (port := parts.port or default_port):
            return parts.hostname, port
    raise ValueError(
        "a store's URL needs a host and a port, as in tcp://node1:29500. "
        "Special characters in a password must be %-encoded."
    )


def family_of(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def plain(address: Sequence[Any]) -> Address:
    """Return a socket's address without the prefix that an IPv6 socket gives to an IPv4 peer."""
    host, port = address[:2]
    return (host.removeprefix("::ffff:") if "." in host else host), port


def listen_on(host: str, port: int = 0) -> socket.socket:
    """Listen at a numeric address, or with "" on all interfaces."""
    is_dual = not host and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if is_dual else family_of(host)
    options: dict[str, Any] = {"backlog": socket.SOMAXCONN, "dualstack_ipv6": is_dual}
    return socket.create_server((host, port), family=family, **options)


def listen_for(host: str, port: int, may_be_a_router: bool) -> socket.socket:
    """Listen so that connections to `host` arrive, even if that is a router which forwards them."""
    address = str(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][4][0])
    # Debian resolves a host's own name to 127.0.1.1, which other hosts cannot reach.
    if host not in ("localhost", address) and ipaddress.ip_address(address).is_loopback:
        return listen_on("", port)
    try:
        return listen_on(address, port)
    except OSError as error:
        if error.errno == errno.EADDRNOTAVAIL and may_be_a_router:
            return listen_on("", port)
        raise


def describe(error: OSError) -> str:
    """Say why a connection has failed, in words that can follow its address and a colon."""
    if isinstance(error, TimeoutError):
        return "it does not answer"
    if isinstance(error, ssl.SSLCertVerificationError):
        return "it has another secret"
    if isinstance(error, ssl.SSLError):
        return "it hangs up or does not speak TLS, so another program may have the port"
    if error.errno and error.errno > 0:
        return os.strerror(error.errno).lower()
    return error.strerror or str(error) or "it hangs up"
