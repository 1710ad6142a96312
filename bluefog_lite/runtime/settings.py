"""Reads and checks the settings of a job: environment variables, and the arguments of `init`."""

import logging
import numbers
import os
import re
from dataclasses import dataclass
from typing import Any

from bluefog_lite.arguments import whole_number
from bluefog_lite.net.credentials import credentials_for

# The `NetworkBackend` classes, which take `NetworkOptions`. They are given by name, because `bfrun`
# must not load torch. MPI is not listed, since it also starts the ranks.
NETWORK_BACKENDS = {
    "tls": "bluefog_lite.runtime.network:TlsNetwork",
    "gloo": "bluefog_lite.runtime.network:GlooNetwork",
}
TRANSPORTS = ("auto", "tcp", "ibverbs")
DEFAULT_FAILURE_TIMEOUT = 30.0
SHORTEST_SECRET = 16  # Whoever can reach a port of the job can try out secrets.
_MOST_RANKS = 65_536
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


def backend_names() -> tuple[str, ...]:
    return "auto", "mpi", *NETWORK_BACKENDS


def text(variable: str) -> str:
    """Return the variable's value without surrounding whitespace, or "" if it is not set."""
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


def apply_log_level() -> None:
    """Apply BLUEFOG_LOG_LEVEL, and log to stderr if the program has not set up logging."""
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


@dataclass(repr=False)  # It holds the secret, and the URLs may contain a password.
class Options:
    """The arguments of `init`, which documents them, after they have been checked.

    The constructor raises TypeError or ValueError for a bad argument. An argument that is None is
    read from its environment variable, such as BLUEFOG_WORLD_SIZE for `world_size`. If that is not
    set either, the argument stays None, except that `backend` and `transport` become "auto".
    """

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
    max_ranks: Any = None
    replica_size: Any = None
    join: Any = None
    secret: Any = None

    @property
    def continues(self) -> bool:
        return bool(self.on_failure == "continue")

    @property
    def signing_key(self) -> bytes:
        """The key that signs values in the store. It is empty if there is no secret."""
        return bytes.fromhex(credentials_for(self.secret).signing_key) if self.secret else b""

    @property
    def always_encrypts(self) -> bool:
        """Whether the hosts may be far apart, so that not even NCCL may send plain text."""
        has_hub = (self.join or self.rendezvous or "").startswith("tcp://")
        is_likely = has_hub and bool(self.secret) and self.backend in ("auto", "tls")
        return switch("BLUEFOG_ALWAYS_ENCRYPT", default=is_likely)

    def __post_init__(self) -> None:
        self.backend = _choice_option("backend", self.backend, backend_names())
        self.transport = _choice_option("transport", self.transport, TRANSPORTS)
        self.rendezvous = _text_option("rendezvous", self.rendezvous)
        self.interface = _text_option("interface", self.interface)
        run_id = str(self.run_id) if type(self.run_id) is int else self.run_id
        self.run_id = _text_option("run_id", run_id)
        self.rank = _integer_option("rank", self.rank, 0)
        self.world_size = _integer_option("world_size", self.world_size, 1)
        self.seed = _integer_option("seed", self.seed, 0, 2**64 - 1)
        self.timeout = _seconds_option("timeout", self.timeout)
        self.failure_timeout = _seconds_option("failure_timeout", self.failure_timeout)
        self.min_ranks = _integer_option("min_ranks", self.min_ranks, 1)
        self.on_failure = _text_option("on_failure", self.on_failure)
        if self.on_failure not in (None, "stop", "continue"):
            raise ValueError(f"on_failure must be stop or continue, not {self.on_failure!r}")
        self.max_ranks = _integer_option("max_ranks", self.max_ranks, 1, _MOST_RANKS)
        self.replica_size = _integer_option("replica_size", self.replica_size, 1)
        self.join = _text_option("join", self.join)
        self.secret = _text_option("secret", self.secret)
        if self.join is not None:
            self.on_failure = self.on_failure or "continue"
        if (self.join or self.max_ranks) and not (self.continues and self.secret):
            raise ValueError(
                'join and max_ranks need on_failure="continue", and the job\'s secret, '
                "which BLUEFOG_SECRET can give"
            )
        if self.secret and len(self.secret) < SHORTEST_SECRET:
            raise ValueError(f"the secret must have at least {SHORTEST_SECRET} characters")
        if self.comm is not None and not hasattr(self.comm, "Idup"):
            raise TypeError(f"comm must be an mpi4py communicator, not {type(self.comm).__name__}")
        if self.run_id is not None and len(self.run_id.encode()) > 64:
            raise ValueError("run_id must be at most 64 bytes long")


def _text_option(argument: str, value: Any) -> str | None:
    if value is not None and not isinstance(value, str):
        raise TypeError(f"{argument} must be a string, not {type(value).__name__}")
    return value or text(f"BLUEFOG_{argument.upper()}") or None


def _choice_option(argument: str, value: Any, choices: tuple[str, ...]) -> str:
    """Return an argument that must be one of `choices`. For "auto", the variable decides."""
    choice = _text_option(argument, None if value == "auto" else value) or "auto"
    if choice not in choices:
        raise ValueError(f"{argument} must be one of {', '.join(choices)}, not {choice!r}")
    return choice


def _seconds_option(argument: str, value: Any) -> float | None:
    if value is None:
        variable = f"BLUEFOG_{argument.upper()}"
        given = text(variable)
        if given and not (re.fullmatch(r"\d*\.?\d+(e[-+]?\d+)?|inf", given) and float(given) > 0):
            raise ValueError(f"{variable} must be a positive number of seconds, not {given!r}")
        return float(given) if given else None
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{argument} must be in seconds, not a {type(value).__name__}")
    if not float(value) > 0:
        raise ValueError(f"{argument} must be positive, not {value}")
    return float(value)


def _integer_option(argument: str, value: Any, least: int, most: int | None = None) -> int | None:
    if value is None:
        value = integer(f"BLUEFOG_{argument.upper()}", least)
    return None if value is None else whole_number(argument, value, least, most)
