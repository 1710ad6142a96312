import re
import runpy
import sys

import numpy as np
import pytest

from bluefog_lite import topology
from tests.support import jobs

CONSENSUS = jobs.ROOT / "examples" / "average_consensus.py"


def test_the_demo_reaches_rounding_level_at_the_predicted_rate(tmp_path):
    command = [*jobs.bfrun(4), sys.executable, CONSENSUS, "--virtual-topology", "ring", "base2"]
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
        most = 2 if name == "base3" else 1
        assert all(len(each.destinations(r)) <= most for each in schedule for r in range(size))
