"""Opens a file, decodes it, recognizes its format, and guards the libraries that parse it."""

import codecs
import contextlib
import json
import os
import re
import threading
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

MAX_BYTES = 32_000_000
MAX_LINES = 500_000
MAX_NODES = 100_000
MAX_ROUNDS = 100_000
_MAX_JSON_BRACKETS = 2_000_000  # A real graph of `MAX_BYTES` has fewer.
_MAX_MESSAGE_LENGTH = 800
# These patterns recognize a format by how it begins. Only the head of a file is searched.
HEAD_LENGTH = 65_536
_COMMENTS = r"(?:\s|(?:#|//)[^\r\n]*|/\*.*?\*/)*+"
_MATRIX_MARKET = re.compile(r"%\s?MatrixMarket\s", re.IGNORECASE)
_GML = re.compile(rf'{_COMMENTS}(?:\w++\s++(?:"[^"]*+"|[\d.]++){_COMMENTS})*+graph\s*+\[')
_DOT = re.compile(
    rf'{_COMMENTS}(?:strict\s+)?(?:di)?graph\b{_COMMENTS}(?:"[^"]*+"|[\w.]++)?{_COMMENTS}\{{',
    re.IGNORECASE | re.DOTALL,
)
_PARSE_LOCK = threading.RLock()  # Simulated ranks load concurrently, and pydot is not thread-safe.

PathLike = str | os.PathLike[str]


@contextlib.contextmanager
def reading(path: PathLike) -> Iterator[tuple[Path, bytes]]:
    """Yield a file's path and its bytes. A ValueError in the block gets the path in front."""
    file = Path(path).expanduser()
    if not file.exists():
        raise FileNotFoundError(f"there is no topology file {file}")
    try:
        if not file.is_file() or file.stat().st_size > MAX_BYTES:
            raise ValueError(f"a topology must be a file of at most {MAX_BYTES // 10**6} MB")
        if not file.stat().st_size:
            raise ValueError("it is empty, so it has no edges and no matrix")
        with _PARSE_LOCK:
            yield file, file.read_bytes()
    except ValueError as error:
        message, half = str(error), _MAX_MESSAGE_LENGTH // 2
        if len(message) > _MAX_MESSAGE_LENGTH:  # It may quote megabytes of the file.
            message = f"{message[:half]}…{message[-half:]}"
        raise ValueError(f"{file}: {message}") from None


def decode(data: bytes) -> str:
    """Return the text of a file in UTF-8, UTF-16, UTF-32 or a Western single-byte encoding."""
    from charset_normalizer import from_bytes

    data = data.removeprefix(codecs.BOM_UTF8)
    encodings = [json.detect_encoding(data).removesuffix("-sig"), "cp1252", "latin_1"]
    # Statistics misread short tables that are valid UTF-8, so the detector gets no sample for them.
    matches = from_bytes(
        data, steps=1, chunk_size=0, cp_isolation=encodings, preemptive_behaviour=False
    )
    if "\0" in (text := str(matches.best())):
        raise ValueError("it is not text. Save a spreadsheet as CSV, and extract an archive")
    return text.rstrip("\x1a")  # DOS ends a file with Ctrl-Z.


def format_of(text: str, suffix: str) -> str:
    """Return the name of a text's format, which its beginning says more surely than its suffix."""
    head = text.lstrip()[:HEAD_LENGTH]
    if head.startswith("<"):
        return "graphml"
    if head.startswith("["):
        return "json list"
    if suffix == ".json" or head.startswith("{"):
        return "node-link"
    # A table may have any suffix, and a title such as "graph [draft]", so look for a second sign.
    if (_GML.match(head) and re.search(r"node\s*\[", head)) or (suffix == ".gml" and "[" in head):
        return "gml"
    looks_like_dot = _DOT.match(head) and re.search("-[->]", text)
    if looks_like_dot or (suffix in (".dot", ".gv") and "{" in head):
        return "dot"
    return "matrix market" if _MATRIX_MARKET.search(head[:1000]) else "table"


def with_newlines(text: str) -> str:
    """Return a text whose lines all end as they do on Unix."""
    return text.replace("\r\n", "\n").replace("\r", "\n")


def check_limit(count: int, limit: int, things: str) -> None:
    if count > limit:
        raise ValueError(f"it has more than {limit:,} {things}")


@contextlib.contextmanager
def library_errors(problem: str) -> Iterator[None]:
    """Silence a parser's warnings, and report any kind of error that it raises as `problem`."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except RecursionError:
        raise ValueError(f"{problem}: its lists are nested too deeply") from None
    except Exception as error:
        raise ValueError(f"{problem} ({error})") from None


def _json_integer(digits: str) -> float:
    """Parse a JSON integer. A very long one becomes a float, as Python or NumPy would reject it."""
    return float(digits) if len(digits) > 18 else int(digits)


def parse_json(text: str, parse_int: Callable[[str], float] = _json_integer) -> Any:
    """Return the value of a JSON text, unless it is huge."""
    check_limit(text.count("[") + text.count("{"), _MAX_JSON_BRACKETS, "JSON lists and objects")
    try:
        return json.loads(text, parse_int=parse_int)
    except json.JSONDecodeError as error:
        raise ValueError(f"line {error.lineno} is not JSON: {error.msg}") from None
    except RecursionError:
        raise ValueError("its JSON lists are nested too deeply") from None
