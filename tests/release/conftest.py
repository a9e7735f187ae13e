"""A test that takes `written` runs for each recorded release, in a folder with a copy of the files that it wrote."""

import json
import lzma
import re
import tarfile
from contextlib import chdir
from pathlib import Path
from unittest import mock

import pytest

from pairspace.heads import HEADS
from pairspace.runtime.plugins import PLUGINS, load_plugin
from tests.release.own_heads import OWN_HEADS
from tests.release.record import RELEASES

NEWEST = "0.2.0"  # with transformers 5.27.1, which names DINOv2's weights otherwise than 5.6.0 does


def with_set(command):
    """A command of release 0.1, with --set in place of the flags that have gone since."""
    gone = r"--(embedding|gate-lr|graph-width|neighbors) "
    return re.sub(gone, lambda flag: f"--set {flag[1].replace('-', '_')}=", command)


@pytest.fixture(scope="module", params=["0.1.0", "0.2.0-transformers-5.6.0", NEWEST])
def version(request):
    return request.param


@pytest.fixture(scope="module")
def written(version, tmp_path_factory):
    """What the release said of its files. They are in the current folder, and their own heads are registered."""
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(RELEASES / f"{version}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    expected = json.loads((folder / "expected.json").read_text())
    with chdir(folder), mock.patch.dict(HEADS), mock.patch.dict(PLUGINS):
        for plugin in Path().glob("*.py"):
            load_plugin(plugin)
        if version == "0.1.0":
            HEADS.update(OWN_HEADS)
            expected["unfinished"] = [expected["unfinished"]]
            for output in expected["outputs"].values():
                output["command"] = with_set(output["command"])
            claims = json.loads(lzma.decompress((RELEASES / "0.1.0-claims.json.xz").read_bytes()))
            for out, contents in claims.items():
                expected["outputs"][out]["contents"] = contents
        yield expected
