"""The environment variables, read when a rank joins."""

import logging
import os
import re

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
