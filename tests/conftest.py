import contextlib
import gc
import os
import shutil
import sys
from pathlib import Path

import pytest

from tests.support import everywhere, jobs, parts
from tests.support.forked import Ranks

STARTUP = Path(__file__).parent / "support" / "startup"
# These groups of tests take longest. They start first, so that the workers end at the same time.
LONG_GROUPS = (
    *("forked", "gloo", "mpi", "test_job_endings", "no-compiler", "test_stopping"),
    *("shared-memory", "test_simulated_faults", "test_examples", "test_two_hosts"),
    *("test_on_the_stand_in", "test_rendezvous", "test_packaging"),
)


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


def _group_of(item):
    """Tests that share a job, the server of `Ranks` or a module's fixtures stay in one worker."""
    place = item.callspec.params.get("place") if hasattr(item, "callspec") else None
    if place in tuple(everywhere.REAL):
        return place
    return "forked" if getattr(item.module, "Ranks", None) is Ranks else item.path.stem


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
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
