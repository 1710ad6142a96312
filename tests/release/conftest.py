import os

import pytest

from tests.release import stored
from tests.release.processes import Processes


@pytest.fixture(autouse=True)
def without_the_users_settings(monkeypatch):
    for name in list(os.environ):
        if name.startswith("BLUEFOG_"):
            monkeypatch.delenv(name)


@pytest.fixture(scope="session")
def release_files(tmp_path_factory):
    """The folder of each release's stored files, by commit."""
    return {each: stored.unpack(each, tmp_path_factory.mktemp(each)) for each in stored.RECORDS}


@pytest.fixture(scope="session")
def processes():
    with Processes() as started:
        yield started
