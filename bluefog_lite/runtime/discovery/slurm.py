"""Reads SLURM's names for the nodes of a job. `bfrun` imports this, so it must not load torch."""

import contextlib
import os
import re
import socket
import subprocess

_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # The shell of `salloc` and a batch script have such numbers.


def is_in_step() -> bool:
    """Return whether `srun` has started this process, as in `srun --pty bash`."""
    step = os.environ.get("SLURM_STEP_ID", "")
    return step.isdecimal() and int(step) < _FIRST_SPECIAL_STEP


def is_in_interactive_shell() -> bool:
    """Return whether a shell that `srun --pty` has started has in turn started this process."""
    return "SLURM_PTY_PORT" in os.environ and os.environ.get("SLURM_TASK_PID") != str(os.getpid())


def first_host(nodelist: str) -> str:
    """Return the first host of a SLURM node list, such as "gpu03" for "gpu[03-05,9],cpu1"."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodelist).partition(",")[0]


def address_of_node(node: str) -> str:
    """Return a name or an address for a node that the system can resolve, if SLURM knows one."""
    with contextlib.suppress(OSError):
        socket.getaddrinfo(node, None)
        return node
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        shown = subprocess.check_output(["scontrol", "show", "node", node], text=True, timeout=60)
        if match := re.search(r"\bNodeAddr=(\S+)", shown):
            return match[1]
    return node


def has_several_nodes() -> bool:
    return os.environ.get("SLURM_JOB_NUM_NODES", "1") != "1"
