"""The failure detector on a fake clock."""

import math

import pytest

from bluefog_lite.membership.detector import FailureDetector, heartbeat_interval
from bluefog_lite.membership.log import CLOSED

TICK = 1 / 32  # exact in binary, so that sums of ticks are exact too
SILENT = "it was silent for 30 s"
LOST_AFTER = 32.5  # the timeout and five heartbeats


class Watcher:
    """A rank with a detector. It is also the fake of that detector's connections.

    A connection answers from the tick after it was opened, unless its peer is `silent`.
    """

    def __init__(self, size, rank=0, in_use=(), timeout=30):
        self.live, self.in_use = list(range(size)), list(in_use)
        self.silent, self.dead, self.unconnectable = set(), set(), set()
        self.now, self.opened, self.attempts = 0.0, {}, []
        self.detector = FailureDetector(rank, self, timeout)
        self.tick(0.0)

    def peers(self):
        return set(self.opened)

    def connect(self, peer):
        assert peer not in self.opened
        if peer not in self.unconnectable:
            self.opened[peer] = self.now
            self.attempts.append((peer, self.now))

    def disconnect(self, peer):
        self.opened.pop(peer, None)

    def receive(self):
        answering = {peer for peer, at in self.opened.items() if at < self.now} - self.silent
        for peer in answering & self.dead:
            del self.opened[peer]
        return answering - self.dead, answering & self.dead

    def tick(self, elapsed=TICK):
        self.now += elapsed
        return self.detector.tick(elapsed, self.live, self.in_use)

    def run(self, seconds=100):
        """Tick until ranks are lost, and return them with the time that it took, or else None."""
        start = self.now
        while self.now - start < seconds:
            if lost := self.tick():
                return lost, self.now - start
        return None


@pytest.mark.parametrize(("timeout", "interval"), [(30, 0.5), (2, 0.1), (1e-9, 0.001)])
def test_a_heartbeat_is_a_twentieth_of_the_timeout_within_limits(timeout, interval):
    assert heartbeat_interval(timeout) == interval


@pytest.mark.parametrize(("rank", "in_use", "watched"), [(1, [], {2}), (5, [3, 5], {0, 3})])
def test_a_quiet_rank_watches_its_peers_and_the_next_rank(rank, in_use, watched):
    watcher = Watcher(6, rank, in_use)
    assert watcher.run() is None and not watcher.detector.is_suspicious
    assert sorted(peer for peer, _ in watcher.attempts) == sorted(watched)


def test_a_rank_alone_watches_nobody():
    watcher = Watcher(1)
    assert watcher.run(1) is None and watcher.attempts == []


@pytest.mark.parametrize("failure", ["silent", "dead"])
def test_a_lost_rank_is_forgotten_and_its_successor_watched(failure):
    watcher = Watcher(4, in_use=[1])
    getattr(watcher, failure).add(1)
    assert list(watcher.run()[0]) == [1]
    watcher.live.remove(1)
    assert watcher.run() is None and not watcher.detector.is_suspicious
    assert 1 not in watcher.opened and 2 in watcher.opened


def test_the_next_rank_is_the_next_live_one():
    watcher = Watcher(4)
    watcher.live = [0, 3]
    watcher.tick()
    assert watcher.peers() == {3}


@pytest.mark.parametrize(("timeout", "after"), [(30, LOST_AFTER), (2.5, 3.125)])
def test_a_silent_peer_is_lost_after_the_timeout_and_five_heartbeats(timeout, after):
    watcher = Watcher(4, timeout=timeout)
    watcher.silent = {1}
    assert watcher.run() == ({1: f"it was silent for {timeout} s"}, after + TICK)


def test_three_missed_heartbeats_make_a_rank_watch_all():
    watcher = Watcher(5)
    watcher.silent = {1}
    watcher.run(1.5)
    assert watcher.peers() == {1} and not watcher.detector.is_suspicious
    watcher.tick()
    assert watcher.peers() == {1, 2, 3, 4} and watcher.detector.is_suspicious


def test_one_heartbeat_ends_a_silence():
    watcher = Watcher(3)
    for _ in range(3):
        watcher.silent = {1}
        assert watcher.run(LOST_AFTER) is None
        watcher.silent = set()
        assert watcher.tick() == {} and not watcher.detector.is_suspicious


def test_a_peer_that_fell_silent_later_gets_its_whole_timeout():
    watcher = Watcher(5, in_use=[2])
    watcher.silent = {1}
    watcher.run(10)
    watcher.silent = {1, 2}
    assert watcher.run()[0] == {1: SILENT}
    watcher.live.remove(1)
    assert watcher.run() == ({2: SILENT}, 10)


@pytest.mark.parametrize(("timeout", "counted"), [(30, 0.3), (1, 0.15)])
def test_a_pause_of_the_watcher_counts_as_three_ticks(timeout, counted):
    watcher, unpaused = Watcher(3, timeout=timeout), Watcher(3, timeout=timeout)
    watcher.silent = unpaused.silent = {1}
    assert watcher.tick(3600) == {}
    assert watcher.run()[1] == pytest.approx(unpaused.run()[1] - counted, abs=TICK)


def test_a_silent_peer_is_connected_afresh_four_times_in_a_timeout():
    watcher = Watcher(3)
    watcher.silent = {1}
    watcher.run()
    assert [at for peer, at in watcher.attempts if peer == 1] == [0, 7.5, 15, 22.5, 30]
    assert [peer for peer, _ in watcher.attempts].count(2) == 1


def test_a_watched_peer_stays_watched_when_its_connection_breaks():
    watcher = Watcher(4, in_use=[2])
    watcher.in_use = []
    watcher.disconnect(2)
    watcher.tick()
    assert watcher.peers() == {1, 2}


def test_a_lack_of_file_descriptors_is_no_fault_of_the_peer():
    watcher = Watcher(3)
    watcher.unconnectable = {1}
    watcher.disconnect(1)
    assert watcher.run() is None


def test_the_timeout_may_change():
    watcher = Watcher(3, timeout=math.inf)
    watcher.silent = {1}
    assert watcher.run(40) is None
    watcher.detector.timeout = 30
    assert watcher.tick() == {1: SILENT}


@pytest.mark.parametrize(("size", "side"), [(n, k) for n in range(2, 8) for k in range(1, n)])
def test_the_smaller_side_of_a_silent_partition_waits_half_a_timeout_longer(size, side):
    watcher = Watcher(size, rank=side - 1)
    watcher.silent = set(range(side, size))
    extra = 15 if side < size - side else 0
    assert watcher.run() == (dict.fromkeys(watcher.silent, SILENT), LOST_AFTER + extra + TICK)


def test_the_smaller_side_waits_at_least_a_second_longer():
    smaller, larger = Watcher(3, timeout=1.25), Watcher(3, timeout=1.25)
    smaller.silent, larger.silent = {1, 2}, {1}
    assert smaller.run()[1] - larger.run()[1] == 1


@pytest.mark.parametrize(("size", "side"), [(n, k) for n in range(2, 8) for k in range(1, n)])
def test_the_smaller_side_of_a_partition_that_resets_connections_waits_a_second(size, side):
    watcher = Watcher(size, rank=side - 1)
    watcher.dead = set(range(side, size))
    assert watcher.tick(0.25) == ({} if size > 2 else {1: CLOSED})
    extra = 1 if side < size - side else 0
    assert watcher.run() == (dict.fromkeys(watcher.dead, CLOSED), extra + TICK)


def test_a_closed_data_connection_counts_though_the_heartbeat_goes_on():
    watcher = Watcher(4)
    watcher.detector.note_closed(2)
    assert watcher.run() == ({2: CLOSED}, 2 * TICK)
    assert 2 not in watcher.opened


def test_each_closed_connection_makes_a_rank_connect_to_all_others_afresh():
    watcher = Watcher(5, in_use=[2])
    for peer in (4, 3):
        watcher.attempts = []
        watcher.detector.note_closed(peer)
        assert watcher.run() == ({peer: CLOSED}, 2 * TICK)
        assert sorted(each for each, _ in watcher.attempts) == list(range(1, peer))
        watcher.live.remove(peer)
        watcher.tick()


def test_a_silent_peer_delays_the_loss_of_a_closed_one_by_a_tenth_of_a_second():
    watcher = Watcher(4)
    watcher.dead, watcher.silent = {1}, {3}
    assert watcher.tick() == {}
    assert watcher.run() == ({1: CLOSED}, pytest.approx(0.1, abs=TICK))


def test_ticks_are_more_frequent_after_a_closed_connection_and_with_a_short_timeout():
    detector = Watcher(3).detector
    assert detector.tick_interval() == 0.1
    detector.note_closed(1)
    assert detector.tick_interval() == 0.02
    assert Watcher(3, timeout=1).detector.tick_interval() == 0.05
