"""What every transport must do. Two ranks run each check, with `rank` 0 and 1."""

import random
import sys
import time

from bluefog_lite.compute.pool import Pool, SharedFile
from bluefog_lite.transport.base import MAX_BODY_BYTES, MAX_HEAD_BYTES, BulkTransport


class End:
    def __init__(self, transport, rank, pool=None):
        self.transport, self.rank, self.peer = transport, rank, 1 - rank
        self.pool = pool or Pool()
        self.frames = []

    def wait_until(self, condition):
        start = time.monotonic()
        while not condition():
            idle = time.monotonic() - start
            assert idle < 20, "the transport has stalled"
            arrivals = self.transport.poll()
            assert all(peer == self.peer for peer, _ in arrivals)
            self.frames += [frame for _, frame in arrivals if frame is not None]
            if not arrivals and not condition():
                self.transport.sleep(min(20, self.transport.max_sleep(idle)), idle)

    def receive(self):
        self.wait_until(lambda: self.frames)
        return bytes(self.frames.pop(0))

    def meet(self):
        self.transport.send(self.peer, b"met")
        assert self.receive() == b"met"
        self.wait_until(lambda: not self.transport.is_busy())


def frames_arrive_whole_and_in_order(end):
    def frames(rank):
        generator = random.Random(rank)
        lengths = [(1, 0), (MAX_HEAD_BYTES, MAX_BODY_BYTES)]
        lengths += [(generator.randint(1, 99), generator.randint(0, 40_000)) for _ in range(200)]
        return [(generator.randbytes(head), generator.randbytes(body)) for head, body in lengths]

    for head, body in frames(end.rank):  # far more than any buffer, and nobody is reading yet
        reused = bytearray(body)
        end.transport.send(end.peer, head, memoryview(reused))
        reused[:] = bytes(len(reused))
    for head, body in frames(end.peer):
        assert end.receive() == head + body


def a_sleeper_notices_a_frame(end):
    for turn in range(20):
        if turn % 2 == end.rank:
            time.sleep(0.005)
            end.transport.send(end.peer, bytes([turn]))
        else:
            assert end.receive() == bytes([turn])


def a_wake_that_comes_first_is_not_lost(end):
    start = time.monotonic()
    end.transport.wake()
    end.transport.sleep(20, 20)
    assert time.monotonic() - start < 10


def the_shortest_sleep_ends(end):
    for _ in range(2000):
        end.transport.wake()
        for _ in range(2):
            end.transport.sleep(1e-7, 1)
    end.meet()


def large_payloads_have_a_way(end):
    def content(rank):
        return random.Random(rank).randbytes(3 << 20)

    transport, payload = end.transport, end.pool.take(3 << 20)
    payload.view[:] = content(end.rank)
    if not isinstance(transport, BulkTransport):
        part = payload.part(5, 3 << 20)
        transport.send(end.peer, transport.share(part))
        theirs = transport.borrow(end.peer, memoryview(end.receive()), len(part.view))
        assert theirs.view.tobytes() == content(end.peer)[5:]
        end.meet()
        return
    end.meet()  # a stream always follows a frame, which has connected the pair
    cuts, done = [(0, 7), (7, 1 << 20), (1 << 20, 3 << 20)], []
    inboxes = {stream: end.pool.take(3 << 20) for stream in (1, 2**40)}
    for stream in inboxes:
        for cut in cuts:
            transport.send_bulk(end.peer, stream, payload.part(*cut), lambda: done.append("sent"))
    for stream, inbox in reversed(inboxes.items()):  # streams do not wait for each other
        for cut in cuts:
            transport.receive_bulk(end.peer, stream, inbox.part(*cut), lambda c=cut: done.append(c))
        end.wait_until(lambda: cuts[-1] in done)
        assert [each for each in done if each != "sent"] == cuts
        assert inbox.view.tobytes() == content(end.peer)
        done[:] = [each for each in done if each == "sent"]
    end.wait_until(lambda: len(done) == 6)


CHECKS = [
    frames_arrive_whole_and_in_order,
    a_sleeper_notices_a_frame,
    a_wake_that_comes_first_is_not_lost,
    the_shortest_sleep_ends,
    large_payloads_have_a_way,
]


def real_ends():
    from mpi4py import MPI

    from bluefog_lite.net.credentials import credentials_for
    from bluefog_lite.transport.gloo import GlooTransport, new_device
    from bluefog_lite.transport.mpi import MpiTransport
    from bluefog_lite.transport.shared_memory import HAS_RINGS, SharedMemoryTransport
    from bluefog_lite.transport.tls import TlsTransport

    rank = MPI.COMM_WORLD.rank
    yield "mpi", End(MpiTransport(MPI.COMM_WORLD.Dup()), rank)
    gloo = GlooTransport(rank, "127.0.0.1", new_device("127.0.0.1"))
    gloo.addresses = MPI.COMM_WORLD.allgather(gloo.address)
    yield "gloo", End(gloo, rank)
    MPI.COMM_WORLD.Barrier()
    gloo.close()
    for name, file in (("tls", SharedFile()), ("tls without a pool", None)):
        tls = TlsTransport(rank, "127.0.0.1", credentials_for("sixteen characters"), file=file)
        for peer, card in enumerate(MPI.COMM_WORLD.allgather(tls.address)):
            tls.add_peer(peer, card)
        yield name, End(tls, rank, Pool(file))
        tls.close()
    for name, use_rings in (("rings", HAS_RINGS), ("sockets", False)):
        transport = SharedMemoryTransport(rank)
        addresses = dict(enumerate(MPI.COMM_WORLD.allgather(transport.address)))
        transport.set_peers(addresses, use_rings, 1e-4)
        yield name, End(transport, rank, Pool(transport.file))


if __name__ == "__main__":
    for name, end in real_ends():
        for check in CHECKS:
            check(end)
            end.meet()
            sys.stdout.write(f"{name} {check.__name__}\n")
