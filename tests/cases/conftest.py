import pytest

from tests.helpers import cli, flags


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def extract(tiny_backbone):
    return lambda *more, **outcome: cli("extract", *more, *flags(size=32, **tiny_backbone), **outcome)
