import json

import numpy as np
import pytest
import xarray
import zarr

from pairspace import PairspaceError
from pairspace.features import open_cache, write_cache
from pairspace.features.record import read_record, store_record
from tests.helpers import DAMAGE, snapshot, toy_cache, toy_data


def test_plain_zarr_and_xarray_read_it(cache):
    dataset, features = toy_data()
    group = zarr.open_group(cache.path, mode="r")
    assert (group["features"][:] == features).all() and (cache.features() == features).all()
    assert (group.attrs["format_version"], group.attrs["complete"]) == (2, True)
    table = xarray.open_zarr(cache.path, consolidated=False)
    assert (table.features.sel(image="7.jpg") == features[7]).all()
    assert table.state_name[table.state[7]] == dataset.vocabulary.states[dataset.states[7]]
    assert (table.pairs.sel(split_name="train") == dataset.seen).all()


def test_rows_come_back_in_the_order_asked_for(cache):
    rows = np.random.default_rng(0).integers(600, size=900)
    assert (cache.features(rows=rows) == toy_data()[1][rows]).all()
    assert cache.features(rows=rows[:0]).shape == (0, 20)


def test_zeros_and_odd_names_survive(tmp_path):
    dataset, features = toy_data(states=("NA", "007", "é ü", "=1+1"))
    write_cache(tmp_path / "c", dataset, 0 * features, "zeros")
    assert open_cache(tmp_path / "c").dataset.digest() == dataset.digest()
    assert not open_cache(tmp_path / "c").features().any()


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_to_any_file_is_an_error_and_never_a_wrong_value(tmp_path, damage):
    toy_cache(tmp_path / "c")
    for path in [path for path in (tmp_path / "c").rglob("*") if path.is_file()]:
        original = path.read_bytes()
        DAMAGE[damage](path, 0)
        with pytest.raises(PairspaceError, match="pairspace extract"):
            open_cache(tmp_path / "c").features()
        path.write_bytes(original)


def test_the_damaged_chunk_is_named(tmp_path):
    cache = toy_cache(tmp_path / "c")
    DAMAGE["flipped"](tmp_path / "c/features/c/2/0", 0)
    with pytest.raises(PairspaceError, match="chunks: features/c/2/0"):
        cache.features()


def test_a_newer_format_and_a_foreign_group_are_refused(tmp_path):
    toy_cache(tmp_path / "c")
    metadata = json.loads((tmp_path / "c/zarr.json").read_text())
    metadata["attributes"]["format_version"] = 99
    (tmp_path / "c/zarr.json").write_text(json.dumps(metadata))
    zarr.create_group(tmp_path / "theirs")
    for name, message in (("c", "Upgrade pairspace"), ("theirs", "not a pairspace cache")):
        with pytest.raises(PairspaceError, match=message):
            open_cache(tmp_path / name)
        with pytest.raises(PairspaceError, match=message):
            write_cache(tmp_path / name, *toy_data(), "toy", overwrite=True)


def test_bad_features_are_refused(tmp_path):
    dataset, features = toy_data()
    with pytest.raises(PairspaceError, match="600 images"):
        write_cache(tmp_path / "c", dataset, features[1:], "toy")
    features[5, 1] = np.nan
    with pytest.raises(PairspaceError, match=r"Row 5 .*5\.jpg"):
        write_cache(tmp_path / "c", dataset, features, "toy")


def test_format_1_is_upgraded_in_memory_and_left_as_it_is(tmp_path):
    cache = toy_cache(tmp_path / "c")
    record = read_record(cache.path) | {"format_version": 1}
    del record["layouts"]
    store_record(cache.path, record)
    before = snapshot(cache.path)
    older = open_cache(cache.path)
    assert (older.identity, older.layouts, older.record["format_version"]) == (cache.identity, cache.layouts, 2)
    assert (older.features() == toy_data()[1]).all() and snapshot(cache.path) == before
