"""Starts the shims of a job, and sends signals to their ranks: directly, or through mpiexec or ssh.

Other hosts are reached by ssh if there is no MPI, or if the job goes on after a failure, because
mpiexec ends a job with any host. ssh runs this module there, and `_run_remote_shim` takes over.
"""

import contextlib
import json
import os
import re
import select
import shlex
import shutil
import signal
import subprocess
import sys
import sysconfig
from argparse import Namespace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import BinaryIO, Literal, NamedTuple

from bluefog_lite.cli.launch import addresses
from bluefog_lite.cli.launch.shim import (
    ASK_TO_STOP,
    LAUNCHER_IS_GONE,
    OUTLIVES_LAUNCHER,
    die_with_parent,
    write_all,
)
from bluefog_lite.runtime import slurm

# These variables describe the starting host or its login, so other hosts keep their own values.
_NOT_FORWARDED = re.compile(
    r"HOSTNAME|PWD|OLDPWD|SHLVL|_|DISPLAY|TERM|SSH_.*|XDG_.*|OMPI_.*|PMIX?_.*"
)
_PRINT_MPI_VERSION = (
    "import mpi4py; mpi4py.rc.initialize = False; "
    "from mpi4py import MPI; print(MPI.Get_library_version())"
)


class ProcessSpec(NamedTuple):
    """A process for `bfrun` to start: the shim of one rank, ssh for one rank, or mpiexec for all.

    The kind of an mpiexec is "open mpi", or "mpich" for MPICH and its relatives, such as Intel MPI.
    """

    command: list[str]
    environment: dict[str, str]
    kind: Literal["shim", "ssh", "mpich", "open mpi"] = "shim"
    ssh_request: bytes = b""  # The first line for the stdin of ssh. See `over_ssh`.


class Child:
    """A running child process of `bfrun`, whose stderr is a pipe to `bfrun`.

    Each kind of child needs its own way to pass a signal on. If mpiexec or ssh simply got SIGTERM,
    it could kill the ranks before they save their work, or lose their last output.
    """

    def __init__(self, spec: ProcessSpec, inherits_stdin: bool) -> None:
        self.kind = spec.kind
        stdin = None if inherits_stdin else subprocess.DEVNULL
        self.popen = subprocess.Popen(
            spec.command,
            env=spec.environment,
            stdin=subprocess.PIPE if spec.kind == "ssh" else stdin,
            stderr=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C must reach the child only once, through `bfrun`.
            preexec_fn=_end_with_bfrun,
        )
        assert self.popen.stderr is not None
        self.stderr = self.popen.stderr
        self._write_to_ssh(spec.ssh_request)

    def forward(self, number: int) -> None:
        """Pass on a signal that does not stop the job."""
        if self.kind == "open mpi":
            self.popen.send_signal(number)
        else:
            self.signal_ranks(number)

    def signal_ranks(self, number: int) -> None:
        """Ask this child's ranks to stop, with the signal `number` if the launcher allows it."""
        if self.kind == "ssh":
            self._write_to_ssh(b"%d\n" % number)
        elif self.kind == "open mpi":  # On SIGTERM or SIGINT, it would kill the ranks at once.
            self.popen.send_signal(ASK_TO_STOP)
        elif self.kind == "mpich":  # Its process group holds its ssh clients, which must stay.
            self.popen.send_signal(number)
        else:
            self.signal_group(number)
        if self.kind != "open mpi":
            self.signal_group(signal.SIGCONT)  # A suspended process would not see the signal.

    def kill_ranks(self) -> None:
        """Kill this child's ranks, in a way that lets the launcher clean up."""
        if self.kind == "ssh":
            self._write_to_ssh(b"%d\n" % signal.SIGKILL)
        elif self.kind == "open mpi":  # It then kills its ranks and removes its files.
            self.popen.send_signal(signal.SIGTERM)
        else:  # MPICH's helper processes kill their ranks when mpiexec is gone.
            self.signal_group(signal.SIGKILL)

    def signal_group(self, number: int) -> None:
        """Send a signal to the child's whole process group, unless the child has exited."""
        if self.popen.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.popen.pid, number)

    def _write_to_ssh(self, line: bytes) -> None:
        if self.popen.stdin is not None:
            write_all(self.popen.stdin.fileno(), line)


def _end_with_bfrun() -> None:
    """Make a child that was just forked get `LAUNCHER_IS_GONE` when `bfrun` dies."""
    signal.signal(LAUNCHER_IS_GONE, signal.SIG_DFL)  # Under nohup, it would be ignored.
    die_with_parent(LAUNCHER_IS_GONE)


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
) -> ProcessSpec:
    """Return the mpiexec process that starts `shim` once for every rank.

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
    if open_mpi := open_mpi_version(mpiexec):
        is_before_5 = "OpenRTE" in open_mpi or bool(re.search(r"\) [1-4]\.", open_mpi))
        mca, ssh = ("--mca", "plm_rsh_args") if is_before_5 else ("--prtemca", "plm_ssh_args")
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
                if name.isidentifier() and not _NOT_FORWARDED.fullmatch(name):
                    command += ["-x", name]
        if hosts and is_ip_interface:
            command += [mca, "oob_tcp_if_include" if is_before_5 else "prte_if_include", interface]
        if arguments.ssh_port:
            command += [mca, ssh, f"-p {arguments.ssh_port}"]
        if arguments.prefix:
            command += ["--prefix", arguments.prefix]
    else:
        if hosts:
            command += ["-hosts", host_list]
        if stays_here and "-launcher" not in extra:
            command += ["-launcher", "fork", "-hosts", f"localhost:{arguments.num_proc}"]
        if hosts and is_ip_interface:
            command += ["-iface", interface]
        elif (hosts or addresses.spans_an_allocation(hosts)) and not {"-iface", "-localhost"} & {
            *extra
        }:
            command += ["-localhost", addresses.address_for_others(hosts, "")]
        if arguments.ssh_port:
            others = environment.get("HYDRA_LAUNCHER_EXTRA_ARGS", "")
            environment["HYDRA_LAUNCHER_EXTRA_ARGS"] = f"-p {arguments.ssh_port} {others}".strip()
    command += [*extra, *shim.command]
    return ProcessSpec(command, environment, "open mpi" if open_mpi else "mpich")


def over_ssh(shim: ProcessSpec, host: str, port: int | None) -> ProcessSpec:
    """Return the ssh process that starts `shim` on another host.

    The working directory, the environment and the command travel on stdin as one line of JSON, so
    that no variable is visible in the list of processes.
    """
    forwarded = {k: v for k, v in shim.environment.items() if not _NOT_FORWARDED.fullmatch(k)}
    forwarded |= {name: shim.environment[name] for name in ("PMI_RANK", "PMI_SIZE")}
    request = json.dumps([os.getcwd(), forwarded, shim.command]).encode() + b"\n"
    ssh = ["ssh", "-x", *(["-p", str(port)] if port else []), host]
    command = [*ssh, shlex.join([sys.executable, "-P", "-m", __name__])]
    return ProcessSpec(command, shim.environment, "ssh", request)


def _run_remote_shim(stdin: BinaryIO) -> int:
    """Run the shim that the first line of `stdin` describes, and return the shim's exit code.

    Each later line is the number of a signal to send to the shim and its rank. The end of `stdin`
    means that `bfrun` is gone, so the rank is stopped, unless the job can do without `bfrun`.
    """
    folder, forwarded, command = json.loads(stdin.readline())
    outlives = bool(forwarded.get(OUTLIVES_LAUNCHER))
    shim = subprocess.Popen(
        command,
        cwd=folder,
        env=os.environ | forwarded,
        stdin=subprocess.DEVNULL,
        start_new_session=True,
        preexec_fn=None if outlives else lambda: die_with_parent(LAUNCHER_IS_GONE),
    )
    while shim.poll() is None:
        if select.select([stdin], [], [], 0.1)[0]:
            if not (line := stdin.readline()) and outlives:
                break
            with contextlib.suppress(ProcessLookupError):
                os.killpg(shim.pid, int(line or signal.SIGTERM))
                os.killpg(shim.pid, signal.SIGCONT)  # A suspended process would not see the signal.
            if not line:
                shim.send_signal(LAUNCHER_IS_GONE)
                break
    return shim.wait()


if __name__ == "__main__":
    with open(0, "rb", buffering=0) as unbuffered:  # `select` would not see what a buffer holds.
        sys.exit(_run_remote_shim(unbuffered))
