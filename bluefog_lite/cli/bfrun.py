"""The `bfrun -np N COMMAND` command, which runs COMMAND as the N ranks of one job.

This module parses the flags and chooses how to start the ranks. `launch/` does the rest.
"""

import argparse
import os
import secrets
import shlex
import shutil
import sys
import sysconfig
import time
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from bluefog_lite import __version__
from bluefog_lite.cli import arguments as parsing
from bluefog_lite.cli.arguments import Hosts, positive_int, positive_seconds
from bluefog_lite.cli.launch import addresses, dashboard, direct, remote, ssh, ssh_options
from bluefog_lite.cli.launch.children import ProcessSpec
from bluefog_lite.cli.launch.direct import DirectJob
from bluefog_lite.cli.launch.mpiexec import (
    find_mpiexec,
    is_in_a_scheduler,
    mpi_library_version,
    over_mpiexec,
)
from bluefog_lite.cli.launch.shim import shim_command
from bluefog_lite.cli.launch.supervisor import supervise
from bluefog_lite.runtime.discovery import hardware
from bluefog_lite.runtime.settings import backend_names

# If another launcher has started `bfrun`, these variables describe `bfrun`, and not its ranks.
_LAUNCHER_VARIABLES = {"RANK", "WORLD_SIZE", "PMI_RANK", "PMI_SIZE", "BLUEFOG_STORE_URL"}
_LAUNCHER_VARIABLES |= {"PMI_ID", "PMI_PORT", "PMIX_RANK", "PALS_RANKID", "ALPS_APP_PE"}
_LAUNCHER_VARIABLES |= {"TORCHELASTIC_USE_AGENT_STORE", "SLURM_STEP_NUM_TASKS", "SLURM_PTY_PORT"}
_LAUNCHER_VARIABLES |= {"PMI_FD"}
# A running job needs a moment to find the new store. A rank that looked sooner would start afresh.
_RETURN_SECONDS = 2.0


class _Plan(NamedTuple):
    specs: list[ProcessSpec]
    logins: ssh.Logins
    job: DirectJob | None = None


def _make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="bfrun", description="Runs a command as the ranks of one job.", allow_abbrev=False
    )
    add, hosts = parser.add_argument, parser.add_mutually_exclusive_group()
    add("-v", "--version", action="version", version=__version__)
    add("-np", "--num-proc", type=positive_int, required=True, metavar="N", help="how many ranks")
    hosts.add_argument("-H", "--hosts", metavar="HOST:SLOTS,…", help="the hosts, filled in order")
    hosts.add_argument("-hostfile", "--hostfile", metavar="FILE", help="lines of `host slots=N`")
    add("-p", "--ssh-port", type=positive_int, metavar="PORT", help="the ssh port of all hosts")
    add(
        "--backend", choices=backend_names(), help="between hosts; by default tls, or MPI with RDMA"
    )
    add("--on-failure", choices=["stop", "continue"], help="when a rank is lost; by default stop")
    add("--failure-timeout", type=positive_seconds, metavar="SECONDS", help="as for bf.init")
    add("--min-ranks", type=positive_int, metavar="N", help="as for bf.init")
    add("--max-restarts", type=parsing.whole_number, metavar="N", help="restart each lost rank")
    add("--max-ranks", type=positive_int, metavar="M", help="reserve ranks for hosts that join")
    add(
        "--listen",
        type=parsing.address,
        metavar="HOST:PORT",
        help="the one port that hosts join at",
    )
    add(
        "--join",
        type=parsing.store_url,
        metavar="URL",
        help="add the ranks to the running job that has this store",
    )
    add("--store", metavar="URL", help="a store that outlives this host, such as redis://HOST")
    add("--secret-file", type=Path, metavar="FILE", help="the job's secret; made if it is missing")
    add("--replica-size", type=positive_int, metavar="K", help="ranks that share a sharded model")
    add(
        "--grace-period",
        type=parsing.seconds,
        default=30.0,
        metavar="SECONDS",
        help="how long ranks may take to end after SIGTERM or Ctrl-C; by default %(default)g",
    )
    add("--network-interface", metavar="NIC", help="as bf.init(interface=)")
    add("--use-infiniband", action="store_true", help='as bf.init(transport="ibverbs")')
    add("--extra-mpi-flags", metavar="FLAGS", help="more flags for mpiexec, as one argument")
    add("--prefix", metavar="DIR", help="where MPI is installed")
    add("--dashboard", type=parsing.port, metavar="PORT", help="serve a live page on loopback")
    add("--timeline-filename", metavar="FILE", help="sets BLUEFOG_TIMELINE for the ranks")
    add("--tag-output", action="store_true", help="begin each line of output with its rank")
    add("--verbose", action="store_true", help="show the commands, and what each rank chooses")
    add("--dry-run", action="store_true", help="show the commands, and run nothing")
    add("command", nargs=argparse.REMAINDER, help="what each rank runs")
    return parser


def _assigned_hosts(arguments: argparse.Namespace) -> Hosts | None:
    """Return the number of ranks on each host, or None if all ranks run on this host."""
    if arguments.hostfile is not None:
        slots = parsing.read_host_file(arguments.hostfile)
    elif arguments.hosts is not None:
        slots = parsing.parse_host_list(arguments.hosts)
    else:
        return None
    hosts = parsing.assign_ranks(slots, arguments.num_proc)
    return None if all(map(addresses.is_local, hosts)) else hosts


def _rank_environment(arguments: argparse.Namespace) -> dict[str, str]:
    """Return the ranks' environment: that of `bfrun`, with variables that carry the flags."""
    # `python` must find this package, even if the virtual environment is not activated.
    scripts, path = sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)
    chosen = {
        "PATH": path if scripts in path.split(os.pathsep) else scripts + os.pathsep + path,
        "BLUEFOG_BACKEND": arguments.backend,
        "BLUEFOG_INTERFACE": arguments.network_interface,
        "BLUEFOG_TRANSPORT": arguments.use_infiniband and "ibverbs",
        "BLUEFOG_ON_FAILURE": arguments.on_failure,
        "BLUEFOG_FAILURE_TIMEOUT": arguments.failure_timeout and str(arguments.failure_timeout),
        "BLUEFOG_MIN_RANKS": arguments.min_ranks and str(arguments.min_ranks),
        "BLUEFOG_MAX_RANKS": arguments.max_ranks and str(arguments.max_ranks),
        "BLUEFOG_TIMELINE": arguments.timeline_filename,
        "BLUEFOG_LOG_LEVEL": arguments.verbose and os.environ.get("BLUEFOG_LOG_LEVEL", "info"),
    }
    inherited = {k: v for k, v in os.environ.items() if k not in _LAUNCHER_VARIABLES}
    return inherited | {name: value for name, value in chosen.items() if value}


def _plan(arguments: argparse.Namespace, shim: list[str], token: str, cleanup: ExitStack) -> _Plan:
    """Return the processes that run the command `shim` once for each rank.

    If MPI is to be used, the result is a single mpiexec. Otherwise it has a process for each rank,
    and the ranks find each other through a store, which lives until `cleanup` closes.
    """
    hosts, environment = _assigned_hosts(arguments), _rank_environment(arguments)
    interfaces = environment.get("BLUEFOG_INTERFACE", "")
    environment = addresses.master_variables(hosts, interfaces) | environment
    spec, backend = ProcessSpec(shim, environment), environment.get("BLUEFOG_BACKEND", "auto")
    direct.check_flags(arguments, environment)
    is_asked_for = backend == "mpi" or (hosts and (arguments.prefix or arguments.extra_mpi_flags))
    prefers_mpi = is_asked_for or (backend == "auto" and (not hosts or _has_rdma(environment)))
    needs_mpiexec = hosts and is_in_a_scheduler(environment)  # ssh may be forbidden there.
    if (prefers_mpi or needs_mpiexec) and not direct.survives_losses(arguments, environment):
        mpiexec = find_mpiexec(arguments.prefix)
        if mpiexec and (is_asked_for or mpi_library_version()):
            if backend == "auto" and not prefers_mpi:
                environment["BLUEFOG_BACKEND"] = "tls"
            if arguments.dashboard is not None:
                dashboard.store_for_mpi(hosts, environment, cleanup)
            spec, logins = over_mpiexec(spec, mpiexec, arguments, hosts, cleanup)
            return _Plan([spec], logins)
        if arguments.prefix:
            raise ValueError(f"there is no {arguments.prefix}/bin/mpiexec")
        if backend == "mpi":
            raise ValueError("--backend mpi needs an MPI. Install one, as with: pip install mpich")
    job, port = DirectJob(arguments, hosts, spec, cleanup), ssh_options.for_port(arguments.ssh_port)
    logins = ssh.Logins(addresses.other_hosts(hosts), port, remote.agent_command(token))
    return _Plan(job.first_specs(), logins, job)


def _has_rdma(environment: dict[str, str]) -> bool:
    transport = environment.get("BLUEFOG_TRANSPORT", "auto")
    is_found = transport == "auto" and any(port.is_active for port in hardware.rdma_ports())
    return is_found or transport == "ibverbs"


def _as_shell_command(spec: ProcessSpec) -> str:
    """Return a process's command line, preceded by the variables that `bfrun` has changed."""
    changed = {k: v for k, v in spec.environment.items() if os.getenv(k, "") != v}
    changed.pop("BLUEFOG_SECRET", None)
    words = [f"{k}={shlex.quote(direct.without_password(v))}" for k, v in changed.items()]
    place = [f"# on {spec.host}"] if spec.host else []
    return " ".join([*words, shlex.join(spec.command), *place])


def _parse_arguments(parser: argparse.ArgumentParser, words: list[str]) -> argparse.Namespace:
    """Parse the command line, and allow the value of --extra-mpi-flags to look like a flag.

    argparse rejects `--extra-mpi-flags -verbose`, so the two words are joined with "=".
    """
    joined = list(words)
    if "--extra-mpi-flags" in words[:-1]:
        at = words.index("--extra-mpi-flags")
        joined[at : at + 2] = ["=".join(words[at : at + 2])]
        arguments = parser.parse_args(joined)
        if arguments.extra_mpi_flags is not None:  # Otherwise the flag is part of COMMAND.
            return arguments
    return parser.parse_args(words)


def main() -> int:
    """Run the job that the command line describes, and return its exit code."""
    parser = _make_parser()
    arguments = _parse_arguments(parser, sys.argv[1:])
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command:
        parser.error("no command was given, as in: bfrun -np 4 python train.py")
    token = secrets.token_hex(8)
    shim = shim_command(token, arguments.tag_output, arguments.grace_period, command)
    with ExitStack() as cleanup:
        try:
            specs, logins, job = _plan(arguments, shim, token, cleanup)
            cleanup.callback(logins.close)
            if not arguments.dry_run:
                logins.check(is_certain=job is not None)
            if arguments.dashboard is not None and not arguments.dry_run:
                page = dashboard.start_dashboard(arguments.dashboard, specs[0].environment, cleanup)
                print(f"bfrun: the dashboard is at {page}", file=sys.stderr, flush=True)
        except ValueError as error:
            parser.exit(2, f"bfrun: {error}\n")
        if arguments.dry_run or arguments.verbose:
            stream = sys.stdout if arguments.dry_run else sys.stderr
            lines = [shlex.join(logins.command(host)) for host in logins.hosts]
            print(*lines, *map(_as_shell_command, specs), sep="\n", file=stream, flush=True)
        if arguments.dry_run:
            return 0
        path = specs[0].environment["PATH"]
        if not _assigned_hosts(arguments) and not shutil.which(command[0], path=path):
            parser.exit(127, f"bfrun: {command[0]}: command not found\n")
        if job and job.invitation:
            print(f"bfrun: others can join with: {job.invitation}", file=sys.stderr, flush=True)
        if job and job.may_return:
            time.sleep(_RETURN_SECONDS)
        return supervise(specs, logins, token, arguments.num_proc, arguments.grace_period, job)


if __name__ == "__main__":
    sys.exit(main())
