"""Draws the pictures of the commands `show`, `compare` and `choose` of `bluefog topology`.

matplotlib is imported only when a picture is drawn. Pictures go to a file, and no window opens.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bluefog_lite.topology.analysis import error_after, rounds_to_error, traffic
from bluefog_lite.topology.auto.choice import Choice
from bluefog_lite.topology.auto.timing import Timing
from bluefog_lite.topology.schedule import Schedule

_MIN_ERROR = 1e-12  # A logarithmic axis cannot show an error of exactly 0.
_MAX_ARROWS = 600
_MAX_PIXELS = 256
_MAX_LABELS = 64
_MAX_LABEL_LENGTH = 16


def plot_topology(schedule: Schedule, file: Path, dpi: int = 110) -> None:
    """Save a picture of one topology: its graph, its matrix, and the error after each round."""
    figure = _figure(f"{schedule.name} on {schedule.size} ranks", (12, 3.9))
    graph, matrix, errors = figure.subplots(1, 3)
    _draw_graph(graph, schedule)
    _draw_matrix(matrix, schedule)
    errors.semilogy(*_error_curve(schedule), ".-")
    _label_error_axes(errors, "round")
    _save(figure, file, dpi)


def plot_comparison(schedules: Mapping[str, Schedule], file: Path, dpi: int = 110) -> None:
    """Save a picture of each topology's error, against the rounds and against the bytes sent."""
    figure = _figure(f"{next(iter(schedules.values())).size} ranks", (11, 4.2))
    by_rounds, by_bytes = figure.subplots(1, 2)
    for index, (name, schedule) in enumerate(schedules.items()):
        rounds, errors = _error_curve(schedule)
        sent = np.cumsum([0, *(traffic(each, 1)[0].mean() for each in schedule)])
        models = rounds // len(schedule) * sent[-1] + sent[rounds % len(schedule)]
        style = ["-", "--", ":"][index // 10 % 3] + "o"
        by_rounds.loglog(rounds[1:], errors[1:], style, markersize=2, label=name)
        by_bytes.loglog(models[1:], errors[1:], style, markersize=2)
    _label_error_axes(by_rounds, "round")
    _label_error_axes(by_bytes, "data sent by a rank, in model sizes")
    figure.legend(loc="outside right center")
    _save(figure, file, dpi)


def plot_choice(choice: Choice, file: Path, dpi: int = 110) -> None:
    """Save a picture of the links that "auto" has chosen, and of each candidate's time."""
    figure = _figure(f'"{choice.name}" for {choice.network}', (11, 4.8))
    links, times = figure.subplots(1, 2, width_ratios=(3, 2))
    _draw_used_links(links, choice)
    colors = ["C0" if name == choice.name else "C7" for name in choice.seconds]
    bars = times.barh(list(choice.seconds), list(choice.seconds.values()), color=colors)
    times.bar_label(bars, fmt="%.3g", padding=3)
    times.set(xlabel=f"predicted seconds to an error of {choice.error:g}")
    times.margins(x=0.15)
    times.invert_yaxis()
    _save(figure, file, dpi)


def _draw_used_links(axes: Any, choice: Choice) -> None:
    """Draw the ranks on a circle, site by site. A link's width shows how often it is used."""
    from matplotlib.collections import LineCollection
    from matplotlib.colors import LogNorm

    timing, schedule = Timing(choice.network, choice.model_bytes), choice.schedule
    ranks_of, hosts = choice.network.ranks_by_host(), choice.network.host_of_rank
    order = [rank for (host,) in timing.levels()[-1] for rank in ranks_of[host]]
    positions = _circle(schedule.size)[np.argsort(order)]
    uses = Counter((min(u, v), max(u, v)) for x in schedule for u, v, _ in x.edges() if u != v)
    if uses:
        lines = LineCollection(
            [positions[list(pair)] for pair in uses],
            linewidths=[0.5 + 3.5 * count / max(uses.values()) for count in uses.values()],
            array=[timing.costs[hosts[u], hosts[v]] for u, v in uses],
            norm=LogNorm(),
            cmap="coolwarm",
        )
        axes.add_collection(lines)
        axes.figure.colorbar(lines, ax=axes, shrink=0.7, label="seconds of one transfer")
    _draw_nodes(axes, schedule, positions)
    axes.set_title("the links of one period; wider ones are used more often")


def _error_curve(schedule: Schedule) -> tuple[Any, list[float]]:
    """Return a sample of round numbers, until the error is negligible, and the error at each."""
    needed = rounds_to_error(schedule, 1e-9)
    last = 100 if math.isinf(needed) else max(2, int(needed))
    points = 60 if schedule.size <= 512 or len(schedule) == 1 else 12
    samples = np.r_[0, np.geomspace(1, last, points), np.linspace(1, last, points)]
    rounds = np.unique(samples.astype(int))
    return rounds, [max(error_after(schedule, t), _MIN_ERROR) for t in rounds.tolist()]


def _label_error_axes(axes: Any, label: str) -> None:
    axes.set(xlabel=label, ylabel="error left, at worst")
    axes.grid(alpha=0.3)
    if axes.get_xscale() == "linear":
        axes.xaxis.get_major_locator().set_params(integer=True)


def _draw_graph(axes: Any, schedule: Schedule) -> None:
    """Draw the ranks on a circle, and the links of the first four rounds in different colors."""
    size, shown = schedule.size, schedule[:4]
    positions = _circle(size)
    is_small = _draw_nodes(axes, schedule, positions)
    step = max(1, sum(len(each.arrays()[0]) for each in shown) // _MAX_ARROWS)
    for t, each in enumerate(shown):
        links = {(u, v) for u, v, _ in each.edges() if u != v}
        for u, v in sorted(links)[::step]:
            if u < v or (v, u) not in links:
                style = {"arrowstyle": "-" if (v, u) in links else "-|>", "color": f"C{t}"}
                style |= {"connectionstyle": f"arc3,rad={0.09 * t}"}
                gaps = dict.fromkeys(("shrinkA", "shrinkB"), 8 if is_small else 0)
                axes.annotate(
                    "", positions[v], positions[u], arrowprops={**style, **gaps, "alpha": 0.7}
                )
        axes.plot([], [], color=f"C{t}", label=f"round {t}")
    if len(schedule) > 1:
        axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), fontsize=8, frameon=False)
    title = "links" if step == 1 else f"one in {step} links"
    if len(shown) < len(schedule):
        title += f" of {len(shown)} of the {len(schedule)} rounds"
    axes.set_title(title)


def _circle(size: int) -> Any:
    angles = np.pi / 2 - 2 * np.pi * np.arange(size) / size
    return np.c_[np.cos(angles), np.sin(angles)]


def _draw_nodes(axes: Any, schedule: Schedule, positions: Any) -> bool:
    """Draw the ranks and their labels. Return whether they are few enough to show their numbers."""
    labels = schedule.labels if schedule.size <= _MAX_LABELS else None
    is_small = schedule.size <= (24 if labels else 32)  # Labels leave less room for the circle.
    axes.scatter(*positions.T, s=230 if is_small else 6, c="white", edgecolors="black", zorder=4)
    for rank in range(schedule.size) if is_small else ():
        axes.text(*positions[rank], rank, ha="center", va="center", fontsize=8, zorder=5)
    if labels:
        _draw_labels(axes, labels, positions, 11 if is_small else 4)
    reach = 1.2 + 0.045 * min(max(map(len, labels)), _MAX_LABEL_LENGTH) if labels else 1.15
    axes.set(aspect="equal", xlim=(-reach, reach), ylim=(-reach, reach))
    axes.set_axis_off()
    return is_small


def _draw_labels(axes: Any, labels: Sequence[str], positions: Any, gap: float) -> None:
    """Write each node's name along its radius, `gap` points outside the circle."""
    for label, (x, y) in zip(labels, positions, strict=True):
        is_left = x < -1e-9
        axes.annotate(
            label if len(label) <= _MAX_LABEL_LENGTH else label[: _MAX_LABEL_LENGTH - 1] + "…",
            (x, y),
            (gap * x, gap * y),
            textcoords="offset points",
            rotation=math.degrees(math.atan2(y, x)) + (180 if is_left else 0),
            rotation_mode="anchor",
            ha="right" if is_left else "left",
            va="center",
            fontsize=6,
            parse_math=False,
        )


def _draw_matrix(axes: Any, schedule: Schedule) -> None:
    """Draw the mean matrix of a period as a heat map. With many ranks, a pixel covers several."""
    size = schedule.size
    pixels = min(size, _MAX_PIXELS)
    image = np.zeros((pixels, pixels))
    for senders, receivers, weights in (each.arrays() for each in schedule):
        np.add.at(image, (receivers * pixels // size, senders * pixels // size), weights)
    image *= pixels / size / len(schedule)
    edges = (-0.5, size - 0.5, size - 0.5, -0.5)
    shown = axes.imshow(np.ma.masked_equal(image, 0), cmap="viridis_r", vmin=0, extent=edges)
    axes.figure.colorbar(shown, ax=axes, shrink=0.85)
    title = "W" if len(schedule) == 1 else "W, the mean over a period"
    axes.set(title=title, xlabel="sender", ylabel="receiver")
    for axis in (axes.xaxis, axes.yaxis):
        axis.get_major_locator().set_params(integer=True)


def _figure(title: str, inches: tuple[float, float]) -> Any:
    from matplotlib.figure import Figure

    figure = Figure(figsize=inches, layout="constrained")
    figure.suptitle(title)
    return figure


def _save(figure: Any, file: Path, dpi: int) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(file, dpi=dpi)
