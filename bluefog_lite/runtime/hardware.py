"""The network interfaces and the RDMA (InfiniBand and RoCE) ports of this host, from sysfs."""

import contextlib
import fcntl
import ipaddress
import mmap
import os
import socket
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import torch

from bluefog_lite.errors import BluefogError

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


@dataclass(frozen=True)
class DeviceChoice:
    interface: str | None  # for IP traffic; None leaves the choice open
    port: RdmaPort | None  # the first of those in use, if RDMA is used
    variables: dict[str, str]
    why: str

    def export(self) -> None:
        """The user's own settings win."""
        for variable, value in self.variables.items():
            os.environ.setdefault(variable, value)


def choose_devices(wanted: str | None, transport: str, backend: str) -> DeviceChoice:
    ports = rdma_ports()
    interface = None
    if wanted is not None:
        interface, ports = _first_that_is_up(wanted, ports)
    active = [port for port in ports if port.is_active]
    port = active[0] if active else None
    if port is not None and interface is None and transport != "tcp":
        interface = _ip_interface(active)
    elif port is not None and wanted and interface is None:
        interface = _ip_interface(active) or _fail(
            f"{port.device} has no IP interface, which TCP needs"
        )

    if transport == "tcp":
        port, why = None, "TCP, as asked"
    elif port is None:
        found = ", ".join(f"{each.name} is {each.state}" for each in ports)
        lack = found or f"there is no InfiniBand or RoCE device{f' on {wanted}' if wanted else ''}"
        if transport == "ibverbs":
            _fail(f'transport="ibverbs" needs an active port, but {lack}. See `ibv_devinfo`')
        why = f"TCP, as {lack}"
    elif backend == "gloo" and not gloo_has_ibverbs():
        lack = "this build of torch has no ibverbs in gloo"
        if transport == "ibverbs":
            _fail(f'{port.name} is active, but {lack}. Use backend="mpi", or build torch with it')
        port, why = None, f"TCP, as {lack}"
    else:
        used = [port] if backend == "gloo" else active  # gloo takes a single device
        why = " and ".join(f"{each.kind} on {each.name}" for each in used)
        why += ", which is active" if len(used) == 1 else ", which are active"

    variables: dict[str, str] = {}
    if port is not None and backend == "gloo":
        variables |= {"GLOO_DEVICE_TRANSPORT": "IBVERBS", "TORCH_GLOO_IBV_NAME": port.device}
    if port is not None and (wanted or transport == "ibverbs"):  # else they choose for themselves
        names = ",".join(each.name for each in active)
        variables |= {"UCX_NET_DEVICES": names, "NCCL_IB_HCA": f"={names}"}
    if transport == "tcp":
        variables |= {"UCX_TLS": "tcp,self", "FI_PROVIDER": "tcp", "NCCL_IB_DISABLE": "1"}
    if wanted and interface:
        for variable in ("NCCL_SOCKET_IFNAME", "FI_TCP_IFACE", "OMPI_MCA_btl_tcp_if_include"):
            variables[variable] = interface
        variables.setdefault("UCX_NET_DEVICES", interface)
    return DeviceChoice(
        interface, port, variables, why + (f", through {interface}" if interface else "")
    )


def gloo_address(wiring: DeviceChoice, is_one_host: bool, toward: str | None) -> str:
    """Where gloo listens. On one host that is loopback, unless the user has chosen."""
    theirs = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
    if not theirs and is_one_host:
        return "127.0.0.1"
    if interface := theirs or wiring.interface:
        return address_of(interface) or _fail(f"the interface {interface} has no address")
    return outward_address(toward) or _fail(
        "this host has no address that others could reach. Name one with interface="
    )


def _first_that_is_up(wanted: str, ports: list[RdmaPort]) -> tuple[str | None, list[RdmaPort]]:
    """The interface, or None if an RDMA device was named; and the ports that go with it."""
    is_up, faults = interfaces(), []
    for name in filter(None, map(str.strip, wanted.split(","))):
        own = [port for port in ports if name in (port.device, port.name)]
        if is_up.get(name):
            return name, [port for port in ports if name in port.interfaces]
        if any(port.is_active for port in own):
            return None, own
        faults.append(f"{name} is down" if own or name in is_up else f"{name} does not exist")
    usable = [name for name, up in is_up.items() if up]
    usable += [port.device for port in ports if port.is_active]
    _fail(
        f"interface={wanted!r}: {', '.join(faults) or 'no name'}. These are up: {', '.join(usable)}"
    )


def _ip_interface(ports: list[RdmaPort]) -> str | None:
    """The first interface of these ports that is up and has an address."""
    is_up, names = interfaces(), [name for port in ports for name in port.interfaces]
    return next((name for name in names if is_up.get(name) and address_of(name)), None)


def _fail(problem: str) -> NoReturn:
    raise BluefogError(f"bf.init: {problem}.")
