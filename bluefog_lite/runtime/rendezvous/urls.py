"""From a rendezvous URL to its board."""

from pathlib import Path
from urllib.parse import unquote

from bluefog_lite.runtime.rendezvous.boards import Board, FileBoard, host_and_port
from bluefog_lite.runtime.rendezvous.redis_board import RedisBoard
from bluefog_lite.runtime.rendezvous.torch_boards import TcpBoard


def open_board(url: str, is_host: bool = False) -> Board:
    scheme, separator, rest = url.partition("://")
    if separator and scheme == "file" and rest.startswith("/"):
        return FileBoard(Path(unquote(rest)))
    if separator and scheme in ("redis", "rediss"):
        return RedisBoard(url)
    if separator and scheme == "tcp":
        return TcpBoard(*host_and_port(url), is_host)
    raise ValueError(
        "rendezvous must be file:///shared/dir, redis://host:port or tcp://host:port"
        + (f", not {scheme}://…" if separator and scheme.isalnum() else "")
    )
