import errno
import subprocess
import sys
import threading

import pytest

from pairspace import PairspaceError
from pairspace.storage.files import write_lock
from pairspace.storage.ownership import is_vacant
from pairspace.words import vectors

KILLED_WITHOUT_FLOCK = """
import errno, fcntl, os, pathlib, sys
from pairspace.storage.files import write_lock
def flock(*_):
    raise OSError(errno.ENOSYS, "no flock")
fcntl.flock = flock
with write_lock(pathlib.Path(sys.argv[1])):
    os._exit(0)
"""
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it needs Linux's limits and locks")


@pytest.mark.slow
@on_linux
@pytest.mark.filterwarnings("ignore:flock not supported")
def test_the_lock_of_a_killed_command_is_ours_on_a_disk_without_flock(tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, "no flock")

    subprocess.run([sys.executable, "-c", KILLED_WITHOUT_FLOCK, tmp_path], check=True, capture_output=True)
    assert (tmp_path / ".lock").stat().st_size and is_vacant(tmp_path)
    monkeypatch.setattr("fcntl.flock", flock)
    with write_lock(tmp_path), pytest.raises(PairspaceError, match="another machine, delete"), write_lock(tmp_path):
        pass


def test_jobs_that_start_together_share_one_download(server, tmp_path, monkeypatch):
    monkeypatch.setenv("PAIRSPACE_HOME", str(tmp_path))
    monkeypatch.setattr(vectors, "NUMBERBATCH_URL", f"{server.url}/words.txt")
    server.files["/words.txt"] = b"wet 1 2"
    found = []
    jobs = [threading.Thread(target=lambda: found.append(vectors.numberbatch_file())) for _ in range(2)]
    with write_lock(tmp_path):
        for job in jobs:
            job.start()
            job.join(0.2)
    for job in jobs:
        job.join()
    with write_lock(tmp_path):
        found.append(vectors.numberbatch_file())
    assert found == [tmp_path / "words.txt"] * 3 and len(server.requests) == 1
