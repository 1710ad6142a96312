"""Checks the installation and the hardware, and says how to fix what is wrong.

Under a launcher, it checks every host, and also tests and times the links between the ranks.
"""

import argparse
import importlib.metadata
import platform
import resource
import socket
from collections import defaultdict
from itertools import pairwise
from typing import Any, NamedTuple

import bluefog_lite as bf
from bluefog_lite.cli.arguments import add_init_arguments, init_options
from bluefog_lite.cli.launch.mpiexec import find_mpiexec, mpi_library_version, open_mpi_version

_WRONG_VALUES, _LOST = "WRONG VALUES", "LOST"


class Finding(NamedTuple):
    """The result of one check, with advice on how to fix it if it is not ok."""

    subject: str
    level: str  # "ok", "note" (it works, but could be better) or "problem" (it does not work).
    text: str
    fix: str = ""

    def __str__(self) -> str:
        line = f"{self.level:<8}{self.subject:<15}{self.text}"
        return f"{line}\n{'':<23}→ {self.fix}" if self.fix else line


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_init_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    """Check this rank's host, and join the job. Rank 0 prints the findings of all ranks."""
    findings = [_check_versions(), _check_kernel(), _check_shared_memory(), _check_mpi()]
    findings += [_check_gloo(), _check_gpus(), _check_nccl(), _check_rdma(), _check_interfaces()]
    try:
        bf.init(**init_options(arguments))
    except bf.BluefogError as error:
        findings.append(Finding("joining", "problem", str(error), "see docs/clusters.md"))
        print(*findings, sep="\n")
        return 1
    seen: list[Finding] = []
    for host, machine, rows in _from_all_ranks(findings):
        unseen = [finding for row in rows if (finding := Finding(*row)) not in seen]
        if unseen and bf.rank() == 0:
            if bf.size() > 1:
                print(f"{host} (machine {machine}){', where it differs' if seen else ''}:")
            print(*unseen, sep="\n")
        seen += unseen
    links_work = bf.size() == 1 or _check_links()
    return 0 if links_work and all(finding.level != "problem" for finding in seen) else 1


def _from_all_ranks(value: Any) -> list[Any]:
    """Return the host, the machine and the `value` of every rank, in rank order."""
    from bluefog_lite.backends.host.gathering import allgather_json
    from bluefog_lite.runtime.state import current

    own = [socket.gethostname(), bf.machine_rank(), value]
    return allgather_json(current().world, own, "of the doctor")


def _check_links() -> bool:
    """Test and time the links between the hosts and within them. Return True if all work."""
    from bluefog_lite.api.links import pairings
    from bluefog_lite.runtime.state import current

    rank, own, ranks_of = bf.rank(), [], defaultdict(list)
    places = {each: (host, machine) for host, machine, each in _from_all_ranks(rank)}
    for each, (_, machine) in places.items():
        ranks_of[machine].append(each)
    rounds = pairings([ranks[0] for ranks in ranks_of.values()])
    rounds += [[pair] for ranks in ranks_of.values() for pair in pairwise(ranks)]
    for pairs in rounds:
        for first, second in pairs:
            if rank == first:
                own.append([first, second, _describe_link(second)])
            elif rank == second:
                _describe_link(first)
        bf.barrier()
    links = sorted(link for _, _, found in _from_all_ranks(own) for link in found)
    if rank == 0:
        network = current().network
        safety = "encrypted" if network.is_encrypted else "not encrypted"
        job = f"{len(places)} ranks on {len(ranks_of)} machine(s)"
        print(f"\n{job}; backend {network.backend}, {safety}")
        for first, second, text in links:
            print(
                f"rank {first} ({places[first][0]}) to rank {second} ({places[second][0]}): {text}"
            )
    return all(text not in (_WRONG_VALUES, _LOST) for _, _, text in links)


def _describe_link(peer: int) -> str:
    """Return the route and the speed of a link, or its fault. Both of its ends call this."""
    import torch

    from bluefog_lite.api.links import time_link
    from bluefog_lite.runtime.state import current
    from bluefog_lite.topology.network import format_rate, format_seconds

    runtime, rank = current(), bf.rank()
    means = [bf.pair_gossip(torch.full((length,), float(rank)), peer) for length in (1, 1 << 20)]
    is_wrong = any(mean.ne((rank + peer) / 2).any() for mean in means)
    if bf.pair_gossip(torch.tensor(float(is_wrong)), peer) != 0:  # Either end may have found it.
        return _WRONG_VALUES
    if (figures := time_link(runtime.world, peer)) is None:
        return _LOST
    bandwidth, latency = figures
    route = runtime.engine.router.route(peer)
    return f"{route}; round trip {format_seconds(2 * latency)}; {format_rate(bandwidth)}"


def _installed_version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def _check_versions() -> Finding:
    versions = [f"bluefog-lite {bf.__version__}", f"Python {platform.python_version()}"]
    for name in ("torch", "numpy", "networkx", "mpi4py"):
        versions.append(f"{name} {_installed_version(name)}")
    return Finding("versions", "ok", ", ".join(versions))


def _check_kernel() -> Finding:
    """Check that the C extension that mixes tensors was built, and name its instruction set."""
    from bluefog_lite.compute.mixing import NATIVE

    if not NATIVE:
        fix = "install a C compiler and Python's headers, then reinstall with --no-cache-dir"
        return Finding("native kernel", "note", "not built: torch mixes, more slowly", fix)
    from bluefog_lite.compute import _kernel

    return Finding("native kernel", "ok", _kernel.instruction_sets()[-1])


def _check_shared_memory() -> Finding:
    from bluefog_lite.runtime import settings
    from bluefog_lite.transport.shared_memory import SharedMemoryTransport

    if not settings.switch("BLUEFOG_SHARED_MEMORY", default=True):
        return Finding("shared memory", "note", "turned off", "unset BLUEFOG_SHARED_MEMORY")
    try:
        SharedMemoryTransport(0).close()
    except (OSError, AttributeError) as error:
        fix = "use Linux, and allow memfd_create and Unix sockets in any sandbox"
        return Finding("shared memory", "note", f"unusable ({error})", fix)
    if (files := resource.getrlimit(resource.RLIMIT_NOFILE)[0]) < 1024:
        text = f"only {files} files may be open, and each peer takes 5"
        return Finding("shared memory", "note", text, "ulimit -n 4096")
    return Finding("shared memory", "ok", "memfd and Unix sockets work")


def _check_mpi() -> Finding:
    """Check that mpi4py finds an MPI library, and that mpiexec belongs to the same MPI."""
    if (version := mpi_library_version()) is None:
        text = "no library, which only InfiniBand and RoCE need"
        return Finding("MPI", "note", text, "pip install mpich, or load the site's MPI module")
    library = " ".join(version.partition("\n")[0].partition(",")[0].split())
    if (program := find_mpiexec(None)) is None:
        return Finding("MPI", "note", f"{library}, but no mpiexec", "put its bin folder on PATH")
    if ("Open MPI" in library) != bool(open_mpi_version(program)):
        fix = "keep one MPI in an environment, or point MPI4PY_LIBMPI at the launcher's libmpi"
        return Finding("MPI", "problem", f"{library}, but {program} is another MPI's", fix)
    return Finding("MPI", "ok", f"{library}, with {program}")


def _check_gloo() -> Finding:
    import torch.distributed as dist

    from bluefog_lite.runtime.discovery import hardware

    if not dist.is_available() or not dist.is_gloo_available():
        return Finding("gloo", "note", "not in this torch", "install an official torch wheel")
    return Finding("gloo", "ok", "TCP and ibverbs" if hardware.gloo_has_ibverbs() else "TCP only")


def _check_gpus() -> Finding:
    import torch

    names = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    reason = "" if torch.version.cuda else " (this torch has no CUDA)"
    return Finding("GPUs", "ok", ", ".join(names) or f"none{reason}")


def _check_nccl() -> Finding:
    import torch
    import torch.distributed as dist

    cupy_versions = map(_installed_version, ("cupy-cuda13x", "cupy-cuda12x", "cupy"))
    cupy = next(filter(None, cupy_versions), "absent")
    nccl = "in torch" if dist.is_available() and dist.is_nccl_available() else "absent"
    text = f"NCCL {nccl}, CuPy {cupy}"
    if cupy == "absent" and torch.cuda.device_count():
        fix = f"pip install cupy-cuda{str(torch.version.cuda).partition('.')[0]}x"
        return Finding("NCCL, CuPy", "note", f"{text}: CUDA tensors go through the host", fix)
    return Finding("NCCL, CuPy", "ok", text)


def _check_rdma() -> Finding:
    from bluefog_lite.runtime.discovery import hardware

    ports = hardware.rdma_ports()
    text = ", ".join(f"{port.name} ({port.kind}) {port.state}" for port in ports)
    if ports and not any(port.is_active for port in ports):
        fix = "check the cable if it is DOWN, and the subnet manager (opensm) if it is INIT"
        return Finding("InfiniBand", "note", text, fix)
    return Finding("InfiniBand", "ok", text or "no InfiniBand or RoCE device: TCP is used")


def _check_interfaces() -> Finding:
    from bluefog_lite.runtime.discovery import hardware

    text = ", ".join(
        f"{name} {hardware.address_of(name) or 'without address'}"
        for name, is_up in hardware.interfaces().items()
        if is_up
    )
    if hardware.outward_address(None) is None:
        fix = "for a job on several hosts, bring an interface up and give it an address"
        return Finding("interfaces", "note", text or "none is up", fix)
    return Finding("interfaces", "ok", text)
