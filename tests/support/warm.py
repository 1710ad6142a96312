"""Runs a Python program in a process that has already imported torch, which saves seconds.

One server for each test run imports this library and the slow third-party packages.
`jobs.warm` gives the command of a small client, which any launcher can start in place of `python`.
The server forks a process that takes over the client's arguments, environment, folder, open files
and namespaces. That process runs the program. The client passes on the signals that it gets, and
ends with the program's exit code or by the same signal. If the client is killed, so is the program.

Use a plain `python` to test what differs:

- The program is not a descendant of its launcher, and its output is never buffered.
- Variables that are read at start-up or by an import, such as PYTHONPATH, have no effect.
- The library has been imported already, unless the program begins with `jobs.IMPORT_AFRESH`.
- All programs have the same hash seed.
- At exit, the third-party packages are not torn down, unless TESTS_FULL_EXIT is set.
"""

import atexit
import contextlib
import ctypes
import fcntl
import functools
import gc
import importlib
import marshal
import os
import runpy
import select
import signal
import socket
import sys

PRELOADED = (
    *("bluefog_lite._api", "torch._dynamo", "numpy.ma"),
    *("matplotlib.figure", "sklearn.datasets", "pytest"),
)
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
    programs = []
    while True:
        links = [each for program in programs for each in (program.client, program.ending) if each]
        ready = select.select([listener, sys.stdin, *links], [], [])[0]
        if sys.stdin in ready:
            break
        for program in programs:
            program.relay(ready)
        programs = [program for program in programs if program.client or program.ending]
        if listener in ready:
            _preload()
            client = listener.accept()[0]
            request, files, _, _ = socket.recv_fds(client, 1 << 20, MOST_FILES)
            if not request:  # The client has been killed already.
                client.close()
                continue
            if (pid := os.fork()) == 0:
                os.setpgid(0, 0)
                for each in (listener, client, *programs):
                    each.close()
                return *marshal.loads(request), files
            for number in files:
                os.close(number)
            programs.append(_Program(pid, client))
    for program in programs:
        program.kill()
    os._exit(0)


@functools.cache  # The first request calls it, so a test run that needs no server pays nothing.
def _preload():
    for name in PRELOADED:
        importlib.import_module(name)
    gc.freeze()


class _Program:
    """The server's link between a forked process and its client."""

    def __init__(self, pid, client):
        with contextlib.suppress(PermissionError):  # The program may have been quicker.
            os.setpgid(pid, pid)
        self.pid, self.client, self.ending = pid, client, os.pidfd_open(pid)

    def relay(self, ready):
        """Pass the exit code to the client, and a signal or the client's death to the program."""
        if self.ending in ready:
            os.close(self.ending)
            self.ending = None
            code = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
            if self.client:
                _send(self.client, code)
        if self.client in ready:
            try:
                number = self.client.recv(16)
            except ConnectionError:
                number = None
            if not number:  # Closing any sooner, with a signal unread, would lose the exit code.
                self.client.close()
                self.client = None
                self.kill()
            elif self.ending:
                os.kill(self.pid, int(number))

    def kill(self):
        if self.ending:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)

    def close(self):
        if self.client:
            self.client.close()
        if self.ending:
            os.close(self.ending)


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
    """Leave the third-party packages as they are at exit, which saves a third of a second.

    Python still finalizes all other modules, and the exit handlers of MPI still run.
    """
    ours = {"__main__", "bluefog_lite", *sys.stdlib_module_names}
    _MODULES_TO_LEAK.extend(name for name in sys.modules if name.partition(".")[0] not in ours)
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
