"""`fit` on small synthetic features: what it learns from, what it promises, and what it refuses."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

from pairspace import PairspaceError
from pairspace.data import UNKNOWN
from pairspace.features import write_cache
from pairspace.fit import check_labels, cross_validation, fit
from pairspace.heads.members import MEMBERS
from pairspace.report import check, writer
from pairspace.report.fitted import summary
from pairspace.runs import Estimate, evaluate_photos, evaluate_run, verify
from pairspace.runs.classifier import UNLIKE, Classifier
from pairspace.train import sweep, train
from tests.helpers import SMALL, cli, snapshot, toy_data, unlocked


@pytest.fixture(autouse=True)
def no_drawing(monkeypatch):
    """Drawing is most of a small fit's time. The guide's test draws."""
    monkeypatch.setattr(writer, "_render", lambda *_: b"")


def unsplit(images=300, **options):
    """Every pair has photos, and all are in training."""
    dataset, features = toy_data(images=5 * images, **options)
    rows = dataset.rows("val")
    return dataset.subset(rows).with_splits(np.zeros(images, np.int8)), features[rows]


def fitted(folder, dataset, features, **options):
    return fit(
        write_cache(folder / "cache", dataset.with_splits(dataset.splits), features, "toy"), folder / "run", **options
    )


def first_pairs(run, features, **choices):
    return Classifier(run, device="cpu", **choices).top_pairs(torch.from_numpy(features), 1).pairs[:, 0]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Of 1,200 photos, with 300 more in a test split. No photo shows the first pair."""
    dataset, features = unsplit(1700)
    rows = np.flatnonzero(dataset.states + dataset.objects)[:1500]
    dataset = dataset.subset(rows).with_splits(np.repeat(np.int8([0, 1, 2]), [1000, 200, 300]))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(writer, "_render", lambda *_: b"")
        return fitted(tmp_path_factory.mktemp("fitted"), dataset, features[rows])


def test_the_estimate_and_the_probabilities_hold_on_the_test_split(run):
    estimate, tested = Estimate(run).as_dict(), json.loads(cli("evaluate", run.path, "--json").stdout)
    assert (estimate["images"], estimate["test_images"], tested["images"], tested["leaked_images"]) == (
        1200,
        300,
        300,
        0,
    )
    assert 0.5 < tested["accuracy"] < 0.99 and abs(estimate["accuracy"] - tested["accuracy"]) < 0.05
    assert tested["calibration_error"] < 0.07 and tested["unsure_images"] < 45
    assert sum(each["images"] for each in estimate["per_state"]) == 1200
    cache = run.cache()
    named = first_pairs(run, cache.features((), cache.dataset.rows("test")))
    assert tested["accuracy"] == pytest.approx(np.mean(named == cache.dataset.true_pairs("test")))


@pytest.mark.slow
def test_the_test_split_changes_no_weight(run, tmp_path):
    dataset, features = run.cache().dataset, run.cache().features()
    features[dataset.rows("test")] = 7
    again = fitted(tmp_path, dataset, features)
    for name in ("weights.safetensors", "calibration.safetensors", "answers.safetensors"):
        assert again.record.checksums[name] == run.record.checksums[name]


@pytest.mark.slow
def test_a_split_that_was_only_drawn_does_not_stay_out(tmp_path):
    dataset, features = toy_data(images=100)
    for drawn, options, learnt in ((True, {}, 100), (False, {}, 80), (False, {"all_photos": True}, 100)):
        cache = write_cache(tmp_path / "cache", replace(dataset, default_split=drawn), features, "toy")
        assert len(Estimate(fit(cache, tmp_path / "run", overwrite=True, **options)).answers) == learnt
    assert "no test split" in cli("evaluate", tmp_path / "run", fails=True).stderr


def test_a_pair_with_no_photos_is_named_and_a_bias_helps_it(run):
    dataset, features = unsplit(1700)
    own = features[dataset.states + dataset.objects == 0]
    plain, biased, none = (np.mean(first_pairs(run, own, **each) == 0) for each in ({}, {"bias": 3}, {"world": "seen"}))
    assert none == 0 and 0.3 < plain < biased
    estimate = Estimate(run)
    assert abs(estimate.new_pairs.accuracy().value - plain) < 0.3
    usual, new = estimate.answers, estimate.new_pairs
    assert estimate.trades()[0] == (0, usual.accuracy().value, new.accuracy().value)
    assert usual.accuracy_at(5) < usual.accuracy_at(0) and new.accuracy_at(5) > new.accuracy_at(0)


def test_the_first_pair_is_the_likeliest_and_strange_features_are_unsure(run):
    features = torch.from_numpy(run.cache().features((), np.arange(50)))
    classifier = Classifier(run, device="cpu")
    every, named = classifier(features), classifier.top_pairs(features, 3)
    assert torch.allclose(every.sum(1), torch.ones(50)) and (named.pairs == every.topk(3).indices.numpy()).all()
    strange = 20 * torch.randn(50, 20, generator=torch.Generator().manual_seed(0))
    assert classifier.top_pairs(strange, 1).reasons.count(UNLIKE) >= 45 and named.reasons.count(UNLIKE) <= 5


def test_a_trained_run_ranks_as_its_figures_do_and_is_calibrated(cache, tmp_path):
    for head in ("kgsp", "visprod"):
        run = train(cache, tmp_path / head, **{key: SMALL[key] for key in ("lr", "epochs", "device")}, head=head)
        result = evaluate_photos(run, split="test", device="cpu", bias="validation")
        named = np.ravel_multi_index(result.answers.named.T, run.vocabulary.shape)
        assert (named == evaluate_run(run, device="cpu").predicted_pairs()).all()
        assert abs(result.answers.probabilities.mean() - result.answers.accuracy().value) < 0.12


def five_a_pair(dataset):
    pairs = dataset.true_pairs("train")
    return np.concatenate([np.flatnonzero(pairs == pair)[:5] for pair in range(12)]), dataset


def rare_pairs(dataset):
    pairs = dataset.true_pairs("train")
    return np.concatenate([np.flatnonzero(pairs == pair)[: 1 + 30 * (pair % 2)] for pair in range(12)]), dataset


def hidden(share):
    def hide(dataset):
        draw = np.random.default_rng(0).random(len(dataset))
        states, objects = np.where([draw < share, draw > 1 - share], UNKNOWN, [dataset.states, dataset.objects])
        return np.arange(400), replace(dataset, states=states, objects=objects)

    return hide


@pytest.mark.parametrize(
    "make", [five_a_pair, rare_pairs, hidden(0.3), hidden(0.5)], ids=["five", "rare", "some", "all"]
)
def test_few_photos_and_partial_labels(make, tmp_path):
    whole, features = unsplit(600)
    rows, dataset = make(whole)
    run, others = fitted(tmp_path, dataset.subset(rows), features[rows]), np.setdiff1d(np.arange(600), rows)
    accuracy = np.mean(first_pairs(run, features[others]) == whole.true_pairs("train")[others])
    estimate = json.loads(cli("fit", tmp_path / "cache", "--out", run.path, "--json").stdout)
    least = 0.3 if make is rare_pairs else 0.55  # most of those others are of a pair with one photo
    assert accuracy > least and estimate["state_accuracy"] > 0.6
    assert (estimate["accuracy"] is None) == (not run.seen.any())


def test_near_copies_are_grouped_unasked(tmp_path):
    dataset, features = unsplit(60)
    rng, rows = np.random.default_rng(0), np.arange(60).repeat(4)
    features = rng.normal(size=(60, 100))[rows] + 0.01 * rng.normal(size=(240, 100))  # these tell nothing of a label
    dataset = replace(dataset.subset(rows), images=tuple(map(str, range(240))))
    loose = Estimate(fitted(tmp_path / "a", dataset, features))
    grouped = Estimate(fitted(tmp_path / "b", replace(dataset, groups=tuple(map(str, rows))), features))
    assert loose.answers.accuracy().value < 0.3 and not loose.warnings()
    assert grouped.answers.accuracy().value < 0.3 and not grouped.warnings()


def test_shots_of_one_specimen_are_known_by_their_names_where_their_features_differ(tmp_path):
    dataset, features = unsplit(120, states="ab", objects="cd")
    rng, rows = np.random.default_rng(0), np.arange(120).repeat(3)
    features = features[rows] + 0.7 * rng.normal(size=(360, 20))
    for name, numbers in (("in-turn", np.arange(360)), ("shuffled", rng.permutation(360))):
        named = replace(dataset.subset(rows), images=tuple(f"{number:03}.jpg" for number in numbers))
        groups = Estimate(fitted(tmp_path / name, named, features)).answers.groups
        assert (len(set(groups)) < 30) == (name == "in-turn")


def test_changed_labels_are_the_first_suspects(tmp_path):
    dataset, features = unsplit()
    changed, states = np.arange(0, 300, 30), dataset.states.copy()
    features = np.column_stack([features, 3 * np.eye(4)[states] + features[:, :4] / 4])
    states[changed] = (states[changed] + 1) % 4
    cache = write_cache(tmp_path / "cache", replace(dataset, states=states), features, "toy")
    suspects = json.loads(cli("check", cache.path, "--labels", "--json").stdout)["suspects"]
    assert len({each["image"] for each in suspects[:12]} & {dataset.images[row] for row in changed}) >= 9
    assert suspects[0]["likelier"].split()[0] == dataset.vocabulary.states[dataset.states[suspects[0]["row"]]]
    assert not (found := check(cache)).errors  # it has no validation photos, which `fit` does not need
    assert "near-duplicate" not in " ".join(found.notes + found.warnings).lower()
    with pytest.raises(PairspaceError, match="needs a cache"):
        check_labels(dataset)


def test_a_kill_loses_no_finished_head_and_changes_no_result(tmp_path, monkeypatch):
    dataset, features = unsplit(100)
    monkeypatch.setattr(cross_validation, "MANY_PHOTOS", 50)  # so that the network is tried too
    whole, calls = fitted(tmp_path, dataset, features), []

    class Counted(MEMBERS["network"]):
        def __init__(self, task, settings):
            calls.append(1)
            if len(calls) == 4:
                raise KeyboardInterrupt
            super().__init__(task, settings)

    monkeypatch.setattr("pairspace.runs.writer.CHECKPOINT_SECONDS", 0)
    monkeypatch.setitem(MEMBERS, "network", Counted)
    command = "fit", tmp_path / "cache", "--out", tmp_path / "killed"
    cli(*command, fails=True)
    assert json.loads((tmp_path / "killed/run.json").read_text())["format_version"] == 3
    assert "unfinished" in cli("report", tmp_path / "killed", fails=True).stderr
    assert "seed: 0 there, 1 now" in cli(*command, "--seed", 1, fails=True).stderr
    assert "Resuming" in cli(*command).stderr
    resumed = json.loads((tmp_path / "killed/run.json").read_text())
    assert len(calls) == 6 + 3 * ("network" in whole.record.fit["members"])  # the last, and two on the learning curve
    assert resumed["checksums"] == whole.record.checksums and resumed["format_version"] == 3
    monkeypatch.setattr(cross_validation, "learn_member", None)
    assert "already holds this run" in cli(*command).stderr


def test_other_commands_work_on_it_or_say_why_not(run, cache, tmp_path):
    folder = shutil.copytree(run.path.parent, tmp_path / "moved") / "run"
    assert "What to expect" in cli("report", folder).stdout and verify(folder) == []
    trained = sweep(cache, tmp_path / "sweep", {"seed": [0]}, **SMALL | {"epochs": 1}).runs[0].path
    before = unlocked(snapshot(folder) | snapshot(trained))
    for command, message in {
        ("report", folder, trained): "Say where to write their comparison",
        ("report", folder, "--threshold", 0): "has a report of its own",
        ("evaluate", folder, "--topk", 3): "--topk is for",
        ("evaluate", folder, "--split", "val"): "was trained on all 200",
        ("evaluate", folder, "--world", "both"): "no world 'both'",
        ("evaluate", trained, "--pattern", "x"): "describes the photos of --photos",
        ("train", folder / "run.json", "--out", tmp_path / "t"): "made by `fit`",
        ("train", cache.path, "--out", folder): "holds another run",
        ("sweep", cache.path, "--out", folder): "sweep",
        ("fit", cache.path, "--out", trained): "head: kgsp there, blend now",
        ("fit", cache.path, "--out", tmp_path / "t", "--size", 32): "Leave out --size",
    }.items():
        assert message in cli(*command, fails=True).stderr, command
    assert unlocked(snapshot(folder) | snapshot(trained)) == before
    with pytest.raises(PairspaceError, match="evaluate_photos"):
        evaluate_run(folder)
    shutil.rmtree(tmp_path / "moved/cache")
    (other := tmp_path / "moved/cache").symlink_to(cache.path)
    assert "suspect labels cannot be listed" in cli("report", folder).stderr
    assert "is not the cache" in cli("report", folder, "--cache", other, fails=True).stderr
    (folder / "answers.safetensors").write_bytes(b"")
    assert "answers.safetensors" in verify(folder)[0]


def test_of_many_photos_only_enough_are_held_out_but_for_the_check_of_labels(tmp_path, monkeypatch):
    monkeypatch.setattr(cross_validation, "_ENOUGH_HELD_OUT", 100)
    run = fitted(tmp_path, *unsplit())
    estimate = Estimate(run)
    assert (len(estimate.answers), estimate.findings["folds"]) == (pytest.approx(120, abs=6), 2)
    assert "only these of the 300 photos" in summary(estimate)[-1].text
    dataset, features = unsplit()
    states = dataset.states.copy()
    states[:10] = (states[:10] + 1) % 4
    suspects = check_labels(
        write_cache(tmp_path / "changed", replace(dataset, states=states), features, "toy")
    ).suspects
    assert len({suspect.row for suspect in suspects} & set(range(10))) >= 9
