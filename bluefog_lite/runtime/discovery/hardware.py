"""Finds the IP interfaces and RDMA ports of this host, and chooses which of them a job uses.

The choice follows the `interface=` and `transport=` of `init`, and reaches MPI, gloo and NCCL
through their environment variables.
"""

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

from bluefog_lite.errors import BluefogError
from bluefog_lite.net.addresses import LOOPBACK

SYSFS = Path("/sys")
_SIOCGIFADDR = 0x8915  # The ioctl that returns an interface's IPv4 address.


@dataclass(frozen=True)
class RdmaPort:
    """One port of an InfiniBand or RoCE adapter, such as port 1 of the device "mlx5_0"."""

    device: str
    number: int
    state: str  # ACTIVE, INIT, DOWN, …
    kind: str  # InfiniBand or RoCE
    interfaces: tuple[str, ...]  # The IP interfaces on the same adapter.

    @property
    def name(self) -> str:
        return f"{self.device}:{self.number}"

    @property
    def is_active(self) -> bool:
        return self.state == "ACTIVE"


def _read_text(path: Path) -> str:
    """Return the text of a file, or "" if it cannot be read."""
    with contextlib.suppress(OSError):
        return path.read_text().strip()
    return ""


def interfaces() -> dict[str, bool]:
    """Return the names of all IP interfaces, and for each whether it is up.

    Loopback and some virtual interfaces report the state "unknown" when they are up.
    """
    folders = sorted(path for path in SYSFS.glob("class/net/*") if path.is_dir())
    return {path.name: _read_text(path / "operstate") in ("up", "unknown") for path in folders}


def rdma_ports() -> list[RdmaPort]:
    """Return all InfiniBand and RoCE ports of this host, whether or not they are active."""
    return [
        RdmaPort(
            device=port.parents[1].name,
            number=int(port.name),
            state=_read_text(port / "state").rpartition(" ")[2] or "UNKNOWN",  # as in "4: ACTIVE"
            kind="RoCE" if _read_text(port / "link_layer") == "Ethernet" else "InfiniBand",
            interfaces=tuple(sorted(path.name for path in port.parents[1].glob("device/net/*"))),
        )
        for port in sorted(SYSFS.glob("class/infiniband/*/ports/[0-9]*"))
    ]


def address_of(interface: str) -> str | None:
    """Return the interface's IPv4 address, or else a global IPv6 address, or else None."""
    with contextlib.suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        reply = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", interface.encode()[:15]))
        return socket.inet_ntoa(reply[20:24])
    for line in _read_text(Path("/proc/net/if_inet6")).splitlines():
        address, _, _, scope, _, name = line.split()
        if name == interface and scope == "00":
            return str(ipaddress.IPv6Address(bytes.fromhex(address)))
    return None


def outward_address(toward: str | None) -> str | None:
    """Return an address at which other hosts can reach this host, or None if there is none.

    The address on the route to the host `toward` is preferred, then that of the default route, and
    then that of any interface that is up.
    """
    candidates: list[str | None] = []
    with contextlib.suppress(OSError):
        if toward is not None:
            family, *_, target = socket.getaddrinfo(toward, 9, type=socket.SOCK_DGRAM)[0]
            with socket.socket(family, socket.SOCK_DGRAM) as probe:
                probe.connect(target)  # For UDP this only looks up the route, and sends nothing.
                candidates.append(probe.getsockname()[0])
    routes = [line.split() for line in _read_text(Path("/proc/net/route")).splitlines()]
    names = [route[0] for route in routes if route[1] == "00000000"]  # The default route.
    names += [name for name, is_up in interfaces().items() if is_up]
    candidates += map(address_of, names)
    return next((a for a in candidates if a and not ipaddress.ip_address(a).is_loopback), None)


def gloo_has_ibverbs() -> bool:
    """Return whether torch's gloo supports RDMA. Only a torch that is built from source can.

    This searches torch's library for the name of the C++ namespace. Asking gloo to make such a
    device would lock in its choice of transport for the rest of the process.
    """
    import torch  # `bfrun` needs only the rest of this module, and should start quickly.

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
    """The network devices that `choose_devices` has chosen."""

    interface: str | None  # For IP traffic, or None if any will do.
    port: RdmaPort | None  # The first RDMA port in use, or None for TCP.
    variables: dict[str, str]  # These tell MPI, gloo and NCCL about the choice.
    why: str  # For the log.

    def export(self) -> None:
        """Set the environment variables, except those that the user has already set."""
        for variable, value in self.variables.items():
            os.environ.setdefault(variable, value)

    def address(self, is_one_host: bool, toward: str | None) -> str:
        """Return the address on which this rank should listen.

        GLOO_SOCKET_IFNAME decides if it is set. Otherwise a job on one host uses loopback, and any
        other job uses the chosen interface, or else the route to the host `toward`.
        """
        from_user = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
        if not from_user and is_one_host:
            return LOOPBACK
        if interface := from_user or self.interface:
            return address_of(interface) or _fail(f"the interface {interface} has no address")
        return outward_address(toward) or _fail(
            "this host has no address that others could reach. Select one with interface=NAME"
        )


def choose_devices(wanted: str | None, transport: str, backend: str) -> DeviceChoice:
    """Choose the devices for the traffic between hosts, preferring RDMA to TCP.

    `wanted` lists interfaces or RDMA devices, separated by commas, of which the first that is up is
    used. None allows any. Raise a BluefogError if this host does not have what was asked for.
    """
    interface, ports = None, rdma_ports()
    if wanted is not None:
        interface, ports = _first_that_is_up(wanted, ports)
    active = [port for port in ports if port.is_active]
    if active and interface is None and (wanted or transport != "tcp"):
        interface = _ip_interface(active)
        if interface is None and transport == "tcp":
            _fail(f"{active[0].device} has no IP interface, which TCP needs")
    port, why = _choose_port(ports, wanted, transport, backend)

    variables: dict[str, str] = {}
    if port is not None and backend == "gloo":
        variables |= {"GLOO_DEVICE_TRANSPORT": "IBVERBS", "TORCH_GLOO_IBV_NAME": port.device}
    if port is not None and (wanted or transport == "ibverbs"):  # Otherwise UCX and NCCL choose.
        names = ",".join(each.name for each in active)
        variables |= {"UCX_NET_DEVICES": names, "NCCL_IB_HCA": f"={names}"}
    if transport == "tcp":
        variables |= {"UCX_TLS": "tcp,self", "FI_PROVIDER": "tcp", "NCCL_IB_DISABLE": "1"}
    if wanted and interface:
        for variable in ("NCCL_SOCKET_IFNAME", "FI_TCP_IFACE", "OMPI_MCA_btl_tcp_if_include"):
            variables[variable] = interface
        variables.setdefault("UCX_NET_DEVICES", interface)
    if interface:
        why += f", through {interface}"
    return DeviceChoice(interface, port, variables, why)


def _choose_port(
    ports: list[RdmaPort], wanted: str | None, transport: str, backend: str
) -> tuple[RdmaPort | None, str]:
    """Return the first RDMA port to use, or None for TCP, and the reason for this choice."""
    if transport == "tcp":
        return None, "TCP, as asked"
    active = [port for port in ports if port.is_active]
    if not active:
        found = ", ".join(f"{port.name} is {port.state}" for port in ports)
        where = f" on {wanted}" if wanted else ""
        reason = found or f"there is no InfiniBand or RoCE device{where}"
        if transport == "ibverbs":
            _fail(f'transport="ibverbs" needs an active port, but {reason}. See `ibv_devinfo`')
        return None, f"TCP, as {reason}"
    first = active[0]
    if backend == "tls" or (backend == "gloo" and not gloo_has_ibverbs()):
        reason, advice = "this build of torch has no ibverbs in gloo", ", or build torch with it"
        if backend == "tls":
            reason, advice = 'the backend "tls" has no RDMA', ' or "gloo"'
        if transport == "ibverbs":
            _fail(f'{first.name} is active, but {reason}. Use backend="mpi"{advice}')
        return None, f"TCP, as {reason}"
    used = [first] if backend == "gloo" else active  # gloo can use only one device.
    names = " and ".join(f"{port.kind} on {port.name}" for port in used)
    return first, f"{names}, which {'is' if len(used) == 1 else 'are'} active"


def _first_that_is_up(wanted: str, ports: list[RdmaPort]) -> tuple[str | None, list[RdmaPort]]:
    """Find the first name in `wanted` that is a working interface or RDMA device.

    Return that interface, or None if the name is an RDMA device, and the ports that belong to it.
    """
    is_up, problems = interfaces(), []
    for name in filter(None, map(str.strip, wanted.split(","))):
        named_ports = [port for port in ports if name in (port.device, port.name)]
        if is_up.get(name):
            return name, [port for port in ports if name in port.interfaces]
        if any(port.is_active for port in named_ports):
            return None, named_ports
        problems.append(
            f"{name} is down" if named_ports or name in is_up else f"{name} does not exist"
        )
    usable = [name for name, up in is_up.items() if up]
    usable += [port.device for port in ports if port.is_active]
    problem = ", ".join(problems) or "no name"
    _fail(f"interface={wanted!r}: {problem}. These are up: {', '.join(usable)}")


def _ip_interface(ports: list[RdmaPort]) -> str | None:
    """Return the first IP interface of these ports that is up and has an address, or None."""
    is_up, names = interfaces(), [name for port in ports for name in port.interfaces]
    return next((name for name in names if is_up.get(name) and address_of(name)), None)


def _fail(problem: str) -> NoReturn:
    raise BluefogError(f"bf.init: {problem}.")
