"""From a rendezvous URL to its board."""

from pathlib import Path
from urllib.parse import unquote

from bluefog_lite.rendezvous.redis_store import RedisStore
from bluefog_lite.rendezvous.stores import FileStore, Store, host_and_port
from bluefog_lite.rendezvous.torch_stores import TcpStore


def open_store(url: str, is_host: bool = False) -> Store:
    scheme, separator, rest = url.partition("://")
    if separator and scheme == "file" and rest.startswith("/"):
        return FileStore(Path(unquote(rest)))
    if separator and scheme in ("redis", "rediss"):
        return RedisStore(url)
    if separator and scheme == "tcp":
        return TcpStore(*host_and_port(url), is_host)
    raise ValueError(
        "rendezvous must be file:///shared/dir, redis://host:port or tcp://host:port"
        + (f", not {scheme}://…" if separator and scheme.isalnum() else "")
    )
