"""Names what limits a job, in one sentence.

Waiting spreads through a graph, so the peer that a rank waits for is often not the cause. But a
slow rank does not wait itself. So the waiting of the rank that waits least is due to the links, and
what the others wait beyond that is due to this rank. A link is blamed for a wait only as far as
data was under way on it.
"""

import statistics
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import Literal

from msgspec import Struct

from bluefog_lite.monitor.report import Advice, Event, Link, Report

_NEGLIGIBLE_SHARE = 0.2
_RECENT_SECONDS = 15.0  # A loss is news for this long.
_MOST_RANKS_NAMED = 4


class Verdict(Struct):
    """What limits a job.

    Attributes:
        kind: "host" means the connection of one host, and "links" those of several.
        ranks: The slow, lost or silent ranks, or those at the ends of the slow link.
    """

    kind: Literal["nothing", "rank", "link", "host", "links", "jitter", "lost", "silent", "unknown"]
    text: str
    ranks: list[int] = []


def judge(reports: Sequence[Report], events: Iterable[Event] = ()) -> Verdict:
    """Return the verdict on the latest report of each rank."""
    present = [each for each in reports if each.state not in ("silent", "absent", "finished")]
    if not present:
        if any(each.state == "finished" for each in reports):
            return Verdict("nothing", "The job has ended.")
        return Verdict("unknown", "No rank reports, so the job has ended or has not begun.")
    working = [each for each in present if each.state == "training"] or present
    return _stoppage(reports, working) or _recent_loss(reports, events) or _bottleneck(working)


def _stoppage(reports: Sequence[Report], working: list[Report]) -> Verdict | None:
    """On a full link a rank's reports may be late too, but then its data still arrives."""
    silent = {each.rank: each for each in reports if each.state == "silent"}
    waits = (link for each in working for link in each.links if link.peer in silent)
    awaited = [link for link in waits if link.wait_share > 2 * (link.busy_share or 0) + 0.2]
    if not awaited:
        return None
    culprit = silent[max(awaited, key=lambda link: link.wait_share).peer]
    text = f"The job waits for {_name(culprit)}, which has fallen silent: check that host."
    return Verdict("silent", text, [culprit.rank])


def _recent_loss(reports: Sequence[Report], events: Iterable[Event]) -> Verdict | None:
    now, by_rank = max(each.time for each in reports), {each.rank: each for each in reports}
    recent = [each for each in events if each.kind == "loss" and now - each.time < _RECENT_SECONDS]
    if not recent:
        return None
    loss = max(recent)
    lost = by_rank.get(loss.rank)
    name = _name(lost) if lost else f"rank {loss.rank}"
    outcomes = {"training": "it has returned", "joining": "it is returning"}
    outcome = outcomes.get(lost.state if lost else "", "start it again, or go on without it")
    ago = max(now - loss.time, 0)
    return Verdict("lost", f"The job lost {name} {ago:.0f} s ago: {outcome}.", [loss.rank])


def _bottleneck(reports: list[Report]) -> Verdict:
    busiest = min(reports, key=lambda each: each.wait_share)
    advice, least = busiest.advice or Advice(), busiest.wait_share
    others = [each.wait_share for each in reports if each is not busiest]
    usual = statistics.median(others) if others else least
    if max(least, usual - least) < _NEGLIGIBLE_SHARE:
        text = f"Nothing limits the job but its computing: ranks wait {usual:.0%} of the time"
        caveat = ", not counting any wait inside NCCL" if busiest.uses_nccl else ""
        return Verdict("nothing", f"{text}{caveat}.")
    if usual - least > least:
        text = f"The job is limited by {_name(busiest)}, for which others wait {usual:.0%} of"
        return Verdict("rank", f"{text} the time: try {advice.for_a_slow_rank}.", [busiest.rank])
    return _slow_links(reports, usual, advice)


def _slow_links(reports: list[Report], waiting: float, advice: Advice) -> Verdict:
    """Find the cause when all ranks wait. Ranks of the same two hosts share one link."""
    by_rank = {each.rank: each for each in reports}
    costs: dict[frozenset[int], tuple[float, Report, Report]] = {}
    most_due_to_links = 0.0
    for report in reports:
        remote = [x for x in report.links if by_rank.get(x.peer, report).machine != report.machine]
        most_due_to_links = max(most_due_to_links, sum(map(_cost, remote)))
        for link in (x for x in remote if x.bytes_per_second or x.wait_share):
            peer = by_rank[link.peer]
            hosts = frozenset([report.machine, peer.machine])
            if hosts not in costs or _cost(link) > costs[hosts][0]:
                a, b = sorted([report, peer], key=lambda each: each.rank)
                costs[hosts] = _cost(link), a, b
    effect = f"so that ranks wait {waiting:.0%} of the time"
    if most_due_to_links < waiting / 3:
        text = f"The job is limited by steps that vary in length, {effect}"
        return Verdict("jitter", f"{text}: try more cores, local steps or extra_steps=8.")
    worst, a, b = max(costs.values(), key=lambda each: each[0])
    slow = [hosts for hosts, (cost, *_) in costs.items() if cost >= worst / 3]
    ((host, count),) = Counter(host for hosts in slow for host in hosts).most_common(1)
    if len(slow) == 1:
        text = f"The job is limited by the link between {_name(a)} and {_name(b)}, {effect}"
        detour = 'topology="auto", or ' if len(costs) > 2 else ""
        return Verdict("link", f"{text}: try {detour}{advice.for_links}.", [a.rank, b.rank])
    if count == len(slow) < len(costs):
        own = [each for each in reports if each.machine == host]
        ranks = [each.rank for each in own]
        text = f"The job is limited by the connection of {own[0].host} ({_ranks(ranks)}), {effect}"
        return Verdict("host", f"{text}: try {advice.for_links}.", ranks)
    text = f"The job is limited by the links between its hosts, {effect}"
    return Verdict("links", f"{text}: try {advice.for_links}.")


def _cost(link: Link) -> float:
    """Return the share of a rank's time that a link takes. Without a measurement, it is blamed."""
    return link.wait_share if link.busy_share is None else min(link.wait_share, link.busy_share)


def _name(report: Report) -> str:
    return f"rank {report.rank} on {report.host}"


def _ranks(ranks: Collection[int]) -> str:
    named = ", ".join(map(str, sorted(ranks)[:_MOST_RANKS_NAMED]))
    more = " and others" if len(ranks) > _MOST_RANKS_NAMED else ""
    return f"rank {named}" if len(ranks) == 1 else f"ranks {named}{more}"
