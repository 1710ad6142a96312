"""Tries ssh to each host before a job starts, since MPI's own errors do not say what to do."""

import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor

_SECONDS = 30
_HOSTS_AT_ONCE = 8  # A jump host's sshd refuses more than ten logins in progress.
_SSH_FAILED, _NO_PYTHON, _NO_FOLDER = 255, 91, 92
# With any of these variables, mpiexec reaches the hosts in some other way.
_OTHER_LAUNCHERS = (
    *("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "PE_HOSTFILE", "OMPI_MCA_plm", "PRTE_MCA_plm"),
    *("HYDRA_LAUNCHER", "HYDRA_BOOTSTRAP", "I_MPI_HYDRA_BOOTSTRAP"),
)


def mpiexec_uses_plain_ssh(extra_flags: str | None, environment: Mapping[str, str]) -> bool:
    has_flags = any(word in (extra_flags or "") for word in ("launcher", "bootstrap", "plm"))
    return not (has_flags or any(name.startswith(_OTHER_LAUNCHERS) for name in environment))


def check_hosts(hosts: Iterable[str], port: int | None, is_certain: bool) -> None:
    """Raise a ValueError that names the first host that cannot run ranks, and the remedy.

    Unless it `is_certain` that the job uses ssh, some problems get only a warning: a
    configuration file of MPI's may name another way in, and MPI can start in another folder.
    """
    hosts = list(hosts)
    if not shutil.which("ssh"):
        problems = [(f"{hosts[0]} cannot be reached: install an ssh client", False)]
    else:
        with ThreadPoolExecutor(_HOSTS_AT_ONCE) as pool:
            problems = list(filter(None, pool.map(lambda host: _problem_of(host, port), hosts)))
    for text, is_fatal in problems:
        if is_fatal or is_certain:
            raise ValueError(text)
        print(f"bfrun: {text}", file=sys.stderr, flush=True)


def _problem_of(host: str, port: int | None) -> tuple[str, bool] | None:
    """Return what is wrong with a host, if anything, and whether that is fatal even with MPI."""
    ssh, folder = ["ssh", *(["-p", str(port)] if port else [])], os.getcwd()
    tests = f"test -x {shlex.quote(sys.executable)} || exit {_NO_PYTHON}; "
    tests += f"test -d {shlex.quote(folder)} || exit {_NO_FOLDER}"
    command = [*ssh, "-x", "-oBatchMode=yes", f"-oConnectTimeout={_SECONDS}", host, tests]
    try:
        result = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=2 * _SECONDS,
        )
    except subprocess.TimeoutExpired:
        return f"{host} has not answered ssh in {2 * _SECONDS} s", False
    login, said = shlex.join([*ssh, host]), result.stderr.strip().rpartition("\n")[2].strip()
    if result.returncode == _NO_PYTHON:
        return f"{host} has no {sys.executable}. Install the environment at the same path.", True
    if result.returncode == _NO_FOLDER:
        return f"{host} has no folder {folder}. Copy the project to the same path.", False
    if result.returncode != _SSH_FAILED:
        return None
    if "Host key verification failed" in said:
        return f"the key of {host} is unknown or has changed. Run `{login}` to check it.", True
    if "Permission denied" in said:
        copy = login.replace("ssh", "ssh-copy-id", 1)
        return f"{host} does not let you in without a password. Run `{copy}`.", True
    return f"{host} cannot be reached ({said}). Check that `{login}` works.", False
