import contextlib
import gc
import itertools
import os
import shutil
import sys
from pathlib import Path

import pytest

from tests.support import everywhere, jobs, parts
from tests.support.forked import Ranks

STARTUP = Path(__file__).parent / "support" / "startup"
QUICK_CASES = 2
# These groups of tests take longest. They start first, so that the workers end at the same time.
LONG_GROUPS = (
    *("forked", "tls", "mpi", "test_job_endings", "test_real_jobs", "test_on_the_stand_in"),
    *("shared-memory", "test_stopping", "no-compiler", "test_launchers", "test_simulated_faults"),
    *("test_examples", "test_two_hosts", "test_newcomers", "test_stacks", "test_rendezvous"),
    *("test_packaging", "test_automatic_topology", "test_snippets", "test_wrapper"),
)


def pytest_addoption(parser):
    purpose = f"start no process, and run only the first {QUICK_CASES} cases of each test"
    parser.addoption("--quick", action="store_true", help=purpose)


def pytest_configure(config):
    paths = [str(STARTUP), *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys(paths))
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy's idle threads would spin.
    config.option.loadscopereorder = False  # xdist would start the groups with most tests first.
    if sys.platform == "linux" and jobs.WARM_SERVER not in os.environ:  # Workers inherit it.
        stack = contextlib.ExitStack()
        stack.enter_context(jobs.warm_server())
        config.add_cleanup(stack.close)


def pytest_collection_finish():
    import torch  # Not at the top, because xdist's controller has no need of it.

    torch.set_num_threads(1)  # The tensors are small, and the other workers need the cores.
    gc.freeze()  # Otherwise each full collection would scan all of torch and all test items.


def pytest_runtest_logfinish():
    """Set aside what a test leaves, since each new optimizer scans all objects that are not."""
    gc.collect()
    gc.freeze()


def _group_of(item):
    """Tests that share a job, the server of `Ranks` or a module's fixtures stay in one worker."""
    place = item.callspec.params.get("place") if hasattr(item, "callspec") else None
    if place in tuple(everywhere.REAL):
        return place
    return "forked" if getattr(item.module, "Ranks", None) is Ranks else item.path.stem


def _first_cases(items):
    by_test = itertools.groupby(items, key=lambda item: item.nodeid.partition("[")[0])
    return [item for _, cases in by_test for item in itertools.islice(cases, QUICK_CASES)]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if config.getoption("quick"):
        items[:] = _first_cases(items)
    for item in items:
        item.add_marker(pytest.mark.xdist_group(_group_of(item)))
    if hasattr(config, "workerinput"):
        order = {group: index for index, group in enumerate(LONG_GROUPS)}
        items.sort(key=lambda item: order.get(_group_of(item), len(order)))


@pytest.fixture(scope="session")
def open_mpi(tmp_path_factory):
    """The bin folder of an environment whose MPI is Open MPI."""
    parts.require(not parts.OPEN_MPI.exists() and "Open MPI is not installed: run `make open-mpi`")
    folder = tmp_path_factory.mktemp("open-mpi")
    scripts = parts.environment_without_mpi(folder)
    ignored = shutil.ignore_patterns("python*")
    shutil.copytree(parts.OPEN_MPI, folder, symlinks=True, dirs_exist_ok=True, ignore=ignored)
    return scripts


@pytest.fixture(scope="session", autouse=True)
def processes_unless_quick(pytestconfig):
    """With `--quick`, a test is skipped at the moment that it would start a process."""

    def skip(*_, **__):
        pytest.skip("it starts a real process")

    with pytest.MonkeyPatch.context() as patch:
        if pytestconfig.getoption("quick"):
            patch.setattr("subprocess.Popen.__init__", skip)
            patch.setattr("multiprocessing.process.BaseProcess.start", skip)
            patch.setattr("os.fork", skip)
        yield
