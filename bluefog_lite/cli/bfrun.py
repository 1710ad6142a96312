"""`bfrun -np N COMMAND`: starts the ranks of a job."""

import argparse
import os
import secrets
import shlex
import shutil
import subprocess
import sys
import sysconfig

from bluefog_lite import __version__
from bluefog_lite.cli.shim import shim_command
from bluefog_lite.cli.supervisor import supervise


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a positive whole number, not {text!r}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="bfrun", description="Runs a command as the ranks of one job.", allow_abbrev=False
    )
    parser.add_argument("-v", "--version", action="version", version=__version__)
    parser.add_argument(
        "-np", "--num-proc", type=_positive, required=True, metavar="N", help="the number of ranks"
    )
    parser.add_argument("--verbose", action="store_true", help="show the launcher's command")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="what each rank runs")
    return parser


def _mpiexec(path: str) -> list[str]:
    program = shutil.which("mpiexec", path=sysconfig.get_path("scripts") + os.pathsep + path)
    if program is None:
        sys.exit("bfrun: mpiexec was not found. Install an MPI, for example: pip install mpich")
    version = subprocess.run([program, "--version"], capture_output=True, text=True).stdout
    if "Open MPI" in version or "OpenRTE" in version:
        return [program, "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
    return [program]


def main() -> int:
    parser = _parser()
    arguments = parser.parse_args()
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command:
        parser.error("no command was given, as in: bfrun -np 4 python train.py")
    # So that `python` is the one that has this package, even if its environment is not activated.
    scripts, path = sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)
    if scripts not in path.split(os.pathsep):
        path = scripts + os.pathsep + path
    if shutil.which(command[0], path=path) is None:
        print(f"bfrun: {command[0]}: command not found", file=sys.stderr)
        return 127
    token = secrets.token_hex(8)
    launch = [*_mpiexec(path), "-n", str(arguments.num_proc)]
    launch += shim_command(token, command)
    if arguments.verbose:
        print(f"bfrun: {shlex.join(launch)}", file=sys.stderr)
    return supervise(launch, {**os.environ, "PATH": path}, token)
