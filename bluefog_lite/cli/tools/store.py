"""Serves a tcp:// store until it is interrupted.

A job with on_failure="continue" needs a store that no rank hosts, because any rank may be lost. The
store has no password, so serve it only on a network that you trust.
"""

import argparse
import contextlib
import signal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("url", metavar="tcp://HOST:PORT", help="an address of this host")


def run(arguments: argparse.Namespace) -> int:
    from bluefog_lite.rendezvous.stores import TcpStore, host_and_port

    if not arguments.url.startswith("tcp://"):
        raise ValueError("the store's URL must be tcp://host:port")
    store = TcpStore(*host_and_port(arguments.url), is_host=False)  # `serve` starts the server.
    for number in (signal.SIGINT, signal.SIGTERM):  # Let both raise, even under a shell's `&`.
        signal.signal(number, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        print(f"serving {store.serve()}", flush=True)
        while True:
            signal.pause()
    return 0
