"""Reads a matrix W from NumPy's .npy, JSON or Matrix Market. The first two may hold several."""

import io
import re
from typing import Any

import numpy as np

from bluefog_lite.topology.io import source
from bluefog_lite.topology.io.file_graph import (
    LINKS_HINT,
    FileGraph,
    checked_weight,
    replaces_weights,
)
from bluefog_lite.topology.io.table_rows import split_lines

_MTX_BANNER = re.compile(
    r"%+ ?matrixmarket\s+matrix\s+(coordinate|array)\s+(real|double|integer|pattern)"
    r"\s+(general|symmetric|skew-symmetric)"
)
_MTX_INDEX = r"(\d{1,18})"
_MTX_REAL = r"\+?(-?(?:\d++\.?\d*+|\.\d+)(?:e[+-]?\d+)?)"


def read_npy(data: bytes) -> list[FileGraph]:
    with source.library_errors("it is damaged"):
        array = np.load(io.BytesIO(data), allow_pickle=False)
    return _from_array(array)


def read_json(text: str) -> list[FileGraph]:
    if '"' in text:  # NumPy would make every entry as long as the longest string.
        raise ValueError("a JSON list must be a matrix, and hold only real numbers")
    if text.count(",") > text.count("[") ** 2:
        raise ValueError("a matrix must be square, but this has too few rows")
    rows = source.parse_json(text)
    try:
        array = np.array(rows)
    except ValueError:
        raise ValueError("its rows differ in length, or in how deeply they are nested") from None
    return _from_array(array)


def _from_array(array: Any) -> list[FileGraph]:
    """Return the graph of each round, from one matrix or a stack of matrices."""
    if array.ndim not in (2, 3) or array.shape[-1] != array.shape[-2] or not array.size:
        raise ValueError(f"a matrix must be square, but this has the shape {array.shape}")
    if array.dtype.kind not in "biuf":
        raise ValueError(f"a matrix must hold real numbers, not {array.dtype}")
    matrices = array.reshape(-1, *array.shape[-2:])
    source.check_limit(len(matrices), source.MAX_ROUNDS, "rounds")
    if not (is_valid := (matrices >= 0) & np.isfinite(matrices)).all():
        first = np.unravel_index(is_valid.argmin(), matrices.shape)
        # This raises the error that describes the first invalid entry.
        checked_weight(f"row {first[1]}, column {first[2]}", float(matrices[first]))
    return list(map(FileGraph.from_matrix, matrices))


def read_matrix_market(text: str, rule: str | None) -> FileGraph:
    from scipy.io import mmread
    from scipy.sparse import coo_array

    clean, is_pattern = _checked_matrix_market(text)
    with source.library_errors("it is not Matrix Market"):
        matrix = coo_array(mmread(io.BytesIO(clean.encode())))
    edges: dict[tuple[int, int], float] = {}
    has_only_links = is_pattern or replaces_weights(rule)
    entries = zip(matrix.row.tolist(), matrix.col.tolist(), matrix.data.tolist(), strict=True)
    for row, column, value in entries:
        if has_only_links:
            edges[column, row] = float(bool(value or edges.get((column, row))))
        elif not 0 <= value < np.inf or edges.setdefault((column, row), value) != value:
            problem = "given twice" if 0 <= value < np.inf else f"{value}, which is no weight"
            raise ValueError(f"row {row + 1}, column {column + 1} is {problem}. {LINKS_HINT}")
    return FileGraph.from_edges(matrix.shape[0], [(*link, w) for link, w in edges.items() if w])


def _checked_matrix_market(text: str) -> tuple[str, bool]:
    """Check every line. Return a clean copy of the text, and True if it has links but no values.

    SciPy's reader trusts its input. It reads 0,5 as 0, allocates what the header promises, and can
    crash the process on a line with a cell too many.
    """
    lines = [(number, line.strip()) for number, line in enumerate(split_lines(text.lower()), 1)]
    banner = next(filter(None, (_MTX_BANNER.fullmatch(line) for _, line in lines[:20])), None)
    if banner is None or banner.group(1, 2) == ("array", "pattern"):
        raise ValueError(
            "its first line must be like '%%MatrixMarket matrix coordinate real general', "
            "for a real, integer or pattern matrix"
        )
    layout, field, symmetry = banner.groups()
    is_sparse, is_pattern = layout == "coordinate", field == "pattern"
    content = [(number, line) for number, line in lines if line and line[0] not in "%#"]
    (number, size_line), *rows = content or [(len(lines), "")]
    size, count = _read_size_line(number, size_line, is_sparse, symmetry)
    if count != len(rows):
        raise ValueError(f"line {number} promises {count:,} entries, but {len(rows):,} follow")
    cells = {"row": _MTX_INDEX, "column": _MTX_INDEX} if is_sparse else {}
    if not is_pattern:
        cells["value"] = _MTX_REAL
    pattern = re.compile(r"\s+".join(cells.values()), re.ASCII)
    header = f"%%MatrixMarket matrix {layout} {'pattern' if is_pattern else 'real'} {symmetry}"
    clean = [header, " ".join(size_line.split())]
    for number, line in rows:
        if (entry := pattern.fullmatch(line)) is None:
            raise ValueError(f"line {number} must be '{' '.join(cells)}', but is {line[:80]!r}")
        if is_sparse and not (0 < int(entry[1]) <= size and 0 < int(entry[2]) <= size):
            raise ValueError(f"line {number}: rows and columns must count from 1 to {size}")
        clean.append(" ".join(entry.groups()))
    return "\n".join([*clean, ""]), is_pattern


def _read_size_line(number: int, line: str, is_sparse: bool, symmetry: str) -> tuple[int, int]:
    """Return the number of nodes and the number of entries that the size line promises."""
    names = ["rows", "columns", "entries"] if is_sparse else ["rows", "columns"]
    if not re.fullmatch(r"\s+".join([_MTX_INDEX] * len(names)), line, re.ASCII):
        raise ValueError(f"line {number} must be '{' '.join(names)}', but is {line[:80]!r}")
    size, columns, *entries = map(int, line.split())
    if size != columns or not size:
        raise ValueError(f"a matrix must be square, but this has the shape {(size, columns)}")
    source.check_limit(size, source.MAX_NODES, "nodes")
    below = size * (size - 1) // 2
    dense = {"general": size * size, "symmetric": below + size, "skew-symmetric": below}
    return size, entries[0] if is_sparse else dense[symmetry]
