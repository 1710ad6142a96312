"""The environment variables, read when a rank joins."""

import logging
import numbers
import os
import re
from dataclasses import dataclass
from typing import Any

from bluefog_lite.runtime.backends import backend_names
from bluefog_lite.topology.families import whole_number

_LOG_LEVELS = {
    "trace": 5,
    "debug": logging.DEBUG,
    "info": logging.INFO,
    "warn": logging.WARNING,
    "warning": logging.WARNING,
    "error": logging.ERROR,
    "fatal": logging.CRITICAL,
}
_SWITCH = {"1": True, "true": True, "on": True, "0": False, "false": False, "off": False}


def text(variable: str) -> str:
    return os.environ.get(variable, "").strip()


def switch(variable: str, default: bool) -> bool:
    value = text(variable).lower()
    if value and value not in _SWITCH:
        raise ValueError(f"{variable} must be 0 or 1, not {value!r}")
    return _SWITCH.get(value, default)


def integer(variable: str, least: int) -> int | None:
    value = text(variable)
    if value and not (value.isdecimal() and int(value) >= least):
        raise ValueError(f"{variable} must be a whole number of at least {least}, not {value!r}")
    return int(value) if value else None


def seconds(variable: str) -> float | None:
    value = text(variable)
    if value and not (re.fullmatch(r"\d*\.?\d+(e[-+]?\d+)?|inf", value) and float(value) > 0):
        raise ValueError(f"{variable} must be a positive number of seconds, not {value!r}")
    return float(value) if value else None


def apply_log_level() -> None:
    value = text("BLUEFOG_LOG_LEVEL").lower()
    if not value:
        return
    if value not in _LOG_LEVELS:
        raise ValueError(
            f"BLUEFOG_LOG_LEVEL must be one of {', '.join(_LOG_LEVELS)}, not {value!r}"
        )
    logger = logging.getLogger("bluefog_lite")
    logger.setLevel(_LOG_LEVELS[value])
    if not logger.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("bluefog %(levelname)s: %(message)s"))
        logger.addHandler(handler)


TRANSPORTS = ("auto", "tcp", "ibverbs")
DEFAULT_FAILURE_TIMEOUT = 30.0


@dataclass(repr=False)  # the rendezvous may hold a password
class Options:
    backend: Any = None
    comm: Any = None
    rendezvous: Any = None
    rank: Any = None
    world_size: Any = None
    run_id: Any = None
    interface: Any = None
    transport: Any = None
    seed: Any = None
    timeout: Any = None
    on_failure: Any = None
    failure_timeout: Any = None
    min_ranks: Any = None

    def __post_init__(self) -> None:
        self.backend = _choice("backend", self.backend, backend_names())
        self.transport = _choice("transport", self.transport, TRANSPORTS)
        self.rendezvous = _text("rendezvous", self.rendezvous)
        self.interface = _text("interface", self.interface)
        self.run_id = _text("run_id", str(self.run_id) if type(self.run_id) is int else self.run_id)
        self.rank = _number("rank", self.rank, 0)
        self.world_size = _number("world_size", self.world_size, 1)
        self.seed = _number("seed", self.seed, 0, 2**64 - 1)
        self.timeout = _seconds("timeout", self.timeout)
        self.failure_timeout = _seconds("failure_timeout", self.failure_timeout)
        self.min_ranks = _number("min_ranks", self.min_ranks, 1)
        self.on_failure = _text("on_failure", self.on_failure)
        if self.on_failure not in (None, "stop", "continue"):
            raise ValueError(f"on_failure must be stop or continue, not {self.on_failure!r}")
        if self.comm is not None and not hasattr(self.comm, "Idup"):
            raise TypeError(f"comm must be an mpi4py communicator, not {type(self.comm).__name__}")
        if self.run_id is not None and len(self.run_id.encode()) > 64:
            raise ValueError("run_id must be at most 64 bytes long")


def _text(argument: str, value: Any) -> str | None:
    if value is not None and not isinstance(value, str):
        raise TypeError(f"{argument} must be a string, not {type(value).__name__}")
    return value or text(f"BLUEFOG_{argument.upper()}") or None


def _choice(argument: str, value: Any, choices: tuple[str, ...]) -> str:
    choice = _text(argument, None if value == "auto" else value) or "auto"
    if choice not in choices:
        raise ValueError(f"{argument} must be one of {', '.join(choices)}, not {choice!r}")
    return choice


def _seconds(argument: str, value: Any) -> float | None:
    if value is None:
        return seconds(f"BLUEFOG_{argument.upper()}")
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{argument} must be in seconds, not a {type(value).__name__}")
    if not float(value) > 0:
        raise ValueError(f"{argument} must be positive, not {value}")
    return float(value)


def _number(argument: str, value: Any, least: int, most: int | None = None) -> int | None:
    if value is None:
        value = integer(f"BLUEFOG_{argument.upper()}", least)
    return None if value is None else whole_number(argument, value, least, most)
