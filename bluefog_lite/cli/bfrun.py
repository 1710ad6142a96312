"""The `bfrun -np N COMMAND` command, which runs COMMAND as the N ranks of one job.

This module parses the flags and chooses how to start the ranks. `launch/` does the rest.
"""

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
from bluefog_lite.cli import arguments as parsing
from bluefog_lite.cli.arguments import Hosts, positive_int, positive_seconds
from bluefog_lite.cli.launch import launchers
from bluefog_lite.cli.launch.launchers import ProcessSpec
from bluefog_lite.cli.launch.shim import shim_command
from bluefog_lite.cli.launch.supervisor import supervise
from bluefog_lite.runtime.settings import NETWORK_BACKENDS, backend_names

# If another launcher has started `bfrun`, these variables describe `bfrun`, and not its ranks.
_LAUNCHER_VARIABLES = {"RANK", "WORLD_SIZE", "PMI_RANK", "PMI_SIZE", "BLUEFOG_STORE_URL"}
_LAUNCHER_VARIABLES |= {"PMI_ID", "PMI_PORT", "PMIX_RANK", "PALS_RANKID", "ALPS_APP_PE"}
_LAUNCHER_VARIABLES |= {"TORCHELASTIC_USE_AGENT_STORE"}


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
    add("--backend", choices=backend_names(), help="by default MPI, if one is installed")
    add("--on-failure", choices=["stop", "continue"], help="when a rank is lost; by default stop")
    add("--failure-timeout", type=positive_seconds, metavar="SECONDS", help="as for bf.init")
    add("--min-ranks", type=positive_int, metavar="N", help="as for bf.init")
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
    return None if all(map(_is_local, hosts)) else hosts


def _is_local(host: str) -> bool:
    return host in ("localhost", "127.0.0.1", socket.gethostname())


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
        "BLUEFOG_TIMELINE": arguments.timeline_filename,
        "BLUEFOG_LOG_LEVEL": arguments.verbose and os.environ.get("BLUEFOG_LOG_LEVEL", "info"),
    }
    inherited = {k: v for k, v in os.environ.items() if k not in _LAUNCHER_VARIABLES}
    return inherited | {name: value for name, value in chosen.items() if value}


def _plan(arguments: argparse.Namespace, shim: list[str], cleanup: ExitStack) -> list[ProcessSpec]:
    """Return the processes that run the command `shim` once for each rank.

    If MPI can be used, the result is a single mpiexec. Otherwise it has a process for each rank,
    and the ranks find each other through a rendezvous store, which lives until `cleanup` closes.
    """
    hosts, environment = _assigned_hosts(arguments), _rank_environment(arguments)
    environment = _master_variables(hosts, environment.get("BLUEFOG_INTERFACE", "")) | environment
    backend = environment.get("BLUEFOG_BACKEND", "auto")
    if environment.get("BLUEFOG_ON_FAILURE") == "continue":
        if backend == "mpi":
            raise ValueError("--on-failure continue runs on gloo, as MPI ends a job with any rank")
        if (arguments.min_ranks or 1) > arguments.num_proc:
            raise ValueError("--min-ranks is more than -np")
    elif hosts or backend not in NETWORK_BACKENDS:
        mpiexec = launchers.find_mpiexec(arguments.prefix)
        needs_mpi = hosts or backend == "mpi"
        if mpiexec and (needs_mpi or launchers.mpi_library_version()):
            spec = ProcessSpec(shim, environment)
            return [launchers.over_mpiexec(spec, mpiexec, arguments, hosts)]
        if arguments.prefix:
            raise ValueError(f"there is no {arguments.prefix}/bin/mpiexec")
        if needs_mpi:
            reason = "other hosts need" if hosts else "--backend mpi needs"
            raise ValueError(f"{reason} an MPI. Install one, for example with: pip install mpich")
    if hosts:
        store_url = _serve_store(hosts, environment.get("BLUEFOG_INTERFACE", ""), cleanup)
    else:
        store_url = "file://" + quote(cleanup.enter_context(TemporaryDirectory(prefix="bfrun-")))
    environment |= {"PMI_SIZE": str(arguments.num_proc), "BLUEFOG_STORE_URL": store_url}
    specs: list[ProcessSpec] = []
    for host, slots in (hosts or {"localhost": arguments.num_proc}).items():
        for slot in range(slots):
            own = {"PMI_RANK": str(len(specs)), "MPI_LOCALNRANKS": str(slots)}
            own["MPI_LOCALRANKID"] = str(slot)
            spec = ProcessSpec(shim, environment | own)
            if not _is_local(host):
                spec = launchers.over_ssh(spec, host, arguments.ssh_port)
            specs.append(spec)
    return specs


def _master_variables(hosts: Hosts | None, interfaces: str) -> dict[str, str]:
    """Return the address at which rank 0 may serve torch.distributed's store, as torchrun does."""
    first = next(iter(hosts or ["localhost"]))
    if not _is_local(first):  # No port can be tried there, so avoid those of outgoing connections.
        port = 20_000 + secrets.randbelow(10_000)
        return {"MASTER_ADDR": first.rpartition("@")[2], "MASTER_PORT": str(port)}
    # Within an allocation, mpiexec uses all its hosts without being told.
    address = socket.gethostname() if hosts or "SLURM_JOB_ID" in os.environ else "127.0.0.1"
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    if hosts:
        address = _own_address(hosts, interfaces) or address
    return {"MASTER_ADDR": address, "MASTER_PORT": str(port)}


def _own_address(hosts: Hosts, interfaces: str) -> str | None:
    """Return an address of this host that the other hosts can reach, if one is known."""
    from bluefog_lite.runtime.hardware import address_of, outward_address  # These load torch.

    other = next(host for host in hosts if not _is_local(host))
    named = (address_of(name.strip()) for name in interfaces.split(",") if name)
    return next(filter(None, named), None) or outward_address(other.rpartition("@")[2])


def _serve_store(hosts: Hosts, interfaces: str, cleanup: ExitStack) -> str:
    """Serve a rendezvous store at an address that the other hosts can reach, and return its URL."""
    from bluefog_lite.rendezvous.stores import TcpStore

    if (address := _own_address(hosts, interfaces)) is None:
        other = next(host for host in hosts if not _is_local(host))
        raise ValueError(f"{other} cannot reach this host: name a --network-interface")
    store = TcpStore(address, 0, is_host=False)
    cleanup.callback(store.close)
    return store.serve()


def _as_shell_command(spec: ProcessSpec) -> str:
    """Return a process's command line, preceded by the variables that `bfrun` has changed."""
    changed = [f"{k}={shlex.quote(v)}" for k, v in spec.environment.items() if os.getenv(k) != v]
    return " ".join([*changed, shlex.join(spec.command)])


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
            specs = _plan(arguments, shim, cleanup)
        except ValueError as error:
            parser.exit(2, f"bfrun: {error}\n")
        if arguments.dry_run or arguments.verbose:
            stream = sys.stdout if arguments.dry_run else sys.stderr
            print(*map(_as_shell_command, specs), sep="\n", file=stream, flush=True)
        if arguments.dry_run:
            return 0
        path = specs[0].environment["PATH"]
        if not _assigned_hosts(arguments) and not shutil.which(command[0], path=path):
            parser.exit(127, f"bfrun: {command[0]}: command not found\n")
        return supervise(specs, token, arguments.num_proc, arguments.grace_period)
