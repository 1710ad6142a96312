"""Replicas that span several ranks, on real processes."""

import pickle
import shutil

import pytest
import torch

from tests.checkpoint.support import as_released, export
from tests.support import jobs
from tests.support.data import close


@pytest.mark.skipif(torch.__version__ < "2.7", reason="sharded models need torch 2.7")
def test_two_replicas_of_two_ranks(tmp_path, capsys):
    command = [*jobs.bfrun(4), *jobs.warm("-m", "tests.optim.sharded_checks", tmp_path)]
    assert jobs.succeed(command, timeout=160).count("checked") == 4
    torch.testing.assert_close(export(tmp_path / "ddp"), torch.load(tmp_path / "ddp mean 0.pt"))
    values = export(tmp_path / "sharded")
    flat = [values[name].flatten() for name in ("0.weight", "0.bias", "2.weight", "2.bias")]
    close(torch.cat(flat), torch.load(tmp_path / "sharded mean 0.pt"))

    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "opened"), "w")

    def flip_some_bits(data):
        return bytes(byte ^ (index % 50 == 0) for index, byte in enumerate(data))

    for is_old in (False, True):
        if is_old:
            as_released(tmp_path)
            torch.testing.assert_close(export(tmp_path / "sharded" / "step-1"), values)
        for name, harm in [
            ("__1_0.distcp", flip_some_bits),
            ("__0_0.distcp", None),
            (".metadata", lambda data: pickle.dumps(Trap())),
        ]:
            copy = shutil.copytree(tmp_path / "sharded", tmp_path / "copy", dirs_exist_ok=True)
            file = next(copy.glob(f"step-1/*/replica2/{name}"))
            file.write_bytes(harm(file.read_bytes())) if harm else file.unlink()
            export(copy)
            output = capsys.readouterr()
            assert name in output.err and "step-0" in output.out.splitlines()[-1]
    assert not (tmp_path / "opened").exists()
