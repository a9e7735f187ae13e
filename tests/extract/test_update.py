"""What extraction computes, keeps and refuses. A tiny stand-in for the backbone keeps these quick."""

import os
import shutil
import signal
import subprocess
import sys
import threading
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from pairspace import PairspaceError
from pairspace.backbones.load import Backbone
from pairspace.backbones.preprocessing import Preprocessing
from pairspace.extract import missing_rows
from pairspace.extract.extractor import Extractor
from pairspace.extract.recipes import describe_features
from pairspace.extract.update import update_cache
from pairspace.features import open_cache
from pairspace.features.folder import hold_cache_folder
from tests.helpers import snapshot, toy_data

IMAGES = 600  # three chunks


class Counting(Extractor):
    def __init__(self, seed=0, precision="float32", resize=8):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Conv2d(3, 5, 4, 4), nn.Flatten()).eval()
        backbone = Backbone("tiny", "tiny", None, model)
        spec = describe_features(backbone, preprocessing=Preprocessing(resize, 8))
        super().__init__(spec, "cpu", precision, backbone=backbone)
        self.count = 0

    def run(self, batches):
        self.count += sum(map(len, batches))
        return super().run(batches)


def draw(path, seed):
    Image.fromarray(np.random.default_rng(seed).integers(256, size=(8, 8, 3), dtype=np.uint8)).save(path, "BMP")


def dataset_in(root):
    return replace(toy_data(images=IMAGES)[0], root=root)


@pytest.fixture
def dataset(tmp_path):
    (tmp_path / "photos").mkdir()
    for row in range(IMAGES):
        draw(tmp_path / f"photos/{row}.jpg", row)
    return dataset_in(tmp_path / "photos")


@pytest.fixture
def update(dataset, tmp_path):
    """Bring the cache up to date, check it against one made from nothing, and count the photos extracted."""

    def update(data=dataset, extractor=None, **options):
        extractor = extractor or Counting()
        cache = update_cache(data, tmp_path / "cache", extractor, **options)
        count = extractor.count
        shutil.rmtree(tmp_path / "fresh", ignore_errors=True)
        fresh = update_cache(data, tmp_path / "fresh", extractor, **options)
        assert cache.identity == fresh.identity
        np.testing.assert_allclose(open_cache(tmp_path / "cache").features(), fresh.features(), atol=1e-5)
        assert not list(tmp_path.glob("cache.*"))
        return count

    return update


def test_nothing_is_done_or_written_when_nothing_changed(update, dataset, tmp_path):
    assert update() == IMAGES
    before = snapshot(tmp_path / "cache")
    os.utime(dataset.root / "7.jpg")
    assert update() == 0
    assert snapshot(tmp_path / "cache") == before


def test_a_photo_changed_behind_the_same_size_and_date_is_extracted_again(update, dataset):
    update()
    before = (dataset.root / "300.jpg").stat()
    draw(dataset.root / "300.jpg", 9999)
    os.utime(dataset.root / "300.jpg", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (dataset.root / "300.jpg").stat().st_size == before.st_size
    assert update() == 1


def test_added_photos_alone_are_extracted_and_new_labels_need_none(update, dataset, tmp_path):
    update(dataset.subset(np.arange(5, IMAGES)))
    assert update() == 5
    relabelled = replace(dataset, states=(dataset.states + 1) % 4).subset(np.arange(IMAGES)[::-1])
    assert update(relabelled) == 0
    assert (open_cache(tmp_path / "cache").dataset.states == relabelled.states).all()


def test_moved_photos_need_no_work(update, dataset, tmp_path):
    update()
    assert update(replace(dataset, root=dataset.root.rename(tmp_path / "moved"))) == 0
    assert open_cache(tmp_path / "cache").dataset.root == tmp_path / "moved"


@pytest.mark.parametrize(
    ("other", "named"),
    [({"seed": 1}, "weights_sha256"), ({"resize": 12}, "preprocessing"), ({"precision": "bfloat16"}, "precision")],
)
def test_other_weights_or_preprocessing_never_reuse_rows(update, other, named):
    update()
    with pytest.raises(PairspaceError, match=rf"{named}(.|\n)*--overwrite"):
        update(extractor=Counting(**other))
    assert update(extractor=Counting(**other), overwrite=True) == IMAGES


def test_automatic_precision_accepts_a_finished_cache_but_never_mixes(update, dataset, tmp_path):
    update()
    assert update_cache(dataset, tmp_path / "cache", Counting(precision="bfloat16"), any_precision=True).complete
    draw(dataset.root / "1.jpg", 9999)
    wider = update_cache(dataset, tmp_path / "cache", Counting(precision="bfloat16"), any_precision=True)
    assert wider.spec.precision == "float32" and update() == 0
    update_cache(dataset, tmp_path / "half", Counting(precision="bfloat16"))
    draw(dataset.root / "1.jpg", 999)
    with pytest.raises(PairspaceError, match="bfloat16 there, float32 now"):
        update_cache(dataset, tmp_path / "half", Counting(), any_precision=True)


def test_a_cache_of_other_photos_is_not_replaced(update, dataset):
    update(dataset.subset(np.arange(10)))
    with pytest.raises(PairspaceError, match="made from other photos"):
        update(dataset.subset(np.arange(10, 20)))


def test_only_a_damaged_chunk_is_repaired(update, tmp_path):
    update()
    (tmp_path / "cache/stage1/c/1/0").write_bytes(b"cut")
    assert update() == 256


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="there is no SIGKILL")
def test_a_killed_extraction_resumes(update, dataset, tmp_path):
    program = f"""
import os, pathlib, signal
from tests.extract.test_update import Counting, dataset_in, update_cache
from pairspace.extract import missing_rows as filling
write = filling.write_rows
filling.write_rows = lambda *given: os.kill(os.getpid(), signal.SIGKILL) if given[1][0] else write(*given)
update_cache(dataset_in(pathlib.Path({str(dataset.root)!r})), {str(tmp_path / "cache")!r}, Counting())
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == -signal.SIGKILL
    with pytest.raises(PairspaceError, match="unfinished"):
        open_cache(tmp_path / "cache")
    assert update() == IMAGES - 256


def test_a_failed_update_leaves_the_old_cache_whole(update, dataset, tmp_path):
    update()
    before = snapshot(tmp_path / "cache")
    draw(dataset.root / "2.jpg", 9999)
    (dataset.root / "400.jpg").write_bytes((dataset.root / "400.jpg").read_bytes()[:100])
    with pytest.raises(PairspaceError, match=r"400\.jpg"):
        update()
    assert snapshot(tmp_path / "cache") == before
    draw(dataset.root / "400.jpg", 8888)
    assert update() == 1


def test_unreadable_photos_are_listed_together_and_skipped_only_on_request(update, dataset, tmp_path):
    (dataset.root / "3.jpg").unlink()
    (dataset.root / "4.jpg").write_text("<html>")
    (dataset.root / "500.jpg").write_bytes((dataset.root / "500.jpg").read_bytes()[:100])
    with pytest.raises(PairspaceError, match=r"3\.jpg: missing\n  4\.jpg: not a JPEG(.|\n)*--skip-unreadable"):
        update()
    assert update(skip_unreadable=True) == IMAGES - 2
    cache = open_cache(tmp_path / "cache")
    assert list(cache.skipped) == ["3.jpg", "4.jpg", "500.jpg"]
    assert cache.dataset.digest() == dataset.subset(np.setdiff1d(np.arange(IMAGES), [3, 4, 500])).digest()
    assert update(skip_unreadable=True) == 0


def test_a_busy_or_foreign_folder_is_refused(update, dataset, tmp_path):
    with hold_cache_folder(tmp_path / "cache", False), pytest.raises(PairspaceError, match="Another pairspace"):
        update()
    with pytest.raises(PairspaceError, match="left alone"):
        update_cache(dataset, dataset.root, Counting(), overwrite=True)
    assert len(list(dataset.root.iterdir())) == IMAGES


def test_a_chunk_is_written_while_the_next_is_computed(dataset, tmp_path, monkeypatch):
    computed, write = threading.Event(), missing_rows.write_rows

    class Signalling(Counting):
        def run(self, batches):
            for number, extracted in enumerate(super().run(batches)):
                if number == 256 // self.batch_size:  # the first of the second chunk
                    computed.set()
                yield extracted

    def write_late(cache, rows, features):
        assert rows[0] or computed.wait(timeout=20)
        write(cache, rows, features)

    monkeypatch.setattr(missing_rows, "write_rows", write_late)
    assert len(update_cache(dataset, tmp_path / "cache", Signalling()).features()) == IMAGES


class Patches(torch.nn.Conv2d):
    def forward_intermediates(self, images):
        return self(images), [self(images)]

    def forward_head(self, final, pre_logits):
        return final.mean((2, 3))


class CountingMaps(Extractor):
    def __init__(self, dtype="float16", gain=1):
        torch.manual_seed(0)
        model = Patches(3, 8, 2, 2).eval().requires_grad_(False)
        model.weight *= gain
        backbone, layers = Backbone("tiny", "tiny", None, model), ["stage1", "stage1.map"]
        spec = describe_features(backbone, preprocessing=Preprocessing(8, 8), layers=layers, views=1, dtype=dtype)
        super().__init__(spec, "cpu", "float32", backbone=backbone)
        self.count = 0

    def run(self, batches):
        self.count += sum(map(len, batches))
        return super().run(batches)


@pytest.mark.parametrize("chunk_rows", [8, 64])  # under a batch, and over one
def test_only_lost_and_changed_rows_are_extracted_again(chunk_rows, dataset, tmp_path, monkeypatch):
    def update(**options):
        extractor = CountingMaps()
        cache = update_cache(dataset, tmp_path / "cache", extractor, **options)
        count, (whole,) = extractor.count, extractor.run([[dataset.root / name for name in cache.dataset.images]])
        for layer, values in whole.features.items():
            np.testing.assert_allclose(cache.arrays[layer][...], values, atol=4e-3, strict=True)
        return count

    monkeypatch.setattr("pairspace.features.layers.CHUNK_BYTES", chunk_rows * 4 * 4 * 8 * 2)
    assert update() == 600
    before = snapshot(tmp_path / "cache")
    assert update() == 0 and snapshot(tmp_path / "cache") == before
    (tmp_path / "cache/stage1.map_view1/c.5.0.0.0").write_bytes(b"cut")
    assert update() == chunk_rows
    draw(dataset.root / "300.jpg", 1000)
    (dataset.root / "3.jpg").write_bytes(b"no photo")
    assert update(skip_unreadable=True) in (1, 2)  # and every later row has moved
    with pytest.raises(PairspaceError, match="dtype: float16 there, float32 now"):
        update_cache(dataset, tmp_path / "cache", CountingMaps("float32"))


def test_features_beyond_float16_are_refused(dataset, tmp_path):
    with pytest.raises(PairspaceError, match=r"The stage1\S* of .*\.jpg reaches .* --dtype float32"):
        update_cache(dataset, tmp_path / "cache", CountingMaps(gain=1e6))
