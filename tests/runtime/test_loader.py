import subprocess
import sys

import pytest

SHORT_OF_MEMORY = """
import logging, resource, numpy, torch
from pairspace.runtime.loader import load_batches
def decode(index):
    return numpy.full((2000, 1000), index, numpy.uint8), str(index)
if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6))
    print([(int(pixels.max()), notes) for pixels, notes in load_batches(decode, range(3), 1, torch.device("cpu"))])
"""
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it needs Linux's limits and locks")


@pytest.mark.slow
@on_linux
def test_batches_arrive_where_shared_memory_is_short(tmp_path):
    (tmp_path / "script.py").write_text(SHORT_OF_MEMORY)
    result = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True, timeout=120)
    assert result.stdout == "[(0, '0'), (1, '1'), (2, '2')]\n" and result.stderr.count("--shm-size") == 1
