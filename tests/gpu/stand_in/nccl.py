"""A strict `cupy.cuda.nccl` for ranks that are threads. It moves real bytes, by pointer.

Where NCCL would hang or corrupt, it records a fault with the world, which fails the test. Once a
rank has aborted, the others' calls with it end too, without an error and without their data. The
work of all communicators of one GPU must run one after another, in the same order on all ranks.
"""

import collections
import ctypes
import secrets
import threading
import time

import numpy as np

from tests.gpu.stand_in.streams import here

available = True
NCCL_SUM, NCCL_AVG = 0, 4
NCCL_INT8, NCCL_UINT8, NCCL_INT32, NCCL_INT64, NCCL_FLOAT32, NCCL_FLOAT64 = 0, 1, 2, 4, 7, 8

_TYPES = {0: np.int8, 1: np.uint8, 2: np.int32, 4: np.int64, 7: np.float32, 8: np.float64}
world = None  # set by `stand_in.World`


def get_unique_id():
    return secrets.token_bytes(128)


def get_version():
    return world.nccl_version


def groupStart():
    here.depth = getattr(here, "depth", 0) + 1


def groupEnd():
    here.depth -= 1
    if not here.depth:
        calls, here.calls = getattr(here, "calls", []), []
        if calls:
            calls[0].comm._submit(calls)


_Call = collections.namedtuple("_Call", "comm stream lane place facts data receive")


class Launches:
    """Watches the launches on one GPU. torch's own calls count as another communicator's."""

    def __init__(self):
        self.count, self.is_in_torch = 0, False
        self._lock, self._running = threading.Lock(), []

    def launch(self, communicator, stream):
        with self._lock:
            if self.is_in_torch:
                world.fail("NCCL work is launched beside torch's")
            self._require_idle(but=stream)
            self._running.append((communicator, stream))
            self.count += 1

    def finish(self, communicator, stream):
        with self._lock:
            self._running.remove((communicator, stream))

    def call_of_torch(self, meeting):
        """Make a collective as SyncBatchNorm would. All ranks must have launched equally much."""
        with self._lock:
            self._require_idle()
            self.is_in_torch = True
        meeting.wait(20)
        time.sleep(0.002)
        if len({each.count for each in world.devices.values()}) > 1:
            world.fail("the ranks launch NCCL work in different orders")
        meeting.wait(20)
        self.is_in_torch = False

    def _require_idle(self, but=None):
        if any(each._state == "open" and at is not but for each, at in self._running):
            world.fail("NCCL work may run on two streams at once")


class _Clique:
    """Each lane, a pair's direction or the collectives', matches its calls by their order alone."""

    def __init__(self):
        self.changed = threading.Condition()
        self.joined, self.aborted = set(), set()
        self.meetings = collections.defaultdict(dict)  # by lane and turn; then by place


class NcclCommunicator:
    def __init__(self, ndev, commId, rank):
        self._size, self._rank, self._state, self._error = ndev, rank, "open", None
        self._turns = collections.Counter()
        self._caller = None
        self._clique = clique = world.cliques.setdefault(commId, _Clique())
        world.communicators.append(self)
        world.before_connecting(self)
        with clique.changed:
            clique.joined.add(rank)
            clique.changed.notify_all()
            clique.changed.wait_for(lambda: len(clique.joined) == ndev or world.is_over)

    def send(self, sendbuf, count, datatype, peer, stream):
        data = self._array(sendbuf, count, datatype, stream)
        self._call(stream, (self._rank, peer), "send", (count, datatype), data, None)

    def recv(self, recvbuf, count, datatype, peer, stream):
        out = self._array(recvbuf, count, datatype, stream)
        take = lambda sent: np.copyto(out, sent["send"])  # noqa: E731
        self._call(stream, (peer, self._rank), "recv", (count, datatype), None, take)

    def allReduce(self, sendbuf, recvbuf, count, datatype, op, stream):
        data, out = (self._array(each, count, datatype, stream) for each in (sendbuf, recvbuf))
        facts = ("allReduce", count, datatype, op)
        self._together(stream, facts, data, lambda all_: np.copyto(out, _reduced(all_, op)))

    def reduceScatter(self, sendbuf, recvbuf, recvcount, datatype, op, stream):
        data = self._array(sendbuf, recvcount * self._size, datatype, stream)
        out = self._array(recvbuf, recvcount, datatype, stream)
        take = lambda all_: np.copyto(out, np.split(_reduced(all_, op), self._size)[self._rank])  # noqa: E731
        self._together(stream, ("reduceScatter", recvcount, datatype, op), data, take)

    def allGather(self, sendbuf, recvbuf, count, datatype, stream):
        data = self._array(sendbuf, count, datatype, stream)
        out = self._array(recvbuf, count * self._size, datatype, stream)
        _require_apart_or_at(sendbuf, recvbuf, out.nbytes, self._rank * data.nbytes)
        facts = ("allGather", count, datatype)
        self._together(stream, facts, data, lambda all_: np.copyto(out, np.concatenate(all_)))

    def broadcast(self, sendbuff, recvbuff, count, datatype, root, stream):
        data = self._array(sendbuff, count, datatype, stream) if root == self._rank else None
        out = self._array(recvbuff, count, datatype, stream)
        facts = ("broadcast", count, datatype, root)
        self._together(stream, facts, data, lambda all_: np.copyto(out, all_[root]))

    def check_async_error(self):
        self._require_open()
        if self._error:
            raise RuntimeError(self._error)

    def abort(self):
        self._end("aborted")

    def destroy(self):
        self._end("destroyed")

    def _end(self, state):
        self._require_open()
        if self._caller not in (None, threading.get_ident()):
            world.fail(f"{state} while another thread is in a call")
        with self._clique.changed:
            self._state = state
            self._clique.aborted.update([self._rank] if state == "aborted" else [])
            self._clique.changed.notify_all()

    def _require_open(self):
        if self._state != "open":
            world.fail(f"a call on a communicator that is {self._state}")

    def _array(self, address, count, datatype, stream):
        nbytes = count * np.dtype(_TYPES[datatype]).itemsize
        world.streams[stream].check_memory(address, nbytes)
        world.count(world.streams[stream], bytes=nbytes)
        return np.frombuffer((ctypes.c_char * nbytes).from_address(address), _TYPES[datatype])

    def _together(self, stream, facts, data, receive):
        take = lambda by_rank: receive([by_rank[rank] for rank in range(self._size)])  # noqa: E731
        self._call(stream, "all", self._rank, facts, data, take)

    def _call(self, stream, lane, place, facts, data, receive):
        self._require_open()
        if self._caller not in (None, threading.get_ident()):
            world.fail("calls from two threads at once")
        self._caller = threading.get_ident()
        world.count(world.streams[stream], transfers=1)
        world.in_a_call(self)
        time.sleep(0)  # a call releases the GIL
        groupStart()
        call = _Call(self, stream, lane, place, facts, data, receive)
        here.calls = [*getattr(here, "calls", []), call]
        groupEnd()

    def _submit(self, calls):
        self._caller = None
        stream = world.streams[calls[0].stream]
        device = world.devices[stream.owner]
        device.launch(self, stream)
        stream.enqueue(lambda: (self._run(calls), device.finish(self, stream)))

    def _run(self, calls):
        """A group's calls progress together, and the stream goes on once all have ended."""
        clique, meetings = self._clique, []
        world.before_transfer(self)
        with clique.changed:
            for call in calls:
                self._turns[call.lane, call.place] += 1
                key = (call.lane, self._turns[call.lane, call.place])
                meetings.append((key, clique.meetings[key]))
                data = None if call.data is None else call.data.copy()
                clique.meetings[key][call.place] = (call.facts, data)
            clique.changed.notify_all()
            for call, (key, meeting) in zip(calls, meetings, strict=True):
                needed = self._size if call.lane == "all" else 2
                ranks = range(self._size) if call.lane == "all" else call.lane
                if not self._await(meeting, needed, ranks, f"{call.facts} hangs"):
                    continue
                clique.meetings.pop(key, None)
                if len(facts := {facts for facts, _ in meeting.values()}) > 1:
                    world.fail(f"unlike calls meet: {facts}")
                if call.receive is not None:
                    call.receive({place: data for place, (_, data) in meeting.items()})

    def _await(self, meeting, needed, ranks, fault):
        """Wait for the other calls, and return False if one of their ranks has aborted."""
        clique = self._clique
        is_over = lambda: len(meeting) == needed or clique.aborted.intersection(ranks)  # noqa: E731
        if not clique.changed.wait_for(is_over, world.patience):
            world.fail(fault)
        return not clique.aborted.intersection(ranks)


def _reduced(arrays, op):
    with np.errstate(all="ignore"):  # padding holds anything
        terms = [each * each.dtype.type(1 / len(arrays)) for each in arrays] if op else arrays
        return sum(terms[1:], terms[0])


def _require_apart_or_at(part, whole, nbytes, offset):
    if 0 <= part - whole < nbytes and part - whole != offset:
        world.fail("in place, but at the wrong offset")
