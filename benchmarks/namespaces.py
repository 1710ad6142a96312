"""Several hosts on one machine: network namespaces on a bridge. It needs root and iproute2."""

import contextlib
import ctypes
import fcntl
import json
import os
import secrets
import shutil
import struct
import subprocess
import sys
import tempfile
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

INTERFACE = "eth0"
_SLOW_LINKS = Path(__file__).with_name("slow_links.py")
_TAP_MTU, _TUNSETIFF, _TAP_WITHOUT_HEADER = 32_000, 0x400454CA, 0x1002

# Takes the place of ssh. Each host gets a name of its own, or MPI would take them for one.
_SSH = """#!/bin/sh
while [ "${{1#-}}" != "$1" ]; do [ "$1" = -p ] && shift; shift; done
host=$1
shift
exec ip netns exec {prefix}-$host unshare -u sh -c "hostname $host; $*"
"""


def why_unavailable() -> str | None:
    if os.geteuid() != 0:
        return "network namespaces need root"
    missing = [program for program in ("ip", "tc", "unshare") if not shutil.which(program)]
    return f"network namespaces need {', '.join(missing)}" if missing else None


def _ip(*words: str) -> str:
    return subprocess.run(["ip", *words], check=True, stdout=subprocess.PIPE, text=True).stdout


class Cluster:
    """Hosts are known by their addresses, which reach nothing but each other."""

    def __init__(self, prefix: str, hosts: list[str], ssh: Path) -> None:
        self._prefix = prefix
        self.hosts = hosts
        self.ssh = ssh

    def on(self, host: str, command: list) -> list:
        shell = ["sh", "-c", f'hostname {host}; exec "$@"', "-"]
        return ["ip", "netns", "exec", f"{self._prefix}-{host}", "unshare", "-u", *shell, *command]

    def bfrun(self, bfrun: Path, slots: list[int], *flags: str, open_mpi: bool = False) -> list:
        """The start of a command for a job with so many ranks on each host."""
        hosts = ",".join(f"{host}:{count}" for host, count in zip(self.hosts, slots, strict=False))
        agent = "--prtemca plm_ssh_agent" if open_mpi else "-launcher ssh -launcher-exec"
        command = [bfrun, "-np", str(sum(slots)), "-H", hosts, "--network-interface", INTERFACE]
        command += ["--extra-mpi-flags", f"{agent} {self.ssh}", *flags]
        # Or MPI would go round the link, through the memory that these hosts really share.
        return self.on(self.hosts[0], ["env", "BLUEFOG_TRANSPORT=tcp", *command])

    def enter(self, host: str) -> None:
        """Moves the calling thread there, and so those that it starts."""
        with open(f"/run/netns/{self._prefix}-{host}") as namespace:
            if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0):
                raise OSError(ctypes.get_errno(), "setns")

    def cut(self, host: str, others: list[str]) -> None:
        """Drops every packet between them, by nftables."""
        addresses = ", ".join(others)
        rules = f"""table ip cut {{
            chain a {{ type filter hook input priority 0; ip saddr {{ {addresses} }} drop; }}
            chain b {{ type filter hook output priority 0; ip daddr {{ {addresses} }} drop; }}
        }}"""
        subprocess.run(self.on(host, ["nft", "-f", "-"]), input=rules, text=True, check=True)

    def bytes_sent(self, host: str) -> int:
        (link,) = json.loads(
            _ip("-n", f"{self._prefix}-{host}", "-j", "-s", "link", "show", INTERFACE)
        )
        return link["stats64"]["tx"]["bytes"]


@contextlib.contextmanager
def cluster(
    count: int,
    megabits: int | None = None,
    milliseconds: float | None = None,
    second_site: Collection[int] = (),
    megabits_between_sites: int | None = None,
) -> Iterator[Cluster]:
    """Make the hosts. Each sends at most `megabits` a second, with a one-way latency if given.

    Without a latency, the hosts with the numbers in `second_site` are on a bridge of their own. One
    link joins it to the first bridge.
    """
    prefix, hosts = f"bf{secrets.token_hex(3)}", [f"10.77.0.{i + 1}" for i in range(count)]
    switch, names = f"{prefix}-switch", [f"{prefix}-{host}" for host in hosts]
    with contextlib.ExitStack() as undo:
        for name in [switch, *names]:
            _ip("netns", "add", name)
            undo.callback(_ip, "netns", "delete", name)
        ssh = Path(undo.enter_context(tempfile.TemporaryDirectory())) / "ssh"
        ssh.write_text(_SSH.format(prefix=prefix))
        ssh.chmod(0o700)
        made = Cluster(prefix, hosts, ssh)
        if milliseconds is None:
            _join_by_a_bridge(names, switch, megabits)
            if second_site:
                _split_the_bridge(switch, second_site, megabits_between_sites)
        else:
            taps = [undo.enter_context(_tap(made, host)) for host in hosts]
            for name in names:
                _ip("-n", name, "link", "set", INTERFACE, "mtu", str(_TAP_MTU))
        for name, host in zip(names, hosts, strict=True):
            _ip("-n", name, "address", "add", f"{host}/24", "dev", INTERFACE)
            for interface in ("lo", INTERFACE):
                _ip("-n", name, "link", "set", interface, "up")
        if milliseconds is not None:
            words = [sys.executable, _SLOW_LINKS, megabits, milliseconds, *taps]
            undo.enter_context(
                subprocess.Popen(list(map(str, words)), stdin=subprocess.PIPE, pass_fds=taps)
            )
        yield made


def _join_by_a_bridge(names: list[str], switch: str, megabits: int | None) -> None:
    _ip("-n", switch, "link", "add", "name", "br0", "up", "type", "bridge")
    for index, name in enumerate(names):
        port = f"port{index}"
        _ip("-n", name, "link", "add", INTERFACE, "type", "veth", "peer", port, "netns", switch)
        _ip("-n", switch, "link", "set", port, "master", "br0", "up")
        _limit(name, INTERFACE, megabits)


def _split_the_bridge(switch: str, moved: Collection[int], megabits: int | None) -> None:
    _ip("-n", switch, "link", "add", "name", "br1", "up", "type", "bridge")
    _ip("-n", switch, "link", "add", "trunk0", "type", "veth", "peer", "trunk1")
    for site in (0, 1):
        _ip("-n", switch, "link", "set", f"trunk{site}", "master", f"br{site}", "up")
        _limit(switch, f"trunk{site}", megabits)
    for index in moved:
        _ip("-n", switch, "link", "set", f"port{index}", "master", "br1")


def _limit(namespace: str, interface: str, megabits: int | None) -> None:
    if megabits:
        limit = f"root tbf rate {megabits}mbit burst 256kb latency 50ms".split()
        _ip("netns", "exec", namespace, "tc", "qdisc", "add", "dev", interface, *limit)


@contextlib.contextmanager
def _tap(hosts: Cluster, host: str) -> Iterator[int]:
    with ThreadPoolExecutor(1, initializer=hosts.enter, initargs=[host]) as inside:
        descriptor = inside.submit(_open_tap).result()
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _open_tap() -> int:
    """Create a TAP device in the calling thread's network namespace, and return its descriptor."""
    descriptor = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    request = struct.pack("16sH22x", INTERFACE.encode(), _TAP_WITHOUT_HEADER)
    fcntl.ioctl(descriptor, _TUNSETIFF, request)
    return descriptor
