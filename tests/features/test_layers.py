"""Caches whose layers keep their shape, or are stored in float16."""

import shutil
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import xarray
import zarr

from pairspace import PairspaceError
from pairspace.data import write_photo_table
from pairspace.features import export_features, import_features, join_caches, open_cache, write_cache
from pairspace.features.folder import cache_files
from pairspace.features.layers import choose_layers, choose_layout
from pairspace.features.record import read_record
from pairspace.runs import verify
from tests.helpers import DAMAGE, cli, toy_data

DATASET, VECTORS = toy_data(images=300)
MAPS = np.random.default_rng(0).normal(size=(300, 2, 3, 4)).astype(np.float32)


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    """64 rows of `MAPS`, or 128 in float16."""
    monkeypatch.setattr("pairspace.features.layers.CHUNK_BYTES", 64 * MAPS[0].nbytes)


@pytest.mark.parametrize(
    ("values", "dtype"), [(MAPS, "float32"), (MAPS, "float16"), (MAPS[:, 0], "float32"), (VECTORS, "float16")]
)
def test_any_reader_gets_back_what_was_stored(values, dtype, tmp_path):
    cache, stored = write_cache(tmp_path / "cache", DATASET, values, "toy", dtype=dtype), values.astype(dtype)
    assert (cache.shapes, cache.widths) == ({"features": values.shape[1:]}, {"features": values[0].size})
    assert cache.record["format_version"] == 2 and verify(cache.path) == []
    rows, out = np.random.default_rng(0).integers(300, size=40), np.empty((40, *values.shape[1:]), np.float32)
    assert cache.features(rows=rows, out=out) is out and np.array_equal(out, stored[rows])
    assert cache.features(rows=rows[:0]).shape == (0, *values.shape[1:])
    archive = shutil.make_archive(tmp_path / "packed", "zip", tmp_path, "cache")
    remote = open_cache(f"zip://cache::file://{archive}").features()
    assert remote.dtype == np.float32 and np.array_equal(remote, stored)
    export_features(cache, tmp_path / "out.npz")
    for read in (
        zarr.open_group(cache.path)["features"][...],
        xarray.open_zarr(cache.path, consolidated=False)["features"].values,
        np.load(tmp_path / "out.npz")["features"],
    ):
        np.testing.assert_array_equal(read, stored, strict=True)
    assert import_features(tmp_path / "out.npz", DATASET, tmp_path / "back", "toy", dtype=dtype).shapes == cache.shapes
    ours = cache_files(cache.path)
    assert all(ours(path.relative_to(cache.path).as_posix()) for path in cache.path.rglob("*"))
    assert ours(f"features/c.1.0.0.{'a' * 32}.partial") and not ours("features/c.txt")


def test_float32_vectors_keep_their_identity(tmp_path):
    cache = write_cache(tmp_path / "cache", DATASET, np.arange(1200).reshape(300, 4), "toy")
    assert read_record(cache.path)["layouts"] == {"features": {"shape": [4], "dtype": "float32", "chunk_rows": 256}}
    assert (
        cache.identity == "a96d5ab6bf48a5c5ae9f4aaec6e71773870beacb41d1d66e139cf23323046f00"
    )  # from the first release


def test_a_shape_or_a_type_makes_another_cache(tmp_path):
    write_cache(tmp_path / "cache", DATASET, MAPS, "toy")
    for values, dtype in ((MAPS.reshape(300, 6, 4), "float32"), (MAPS.reshape(300, -1), "float32"), (MAPS, "float16")):
        with pytest.raises(PairspaceError, match="holds other features"):
            write_cache(tmp_path / "cache", DATASET, values, "toy", dtype=dtype)
    assert write_cache(tmp_path / "cache", DATASET, VECTORS, "toy", overwrite=True).shapes == {"features": (20,)}
    assert not list(tmp_path.glob("cache.*")) and not list(tmp_path.glob("cache/features/c.*"))


def test_large_rows_get_small_chunks(monkeypatch):
    monkeypatch.undo()
    cases = [((196, 768), "float32"), ((7, 7, 512), "float16"), ((512, 512, 64), "float16"), ((50_000,), "float32")]
    assert [choose_layout(*case).chunk_rows for case in cases] == [4, 64, 1, 256]


@pytest.mark.parametrize(
    ("scale", "odd", "dtype", "message"),
    [
        (1, -7e4, "float16", r"Row 290 of the features \(290.jpg\) reaches 70,000.*--dtype float32"),
        (1, np.nan, "float16", "Row 290 .* NaN"),
        (1e-9, 0, "float16", "too little for float16"),
        (1, 0, "bfloat16", "no dtype"),
    ],
)
def test_what_the_type_cannot_hold_is_refused(scale, odd, dtype, message, tmp_path):
    values = MAPS * scale
    values[290, 1, 2, 3] = odd
    with pytest.raises(PairspaceError, match=message):
        write_cache(tmp_path / "cache", DATASET, values, "toy", dtype=dtype)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_chunk_is_named_and_repaired(damage, tmp_path):
    cache = write_cache(tmp_path / "cache", DATASET, MAPS, "toy")
    DAMAGE[damage](cache.path / "features/c.1.0.0.0", 1234)
    (problem,) = verify(cache.path)
    assert "features/c.1.0.0.0" in problem and np.flatnonzero(~cache.intact_rows()).tolist() == [*range(64, 128)]
    with pytest.raises(PairspaceError, match=r"features/c\.1\.0\.0\.0"):
        cache.features()
    assert np.array_equal(write_cache(cache.path, DATASET, MAPS, "toy").features(), MAPS)


def test_a_shaped_layer_is_chosen_by_name_unless_there_is_no_other():
    maps = {"stage3.map": (4, 4, 8), "stage4.map": (2, 2, 16), "stage4.map_view1": (2, 2, 16)}
    shapes = {"stage3": (8,), "stage4": (16,)} | maps
    assert [choose_layers(shapes, wanted, "") for wanted in ((), ["all"])] == [["stage4"], ["stage3", "stage4"]]
    assert [choose_layers(maps, wanted, "") for wanted in ((), ["all"])] == [["stage4.map"], list(maps)[:2]]


def test_joined_layers_keep_their_shapes_and_types(tmp_path):
    stored = [(MAPS, "float32"), (MAPS[..., :3], "float16"), (VECTORS, "float32"), (MAPS[:, 0], "float32")]
    parts = [write_cache(tmp_path / str(n), DATASET, x, "toy", dtype=dtype) for n, (x, dtype) in enumerate(stored)]
    joined = join_caches(parts, tmp_path / "joined")
    assert list(joined.layouts.values()) == [part.layouts["features"] for part in parts]
    side_by_side = np.concatenate([MAPS, MAPS[..., :3].astype(np.float16)], axis=-1)
    assert np.array_equal(joined.features(["1_features", "2_features"]), side_by_side)
    assert np.array_equal(joined.features(), VECTORS)
    export_features(join_caches([parts[0], parts[3]], tmp_path / "unlike"), tmp_path / "out.npz")
    held = np.load(tmp_path / "out.npz")
    assert np.array_equal(held["1_features"], MAPS) and np.array_equal(held["features"], MAPS[:, 0])


def test_check_says_that_it_cannot_compare_maps(tmp_path):
    cache = write_cache(tmp_path / "cache", DATASET, MAPS, "toy")
    assert "Near-duplicates were not looked for" in cli("check", cache.path).output


def test_a_large_file_passes_through_a_chunk_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr("pairspace.features.layers.CHUNK_BYTES", 1 << 18)
    np.save(tmp_path / "tokens.npy", np.ones((300, 64, 256), np.float32))  # 20 MB
    tracemalloc.start()
    try:
        cache = import_features(tmp_path / "tokens.npy", DATASET, tmp_path / "cache", dtype="float16")
        export_features(cache, tmp_path / "out.npz")
        assert verify(cache.path) == [] and tracemalloc.get_traced_memory()[1] < 5e6
    finally:
        tracemalloc.stop()


def test_the_import_command_takes_maps_in_float16(tmp_path):
    write_photo_table(replace(DATASET, root=tmp_path), tmp_path / "photos.csv")
    np.savez(tmp_path / "maps.npz", features=MAPS[::-1], image=DATASET.images[::-1])
    cli("import", tmp_path / "maps.npz", tmp_path / "photos.csv", "--out", tmp_path / "cache", "--dtype", "float16")
    assert np.array_equal(open_cache(tmp_path / "cache").features(), MAPS.astype(np.float16))
