import errno
import subprocess
import sys
import threading

import pytest
import torch

from pairspace import PairspaceError
from pairspace.runtime.hardware import true_float32
from pairspace.storage.files import sole_writer
from pairspace.storage.ownership import is_vacant
from pairspace.words import vectors

SHORT_OF_MEMORY = """
import logging, resource, numpy, torch
from pairspace.runtime.loader import load_batches
def decode(index):
    return numpy.full((2000, 1000), index, numpy.uint8), str(index)
if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6))
    print([(int(pixels.max()), notes) for pixels, notes in load_batches(decode, range(3), 1, torch.device("cpu"))])
"""
KILLED_WITHOUT_FLOCK = """
import errno, fcntl, os, pathlib, sys
from pairspace.storage.files import sole_writer
def flock(*_):
    raise OSError(errno.ENOSYS, "no flock")
fcntl.flock = flock
with sole_writer(pathlib.Path(sys.argv[1])):
    os._exit(0)
"""
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it needs Linux's limits and locks")


@on_linux
def test_batches_arrive_where_shared_memory_is_short(tmp_path):
    (tmp_path / "script.py").write_text(SHORT_OF_MEMORY)
    result = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True, timeout=120)
    assert result.stdout == "[(0, '0'), (1, '1'), (2, '2')]\n" and result.stderr.count("--shm-size") == 1


@on_linux
@pytest.mark.filterwarnings("ignore:flock not supported")
def test_the_lock_of_a_killed_command_is_ours_on_a_disk_without_flock(tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, "no flock")

    subprocess.run([sys.executable, "-c", KILLED_WITHOUT_FLOCK, tmp_path], check=True, capture_output=True)
    assert (tmp_path / ".lock").stat().st_size and is_vacant(tmp_path)
    monkeypatch.setattr("fcntl.flock", flock)
    with sole_writer(tmp_path), pytest.raises(PairspaceError, match="another machine, delete"), sole_writer(tmp_path):
        pass


def test_jobs_that_start_together_share_one_download(server, tmp_path, monkeypatch):
    monkeypatch.setenv("PAIRSPACE_HOME", str(tmp_path))
    monkeypatch.setattr(vectors, "NUMBERBATCH_URL", f"{server.url}/words.txt")
    server.files["/words.txt"] = b"wet 1 2"
    found = []
    jobs = [threading.Thread(target=lambda: found.append(vectors.numberbatch_file())) for _ in range(2)]
    with sole_writer(tmp_path):
        for job in jobs:
            job.start()
            job.join(0.2)
    for job in jobs:
        job.join()
    with sole_writer(tmp_path):
        found.append(vectors.numberbatch_file())
    assert found == [tmp_path / "words.txt"] * 3 and len(server.requests) == 1


@pytest.mark.parametrize("way", ["old", "new"])
def test_true_float32_overrules_the_callers_choice_and_gives_it_back(way):
    products, convolutions = torch.backends.cuda.matmul, torch.backends.cudnn.conv
    with true_float32():  # which also puts back what this test changes
        if way == "old":
            torch.set_float32_matmul_precision("high")
            torch.backends.cudnn.allow_tf32 = True
        else:
            products.fp32_precision = convolutions.fp32_precision = "tf32"
        with true_float32():
            assert (products.fp32_precision, convolutions.fp32_precision) == ("ieee", "ieee")
            assert not products.allow_tf32
            with torch.backends.cudnn.flags(enabled=False):
                pass
        assert (products.fp32_precision, convolutions.fp32_precision) == ("tf32", "tf32")
        assert way == "new" or torch.get_float32_matmul_precision() == "high"
    assert torch.get_float32_matmul_precision() == "highest" and torch.backends.cudnn.allow_tf32
