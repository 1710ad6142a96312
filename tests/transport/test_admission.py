"""Who may connect to a rank's listeners."""

import os
import socket

import pytest

from bluefog_lite.transport.gloo import GlooTransport, new_device
from bluefog_lite.transport.ring_ends import new_socket
from bluefog_lite.transport.shared_memory import SharedMemoryTransport
from tests.support import parts


def test_gloo_hangs_up_on_a_caller_without_the_secret():
    transport = GlooTransport(0, "127.0.0.1", new_device("127.0.0.1"))
    with socket.create_connection(transport.address[:2], timeout=10) as link:
        link.sendall(bytes(4) + b"0" * 32)
        assert link.recv(1) == b""
    transport.close()


@pytest.mark.parametrize("user", [0, 65534])
def test_the_local_socket_admits_only_the_same_user(user):
    parts.require(os.geteuid() != 0 and "only root can connect as another user")
    transport = SharedMemoryTransport(0)
    with new_socket() as link:
        os.seteuid(user)
        try:
            link.connect(transport.address)
        finally:
            os.seteuid(0)
        transport.poll()
        if user:
            assert link.recv(1) == b""
        else:
            with pytest.raises(BlockingIOError):
                link.recv(1)
    transport.close()
