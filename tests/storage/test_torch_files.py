from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import torch

from pairspace import PairspaceError
from pairspace.storage.torch_files import load_torch
from tests.helpers import RunsCode

DTYPES = ["float64", "float32", "float16", "bfloat16", "int64", "int32", "int16", "int8", "uint8", "bool"]


@pytest.fixture
def save_old(tmp_path, monkeypatch):
    monkeypatch.delattr(torch, "load")  # newer torch refuses this format

    def save(value, protocol=2):
        torch.save(value, tmp_path / "old.t7", pickle_protocol=protocol, _use_new_zipfile_serialization=False)
        return tmp_path / "old.t7"

    return save


@pytest.mark.parametrize("protocol", [2, 4])
def test_the_old_format_comes_back(save_old, protocol):
    table = torch.arange(24.0).reshape(4, 6)
    tensors = {name: (table - 3).to(getattr(torch, name)) for name in DTYPES} | {
        "views": [table, table[1:, ::2].T, table[2, 3], table[:1].expand(3, 6)],
        "empty": torch.empty(0, 3),
        "parameter": torch.nn.Parameter(table + 1),
        "state": torch.nn.BatchNorm1d(2).state_dict(),
    }
    rows = [{"image": "é.jpg", "attr": "wet", "count": 2}]
    read_rows, read_tensors = load_torch(save_old((rows, tensors), protocol))
    assert read_rows == rows
    torch.testing.assert_close(read_tensors, tensors, rtol=0, atol=0)


def test_an_old_file_is_refused_wherever_it_is_cut(save_old):
    path = save_old({"a": torch.ones(3), "b": torch.arange(2)})
    content = path.read_bytes()
    for length in range(len(content)):
        path.write_bytes(content[:length])
        with pytest.raises(PairspaceError, match=r"old\.t7 cannot be read"):
            load_torch(path)


def test_an_old_file_neither_runs_code_nor_reads_beyond_its_bytes(save_old, tmp_path):
    with pytest.raises(PairspaceError, match="which is refused"):
        load_torch(save_old(RunsCode(tmp_path / "sprung")))
    assert not (tmp_path / "sprung").exists()

    path = save_old(torch.ones(7))
    path.write_bytes(path.read_bytes().replace(b"K\x07\x85", b"K\x08\x85"))  # its shape
    with pytest.raises(PairspaceError, match="out of bounds"):
        load_torch(path)


@pytest.mark.parametrize("zipped", [True, False])
def test_numpy_values_paths_and_arguments_are_plain_data(tmp_path, zipped):
    arrays = [np.eye(2, 3).T, np.array(["é", "ab"]), np.array(["a", 1], object), np.array([b"ab"]), np.empty((0, 2))]
    plain = {"arrays": arrays, "best": np.float64(0.5), np.str_("name"): [np.str_("wet"), np.str_("")]}
    more = {"args": Namespace(lr=np.float32(1), out=Path("a/b")), "path": Path("/a/b.jpg")}
    torch.save(plain | more, tmp_path / "x", _use_new_zipfile_serialization=zipped)
    np.testing.assert_equal(load_torch(tmp_path / "x"), plain | {"args": {}, "path": "/a/b.jpg"})

    torch.save(np.array([RunsCode(tmp_path / "sprung")]), tmp_path / "x", _use_new_zipfile_serialization=zipped)
    with pytest.raises(PairspaceError, match="mkdir, which is refused"):
        load_torch(tmp_path / "x")
    assert not (tmp_path / "sprung").exists()
