"""Serves a tcp:// store, which is also a relay for hosts behind NAT, until it is interrupted.

A job that uses it outlives any of its own hosts. With a secret, only ranks that have the same one
can connect. Without a secret anybody can, so do that only on a network that you trust.
"""

import argparse
import asyncio
import contextlib
import signal
from pathlib import Path

from bluefog_lite.cli.launch.secret import secret_in
from bluefog_lite.net.addresses import describe, host_and_port, listen_for, show
from bluefog_lite.net.credentials import credentials_for
from bluefog_lite.net.hub import Hub
from bluefog_lite.net.processes import allow_many_files
from bluefog_lite.runtime.settings import Options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("url", metavar="tcp://HOST:PORT", help="where the ranks reach this host")
    purpose = "the jobs' secret, in place of BLUEFOG_SECRET; made if it is missing"
    parser.add_argument("--secret-file", type=Path, metavar="FILE", help=purpose)


def run(arguments: argparse.Namespace) -> int:
    if not arguments.url.startswith("tcp://"):
        raise ValueError("the store's URL must be tcp://host:port")
    file, address = arguments.secret_file, host_and_port(arguments.url)
    secret = Options(secret=file and secret_in(file, may_create=True)).secret
    try:
        listener = listen_for(*address, may_be_a_router=secret is not None)
    except OSError as error:
        raise ValueError(f"cannot serve tcp://{show(address)}: {describe(error)}") from None
    allow_many_files()
    hub = Hub(credentials_for(secret), is_independent=True)
    for number in (signal.SIGINT, signal.SIGTERM):  # Let both raise, even under a shell's `&`.
        signal.signal(number, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        audience = "holders of the secret" if secret else "anybody, as it has no secret"
        print(f"serving tcp://{show(address)} to {audience}", flush=True)
        asyncio.run(hub.server.run(listener))
    return 0
