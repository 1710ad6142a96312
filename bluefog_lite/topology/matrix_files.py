"""Reads the formats that hold matrices: NumPy's and Matrix Market. Row i is what rank i takes."""

import io
import re
import warnings
from typing import Any

import numpy as np

from bluefog_lite.topology.file_graph import (
    USE_THE_LINKS,
    FileGraph,
    check_node_count,
    checked_weight,
    replaces_weights,
)
from bluefog_lite.topology.tables import split_lines

MOST_ROUNDS = 100_000
_BANNER = re.compile(
    r"%+ ?matrixmarket\s+matrix\s+(coordinate|array)\s+(real|double|integer|pattern)"
    r"\s+(general|symmetric|skew-symmetric)"
)
_INDEX = r"\d{1,18}"
_REAL = r"-?(?:\d++\.?\d*+|\.\d+)(?:e[+-]?\d+)?"


def read_npy(data: bytes) -> list[FileGraph]:
    try:
        with warnings.catch_warnings(action="ignore"):
            array = np.load(io.BytesIO(data), allow_pickle=False)
    except Exception as error:  # its header is Python, and parsing that can raise anything
        raise ValueError(f"it is damaged ({error})") from None
    return from_array(array)


def from_array(array: Any) -> list[FileGraph]:
    """Convert one matrix, or one for each round."""
    if array.ndim not in (2, 3) or array.shape[-1] != array.shape[-2] or not array.size:
        raise ValueError(f"a matrix must be square, but this has the shape {array.shape}")
    if array.dtype.kind not in "biuf":
        raise ValueError(f"a matrix must hold real numbers, not {array.dtype}")
    matrices = array.reshape(-1, *array.shape[-2:])
    check_round_count(len(matrices))
    if not (is_valid := (matrices >= 0) & np.isfinite(matrices)).all():
        first = np.unravel_index(is_valid.argmin(), matrices.shape)
        checked_weight(f"row {first[1]}, column {first[2]}", float(matrices[first]))
    return list(map(FileGraph.from_matrix, matrices))


def check_round_count(count: int) -> None:
    if count > MOST_ROUNDS:
        raise ValueError(f"it has more than {MOST_ROUNDS:,} rounds")


def read_matrix_market(text: str, rule: str | None) -> FileGraph:
    from scipy.io import mmread
    from scipy.sparse import coo_array

    clean, is_pattern = _checked_matrix_market(text)
    try:
        with warnings.catch_warnings(action="ignore"):
            matrix = coo_array(mmread(io.BytesIO(clean.encode())))
    except (ValueError, IndexError, OverflowError) as error:
        raise ValueError(f"it is not Matrix Market ({error})") from None
    edges: dict[tuple[int, int], float] = {}
    has_only_links = is_pattern or replaces_weights(rule)
    for row, column, value in zip(
        matrix.row.tolist(), matrix.col.tolist(), matrix.data.tolist(), strict=True
    ):
        if has_only_links:
            edges[column, row] = float(bool(value or edges.get((column, row))))
        elif not 0 <= value < np.inf or edges.setdefault((column, row), value) != value:
            fault = "is given twice" if 0 <= value < np.inf else f"is {value}, which is no weight"
            raise ValueError(f"row {row + 1}, column {column + 1} {fault}. {USE_THE_LINKS}")
    return FileGraph.from_edges(matrix.shape[0], [(*link, w) for link, w in edges.items() if w])


def _checked_matrix_market(text: str) -> tuple[str, bool]:
    """Return the file in the strict form, and whether it is only a pattern.

    SciPy's reader trusts its input. It reads 0,5 as 0, allocates what the header promises, and can
    crash the process on a line with a cell too many.
    """
    lines = [(at, line.strip()) for at, line in enumerate(split_lines(text.lower()), 1)]
    banner = next(filter(None, (_BANNER.fullmatch(line) for _, line in lines[:20])), None)
    if banner is None or banner.group(1, 2) == ("array", "pattern"):
        raise ValueError(
            "its first line must be like '%%MatrixMarket matrix coordinate real general', "
            "for a real, integer or pattern matrix"
        )
    layout, field, symmetry = banner.groups()
    is_sparse, is_pattern = layout == "coordinate", field == "pattern"
    rows = [(at, line) for at, line in lines if line and line[0] not in "%#"] or [(len(lines), "")]
    size, count = _matrix_market_size(*rows[0], is_sparse, symmetry)
    if count != len(rows) - 1:
        raise ValueError(
            f"line {rows[0][0]} promises {count:,} entries, but {len(rows) - 1:,} follow"
        )
    cells = {"row": f"({_INDEX})", "column": f"({_INDEX})"} if is_sparse else {}
    cells |= {} if is_pattern else {"value": rf"\+?({_REAL})"}
    pattern = re.compile(r"\s+".join(cells.values()), re.ASCII)
    clean = [
        f"%%MatrixMarket matrix {layout} {'pattern' if is_pattern else 'real'} {symmetry}",
        " ".join(rows[0][1].split()),
    ]
    for at, line in rows[1:]:
        if (entry := pattern.fullmatch(line)) is None:
            raise ValueError(f"line {at} must be '{' '.join(cells)}', but is {line[:80]!r}")
        if is_sparse and not (0 < int(entry[1]) <= size and 0 < int(entry[2]) <= size):
            raise ValueError(f"line {at}: rows and columns must count from 1 to {size}")
        clean.append(" ".join(entry.groups()))
    return "\n".join([*clean, ""]), is_pattern


def _matrix_market_size(at: int, line: str, is_sparse: bool, symmetry: str) -> tuple[int, int]:
    """Return the number of nodes and the number of entries that the size line promises."""
    names = ["rows", "columns", "entries"][: 2 + is_sparse]
    if not re.fullmatch(r"\s+".join([_INDEX] * len(names)), line, re.ASCII):
        raise ValueError(f"line {at} must be '{' '.join(names)}', but is {line[:80]!r}")
    size, columns, *entries = map(int, line.split())
    if size != columns or not size:
        raise ValueError(f"a matrix must be square, but this has the shape {(size, columns)}")
    check_node_count(size)
    below = size * (size - 1) // 2
    dense = {"general": size * size, "symmetric": below + size, "skew-symmetric": below}
    return size, entries[0] if is_sparse else dense[symmetry]
