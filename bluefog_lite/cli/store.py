"""Serves a tcp:// rendezvous until it is interrupted.

A job with on_failure="continue" needs one that no rank hosts. It has no password, so serve it only
on a network that you trust.
"""

import argparse
import contextlib
import signal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("url", metavar="tcp://HOST:PORT", help="an address of this host")


def run(arguments: argparse.Namespace) -> int:
    from bluefog_lite.rendezvous.stores import TcpStore, host_and_port

    if not arguments.url.startswith("tcp://"):
        raise ValueError("the store's address must be tcp://host:port")
    board = TcpStore(*host_and_port(arguments.url), is_host=False)
    for number in (signal.SIGINT, signal.SIGTERM):  # a shell's `&` would have SIGINT ignored
        signal.signal(number, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        print(f"serving {board.serve()}", flush=True)
        while True:
            signal.pause()
    return 0
