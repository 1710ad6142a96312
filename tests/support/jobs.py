"""Starts real jobs, each with a time limit."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent

# The first lines of a rank that behaves as if no compiler had been found.
WITHOUT_NATIVE = """
import sys
for module in "compute._kernel transport._ring engine._fast_path membership._heartbeat".split():
    sys.modules[f"bluefog_lite.{module}"] = None
"""


def bfrun(ranks, *flags):
    return [BIN / "bfrun", "-np", str(ranks), *flags]


def python(source):
    return [sys.executable, "-c", textwrap.dedent(source)]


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
    """The output of a job that must end well."""
    job = run(command, **options)
    assert job.returncode == 0, job.stdout + job.stderr
    return job.stdout
