"""Starts one rank on another host by ssh, for a job that must outlive hosts, as mpiexec would not.

The order goes by stdin, so no variable shows among the processes. Each later line is the number of
a signal for the rank. The rank ends when stdin does.
"""

import contextlib
import json
import os
import select
import shlex
import signal
import subprocess
import sys
from typing import BinaryIO

from bluefog_lite.cli.mpiexec import NOT_FORWARDED
from bluefog_lite.cli.processes import die_with_parent
from bluefog_lite.cli.shim import LAUNCHER_IS_GONE
from bluefog_lite.cli.stopping import Process


def over_ssh(process: Process, host: str, port: int | None) -> Process:
    forwarded = {k: v for k, v in process.environment.items() if not NOT_FORWARDED.fullmatch(k)}
    forwarded |= {name: process.environment[name] for name in ("PMI_RANK", "PMI_SIZE")}
    order = json.dumps([os.getcwd(), forwarded, process.command]).encode() + b"\n"
    ssh = ["ssh", "-x", *(["-p", str(port)] if port else []), host]
    command = [*ssh, shlex.join([sys.executable, "-P", "-m", __name__])]
    return Process(command, process.environment, "ssh", order)


def _obey(lines: BinaryIO) -> int:
    folder, forwarded, command = json.loads(lines.readline())
    shim = subprocess.Popen(
        command,
        cwd=folder,
        env=os.environ | forwarded,
        stdin=subprocess.DEVNULL,
        start_new_session=True,
        preexec_fn=lambda: die_with_parent(LAUNCHER_IS_GONE),
    )
    while shim.poll() is None:
        if select.select([lines], [], [], 0.1)[0]:
            line = lines.readline()
            with contextlib.suppress(ProcessLookupError):
                os.killpg(shim.pid, int(line or signal.SIGTERM))
                os.killpg(shim.pid, signal.SIGCONT)  # or one that is frozen would not see that
            if not line:
                shim.send_signal(LAUNCHER_IS_GONE)
                break
    return shim.wait()


if __name__ == "__main__":
    with open(0, "rb", buffering=0) as stdin:  # `select` would not see what a buffer holds
        sys.exit(_obey(stdin))
