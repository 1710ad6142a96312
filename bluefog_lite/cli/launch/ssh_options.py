"""Finds out how the user has set up ssh, and which options `bfrun` may add.

An option on ssh's command line overrides the configuration files, so `bfrun` adds only those that
still have ssh's default value.
"""

import functools
import re
import subprocess

CONNECT_SECONDS = 30
# The keepalive prevents idle timeouts. It tolerates a broken network for as long as TCP does.
_KEEPALIVE = {"ServerAliveInterval": "30", "ServerAliveCountMax": "30"}
_SSH_DEFAULTS = {"ServerAliveInterval": "0", "ServerAliveCountMax": "3", "ConnectTimeout": "none"}


def for_port(port: int | None) -> list[str]:
    return ["-p", str(port)] if port else []


def missing(arguments: tuple[str, ...], host: str) -> list[str]:
    """Return our options for a host, without those for which the user has chosen a value."""
    settings = _settings(arguments, host)
    unset = {
        name
        for name, default in _SSH_DEFAULTS.items()
        if settings.get(name.lower(), default) == default
    }
    options = {"ConnectTimeout": str(CONNECT_SECONDS)}
    if "ServerAliveInterval" in unset:
        options |= _KEEPALIVE
    return [f"-o{name}={value}" for name, value in options.items() if name in unset]


def has_control_path(arguments: tuple[str, ...], host: str) -> bool:
    """Return whether the user has set up ssh to share its connections to a host."""
    return "controlpath" in _settings(arguments, host)


@functools.cache
def _settings(arguments: tuple[str, ...], host: str) -> dict[str, str]:
    """Return what ssh makes of the user's arguments and configuration files. It does not log in."""
    # In batch mode, Debian's ssh would report a slow keepalive that the user has not chosen.
    command = ["ssh", "-G", "-oBatchMode=no", *arguments, host]
    try:
        output = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=CONNECT_SECONDS,
        ).stdout
    except (OSError, subprocess.TimeoutExpired):  # The login reports what is wrong.
        return {}
    return dict(re.findall(r"^(\w+) (.*)$", output, re.MULTILINE))
