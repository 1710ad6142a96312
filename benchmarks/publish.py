"""Runs the benchmarks, and writes their tables and plots into the docs.

A page names a benchmark's command in a comment, and gets its output up to `<!-- end -->`.
"""

import argparse
import re
import shlex
import subprocess
import sys
from pathlib import Path

import psutil
from harness import SIZES, machine
from matplotlib.figure import Figure

ROOT = Path(__file__).parents[1]
PERFORMANCE = ROOT / "docs" / "performance.md"
PAGES = [PERFORMANCE, ROOT / "benchmarks" / "README.md"]
BLOCK = re.compile(r"(<!-- python benchmarks/((\w+)\.py.*?) -->\n).*?(<!-- end -->)", re.DOTALL)
TABLE = re.compile(r"(?:^\|.*\n)+", re.MULTILINE)
ONLY_IF_NAMED = {"features", "time_to_loss", "finetune", "preemption", "returns", "unequal_hosts"}
SECONDS = {"µs": 1e-6, "ms": 1e-3, "s": 1}


def refill(page: Path, wanted: list[str]) -> None:
    for opening, command, name, _ in BLOCK.findall(page.read_text()):
        if name in wanted or not (wanted or name in ONLY_IF_NAMED):
            print(command, flush=True)
            words = [sys.executable, *shlex.split(f"benchmarks/{command}")]
            before = psutil.cpu_times()
            output = subprocess.check_output(words, cwd=ROOT, text=True)
            print(f"{output}The host took {stolen_since(before):.0%} of the busy time.")
            if f"Machine: {machine()}." not in PERFORMANCE.read_text():
                command += f"    # run on {machine()}"
            write_block(page, opening, command, output)


def stolen_since(before) -> float:
    """The share of a virtual machine's busy time that its host gave to others."""
    now = psutil.cpu_times()
    return (now.steal - before.steal) / (sum(now) - now.idle - sum(before) + before.idle)


def write_block(page: Path, opening: str, command: str, output: str) -> None:
    before, _, rest = page.read_text().partition(opening)
    tables = TABLE.sub(without_targets, output.replace(machine(), ""))
    tables = re.sub(r"\n{3,}", "\n\n", tables).strip()
    block = f"\n```sh\npython benchmarks/{command}\n```\n\n{tables}\n\n"
    page.write_text(before + opening + block + rest[rest.index("<!-- end -->") :])


def without_targets(match: re.Match) -> str:
    """The manual has the figures. Whether they meet our targets is for those who run the script."""
    head, *rows = (line[2:-2].split(" | ") for line in match[0].splitlines())
    if head[:2] == ["Case", "Target"] and head[2] == "Measured":
        return ""
    kept = [i for i, name in enumerate(head) if name != "Target" and (name or not i)]
    return "".join(f"| {' | '.join(row[i] for i in kept)} |\n" for row in [head, *rows])


def table(last_row: str) -> tuple[list[str], dict[str, list[float]]]:
    """The column heads and the rows, in seconds, of the table that ends with such a row."""
    tables = TABLE.findall("".join(page.read_text() for page in PAGES))
    cells = ([line[2:-2].split(" | ") for line in each.splitlines()] for each in tables)
    head, _, *rows = next(each for each in cells if each[-1][0] == last_row)
    times = {row[0].replace("`", ""): map(str.split, row[1:]) for row in rows}
    return head[1:], {
        name: [float(n) * SECONDS[unit] for n, unit in row] for name, row in times.items()
    }


def plot() -> None:
    figure = Figure(figsize=(11, 3.6), layout="constrained")
    left, right = figure.subplots(1, 2)
    _, rows = table("one `Tensor.copy_`")
    for name in ("gloo, own tensor", "mpi4py, chained", "x = bf.neighbor_allreduce(x)"):
        times = [seconds * 1e3 for seconds in rows[name][: len(SIZES)]]
        color = "C0" if "bf." in name else "C1" if "mpi" in name else "C7"
        left.loglog(list(SIZES.values()), times, "o-", label=name, color=color)
    copy = [seconds * 1e3 for seconds in rows["one Tensor.copy_"][: len(SIZES)]]
    left.loglog(list(SIZES.values()), copy, "k:", label="one Tensor.copy_")
    left.set_xticks(list(SIZES.values()), list(SIZES))
    left.set(title="One neighbor average, 2 ranks on one machine", ylabel="milliseconds")
    left.minorticks_off()
    left.legend(loc="upper left", fontsize="small")
    columns, rows = table("no communication")
    colors = ["C0" if name == "bluefog-lite" else "C7" for name in rows]
    bars = right.barh(list(rows), [times[-1] * 1e3 for times in rows.values()], color=colors)
    right.bar_label(bars, fmt="%.0f", padding=-26, color="white")
    right.set(title=f"One training step, {columns[-1]}", xlabel="milliseconds")
    right.invert_yaxis()
    figure.savefig(ROOT / "docs" / "images" / "speed.png", dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="of scripts; by default all but the longest")
    names = parser.parse_args().names
    known = {block[2] for page in PAGES for block in BLOCK.findall(page.read_text())}
    if unknown := set(names) - known:
        parser.error(f"no page shows {', '.join(unknown)}; choose from {', '.join(sorted(known))}")
    if not names:  # else the other tables still come from the machine that the page names
        text = re.sub(r"(?m)^Machine: .*$", f"Machine: {machine()}.", PERFORMANCE.read_text())
        PERFORMANCE.write_text(text)
    for page in PAGES:
        refill(page, names)
    plot()
