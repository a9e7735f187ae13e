import json
import shutil
from dataclasses import asdict, replace
from functools import partial

import numpy as np
import pytest
import torch

from pairspace import PairspaceError
from pairspace.data.benchmarks import BENCHMARKS
from pairspace.eval import evaluate
from pairspace.features import write_cache
from pairspace.heads import HEADS
from pairspace.runs import evaluate_run, open_run, writer
from pairspace.runtime import progress
from pairspace.settings import Settings
from pairspace.train import train
from pairspace.train.recipes import recipe_settings
from tests.helpers import SMALL, snapshot, toy_cache, toy_data, unlocked, write_scores

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


@pytest.fixture(scope="module")
def run(cache, tmp_path_factory):
    return train(cache, tmp_path_factory.mktemp("run"), **SMALL | {"epochs": 20, "lr": 0.02})


def weights(run):
    return (run.path / "weights.safetensors").read_bytes()


def test_the_best_epoch_on_validation_is_kept(run):
    scores = [entry["auc"] for entry in run.history]
    assert run.best_epoch == 1 + np.argmax(scores) < len(scores) == 20
    assert evaluate_run(run, "val").score == pytest.approx(max(scores))
    assert evaluate_run(run).result.auc > 0.4


def test_only_a_slow_epoch_shows_its_steps(cache, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(progress, "tqdm", partial(progress.tqdm, disable=False))
    train(cache, tmp_path / "quick", **SMALL)
    assert "This epoch" not in capsys.readouterr().err
    monkeypatch.setattr(progress, "SLOW_SECONDS", 0)
    train(cache, tmp_path / "slow", **SMALL)
    assert "This epoch" in capsys.readouterr().err


def test_the_test_split_has_no_say(run, tmp_path):
    dataset, features = toy_data()
    features[dataset.rows("test")] = 0
    other = train(
        write_cache(tmp_path / "c", dataset, features, "toy"), tmp_path / "r", **SMALL | {"epochs": 20, "lr": 0.02}
    )
    assert weights(other) == weights(run)
    assert evaluate_run(other).deployed.bias == evaluate_run(run).deployed.bias


@pytest.mark.parametrize("device", DEVICES)
def test_a_seed_repeats_its_run_and_leaves_the_global_generator_alone(cache, tmp_path, device):
    state = torch.get_rng_state()
    runs = [
        train(cache, tmp_path / f"{n}", **SMALL | {"seed": seed, "device": device}) for n, seed in enumerate((1, 1, 2))
    ]
    assert weights(runs[0]) == weights(runs[1]) != weights(runs[2])
    assert runs[0].history == runs[1].history
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("device", DEVICES)
def test_an_interrupted_run_resumes_to_the_same_result(cache, tmp_path, monkeypatch, device):
    settings, epochs = SMALL | {"device": device}, []
    whole = train(cache, tmp_path / "whole", **settings)

    def interrupt_once(epoch):
        epochs.append(epoch.number)
        if epochs == [1, 2, 3]:
            raise KeyboardInterrupt

    monkeypatch.setattr(writer, "CHECKPOINT_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt):
        train(cache, tmp_path / "cut", callback=interrupt_once, **settings)
    with pytest.raises(PairspaceError, match="unfinished"):
        evaluate_run(tmp_path / "cut")
    resumed = train(cache, tmp_path / "cut", callback=interrupt_once, **settings)
    assert epochs == [1, 2, 3, 3, 4]
    assert (weights(resumed), resumed.history) == (weights(whole), whole.history)
    assert not (tmp_path / "cut/checkpoint.safetensors").exists()


def test_a_flag_beats_a_file_which_beats_the_recipe(cache, tmp_path):
    (tmp_path / "c.toml").write_text("epochs = 2\nbatch-size = 99\ndepth = 2\n")
    run = train(cache, tmp_path / "r", recipe="paper", config=tmp_path / "c.toml", depth=1)
    options = asdict(HEADS["kgsp"].Options(depth=1))
    assert run.settings == Settings(
        epochs=2, batch_size=99, layers=("features",), pseudo_labels="none", options=options
    )
    record = json.loads((run.path / "run.json").read_text())
    assert (record["format_version"], record["cache"]["identity"]) == (3, cache.identity)
    assert record["versions"]["torch"] in torch.__version__


def test_the_paper_recipe():
    paper = Settings()
    assert (paper.lr, paper.weight_decay, paper.batch_size) == (5e-5, 5e-5, 256)
    assert HEADS["kgsp"].Options().dropout == 0.5
    for name, epochs in (("ut-zappos", 50), ("mit-states", 200), ("cgqa", 80)):
        shape, count = BENCHMARKS[name].shape, BENCHMARKS[name].seen_pairs
        dataset = toy_data(*([str(index) for index in range(n)] for n in shape))[0]
        dataset.pairs[0] = np.arange(dataset.seen.size).reshape(shape) < count
        assert recipe_settings("paper", HEADS["kgsp"], dataset)["epochs"] == epochs


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"epochs": 0}, "epochs is 0"),
        ({"depth": 2.5}, "whole number"),
        ({"lr": "nan"}, "above 0"),
        ({"dropout": 1}, "dropout is 1"),
        ({"seed": True}, "seed is True"),
        ({"epoch": 3}, "Did you mean 'epochs'"),
        ({"head": "kg-sp"}, "Did you mean 'kgsp'"),
        ({"head": "visprod", "depth": 3}, "always has depth 1"),
        ({"layers": "stage9"}, "Choose from: features"),
        ({"threshold": 0.2}, "Add --feasibility"),
        ({"recipe": "finest"}, "no recipe"),
        ({"device": "abacus"}, "cannot be used"),
    ],
)
def test_bad_settings_are_named_and_leave_no_run(cache, tmp_path, settings, message):
    with pytest.raises(PairspaceError, match=message):
        train(cache, tmp_path / "r", **settings)
    assert not (tmp_path / "r/run.json").exists()


def test_a_finished_run_is_kept_unless_overwritten(cache, tmp_path):
    train(cache, tmp_path, **SMALL)
    before = unlocked(snapshot(tmp_path))
    train(cache, tmp_path, **SMALL)
    with pytest.raises(PairspaceError, match="seed: 0 there, 1 now"):
        train(cache, tmp_path, **SMALL, seed=1)
    assert before.items() <= snapshot(tmp_path).items()
    assert train(cache, tmp_path, **SMALL, seed=1, overwrite=True).settings.seed == 1
    with pytest.raises(PairspaceError, match="left alone"):
        train(cache, cache.path, **SMALL, overwrite=True)


def test_a_diverged_run_is_an_error(cache, tmp_path):
    with pytest.raises(PairspaceError, match=r"diverged in epoch 1\. Train it again with a lower --lr"):
        train(cache, tmp_path, **SMALL | {"lr": 1e30})


def test_validation_at_chance_is_warned_of_early(tmp_path, caplog, cache):
    train(cache, tmp_path / "sound", **SMALL | {"epochs": 6})
    assert "chance" not in caplog.text
    dataset, features = toy_data()
    train(write_cache(tmp_path / "c", dataset, features[::-1], "toy"), tmp_path / "r", **SMALL | {"epochs": 15})
    assert "still at chance after epoch 12" in caplog.text


def test_a_split_of_one_kind_is_refused_before_training(tmp_path):
    dataset, features = toy_data()
    cache = write_cache(tmp_path / "c", replace(dataset, pairs=np.ones_like(dataset.pairs)), features, "toy")
    with pytest.raises(PairspaceError, match="val split has no unseen images"):
        train(cache, tmp_path / "r")


def test_worlds_masks_and_k_reach_the_evaluator(run, cache, tmp_path):
    dataset, scores = cache.dataset, np.ones((4, 3))
    scores[0, 0] = scores[0, 1] = 0  # an unseen pair and a seen one
    file, rows = write_scores(tmp_path / "s.csv", dataset.vocabulary, scores), dataset.rows("test")
    head, features = run.head(), torch.from_numpy(cache.features(rows=rows))
    probabilities = [p.detach() for p in head(features)]
    cases = [
        ({"world": "closed", "topk": 2}, dataset.closed_world("test"), 0),
        ({"feasibility": file}, (scores > 0) | dataset.seen, 1),
        ({"feasibility": file, "mask_seen": True}, scores > 0, 2),
        ({"feasibility": file, "threshold": -1}, None, 0),
    ]
    for options, candidates, removed in cases:
        evaluation = evaluate_run(run, **options)
        expected = evaluate(
            *probabilities,
            dataset.states[rows],
            dataset.objects[rows],
            dataset.seen,
            candidates,
            options.get("topk", 1),
        )
        assert evaluation.figures() == expected.exact.figures()
        assert evaluation.removed()["pairs"] == evaluation.removed()["true_pairs"] == removed


def test_a_run_keeps_its_mask_after_the_file_is_gone(cache, tmp_path):
    file = write_scores(tmp_path / "s.csv", cache.dataset.vocabulary, np.arange(12).reshape(4, 3))
    run = train(cache, tmp_path / "r", **SMALL, feasibility=file)
    file.unlink()
    masked = evaluate_run(run, "val")
    assert (masked.conditions.mask, masked.removed()["pairs"]) == ("s.csv > 0", 1)
    assert masked.score == pytest.approx(run.validation["auc"])
    assert evaluate_run(run, "val", feasibility="none").result.auc != masked.result.auc


def test_a_run_finds_a_moved_cache_and_notices_a_changed_one(tmp_path, caplog):
    expected = evaluate_run(train(toy_cache(tmp_path / "a/c"), tmp_path / "a/r", **SMALL)).figures()
    (tmp_path / "a").rename(tmp_path / "b")
    assert evaluate_run(tmp_path / "b/r").figures() == expected
    (tmp_path / "b/c").rename(tmp_path / "c")
    with pytest.raises(PairspaceError, match="--cache"):
        evaluate_run(tmp_path / "b/r")
    assert evaluate_run(tmp_path / "b/r", cache=tmp_path / "c").figures() == expected

    toy_cache(tmp_path / "b/c", seed=1)
    with pytest.raises(PairspaceError, match="has changed since"):
        evaluate_run(tmp_path / "b/r")
    assert evaluate_run(tmp_path / "b/r", cache=tmp_path / "b/c").figures() != expected
    assert "is not the cache" in caplog.text
    with pytest.raises(PairspaceError, match="differs in vocabulary"):
        evaluate_run(tmp_path / "b/r", cache=toy_cache(tmp_path / "d", states="abcd"))


@pytest.mark.parametrize("name", ["run.json", "weights.safetensors", "pairs.safetensors"])
@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-9], lambda data: data[:-2] + bytes([data[-2] ^ 1]) + data[-1:]]
)
def test_a_damaged_run_is_an_error(run, tmp_path, name, damage):
    copy = shutil.copytree(run.path, tmp_path / "r")
    (copy / name).write_bytes(damage((copy / name).read_bytes()))
    with pytest.raises(PairspaceError, match=name):
        evaluate_run(copy)


def test_a_newer_run_is_refused(run, tmp_path):
    (tmp_path / "run.json").write_text(
        (run.path / "run.json").read_text().replace('"format_version": 3', '"format_version": 99')
    )
    with pytest.raises(PairspaceError, match="Upgrade pairspace"):
        open_run(tmp_path)
