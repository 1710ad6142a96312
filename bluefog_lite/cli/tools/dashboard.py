"""Serves a live page that shows a running job, until it is interrupted.

The page is on loopback only. /metrics on the same port is for Prometheus.
"""

import argparse
import contextlib
import socket

from bluefog_lite.cli.arguments import port
from bluefog_lite.cli.launch.dashboard import address_of, listen_for_browsers
from bluefog_lite.cli.tools.status import add_job_arguments, watch_job


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_job_arguments(parser)
    purpose = "by default %(default)s; 0 takes any that is free"
    parser.add_argument("--port", type=port, default=8080, help=purpose)
    parser.add_argument("--listener", type=int, help=argparse.SUPPRESS)  # `bfrun` has opened it.


def run(arguments: argparse.Namespace) -> int:
    from bluefog_lite.monitor.dashboard import serve

    with contextlib.suppress(KeyboardInterrupt):
        updates = watch_job(arguments)
        if arguments.listener is None:
            listener = listen_for_browsers(arguments.port)
            print(f"the dashboard is at {address_of(listener)}", flush=True)
        else:
            listener = socket.socket(fileno=arguments.listener)
        serve(listener, updates)
    return 0
