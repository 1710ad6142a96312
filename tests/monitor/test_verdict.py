"""The sentence that names what limits a job, and what a watcher makes of the reports."""

import msgspec
import pytest

from bluefog_lite.monitor.board import Board
from bluefog_lite.monitor.report import Event
from bluefog_lite.monitor.status import Job
from bluefog_lite.monitor.verdict import judge
from bluefog_lite.net.timing import Stopwatch
from tests.support.reports import hypercube, link, report

ALL_PAIRS = [(rank, rank ^ bit) for rank in range(4) for bit in (1, 2)]
SECRET = "a secret that is long enough"


@pytest.mark.parametrize(
    ("waits", "kind", "ranks"),
    [
        ({(0, 1): (0.1,)}, "nothing", []),
        # Rank 0 waits for 1 and 2, which only pass on their wait for rank 3.
        ({(0, 1): (0.3,), (0, 2): (0.3,), (1, 3): (0.6,), (2, 3): (0.6,)}, "rank", [3]),
        ({(3, 1): (0.7, 0.8), (1, 0): (0.7,), (0, 2): (0.7,), (2, 3): (0.7,)}, "link", [1, 3]),
        (
            dict.fromkeys(ALL_PAIRS, (0.3,)) | dict.fromkeys([(0, 2), (3, 2)], (0.4, 0.5)),
            "host",
            [2],
        ),
        (dict.fromkeys(ALL_PAIRS, (0.4, 0.45)), "links", []),
        (dict.fromkeys(ALL_PAIRS, (0.4, None)), "links", []),
        (dict.fromkeys(ALL_PAIRS, (0.2,)), "jitter", []),
    ],
)
def test_the_culprit(waits, kind, ranks):
    verdict = judge(hypercube(4, waits))
    assert (verdict.kind, verdict.ranks) == (kind, ranks)
    assert all(f"host{rank}" in verdict.text for rank in ranks) and ". " not in verdict.text


def test_ranks_of_one_host_have_no_link_to_blame():
    reports = hypercube(4, dict.fromkeys(ALL_PAIRS, (0.4, None)), machine=0)
    assert judge(reports).kind == "jitter" and judge([report(0, size=1)]).kind == "nothing"


def test_a_silent_rank_is_blamed_only_if_its_data_has_stopped_too():
    def kind(busy):
        return judge([report(0, [link(1, 0.9, busy)]), report(1, state="silent")]).kind

    assert kind(0.0) == "silent" and kind(0.9) != "silent"


def test_a_loss_is_news_for_a_while_and_stays_in_the_history():
    job, loss = Job(), Event(1e9, "loss", 2, "rank 2 was lost")
    job.update([report(rank, absent=[3]) for rank in range(3)], 0)
    assert job.has_all_ranks() and len(job.status(0).ranks) == 3
    for now, kind in [(1, "lost"), (14, "lost"), (16, "nothing")]:
        fields = {"absent": [2, 3], "time": 1e9 + now, "events": [loss]}
        job.update([report(rank, **fields) for rank in range(2)], now)
        status = job.status(now)
        assert (status.verdict.kind, status.events) == (kind, [loss])
        assert [each.state for each in status.ranks] == ["training", "training", "absent"]
    assert job.status(30).verdict.kind == "unknown"


def test_charts_cover_a_long_run_in_bounded_memory():
    job = Job()
    for now in range(5000):
        job.update([report(r, scalars={"loss": r, "bad": float("nan")}) for r in range(3)], now)
    points = job.charts["loss", True].points
    assert points[0] == (0, 0, 1, 2) and points[-1][0] > 4950 and len(points) <= 400
    assert ("bad", True) not in job.charts


def test_a_watcher_takes_only_new_reports_from_holders_of_its_secret(tmp_path):
    ranks, watcher, stranger = (Board(f"file://{tmp_path}", x) for x in (SECRET, SECRET, None))
    ranks.post(report(0))
    assert watcher.new_reports() == stranger.new_reports() == []
    ranks.post(sent := report(1, scalars={"loss": 0.5}))
    ranks.post(msgspec.structs.replace(sent, rank=2, size=10**9))
    stranger.post(report(3))
    stranger.store.put(watcher._topic, "-3", msgspec.msgpack.encode(report(3)))
    assert watcher.new_reports() == [sent] and watcher.new_reports() == []
    assert [each.rank for each in stranger.new_reports()] == [3]


def test_a_links_times_do_not_depend_on_the_clocks_offset():
    near, far, offset = Stopwatch(), Stopwatch(), 12345.0
    for now in (0, 1, 2):
        far.on_status(memoryview(near.status(now)), now + 0.02 + offset)
        near.on_status(memoryview(far.status(now + 0.5 + offset)), now + 0.52)
    near.on_data(10 + offset, 10.02)
    near.on_data(None, 10.3)
    near.on_data(10.1 + offset, 10.4)  # It has waited behind the payload.
    near.on_data(20 + offset, 20.02)
    assert near.timing == pytest.approx((0.04, 0.42)) and far.timing == pytest.approx((0.04, 0))
