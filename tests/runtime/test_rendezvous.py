"""The rendezvous on real stores. Threads stand in for processes, unless a process must crash."""

import contextlib
import json
import os
import signal
import socketserver
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import bluefog_lite as bf
from bluefog_lite.net.memory_store import MemoryStore
from bluefog_lite.rendezvous import protocol
from bluefog_lite.rendezvous.protocol import StoreRendezvous
from bluefog_lite.rendezvous.stores import open_store
from bluefog_lite.runtime.bootstrap import make_runtime
from bluefog_lite.runtime.settings import Options
from tests.support import jobs, parts
from tests.support.counting_store import CountingStore

PASSWORD = "s3cr@t"


@pytest.fixture(scope="module")
def redis_port(tmp_path_factory):
    with parts.redis_server(tmp_path_factory.mktemp("redis"), "--requirepass", PASSWORD) as (
        port,
        _,
    ):
        yield port


@pytest.fixture(params=["file", "redis", "tcp"])
def url(request, tmp_path):
    if request.param == "redis":
        return f"redis://:s3cr%40t@127.0.0.1:{request.getfixturevalue('redis_port')}"
    if request.param == "tcp":
        return f"tcp://127.0.0.1:{parts.free_port()}"
    return f"file://{tmp_path}/a%20new/folder"


def meet(url, places, timeout=20):
    """Run a rendezvous for each (rank, size, run_id). Return the peer info or the error of each."""
    meetings = [StoreRendezvous(open_store(url, r == 0), run, r, size) for r, size, run in places]

    def attend(index):
        time.sleep(0.05 * (len(places) - index))  # rank 0 need not be the first
        try:
            return meetings[index].exchange({"host": f"host{index}"}, timeout)
        except bf.BluefogError as error:
            return error

    with ThreadPoolExecutor(len(places)) as threads:
        results = list(threads.map(attend, range(len(places))))
    for meeting in meetings:
        meeting.close()
    return results


def test_run_ids_keep_jobs_apart(url):
    results = meet(url, [(0, 2, "a"), (0, 3, "b/"), (2, 3, "b/"), (1, 2, "a"), (1, 3, "b/")])
    hosts = [[card["host"][-1] for card in cards] for cards in results]
    assert list(map("".join, hosts)) == ["03", "142", "142", "03", "142"]


@pytest.mark.parametrize(
    ("places", "text"),
    [
        ([(0, 3), (1, 3), (1, 3)], "rank 1 is taken twice"),
        ([(0, 3), (1, 2), (2, 3)], "but 2 on the ranks [1]"),
    ],
)
def test_clashes_are_named_to_all(url, places, text):
    for error in meet(url, [(*place, "clash") for place in places]):
        assert isinstance(error, bf.MismatchError) and text in str(error)


@pytest.fixture
def short_linger(monkeypatch):
    """Shorten the wait for latecomers, in tests where each rank can find the error by itself."""
    monkeypatch.setattr(protocol, "_LINGER_SECONDS", 0.3)


def test_a_clash_of_two_ranks_0_is_named_to_both(url, short_linger):
    for error in meet(url, [(0, 2, "clash")] * 2):
        assert isinstance(error, bf.MismatchError) and "rank 0 is taken twice" in str(error)


def test_a_clash_is_named_without_rank_0(tmp_path):
    for error in meet(f"file://{tmp_path}", [(1, 2, ""), (1, 2, "")], timeout=3):
        assert isinstance(error, bf.MismatchError) and "rank 1 is taken twice" in str(error)


def test_missing_ranks_are_named(url, short_linger):
    for error in meet(url, [(0, 4, "missing"), (2, 4, "missing")], timeout=1):
        assert isinstance(error, bf.StallError) and error.ranks == [1, 3]
        assert "s3cr" not in str(error)
    (error,) = meet(url, [(1, 2, "missing")], timeout=0.5)
    assert error.ranks == [0]


def stalled(store, rank, size, timeout):
    with pytest.raises(bf.StallError) as caught:
        StoreRendezvous(store, "", rank, size).exchange({}, timeout)
    return caught.value.ranks


@pytest.mark.parametrize("missing", [0, 7])
def test_the_reads_of_waiting_ranks_do_not_grow_with_their_number(missing, short_linger):
    store, size = CountingStore(), 32
    store.put("bluefog::0:deputy", "note", b'{"key": "crashed", "beat": 9, "missing": [1]}')
    with ThreadPoolExecutor(size) as threads:
        calls = [threads.submit(stalled, store, r, size, 1.5) for r in range(size) if r != missing]
    assert [call.result() for call in calls] == [[missing]] * (size - 1)
    assert store.reads < 8 * store.writes  # It would be 31 if each rank read all entries.


def test_a_rank_that_gives_up_early_learns_from_the_deputy_who_is_missing(short_linger):
    store = MemoryStore()
    with ThreadPoolExecutor(2) as threads:
        patient = [threads.submit(stalled, store, rank, 4, 1.5) for rank in (1, 2)]
        while not store.get("bluefog::0:deputy", "note"):
            time.sleep(0.01)
        assert stalled(store, 3, 4, 0.7) == [0]
    assert [call.result() for call in patient] == [[0], [0]]


def test_a_wrong_password_is_told_at_once_and_not_shown(redis_port):
    (error,) = meet(f"redis://:guessed@127.0.0.1:{redis_port}", [(1, 2, "")])
    assert "password" in str(error) and "guessed" not in str(error)


@contextlib.contextmanager
def another_program(reply):
    """The port of a server that sends `reply` and then stays silent. With None, it hangs up."""
    done = threading.Event()

    def handle(link, *_):
        if reply is not None:
            with contextlib.suppress(OSError):
                link.sendall(reply)
            done.wait(120)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), handle) as server:
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        try:
            yield server.server_address[1]
        finally:
            done.set()
            server.shutdown()


def test_another_program_on_the_port_is_an_error_at_the_timeout(monkeypatch, capfd):
    def join(port, options):
        started = time.monotonic()
        with pytest.raises(bf.BluefogError, match=f"127.0.0.1:{port}"):
            make_runtime(Options(timeout=0.3, **options))
        return time.monotonic() - started

    for name, value in {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}.items():
        monkeypatch.setenv(name, value)
    replies = [b"", None, b"SSH-2.0-OpenSSH_9.2\r\n" * 3, b":x\r\n" * 9, b"\0" * 64]
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(32) as threads:
        ports = [stack.enter_context(another_program(reply)) for reply in replies]
        monkeypatch.setenv("MASTER_PORT", str(ports[0]))
        calls = [threads.submit(join, ports[0], {})]
        for port in ports:
            tcp, redis = ({"rendezvous": f"{s}://127.0.0.1:{port}"} for s in ("tcp", "redis"))
            for options in tcp, tcp | {"rank": 1}, tcp | {"on_failure": "continue"}, redis:
                calls.append(threads.submit(join, port, options))
        assert max(call.result(60) for call in calls) < 9  # less than one wait for the network
    assert "c10d" not in capfd.readouterr().err


@pytest.mark.stress
def test_a_store_that_freezes_during_the_rendezvous():
    url = f"tcp://127.0.0.1:{parts.free_port()}"
    store = jobs.start([jobs.BIN / "bluefog", "store", url])
    try:
        assert url in store.stdout.readline()
        threading.Timer(1, os.kill, [store.pid, signal.SIGSTOP]).start()
        (error,) = meet(url, [(1, 2, "")], timeout=3)
        assert f"{url}. It cannot be reached: it does not answer" in str(error)
    finally:
        store.kill()
        jobs.finish(store)


def test_a_rendezvous_leaves_no_thread():
    meeting = StoreRendezvous(MemoryStore(), "", 0, 1)
    before = set(threading.enumerate())
    assert meeting.exchange({}, float("inf")) == [{}]
    meeting.close()
    assert set(threading.enumerate()) <= before


def test_the_tcp_store_listens_only_where_it_is_told():
    port = parts.free_port()
    store = open_store(f"tcp://127.0.0.1:{port}", is_host=True)
    store.put("topic", "key", b"note")
    listening = [c.laddr for c in psutil.net_connections() if c.status == "LISTEN"]
    store.close()
    assert [address.ip for address in listening if address.port == port] == ["127.0.0.1"]


def test_real_ranks_after_a_crashed_run_of_the_same_name(url):
    script = jobs.warm_python("""
        import os, torch, bluefog_lite as bf
        from bluefog_lite.rendezvous import protocol
        if "CRASH" in os.environ:  # with the answer still on the store
            protocol.StoreRendezvous.close = lambda self: os.kill(os.getpid(), 9)
        bf.init(timeout=60)
        print(bf.allgather(torch.tensor(bf.rank())).tolist())
    """)
    common = {"BLUEFOG_RENDEZVOUS": url, "BLUEFOG_RUN_ID": "again", "BLUEFOG_WORLD_SIZE": "2"}
    common |= {"BLUEFOG_SHARED_MEMORY": "0", "BLUEFOG_LOG_LEVEL": "trace"}
    if not url.startswith("tcp"):  # A TCP store dies with its run.
        crashed = [jobs.start(script, BLUEFOG_RANK=rank, CRASH="1", **common) for rank in "01"]
        assert -signal.SIGKILL in [jobs.finish(each).returncode for each in crashed]
        store = open_store(url)
        assert store.get("bluefog:again:0", "answer")
        stale = {"rank": 1, "size": 5, "card": {}, "beat": 3}  # A rank died while it waited.
        store.put("bluefog:again:0", "dead", json.dumps(stale).encode())
    for job in map(jobs.finish, [jobs.start(script, BLUEFOG_RANK=rank, **common) for rank in "10"]):
        assert (job.returncode, job.stdout) == (0, "[0, 1]\n"), job.stderr
        assert "rendezvous" in job.stderr and "s3cr" not in job.stderr
    if not url.startswith("tcp"):
        assert store.read_all("bluefog:again:0") == store.read_all("bluefog:again:1") == {}
