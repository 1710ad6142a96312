"""Starts one rank on another host by ssh, for a job that must outlive hosts, as mpiexec would not.

The order goes by stdin, so no variable shows among the processes. The rank ends when stdin does.
"""

import contextlib
import json
import os
import select
import shlex
import signal
import subprocess
import sys

from bluefog_lite.cli.mpiexec import NOT_FORWARDED
from bluefog_lite.cli.processes import die_with_parent
from bluefog_lite.cli.supervisor import Process


def over_ssh(process: Process, host: str, port: int | None) -> Process:
    forwarded = {k: v for k, v in process.environment.items() if not NOT_FORWARDED.fullmatch(k)}
    forwarded |= {name: process.environment[name] for name in ("PMI_RANK", "PMI_SIZE")}
    order = json.dumps([os.getcwd(), forwarded, process.command]).encode() + b"\n"
    ssh = ["ssh", "-x", *(["-p", str(port)] if port else []), host]
    command = [*ssh, shlex.join([sys.executable, "-P", "-m", __name__])]
    return Process(command, process.environment, order)


def _obey() -> int:
    folder, forwarded, command = json.loads(sys.stdin.buffer.readline())
    shim = subprocess.Popen(
        command,
        cwd=folder,
        env=os.environ | forwarded,
        stdin=subprocess.DEVNULL,
        start_new_session=True,
        preexec_fn=lambda: die_with_parent(signal.SIGTERM),
    )
    while shim.poll() is None:
        if select.select([0], [], [], 0.1)[0] and not os.read(0, 1024):
            with contextlib.suppress(ProcessLookupError):
                os.killpg(shim.pid, signal.SIGTERM)
            break
    return shim.wait()


if __name__ == "__main__":
    sys.exit(_obey())
