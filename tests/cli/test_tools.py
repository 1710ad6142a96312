import argparse
import functools
import json

import pytest

import bluefog_lite as bf
from bluefog_lite.cli.bluefog import main
from bluefog_lite.cli.tools import bench
from tests.support import jobs, parts

BLUEFOG = jobs.BIN / "bluefog"


def test_doctor_says_how_to_get_what_is_missing(tmp_path):
    source = jobs.WITHOUT_NATIVE + "from bluefog_lite.cli.bluefog import main; exit(main())"
    python = parts.environment_without_mpi(tmp_path) / "python"
    report = jobs.succeed([python, "-c", source, "doctor"])
    assert "→ pip install mpich" in report and "→ install a C compiler" in report
    for subject in (
        "versions",
        "NCCL",
        "CuPy",
        "GPUs",
        "InfiniBand",
        "interfaces",
        "shared memory",
    ):
        assert subject in report


def test_doctor_under_bfrun_tries_the_links():
    report = jobs.succeed(
        [*jobs.bfrun(2), *jobs.warm(BLUEFOG), "doctor"], BLUEFOG_NODES_PER_MACHINE="1"
    )
    assert report.count("MPICH") == 1 and "2 ranks on 2 machine(s); backend mpi" in report
    assert report.count("shared memory; round trip") == 1


def test_bench(tmp_path):
    flags = ["--op", "allreduce", "neighbor", "hierarchical", "--algorithm", "ring", "native"]
    flags += ["--sizes", "1KiB", "2x3x5", "--repeats", "1", "--json", "--plot", tmp_path / "a.png"]
    report = json.loads(
        jobs.succeed([*jobs.bfrun(2, "--backend", "gloo"), *jobs.warm(BLUEFOG), "bench", *flags])
    )
    assert report["ranks"] == 2 and [row["bytes"] for row in report["results"]] == [1024, 120] * 4
    for row in report["results"]:
        assert row["gb_per_second"] * 1e9 * row["seconds"] == pytest.approx(row["bytes"])
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("flags", "outcome"),
    [
        ("", [["cpu"]] * 3),
        ("--device cuda", [["cuda:0"], ["cuda:1"], ["cuda:2"]]),
        ("--gpus 3,1", [["cuda:3"], ["cuda:1"], ["cuda:3"]]),
        ("--num-gpus 2", [["cuda:0", "cuda:1"], ["cuda:2", "cuda:3"], ["cuda:0", "cuda:1"]]),
        ("--gpus 4", "this host has 4"),
        ("--num-gpus 5", "this host has 4"),
        ("--device cpu --gpu-direct", "need --device cuda"),
    ],
)
def test_the_benchs_choice_of_gpus(monkeypatch, flags, outcome):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 4)
    bench.add_arguments(parser := argparse.ArgumentParser())
    choose = functools.partial(bench.choose_devices, parser.parse_args(flags.split()))
    if isinstance(outcome, str):
        with pytest.raises(ValueError, match=outcome):
            bf.simulate(choose, 3)
    else:
        assert bf.simulate(choose, 3) == outcome


def test_the_topology_commands(tmp_path, monkeypatch, capsys):
    def bluefog(words):
        monkeypatch.setattr("sys.argv", ["bluefog", "topology", *words.split()])
        assert main() == 0
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    assert all(name in bluefog("list") for name in bf.topology.names())
    shown = bluefog("show ring -n 6 --save ring.csv --plot --model-size 5MB")
    assert "spectral gap            0.333" in shown and "10 MB" in shown
    assert json.loads(bluefog("show ring.csv --json"))["rounds_to_error"] == 35
    link = "--model-size 1MB --compute-time 1ms --bandwidth 8Mbit/s --latency 50us"
    assert "ring allreduce" in bluefog(f"compare base2 ring.csv {link}")
    rows = json.loads(bluefog(f"compare base2 ring -n 8 {link} --json --no-plot"))
    assert rows["ring"]["step_seconds"] == pytest.approx(2, rel=0.05)
    assert {file.name for file in tmp_path.glob("*.png")} == {"topology.png", "topologies.png"}
    for words, text in [
        ("show rnig", "Did you mean 'ring'"),
        ("show ring", "-n 16"),
        ("show ring.csv -n 7", "6 nodes"),
        ("compare ring -n 4 --bandwidth 1Gbit", "needs --model-size"),
    ]:
        with pytest.raises(SystemExit):
            bluefog(words)
        assert text in capsys.readouterr().err
