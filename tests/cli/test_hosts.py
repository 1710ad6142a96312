import contextlib
import shlex

import pytest

from bluefog_lite.cli import bfrun
from bluefog_lite.cli.arguments import assign_ranks, parse_host_list, read_host_file
from bluefog_lite.runtime.discovery import hardware
from tests.support import jobs, parts


@pytest.mark.parametrize(
    "content",
    [
        b"a slots=2\nb-1.example slots=3\n",
        b"\xef\xbb\xbfa:2\r\nb-1.example:3",
        b"# ours\n\n  a\tslots = 2  # caf\xe9\n\nb-1.example slots=3 max_slots=8\n",
        b"a\rb-1.example:2\ra\rb-1.example\r",
        "a slots=2\r\nb-1.example\u00a0slots=3\r\n".encode("utf-16"),
        "a slots=2\nb-1.example slots=3\n".encode("utf-16-be"),
        "a slots=2\nb-1.example slots=3\n".encode("utf-32"),
    ],
)
def test_host_files_as_people_save_them(tmp_path, content):
    (tmp_path / "hosts").write_bytes(content)
    assert read_host_file(str(tmp_path / "hosts")) == {"a": 2, "b-1.example": 3}


@pytest.mark.parametrize("line", ["b slots=x", "b:0", "b 4", "b slot=4", "-oProxy", "b:2:3", "b,c"])
def test_a_bad_line_is_named(tmp_path, line):
    (tmp_path / "hosts").write_text(f"a\n\n{line}\n")
    with pytest.raises(ValueError, match=f"line 3: cannot read '{line}'"):
        read_host_file(str(tmp_path / "hosts"))


@pytest.mark.parametrize(
    ("unit", "text"),
    [("a\n", "more than 500,000 lines"), ("a", "line 1: cannot read"), ("ab ", "line 1: cannot")],
)
def test_a_huge_file_is_refused_in_a_short_message(tmp_path, unit, text):
    (tmp_path / "hosts").write_text(unit * 500_001)
    with pytest.raises(ValueError, match=text) as caught:
        read_host_file(str(tmp_path / "hosts"))
    assert len(str(caught.value)) < 500


def test_hosts_are_filled_in_order():
    hosts = parse_host_list("a:2, b:4,c")
    assert assign_ranks(hosts, 3) == {"a": 2, "b": 1}
    with pytest.raises(ValueError, match="only 7 slots"):
        assign_ranks(hosts, 8)


FLAGS = ["-np", "3", "-H", "a:2,b:2", "-p", "2222", "--network-interface", "lo", "--use-infiniband"]
FLAGS += ["--timeline-filename", "t", "--extra-mpi-flags", "-verbose", "--dry-run", "python", "a b"]


def test_a_dry_run_for_mpich():
    words = shlex.split(jobs.succeed([jobs.BIN / "bfrun", *FLAGS]))
    assert "-n 3 -hosts a:2,b:1 -iface lo -verbose" in " ".join(words) and words[-1] == "+a b"
    settings = ["BLUEFOG_INTERFACE=lo", "BLUEFOG_TRANSPORT=ibverbs", "BLUEFOG_TIMELINE=t"]
    assert set(settings) <= set(words)
    assert any(word.startswith("HYDRA_LAUNCHER_EXTRA_ARGS=-p 2222 ") for word in words)


def test_a_dry_run_for_open_mpi(open_mpi):
    command = jobs.succeed([*parts.bfrun_in(open_mpi), *FLAGS], MY_SETTING="1")
    for part in ("-H a:2,b:1", "-x MY_SETTING", "-x BLUEFOG_TRANSPORT", "plm_ssh_args '-p 2222 "):
        assert part in command


@pytest.mark.parametrize(
    ("flags", "variables", "has_rdma", "expected"),
    [
        ([], {}, False, ("ssh", None)),
        ([], {}, True, ("mpiexec", None)),
        ([], {"BLUEFOG_TRANSPORT": "tcp"}, True, ("ssh", None)),
        (["--backend", "mpi"], {}, False, ("mpiexec", "mpi")),
        (["--on-failure", "continue"], {}, True, ("ssh", None)),
        ([], {"PBS_JOBID": "7"}, False, ("mpiexec", "tls")),  # A scheduler may forbid ssh.
    ],
)
def test_hosts_get_mpi_only_with_rdma_or_on_request(
    monkeypatch, flags, variables, has_rdma, expected
):
    ports = [hardware.RdmaPort("mlx5_0", 1, "ACTIVE", "InfiniBand", ())] * has_rdma
    monkeypatch.setattr(hardware, "rdma_ports", lambda: ports)
    monkeypatch.setattr(bfrun, "mpi_library_version", lambda: "MPICH")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    words = ["-np", "2", "-H", "127.0.0.2,127.0.0.3", "--network-interface", "lo", *flags, "true"]
    with contextlib.ExitStack() as cleanup:
        plan = bfrun._plan(bfrun._make_parser().parse_args(words), ["shim"], "token", cleanup)
    environment = plan.specs[0].environment
    assert ("ssh" if plan.job else "mpiexec", environment.get("BLUEFOG_BACKEND")) == expected
    assert ("BLUEFOG_SECRET" in environment) == bool(plan.job)
