"""Runs `bluefog dashboard` beside a job, for `bfrun --dashboard`."""

import os
import secrets
import socket
import subprocess
import sys
from contextlib import ExitStack

from bluefog_lite.cli.arguments import Hosts
from bluefog_lite.cli.launch import addresses
from bluefog_lite.cli.launch.direct import temporary_store
from bluefog_lite.cli.launch.shim import end_with_parent
from bluefog_lite.net.addresses import LOOPBACK, describe


def listen_for_browsers(port: int) -> socket.socket:
    try:
        return socket.create_server((LOOPBACK, port))
    except OSError as error:
        raise ValueError(f"the dashboard cannot use the port {port}: {describe(error)}") from None


def address_of(listener: socket.socket) -> str:
    return f"http://{LOOPBACK}:{listener.getsockname()[1]}"


def store_for_mpi(hosts: Hosts | None, ranks: dict[str, str], cleanup: ExitStack) -> None:
    """Give the ranks' environment a store for their reports, since MPI needs none itself."""
    if hosts or addresses.spans_an_allocation(hosts):
        secret = ranks["BLUEFOG_SECRET"] = ranks.get("BLUEFOG_SECRET") or secrets.token_hex(32)
        interfaces = ranks.get("BLUEFOG_INTERFACE", "")
        ranks["BLUEFOG_STATUS_URL"], hub = addresses.start_hub(None, hosts, interfaces, secret)
        cleanup.callback(hub.process.kill)
        cleanup.callback(hub.release)
    else:
        ranks["BLUEFOG_STATUS_URL"] = temporary_store(cleanup)


def start_dashboard(port: int, ranks_environment: dict[str, str], cleanup: ExitStack) -> str:
    """Start the process, and return the page's address.

    It learns the store's URL from a variable, because that may hold a password.
    """
    names = ("BLUEFOG_STATUS_URL", "BLUEFOG_SECRET")
    with listen_for_browsers(port) as listener:
        command = [sys.executable, "-P", "-m", "bluefog_lite.cli.bluefog", "dashboard"]
        process = subprocess.Popen(
            [*command, "--listener", str(listener.fileno())],
            env=os.environ | {name: ranks_environment.get(name, "") for name in names},
            stdin=subprocess.DEVNULL,
            pass_fds=[listener.fileno()],
            start_new_session=True,  # After Ctrl-C, it still shows how the ranks stop.
            preexec_fn=end_with_parent,
        )
        cleanup.callback(process.wait)
        cleanup.callback(process.kill)
        return address_of(listener)
