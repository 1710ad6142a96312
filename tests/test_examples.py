import os
import re
import runpy

import nbformat
import numpy as np
import pytest
import torch
from nbclient import NotebookClient

import bluefog_lite as bf
from bluefog_lite import topology
from tests.support import jobs

CONSENSUS = jobs.ROOT / "examples" / "average_consensus.py"


def test_the_demo_reaches_rounding_level_at_the_predicted_rate(tmp_path):
    command = [*jobs.bfrun(4), *jobs.warm(CONSENSUS), "--virtual-topology", "ring", "base2"]
    output = jobs.succeed(command, cwd=tmp_path)
    rows = re.findall(r"^ +(\d+) +(\S+) +(\S+)$", output.partition("base2")[0], re.MULTILINE)
    for t, measured, predicted in np.array(rows[:-2], dtype=float):
        assert [measured, predicted] == pytest.approx([3**-t] * 2, rel=0.02)
    assert len(rows) > 5 and output.count("reached rounding level") == 2
    plot = tmp_path / "average_consensus_plot.png"
    assert f"plot: {plot}" in output and plot.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("name", topology.names())
def test_the_demos_dynamic_topologies_have_one_peer_and_keep_the_mean(name):
    split = runpy.run_path(str(CONSENSUS))["one_peer_at_a_time"]
    for size in (1, 2, 4, 6, 9):
        schedule = split(topology.build(name, size))
        assert schedule.keeps_mean() and schedule.is_connected()
        most = {"base3": 2, "base4": 3, "two_level": size}.get(name, 1)
        assert all(len(each.destinations(r)) <= most for each in schedule for r in range(size))


def test_the_classifier_learns_on_different_shards_and_resumes(tmp_path):
    command = [*jobs.bfrun(2), *jobs.warm(jobs.ROOT / "examples" / "train_classifier.py")]
    command += ["--label-skew", "0.9", "--output", tmp_path]
    jobs.succeed([*command, "--epochs", "2"])
    first = (tmp_path / "log.csv").read_text()
    jobs.succeed([*command, "--epochs", "4", "--resume"])
    log = (tmp_path / "log.csv").read_text()
    assert log.startswith(first) and len(log.splitlines()) == 5
    assert float(log.splitlines()[-1].split(",")[2]) > 0.85
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("name", ["mlp", "lenet", "vgg11"])
def test_the_classifiers_models_take_every_data_sets_images(name):
    make_model = runpy.run_path(str(jobs.ROOT / "examples" / "train_classifier.py"))["make_model"]
    for channels, side in ((1, 8), (1, 28), (3, 32)):
        assert make_model(name, channels, side)(torch.rand(2, channels, side, side)).shape == (
            2,
            10,
        )


def test_the_asynchronous_examples(tmp_path):
    script = f"""
        import runpy, sys
        sys.argv[1:] = ["--asynchronous-mode", "--data-size", "100", "--virtual-topology", "star"]
        runpy.run_path("{CONSENSUS}", run_name="__main__")
        sys.argv[1:] = ["--seconds", "0.5"]
        runpy.run_path("{CONSENSUS.with_name("stragglers.py")}", run_name="__main__")
    """
    output = jobs.succeed([*jobs.bfrun(3), *jobs.warm_python(script)], cwd=tmp_path)
    assert float(re.findall(r"^ +\d+ +(\S+)$", output, re.MULTILINE)[-1]) < 1e-6
    assert output.count("steps on rank 0") == 3 and len(list(tmp_path.glob("*_plot.png"))) == 2


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="this torch has no Muon")
def test_the_example_with_muon_learns(capsys):
    main = runpy.run_path(str(CONSENSUS.with_name("train_with_muon.py")))["main"]
    bf.simulate(lambda: main(steps=100, lr=0.03), 2)
    assert float(capsys.readouterr().out.split()[-1]) < 0.5


def test_the_notebook_runs(monkeypatch):
    monkeypatch.setenv("PATH", f"{jobs.BIN}:{os.environ['PATH']}")  # for the kernel's python
    notebook = nbformat.read(jobs.ROOT / "examples" / "simulation.ipynb", as_version=4)
    NotebookClient(notebook, timeout=120).execute()
    plot, text = (cell.outputs[-1] for cell in notebook.cells if cell.get("outputs"))
    alone, together = map(int, re.findall(r"(\d+)%", text["text"]))
    assert "image/png" in plot["data"] and alone < 30 and together > 75


@pytest.mark.parametrize("task", ["least_squares", "logistic_regression"])
def test_the_exact_rules_reach_the_optimum_where_plain_gossip_stalls(
    tmp_path, monkeypatch, capsys, task
):
    main = runpy.run_path(str(CONSENSUS.with_name("decentralized_optimization.py")))["main"]
    flags = ["--task", task, "--data-dim", "2", "--max-iters", "100"]
    flags += ["--save-plot-file", f"{tmp_path}/a.png"]
    monkeypatch.setattr("sys.argv", ["example", *flags])
    try:
        bf.simulate(main, 4)
    finally:
        torch.set_default_dtype(torch.float32)
    plain, *exact = map(float, re.findall(r"distance (\S+)", capsys.readouterr().out))
    assert plain > 1e-2 and len(exact) == 3 and max(exact) < 1e-9
