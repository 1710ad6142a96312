"""Lists, shows and compares topologies, and chooses one for a network.

Only `measure` needs a job. The other commands analyze graphs and files.
"""

import argparse
import dataclasses
import json
import math
import re
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import bluefog_lite as bf
from bluefog_lite import topology
from bluefog_lite.cli.arguments import BYTE_UNITS, add_init_arguments, init_options, positive_int
from bluefog_lite.topology import named, plots
from bluefog_lite.topology.choice import DEFAULT_MODEL_BYTES

_MAX_LABELS = 16
_TIME_UNITS = {"": 1, "s": 1, "ms": 1e-3, "us": 1e-6, "µs": 1e-6}
_RATE_UNITS = {"bit": 1, "kbit": 10**3, "mbit": 10**6, "gbit": 10**9}
_SIZE_UNITS = BYTE_UNITS | {f"{prefix}b": factor for prefix, factor in BYTE_UNITS.items()}
_COLUMNS = {
    "source": "one end of each link",
    "target": "the other end",
    "bandwidth": "the bandwidth",
    "latency": "the one-way latency",
    "rtt": "the time of a round trip",
}


def _unit_parser(units: dict[str, Any], example: str) -> Callable[[str], float]:
    """Return an argparse type for a number with a unit. `units` holds the factor of each unit."""

    def parse(text: str) -> float:
        normalized = text.lower().replace("bps", "bit")
        match = re.fullmatch(r"(\d*\.?\d+(?:e[+-]?\d+)?) ?(\D*?)(/s)?", normalized)
        if match is None or match[2] not in units:
            raise argparse.ArgumentTypeError(f"{text!r} is not like {example}")
        return float(float(match[1]) * units[match[2]])

    return parse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    commands.add_parser("list", help="list the built-in topologies").set_defaults(action=_list)
    show = commands.add_parser("show", help="print the properties of one topology")
    show.add_argument("names", nargs=1, metavar="NAME_OR_FILE")
    show.set_defaults(action=_show)
    compare = commands.add_parser("compare", help="compare topologies in a table and a plot")
    compare.add_argument("names", nargs="+", metavar="NAME_OR_FILE")
    compare.set_defaults(action=_compare)
    size = _unit_parser(_SIZE_UNITS, "100MB")
    _add_network_commands(commands, size)
    for command in (show, compare):
        add = command.add_argument
        add("-n", type=positive_int, help="the number of ranks; optional for a file")
        add("--weights", metavar="RULE", help="replace the weights: metropolis, uniform, …")
        one_of = command.add_mutually_exclusive_group().add_argument
        flag: dict[str, Any] = {"dest": "directed", "action": "store_const"}
        one_of("--directed", const=True, help="each line of an edge list is one direction", **flag)
        one_of("--undirected", const=False, help="a file's links go both ways", **flag)
        add("--seed", type=int, default=0, help="the seed for random topologies")
        add("--error", type=float, default=1e-6, help="the target error (default: 1e-6)")
        add("--model-size", type=size, metavar="BYTES", help="the size of the model, as in 100MB")
        add("--ranks-per-machine", type=positive_int, default=1)
        add("--json", action="store_true", help="print JSON")
    show.add_argument("--plot", nargs="?", type=Path, const=Path("topology.png"), metavar="FILE")
    show.add_argument("--save", type=Path, metavar="FILE", help="write it as a topology file")
    plot = Path("topologies.png")
    compare.add_argument("--plot", nargs="?", type=Path, const=plot, default=plot, metavar="FILE")
    compare.add_argument("--no-plot", dest="plot", action="store_const", const=None)
    group = compare.add_argument_group("projection", "estimates step times; needs --model-size")
    add = group.add_argument
    duration, rate = _unit_parser(_TIME_UNITS, "200ms"), _unit_parser(_RATE_UNITS, "10Gbit")
    add("--compute-time", type=duration, metavar="TIME", help="the computation time of one step")
    add("--bandwidth", type=rate, metavar="RATE", help="the bandwidth of each machine's link")
    add("--latency", type=_unit_parser(_TIME_UNITS, "50us"), metavar="TIME", help="default: 0")


def _add_network_commands(commands: Any, size: Callable[[str], float]) -> None:
    measure = commands.add_parser("measure", help="under a launcher: time the links, and save them")
    measure.add_argument("file", nargs="?", type=Path, default=Path("links.json"), metavar="FILE")
    add_init_arguments(measure)
    measure.set_defaults(action=_measure)
    choose = commands.add_parser("choose", help="find the fastest topology for a network")
    choose.set_defaults(action=_choose)
    add = choose.add_argument
    add("file", metavar="FILE", help="saved measurements, or links with capacities or delays")
    sizes: dict[str, Any] = {"type": size, "default": DEFAULT_MODEL_BYTES, "metavar": "BYTES"}
    add("--model-size", help="the size of one message (default: 10MB)", **sizes)
    add("--error", type=float, default=1e-3, help="the target error (default: 1e-3)")
    add("--fixed", action="store_true", help="use the same graph in every round")
    add("--save", type=Path, metavar="FILE", help="write the choice as a topology file")
    add("--json", action="store_true", help="print JSON")
    plot = Path("choice.png")
    add("--plot", nargs="?", type=Path, const=plot, default=plot, metavar="FILE")
    add("--no-plot", dest="plot", action="store_const", const=None)
    add = choose.add_argument_group("reading", "for unusual names and missing units").add_argument
    for name, content in _COLUMNS.items():
        add(f"--{name}-column", dest=name, metavar="NAME", help=f"the column that holds {content}")
    add("--bandwidth-unit", metavar="UNIT", help="the unit of the bandwidths, as in bit/s")
    add("--latency-unit", metavar="UNIT", help="the unit of the latencies or round trips, as in us")


def run(arguments: argparse.Namespace) -> int:
    arguments.action(arguments)
    return 0


def _list(arguments: argparse.Namespace) -> None:
    """Print the name and the summary of each built-in topology."""
    for name, family in named.FAMILIES.items():
        usage = f"{name}[:{family.parameter}]" if family.parameter else name
        print(f"{usage:<36}{family.summary}")
    print("base5, base6 and so on work too, as does the path of a file.")
    print("In a job, auto measures the links and chooses. Without one, see the command choose.")


def _measure(arguments: argparse.Namespace) -> None:
    """Time the links of the job that this process is a rank of. Rank 0 saves the result."""
    bf.init(**init_options(arguments))
    network = bf.measure_links()
    if bf.rank() == 0:
        network.save(arguments.file)
        print(f"{network}\nsaved: {arguments.file.resolve()}")
        if len(network.hosts) == 1:
            print("One host has no links. Start this command on two or more hosts.")


def _choose(arguments: argparse.Namespace) -> None:
    """Print which topology suits a network and why, and save or plot it if asked."""
    given = {x: getattr(arguments, x) for x in (*_COLUMNS, "bandwidth_unit", "latency_unit")}
    with warnings.catch_warnings(record=True, action="always") as assumptions:
        network = topology.load_network(arguments.file, **given)
    for each in assumptions:
        print(f"bluefog: {each.message}", file=sys.stderr)
    options = {"error": arguments.error, "fixed": arguments.fixed}
    choice = topology.choose(network, arguments.model_size, **options)
    fields = {"name": choice.name, "seconds": choice.seconds, "labels": choice.schedule.labels}
    print(json.dumps(fields) if arguments.json else choice)
    if arguments.save:
        topology.save(choice.schedule, arguments.save)
        if not arguments.json:
            print(f"saved: {arguments.save.resolve()}")
    if arguments.plot:
        plots.plot_choice(choice, arguments.plot)
        _print_plot_path(arguments)


def _schedules(arguments: argparse.Namespace) -> dict[str, topology.Schedule]:
    """Build or load each topology on the command line. Without -n, the first file sets the size."""

    def find(name: str, n: int | None) -> topology.Schedule:
        if named.is_path(name):
            return topology.load(name, n, weights=arguments.weights, directed=arguments.directed)
        if name == "two_level" and arguments.ranks_per_machine > 1:
            name += f":{arguments.ranks_per_machine}"
        if n is None:
            topology.build(name.partition(":")[0], 1)  # Report a mistyped name first.
            raise ValueError("say how many ranks, as in: -n 16")
        schedule = topology.build(name, n, arguments.seed)
        return topology.weighted(schedule, arguments.weights) if arguments.weights else schedule

    sizes = (find(name, None).size for name in arguments.names if named.is_path(name))
    n = arguments.n or next(sizes, None)
    return {name: find(name, n) for name in arguments.names}


def _properties(schedule: topology.Schedule, arguments: argparse.Namespace) -> dict[str, Any]:
    """Return `topology.properties` as a dict, with None for infinity, which JSON cannot hold."""
    options = arguments.model_size or 1, arguments.ranks_per_machine, arguments.error
    properties = dataclasses.asdict(topology.properties(schedule, *options))
    return {key: None if value == math.inf else value for key, value in properties.items()}


def _format_value(key: str, value: Any, arguments: argparse.Namespace) -> str:
    """Return the value of the property `key` as text, with its unit."""
    if key.startswith("bytes"):
        return f"{value / 1e6:,.4g} MB" if arguments.model_size else f"{value:.4g} × model"
    if key == "step_seconds":
        return f"{value * 1e3:,.0f} ms" if value > 0.1 else f"{value * 1e3:.3g} ms"
    if isinstance(value, float):
        return f"{value:.3g}"
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "never" if value is None else str(value)


def _format_key(key: str, arguments: argparse.Namespace) -> str:
    """Return the heading under which a property is printed."""
    titles = {"rounds_to_error": f"rounds to {arguments.error:g}", "step_seconds": "projected step"}
    return titles.get(key, key.removeprefix("is_").replace("_", " "))


def _format_labels(labels: tuple[str, ...]) -> str:
    """Return the names of the first few nodes, each with its rank."""
    shown = ", ".join(f"{rank}: {label}" for rank, label in enumerate(labels[:_MAX_LABELS]))
    return f"{shown}, … (--json lists all)" if len(labels) > _MAX_LABELS else shown


def _show(arguments: argparse.Namespace) -> None:
    """Print the properties of one topology, and save or plot it if asked."""
    ((name, schedule),) = _schedules(arguments).items()
    properties = _properties(schedule, arguments)
    if arguments.json:
        labels = {"labels": schedule.labels} if schedule.labels else {}
        print(json.dumps({"name": name, **properties, **labels}))
    else:
        print(name)
        for key, value in properties.items():
            print(f"  {_format_key(key, arguments):<24}{_format_value(key, value, arguments)}")
        if schedule.labels:
            print(f"  {'nodes by rank':<24}{_format_labels(schedule.labels)}")
    if arguments.save:
        topology.save(schedule, arguments.save)
    if arguments.plot:
        plots.plot_topology(schedule, arguments.plot)
        _print_plot_path(arguments)


def _compare(arguments: argparse.Namespace) -> None:
    """Print a table with a row for each topology, and plot how fast each reaches the mean."""
    schedules, projection = _schedules(arguments), _projection(arguments)
    rows = {name: _properties(schedule, arguments) for name, schedule in schedules.items()}
    keys = ["period", "out_degree", "spectral_gap", "rounds_to_error", "bytes_per_rank"]
    if arguments.ranks_per_machine > 1:
        keys.append("bytes_across_machines")
    if projection is not None:
        keys.append("step_seconds")
        for name, schedule in schedules.items():
            rows[name]["step_seconds"] = projection.gossip(schedule)
        rows["ring allreduce"] = {"step_seconds": projection.ring_allreduce(schedule.size)}
    if arguments.json:
        print(json.dumps(rows))
    else:
        table = [["", *(_format_key(key, arguments) for key in keys)]]
        for name, row in rows.items():
            cells = [_format_value(key, row[key], arguments) if key in row else "" for key in keys]
            table.append([name, *cells])
        first, *widths = (max(map(len, column)) + 2 for column in zip(*table, strict=True))
        for name, *cells in table:
            print(name.ljust(first) + "".join(map(str.rjust, cells, widths)))
    if arguments.plot:
        plots.plot_comparison(schedules, arguments.plot)
        _print_plot_path(arguments)


def _projection(arguments: argparse.Namespace) -> topology.Projection | None:
    """Return the model that estimates a step's time, or None if no flag asks for an estimate."""
    needed = (arguments.model_size, arguments.compute_time, arguments.bandwidth)
    if arguments.compute_time is None and arguments.bandwidth is None and arguments.latency is None:
        return None
    if None in needed:
        raise ValueError("a projection needs --model-size, --compute-time and --bandwidth")
    return topology.Projection(*needed, arguments.latency or 0.0, arguments.ranks_per_machine)


def _print_plot_path(arguments: argparse.Namespace) -> None:
    if not arguments.json:
        print(f"plot: {arguments.plot.resolve()}")
