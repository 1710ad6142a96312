"""Checks that run on 4 ranks, both simulated and real.

`@everywhere` makes a test of a function that every rank runs. Real ranks take seconds to start, so
each kind of real job is started once and runs all the checks, and a test looks up its result.
"""

import contextlib
import faulthandler
import functools
import importlib
import json
import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

import pytest

from tests.support import jobs
from tests.support.preemption import Preemption

RANKS = 4
SIMULATED = {"simulated": "1", "simulated-streaming": "0"}  # BLUEFOG_SHARED_MEMORY
REAL = {
    "shared-memory": {},
    "mpi": {"BLUEFOG_SHARED_MEMORY": "0"},
    "tls": {"BLUEFOG_SHARED_MEMORY": "0", "BLUEFOG_BACKEND": "tls"},
    "gloo": {"BLUEFOG_SHARED_MEMORY": "0", "BLUEFOG_BACKEND": "gloo"},
    "no-compiler": {"WITHOUT_NATIVE": "1"},
}
CHECKS = {}
# The seconds between the steps of a diagnosis, at a fifth of their usual values.
SHORT_TIMERS = {
    "bluefog_lite.engine.progress.CHECK_EVERY": 0.05,
    "bluefog_lite.engine.diagnosis.stalls.CHECK_EVERY": 0.05,
    "bluefog_lite.engine.diagnosis.stalls._ASK_AFTER": 0.1,
    "bluefog_lite.engine.diagnosis.stalls._ASK_EVERY": 0.2,
    "bluefog_lite.engine.diagnosis.deadlocks._PROBE_LIFETIME": 0.05,
}


def everywhere(check, places=(*SIMULATED, *REAL)):
    name = f"{check.__module__}.{check.__name__}"
    if not name.startswith(("tests.ops.", "tests.engine.")):  # Above those, gloo is like MPI.
        places = tuple(each for each in places if each != "gloo")
    CHECKS[name] = check, places

    @pytest.mark.timeout(400)
    @pytest.mark.parametrize("place", places)
    def test(place):
        import bluefog_lite as bf

        if place in SIMULATED:
            with mock.patch.dict(os.environ, BLUEFOG_SHARED_MEMORY=SIMULATED[place]):
                bf.simulate(check, RANKS)
        else:
            passed, job = run_all(place)
            assert name in passed, f"the job stopped before this check passed:\n{job.stderr}"
            assert job.returncode == 0, job.stderr

    return test


def on_real_ranks(check):
    return everywhere(check, tuple(REAL))


def everywhere_with_a_compiler(check):
    """Leave out the job without C modules, for logic that only builds on the basic operations."""
    return everywhere(check, tuple(each for each in (*SIMULATED, *REAL) if each != "no-compiler"))


def with_short_timers(check):
    """Have real ranks diagnose stalls sooner. Simulated ranks keep the usual timers."""
    check.timers = SHORT_TIMERS
    return check


@functools.cache
def run_all(place, timeout=360, **variables):
    """Run all checks in one real job. Return the names of those that passed, and the job."""
    names = [name for name, (_, places) in CHECKS.items() if place in places]
    with tempfile.NamedTemporaryFile("r") as results:
        arguments = ["-m", "tests.support.everywhere", results.name, *names]
        # One job has ranks with different hash seeds, as every user's job does.
        command = (jobs.warm_except_rank_0 if place == "mpi" else jobs.warm)(*arguments)
        job = jobs.run([*jobs.bfrun(RANKS), *command], timeout, **REAL[place], **variables)
        return json.loads(results.read() or "[]"), job


def _be_a_rank(results, names):
    if "WITHOUT_NATIVE" in os.environ:
        exec(jobs.WITHOUT_NATIVE)
    import bluefog_lite as bf
    from bluefog_lite.compute import mixing
    from bluefog_lite.transport import mpi

    assert not (mixing.NATIVE and "WITHOUT_NATIVE" in os.environ)
    mpi._SPIN_SECONDS /= 10  # The ranks share cores, so the peer may be waiting for this one.
    passed = []
    preemption = Preemption() if "PREEMPT" in os.environ else None
    timeout = 200 if preemption else 60
    for name in names:
        importlib.import_module(name.rpartition(".")[0])
        if preemption:
            preemption.forget_visits()
        faulthandler.dump_traceback_later(timeout + 20, exit=True)  # also for the end of the job
        bf.init(timeout=timeout)
        check = CHECKS[name][0]
        try:
            with contextlib.ExitStack() as patches:
                for timer, seconds in getattr(check, "timers", {}).items():
                    patches.enter_context(mock.patch(timer, seconds))
                check()
        except BaseException:
            print(f"{name} failed on rank {bf.rank()}", file=sys.stderr)
            raise
        bf.barrier()
        passed.append(name)
        if bf.rank() == 0:
            Path(results).write_text(json.dumps(passed))


if __name__ == "__main__":
    from tests.support import everywhere as imported  # the copy that the checks register with

    imported._be_a_rank(sys.argv[1], sys.argv[2:])
