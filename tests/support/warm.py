"""Runs a Python program in a process that has already imported torch, which saves seconds.

One server for each test run imports the slow third-party packages, but not this library.
`jobs.warm` gives the command of a small client, which any launcher can start in place of `python`.
The server forks a process that takes over the client's arguments, environment, folder, open files
and namespaces. That process runs the program. The client passes on the signals that it gets, and
ends with the program's exit code or by the same signal. If the client is killed, so is the program.

Use a plain `python` to test what differs:

- The program is not a descendant of its launcher, and its output is never buffered.
- Variables that are read at start-up or by an import, such as PYTHONPATH, have no effect.
- All programs have the same hash seed.
- At exit, the preloaded packages are not torn down, unless TESTS_FULL_EXIT is set.
"""

import atexit
import contextlib
import ctypes
import fcntl
import gc
import importlib
import marshal
import os
import runpy
import select
import signal
import socket
import sys

PRELOADED = ("torch", "torch._dynamo", "networkx", "matplotlib.figure", "sklearn.datasets")
PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
MOST_FILES = 200
_MODULES_TO_LEAK = []


def be_the_client(address, arguments):
    """Have the server run `python *arguments`, and end as that program ends."""
    files = [int(name) for name in os.listdir("/proc/self/fd")]
    files = [number for number in files if os.path.lexists(f"/proc/self/fd/{number}")]
    request = os.getpid(), arguments, dict(os.environ), os.getcwd(), files
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as server:
        server.connect(address)
        socket.send_fds(server, [marshal.dumps(request)], files)
        for number in PASSED_ON:
            signal.signal(number, lambda number, _: _send(server, number))
        code = int(server.recv(16))
    if code >= 0:
        os._exit(code)
    if code != -signal.SIGKILL:
        signal.signal(-code, signal.SIG_DFL)
    signal.raise_signal(-code)


def _send(connection, number):
    with contextlib.suppress(OSError):  # The other side may have ended.
        connection.send(b"%d" % number)


def serve(listener):
    """Serve until stdin closes. Only the forked processes return, each with its request."""
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        if "torch" not in sys.modules:  # A test run that needs no server does not pay for one.
            for name in PRELOADED:
                importlib.import_module(name)
            gc.freeze()
        with listener.accept()[0] as client:
            if os.fork() == 0:
                listener.close()
                return _start_program(client)
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
    os._exit(0)


def _start_program(client):
    """Fork again. The child returns the request, and the parent stays as its link to the client."""
    request, files, _, _ = socket.recv_fds(client, 1 << 20, MOST_FILES)
    program = os.fork()
    if program == 0:
        return *marshal.loads(request), files
    for number in files:
        os.close(number)
    os.setpgid(program, program)
    ending = os.pidfd_open(program)
    while ending not in select.select([client, ending], [], [])[0]:
        if number := client.recv(16):
            os.kill(program, int(number))
        else:
            os.killpg(program, signal.SIGKILL)
    _send(client, os.waitstatus_to_exitcode(os.waitpid(program, 0)[1]))
    with contextlib.suppress(OSError):
        while client.recv(16):  # Closing with a signal unread would lose the exit code.
            pass
    os._exit(0)


def become(client_pid, arguments, environment, folder, numbers, files):
    """Take the client's place, and run its program as `__main__`."""
    _enter_namespaces(client_pid)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    _renumber(files, numbers)
    sys.modules["torch"].seed()  # Otherwise all programs would draw the same random numbers.
    importlib.import_module("numpy.random").seed()
    if "TESTS_FULL_EXIT" not in environment:
        _skip_teardown()
    _run(arguments)


def _skip_teardown():
    """Leave the preloaded packages as they are at exit, which saves a third of a second.

    Python still finalizes all other modules, and the exit handlers of MPI still run.
    """
    standard = {"__main__", *sys.stdlib_module_names}
    _MODULES_TO_LEAK.extend(name for name in sys.modules if name.partition(".")[0] not in standard)
    libc = ctypes.CDLL(None)
    if hasattr(libc, "on_exit"):  # Only glibc has it.
        libc.on_exit(libc._exit, None)  # It gets the exit code, and runs before C++ destructors.


@atexit.register  # It is registered first, and so runs last.
def _leak_modules():
    leaked = [sys.modules.pop(name, None) for name in _MODULES_TO_LEAK]
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(leaked))


def _enter_namespaces(pid):
    for kind in ("net", "uts", "mnt"):
        path = f"/proc/{pid}/ns/{kind}"
        if not os.path.samefile(path, f"/proc/self/ns/{kind}"):
            with open(path) as namespace:
                if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0):
                    raise OSError(ctypes.get_errno(), f"cannot enter {path}")


def _renumber(files, numbers):
    """Give the files the descriptors that they have in the client. MPI finds its launcher so."""
    out_of_the_way = [fcntl.fcntl(file, fcntl.F_DUPFD, max(numbers) + 1) for file in files]
    for file in files:
        os.close(file)
    for file, number in zip(out_of_the_way, numbers, strict=True):
        os.dup2(file, number)
        os.close(file)


def _run(arguments):
    main = sys.modules["__main__"] = type(sys)("__main__")
    first, *rest = arguments
    if first == "-c":
        sys.argv, sys.path[0] = ["-c", *rest[1:]], ""
        exec(compile(rest[0], "<string>", "exec"), vars(main))
    elif first == "-m":
        sys.argv, sys.path[0] = rest, os.getcwd()
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv, sys.path[0] = arguments, os.path.dirname(os.path.abspath(first))
        runpy.run_path(first, run_name="__main__")


if __name__ == "__main__":
    if sys.argv[1] == "--serve":
        become(*serve(socket.socket(fileno=int(sys.argv[2]))))
    else:
        be_the_client(sys.argv[1], sys.argv[2:])
