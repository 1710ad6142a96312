"""Real gateways and hubs on loopback, with one thread in the place of all their ranks."""

import contextlib
import os
import socket
import ssl
import time

import psutil
import pytest

import bluefog_lite as bf
from benchmarks import strays
from bluefog_lite.membership.heartbeat import Heartbeats
from bluefog_lite.net import records, server
from bluefog_lite.net.addresses import LOOPBACK, HubAddress, listen_on
from bluefog_lite.net.credentials import credentials_for
from bluefog_lite.net.hub import HubProcess
from bluefog_lite.rendezvous.stores import open_store
from bluefog_lite.transport.tls import TlsTransport
from tests.support import parts
from tests.transport.contract import End

SECRET, OTHER = "the secret of this job", "the secret of another job"


@pytest.fixture
def start():
    """Return a function that starts a gateway. They all know each other."""
    with contextlib.ExitStack() as stack:
        made = []

        def start_one(secret=SECRET, hub=None, is_reachable=True):
            transport = TlsTransport(len(made), LOOPBACK, credentials_for(secret), hub, None, 4)
            stack.callback(transport.close_descriptors)
            if not is_reachable:
                transport.address = transport.address._replace(port=parts.free_port())
            made.append(transport)
            for each in made:
                each.add_peer(transport.address.endpoint, transport.address)
                transport.add_peer(each.address.endpoint, each.address)
            return transport

        yield start_one


@contextlib.contextmanager
def hub_with(secret, port=0):
    hub = HubProcess(listen_on(LOOPBACK, port), credentials_for(secret))
    try:
        yield hub
    finally:
        hub.process.kill()
        hub.process.wait()


def exchange(a, b):
    a.send(1, b"there")
    assert End(b, 1).receive() == b"there"
    b.send(0, b"and back")
    assert End(a, 0).receive() == b"and back"


def loss_of_peer(transport):
    deadline = time.monotonic() + 30
    while not (arrivals := transport.poll()):
        assert time.monotonic() < deadline
        transport.sleep(0.1, 0)
    return arrivals


def test_the_certificate_follows_from_the_secret_alone():
    again = credentials_for.__wrapped__(SECRET)
    assert again == credentials_for(SECRET) and again.has_secret
    assert not set(again[:2]) & set(credentials_for(OTHER)) and not credentials_for(None).has_secret
    assert "KEY" not in repr(again)


def test_another_secret_never_connects_and_is_named(start):
    a, b = start(), start(OTHER)
    a.silence_limit = 0.3
    a.send(1, b"weights")
    assert loss_of_peer(a) == [(1, None)] and b.poll() == []
    assert f"127.0.0.1:{b.address.port}: it has another secret" in a.causes[1]


@pytest.mark.parametrize("secret", [None, OTHER])
def test_a_caller_that_ignores_our_certificate_is_refused_for_its_own(start, secret):
    gateway, context = start(), credentials_for(secret).client_context()
    context.verify_mode = ssl.CERT_NONE
    card = [7, "name", LOOPBACK, 1]
    request = {"wants": "session", "to": gateway.address.name, "card": card, "number": 1}
    with (
        context.wrap_socket(socket.create_connection(gateway.address[2:], 10)) as link,
        contextlib.suppress(ssl.SSLError, ConnectionError),
    ):
        link.sendall(records.encode_message(request))
        assert link.recv(100) == b""


def test_an_open_hub_relays_but_cannot_pose_as_a_gateway(start):
    with hub_with(None) as hub:
        a, b = (start(hub=hub.address, is_reachable=False) for _ in range(2))
        exchange(a, b)
        assert a.routes[1] == "direct, through the job's port"  # All three are on one host.
        start(None)
        a.silence_limit = 0.5
        a.send(2, b"weights")
        assert loss_of_peer(a) == [(2, None)] and "another secret" in a.causes[2]


def test_two_that_cannot_reach_each_other_go_through_a_third(start):
    a, b, third = start(is_reachable=False), start(is_reachable=False), start()
    b.connect(2)
    exchange(a, b)
    assert a.routes[1] == f"relayed by 127.0.0.1:{third.address.port}" and third.poll() == []


@pytest.mark.parametrize("is_orderly", [False, True])
def test_the_end_of_a_rank_comes_after_its_last_frames_and_ends_its_gateway(start, is_orderly):
    a, b = start(), start()
    heartbeats = Heartbeats(a)
    assert heartbeats.any_answers([{"endpoint": 1, "remote": b.address}])
    heartbeats.connect(1)
    for number in range(200):
        b.send(0, bytes([number]) * 4000)
    b.close() if is_orderly else b.close_descriptors()
    arrivals = []
    while (1, None) not in arrivals:
        arrivals += loss_of_peer(a)
    assert arrivals == [*((1, bytes([number]) * 4000) for number in range(200)), (1, None)]
    assert heartbeats.receive() == (set(), {1}) and b._process.wait(30) == 0


@pytest.mark.parametrize(("own", "words"), [(OTHER, "is wrong"), (None, "is missing")])
def test_a_hub_refuses_another_secret_at_once(own, words):
    with hub_with(SECRET) as hub, pytest.raises(bf.JoinError, match=f"the secret {words}"):
        open_store("tcp://{}:{}".format(*hub.address), secret=own).get("topic", "key")


def test_a_hub_keeps_large_values_and_ends_with_its_last_client():
    with hub_with(SECRET) as hub:
        store, value = (
            open_store("tcp://{}:{}".format(*hub.address), secret=SECRET),
            os.urandom(10**6),
        )
        store.claim("topic", "key", value)
        hub.release()
        store.claim("topic", "key", b"too late")
        assert store.read_all("topic") == {"key": value} and store.get("topic", "other") is None
        store.close()
        assert hub.process.wait(30) == 0


def test_strangers_are_dropped_and_leave_nothing_behind(start):
    with hub_with(SECRET) as hub:
        a, b = start(hub=hub.address), start(hub=hub.address)
        exchange(a, b)
        targets = [(a.address[2:], a._process.pid), (hub.address, hub.process.pid)]
        before = [psutil.Process(pid).num_fds() for _, pid in targets]
        idle = []
        for address, pid in targets:
            for kind in strays.KINDS * 10:
                strays.visit(address, kind)
            idle += [
                socket.create_connection(address, 60) for _ in range(server.MOST_STRANGERS + 50)
            ]
            assert psutil.Process(pid).num_fds() <= max(before) + server.MOST_STRANGERS + 5
        exchange(a, b)
        late = start(hub=hub.address, is_reachable=False)
        a.send(2, b"welcome")
        assert loss_of_peer(late) == [(0, b"welcome")]
        late.close()
        for link in idle:
            with link:
                assert link.recv(1) == b""
        after = [psutil.Process(pid).num_fds() for _, pid in targets]
        assert all(new <= old + 4 for old, new in zip(before, after, strict=True))


def test_a_hub_without_the_secret_can_neither_read_nor_forge_values():
    with hub_with(None) as hub:
        url = "tcp://{}:{}".format(*hub.address)
        job, stranger = open_store(url, secret=SECRET), open_store(url)
        job.put("topic", "key", b"an address")
        sealed = stranger.get("topic", "key")
        assert b"address" not in sealed
        stranger.put("topic", "copy", sealed)
        stranger.put("topic", "own", b"{}")
        assert job.read_all("topic") == {"key": b"an address"}
        assert job.get("topic", "copy") == b"forged"


def test_a_hub_that_has_had_the_secret_cannot_be_replaced_by_an_open_one():
    with hub_with(SECRET) as hub:
        store = open_store("tcp://{}:{}".format(*hub.address), secret=SECRET)
        store.put("topic", "key", b"value")
    with hub_with(None, hub.address[1]), pytest.raises(bf.JoinError, match="secret is wrong"):
        store.get("topic", "key")


def test_a_gateway_follows_the_hubs_name_to_a_new_address(start):
    with hub_with(SECRET) as hub:
        stale = HubAddress("127.0.0.2", hub.address[1], "localhost")
        exchange(*(start(hub=stale, is_reachable=False) for _ in range(2)))
