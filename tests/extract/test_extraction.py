import numpy as np
import pytest
import torch

from pairspace import PairspaceError
from pairspace.data.synthetic import draw_shapes
from pairspace.extract import extract, neighbors
from pairspace.extract.encoder import PhotoEncoder
from pairspace.extract.shards import Shard, fill_shard
from pairspace.features import join_caches
from pairspace.runs import evaluate_run, predict
from pairspace.train import train
from pairspace.train.batches import load_features
from pairspace.train.plan import Planner
from tests.helpers import SMALL, cli


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    root = tmp_path_factory.mktemp("shapes")
    draw_shapes(root, train_per_pair=3, held_out_per_pair=2)
    return root


@pytest.fixture(scope="module")
def tiny(tiny_backbone):
    return tiny_backbone | {"size": "48x32", "device": "cpu", "precision": "float32"}


def test_each_epoch_draws_one_view_of_each_photo(shapes, tiny, tmp_path):
    cache, plain = extract(shapes, tmp_path / "c", views=2, **tiny), extract(shapes, tmp_path / "p", **tiny)
    assert np.array_equal(cache.features(["all"]), plain.features(["all"]))
    plan, rows = Planner(cache, "paper").plan({"augment": True}), cache.dataset.rows("train")
    features = load_features(cache, plan, torch.device("cpu"))
    views, images = np.divmod(order := torch.cat([*features.shuffled([0], 7)], dim=1)[0].numpy(), len(rows))
    assert sorted(images) == list(range(len(rows))) and set(views) == {0, 1, 2}
    batch, stored = (
        features.batch(torch.from_numpy(order)),
        np.stack([cache.features(plan.settings.layers, rows, view) for view in range(3)]),
    )
    assert np.array_equal(batch.features, stored[views, images])
    assert np.array_equal(batch.states, cache.dataset.states[rows[images]])
    assert load_features(cache, Planner(cache, "paper").plan({}), torch.device("cpu")).views == 1
    with pytest.raises(PairspaceError, match="views: 2 there, 1 now"):
        extract(shapes, tmp_path / "c", views=1, **tiny)


def test_joined_caches_feed_one_head_and_predict(shapes, tiny, cache, tmp_path):
    parts = [
        extract(shapes, tmp_path / "a", **tiny),
        extract(shapes, tmp_path / "b", **tiny | {"size": 32, "view": "crop", "layers": "stage2+stage3"}),
    ]
    joined = join_caches(parts, tmp_path / "both")
    assert np.array_equal(joined.features(), np.hstack([part.features() for part in parts]))
    assert np.array_equal(joined.features(["all"]), np.hstack([part.features(["all"]) for part in parts]))
    run, dataset = train(joined, tmp_path / "run", **SMALL), joined.dataset
    photos = [dataset.root / dataset.images[row] for row in dataset.rows("test")]
    predicted = [f"{each.pairs[0].state} {each.pairs[0].object}" for each in predict(run, photos, bias="validation")]
    assert predicted == [*map(dataset.vocabulary.pair_name, evaluate_run(run, device="cpu").predicted_pairs())]
    assert neighbors(joined, dataset.root / dataset.images[0], device="cpu")[0][1][0].cosine > 0.999
    assert "rows do not match" in cli("join", parts[0].path, cache.path, "--out", tmp_path / "x", fails=True).stderr
    assert (
        "one of the caches"
        in cli("join", parts[0].path, parts[1].path, "--out", parts[0].path, "--overwrite", fails=True).stderr
    )


def test_jobs_and_new_photos_get_the_same_rounded_maps(drawn, tiny_backbone, tmp_path):
    options = tiny_backbone | {"size": "48x32", "layers": "stage3.map", "dtype": "float16", "device": "cpu"}
    cache = extract(drawn, tmp_path / "cache", **options)
    assert cache.shapes["stage3.map"][:2] == (2, 3)
    first = cache.features()
    (cache.path / cache.chunk_file("stage3.map", 1)).unlink()
    fill_shard(Shard(str(cache.path), cache.identity, [], str(cache.dataset.root), None, False, [1]), "cpu")
    assert np.array_equal(cache.features(), first)
    photos = [cache.dataset.root / name for name in cache.dataset.images[:16]]
    ours = PhotoEncoder(cache.spec, device="cpu")(photos, ["stage3.map"] * 2)[1]
    np.testing.assert_array_equal(ours, cache.features(["stage3.map"] * 2, np.arange(16)), strict=True)
    with pytest.raises(PairspaceError, match="keeps its shape"):
        neighbors(cache, photos)


def test_a_failed_check_leaves_nothing_in_the_way_of_its_remedy(drawn, tiny_backbone, tmp_path, monkeypatch):
    arguments = {"dataset": drawn, "out": tmp_path / "cache", "size": 32, "device": "cpu", **tiny_backbone}
    with monkeypatch.context() as patch, pytest.raises(PairspaceError, match="--precision float32"):
        patch.setattr("pairspace.extract.extractor.MIN_COSINE", 2)
        extract(**arguments, precision="bfloat16")
    assert extract(**arguments, precision="float32").spec.precision == "float32"
    with pytest.raises(PairspaceError, match="made in another way"):
        extract(**arguments, precision="bfloat16")
