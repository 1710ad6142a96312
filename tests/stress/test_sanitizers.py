"""The C extensions under the address and undefined-behaviour sanitizers."""

import os
import shutil
import sys
import sysconfig

import pytest

from bluefog_lite.compute import _kernel
from tests.stress import work
from tests.support import jobs, parts

pytestmark = [pytest.mark.stress, pytest.mark.timeout(1200)]

FLAGS = ["-shared", "-fPIC", "-g", "-O1", "-std=gnu11", "-ffp-contract=off", "-pthread"]
FLAGS += ["-DPy_LIMITED_API=0x030B0000", "-fsanitize=address,undefined", "-fno-sanitize-recover"]


@pytest.fixture(scope="module")
def sanitized(tmp_path_factory):
    """A copy of the project that is built so, and the words that start a command with it."""
    parts.require(not shutil.which("gcc") and "gcc is not installed")
    # The C++ library too, or the sanitizer cannot follow torch's exceptions.
    names = ["libasan.so", "libstdc++.so.6"]
    libraries = [jobs.succeed(["gcc", f"-print-file-name={name}"]).strip() for name in names]
    parts.require(not all(map(os.path.isabs, libraries)) and "gcc has no sanitizers")
    folder = tmp_path_factory.mktemp("sanitized")
    for name in ("bluefog_lite", "tests"):
        shutil.copytree(jobs.ROOT / name, folder / name, ignore=shutil.ignore_patterns("*.so"))
    for source in folder.glob("bluefog_lite/**/*.c"):
        files = [f"-I{sysconfig.get_path('include')}", source, "-o", source.with_suffix(".abi3.so")]
        jobs.succeed(["gcc", *FLAGS, *files], timeout=600)
    preload = f"LD_PRELOAD={':'.join(libraries)}"
    return folder, ["env", preload, "ASAN_OPTIONS=detect_leaks=0", "PYTHONMALLOC=malloc"]


def kernel_checks(sanitized, name):
    folder, before = sanitized
    command = [*before, sys.executable, "-m", "tests.stress.kernel_checks", name]
    return jobs.run(command, timeout=500, cwd=folder)


def test_the_sanitizer_sees_an_overrun(sanitized):
    job = kernel_checks(sanitized, "overrun")
    assert job.returncode != 0 and "AddressSanitizer" in job.stderr, job.stderr
    assert "mix_loop.h" in job.stderr


def test_the_kernel_and_damaged_rings(sanitized):
    job = kernel_checks(sanitized, "kernel")
    assert job.returncode == 0, job.stderr
    assert job.stdout.splitlines() == [f"{name} is right" for name in _kernel.instruction_sets()]


@pytest.mark.parametrize(("name", "on_failure"), [("natively", "stop"), ("losing", "continue")])
def test_real_ranks(sanitized, name, on_failure):
    folder, before = sanitized
    command = [*jobs.bfrun(3), *before, *work.command(name)]
    variables = {"BLUEFOG_BACKEND": "tls", "BLUEFOG_ON_FAILURE": on_failure}
    job = jobs.run(command, timeout=500, cwd=folder, **variables)
    assert "Sanitizer" not in job.stderr and "runtime error" not in job.stderr, job.stderr
    work.check(job, 3 if on_failure == "stop" else 2)
