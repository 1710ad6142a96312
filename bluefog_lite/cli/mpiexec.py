"""Finds MPI's launcher, and speaks its dialect: MPICH's (also Intel's) or Open MPI's."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from argparse import Namespace

from bluefog_lite.cli.hosts import Hosts
from bluefog_lite.cli.shim import ASK_TO_STOP
from bluefog_lite.cli.stopping import Process

# They describe the starting host or its login, so other hosts keep their own.
NOT_FORWARDED = re.compile(
    r"HOSTNAME|PWD|OLDPWD|SHLVL|_|DISPLAY|TERM|SSH_.*|XDG_.*|OMPI_.*|PMIX?_.*"
)
_LOAD_MPI = "import mpi4py; mpi4py.rc.initialize = False; from mpi4py import MPI"


def find_mpiexec(prefix: str | None) -> str | None:
    """The one beside this Python first, as a wheel's MPI library shadows any other."""
    folders = [sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)]
    return shutil.which("mpiexec", path=f"{prefix}/bin" if prefix else os.pathsep.join(folders))


def has_mpi_library() -> bool:
    return (
        subprocess.run([sys.executable, "-P", "-c", _LOAD_MPI], capture_output=True).returncode == 0
    )


def over_mpiexec(shim: Process, program: str, arguments: Namespace, hosts: Hosts | None) -> Process:
    """The launcher that starts `shim` for every rank."""
    environment = dict(shim.environment)
    version = subprocess.run([program, "--version"], capture_output=True, text=True).stdout
    host_list = ",".join(f"{host}:{slots}" for host, slots in (hosts or {}).items())
    interface = (arguments.network_interface or "").partition(",")[0]
    is_ip_interface = os.path.exists(f"/sys/class/net/{interface}") and bool(interface)
    command = [program, "-n", str(arguments.num_proc)]
    is_open_mpi = "Open MPI" in version or "OpenRTE" in version
    if is_open_mpi:
        is_old = "OpenRTE" in version or bool(re.search(r"\) [1-4]\.", version))
        mca, ssh = ("--mca", "plm_rsh_args") if is_old else ("--prtemca", "plm_ssh_args")
        command += ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
        if is_old:  # later versions pass on every signal
            command += [mca, "ess_base_forward_signals", ASK_TO_STOP.name]
        if hosts:
            command += ["-H", host_list, "--map-by", "slot"]
            for name in environment:
                if name.isidentifier() and not NOT_FORWARDED.fullmatch(name):
                    command += ["-x", name]
        if hosts and is_ip_interface:
            command += [mca, "oob_tcp_if_include" if is_old else "prte_if_include", interface]
        if arguments.ssh_port:
            command += [mca, ssh, f"-p {arguments.ssh_port}"]
        if arguments.prefix:
            command += ["--prefix", arguments.prefix]
    else:
        if hosts:
            command += ["-hosts", host_list]
        if hosts and is_ip_interface:
            command += ["-iface", interface]
        if arguments.ssh_port:
            others = environment.get("HYDRA_LAUNCHER_EXTRA_ARGS", "")
            environment["HYDRA_LAUNCHER_EXTRA_ARGS"] = f"-p {arguments.ssh_port} {others}".strip()
    command += [*shlex.split(arguments.extra_mpi_flags or ""), *shim.command]
    return Process(command, environment, "open mpi" if is_open_mpi else "mpich")
