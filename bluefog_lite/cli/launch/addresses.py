"""Chooses the addresses at which the ranks reach `bfrun`'s store, and torch's."""

import os
import secrets
import socket
from collections.abc import Collection

from bluefog_lite.net.addresses import Address, describe, listen_for, listen_on, show
from bluefog_lite.net.credentials import credentials_for
from bluefog_lite.net.hub import HubProcess
from bluefog_lite.runtime.discovery import slurm
from bluefog_lite.runtime.discovery.hardware import address_of, outward_address


def is_local(host: str) -> bool:
    return host in ("localhost", "127.0.0.1", socket.gethostname())


def other_hosts(hosts: Collection[str] | None) -> list[str]:
    return [host for host in hosts or () if not is_local(host)]


def master_variables(hosts: Collection[str] | None, interfaces: str) -> dict[str, str]:
    """Return the address at which rank 0 may serve torch.distributed's store, as torchrun does."""
    first = next(iter(hosts or ["localhost"]))
    if not is_local(first):  # No port can be tried there, so avoid those of outgoing connections.
        port = 20_000 + secrets.randbelow(10_000)
        return {"MASTER_ADDR": first.rpartition("@")[2], "MASTER_PORT": str(port)}
    address = "127.0.0.1"
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    if other_hosts(hosts) or spans_an_allocation(hosts):
        address = address_for_others(hosts, interfaces)
    return {"MASTER_ADDR": address, "MASTER_PORT": str(port)}


def spans_an_allocation(hosts: Collection[str] | None) -> bool:
    """Return whether mpiexec would use the other nodes of a SLURM job without being told."""
    return not hosts and slurm.has_several_nodes() and not slurm.is_in_step()


def address_for_others(hosts: Collection[str] | None, interfaces: str) -> str:
    """Return how the other hosts can reach this one, even if they cannot resolve its name."""
    other = _first_other(hosts)
    if other is None and "SLURM_JOB_NODELIST" in os.environ:
        other = slurm.address_of_node(slurm.first_host(os.environ["SLURM_JOB_NODELIST"]))
    return _own_address(other, interfaces) or socket.gethostname()


def start_hub(
    listen: Address | None, hosts: Collection[str] | None, interfaces: str, secret: str
) -> tuple[str, HubProcess]:
    """Start a store for other hosts, at `listen` or else on any port. Return its URL too."""
    other = _first_other(hosts)
    host, port = listen or ("", 0)
    public = _own_address(other, interfaces) if host in ("", "0.0.0.0", "::") else host
    if public is None:
        who = other or "other hosts"
        raise ValueError(f"{who} cannot reach this host: name a --network-interface")
    try:
        if host in ("0.0.0.0", "::"):
            listener = listen_on("", port)
        else:
            listener = listen_for(public, port, may_be_a_router=True)
    except OSError as error:
        raise ValueError(f"cannot listen at {show((public, port))}: {describe(error)}") from None
    hub = HubProcess(listener, credentials_for(secret))
    return f"tcp://{show((public, hub.address[1]))}", hub


def _first_other(hosts: Collection[str] | None) -> str | None:
    return next(iter(other_hosts(hosts)), None)


def _own_address(other: str | None, interfaces: str) -> str | None:
    """Return an address of this host that another host can reach, if one is known."""
    named = (address_of(name.strip()) for name in interfaces.split(",") if name)
    return next(filter(None, named), None) or outward_address(other and other.rpartition("@")[2])
