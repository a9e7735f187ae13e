import pickle
import tracemalloc

import numpy as np
import pytest
import torch

from pairspace import PairspaceError
from pairspace.report import evaluate_file
from pairspace.storage.torch_files import load_torch
from pairspace.storage.unpickle import load_pickle
from tests.helpers import RunsCode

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


def test_pickles_that_would_run_code_are_refused(tmp_path):
    payload = RunsCode(tmp_path / "ran")
    torch.save([payload], tmp_path / "a.t7")
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(payload))
    np.save(tmp_path / "a.npy", np.array({"dog": payload}, object))
    for load, name in ((load_torch, "a.t7"), (load_pickle, "a.pkl"), (load_pickle, "a.npy")):
        with pytest.raises(PairspaceError, match="refused"):
            load(tmp_path / name)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_plain_pickles_load(tmp_path, protocol):
    (tmp_path / "a.pkl").write_bytes(pickle.dumps({"a": np.float32(0.5), "b": np.arange(3)}, protocol))
    loaded = load_pickle(tmp_path / "a.pkl")
    assert (loaded["a"], loaded["b"].tolist()) == (0.5, [0, 1, 2])


@pytest.mark.parametrize("shape", [(40, 9), (40, 3, 3)])
def test_scores_may_be_stored_by_column(shape, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    scores, labels = rng.normal(size=shape), {"states": rng.integers(3, size=40), "objects": rng.integers(3, size=40)}
    np.savez("rows.npz", scores=scores, seen=np.eye(3, dtype=bool), **labels)
    np.savez_compressed("columns.npz", scores=np.asfortranarray(scores), seen=np.eye(3, dtype=bool), **labels)
    by_row, by_column = (evaluate_file(name).result for name in ("rows.npz", "columns.npz"))
    assert by_row.exact.figures() == by_column.exact.figures() and by_row.auc > 0
