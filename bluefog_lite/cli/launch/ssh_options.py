"""Finds out how the user has set up ssh and MPI's use of it, and which options `bfrun` may add.

An option on ssh's command line overrides the configuration files, so `bfrun` adds only those that
still have ssh's default value.
"""

import contextlib
import functools
import itertools
import os
import re
import subprocess
from collections.abc import Mapping
from pathlib import Path

CONNECT_SECONDS = 30
# The keepalive prevents idle timeouts. It tolerates a broken network for as long as TCP does.
_KEEPALIVE = {"ServerAliveInterval": "30", "ServerAliveCountMax": "30"}
_SSH_DEFAULTS = {"ServerAliveInterval": "0", "ServerAliveCountMax": "3", "ConnectTimeout": "none"}
_SCHEDULERS = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "PE_HOSTFILE")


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


def arguments_of_mpich(flags: list[str], environment: Mapping[str, str]) -> list[str] | None:
    """Return the user's arguments for MPICH's ssh, or None if it reaches hosts in another way."""
    launcher = r"(I_MPI_)?HYDRA_(LAUNCHER|BOOTSTRAP)(_EXEC)?"
    chosen = [value for name, value in environment.items() if re.fullmatch(launcher, name)]
    for flag, value in itertools.pairwise(flags):
        if re.match("--?(launcher|bootstrap)", flag):
            chosen.append(value)
    is_ssh = set(chosen) == {"ssh"} if chosen else not _is_in_a_scheduler(environment)
    return environment.get("HYDRA_LAUNCHER_EXTRA_ARGS", "").split() if is_ssh else None


def arguments_of_open_mpi(
    flags: list[str], environment: Mapping[str, str], prefix: Path
) -> list[str] | None:
    """Return the user's arguments for Open MPI's ssh, or None if its launcher is set up otherwise.

    The flags that `bfrun` would add take precedence over Open MPI's files of settings.
    """
    settings = {k: v for k, v in environment.items() if re.match("(OMPI|PRTE)_MCA_plm", k)}
    is_set_up = any("plm" in flag for flag in flags)
    is_set_up |= not all(name.endswith("sh_args") for name in settings)
    home = Path(os.path.expanduser("~"))
    for folder in (home / ".prte", home / ".openmpi", prefix / "etc", Path("/etc/openmpi")):
        with contextlib.suppress(OSError):
            for file in folder.glob("*mca-params.conf"):
                is_set_up |= bool(re.search(rb"(?m)^\s*plm", file.read_bytes()))
    if is_set_up or _is_in_a_scheduler(environment):
        return None
    return " ".join(settings.values()).split()


def _is_in_a_scheduler(environment: Mapping[str, str]) -> bool:
    return any(name in environment for name in _SCHEDULERS)
