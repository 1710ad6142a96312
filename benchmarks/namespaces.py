"""Several hosts on one machine: network namespaces on a bridge. It needs root and iproute2."""

import contextlib
import ctypes
import fcntl
import json
import os
import secrets
import shutil
import socket
import struct
import subprocess
import sys
import tempfile
import threading
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

INTERFACE = "eth0"
PRIVATE_ADDRESS, FORWARDED_PORT = "192.168.1.2", 29500
_SLOW_LINKS = Path(__file__).with_name("slow_links.py")
_ALL_PROTOCOLS, _SO_RCVBUFFORCE = 3, 33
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
        if open_mpi or "mpi" in flags:
            command += ["--extra-mpi-flags", f"{agent} {self.ssh}"]
        # Or MPI would go round the link, through the memory that these hosts really share.
        variables = ["BLUEFOG_TRANSPORT=tcp", f"PATH={self.ssh.parent}:{os.environ['PATH']}"]
        return self.on(self.hosts[0], ["env", *variables, *command, *flags])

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
        self.add_rules(host, rules)

    def disturb(self, host: str, reset_one_in: int, lose_one_in: int = 100) -> None:
        """Answer random TCP packets with a reset, which only their sender sees, and drop others."""
        rules = f"""table inet disturb {{ chain a {{
            type filter hook input priority 0; iifname lo accept
            numgen random mod {lose_one_in} 0 drop
            tcp flags & rst == 0 numgen random mod {reset_one_in} 0 reject with tcp reset
        }}; }}"""
        self.add_rules(host, rules)

    @contextlib.contextmanager
    def throttled(self, host: str, megabits: int, towards: str = "0.0.0.0/0") -> Iterator[None]:
        """Within the block, limit what a host sends to one address, or to all."""

        def tc(kind: str, words: str) -> None:
            action, _, rest = words.partition(" ")
            command = ["tc", kind, action, "dev", INTERFACE, *rest.split()]
            subprocess.run(self.on(host, command), check=True)

        tc("qdisc", "add root handle 1: htb")
        tc("class", f"add parent 1: classid 1:1 htb rate {megabits}mbit")
        tc("filter", f"add parent 1: protocol ip u32 match ip dst {towards} flowid 1:1")
        try:
            yield
        finally:
            tc("qdisc", "delete root")

    def add_rules(self, host: str, rules: str) -> None:
        subprocess.run(self.on(host, ["nft", "-f", "-"]), input=rules, text=True, check=True)

    def ip(self, host: str, words: str) -> None:
        _ip("-n", f"{self._prefix}-{host}", *words.split())

    @contextlib.contextmanager
    def capture(self) -> Iterator[bytearray]:
        """Record all packets that cross the switch. They are there once the block has ended."""
        with ThreadPoolExecutor(1, initializer=self.enter, initargs=["switch"]) as inside:
            kind = socket.AF_PACKET, socket.SOCK_RAW, socket.htons(_ALL_PROTOCOLS)
            packets, has_ended = bytearray(), threading.Event()

            def record() -> None:
                while not has_ended.is_set():
                    with contextlib.suppress(TimeoutError):
                        packet, (_, _, direction, *_) = tap.recvfrom(1 << 17)
                        packets.extend(packet if direction == socket.PACKET_OUTGOING else b"")

            with inside.submit(socket.socket, *kind).result() as tap:
                tap.settimeout(0.1)
                tap.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, 64 << 20)
                recording = inside.submit(record)
                try:
                    yield packets
                finally:
                    has_ended.set()
                    recording.result()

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


@contextlib.contextmanager
def homes(count: int, defeats_punching: bool = False) -> Iterator[Cluster]:
    """Make hosts behind NAT, called "home0" and so on, and one more with a public address.

    All homes have the same private address. Their routers are the first of `hosts`, and the public
    host is the last. Only the first router forwards a port, and not for callers in its own home.
    """
    nat = "masquerade fully-random" if defeats_punching else "masquerade"
    with cluster(count + 1) as made, contextlib.ExitStack() as undo:
        for index, router in enumerate(made.hosts[:count]):
            namespace = f"{made._prefix}-{(home := f'home{index}')}"
            _ip("netns", "add", namespace)
            undo.callback(_ip, "netns", "delete", namespace)
            made.ip(router, f"link add lan up type veth peer {INTERFACE} netns {namespace}")
            made.ip(router, "address add 192.168.1.1/24 dev lan")
            made.ip(router, "route add blackhole default")
            made.ip(home, f"address add {PRIVATE_ADDRESS}/24 dev {INTERFACE}")
            for interface in ("lo", INTERFACE):
                made.ip(home, f"link set {interface} up")
            made.ip(home, "route add default via 192.168.1.1")
            forward = ["sh", "-c", "echo 1 > /proc/sys/net/ipv4/ip_forward"]
            subprocess.run(made.on(router, forward), check=True)
            port = f"iifname {INTERFACE} tcp dport {FORWARDED_PORT} dnat to {PRIVATE_ADDRESS}"
            rules = f"""table ip router {{
                chain a {{ type nat hook prerouting priority -100; {"" if index else port + ";"} }}
                chain b {{ type nat hook postrouting priority 100; oifname {INTERFACE} {nat}; }}
                chain c {{ type filter hook input priority 0; drop; }}
            }}"""
            made.add_rules(router, rules)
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
