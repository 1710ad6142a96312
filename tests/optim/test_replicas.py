"""Replicas that span several ranks, on real processes."""

import pytest
import torch

from tests.checkpoint.test_manager import export
from tests.support import jobs
from tests.support.data import close


@pytest.mark.skipif(torch.__version__ < "2.7", reason="sharded models need torch 2.7")
def test_two_replicas_of_two_ranks(tmp_path):
    command = [*jobs.bfrun(4), *jobs.warm("-m", "tests.optim.sharded_checks", tmp_path)]
    assert jobs.succeed(command, timeout=160).count("checked") == 4
    torch.testing.assert_close(export(tmp_path / "ddp"), torch.load(tmp_path / "ddp mean 0.pt"))
    values = export(tmp_path / "sharded")
    flat = [values[name].flatten() for name in ("0.weight", "0.bias", "2.weight", "2.bias")]
    close(torch.cat(flat), torch.load(tmp_path / "sharded mean 0.pt"))
