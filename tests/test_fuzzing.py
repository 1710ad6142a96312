"""Damaged input gives a clear error, in good time. `tests/stress` tries far more of it."""

import itertools
import random
import time

import pytest

import bluefog_lite as bf
from bluefog_lite import topology
from bluefog_lite.cli.arguments import parse_host_list, read_host_file
from bluefog_lite.compute.buffer import Buffer
from bluefog_lite.compute.pool import Pool
from bluefog_lite.engine.wire import frames
from bluefog_lite.engine.wire.link import Link
from bluefog_lite.engine.wire.messages import MESSAGE_TYPES
from bluefog_lite.transport.base import NullTransport
from bluefog_lite.transport.shared_memory import SharedMemoryTransport
from tests.support import mutations
from tests.support.mutations import check_host_file, check_topology_file, damage, mutants

FILES = mutations.topology_files()
GRAPHML = FILES[".graphml"][1]
LABEL = frames.make_label(frames.OpKey(name="x"), "neighbor_allreduce float32[4]")


@pytest.mark.parametrize("suffix", FILES)
def test_topology_files(tmp_path, suffix):
    file = tmp_path / f"graph{suffix}"
    assert all(check_topology_file(file, data) for data in FILES[suffix])
    loads = {check_topology_file(file, data) for data in mutants(FILES[suffix], 0, 250)}
    assert loads == {True, False}


@pytest.mark.parametrize(
    ("data", "words"),
    [
        ("\u2028".encode(), "no edges and no matrix"),
        (b'" "\x0c\n', "no edges and no matrix"),
        (b"[[1, []], [0, 1]]", "rows differ"),
        (b"[[" + b"9" * 5000 + b"]]", "not finite"),
        (b"1e308,1e308\n1e308,1e308\n", "sum to inf"),
        (GRAPHML.replace(b">0.5<", b">%<"), "not GraphML"),
        (GRAPHML.replace(b"<default>1<", b"<default><"), "not GraphML"),
        (FILES[".npy"][0].replace(b"(3, 3)", b"(3, 3 "), "damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_fuzzing_has_found(tmp_path, data, words):
    (tmp_path / "graph").write_bytes(data)
    with pytest.raises(ValueError, match=words):
        topology.load(tmp_path / "graph")


@pytest.mark.parametrize("unit", ["9", " ", "{", "a ", "1 ", "{'weight': ", "a.", "a@"])
def test_a_long_line_takes_little_time(tmp_path, unit):
    line = f"0 1{unit * (60_000 // len(unit))}x,y?\n".encode()
    start = time.process_time()
    check_topology_file(tmp_path / "graph.csv", line)
    check_host_file(tmp_path / "hosts", line[2:])
    assert time.process_time() - start < 3  # in quadratic time it takes minutes


def test_host_files(tmp_path):
    assert all(check_host_file(tmp_path / "hosts", data) for data in mutations.HOST_FILES)
    damaged = mutants(mutations.HOST_FILES, 0, 500)
    assert {check_host_file(tmp_path / "hosts", data) for data in damaged} == {True, False}


def test_a_host_is_never_taken_for_an_option_and_a_file_must_end():
    with pytest.raises(ValueError, match="cannot read '-v@a'"):
        parse_host_list("-v@a")
    with pytest.raises(ValueError, match="is no host file"):
        read_host_file("/dev/zero")


def message(kind, body):
    return frames.HEADER.pack(kind, False, len(LABEL), 0, 1, 16, 0, 1.0) + LABEL + body


@pytest.mark.parametrize(
    "good",
    [
        message(frames.INLINE, bytes(16)),
        message(frames.SHARED, bytes(32)),
        message(frames.OFFERED, bytes(8)),
        frames.PULL_FRAME.pack(frames.PULL, 1, 0, 64, 16),
        frames.NUMBER_FRAME.pack(frames.RELEASE, 1),
        frames.NUMBER_FRAME.pack(frames.CREDIT, 1 << 20),
        frames.NUMBER_FRAME.pack(frames.CONFIRM, 1),
        bytes([frames.PIECE]) + bytes(16),
    ],
    ids=["inline", "shared", "offered", "pull", "release", "credit", "seal", "piece"],
)
def test_frames(good):
    def is_taken(frame):
        link = Link(3, NullTransport(), itertools.count(1))
        link.add_pending(Buffer(memoryview(bytearray(64))), 1)
        link.receive_piece(1, Buffer(memoryview(bytearray(16))), lambda: None, None)
        try:
            if frame[0] not in MESSAGE_TYPES:
                link.handle(frame)
            elif (message := MESSAGE_TYPES[frame[0]](link, frame)).is_inline:
                assert len(message.peek()) == message.nbytes
        except bf.BluefogError as error:
            assert "rank 3 sent a corrupt frame" in str(error)
            return False
        return True

    dice = random.Random(0)
    assert is_taken(good)
    assert {is_taken(damage(good, dice)) for _ in range(2000)} == {True, False}


def test_tickets():
    reader, writer = ends = [SharedMemoryTransport(rank) for rank in range(2)]
    for end in ends:
        end.set_peers({rank: ends[rank].address for rank in range(2)}, False, 0)
    writer.send(0, good := writer.share(lent := Pool(writer.file).take(100_000)))
    assert reader.poll() == [(1, good)]
    dice, refused = random.Random(0), 0
    for _ in range(500):
        try:
            borrowed = reader.borrow(1, memoryview(damage(good, dice)), len(lent.view))
            assert bytes(borrowed.view) == bytes(lent.view)
        except bf.BluefogError as error:
            refused += "rank 1 sent a corrupt ticket" in str(error)
    assert 100 < refused < 500
    for end in ends:
        end.close()


def test_rings():
    pytest.importorskip("bluefog_lite.transport._ring")
    assert 50 < mutations.check_damaged_rings(0, 300) < 300
