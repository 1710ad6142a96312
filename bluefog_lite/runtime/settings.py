"""The environment variables, read when a rank joins."""

import logging
import os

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


def _text(variable: str) -> str:
    return os.environ.get(variable, "").strip()


def switch(variable: str, default: bool) -> bool:
    text = _text(variable).lower()
    if text and text not in _SWITCH:
        raise ValueError(f"{variable} must be 0 or 1, not {text!r}")
    return _SWITCH.get(text, default)


def integer(variable: str, least: int) -> int | None:
    text = _text(variable)
    if text and not (text.isdecimal() and int(text) >= least):
        raise ValueError(f"{variable} must be a whole number of at least {least}, not {text!r}")
    return int(text) if text else None


def apply_log_level() -> None:
    text = _text("BLUEFOG_LOG_LEVEL").lower()
    if not text:
        return
    if text not in _LOG_LEVELS:
        raise ValueError(f"BLUEFOG_LOG_LEVEL must be one of {', '.join(_LOG_LEVELS)}, not {text!r}")
    logger = logging.getLogger("bluefog_lite")
    logger.setLevel(_LOG_LEVELS[text])
    if not logger.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("bluefog %(levelname)s: %(message)s"))
        logger.addHandler(handler)
