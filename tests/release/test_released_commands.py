"""`bfrun` and `bluefog` still take every subcommand and flag of the release."""

import json
import os
import shlex
import signal
import socket
import sys
import tempfile
import threading
import time
from functools import partial
from pathlib import Path

import pytest
import torch

import bluefog_lite as bf
from tests.release import interface
from tests.release.stored import RECORD

JOINING = "--rendezvous file://{folder}/store --rank {rank} --world-size 2 --run-id a"
# Each line comes with the files that it must write.
WRITING = {
    "bluefog topology show ring -n 2 --save a.json": ["a.json"],
    "bluefog topology compare ring -n 2 --no-plot": [],
}
JOB = "bfrun -np 2 --backend gloo --timeline-filename trace --tag-output env"
STORE = "bluefog store tcp://127.0.0.1:{port}"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def words(line, **fields):
    return [word.format(folder=Path.cwd(), **fields) for word in shlex.split(line)]


def command(line):
    """In a process of its own, return the exit code, and all that it and its children print."""
    with tempfile.TemporaryFile("w+") as output:
        for stream in (1, 2):
            os.dup2(output.fileno(), stream)
        code = interface.run_command(words(line, rank=os.environ.get("TEST_RANK")))
        sys.stdout.flush()
        output.seek(0)
        return code, output.read()


def succeed(processes, line, ranks=1):
    places = [{"TEST_RANK": rank} for rank in range(ranks)]
    outcomes = processes.run(partial(command, line), *places)
    assert all(isinstance(each, tuple) and each[0] == 0 for each in outcomes), outcomes
    return outcomes[0][1]


def test_flags_keep_their_choices_and_no_more_are_required():
    today = interface.commands()
    for name, flags in RECORD["commands"].items():
        assert set(flags) - set(today[name]) == set(), name
        for flag, facts in flags.items():
            choices = today[name][flag]["choices"]
            assert not choices or set(facts["choices"]) <= set(choices), f"{name} {flag}"
        required = [flag for flag, facts in today[name].items() if facts["required"]]
        assert all(flags.get(flag, {}).get("required") for flag in required), name


@pytest.mark.parametrize("line", RECORD["documented"]["lines"])
def test_a_line_of_the_manual_is_accepted(line):
    name, *arguments = shlex.split(line, comments=True)
    interface.parser_of(name).parse_args(arguments)


@pytest.mark.parametrize("line", WRITING)
def test_a_command_writes(line, tmp_path):
    assert interface.run_command(words(line)) == 0
    assert {file.name for file in tmp_path.iterdir() if file.stat().st_size} == set(WRITING[line])


def test_timelines_are_merged(tmp_path, monkeypatch):
    monkeypatch.setenv("BLUEFOG_TIMELINE", "rank")
    bf.simulate(lambda: bf.neighbor_allreduce(torch.ones(1)), 2)
    assert interface.run_command(words("bluefog timeline rank0.json rank1.json -o all.json")) == 0
    assert {event["pid"] for event in json.loads((tmp_path / "all.json").read_text())} == {0, 1}


def test_bfrun_sets_the_variables_that_scripts_read(processes, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    lines = succeed(processes, JOB).splitlines()
    for rank in range(2):
        tag = f"[{rank}] "
        own = dict(each.removeprefix(tag).partition("=")[::2] for each in lines if tag in each)
        released = {"RANK": str(rank), "PMI_RANK": str(rank), "BLUEFOG_TIMELINE": "trace"}
        released |= {"WORLD_SIZE": "2", "PMI_SIZE": "2"}
        assert {name: own.get(name) for name in released} == released
        assert int(own["MASTER_PORT"]) > 0
        assert int(own["OMP_NUM_THREADS"]) >= 1


def test_bench_joins_a_job(processes, tmp_path):
    succeed(processes, f"bluefog bench --sizes 4 --repeats 1 {JOINING} --json a.json", ranks=2)
    assert json.loads((tmp_path / "a.json").read_text())


def serve_until_a_client_connects():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def connect_and_interrupt():
        while str(port) not in Path("store.log").read_text():  # It prints its address when ready.
            time.sleep(0.02)
        with socket.socket() as client:
            if client.connect_ex(("127.0.0.1", port)) == 0:
                has_connected.set()
        while True:  # A signal could arrive just before the store starts to wait for one.
            signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)
            time.sleep(5)

    has_connected = threading.Event()
    with open("store.log", "w") as log:
        os.dup2(log.fileno(), 1)
    threading.Thread(target=connect_and_interrupt, daemon=True).start()
    return interface.run_command(words(STORE, port=port)), has_connected.is_set()


def test_the_store_serves_until_it_is_stopped(processes):
    assert processes.run(serve_until_a_client_connects, {}) == [(0, True)]
