import json

import pytest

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
    report = jobs.succeed([*jobs.bfrun(2), BLUEFOG, "doctor"], BLUEFOG_NODES_PER_MACHINE="1")
    assert report.count("MPICH") == 1 and "2 ranks on 2 machine(s); backend mpi" in report
    assert report.count("GB/s") == 2


def test_bench(tmp_path):
    flags = ["--op", "allreduce", "neighbor", "hierarchical", "--algorithm", "ring", "native"]
    flags += ["--sizes", "1KiB", "2x3x5", "--repeats", "1", "--json", "--plot", tmp_path / "a.png"]
    report = json.loads(
        jobs.succeed([*jobs.bfrun(2, "--backend", "gloo"), BLUEFOG, "bench", *flags])
    )
    assert report["ranks"] == 2 and [row["bytes"] for row in report["results"]] == [1024, 120] * 4
    for row in report["results"]:
        assert row["gb_per_second"] * 1e9 * row["seconds"] == pytest.approx(row["bytes"])
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
