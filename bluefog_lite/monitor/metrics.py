"""A job's status as metrics for Prometheus."""

from collections.abc import Iterator
from typing import get_args

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from bluefog_lite.monitor.report import State
from bluefog_lite.monitor.status import Status

# For each field of a report or a link, the metric's name and its help text.
_OF_RANKS = {
    "step": ("steps_total", "The optimizer's steps."),
    "compute_seconds": ("step_compute_seconds", "The part of a step that is not spent waiting."),
    "wait_seconds": ("step_wait_seconds", "The part of a step that is spent waiting for peers."),
    "wait_share": ("wait_ratio", "The share of the time that is spent waiting for peers."),
    "samples_per_second": ("samples_per_second", "The samples that step(samples=) has counted."),
    "gain": ("gain", "The factor on the rate of a normalizing optimizer."),
    "neighbor_distance": ("neighbor_distance", "The distance from the neighbors' mean model."),
}
_OF_LINKS = {
    "bytes_sent": ("link_sent_bytes_total", "The payload that a rank has sent to a peer."),
    "wait_share": ("link_wait_ratio", "The share of the time in which a rank waits for a peer."),
    "busy_share": ("link_busy_ratio", "The share of the time in which a peer's data travels."),
    "round_trip_seconds": ("link_round_trip_seconds", "The shortest recent round trip."),
}


def _family(name: str, text: str, *labels: str) -> CounterMetricFamily | GaugeMetricFamily:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    return kind(f"bluefog_{name}", text, labels=labels)


class _Collector:
    def __init__(self, status: Status) -> None:
        self._status = status

    def collect(self) -> Iterator[Metric]:
        """A rank that no longer reports keeps only its state, so that its other series end."""
        ranks, verdict = self._status.ranks, self._status.verdict
        present = [each for each in ranks if each.state not in ("silent", "absent")]
        links = [([str(each.rank), str(x.peer)], x) for each in present for x in each.links]
        for field, naming in _OF_RANKS.items():
            family = _family(*naming, "rank")
            for each in present:
                if (value := getattr(each, field)) is not None:
                    family.add_metric([str(each.rank)], value)
            yield family
        for field, naming in _OF_LINKS.items():
            family = _family(*naming, "rank", "peer")
            for labels, link in links:
                if (value := getattr(link, field)) is not None:
                    family.add_metric(labels, value)
            yield family
        routes = _family("link_info", "How a peer is connected.", "rank", "peer", "route")
        for labels, link in links:
            routes.add_metric([*labels, link.route], 1)
        hosts = _family("rank_info", "A rank's host.", "rank", "host")
        states = _family("rank_state", "Whether a rank is in a state.", "rank", "state")
        for each in ranks:
            hosts.add_metric([str(each.rank), each.host], 1)
            for state in get_args(State):
                states.add_metric([str(each.rank), state], each.state == state)
        scalars = _family("reported_value", "What the script gave to bf.report.", "rank", "name")
        for each in present:
            for name, value in each.scalars.items():
                scalars.add_metric([str(each.rank), name], value)
        limit = _family("limit_info", "What limits the job.", "kind", "ranks")
        limit.add_metric([verdict.kind, ",".join(map(str, verdict.ranks))], 1)
        yield from (routes, hosts, states, scalars, limit)


def metrics_of(status: Status) -> bytes:
    return generate_latest(_Collector(status))
