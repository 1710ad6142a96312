"""`bfrun -np N COMMAND`: starts the ranks of a job."""

import argparse
import os
import secrets
import shlex
import shutil
import socket
import sys
import sysconfig
from contextlib import ExitStack
from tempfile import TemporaryDirectory
from urllib.parse import quote

from bluefog_lite import __version__
from bluefog_lite.cli.arguments import positive, positive_seconds, seconds
from bluefog_lite.cli.hosts import Hosts, deal_ranks, parse_host_list, read_host_file
from bluefog_lite.cli.mpiexec import find_mpiexec, has_mpi_library, over_mpiexec
from bluefog_lite.cli.remote import over_ssh
from bluefog_lite.cli.shim import shim_command
from bluefog_lite.cli.stopping import DEFAULT_GRACE_PERIOD, Process
from bluefog_lite.cli.supervisor import supervise
from bluefog_lite.runtime.backends import NETWORK_BACKENDS, backend_names

# An outer launcher's word on this process, which is not true of the ranks.
_OUTER_PLACES = {"RANK", "WORLD_SIZE", "PMI_RANK", "PMI_SIZE", "BLUEFOG_MEETING"}
_OUTER_PLACES |= {"PMI_ID", "PMI_PORT", "PMIX_RANK", "PALS_RANKID", "ALPS_APP_PE"}
_GET_MPI = "Install one, for example with: pip install mpich"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="bfrun", description="Runs a command as the ranks of one job.", allow_abbrev=False
    )
    add, hosts = parser.add_argument, parser.add_mutually_exclusive_group()
    add("-v", "--version", action="version", version=__version__)
    add("-np", "--num-proc", type=positive, required=True, metavar="N", help="the number of ranks")
    hosts.add_argument("-H", "--hosts", metavar="HOST:SLOTS,…", help="the hosts, filled in order")
    hosts.add_argument("-hostfile", "--hostfile", metavar="FILE", help="lines of `host slots=N`")
    add("-p", "--ssh-port", type=positive, metavar="PORT", help="the ssh port of all hosts")
    add("--backend", choices=backend_names(), help="by default MPI, if one is installed")
    add("--on-failure", choices=["stop", "continue"], help="when a rank is lost; by default stop")
    add("--failure-timeout", type=positive_seconds, metavar="SECONDS", help="as for bf.init")
    add("--min-ranks", type=positive, metavar="N", help="as for bf.init")
    add(
        "--grace-period",
        type=seconds,
        default=DEFAULT_GRACE_PERIOD,
        metavar="SECONDS",
        help="how long ranks may take to end after SIGTERM or Ctrl-C; by default %(default)g",
    )
    add("--network-interface", metavar="NIC", help="as bf.init(interface=)")
    add("--use-infiniband", action="store_true", help='as bf.init(transport="ibverbs")')
    add("--extra-mpi-flags", metavar="FLAGS", help="more flags for mpiexec, as one argument")
    add("--prefix", metavar="DIR", help="where MPI is installed")
    add("--timeline-filename", metavar="FILE", help="sets BLUEFOG_TIMELINE for the ranks")
    add("--tag-output", action="store_true", help="begin each line of output with its rank")
    add("--verbose", action="store_true", help="show the commands, and what each rank chooses")
    add("--dry-run", action="store_true", help="show the commands, and run nothing")
    add("command", nargs=argparse.REMAINDER, help="what each rank runs")
    return parser


def _hosts(arguments: argparse.Namespace) -> Hosts | None:
    """None if all ranks run here."""
    if arguments.hostfile is None and arguments.hosts is None:
        return None
    if arguments.hostfile is not None:
        hosts = deal_ranks(read_host_file(arguments.hostfile), arguments.num_proc)
    else:
        hosts = deal_ranks(parse_host_list(arguments.hosts), arguments.num_proc)
    return None if all(map(_is_here, hosts)) else hosts


def _is_here(host: str) -> bool:
    return host in ("localhost", "127.0.0.1", socket.gethostname())


def _environment(arguments: argparse.Namespace) -> dict[str, str]:
    # So that `python` is the one that has this package, even if its environment is not activated.
    scripts, path = sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)
    chosen = {
        "PATH": path if scripts in path.split(os.pathsep) else scripts + os.pathsep + path,
        "BLUEFOG_BACKEND": arguments.backend,
        "BLUEFOG_INTERFACE": arguments.network_interface,
        "BLUEFOG_TRANSPORT": arguments.use_infiniband and "ibverbs",
        "BLUEFOG_ON_FAILURE": arguments.on_failure,
        "BLUEFOG_FAILURE_TIMEOUT": arguments.failure_timeout and str(arguments.failure_timeout),
        "BLUEFOG_MIN_RANKS": arguments.min_ranks and str(arguments.min_ranks),
        "BLUEFOG_TIMELINE": arguments.timeline_filename,
        "BLUEFOG_LOG_LEVEL": arguments.verbose and os.environ.get("BLUEFOG_LOG_LEVEL", "info"),
    }
    inherited = {name: value for name, value in os.environ.items() if name not in _OUTER_PLACES}
    return {**inherited, **{name: value for name, value in chosen.items() if value}}


def _plan(arguments: argparse.Namespace, shim: list[str], undo: ExitStack) -> list[Process]:
    hosts, environment = _hosts(arguments), _environment(arguments)
    backend = environment.get("BLUEFOG_BACKEND", "auto")
    if environment.get("BLUEFOG_ON_FAILURE") == "continue":
        if backend == "mpi":
            raise ValueError("--on-failure continue runs on gloo, as MPI ends a job with any rank")
        if (arguments.min_ranks or 1) > arguments.num_proc:
            raise ValueError("--min-ranks is more than -np")
    elif hosts or backend not in NETWORK_BACKENDS:
        program = find_mpiexec(arguments.prefix)
        if program and (hosts or backend == "mpi" or has_mpi_library()):
            return [over_mpiexec(Process(shim, environment), program, arguments, hosts)]
        if arguments.prefix:
            raise ValueError(f"there is no {arguments.prefix}/bin/mpiexec")
        if hosts or backend == "mpi":
            raise ValueError(
                f"{'other hosts need' if hosts else '--backend mpi needs'} an MPI. {_GET_MPI}"
            )
    if hosts:
        meeting = _serve_store(hosts, environment.get("BLUEFOG_INTERFACE", ""), undo)
    else:
        meeting = "file://" + quote(undo.enter_context(TemporaryDirectory(prefix="bfrun-")))
    environment |= {"PMI_SIZE": str(arguments.num_proc), "BLUEFOG_MEETING": meeting}
    processes: list[Process] = []
    for host, slots in (hosts or {"localhost": arguments.num_proc}).items():
        for _ in range(slots):
            place = {"PMI_RANK": str(len(processes)), "MPI_LOCALNRANKS": str(slots)}
            process = Process(shim, environment | place)
            processes.append(
                process if _is_here(host) else over_ssh(process, host, arguments.ssh_port)
            )
    return processes


def _serve_store(hosts: Hosts, interfaces: str, undo: ExitStack) -> str:
    from bluefog_lite.rendezvous.stores import TcpStore
    from bluefog_lite.runtime.hardware import address_of, outward_address  # they load torch

    other = next(host for host in hosts if not _is_here(host))
    named = (address_of(name.strip()) for name in interfaces.split(",") if name)
    address = next(filter(None, named), None) or outward_address(other.rpartition("@")[2])
    if address is None:
        raise ValueError(f"{other} cannot reach this host: name a --network-interface")
    board = TcpStore(address, 0, is_host=False)
    undo.callback(board.close)
    return board.serve()


def _show(process: Process) -> str:
    changed = [f"{k}={shlex.quote(v)}" for k, v in process.environment.items() if os.getenv(k) != v]
    return " ".join([*changed, shlex.join(process.command)])


def _parse(parser: argparse.ArgumentParser, words: list[str]) -> argparse.Namespace:
    """argparse would take the value of --extra-mpi-flags for a flag, if it is a single one."""
    joined = list(words)
    if "--extra-mpi-flags" in words[:-1]:
        at = words.index("--extra-mpi-flags")
        joined[at : at + 2] = ["=".join(words[at : at + 2])]
        arguments = parser.parse_args(joined)
        if arguments.extra_mpi_flags is not None:  # or else it was in the ranks' own command
            return arguments
    return parser.parse_args(words)


def main() -> int:
    parser = _parser()
    arguments = _parse(parser, sys.argv[1:])
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command:
        parser.error("no command was given, as in: bfrun -np 4 python train.py")
    token = secrets.token_hex(8)
    shim = shim_command(token, arguments.tag_output, arguments.grace_period, command)
    with ExitStack() as undo:
        try:
            processes = _plan(arguments, shim, undo)
        except ValueError as error:
            parser.exit(2, f"bfrun: {error}\n")
        if arguments.dry_run or arguments.verbose:
            stream = sys.stdout if arguments.dry_run else sys.stderr
            print(*map(_show, processes), sep="\n", file=stream, flush=True)
        if arguments.dry_run:
            return 0
        if not _hosts(arguments) and not shutil.which(
            command[0], path=processes[0].environment["PATH"]
        ):
            parser.exit(127, f"bfrun: {command[0]}: command not found\n")
        return supervise(processes, token, arguments.num_proc, arguments.grace_period)
