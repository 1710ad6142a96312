import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.stress import work
from tests.support import jobs, parts

pytestmark = [pytest.mark.stress, pytest.mark.timeout(900)]

PLACES = {
    "shared-memory": {},
    "mpi": {"BLUEFOG_SHARED_MEMORY": "0"},
    "gloo": {"BLUEFOG_SHARED_MEMORY": "0", "BLUEFOG_BACKEND": "gloo"},
}
LAUNCHES = {"mpi": {}, "gloo": {"BLUEFOG_BACKEND": "gloo"}}


def each_of(table):
    return pytest.mark.parametrize("variables", table.values(), ids=list(table))


def require(*command):
    works = shutil.which(command[0]) and jobs.run([*command, "true"]).returncode == 0
    parts.require(not works and f"`{' '.join(command)}` does not work here")
    return list(command)


@each_of(PLACES)
def test_sixteen_ranks(variables):
    work.run(16, "everything", timeout=800, **variables)


@each_of(PLACES)
def test_interrupts_at_any_moment(variables):
    work.run(4, "interrupted", **variables)


@each_of(PLACES)
def test_three_gigabytes(variables):
    if psutil.virtual_memory().available < 15 * 10**9:
        pytest.skip("needs 15 GB of free memory")
    work.run(2, "three_gigabytes", **variables)


@each_of(LAUNCHES)
def test_a_dev_shm_of_64_megabytes(variables):
    mount = 'mount -t tmpfs -o size=64m tmpfs /dev/shm && "$@" && ls -A /dev/shm && echo empty >&2'
    before = [*require("unshare", "--mount"), "sh", "-c", mount, "sh"]
    job = work.run(4, "keeping_results", before=before, **variables)
    assert set(job.stdout.splitlines()) == {"all is right"}, "something is left in /dev/shm"


@pytest.fixture
def public_bin():
    """This environment's packages on the system's Python, as its own may lie in root's home."""
    python = "/usr/bin/python{}.{}".format(*sys.version_info)
    parts.require(not os.path.exists(python) and f"there is no {python}")
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name)).chmod(0o755)
        jobs.succeed([python, "-m", "venv", "--without-pip", folder])
        shutil.rmtree(folder / "lib")
        (folder / "lib").symlink_to(jobs.BIN.parent / "lib")
        for program in [*jobs.BIN.glob("mpiexec*"), *jobs.BIN.glob("hydra*")]:
            (folder / "bin" / program.name).symlink_to(program)
        yield folder / "bin"


@each_of(LAUNCHES)
def test_a_user_who_is_not_root(public_bin, variables):
    if os.geteuid() != 0:
        pytest.skip("every other test shows it")
    nobody = require("setpriv", "--reuid=65534", "--regid=65534", "--clear-groups")
    rank = [public_bin / "python", *work.command("everything")[1:]]
    command = [*nobody, *parts.bfrun_in(public_bin), "-np", 3, *rank]
    settings = {"HOME": "/nonexistent", "PATH": os.defpath, **variables}
    work.check(jobs.run(command, timeout=400, **settings), 3)


@each_of(LAUNCHES)
def test_two_jobs_at_once(variables):
    both = [
        jobs.start([*jobs.bfrun(3), *work.command("everything", seed)], **variables)
        for seed in (10, 20)
    ]
    try:
        first = jobs.finish(both[0], 400)
    finally:
        second = jobs.finish(both[1], 400)
    work.check(first, 3)
    work.check(second, 3)


@each_of(PLACES)
@pytest.mark.parametrize("name", ["threads", "threads_without_names"])
def test_calls_from_several_threads(name, variables):
    work.run(3, name, **variables)


@each_of(LAUNCHES)
def test_128_descriptors_are_enough(variables):
    work.run(4, "keeping_results", before=require("prlimit", "--nofile=128"), **variables)


@pytest.mark.parametrize(
    ("backend", "limit"), [("gloo", 20), ("gloo", 32), ("gloo", 48), ("mpi", 48)]
)
def test_too_few_descriptors_end_the_job_with_the_reason(backend, limit):
    """It may also work. But it does not hang, or go on without some frames."""
    rank = [*require("prlimit", f"--nofile={limit}"), *work.command("everything")]
    job = jobs.run([*jobs.bfrun(4), *rank], timeout=110, BLUEFOG_BACKEND=backend)
    if job.returncode:
        assert re.search("[Tt]oo many open files", job.stderr), job.stderr
    else:
        work.check(job, 4)


@pytest.mark.parametrize(
    "variables", [PLACES["shared-memory"], PLACES["gloo"]], ids=["shm", "gloo"]
)
@pytest.mark.parametrize("spare", [0, 3, 9])
def test_descriptors_run_out_in_the_middle_of_a_job(spare, variables):
    command = [*jobs.bfrun(5), *work.command("leaking", spare)]
    job = jobs.run(command, timeout=110, **variables)
    if job.returncode or not spare:
        # gloo says it in its own words, if it was just connecting when they ran out.
        assert re.search("rank 1 .* too many open files|accept: Too many open files", job.stderr)
    else:
        work.check(job, 5)
