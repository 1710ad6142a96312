import json
import signal

import pytest
import torch

import bluefog_lite as bf
from tests.support import jobs

BLUEFOG = jobs.BIN / "bluefog"


def spans(events):
    """(row, path of names, arguments), after checking that each row nests as viewers need."""
    stacks, latest, found = {}, {}, []
    for event in events:
        row = (event["pid"], event["tid"])
        stack = stacks.setdefault(row, [])
        if event["ph"] != "M":
            assert event["ts"] >= latest.get(row, 0) and event.get("dur", 0) >= 0
            latest[row] = event["ts"] + event.get("dur", 0)
        if event["ph"] in "BX":
            found.append((event["pid"], "/".join([*stack, event["name"]]), event["args"]))
        if event["ph"] in "BE":
            stack.append(event["name"]) if event["ph"] == "B" else stack.pop()
    return found


@pytest.mark.parametrize("shared", ["0", "1"])
def test_operations_activities_and_optimizers_show(tmp_path, monkeypatch, shared):
    monkeypatch.setenv("BLUEFOG_TIMELINE", f"{tmp_path}/new/rank")
    monkeypatch.setenv("BLUEFOG_SHARED_MEMORY", shared)

    def main():
        x, model = torch.ones(3_000_000), torch.nn.Linear(1, 1)
        with bf.timeline_context("mine", 'say "hi"'), bf.timeline_context("mine", "inner"):
            handle = bf.neighbor_allreduce_nonblocking(x, name="x")
            bf.allreduce(x)
            bf.wait(handle)
        assert bf.timeline_start_activity("mine", "by hand") and bf.timeline_end_activity("mine")
        assert not bf.timeline_end_activity("mine")
        bf.win_create(x, "x")
        bf.win_put(x, "x")
        bf.win_update("x")
        bf.shutdown()
        bf.init()
        optimizer = bf.DistributedNeighborAllreduceOptimizer(
            torch.optim.SGD(model.parameters()), model
        )
        for turn in (optimizer.turn_on_timeline, optimizer.turn_off_timeline):
            turn()
            model(x[:1]).backward()
            optimizer.step()

    bf.simulate(main, 3)
    found = spans(json.loads((tmp_path / "new" / "rank1.json").read_text()))
    paths = [path for _, path, _ in found]
    for phase in ("waiting", "transfer", "mixing", "sending"):
        assert (
            1,
            f"neighbor_allreduce 'x'/{phase}",
            {"peers": [0, 2], "bytes": 24_000_000},
        ) in found
    assert {'say "hi"/inner', "win_update 'x'", "win_put from rank 0 to rank 1/transfer"} <= set(
        paths
    )
    assert paths.count("forward and backward") == paths.count("step") == 1


def test_files_of_a_killed_job_are_whole_and_merge(tmp_path):
    script = jobs.warm_python("""
        import os, time, torch, bluefog_lite as bf
        bf.init()
        for _ in range(5):
            bf.neighbor_allreduce(torch.ones(9), name="done")
            bf.wait(bf.neighbor_allreduce_nonblocking(torch.ones(9), name='5% "quoted"'))
            bf.neighbor_allreduce(torch.ones(99_999), name="large")
            bf.allreduce_(torch.ones(9), name="sum")
        bf.neighbor_allreduce_nonblocking(torch.ones(9), name=f"never {bf.rank()}")
        bf.barrier()
        os.kill(os.getpid(), 9) if bf.rank() else time.sleep(60)
    """)
    job = jobs.run([*jobs.bfrun(2, "--timeline-filename", "t"), *script], cwd=tmp_path)
    assert job.returncode == 128 + signal.SIGKILL
    first, second = sorted(tmp_path.glob("t?.json"))
    assert json.loads(second.read_text())
    second.write_text(second.read_text()[:-20])  # as on a full disk
    jobs.succeed([BLUEFOG, "timeline", first, second], cwd=tmp_path)
    found = [
        each[:2] for each in spans(json.loads((tmp_path / "merged_timeline.json").read_text()))
    ]
    for rank in (0, 1):
        assert found.count((rank, "neighbor_allreduce 'done'/mixing")) == 5
        for title in ("""neighbor_allreduce '5% "quoted"'""", "allreduce 'sum'"):
            assert found.count((rank, f"{title}/mixing")) == 5
        assert found.count((rank, "neighbor_allreduce 'large'")) == 5
        assert (rank, f"neighbor_allreduce 'never {rank}'") in found

    before = first.read_text()
    for files, text in [
        ([first, "-o", first], "another --output"),
        ([__file__], "not a timeline"),
        (["absent"], "No such file"),
    ]:
        job = jobs.run([BLUEFOG, "timeline", *files], cwd=tmp_path)
        assert job.returncode == 1 and text in job.stderr and "Traceback" not in job.stderr
    assert first.read_text() == before
