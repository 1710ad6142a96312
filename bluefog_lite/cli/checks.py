"""What `bluefog doctor` looks at on one host."""

import importlib.metadata
import platform
import resource
import subprocess
import sys
from typing import NamedTuple

import torch
import torch.distributed as dist

from bluefog_lite import __version__
from bluefog_lite.cli.mpiexec import find_mpiexec
from bluefog_lite.compute.mixing import NATIVE
from bluefog_lite.runtime import hardware, settings
from bluefog_lite.transport.shared_memory import SharedMemoryTransport

_ASK_MPI = """
import mpi4py
mpi4py.rc.initialize = False
from mpi4py import MPI
print(MPI.Get_library_version())
"""


class Finding(NamedTuple):
    subject: str
    level: str  # ok; note: it works, but could be better; problem: it does not
    text: str
    cure: str = ""

    def __str__(self) -> str:
        line = f"{self.level:<8}{self.subject:<15}{self.text}"
        return f"{line}\n{'':<23}→ {self.cure}" if self.cure else line


def examine_this_host() -> list[Finding]:
    checks = (_versions, _kernel, _shared_memory, _mpi, _gloo, _gpus, _nccl, _rdma, _interfaces)
    return [check() for check in checks]


def _version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def _versions() -> Finding:
    others = ", ".join(
        f"{name} {_version(name)}" for name in ("torch", "numpy", "networkx", "mpi4py")
    )
    return Finding(
        "versions",
        "ok",
        f"bluefog-lite {__version__}, Python {platform.python_version()}, {others}",
    )


def _kernel() -> Finding:
    if not NATIVE:
        cure = "install a C compiler and Python's headers, then reinstall with --no-cache-dir"
        return Finding("native kernel", "note", "not built: torch mixes, more slowly", cure)
    from bluefog_lite.compute import _kernel

    return Finding("native kernel", "ok", _kernel.instruction_sets()[-1])


def _shared_memory() -> Finding:
    if not settings.switch("BLUEFOG_SHARED_MEMORY", default=True):
        return Finding("shared memory", "note", "turned off", "unset BLUEFOG_SHARED_MEMORY")
    try:
        SharedMemoryTransport(0).close()
    except (OSError, AttributeError) as error:
        cure = "use Linux, and allow memfd_create and Unix sockets in any sandbox"
        return Finding("shared memory", "note", f"unusable ({error})", cure)
    if (files := resource.getrlimit(resource.RLIMIT_NOFILE)[0]) < 1024:
        text = f"only {files} files may be open, and each peer takes 5"
        return Finding("shared memory", "note", text, "ulimit -n 4096")
    return Finding("shared memory", "ok", "memfd and Unix sockets work")


def _mpi() -> Finding:
    asked = subprocess.run([sys.executable, "-P", "-c", _ASK_MPI], capture_output=True, text=True)
    if asked.returncode:
        text = "no library: gloo takes its place, and bfrun cannot reach other hosts"
        return Finding("MPI", "note", text, "pip install mpich, or load the site's MPI module")
    library = " ".join(asked.stdout.partition("\n")[0].partition(",")[0].split())
    if (program := find_mpiexec(None)) is None:
        return Finding("MPI", "note", f"{library}, but no mpiexec", "put its bin folder on PATH")
    version = subprocess.run([program, "--version"], capture_output=True, text=True).stdout
    if ("Open MPI" in library) != ("Open MPI" in version or "OpenRTE" in version):
        cure = "keep one MPI in an environment, or point MPI4PY_LIBMPI at the launcher's libmpi"
        return Finding("MPI", "problem", f"{library}, but {program} is another MPI's", cure)
    return Finding("MPI", "ok", f"{library}, with {program}")


def _gloo() -> Finding:
    if not dist.is_available() or not dist.is_gloo_available():
        return Finding("gloo", "note", "not in this torch", "install an official torch wheel")
    return Finding("gloo", "ok", "TCP and ibverbs" if hardware.gloo_has_ibverbs() else "TCP only")


def _gpus() -> Finding:
    names = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    reason = "" if torch.version.cuda else " (this torch has no CUDA)"
    return Finding("GPUs", "ok", ", ".join(names) or f"none{reason}")


def _nccl() -> Finding:
    cupy = next(filter(None, map(_version, ("cupy-cuda13x", "cupy-cuda12x", "cupy"))), "absent")
    nccl = "in torch" if dist.is_available() and dist.is_nccl_available() else "absent"
    text = f"NCCL {nccl}, CuPy {cupy}"
    if cupy == "absent" and torch.cuda.device_count():
        cure = f"pip install cupy-cuda{str(torch.version.cuda).partition('.')[0]}x"
        return Finding("NCCL, CuPy", "note", f"{text}: CUDA tensors go through the host", cure)
    return Finding("NCCL, CuPy", "ok", text)


def _rdma() -> Finding:
    ports = hardware.rdma_ports()
    text = ", ".join(f"{port.name} ({port.kind}) {port.state}" for port in ports)
    if ports and not any(port.is_active for port in ports):
        cure = "check the cable if it is DOWN, and the subnet manager (opensm) if it is INIT"
        return Finding("InfiniBand", "note", text, cure)
    return Finding("InfiniBand", "ok", text or "no InfiniBand or RoCE device: TCP is used")


def _interfaces() -> Finding:
    text = ", ".join(
        f"{name} {hardware.address_of(name) or 'without address'}"
        for name, is_up in hardware.interfaces().items()
        if is_up
    )
    if hardware.outward_address(None) is None:
        cure = "for a job on several hosts, bring an interface up and give it an address"
        return Finding("interfaces", "note", text or "none is up", cure)
    return Finding("interfaces", "ok", text)
