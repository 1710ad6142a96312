"""The parser, the session and the inboxes, with no socket, on seeded random inputs."""

import contextlib
import itertools
import random

import pytest

from bluefog_lite.net import records, session
from bluefog_lite.net.payloads import Inboxes, Place
from bluefog_lite.net.records import MessageReader, ProtocolError
from bluefog_lite.net.session import Session
from tests.support import parts


def parse(data, generator):
    """Feed the parser in pieces of any length, as a socket would."""
    rest, start = b"", 0
    while start < len(data):
        stop = start + generator.choice([1, 7, 21, 500, 100_000])
        whole, rest = records.split(memoryview(rest + data[start:stop]))
        assert len(rest) < records.HEADER.size + records.MAX_BODY_BYTES
        yield from whole
        start = stop


def random_message(generator):
    return {"text": "é\n\0" * generator.choice([0, 3, 20_000]), "number": generator.random()}


def test_messages_come_out_as_they_went_in():
    generator = random.Random(0)
    messages = [random_message(generator) for _ in range(30)]
    data = b"".join(map(records.encode_message, messages))
    assert list(filter(None, map(MessageReader().add, parse(data, generator)))) == messages


@pytest.mark.parametrize("cases", [3000, *parts.under_stress(1_000_000)])
def test_damaged_input_raises_nothing_but_a_protocol_error(cases):
    generator, refused = random.Random(cases), 0
    messages = records.encode_message({"wants": "store"}) + records.encode_message({"a": [1, {}]})
    numbered = [records.encode(records.FRAME, number, 0, b"frame") for number in range(3)]
    status = records.encode(records.STATUS, 0, 1)
    for case in range(cases):
        data = bytearray(messages if case % 2 else b"".join([status, *numbered]))
        for _ in range(generator.randint(1, 4)):
            at = generator.randrange(len(data))
            data[at : at + generator.randint(0, 3)] = generator.randbytes(generator.randint(0, 3))
        take = MessageReader(100).add if case % 2 else Session().accept
        try:
            for record in parse(bytes(data), generator):
                assert isinstance(take(record), dict | bool | None)
        except ProtocolError:
            refused += 1
    assert cases / 2 < refused < cases


@pytest.mark.parametrize(
    "data",
    [
        records.HEADER.pack(records.FRAME, 0, 0, records.MAX_BODY_BYTES + 1),
        records.HEADER.pack(0, 0, 0, 0),
        records.encode(records.LAST_TEXT, body=b"[" * 60_000),
        records.encode(records.LAST_TEXT, body=b"[]"),
        records.encode(records.LAST_TEXT, body=b"\xff{}"),
        records.encode(records.LAST_TEXT, body=b'{"a": %s}' % (b"9" * 9000)),
        records.encode(records.TEXT, body=bytes(60_000)) * 2,
        records.encode(records.FRAME),
    ],
    ids=range(8),
)
def test_what_no_gateway_sends_is_refused_without_waiting_for_more(data):
    with pytest.raises(ProtocolError):
        list(map(MessageReader(100_000).add, records.split(memoryview(data))[0]))


@pytest.mark.parametrize("seed", range(20))
def test_a_session_delivers_each_record_once_however_its_connections_break(seed, monkeypatch):
    monkeypatch.setattr(session, "REPLAY_BYTES", 200)
    generator, (sender, receiver) = random.Random(seed), (Session(), Session())
    frames, streams = [], {number: [] for number in range(3)}
    got_frames, got_streams = [], {number: [] for number in range(3)}
    in_flight, acknowledgements, stale_count, cuts = b"", [], 0, 0
    for turn in range(100_000):
        action = generator.randrange(7)
        if action == 0 and turn < 1000:
            frames.append(generator.randbytes(9))
            sender.send(records.FRAME, frames[-1])
        elif action == 1 and turn < 1000:
            pieces, stream = [generator.randbytes(30), b"end"], generator.randrange(3)
            streams[stream] += pieces
            sender.send_parts(stream, iter(pieces))
        elif action in (2, 3):
            in_flight += sender.next_record() or b""
        elif action == 4:
            arrived = generator.randint(0, len(in_flight))
            whole, rest = records.split(memoryview(in_flight[:arrived]))
            in_flight = rest + in_flight[arrived:]
            for record in filter(receiver.accept, whole):
                got = got_frames if record.kind == records.FRAME else got_streams[record.stream]
                got.append(bytes(record.body))
            acknowledgements.append(receiver.status(True))
        elif action == 5 and acknowledgements:
            sender.accept(records.split(memoryview(acknowledgements.pop(0)))[0][0])
        elif action == 6 and generator.random() < 0.2:
            # The count in a handshake may be older than what the old connection has delivered.
            in_flight, acknowledgements, cuts = b"", [], cuts + 1
            sender.resume(stale_count)
            stale_count = receiver.received
        if turn > 1000 and sender.is_flushed():
            break
    assert (got_frames, got_streams) == (frames, streams) and cuts > 10 and sender.is_flushed()


def test_frames_overtake_payloads_and_the_replay_buffer_is_bounded():
    sender, part = Session(), bytes(records.PART_BYTES)
    sender.send_parts(1, iter(lambda: part, None))
    sent = list(iter(sender.next_record, None))
    assert sum(map(len, sent)) == session.REPLAY_BYTES
    sender.send(records.FRAME, b"urgent")
    assert sender.next_record().endswith(b"urgent") and sender.next_record() is None
    sender.resume(3)
    assert sender.next_record() == sent[3]


@pytest.mark.parametrize("seed", range(20))
def test_bytes_and_their_places_meet_in_any_order(seed):
    generator, inboxes, done = random.Random(seed), Inboxes(), []
    data, memory = generator.randbytes(1000), bytearray(1000)

    def write(position, part):
        memory[position : position + len(part)] = part

    def spans():
        cuts = sorted({0, 1000, *generator.sample(range(1000), 12)})
        return list(itertools.pairwise(cuts))

    pieces, places = spans(), spans()
    expected = [stop for _, stop in places]
    while pieces or places:
        with contextlib.suppress(IndexError):
            if generator.random() < 0.5:
                reused = bytearray(data[slice(*pieces.pop(0))])
                inboxes.add_part(5, memoryview(reused))
                reused[:] = bytes(len(reused))
            else:
                start, stop = places.pop(0)
                inboxes.add_place(
                    5, Place(write, start, stop - start, lambda x=stop: done.append(x))
                )
    assert (memory, done) == (data, expected) and not (inboxes._early or inboxes._places)
