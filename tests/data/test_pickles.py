import pickle
import tracemalloc

import numpy as np
import pytest

from pairspace import PairspaceError
from pairspace.storage.pickles import load_pickle

ARRAYS = [
    np.arange(6).reshape(2, 3),
    np.asfortranarray(np.eye(2, 3, 1, ">f4")),
    np.array(["é", "ab"]),
    np.array([1, "a"], object),
]


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_arrays_and_scalars_come_back(tmp_path, protocol):
    for value in (*ARRAYS, {"a": np.float32(0.5), "b": [np.int64(-3), np.bool_(True)]}):
        (tmp_path / "x.pkl").write_bytes(pickle.dumps(value, protocol))
        np.testing.assert_equal(load_pickle(tmp_path / "x.pkl"), value)


def test_bytes_are_never_taken_for_pointers(tmp_path):
    class Forged:
        def __reduce__(self):
            return np.ndarray, ((1,), np.dtype(object), b"\1" * 8)

    (tmp_path / "x.pkl").write_bytes(pickle.dumps(Forged()))
    assert load_pickle(tmp_path / "x.pkl").size == 0
    (tmp_path / "x.pkl").write_bytes(pickle.dumps(np.zeros(1, [("a", object)])))
    with pytest.raises(PairspaceError, match="neither numbers nor text"):
        load_pickle(tmp_path / "x.pkl")


def test_a_huge_memo_index_takes_no_memory(tmp_path):
    (tmp_path / "x.pkl").write_bytes(pickle.EMPTY_LIST + pickle.LONG_BINPUT + (1 << 24).to_bytes(4, "little") + b".")
    tracemalloc.start()
    data, (_, peak) = load_pickle(tmp_path / "x.pkl"), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert data == [] and peak < 1 << 20


def test_shared_parts_are_unwrapped_once(tmp_path):
    nest = [np.arange(2)]
    for _ in range(60):
        nest = [nest, nest]
    (tmp_path / "x.pkl").write_bytes(pickle.dumps(nest))
    first, second = load_pickle(tmp_path / "x.pkl")
    assert first is second
