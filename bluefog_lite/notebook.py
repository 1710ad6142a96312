"""`launch`, which runs a function on real processes, and the program of those processes.

The function and its results travel as files in a private folder. `bfrun` does the rest.
"""

import contextlib
import io
import linecache
import marshal
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import traceback
from collections import ChainMap
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from types import CodeType
from typing import Any, TypeVar

import cloudpickle

from bluefog_lite.api.lifecycle import init, shutdown
from bluefog_lite.arguments import whole_number
from bluefog_lite.errors import BluefogError, PeerLostError
from bluefog_lite.runtime.state import current

Result = TypeVar("Result")

_GRACE_SECONDS = 2
# If the notebook's kernel is restarted, the job must end with it.
_BFRUN = (
    "from bluefog_lite.cli.launch.shim import end_with_parent; end_with_parent(); "
    "from bluefog_lite.cli.bfrun import main; raise SystemExit(main())"
)
_RANK = f"from {__name__} import run_rank; run_rank()"


def launch(
    fn: Callable[..., Result],
    n: int,
    args: Sequence[Any] = (),
    *,
    flags: Sequence[str] = (),
) -> list[Result]:
    """Run a function on `n` new processes of this machine, as the ranks of one job.

    This works in a notebook, where the ranks' output appears in the cell. An interrupt stops them.
    The function is pickled together with the variables that it uses, so each rank has its own copy.
    It starts with `init` already called.

    Args:
        fn: The function that every rank runs.
        n: The number of ranks.
        args: The arguments of the function.
        flags: Options of ``bfrun``, such as ``["--dashboard", "8080"]``.

    Returns:
        The function's results, by rank. With ``--on-failure continue``, a lost rank's is None.

    Raises:
        Exception: That of the first rank that has failed, with its traceback as a note.
        BluefogError: If the job has failed without one, as when a rank was killed.

    Example:
        >>> bf.launch(lambda: bf.allreduce(torch.tensor(2.0 * bf.rank())).item(), 2)
        [1.0, 1.0]
    """
    if not callable(fn) or isinstance(flags, str):
        raise TypeError('the call is like bf.launch(function, 4, flags=["--dashboard", "8080"])')
    count = whole_number("n", n, 1)
    with tempfile.TemporaryDirectory(prefix="bluefog-launch-") as name:
        folder = Path(name)
        # The cells' source is in no file, so the ranks need it for their tracebacks.
        cells = {key: x for key, x in linecache.cache.items() if len(x) == 4 and x[1] is None}
        job = sys.path, cells, _pickled(partial(fn, *args))
        (folder / "job").write_bytes(pickle.dumps(job))
        options = ["-np", count, "--tag-output", "--grace-period", _GRACE_SECONDS, *flags]
        code = _run_bfrun([*map(str, options), sys.executable, "-c", _RANK, name])
        if code:
            errors = map(_load, sorted(folder.glob("error-*"), key=os.path.getmtime))
            failure = BluefogError(f"the job has failed with the code {code}, as its output shows")
            raise next((each for each in errors if not isinstance(each, PeerLostError)), failure)
        files = (folder / f"result-{rank}" for rank in range(count))
        return [_load(file) if file.exists() else None for file in files]  # type: ignore[misc]


def _pickled(work: Callable[[], Any]) -> bytes:
    """Keep the names of the cells in the code, which cloudpickle would drop."""
    code = {CodeType: lambda each: (marshal.loads, (marshal.dumps(each),))}
    table = ChainMap(code, cloudpickle.Pickler.dispatch_table)
    pickler = type("Pickler", (cloudpickle.Pickler,), {"dispatch_table": table})
    pickler(stream := io.BytesIO()).dump(work)
    return stream.getvalue()


def _run_bfrun(words: list[str]) -> int:
    """Pass the output on to `sys.stdout`, which is what a notebook shows."""
    with subprocess.Popen(
        [sys.executable, "-P", "-c", _BFRUN, *words],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        start_new_session=True,  # An interrupt must reach it only once.
    ) as bfrun:
        assert bfrun.stdout is not None
        try:
            for line in bfrun.stdout:
                print(line, end="", flush=True)
        except BaseException:
            bfrun.send_signal(signal.SIGTERM)
            bfrun.communicate()
            raise
    return bfrun.returncode


def _load(file: Path) -> Any:
    return pickle.loads(file.read_bytes())


def _save(value: Any, file: Path) -> None:
    """A rank may be killed at any time, and must not leave half a file."""
    draft = file.with_name(f"draft-{os.getpid()}")
    draft.write_bytes(cloudpickle.dumps(value))
    draft.replace(file)


def run_rank() -> None:
    folder = Path(sys.argv.pop())
    sys.path[:], cells, work = _load(folder / "job")
    linecache.cache.update(cells)
    sys.excepthook = traceback.print_exception  # Python's own hook reads only real files.
    rank = "?"
    try:
        init()
        rank = str(current().engine.rank)
        _save(pickle.loads(work)(), folder / f"result-{rank}")
    except Exception as error:
        text = f"Raised on rank {rank}:\n{traceback.format_exc()}"
        copy: Exception = BluefogError(f"{type(error).__name__}: {error}")
        with contextlib.suppress(Exception):  # Not every exception survives being pickled.
            copy = pickle.loads(cloudpickle.dumps(error))
        copy.add_note(text)
        _save(copy, folder / f"error-{rank}")
        raise
    shutdown()
