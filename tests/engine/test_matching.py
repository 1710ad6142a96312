"""Matching, flow control and stall diagnosis, on engines with a fake clock."""

import logging
import re

import pytest

import bluefog_lite as bf
from bluefog_lite.engine.diagnosis.stalls import WARN_AFTER
from bluefog_lite.engine.task import PIECE_BYTES
from bluefog_lite.engine.wire import frames
from bluefog_lite.engine.wire.frames import OpId, OpKey
from bluefog_lite.engine.wire.link import CREDIT, MESSAGE_COST
from bluefog_lite.transport.base import MAX_BODY_BYTES
from tests.support.engines import Cluster

KEYS = [OpKey(), OpKey(name="'a'"), OpKey("group 1"), OpKey("group 1", "'a'"), OpKey(epoch=1)]


def test_calls_match_by_key_and_count_in_any_order():
    cluster = Cluster(2)
    for index, key in enumerate(KEYS * 2):
        cluster.start(0, index, to=[1], key=key)
    cluster.run()
    for index, key in reversed(list(enumerate(KEYS))):
        first, second = (cluster.start(1, 0, sources=[0], key=key) for _ in range(2))
        cluster.run()
        assert (first.result(), second.result()) == (index, index + len(KEYS))
    assert not cluster.engines[1]._matcher.unexpected


@pytest.mark.parametrize("key", KEYS)
def test_an_id_survives_a_label_and_json(key):
    assert frames.read_label(frames.make_label(key, "sum of 4")) == (key, "sum of 4")
    assert OpId.from_json([list(key), 3]) == OpId(key, 3)
    assert len({str(OpId(each, 3)) for each in KEYS}) == len(KEYS)


def test_a_failed_call_uses_up_its_count_and_fails_its_peer():
    cluster = Cluster(2)
    cluster.engines[0].fail_call(OpKey(), ValueError("bad shape"), has_started=False)
    cluster.start(0, 5, to=[1])
    failed, next_call = (cluster.start(1, 0, sources=[0]) for _ in range(2))
    cluster.run()
    assert next_call.result() == 5 and not failed.done
    cluster.run(1.0)
    with pytest.raises(bf.MismatchError, match=r"#1: the call failed on rank 0 \(ValueError: bad"):
        failed.result()


def test_small_messages_go_inline_until_the_credit_is_spent_and_then_again():
    cluster, length = Cluster(2), 10_000
    allowed = CREDIT // (4 * length + MESSAGE_COST)
    sends = [cluster.start(0, index, to=[1], length=length) for index in range(allowed + 3)]
    cluster.run(1.0)
    assert [each.done for each in sends] == [True] * allowed + [False] * 3
    assert (cluster.frames[0, frames.INLINE], cluster.frames[0, frames.OFFERED]) == (allowed, 3)

    receives = [cluster.start(1, 0, sources=[0], length=length) for _ in sends]
    cluster.run()
    assert [each.result() for each in receives] == list(range(allowed + 3))
    assert all(each.done for each in sends) and cluster.frames[1, frames.CREDIT] >= 1
    cluster.start(0, to=[1], length=length)
    assert cluster.frames[0, frames.INLINE] == allowed + 1


def test_a_large_payload_stays_with_its_sender_and_then_comes_a_few_pieces_at_a_time():
    cluster, pieces = Cluster(2), 10
    send = cluster.start(0, 7, to=[1], length=pieces * PIECE_BYTES // 4)
    cluster.run(1.0)
    assert not send.done and not cluster.frames[0, frames.PIECE]

    receive = cluster.start(1, 1, sources=[0], length=pieces * PIECE_BYTES // 4)
    cluster.engines[1].progress.poll_once()
    cluster.frozen = {1}
    cluster.run()
    frames_per_piece = PIECE_BYTES // MAX_BODY_BYTES
    assert cluster.frames[0, frames.PIECE] == cluster.wires[1].pieces_in_flight * frames_per_piece
    cluster.frozen = set()
    cluster.run()
    assert receive.result() == 8 and send.done
    assert cluster.frames[0, frames.PIECE] == pieces * frames_per_piece


def test_a_message_that_nobody_wants_is_released():
    cluster = Cluster(2)
    send, unrelated = cluster.start(0, to=[1], length=100_000), cluster.start(1, length=100_000)
    cluster.run()
    assert send.done and send.failure is None and unrelated.result() == 1
    assert not cluster.frames[0, frames.PIECE]


def test_a_short_wait_sends_no_question():
    cluster = Cluster(2)
    receive = cluster.start(1, sources=[0])
    cluster.run(0.25)
    cluster.start(0, to=[1])
    cluster.run(10.0)
    assert receive.result() == 2 and not cluster.frames[1, frames.CONTROL]


def test_a_slow_peer_gets_one_warning_and_then_the_timeout(caplog):
    cluster = Cluster(3)
    cluster.engines[0].timeout = 100
    cluster.start(1, to=[0])
    receive = cluster.start(0, sources=[1, 2])
    cluster.run(WARN_AFTER - 1)
    assert not caplog.records
    cluster.run(100 - WARN_AFTER)
    assert not receive.done
    assert [each.levelno for each in caplog.records] == [logging.WARNING]
    cluster.run(2.0)
    with pytest.raises(bf.StallError, match="has waited 100 s for rank 2") as caught:
        receive.result()
    assert list(caught.value.ranks) == [2]


def test_an_operation_that_nobody_awaits_does_not_time_out():
    cluster = Cluster(2)
    cluster.engines[0].timeout = 5
    receive = cluster.start(0, sources=[1], awaited=False)
    cluster.run(60.0)
    cluster.start(1, to=[0])
    cluster.run()
    assert receive.result() == 2 and cluster.frames[0, frames.CONTROL] < 20


@pytest.mark.parametrize(
    ("peer_does", "error", "text"),
    [
        (lambda c: c.start(1, to=[2]), bf.MismatchError, "rank 1 sent only to [2]"),
        (lambda c: c.start(1, to=[0], length=5), bf.MismatchError, "rank 1 called sum of 5"),
        (lambda c: c.start(1, length=5), bf.MismatchError, "rank 1 called sum of 5"),
        (lambda c: c.engines[1].leave(), bf.PeerLostError, "has left after 0 such calls"),
        (lambda c: c.disconnect(1), bf.PeerLostError, "needs rank 1, which has died"),
    ],
)
def test_a_wait_that_cannot_end_is_explained_within_a_second(peer_does, error, text):
    cluster = Cluster(3)
    receive = cluster.start(0, sources=[1])
    peer_does(cluster)
    cluster.run(1.0)
    with pytest.raises(error, match=re.escape(text)):
        receive.result()


@pytest.mark.parametrize("is_cycle", [True, False])
def test_only_a_closed_cycle_of_waits_is_a_deadlock(is_cycle):
    cluster = Cluster(4)
    waits = []
    for rank in range(4 if is_cycle else 3):  # Each waits for a call that the next has not made.
        waits.append(cluster.start(rank, sources=[(rank + 1) % 4], key=OpKey(name=f"'{rank}'")))
        cluster.engines[rank].progress._blocked[rank] = waits[-1]
    cluster.run(5.0)
    assert [each.done for each in waits] == [is_cycle] * len(waits)
    for each in waits if is_cycle else ():
        with pytest.raises(bf.MismatchError, match=r"wait for each other(.*waits in sum){4}"):
            each.result()
