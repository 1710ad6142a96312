"""Lists, shows and compares topologies."""

import argparse
import dataclasses
import json
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from bluefog_lite import topology
from bluefog_lite.cli.arguments import BYTE_UNITS, positive
from bluefog_lite.topology import named, plots

_MOST_LABELS = 16
_TIME_UNITS = {"": 1, "s": 1, "ms": 1e-3, "us": 1e-6, "µs": 1e-6}
_RATE_UNITS = {f"{p}bit": 1000**i for i, p in enumerate(["", "k", "m", "g"])}


def _quantity(units: dict[str, Any], example: str) -> Callable[[str], float]:
    def parse(text: str) -> float:
        match = re.fullmatch(
            r"(\d*\.?\d+(?:e[+-]?\d+)?) ?(\D*?)(/s)?", text.lower().replace("bps", "bit")
        )
        if match is None or match[2] not in units:
            raise argparse.ArgumentTypeError(f"{text!r} is not like {example}")
        return float(float(match[1]) * units[match[2]])

    return parse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    commands.add_parser("list", help="the names").set_defaults(act=_list)
    show = commands.add_parser("show", help="one topology's properties")
    show.add_argument("names", nargs=1, metavar="NAME_OR_FILE")
    show.set_defaults(act=_show)
    compare = commands.add_parser("compare", help="a table and a plot of several")
    compare.add_argument("names", nargs="+", metavar="NAME_OR_FILE")
    compare.set_defaults(act=_compare)
    size = _quantity({f"{u}{b}": v for u, v in BYTE_UNITS.items() for b in ("", "b")}, "100MB")
    for command in (show, compare):
        add = command.add_argument
        add("-n", type=positive, help="ranks; a file has its own number")
        add("--weights", metavar="RULE", help="in place of its own: metropolis, uniform, …")
        way = command.add_mutually_exclusive_group().add_argument
        flag: dict[str, Any] = {"dest": "directed", "action": "store_const"}
        way("--directed", const=True, help="each line of an edge list is one direction", **flag)
        way("--undirected", const=False, help="a file's links go both ways", **flag)
        add("--seed", type=int, default=0, help="for random topologies")
        add("--error", type=float, default=1e-6, help="to count the rounds to (default: 1e-6)")
        add("--model-size", type=size, metavar="BYTES", help="without it, bytes count models")
        add("--ranks-per-machine", type=positive, default=1)
        add("--json", action="store_true", help="print JSON")
    show.add_argument("--plot", nargs="?", type=Path, const=Path("topology.png"), metavar="FILE")
    show.add_argument("--save", type=Path, metavar="FILE", help="write it as a topology file")
    default = Path("topologies.png")
    compare.add_argument(
        "--plot", nargs="?", type=Path, const=default, default=default, metavar="FILE"
    )
    compare.add_argument("--no-plot", dest="plot", action="store_const", const=None)
    add = compare.add_argument_group(
        "projection", "with --model-size, of a step's time"
    ).add_argument
    add("--compute-time", type=_quantity(_TIME_UNITS, "200ms"), metavar="TIME", help="of a step")
    add("--bandwidth", type=_quantity(_RATE_UNITS, "10Gbit"), metavar="RATE", help="of a machine")
    add("--latency", type=_quantity(_TIME_UNITS, "50us"), metavar="TIME", help="default: 0")


def run(arguments: argparse.Namespace) -> int:
    arguments.act(arguments)
    return 0


def _list(arguments: argparse.Namespace) -> None:
    for name, family in named.FAMILIES.items():
        print(f"{name + f'[:{family.parameter}]' * bool(family.parameter):<36}{family.summary}")
    print("base5, base6 and so on work too, as does the path of a file.")


def _schedules(arguments: argparse.Namespace) -> dict[str, topology.Schedule]:
    def find(name: str, n: int | None) -> topology.Schedule:
        if named.is_path(name):
            return topology.load(name, n, weights=arguments.weights, directed=arguments.directed)
        if name == "two_level" and arguments.ranks_per_machine > 1:
            name += f":{arguments.ranks_per_machine}"
        if n is None:
            topology.build(name.partition(":")[0], 1)  # a mistyped name is told first
            raise ValueError("say how many ranks, as in: -n 16")
        schedule = topology.build(name, n, arguments.seed)
        return topology.weighted(schedule, arguments.weights) if arguments.weights else schedule

    sizes = (find(name, None).size for name in arguments.names if named.is_path(name))
    n = arguments.n or next(sizes, None)
    return {name: find(name, n) for name in arguments.names}


def _facts(schedule: topology.Schedule, arguments: argparse.Namespace) -> dict[str, Any]:
    model_bytes, width = arguments.model_size or 1, arguments.ranks_per_machine
    facts = dataclasses.asdict(topology.properties(schedule, model_bytes, width, arguments.error))
    return {key: None if value == math.inf else value for key, value in facts.items()}


def _text(key: str, value: Any, arguments: argparse.Namespace) -> str:
    if key.startswith("bytes"):
        return f"{value / 1e6:,.4g} MB" if arguments.model_size else f"{value:.4g} × model"
    if key == "step_seconds":
        return f"{value * 1e3:,.0f} ms" if value > 0.1 else f"{value * 1e3:.3g} ms"
    if isinstance(value, float):
        return f"{value:.3g}"
    return (
        "never"
        if value is None
        else ("no", "yes")[value]
        if isinstance(value, bool)
        else str(value)
    )


def _title(key: str, arguments: argparse.Namespace) -> str:
    titles = {"rounds_to_error": f"rounds to {arguments.error:g}", "step_seconds": "projected step"}
    return titles.get(key, key.removeprefix("is_").replace("_", " "))


def _first_labels(labels: tuple[str, ...]) -> str:
    shown = ", ".join(f"{rank}: {label}" for rank, label in enumerate(labels[:_MOST_LABELS]))
    return shown + ", … (--json lists all)" * (len(labels) > _MOST_LABELS)


def _show(arguments: argparse.Namespace) -> None:
    ((name, schedule),) = _schedules(arguments).items()
    facts = _facts(schedule, arguments)
    if arguments.json:
        labels = {"labels": schedule.labels} if schedule.labels else {}
        print(json.dumps({"name": name, **facts, **labels}))
    else:
        print(name)
        for key, value in facts.items():
            print(f"  {_title(key, arguments):<24}{_text(key, value, arguments)}")
        if schedule.labels:
            print(f"  {'nodes by rank':<24}{_first_labels(schedule.labels)}")
    if arguments.save:
        topology.save(schedule, arguments.save)
    if arguments.plot:
        plots.plot_topology(schedule, arguments.plot)
        _tell_of_plot(arguments)


def _compare(arguments: argparse.Namespace) -> None:
    schedules, projection = _schedules(arguments), _projection(arguments)
    rows = {name: _facts(schedule, arguments) for name, schedule in schedules.items()}
    keys = ["period", "out_degree", "spectral_gap", "rounds_to_error", "bytes_per_rank"]
    keys += ["bytes_across_machines"] * (arguments.ranks_per_machine > 1)
    if projection is not None:
        keys.append("step_seconds")
        for name, schedule in schedules.items():
            rows[name]["step_seconds"] = projection.gossip(schedule)
        rows["ring allreduce"] = {"step_seconds": projection.ring_allreduce(schedule.size)}
    if arguments.json:
        print(json.dumps(rows))
    else:
        table = [["", *(_title(key, arguments) for key in keys)]]
        for name, row in rows.items():
            table.append([name, *(_text(k, row[k], arguments) if k in row else "" for k in keys)])
        first, *widths = (max(map(len, column)) + 2 for column in zip(*table, strict=True))
        for name, *cells in table:
            print(name.ljust(first) + "".join(map(str.rjust, cells, widths)))
    if arguments.plot:
        plots.plot_comparison(schedules, arguments.plot)
        _tell_of_plot(arguments)


def _projection(arguments: argparse.Namespace) -> topology.Projection | None:
    needed = (arguments.model_size, arguments.compute_time, arguments.bandwidth)
    if arguments.compute_time is None and arguments.bandwidth is None and arguments.latency is None:
        return None
    if None in needed:
        raise ValueError("a projection needs --model-size, --compute-time and --bandwidth")
    return topology.Projection(*needed, arguments.latency or 0.0, arguments.ranks_per_machine)


def _tell_of_plot(arguments: argparse.Namespace) -> None:
    if not arguments.json:
        print(f"plot: {arguments.plot.resolve()}")
