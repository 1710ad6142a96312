"""Kinds of argument that several commands take."""

import argparse
import math
from typing import Any

from bluefog_lite.runtime.backends import backend_names

BYTE_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a positive whole number, not {text!r}")
    return int(text)


def positive_seconds(text: str) -> float:
    if not float(text) > 0:
        raise argparse.ArgumentTypeError(f"must be a positive number of seconds, not {text!r}")
    return float(text)


def seconds(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"must be a number of seconds, not {text!r}")
    return float(text)


def add_joining_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("joining", "as the arguments of bf.init")
    group.add_argument("--backend", choices=backend_names(), default="auto")
    group.add_argument("--transport", choices=["auto", "tcp", "ibverbs"], default="auto")
    group.add_argument("--interface", metavar="NIC")
    group.add_argument("--rendezvous", metavar="URL")
    group.add_argument("--rank", type=int)
    group.add_argument("--world-size", type=positive)
    group.add_argument("--run-id")


def joining_options(arguments: argparse.Namespace) -> dict[str, Any]:
    names = ("backend", "transport", "interface", "rendezvous", "rank", "world_size", "run_id")
    return {name: getattr(arguments, name) for name in names}
