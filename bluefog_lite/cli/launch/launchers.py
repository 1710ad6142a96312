"""Starts bfrun's own children, which are shims or an mpiexec, and signals their ranks."""

import contextlib
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import sysconfig
from argparse import Namespace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal, NamedTuple

from bluefog_lite.cli.launch import addresses, ssh, ssh_options
from bluefog_lite.cli.launch.shim import ASK_TO_STOP, end_with_parent, signal_group
from bluefog_lite.runtime.discovery import slurm

# These variables describe the starting host or its login, so other hosts keep their own values.
NOT_FORWARDED = re.compile(
    r"HOSTNAME|PWD|OLDPWD|SHLVL|_|DISPLAY|TERM|SSH_.*|XDG_.*|OMPI_.*|PMIX?_.*"
)
_PRINT_MPI_VERSION = (
    "import mpi4py; mpi4py.rc.initialize = False; "
    "from mpi4py import MPI; print(MPI.Get_library_version())"
)


class ProcessSpec(NamedTuple):
    """A process for `bfrun` to start: the shim of one rank, or mpiexec for all.

    The kind of an mpiexec is "open mpi", or "mpich" for MPICH and its relatives, such as Intel MPI.
    """

    command: list[str]
    environment: dict[str, str]
    kind: Literal["shim", "mpich", "open mpi"] = "shim"
    host: str | None = None  # The host of a shim, unless it is this one.


class Child:
    """A running child process of `bfrun`, whose stderr is a pipe to `bfrun`.

    Each kind of child needs its own way to pass a signal on. If mpiexec simply got SIGTERM, it
    could kill the ranks before they save their work, or lose their last output.
    """

    def __init__(self, spec: ProcessSpec, inherits_stdin: bool) -> None:
        self.kind = spec.kind
        self.popen = subprocess.Popen(
            spec.command,
            env=spec.environment,
            stdin=None if inherits_stdin else subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C must reach the child only once, through `bfrun`.
            preexec_fn=end_with_parent,
        )
        assert self.popen.stderr is not None
        self.stderr = self.popen.stderr

    def poll(self) -> int | None:
        return self.popen.poll()

    def read(self) -> bytes | None:
        """Return the next output on stderr, or None at its end. This blocks if there is none."""
        return os.read(self.stderr.fileno(), 1 << 16) or None

    def forward(self, number: int) -> None:
        """Pass on a signal that does not stop the job."""
        if self.kind == "open mpi":
            self.popen.send_signal(number)
        else:
            self.signal_ranks(number)

    def signal_ranks(self, number: int) -> None:
        """Ask this child's ranks to stop, with the signal `number` if the launcher allows it."""
        if self.kind == "open mpi":  # On SIGTERM or SIGINT, it would kill the ranks at once.
            self.popen.send_signal(ASK_TO_STOP)
        elif self.kind == "mpich":  # Its process group holds its ssh clients, which must stay.
            self.popen.send_signal(number)
            signal_group(self.popen, signal.SIGCONT)
        else:
            signal_group(self.popen, number)

    def kill_ranks(self) -> None:
        """Kill this child's ranks, in a way that lets the launcher clean up."""
        if self.kind == "open mpi":  # It then kills its ranks and removes its files.
            self.popen.send_signal(signal.SIGTERM)
        else:  # MPICH's helper processes kill their ranks when mpiexec is gone.
            signal_group(self.popen, signal.SIGKILL)

    def abandon(self) -> None:
        """Kill the child, which has had its time to clean up."""
        signal_group(self.popen, signal.SIGKILL)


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
    hosts: dict[str, int] | None,
    cleanup: contextlib.ExitStack,
) -> tuple[ProcessSpec, ssh.Logins]:
    """Return the mpiexec process that starts `shim` once for every rank, and the logins for it.

    The flags of `bfrun`, in `arguments`, are translated to those of Open MPI or MPICH. `hosts`
    holds the number of ranks on each host, or is None if all ranks run here.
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
        own = ssh_options.arguments_of_open_mpi(extra, environment, Path(mpiexec).parents[1])
    else:
        own = ssh_options.arguments_of_mpich(extra, environment)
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
