"""Runs functions in real processes, which start at once because their parent has loaded torch."""

import contextlib
import gc
import multiprocessing
import os
import pkgutil
import socket
import time
import traceback
from concurrent.futures import ProcessPoolExecutor

import psutil

TIME_LIMIT = 60
PRELOADED = ["bluefog_lite:init", "torch._dynamo", "torch.distributed.checkpoint.state_dict"]


class Processes(contextlib.AbstractContextManager):
    """A fresh interpreter that forks the processes. The test process has threads, so it cannot."""

    def __init__(self):
        self._parent = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _preload)

    def run(self, function, *variables):
        """Call `function` in one process for each dict of environment variables, all at once.

        Return what each call returned or raised, or None for a process that ended without either.
        """
        place = os.getcwd(), dict(os.environ)
        return self._parent.submit(_fork, function, variables, *place).result(2 * TIME_LIMIT)

    def run_as_under_torchrun(self, function, ranks):
        """Call `function` in each rank of a job, and return the results."""
        with socket.create_server(("127.0.0.1", 0)) as probe:
            shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": probe.getsockname()[1]}
        shared |= {"WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks, "OMP_NUM_THREADS": 1}
        places = (shared | {"RANK": rank, "LOCAL_RANK": rank} for rank in range(ranks))
        outcomes = self.run(function, *places)
        if errors := [each for each in outcomes if isinstance(each, Exception)]:
            raise ExceptionGroup("some ranks have failed", errors)
        return outcomes

    def __exit__(self, *_):
        self._parent.shutdown()


def _preload():
    for name in PRELOADED:
        pkgutil.resolve_name(name)
    gc.freeze()  # Otherwise each child's garbage collector would copy all of this memory.


def _fork(function, variables, folder, environment):
    context, started = multiprocessing.get_context("fork"), []
    deadline = time.monotonic() + TIME_LIMIT
    try:
        for own in variables:
            reader, writer = context.Pipe(duplex=False)
            arguments = function, folder, environment | own, writer
            process = context.Process(target=_call, args=arguments)
            process.start()
            writer.close()
            started.append((process, reader))
        return [_outcome(reader, deadline) for _, reader in started]
    finally:
        for process, _ in started:
            with contextlib.suppress(psutil.NoSuchProcess):
                for child in psutil.Process(process.pid).children(recursive=True):
                    child.kill()
            process.kill()
            process.join()


def _call(function, folder, environment, writer):
    os.chdir(folder)
    os.environ.clear()
    os.environ.update({name: str(value) for name, value in environment.items()})
    try:
        outcome = function()
    except Exception as error:
        error.add_note(traceback.format_exc())
        outcome = error
    writer.send(outcome)


def _outcome(reader, deadline):
    if not reader.poll(max(0, deadline - time.monotonic())):
        raise AssertionError(f"a process did not finish within {TIME_LIMIT} s")
    with contextlib.suppress(EOFError):
        return reader.recv()
