"""The stores under the conditions of a real site: a folder on NFS, and a Redis that others use."""

import contextlib
import errno
import logging
import os
import shutil
import socket
import subprocess
import time
from pathlib import Path

import pytest
import redis

import bluefog_lite as bf
from bluefog_lite.membership.log import MembershipLog, StoreError
from bluefog_lite.rendezvous.stores import open_store
from bluefog_lite.runtime.bootstrap import make_runtime
from bluefog_lite.runtime.settings import Options
from tests.support import parts


def failure(number):
    return OSError(number, os.strerror(number))


class NfsClient:
    """Stands in for one host's view of NFS. It remembers each read until the folder is listed.

    Attributes:
        errors: The numbers of the errors that the next reads raise.
        names_listed: How many names all listings have returned.
    """

    def __init__(self, monkeypatch):
        self.errors, self.names_listed, self._remembered = [], 0, {}
        self._read_bytes, self._listdir = Path.read_bytes, os.listdir
        monkeypatch.setattr(Path, "read_bytes", lambda path: self._read(path))
        monkeypatch.setattr(os, "listdir", lambda folder: list(self._list(folder)))
        monkeypatch.setattr(os, "scandir", lambda folder: contextlib.closing(self._list(folder)))

    def _read(self, path):
        if self.errors:
            raise failure(self.errors.pop())
        if path not in self._remembered:
            self._remembered[path] = self._read_bytes(path) if path.exists() else None
        if self._remembered[path] is None:
            raise failure(errno.ENOENT)
        return self._remembered[path]

    def _list(self, folder):
        def names():
            for name in self._listdir(folder):
                self.names_listed += 1
                yield name

        self._remembered.clear()
        return names()


@pytest.fixture
def folder_store(tmp_path):
    return open_store(f"file://{tmp_path}")


@pytest.fixture
def nfs(folder_store):
    with pytest.MonkeyPatch.context() as monkeypatch:
        yield NfsClient(monkeypatch)


def test_nfs_hides_neither_a_new_value_nor_a_changed_one(folder_store, nfs):
    assert folder_store.get("topic", "key") is None
    folder_store.claim("topic", "key", b"first")
    assert folder_store.get("topic", "key") == b"first"
    folder_store.put("topic", "key", b"second")
    assert folder_store.get("topic", "key") == b"second"


@pytest.mark.parametrize("number", [errno.ESTALE, errno.EIO])
def test_a_failed_read_is_never_taken_for_a_missing_value(folder_store, nfs, number):
    folder_store.put("topic", "key", b"value")
    nfs.errors = [number] * 2
    assert folder_store.get("topic", "key") == b"value"
    nfs.errors = [number] * 2
    assert folder_store.read_all("topic") == {"key": b"value"}
    nfs.errors = [number] * 100
    with pytest.raises(ConnectionError, match=os.strerror(number)):
        folder_store.get("topic", "key")


def test_polling_does_not_list_the_files_of_all_ranks_each_time(folder_store, nfs, monkeypatch):
    monkeypatch.setattr(time, "monotonic", lambda: 1.0)
    for rank in range(100):
        folder_store.put("topic", str(rank), b"entry")
    for _ in range(50):
        folder_store.get("topic", "answer")
    assert nfs.names_listed == 100


def test_a_failed_write_is_repeated_and_leaves_no_file(folder_store, tmp_path, monkeypatch):
    errors, replace = [errno.ESTALE], os.replace

    def unreliable(*paths):
        if errors:
            raise failure(errors.pop())
        replace(*paths)

    monkeypatch.setattr(os, "replace", unreliable)
    folder_store.put("topic", "key", b"value")
    errors.append(errno.EDQUOT)
    with pytest.raises(bf.BluefogError, match="quota exceeded"):
        folder_store.put("topic", "key", b"too much")
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"value"]


def test_only_a_job_that_survives_losses_needs_hard_links(tmp_path, monkeypatch):
    def link(*_):
        raise failure(errno.EPERM)

    monkeypatch.setattr(os, "link", link)
    alone = {"rendezvous": f"file://{tmp_path}", "rank": 0, "world_size": 2, "timeout": 0.05}
    with pytest.raises(bf.BluefogError, match="has no hard links"):
        make_runtime(Options(on_failure="continue", **alone))
    assert not list(tmp_path.iterdir())
    with pytest.raises(bf.StallError, match=r"ranks \[1\] of 2 have not come"):
        make_runtime(Options(**alone))


@pytest.fixture
def server(tmp_path):
    """The URL of a new Redis server, and a client of it."""
    with parts.redis_server(tmp_path) as (port, _), redis.Redis("127.0.0.1", port) as client:
        yield f"redis://127.0.0.1:{port}", client


def fill_as_a_cache(client, policy):
    limit = client.info("memory")["used_memory"] + 2_000_000
    client.config_set("maxmemory", limit, "maxmemory-policy", policy)
    for number in range(300):
        client.set(f"cached:{number}", bytes(30_000), ex=7200)
    assert client.info("stats")["evicted_keys"] > 100


@pytest.mark.parametrize("policy", ["volatile-lru", "volatile-ttl"])
def test_a_full_redis_keeps_the_membership_log(server, policy):
    url, client = server
    log = MembershipLog(open_store(url), "job", b"secret")
    log.claim(0, {"start": 2})
    log.write_record({"size": 2})
    fill_as_a_cache(client, policy)
    assert (log.read(0), log.read_record()) == ({"start": 2}, {"size": 2})
    assert {client.ttl(key) for key in client.keys("bluefog:*")} == {-1}


def test_a_redis_that_may_evict_any_key_is_named(server, caplog):
    url, client = server
    fill_as_a_cache(client, "allkeys-lru")
    options = Options(rendezvous=url, rank=0, world_size=2, on_failure="continue", timeout=0.05)
    with caplog.at_level(logging.WARNING), pytest.raises(bf.StallError):
        make_runtime(options)
    assert "maxmemory-policy from allkeys-lru" in caplog.text
    with pytest.raises(StoreError, match="eviction"):
        MembershipLog(open_store(url), "evicted").claim(1, {"end": 1})


def test_only_what_a_job_has_abandoned_expires(server, monkeypatch):
    url, client = server
    early, late, two_hours_later = open_store(url), open_store(url), time.time() + 7200
    for topic in ("crashed", "suspended"):
        early.put(topic, "key", b"value")
    monkeypatch.setattr(time, "time", lambda: two_hours_later)
    late.put("running", "key", b"value")
    early.put("suspended", "key", b"value")
    assert client.ttl("crashed") > 0 and client.ttl("suspended") == client.ttl("running") == -1
    for topic in ("suspended", "running"):
        late.delete(topic, "key")
    assert client.keys() == [b"crashed"]


def test_a_failover_leads_to_the_new_primary(server, tmp_path, monkeypatch):
    """The server's address moves, as a name in DNS does, while the old connections stay open."""
    url, old = server
    writer, reader = open_store(url), open_store(url)
    writer.put("topic", "key", b"old")
    assert reader.get("topic", "key") == b"old"
    with parts.redis_server(tmp_path) as (port, _):
        old.replicaof("127.0.0.1", port)  # It stays out of date for the next five seconds.
        with pytest.raises(ConnectionError, match="read-only replica"):
            open_store(url).put("topic", "key", b"refused")
        resolve = socket.getaddrinfo
        monkeypatch.setattr(socket, "getaddrinfo", lambda host, _, *how: resolve(host, port, *how))
        writer.put("topic", "key", b"new")
        assert reader.get("topic", "key") == b"new"


def test_a_replica_that_stays_one_is_an_error(server, tmp_path, monkeypatch):
    url, client = server
    monkeypatch.setattr("bluefog_lite.rendezvous.redis_store._FAILOVER_SECONDS", 0)
    with parts.redis_server(tmp_path) as (port, _):
        client.replicaof("127.0.0.1", port)
        with pytest.raises(bf.BluefogError, match="give the address of the primary"):
            open_store(url).get("topic", "key")


def test_the_name_in_a_certificate_is_checked(tmp_path, monkeypatch):
    parts.require(not shutil.which("openssl") and "openssl is not installed")
    make = "openssl req -x509 -newkey ed25519 -nodes -keyout key.pem -out cert.pem -subj /CN=store"
    make += " -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(make.split(), cwd=tmp_path, check=True, capture_output=True, timeout=20)
    initialize = redis.SSLConnection.__init__

    def as_in_redis_py_5(self, ssl_check_hostname=False, **options):
        initialize(self, ssl_check_hostname=ssl_check_hostname, **options)

    monkeypatch.setattr(redis.SSLConnection, "__init__", as_in_redis_py_5)
    port = parts.free_port()
    flags = f"--tls-port {port} --tls-cert-file cert.pem --tls-key-file key.pem"
    rest = f"{port}?ssl_ca_certs={tmp_path}/cert.pem"
    with parts.redis_server(tmp_path, *flags.split(), "--tls-auth-clients", "no"):
        open_store(f"rediss://127.0.0.1:{rest}").put("topic", "key", b"value")
        with pytest.raises(bf.BluefogError, match=r"certificate .* not valid for 'localhost'"):
            open_store(f"rediss://localhost:{rest}").get("topic", "key")
        for choice in ("ssl_check_hostname=false", "ssl_cert_reqs=none"):
            assert open_store(f"rediss://localhost:{rest}&{choice}").get("topic", "key") == b"value"
