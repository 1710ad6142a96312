"""From `interface=` and `transport=` to a device, and to the variables that tell each library."""

import os
from dataclasses import dataclass
from typing import NoReturn

from bluefog_lite.errors import BluefogError
from bluefog_lite.runtime import hardware
from bluefog_lite.runtime.hardware import RdmaPort


@dataclass(frozen=True)
class Wiring:
    interface: str | None  # for IP traffic; None leaves the choice open
    port: RdmaPort | None  # the first of those in use, if RDMA is used
    variables: dict[str, str]
    why: str

    def export(self) -> None:
        """The user's own settings win."""
        for variable, value in self.variables.items():
            os.environ.setdefault(variable, value)


def choose_wiring(wanted: str | None, transport: str, backend: str) -> Wiring:
    ports = hardware.rdma_ports()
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
    elif backend == "gloo" and not hardware.gloo_has_ibverbs():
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
    return Wiring(interface, port, variables, why + (f", through {interface}" if interface else ""))


def gloo_address(wiring: Wiring, is_one_host: bool, toward: str | None) -> str:
    """Where gloo listens. On one host that is loopback, unless the user has chosen."""
    theirs = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
    if not theirs and is_one_host:
        return "127.0.0.1"
    if interface := theirs or wiring.interface:
        return hardware.address_of(interface) or _fail(f"the interface {interface} has no address")
    return hardware.outward_address(toward) or _fail(
        "this host has no address that others could reach. Name one with interface="
    )


def _first_that_is_up(wanted: str, ports: list[RdmaPort]) -> tuple[str | None, list[RdmaPort]]:
    """The interface, or None if an RDMA device was named; and the ports that go with it."""
    interfaces, faults = hardware.interfaces(), []
    for name in filter(None, map(str.strip, wanted.split(","))):
        own = [port for port in ports if name in (port.device, port.name)]
        if interfaces.get(name):
            return name, [port for port in ports if name in port.interfaces]
        if any(port.is_active for port in own):
            return None, own
        faults.append(f"{name} is down" if own or name in interfaces else f"{name} does not exist")
    usable = [name for name, up in interfaces.items() if up]
    usable += [port.device for port in ports if port.is_active]
    _fail(
        f"interface={wanted!r}: {', '.join(faults) or 'no name'}. These are up: {', '.join(usable)}"
    )


def _ip_interface(ports: list[RdmaPort]) -> str | None:
    """The first interface of these ports that is up and has an address."""
    is_up, names = hardware.interfaces(), [name for port in ports for name in port.interfaces]
    return next((name for name in names if is_up.get(name) and hardware.address_of(name)), None)


def _fail(problem: str) -> NoReturn:
    raise BluefogError(f"bf.init: {problem}.")
