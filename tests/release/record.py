"""Records the caches and runs of a release, which every later one must open. From the root of its checkout:

    python -m tests.release.record NAME [OUTPUT]...

It writes tests/fixtures/releases/NAME.tar.xz, with every output of `stored.py` or with those named.
A release is recorded once: its files are never made again.
"""

import json
import shutil
import sys
import tarfile
from contextlib import chdir
from pathlib import Path
from unittest import mock

from tests.release import stored

RELEASES = Path(__file__).resolve().parents[1] / "fixtures/releases"
WORK = Path("/tmp/pairspace-release")  # caches and runs note where they were made, so the place is a neutral one


def _packed(member):
    """A report's pictures and page are left out, for their size."""
    bulky = "/report/" in member.name and member.name.endswith((".png", ".pdf", ".html"))
    member.uid, member.gid, member.uname, member.gname, member.mtime = 0, 0, "", "", 0
    return None if bulky else member


def record(name, outputs):
    WORK.mkdir()
    try:
        # As on a CPU without bfloat16, so that every CPU gives the same figures.
        with chdir(WORK), mock.patch("torch.cpu.get_capabilities", dict):
            expected = stored.write_all(outputs)
            Path("expected.json").write_text(json.dumps(expected))
            with tarfile.open(RELEASES / f"{name}.tar.xz", "x:xz", preset=9) as archive:
                archive.add(".", filter=_packed)
    finally:
        shutil.rmtree(WORK)


if __name__ == "__main__":
    record(sys.argv[1], sys.argv[2:])
