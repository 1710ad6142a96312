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
WIRING = "--backend gloo --transport tcp --interface lo"
QUICK_BENCH = "bluefog bench --sizes 4 --repeats 1"

# Each line comes with words that it must print.
PRINTING = {
    "bfrun -np 3 -H 127.0.0.2:2,127.0.0.3:1 -p 2201 --prefix {folder} --backend mpi"
    " --on-failure stop --extra-mpi-flags -an-extra --use-infiniband --dry-run a-program": [
        *("{folder}/bin/mpiexec", "127.0.0.2", "127.0.0.3", "2201", "-an-extra", "ibverbs"),
        "a-program",
    ],
    "bfrun --num-proc 2 --hosts 127.0.0.2:2 --ssh-port 2202 --prefix {folder} --backend auto"
    " --dry-run -- a-program --its-flag": ["127.0.0.2", "2202", "--its-flag"],
    "bfrun -np 2 -hostfile hosts --prefix {folder} --dry-run a-program": ["127.0.0.4"],
    "bfrun -np 2 --hostfile hosts --prefix {folder} --dry-run a-program": ["127.0.0.4"],
    **{
        f"{command} {flag}": [bf.__version__]
        for command in ("bfrun", "bluefog")
        for flag in ("-v", "--version")
    },
    **{
        f"{command} {flag}": ["usage", command]
        for command in RECORD["commands"]
        for flag in ("-h", "--help")
    },
    "bluefog topology list": [name for name in RECORD["topologies"] if name.isalpha()],
}
# Each line comes with the files that it must write.
WRITING = {
    "bluefog topology show ring -n 2 --plot a.svg --save a.json": ["a.svg", "a.json"],
    "bluefog topology compare ring -n 2 --plot a.svg": ["a.svg"],
    "bluefog topology compare ring -n 2 --no-plot": [],
}
SEEDED = [
    "bluefog topology show erdos_renyi -n 12 --json --seed",
    "bluefog topology compare erdos_renyi -n 12 --json --no-plot --seed",
]
MERGES = {
    "bluefog timeline rank0.json rank1.json": "merged_timeline.json",
    "bluefog timeline rank0.json rank1.json -o a.json": "a.json",
    "bluefog timeline rank0.json rank1.json --output b.json": "b.json",
}
# These depend on the hardware, so they may also fail, but not as a usage error with its code 2.
HARDWARE = [
    "bluefog doctor --backend mpi --transport ibverbs",
    "bluefog doctor --backend auto --transport auto",
    f"{QUICK_BENCH} --backend mpi --transport ibverbs",
    f"{QUICK_BENCH} --device cuda --gpus 0 --num-gpus 1 --gpu-direct",
]
JOB = (
    "bfrun -np 2 --backend gloo --on-failure continue --failure-timeout 7 --min-ranks 2"
    " --network-interface lo --timeline-filename trace --tag-output --verbose env"
)
DOCTOR = f"bluefog doctor {JOINING} {WIRING}"
BENCH = (
    f"{QUICK_BENCH} {JOINING} {WIRING} --op allreduce neighbor hierarchical --topology ring"
    " --algorithm auto halving_doubling ring native --device cpu --json a.json"
)
BENCH_ALONE = "bluefog bench --repeats 1 --backend auto --transport auto --json --plot"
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


def test_the_lines_here_use_every_flag_and_choice():
    lines = [*PRINTING, *WRITING, *SEEDED, *MERGES, *HARDWARE, *RECORD["reports"]]
    lines += [JOB, DOCTOR, BENCH, BENCH_ALONE, STORE]
    for name, flags in RECORD["commands"].items():
        used, flag = set(), None
        for word in " ".join(line for line in lines if line.startswith(name)).split():
            flag = word if word.startswith("-") else flag
            used |= {flag, (flag, word)}
        choices = {(flag, choice) for flag, facts in flags.items() for choice in facts["choices"]}
        assert {*flags, *choices} - used == set(), name


def test_flags_keep_their_defaults_and_no_more_are_required():
    today = interface.commands()
    for name, flags in RECORD["commands"].items():
        for flag, facts in flags.items():
            for key in facts.keys() & {"default", "without a value"}:
                assert today[name][flag].get(key) == facts[key], f"{name} {flag}"
        required = [flag for flag, facts in today[name].items() if facts["required"]]
        assert all(flags.get(flag, {}).get("required") for flag in required), name


@pytest.mark.timeout(60)
@pytest.mark.parametrize("line", PRINTING)
def test_a_command_prints(line, tmp_path, capsys):
    (tmp_path / "hosts").write_text("127.0.0.4 slots=2\n")
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "mpiexec").write_text("#!/bin/sh\necho HYDRA build details\n")
    (tmp_path / "bin" / "mpiexec").chmod(0o755)
    assert interface.run_command(words(line)) == 0
    output = capsys.readouterr().out
    assert [word for word in PRINTING[line] if word.format(folder=tmp_path) not in output] == []


@pytest.mark.parametrize("line", WRITING)
def test_a_command_writes(line, tmp_path):
    assert interface.run_command(words(line)) == 0
    assert {file.name for file in tmp_path.iterdir() if file.stat().st_size} == set(WRITING[line])


@pytest.mark.parametrize("line", RECORD["reports"])
def test_a_report_has_the_same_figures(line, capsys):
    assert interface.run_command(words(line)) == 0
    today, released = json.loads(capsys.readouterr().out), RECORD["reports"][line]
    rows = [(today[name], released[name]) for name in released] if "compare" in line else []
    for new, old in rows or [(today, released)]:
        # A projected time is an estimate, which may follow the library's speed.
        assert set(old) <= set(new)
        figures = {key: value for key, value in old.items() if key != "step_seconds"}
        assert {key: new[key] for key in figures} == pytest.approx(figures, abs=1e-6)


@pytest.mark.parametrize("line", SEEDED)
def test_the_seed_chooses_the_graph(line, capsys):
    def report(seed):
        assert interface.run_command([*words(line), seed]) == 0
        return capsys.readouterr().out

    assert report(1) == report(1) != report(2)


@pytest.mark.parametrize("line", MERGES)
def test_timelines_are_merged(line, tmp_path, monkeypatch):
    monkeypatch.setenv("BLUEFOG_TIMELINE", "rank")
    bf.simulate(lambda: bf.neighbor_allreduce(torch.ones(1)), 2)
    assert interface.run_command(words(line)) == 0
    assert {event["pid"] for event in json.loads((tmp_path / MERGES[line]).read_text())} == {0, 1}


@pytest.mark.parametrize("line", HARDWARE)
def test_flags_for_other_hardware_are_accepted(line, processes):
    (outcome,) = processes.run(partial(command, line), {})
    assert isinstance(outcome, tuple) and outcome[0] in (0, 1), outcome


def test_bfrun_gives_its_flags_to_the_ranks(processes, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    lines = succeed(processes, JOB).splitlines()
    for rank in range(2):
        tag = f"[{rank}] "
        own = dict(each.removeprefix(tag).partition("=")[::2] for each in lines if tag in each)
        released = {
            "PMI_RANK": str(rank),
            "PMI_SIZE": "2",
            "BLUEFOG_BACKEND": "gloo",
            "BLUEFOG_ON_FAILURE": "continue",
            "BLUEFOG_MIN_RANKS": "2",
            "BLUEFOG_INTERFACE": "lo",
            "BLUEFOG_TIMELINE": "trace",
            "BLUEFOG_LOG_LEVEL": "info",
        }
        assert {name: own.get(name) for name in released} == released
        assert float(own["BLUEFOG_FAILURE_TIMEOUT"]) == 7
        assert int(own["OMP_NUM_THREADS"]) >= 1


def test_doctor_joins_a_job(processes):
    assert "2 ranks" in succeed(processes, DOCTOR, ranks=2)


def test_bench_joins_a_job(processes, tmp_path):
    succeed(processes, BENCH, ranks=2)
    report = json.loads((tmp_path / "a.json").read_text())
    assert (report["ranks"], report["machines"], report["device"]) == (2, 1, "cpu")
    assert [(row["op"], row["algorithm"]) for row in report["results"]] == [
        *(("allreduce", name) for name in RECORD["accepted"]["allreduce algorithm"]),
        ("neighbor", None),
        ("hierarchical", None),
    ]
    assert all(row["seconds"] > 0 and row["gb_per_second"] > 0 for row in report["results"])


def test_bench_keeps_its_sizes_and_its_plot(processes, tmp_path):
    lines = succeed(processes, BENCH_ALONE).splitlines()
    rows = json.loads(next(line for line in lines if line.startswith("{")))["results"]
    released = {"4KiB": 2**12, "64KiB": 2**16, "1MiB": 2**20, "32x3x224x224": 19_267_584}
    assert {row["size"]: row["bytes"] for row in rows} == released
    assert (tmp_path / "bluefog_bench.png").stat().st_size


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
