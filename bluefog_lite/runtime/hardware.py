"""The network interfaces and the RDMA (InfiniBand and RoCE) ports of this host, from sysfs."""

import contextlib
import fcntl
import ipaddress
import mmap
import socket
import struct
from dataclasses import dataclass
from pathlib import Path

import torch

SYSFS = Path("/sys")
_SIOCGIFADDR = 0x8915


@dataclass(frozen=True)
class RdmaPort:
    device: str
    number: int
    state: str  # ACTIVE, INIT, DOWN, …
    kind: str  # InfiniBand or RoCE
    interfaces: tuple[str, ...]  # the IP interfaces on the same adapter

    @property
    def name(self) -> str:
        return f"{self.device}:{self.number}"

    @property
    def is_active(self) -> bool:
        return self.state == "ACTIVE"


def _read(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text().strip()
    return ""


def interfaces() -> dict[str, bool]:
    """Whether each is up. Loopback and some virtual ones have the state "unknown" when they are."""
    folders = sorted(path for path in SYSFS.glob("class/net/*") if path.is_dir())
    return {path.name: _read(path / "operstate") in ("up", "unknown") for path in folders}


def rdma_ports() -> list[RdmaPort]:
    return [
        RdmaPort(
            device=port.parents[1].name,
            number=int(port.name),
            state=_read(port / "state").rpartition(" ")[2] or "UNKNOWN",  # "4: ACTIVE"
            kind="RoCE" if _read(port / "link_layer") == "Ethernet" else "InfiniBand",
            interfaces=tuple(sorted(path.name for path in port.parents[1].glob("device/net/*"))),
        )
        for port in sorted(SYSFS.glob("class/infiniband/*/ports/[0-9]*"))
    ]


def address_of(interface: str) -> str | None:
    """Its IPv4 address, or else a global IPv6 one."""
    with contextlib.suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        reply = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", interface.encode()[:15]))
        return socket.inet_ntoa(reply[20:24])
    for line in _read(Path("/proc/net/if_inet6")).splitlines():
        address, _, _, scope, _, name = line.split()
        if name == interface and scope == "00":
            return str(ipaddress.IPv6Address(bytes.fromhex(address)))
    return None


def outward_address(toward: str | None) -> str | None:
    """This host's address as other hosts can reach it: on the way to `toward`, if that is known."""
    candidates: list[str | None] = []
    with contextlib.suppress(OSError):
        if toward is not None:
            family, *_, target = socket.getaddrinfo(toward, 9, type=socket.SOCK_DGRAM)[0]
            with socket.socket(family, socket.SOCK_DGRAM) as probe:
                probe.connect(target)  # only looks up the route: nothing is sent
                candidates.append(probe.getsockname()[0])
    routes = [line.split() for line in _read(Path("/proc/net/route")).splitlines()]
    names = [route[0] for route in routes if route[1] == "00000000"]  # the default route first
    candidates += map(address_of, [*names, *(name for name, up in interfaces().items() if up)])
    return next((a for a in candidates if a and not ipaddress.ip_address(a).is_loopback), None)


def gloo_has_ibverbs() -> bool:
    """Only a torch built from source can. Asking gloo itself would fix its choice for good."""
    library = Path(torch.__file__).with_name("lib") / "libtorch_cpu.so"
    with (
        contextlib.suppress(OSError),
        library.open("rb") as file,
        mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as code,
    ):
        return code.find(b"N4gloo9transport7ibverbs") >= 0
    return False
