"""Starts real jobs, each with a time limit."""

import contextlib
import os
import shlex
import socket
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
WARM = Path(__file__).with_name("warm.py")
WARM_SERVER = "TESTS_WARM_SERVER"  # The variable that holds the server's address.

# The first lines of a warm program that must import the library itself.
IMPORT_AFRESH = """
import sys
for module in [name for name in sys.modules if name.partition(".")[0] == "bluefog_lite"]:
    del sys.modules[module]
"""
# The first lines of a rank that behaves as if no compiler had been found.
WITHOUT_NATIVE = f"""{IMPORT_AFRESH}
modules = "compute._kernel compute._quantize transport._ring engine.fast._fast_path"
modules += " compute.rotation._rotate"
for module in modules.split():
    sys.modules["bluefog_lite." + module] = None
"""


def bfrun(ranks, *flags):
    return [BIN / "bfrun", "-np", str(ranks), *flags]


def python(source):
    """Return the command that runs `source` in a fresh interpreter."""
    return [sys.executable, "-c", textwrap.dedent(source)]


def warm_python(source):
    """Return the command that runs `source` with torch already imported."""
    return warm("-c", textwrap.dedent(source))


def warm(*arguments):
    """Return a command like `python *arguments` that starts at once. warm.py lists its limits."""
    if WARM_SERVER not in os.environ:
        return [sys.executable, *arguments]
    return [sys.executable, "-I", "-S", WARM, os.environ[WARM_SERVER], *arguments]


def warm_except_rank_0(*arguments):
    """Like `warm`, but MPICH's rank 0 starts afresh, and so has another hash seed than the rest."""
    fresh, forked = (shlex.join(map(str, each)) for each in ([sys.executable], warm()))
    script = f'if [ "$PMI_RANK" = 0 ]; then exec {fresh} "$@"; else exec {forked} "$@"; fi'
    return ["sh", "-c", script, "-", *arguments]


@contextlib.contextmanager
def warm_server():
    """Run the server that `warm` needs, for this process and for those that it starts."""
    with (
        tempfile.TemporaryDirectory() as folder,
        socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener,
    ):
        listener.bind(f"{folder}/socket")
        listener.listen()
        server = subprocess.Popen(
            [sys.executable, "-u", WARM, "--serve", str(listener.fileno())],
            env={**os.environ, "OMP_NUM_THREADS": "1"},  # A process with threads cannot fork.
            stdin=subprocess.PIPE,
            pass_fds=[listener.fileno()],
            start_new_session=True,
        )
        os.environ[WARM_SERVER] = listener.getsockname()
        listener.close()
        try:
            yield
        finally:
            del os.environ[WARM_SERVER]
            server.communicate(timeout=60)


def start(command, cwd=ROOT, **variables):
    return psutil.Popen(
        [str(part) for part in command],
        cwd=cwd,
        env={**os.environ, **variables},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process, timeout=90):
    try:
        stdout, stderr = process.communicate(timeout=timeout)
    except subprocess.TimeoutExpired:
        for member in [*process.children(recursive=True), process]:
            member.kill()
        raise AssertionError(f"the job hung:\n{process.communicate(timeout=10)}") from None
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def run(command, timeout=90, **options):
    return finish(start(command, **options), timeout)


def succeed(command, **options):
    """Run a job that must succeed, and return its output."""
    job = run(command, **options)
    assert job.returncode == 0, job.stdout + job.stderr
    return job.stdout
