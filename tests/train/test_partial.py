import itertools
import json
from dataclasses import replace

import numpy as np
import pytest
import torch

from pairspace import PairspaceError
from pairspace.data.partial import hide_labels
from pairspace.features import write_cache
from pairspace.heads import Batch, Task
from pairspace.heads.noise import Noise
from pairspace.heads.pseudo_labels import PseudoLabels
from pairspace.heads.registry import build_head
from pairspace.report import write_report
from pairspace.runs import evaluate_run
from pairspace.settings import STRATEGIES, Settings
from pairspace.storage.unpickle import load_pickle
from pairspace.train import sweep, train
from tests.helpers import SMALL, cli, shared, toy_data, write_scores

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


@pytest.fixture
def scores(cache, tmp_path):
    return write_scores(tmp_path / "s.csv", cache.dataset.vocabulary, np.linspace(-0.15, 0.9, 12).reshape(4, 3))


def guesses(strategy, probabilities, feasibility, objects, device="cpu"):
    """State pseudo-labels for images that have only these objects."""
    noise, objects = Noise(), torch.tensor(objects, device=device)
    noise.seed([0], objects.device)
    guess = PseudoLabels(Task(1, 4, 3, feasibility), Settings(pseudo_labels=strategy), noise).to(device)
    logits = torch.tensor(probabilities, device=device).log().expand(len(objects), -1)
    states, same = guess(logits, torch.zeros(len(objects), 3, device=device), torch.full_like(objects, -1), objects)
    assert torch.equal(same, objects)
    return states.cpu().numpy()


@pytest.mark.parametrize("device", DEVICES)
def test_equation_5_draws_in_proportion_to_probability_times_feasibility(device):
    probabilities, n = [0.7, 0.2, 0.05, 0.05], 40_000
    feasibility = np.array([[-0.5, 0, 0.4], [0.1, -1, np.nan], [0.6, 0, 0.4], [0.5, 0, 0]])
    drawn = guesses("knowledge", probabilities, feasibility, [0] * n + [1] * n + [2] * n, device).reshape(3, n)
    for labels, weights in ((drawn[0], [0, 0.1, 0.6, 0.5]), (drawn[2], [0.4, 0.4, 0.4, 0])):
        expected = np.multiply(probabilities, weights)
        shares = np.bincount(labels, minlength=4) / n
        assert shares == pytest.approx(expected / expected.sum(), abs=0.01)
        assert not shares[expected == 0].any()
    assert (drawn[1] == -1).all()  # that object has no feasible state


def test_the_other_strategies():
    soft, sure = [0.7, 0.2, 0.05, 0.05], [0.01, 0.97, 0.01, 0.01]
    assert np.bincount(guesses("gumbel", soft, None, [0] * 40_000)) / 40_000 == pytest.approx(soft, abs=0.01)
    assert [guesses("confident", p, None, [0])[0] for p in (soft, sure)] == [-1, 1]
    assert guesses("none", sure, None, [0])[0] == -1


def test_a_missing_label_adds_no_loss():
    head, features = build_head(Task(5, 4, 3), Settings(options={"depth": 1})), torch.rand(2, 5)
    loss = head.loss(Batch(features, torch.tensor([2, -1]), torch.tensor([-1, 1])))
    states, objects = head.probabilities(features)
    torch.testing.assert_close(loss, -(states[0, 2].log() + objects[1, 1].log()) / 2)
    assert head.loss(Batch(features, torch.tensor([-1, -1]), torch.tensor([0, 1]))).isfinite()


def test_half_keeps_every_state_and_object_whenever_that_is_possible():
    rng, dataset = np.random.default_rng(0), toy_data()[0]
    outcomes = set()
    for seed in range(150):
        small = dataset.subset(rng.choice(dataset.rows("train"), rng.integers(5, 10)))
        everything = set(small.states), set(small.objects)
        choices = map(np.array, itertools.product([False, True], repeat=len(small)))
        possible = any((set(small.states[keeps]), set(small.objects[~keeps])) == everything for keeps in choices)
        outcomes.add(possible)
        if possible:
            hidden = hide_labels(small, "half", seed)
            assert ((hidden.states < 0) != (hidden.objects < 0)).all()
            assert (set(hidden.states) - {-1}, set(hidden.objects) - {-1}) == everything
        else:
            with pytest.raises(PairspaceError, match="too few training images"):
                hide_labels(small, "half", seed)
    assert outcomes == {True, False}
    first, again, other = (hide_labels(dataset, "half", seed) for seed in (0, 0, 1))
    assert first.digest() == again.digest() != other.digest()
    assert (first.states < 0).sum() == (first.objects < 0).sum() == 180


def test_the_authors_file(tmp_path):
    dataset = toy_data(images=38_328)[0]
    choices = np.array(load_pickle(shared("czsl/partial_utzappos_split.pkl")))
    states, objects = hide_labels(dataset, str(shared("czsl/partial_utzappos_split.pkl"))).labels("train")
    assert ((states >= 0) == (choices == 0)).all()
    assert ((objects >= 0) == (choices == 1)).all()
    with pytest.raises(PairspaceError, match="30,338 entries, and the data set has 22,998"):
        hide_labels(dataset, str(shared("czsl/partial_mitstates_split.pkl")))


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_neither_hidden_labels_nor_seen_pairs_reach_training_or_the_mask(cache, scores, tmp_path, strategy):
    dataset, features = toy_data()
    blanked = hide_labels(dataset, "half")
    blanked = replace(blanked, pairs=~blanked.pairs)
    options = SMALL | {"feasibility": scores, "pseudo_labels": strategy}
    runs = [
        train(cache, tmp_path / "a", partial="half", **options),
        train(write_cache(tmp_path / "c", blanked, features, "toy"), tmp_path / "b", **options),
    ]
    assert [entry["loss"] for entry in runs[0].history] == [entry["loss"] for entry in runs[1].history]
    first, second = map(evaluate_run, runs)
    assert (first.predicted_pairs() == second.predicted_pairs()).all()
    assert (first.candidates == second.candidates).all()
    assert (~first.candidates & dataset.seen).any()


@pytest.mark.parametrize("device", DEVICES)
def test_stacked_heads_draw_the_pseudo_labels_they_would_alone(cache, scores, tmp_path, device):
    other = write_scores(tmp_path / "t.csv", cache.dataset.vocabulary, np.linspace(0.9, 0.1, 12).reshape(4, 3))
    grid, options = {"seed": [0, 1], "feasibility": [scores, other]}, SMALL | {"partial": "half", "device": device}
    stacked, alone = (sweep(cache, tmp_path / str(stack), grid, stack=stack, **options).runs for stack in (True, False))
    assert [run.history[0]["loss"] for run in stacked] == pytest.approx(
        [run.history[0]["loss"] for run in alone], rel=1e-4
    )


def test_selection_and_figures_are_at_zero_bias(cache, scores, tmp_path):
    run = train(cache, tmp_path / "r", partial="half", feasibility=scores, **SMALL | {"epochs": 12, "lr": 0.02})
    assert run.settings.pseudo_labels == "knowledge"
    assert run.best_epoch == 1 + np.argmax([entry["hm"] for entry in run.history])
    printed, evaluation = json.loads(cli("evaluate", run.path, "--json").stdout), evaluate_run(run)
    hits, is_seen = evaluation.predicted_pairs() == cache.dataset.true_pairs("test"), evaluation.outcomes.is_seen
    assert (printed["seen"], printed["unseen"]) == (hits[is_seen].mean(), hits[~is_seen].mean())
    assert printed["hm"] <= printed["exact"]["best_hm"]
    assert "AUC" not in cli("evaluate", run.path).stdout
    assert "AUC" in cli("evaluate", run.path, "--biased").stdout


def test_with_no_known_pair_plain_accuracy_decides(tmp_path):
    dataset, features = toy_data()
    blanked = hide_labels(dataset, "half")
    blanked.pairs[0] = False
    cache = write_cache(tmp_path / "c", blanked, features, "toy")
    swept = sweep(cache, tmp_path / "s", {"depth": [1, 2]}, **SMALL)
    evaluation = evaluate_run(swept.runs[0])
    assert evaluation.as_dict()["accuracy"] == (evaluation.predicted_pairs() == dataset.true_pairs("test")).mean()
    assert "Ranked by validation Accuracy" in write_report(swept).path.read_text(encoding="utf-8")


def test_the_ablation(cache, scores, tmp_path):
    flags = ("--partial", "half", "--feasibility", scores, "--seed", 0, "--epochs", 2, "--widths", 8)
    printed = cli("ablate", "pseudo-labels", cache.path, "--out", tmp_path / "a", *flags).stdout
    rows = [line.split()[0] for line in printed.splitlines() if line.startswith(STRATEGIES)]
    with_and_without_mask = [name for name in STRATEGIES for _ in range(2)]
    assert rows == [*STRATEGIES] * 2 + with_and_without_mask * 2 + [*STRATEGIES]  # each split, then training
    assert (tmp_path / "a/report/figures/pseudo-labels.png").exists()


def test_what_would_leak_or_do_nothing_is_refused(cache, scores, tmp_path):
    leaky = np.where(cache.dataset.seen, 1, np.linspace(0, 0.9, 12).reshape(4, 3))
    cases = [
        (
            {"partial": "half", "feasibility": write_scores(tmp_path / "l.csv", cache.dataset.vocabulary, leaky)},
            "gives away",
        ),
        ({"partial": "half", "feasibility": scores, "mask_seen": False}, "no mask can spare"),
        ({"partial": "half", "pseudo_labels": "knowledge"}, "Add --feasibility"),
        ({"pseudo_labels": "gumbel"}, "Add --partial"),
    ]
    for settings, message in cases:
        with pytest.raises(PairspaceError, match=message):
            train(cache, tmp_path / "r", **settings)
    with pytest.raises(PairspaceError, match="a sweep for each"):
        sweep(cache, tmp_path / "s", {"partial": [None, "half"]})
