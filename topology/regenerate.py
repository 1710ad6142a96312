"""Writes this folder's README, pictures and sample files again: `make catalogue`."""

import sys
from pathlib import Path

import networkx as nx

from bluefog_lite import topology
from bluefog_lite.topology import named, plots

SIZES, PICTURED = (8, 17, 64), 12
FAMILIES = {name: family for name, family in named.FAMILIES.items() if name != "expo2"}
PROJECTED = ("base2", "one_peer_exponential", "ring", "exponential")
PROJECTION = topology.Projection(model_bytes=100e6, compute=0.1, bandwidth=10e9, latency=50e-6)

HEAD = """# The catalogue of topologies

`make catalogue` writes this folder. [The manual](../docs/topologies.md) has the definitions.

## Which one

| If | Take |
| --- | --- |
| you have no reason for another | `base2`: one peer a round, and the exact mean after each period |
| the link has room for more | `base3` or `base4`: fewer rounds to the mean |
| the graph must stay fixed | `exponential`; or `hypercube` or `random_regular` if it must be symmetric too |
| only near neighbors can talk | `torus` or `mesh`, rather than `ring` |
| several ranks share a machine | `base2` with `hierarchical=True`, which sends less than `two_level` |
| you study a given network | its file, or `geometric` and `erdos_renyi` as models of one |

`ring`, `directed_ring` and `star` are for study: they need hundreds or thousands of rounds on 64 ranks.
"""
TABLE = """
## Degree, gap and rounds

Each cell has the largest out-degree in a round, the spectral gap per round, and the rounds that bring the
error to 10⁻⁶ at worst. Random topologies have the seed 0. 17 is a prime, so its `mesh` is a line.
"""
PROJECTIONS = """
## Projected step times

**These are projections, not measurements**, of [a model](../docs/topologies.md#comparing-topologies) with 100 MB of
parameters, 100 ms of computation, one rank on each machine, and links of 10 Gbit/s and 50 µs.
"""
SAMPLES = """
## Sample files

`ring.*` are one ring of 6 in each format that `save` writes. `ring_links.txt` has only its links, and `base2.json` is a schedule.
Try `bluefog topology show topology/samples/ring.csv --plot`.
"""


def table(head: list[str], rows: list[list[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in [head, ["---"] * len(head), *rows])


def cell(name: str, size: int) -> str:
    facts = topology.properties(topology.build(name, size))
    return f"{facts.out_degree} · {facts.spectral_gap:.2g} · {facts.rounds_to_error:,}"


def readme() -> str:
    rows = [[f"[`{name}`](#{name})", *(cell(name, size) for size in SIZES)] for name in FAMILIES]
    text = HEAD + TABLE + "\n" + table(["", *(f"{size} ranks" for size in SIZES)], rows)
    text += "\n![Error against rounds and bytes](images/comparison.png)\n"
    sizes = [2**power for power in range(3, 11)]
    times = {
        f"`{name}`": [PROJECTION.gossip(topology.build(name, n)) for n in sizes]
        for name in PROJECTED
    }
    times["ring allreduce"] = list(map(PROJECTION.ring_allreduce, sizes))
    rows = [[name, *(f"{each * 1e3:.0f} ms" for each in row)] for name, row in times.items()]
    text += PROJECTIONS + "\n" + table(["Ranks", *(f"{size:,}" for size in sizes)], rows)
    text += SAMPLES + "\n## Pictures\n"
    for name, family in FAMILIES.items():
        summary = f"{family.summary[0].upper()}{family.summary[1:]}."
        text += f"\n### {name}\n\n{summary}\n\n![{name}](images/{name}.png)\n"
    return text


def write_samples(folder: Path) -> None:
    for suffix in ("csv", "txt", "npy", "edges", "graphml", "json"):
        topology.save(topology.build("ring", 6), folder / f"ring.{suffix}")
    links = "".join(f"{u} {v}\n" for u, v in nx.cycle_graph(6).edges)
    (folder / "ring_links.txt").write_text("# undirected\n" + links)
    topology.save(topology.build("base2", 6), folder / "base2.json")


def main(folder: Path) -> None:
    write_samples(folder / "samples")
    (folder / "README.md").write_text(readme())
    for name in FAMILIES:
        plots.plot_topology(
            topology.build(name, PICTURED), folder / "images" / f"{name}.png", dpi=72
        )
    compared = (
        "base2",
        "base4",
        "exponential",
        "one_peer_exponential",
        "random_matching",
        "torus",
        "ring",
    )
    schedules = {name: topology.build(name, 60) for name in compared}
    plots.plot_comparison(schedules, folder / "images" / "comparison.png", dpi=80)


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent)
