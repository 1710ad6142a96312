"""Pictures of topologies. They load matplotlib, and open no window."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bluefog_lite.topology.analysis import error_after, rounds_to_error, traffic
from bluefog_lite.topology.schedule import Schedule

_FLOOR = 1e-12  # an exact zero has no place on a logarithmic axis
_MOST_ARROWS = 600
_MOST_CELLS = 256
_MOST_LABELS = 64
_LONGEST_LABEL = 16


def plot_topology(schedule: Schedule, file: Path, dpi: int = 110) -> None:
    """The graph, the matrix, and the error by round."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 3.9), layout="constrained")
    figure.suptitle(f"{schedule.name} on {schedule.size} ranks")
    graph, matrix, errors = figure.subplots(1, 3)
    _draw_graph(graph, schedule)
    _draw_matrix(matrix, schedule)
    rounds, left = _curve(schedule, _horizon(schedule))
    errors.semilogy(rounds, left, ".-")
    _label(errors, "round")
    _save(figure, file, dpi)


def plot_comparison(schedules: Mapping[str, Schedule], file: Path, dpi: int = 110) -> None:
    """The error against rounds, and against the models that a rank has sent."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 4.2), layout="constrained")
    figure.suptitle(f"{next(iter(schedules.values())).size} ranks")
    by_rounds, by_bytes = figure.subplots(1, 2)
    for index, (name, schedule) in enumerate(schedules.items()):
        rounds, left = _curve(schedule, _horizon(schedule))
        sent = np.cumsum([0, *(traffic(each, 1)[0].mean() for each in schedule)])
        models = rounds // len(schedule) * sent[-1] + sent[rounds % len(schedule)]
        style = ["-", "--", ":"][index // 10 % 3] + "o"
        by_rounds.loglog(rounds[1:], left[1:], style, markersize=2, label=name)
        by_bytes.loglog(models[1:], left[1:], style, markersize=2)
    _label(by_rounds, "round")
    _label(by_bytes, "bytes sent by a rank, in models")
    figure.legend(loc="outside right center")
    _save(figure, file, dpi)


def _horizon(schedule: Schedule) -> int:
    rounds = rounds_to_error(schedule, 1e-9)
    return 100 if math.isinf(rounds) else max(2, int(rounds))


def _curve(schedule: Schedule, last: int) -> tuple[Any, list[float]]:
    points = 60 if schedule.size <= 512 or len(schedule) == 1 else 12
    rounds = np.unique(
        np.r_[0, np.geomspace(1, last, points), np.linspace(1, last, points)].astype(int)
    )
    return rounds, [max(error_after(schedule, t), _FLOOR) for t in rounds.tolist()]


def _label(axes: Any, label: str) -> None:
    axes.set(xlabel=label, ylabel="error left, at worst")
    axes.grid(alpha=0.3)
    if axes.get_xscale() == "linear":
        axes.xaxis.get_major_locator().set_params(integer=True)


def _draw_graph(axes: Any, schedule: Schedule) -> None:
    size, shown = schedule.size, schedule[:4]
    angles = np.pi / 2 - 2 * np.pi * np.arange(size) / size
    places = np.c_[np.cos(angles), np.sin(angles)]
    labels = schedule.labels if size <= _MOST_LABELS else None
    is_small, step = (
        size <= (24 if labels else 32),  # labels leave less room for the circle
        max(1, sum(len(each.arrays()[0]) for each in shown) // _MOST_ARROWS),
    )
    for turn, each in enumerate(shown):
        links = {(u, v) for u, v, _ in each.edges() if u != v}
        for u, v in sorted(links)[::step]:
            if u < v or (v, u) not in links:
                style = {"arrowstyle": "-" if (v, u) in links else "-|>", "color": f"C{turn}"}
                style |= {"connectionstyle": f"arc3,rad={0.09 * turn}"}
                gaps = dict.fromkeys(("shrinkA", "shrinkB"), 8 * is_small)
                axes.annotate("", places[v], places[u], arrowprops={**style, **gaps, "alpha": 0.7})
        axes.plot([], [], color=f"C{turn}", label=f"round {turn}")
    axes.scatter(*places.T, s=230 if is_small else 6, c="white", edgecolors="black", zorder=4)
    for rank in range(size) if is_small else ():
        axes.text(*places[rank], rank, ha="center", va="center", fontsize=8, zorder=5)
    if labels:
        _draw_labels(axes, labels, places, 11 if is_small else 4)
    if len(schedule) > 1:
        axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), fontsize=8, frameon=False)
    title = "links" if step == 1 else f"one in {step} links"
    title += f" of {len(shown)} of the {len(schedule)} rounds" * (len(shown) < len(schedule))
    reach = 1.2 + 0.045 * min(max(map(len, labels)), _LONGEST_LABEL) if labels else 1.15
    axes.set(aspect="equal", title=title, xlim=(-reach, reach), ylim=(-reach, reach))
    axes.set_axis_off()


def _draw_labels(axes: Any, labels: Sequence[str], places: Any, gap: float) -> None:
    """Write each node's name along its radius, `gap` points outside the circle."""
    for label, (x, y) in zip(labels, places, strict=True):
        is_left = x < -1e-9
        axes.annotate(
            label if len(label) <= _LONGEST_LABEL else label[: _LONGEST_LABEL - 1] + "…",
            (x, y),
            (gap * x, gap * y),
            textcoords="offset points",
            rotation=math.degrees(math.atan2(y, x)) + 180 * is_left,
            rotation_mode="anchor",
            ha="right" if is_left else "left",
            va="center",
            fontsize=6,
            parse_math=False,
        )


def _draw_matrix(axes: Any, schedule: Schedule) -> None:
    size = schedule.size
    cells = min(size, _MOST_CELLS)
    image = np.zeros((cells, cells))
    for senders, receivers, weights in (each.arrays() for each in schedule):
        np.add.at(image, (receivers * cells // size, senders * cells // size), weights)
    image *= cells / size / len(schedule)
    edges = (-0.5, size - 0.5, size - 0.5, -0.5)
    shown = axes.imshow(np.ma.masked_equal(image, 0), cmap="viridis_r", vmin=0, extent=edges)
    axes.figure.colorbar(shown, ax=axes, shrink=0.85)
    title = "W" if len(schedule) == 1 else "W, the mean over a period"
    axes.set(title=title, xlabel="sender", ylabel="receiver")
    for axis in (axes.xaxis, axes.yaxis):
        axis.get_major_locator().set_params(integer=True)


def _save(figure: Any, file: Path, dpi: int) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(file, dpi=dpi)
