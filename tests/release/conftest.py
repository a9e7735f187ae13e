"""Each test here runs once for each recorded release, in a folder with a copy of the files that the release wrote."""

import json
import tarfile

import pytest

from pairspace.heads import HEADS
from tests.release.own_heads import OWN_HEADS
from tests.release.record import RELEASES

VERSIONS = ["0.1.0"]


@pytest.fixture(scope="module", params=VERSIONS)
def version(request):
    return request.param


@pytest.fixture(scope="module")
def released(version):
    return json.loads((RELEASES / f"{version}.json").read_text())


@pytest.fixture(scope="module")
def written(version, tmp_path_factory):
    """What the release said of its files. They are in the current folder, and their own heads are registered."""
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(RELEASES / f"{version}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for name, head in OWN_HEADS.items():
            patch.setitem(HEADS, name, head)
        yield json.loads((folder / "expected.json").read_text())
