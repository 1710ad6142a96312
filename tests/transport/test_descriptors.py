"""Connecting when the process has run out of file descriptors."""

import contextlib
import errno
import os
import resource
import time

import pytest

from bluefog_lite.errors import BluefogError
from bluefog_lite.transport import sockets
from bluefog_lite.transport.gloo import GlooTransport, new_device
from bluefog_lite.transport.shared_memory import HAS_RINGS, SharedMemoryTransport
from tests.transport.contract import End


@pytest.fixture
def ends(request):
    if request.param == "gloo":
        pair = [GlooTransport(rank, "127.0.0.1", new_device("127.0.0.1")) for rank in range(2)]
        pair[0].addresses = pair[1].addresses = [each.address for each in pair]
    else:
        pair = [SharedMemoryTransport(rank) for rank in range(2)]
        for each in pair:
            each.set_peers({rank: pair[rank].address for rank in range(2)}, HAS_RINGS, 0)
    yield [End(transport, rank) for rank, transport in enumerate(pair)]
    for each in pair:
        each.close(graceful=False) if request.param == "gloo" else each.close()


@contextlib.contextmanager
def all_taken_but(spare):
    limits, taken = resource.getrlimit(resource.RLIMIT_NOFILE), []
    highest = max(map(int, os.listdir("/proc/self/fd")))
    resource.setrlimit(resource.RLIMIT_NOFILE, (highest + 20, limits[1]))
    try:
        with contextlib.suppress(OSError):
            while True:
                taken.append(os.dup(1))
        for _ in range(spare):
            os.close(taken.pop())
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        for fd in taken:
            os.close(fd)


@pytest.mark.parametrize("ends", ["local", "gloo"], indirect=True)
def test_the_soft_limit_is_raised(ends):
    with all_taken_but(0):
        ends[0].transport.send(1, b"hello")
        assert ends[1].receive() == b"hello"


@pytest.mark.parametrize("spare", [0, 2])
@pytest.mark.parametrize(
    ("ends", "who"),
    [("local", "sender"), ("local", "receiver"), ("gloo", "sender")],
    indirect=["ends"],
)
def test_at_the_hard_limit_the_error_is_clear_and_no_frame_is_lost(ends, who, spare, monkeypatch):
    monkeypatch.setattr(sockets, "_raise_soft_limit", lambda: None)
    monkeypatch.setattr(sockets, "MAX_WAIT_SECONDS", 0.01)
    sender, receiver = (end.transport for end in ends)
    if who == "receiver":
        sender.send(1, b"hello")
    with all_taken_but(spare), pytest.raises(BluefogError, match="raise `ulimit -n`"):
        if who == "sender":
            sender.send(1, b"hello")
        for _ in range(2000):
            assert sender.poll() == receiver.poll() == []
            time.sleep(0.005)
    monkeypatch.setattr(sockets, "MAX_WAIT_SECONDS", 60)
    sender.poll()
    assert ends[1].receive() == b"hello"


@pytest.mark.parametrize("role", [0, 1], ids=["sender", "receiver"])
@pytest.mark.parametrize("ends", ["gloo"], indirect=True)
def test_no_peer_is_blamed_if_they_run_out_while_gloo_connects(ends, role, monkeypatch):
    def new_group(device, rank, size, exchange):
        if rank != role:
            exchange(bytes(4))  # This waits for the other end.
        raise RuntimeError(f"[gloo/transport/tcp/socket.cc] socket: {os.strerror(errno.EMFILE)}")

    monkeypatch.setattr("bluefog_lite.transport.gloo.new_group", new_group)
    ends[0].transport.send(1, b"hello")
    with pytest.raises(BluefogError, match=f"rank {role} .* raise `ulimit -n`"):
        for _ in range(2000):
            assert ends[role].transport.poll() == []
            time.sleep(0.005)


def test_the_death_of_a_peer_that_has_never_sent_is_noticed():
    alive, dead = pair = [SharedMemoryTransport(rank) for rank in range(2)]
    for each in pair:
        each.set_peers({rank: pair[rank].address for rank in range(2)}, HAS_RINGS, 0)
    alive.send(1, b"hello")
    dead.close()
    assert alive.poll() == [(1, None)]
    assert alive.poll() == []
    alive.close()
