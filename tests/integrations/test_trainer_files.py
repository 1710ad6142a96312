"""`resume_from_checkpoint=True` takes the latest checkpoint that is whole."""

import pytest
import torch
from safetensors.torch import save_file

import bluefog_lite as bf
from bluefog_lite.integrations._trainer_files import latest_whole, write_checksums


def write(folder):
    folder.mkdir()
    save_file({"weight": torch.ones(900)}, folder / "model.safetensors")
    write_checksums(folder)
    torch.save({"state": torch.ones(900)}, folder / "optimizer.pt")
    (folder / "trainer_state.json").write_text('{"global_step": 1}')


def truncate(file):
    file.write_bytes(file.read_bytes()[:-9])


def alter(file):
    file.write_bytes(file.read_bytes().replace(b"\x80?", b"\x80O", 1))  # That was a 1.0.


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        *(("model.safetensors", each) for each in (truncate, alter, lambda file: file.unlink())),
        *(("optimizer.pt", each) for each in (truncate, alter)),
        *(("trainer_state.json", each) for each in (truncate, lambda file: file.unlink())),
    ],
)
def test_damage_is_named_and_passed_over(tmp_path, name, damage):
    def latest():
        return bf.simulate(lambda: latest_whole(tmp_path), 2)

    assert latest() == [True, True]  # `Trainer` then says that there is none.
    for step in (9, 10):
        write(tmp_path / f"checkpoint-{step}")
    assert latest() == [str(tmp_path / "checkpoint-10")] * 2
    damage(tmp_path / "checkpoint-10" / name)
    with pytest.warns(match=f"step 10 is passed over: .*{name}"):
        assert latest() == [str(tmp_path / "checkpoint-9")] * 2
    damage(tmp_path / "checkpoint-9" / name)
    with pytest.warns(match="passed over"), pytest.raises(ValueError, match="is whole"):
        latest()
