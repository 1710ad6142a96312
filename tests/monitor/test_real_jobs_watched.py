"""Real jobs, as the dashboard, `bluefog status` and the log show them."""

import contextlib
import json
import re
import time
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families

import bluefog_lite as bf
from benchmarks import namespaces
from tests.support import jobs, parts

TRAINING = """
    import pathlib, sys, time, torch, bluefog_lite as bf
    bf.init(timeout=60)
    model = torch.nn.Linear(9, 9)
    optimizer = bf.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.01), model)
    bf.save_checkpoint("run/first", model, optimizer)
    while not bf.stop_requested():
        optimizer.zero_grad()
        poison = float("nan") if (bf.rank(), optimizer.steps_taken) == (0, 2) else 1
        (model(torch.ones(9)).sum() * poison).backward()
        time.sleep(float(sys.argv[1]) * bf.rank())
        optimizer.step(samples=8)
        bf.report({"a \\x1b[2J label": torch.tensor(bf.rank())})
        if pathlib.Path("stop").exists():
            bf.request_stop()
"""


@contextlib.contextmanager
def training(launcher, folder, pause):
    job = jobs.start([*launcher, *jobs.warm_python(TRAINING), pause], cwd=folder)
    try:
        yield job
    finally:
        (folder / "stop").touch()
        ended = jobs.finish(job)
    assert ended.returncode == 0, ended.stderr


def line_with(text, job):
    return next(line for line in job.stderr if text in line)


def wait_for_the_slow_rank(page):
    for _ in range(200):
        time.sleep(0.2)
        status = json.load(urlopen(f"{page}/status.json"))
        # The verdict can come before the slow rank has reported a step.
        is_named = status["verdict"]["ranks"] == [1] and status["ranks"][0]["wait_seconds"]
        if is_named and all(each["compute_seconds"] is not None for each in status["ranks"]):
            return status
    raise AssertionError(status)


def test_the_dashboard_of_a_job_on_mpi(tmp_path):
    with training(jobs.bfrun(2, "--dashboard", "0"), tmp_path, 0.2) as job:
        page = line_with("the dashboard is at", job).split()[-1]
        status = wait_for_the_slow_rank(page)
        fast, slow = status["ranks"]
        assert slow["compute_seconds"] > fast["compute_seconds"] and slow["samples_per_second"] < 41
        assert (fast["checkpoint"], fast["links"][0]["route"]) == ("run/first", "shared memory")
        assert [(each["kind"], each["rank"]) for each in status["events"]] == [("repair", 0)]
        families = text_string_to_metric_families(urlopen(f"{page}/metrics").read().decode())
        samples = {each.name: each.samples for each in families}
        assert [x.labels["rank"] for x in samples["bluefog_step_compute_seconds"]] == ["0", "1"]
        assert [x.value for x in samples["bluefog_reported_value"]] == [0, 1]
        assert all(urlopen(page + path).read() for path in ("/", "/page.js", "/page.css"))
        refused = [Request(page, b"x"), Request(page, headers={"Host": "example.com"})]
        for request in [*refused, f"{page}/../__init__.py"]:
            with pytest.raises(HTTPError):
                urlopen(request)
        port = page.rpartition(":")[2]
        other = jobs.run([*jobs.bfrun(1, "--dashboard", port), "true"])
        assert other.returncode == 2 and f"cannot use the port {port}" in other.stderr
    with pytest.raises(OSError):
        urlopen(page)


def test_status_and_dashboard_attach_with_the_secret(tmp_path):
    flags = ["--listen", "127.0.0.1:0", "--secret-file", tmp_path / "secret"]
    with contextlib.ExitStack() as undo, training(jobs.bfrun(2, *flags), tmp_path, 0.2) as job:
        url = re.search(r"tcp://\S+", line_with("others can join", job))[0]
        command = [jobs.BIN / "bluefog", "dashboard", url, *flags[2:], "--port", "0"]
        undo.callback(jobs.finish, dashboard := jobs.start(command))
        undo.callback(dashboard.terminate)  # It stays connected, and must not keep the job alive.
        wait_for_the_slow_rank(dashboard.stdout.readline().split()[-1])
        text = jobs.succeed([jobs.BIN / "bluefog", "status", url, *flags[2:]])
        assert text.startswith("The job is limited by rank 1 on ") and "a ?[2J label" in text
        wrong = jobs.run([jobs.BIN / "bluefog", "status", url], BLUEFOG_SECRET="x" * 16)
        assert wrong.stderr == f"bluefog: the secret is wrong for the job at {url}\n"
    late = jobs.run([*jobs.bfrun(1, "--join", url, *flags[2:]), *jobs.warm_python(TRAINING), 0])
    assert "has ended" in late.stderr and "Traceback" not in late.stderr, late.stderr


@pytest.mark.parametrize(
    ("pause", "words"),
    [
        (0, ["link between rank 0", 'compression="auto"']),
        *parts.under_stress((0.4, ["by rank 1", "extra_steps"])),
    ],
)
def test_a_job_that_mostly_waits_logs_the_verdict(tmp_path, pause, words):
    parts.require(namespaces.why_unavailable())
    with (
        namespaces.cluster(2, 50, 50) as cluster,
        training(cluster.bfrun(jobs.BIN / "bfrun", [1, 1]), tmp_path, pause) as job,
    ):
        line = line_with("The job is limited", job)
    assert all(map(line.__contains__, words)), line


@pytest.mark.parametrize("values", [{"a": "1"}, {"a": torch.ones(2)}, {"": 1}, {1: 1}, {"a": 1j}])
def test_report_refuses_what_is_no_named_number(values):
    with pytest.raises((TypeError, ValueError), match=r"bf\.report"):
        bf.simulate(lambda: bf.report(values), 1)


def test_report_limits_the_names():
    with pytest.raises(ValueError, match="at most 32 names"):
        bf.simulate(lambda: [bf.report({f"step {step}": 1}) for step in range(33)], 1)
