"""Starts and follows the jobs of `tests/elastic/scripts.py`."""

import contextlib
import os
import select
import shlex
import time

import psutil

from tests.support import jobs

CONTINUE = ["--on-failure", "continue", "--failure-timeout", "2"]
SECRET = "a secret of 25 characters"


def script(name, folder):
    return jobs.warm("-m", "tests.elastic.scripts", name, folder)


@contextlib.contextmanager
def running(command, **variables):
    job = jobs.start(command, **variables)
    try:
        yield job
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            for each in [*job.children(recursive=True), job]:
                each.kill()
        job.communicate(timeout=20)


def wait_for(folder, pattern, job=None, count=1):
    """Return the process ids of the ranks that have left such files."""
    deadline = time.monotonic() + 60
    while len(files := sorted(folder.glob(pattern), key=os.path.getmtime)) < count:
        assert job is None or job.poll() is None, job.communicate()
        assert time.monotonic() < deadline, f"no {pattern}"
        time.sleep(0.02)
    return [int(each.name.split()[-1]) for each in files]


def invitation_of(job):
    """Return the flags with which `bfrun` has said that others can join."""
    assert select.select([job.stderr], [], [], 60)[0]
    return shlex.split(job.stderr.readline().partition("with: ")[2])[1:-3]


def result_of(folder, count):
    texts = [each.read_text() for each in folder.glob("result *")]
    assert len(texts) == count and len(set(texts)) == 1, texts
    return texts[0]
