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
    from bluefog_lite.runtime.rendezvous.boards import host_and_port
    from bluefog_lite.runtime.rendezvous.torch_boards import TcpBoard

    if not arguments.url.startswith("tcp://"):
        raise ValueError("the store's address must be tcp://host:port")
    board = TcpBoard(*host_and_port(arguments.url), is_host=False)
    print(f"serving {board.serve()}", flush=True)
    with contextlib.suppress(KeyboardInterrupt):
        while True:
            signal.pause()
    return 0
