"""Finds mpiexec, and translates the flags of `bfrun` to those of Open MPI or MPICH."""

import contextlib
import itertools
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

from bluefog_lite.cli.arguments import Hosts
from bluefog_lite.cli.launch import addresses, ssh, ssh_options
from bluefog_lite.cli.launch.children import NOT_FORWARDED, ProcessSpec
from bluefog_lite.cli.launch.shim import ASK_TO_STOP
from bluefog_lite.runtime.discovery import slurm

_SCHEDULERS = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "PE_HOSTFILE")
_PRINT_MPI_VERSION = (
    "import mpi4py; mpi4py.rc.initialize = False; "
    "from mpi4py import MPI; print(MPI.Get_library_version())"
)


def find_mpiexec(prefix: str | None) -> str | None:
    """Return the path of mpiexec under `prefix`, or without one, beside this Python or on PATH.

    This Python's own comes first, because the MPI library of a wheel shadows any other.
    """
    folders = [sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)]
    return shutil.which("mpiexec", path=f"{prefix}/bin" if prefix else os.pathsep.join(folders))


def mpi_library_version() -> str | None:
    """Load mpi4py in a subprocess, and return its library's version, or None if it cannot load."""
    command = [sys.executable, "-P", "-c", _PRINT_MPI_VERSION]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    return None if result.returncode else result.stdout


def open_mpi_version(mpiexec: str) -> str | None:
    """Return the output of `mpiexec --version` if the program is Open MPI's, and otherwise None."""
    version = subprocess.run([mpiexec, "--version"], capture_output=True, text=True).stdout
    return version if "Open MPI" in version or "OpenRTE" in version else None


def over_mpiexec(
    shim: ProcessSpec,
    mpiexec: str,
    arguments: Namespace,
    hosts: Hosts | None,
    cleanup: contextlib.ExitStack,
) -> tuple[ProcessSpec, ssh.Logins]:
    """Return the mpiexec process that starts `shim` once for every rank, and the logins for it.

    `hosts` is None if all ranks run here.
    """
    environment, extra = dict(shim.environment), shlex.split(arguments.extra_mpi_flags or "")
    stays_here = slurm.is_in_step() and not hosts
    if slurm.is_in_step():  # A further step would wait for ever for the CPUs that this one holds.
        environment["SLURM_OVERLAP"] = "1"
    host_list = ",".join(f"{host}:{slots}" for host, slots in (hosts or {}).items())
    interface = (arguments.network_interface or "").partition(",")[0]
    is_ip_interface = bool(interface) and os.path.exists(f"/sys/class/net/{interface}")
    command = [mpiexec, "-n", str(arguments.num_proc)]
    open_mpi, port = open_mpi_version(mpiexec), ssh_options.for_port(arguments.ssh_port)
    if open_mpi:
        own = _ssh_arguments_of_open_mpi(extra, environment, Path(mpiexec).parents[1])
    else:
        own = _ssh_arguments_of_mpich(extra, environment)
    others = [] if own is None else addresses.other_hosts(hosts)
    logins = ssh.Logins(others, [*port, *(own or ())], program=None)
    options = logins.share(cleanup) if others else []
    if open_mpi:
        is_before_5 = "OpenRTE" in open_mpi or bool(re.search(r"\) [1-4]\.", open_mpi))
        mca, plm = ("--mca", "plm_rsh") if is_before_5 else ("--prtemca", "plm_ssh")
        command += ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
        if is_before_5:  # Later versions forward every signal.
            command += [mca, "ess_base_forward_signals", ASK_TO_STOP.name]
        if stays_here:
            command += [mca, "ras", "^slurm", mca, "plm", "^slurm"]
        if hosts:
            if any("@" in host for host in hosts):  # Only a host file can name users.
                file = Path(cleanup.enter_context(TemporaryDirectory(prefix="bfrun-")), "hosts")
                file.write_text("".join(f"{host} slots={n}\n" for host, n in hosts.items()))
                command += ["--hostfile", str(file)]
            else:
                command += ["-H", host_list]
            command += ["--map-by", "slot"]
            for name in environment:
                if name.isidentifier() and not NOT_FORWARDED.fullmatch(name):
                    command += ["-x", name]
        if hosts and is_ip_interface:
            command += [mca, "oob_tcp_if_include" if is_before_5 else "prte_if_include", interface]
        if port or options:
            command += [mca, f"{plm}_args", " ".join([*port, *(own or ()), *options])]
        if options:  # Otherwise the hosts would log in to each other.
            command += [mca, f"{plm}_no_tree_spawn", "1"]
        if arguments.prefix:
            command += ["--prefix", arguments.prefix]
    else:
        has_other_hosts = hosts or addresses.spans_an_allocation(hosts)
        if hosts:
            command += ["-hosts", host_list]
        if stays_here and "-launcher" not in extra:
            command += ["-launcher", "fork", "-hosts", f"localhost:{arguments.num_proc}"]
        if hosts and is_ip_interface:
            command += ["-iface", interface]
        elif has_other_hosts and not {"-iface", "-localhost"}.intersection(extra):
            command += ["-localhost", addresses.address_for_others(hosts, "")]
        if port or options:
            given = environment.get("HYDRA_LAUNCHER_EXTRA_ARGS", "").split()
            environment["HYDRA_LAUNCHER_EXTRA_ARGS"] = " ".join([*port, *given, *options])
    command += [*extra, *shim.command]
    return ProcessSpec(command, environment, "open mpi" if open_mpi else "mpich"), logins


def _ssh_arguments_of_mpich(flags: list[str], environment: Mapping[str, str]) -> list[str] | None:
    """Return the user's arguments for MPICH's ssh, or None if it reaches hosts in another way."""
    launcher = r"(I_MPI_)?HYDRA_(LAUNCHER|BOOTSTRAP)(_EXEC)?"
    chosen = [value for name, value in environment.items() if re.fullmatch(launcher, name)]
    for flag, value in itertools.pairwise(flags):
        if re.match("--?(launcher|bootstrap)", flag):
            chosen.append(value)
    is_ssh = set(chosen) == {"ssh"} if chosen else not is_in_a_scheduler(environment)
    return environment.get("HYDRA_LAUNCHER_EXTRA_ARGS", "").split() if is_ssh else None


def _ssh_arguments_of_open_mpi(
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
    if is_set_up or is_in_a_scheduler(environment):
        return None
    return " ".join(settings.values()).split()


def is_in_a_scheduler(environment: Mapping[str, str]) -> bool:
    return any(name in environment for name in _SCHEDULERS)
