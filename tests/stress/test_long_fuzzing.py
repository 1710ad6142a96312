import pytest

from tests.support import mutations

pytestmark = [pytest.mark.stress, pytest.mark.timeout(900)]

FILES = {**mutations.topology_files(), ".hosts": mutations.HOST_FILES}


@pytest.mark.parametrize("suffix", FILES)
def test_damaged_files(tmp_path, suffix):
    check = mutations.check_host_file if suffix == ".hosts" else mutations.check_topology_file
    damaged = mutations.mutants(FILES[suffix], 1, 20_000)
    assert {check(tmp_path / f"file{suffix}", data) for data in damaged} == {True, False}
