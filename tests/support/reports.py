"""Made-up reports, for what watches a job."""

from bluefog_lite.monitor.report import Link, Report


def link(peer, wait=0.0, busy=0.01, route="direct"):
    return Link(peer, route, 10**6, 1e5, wait, busy, None if busy is None else 0.04)


def report(rank, links=(), size=4, **fields):
    wait = sum(each.wait_share for each in links)
    usual = {"host": f"host{rank}", "machine": rank, "time": 1e9, "state": "training", "step": 9}
    usual |= {"wait_share": wait, "compute_seconds": 1 - wait, "wait_seconds": wait}
    return Report(rank=rank, size=size, links=list(links), **usual | fields)


def hypercube(size, waits, **fields):
    """`waits` has the wait and the busy share of some pairs of a rank and its peer."""
    peers = [[rank ^ 1 << bit for bit in range(size.bit_length() - 1)] for rank in range(size)]
    links = [[link(x, *waits.get((rank, x), ())) for x in peers[rank]] for rank in range(size)]
    return [report(rank, links[rank], size, **fields) for rank in range(size)]
