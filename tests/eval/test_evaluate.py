import json
import multiprocessing
import os
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import torch

from pairspace import PairspaceError
from pairspace.eval import evaluate, evaluate_embeddings, top_pairs
from tests.eval.brute_force import FIGURES, BruteForce, figures, random_case
from tests.helpers import shared

MODULE = sys.modules[evaluate.__module__]  # in its package, the function hides the module of the same name


@pytest.mark.parametrize("name", ["ut-zappos", "medium"])
def test_reference_figures(name):
    arrays = np.load(shared(f"protocol/{name}.npz"))
    rows = json.loads(shared("protocol/expected.json").read_text())[name]
    assert len(rows) == 12
    for row in rows:
        inputs = [arrays[key] for key in ("state_probs", "object_probs", "states", "objects", "seen")]
        result = evaluate(*inputs, row["candidates"] and arrays[row["candidates"]], row["topk"])
        assert [getattr(result, key) for key in FIGURES] == pytest.approx([row[key] for key in FIGURES], abs=1e-6)


@pytest.mark.parametrize("ties", [False, True])
def test_published_figures_match_brute_force(ties):
    for seed in range(120):
        case = random_case(seed, ties)
        result = evaluate(*case)
        assert [getattr(result, key) for key in FIGURES] == pytest.approx(BruteForce.of_products(*case).published()), (
            seed
        )


def test_exact_curve_matches_brute_force_through_ties():
    for seed in range(60):
        case = random_case(seed, ties=True)
        assert list(evaluate(*case).exact.figures().values()) == pytest.approx(BruteForce.of_products(*case).exact()), (
            seed
        )


@pytest.mark.parametrize("ties", [False, True])
def test_hits_and_predictions_match_brute_force(ties):
    for seed in range(60):
        case = random_case(seed, ties)
        result, brute = evaluate(*case), BruteForce.of_products(*case)
        for bias in (-0.25, 0, 0.0625, 0.5):
            hits = brute.hits(bias)
            assert (result.outcomes.hits(bias) == hits).all()
            assert result.at(bias)[1:3] == pytest.approx((hits[brute.is_seen].mean(), hits[~brute.is_seen].mean()))
            best = top_pairs(*case[:2], case[4], case[5], bias, case[6])
            assert [row[row >= 0].tolist() for row in best] == brute.top(bias)


def test_state_and_object_accuracy():
    for seed in range(40):
        case = random_case(seed, ties=seed % 2)
        result = evaluate(*case)
        for probs, true, got in zip(case[:2], case[2:4], (result.state_accuracy, result.object_accuracy), strict=True):
            best = np.argsort(-probs, axis=1, kind="stable")[:, : case[6]]
            assert got == pytest.approx((best == true[:, None]).any(axis=1).mean())


def test_best_bias_reaches_the_best_harmonic_mean():
    for seed in range(30):
        result = evaluate(*random_case(seed, ties=False))
        assert result.at(result.outcomes.best_bias()).hm == pytest.approx(result.exact.best_hm)


def test_scoring_everything_alike_earns_only_the_first_pair():
    seen = np.array([[True, False], [False, True]])
    result = evaluate(np.full((4, 2), 0.5), np.full((4, 2), 0.5), [0, 0, 1, 1], [0, 1, 0, 1], seen)
    assert (result.best_seen, result.best_unseen) == (0.5, 0.5)


def test_tiny_scores_keep_their_order_under_a_large_bias():
    states, objects = np.float32([[1, 0], [1, 0]]), np.float32([[1, 1e-30, 2e-30], [1, 0, 0]])
    seen = np.array([[True, False, False], [False, False, False]])
    assert evaluate(states, objects, [0, 0], [2, 0], seen).best_unseen == 1
    assert top_pairs(states, objects, seen, bias=5, topk=2)[0].tolist() == [2, 1]


def test_threads_and_input_types_change_nothing(monkeypatch):
    case = random_case(4, ties=True)
    expected = evaluate(*case).exact.figures()
    negative_zero = np.where(case[0] == 0, -0.0, case[0])
    for probs in (torch.tensor(case[0], requires_grad=True).bfloat16(), np.asfortranarray(case[0]), negative_zero):
        assert evaluate(probs, case[1].tolist(), *case[2:]).exact.figures() == expected
    monkeypatch.setattr(MODULE, "_VALUES_PER_PART", 10)
    assert evaluate(*case).exact.figures() == expected


def _auc(case):
    return evaluate(*case).auc


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_can_evaluate(monkeypatch):
    monkeypatch.setattr(MODULE, "_VALUES_PER_PART", 10)
    case, threads = random_case(1, ties=False), torch.get_num_threads()
    expected = _auc(case)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(_auc, (case,)).get(60) == expected
    assert torch.get_num_threads() == threads


def test_the_table_of_scores_is_never_formed():
    rng = np.random.default_rng(0)
    probs = [rng.random((2000, n), np.float32) for n in (413, 674)]
    arguments = (*probs, rng.integers(413, size=2000), rng.integers(674, size=2000), rng.random((413, 674)) < 0.1)
    evaluate(*arguments)
    tracemalloc.start()
    evaluate(*arguments)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 0 < peak < 10e6


GOOD = {
    "state_probs": np.full((2, 2), 0.5),
    "object_probs": np.full((2, 3), 0.25),
    "states": [0, 1],
    "objects": [0, 2],
    "seen": np.eye(2, 3, dtype=bool),
}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"state_probs": [[0.5, 0.5], [0.5, np.nan]]}, r"state_probs\[1, 1\] is NaN"),
        ({"state_probs": [[0.5, 0.5], [-np.nan, 0.1]]}, r"state_probs\[1, 0\] is NaN"),
        ({"object_probs": [[0, np.inf, 0], [1, 0, 0]]}, r"object_probs\[0, 1\] is inf"),
        ({"object_probs": [[0, 1, 0], [1, -2, 0]]}, "Apply softmax"),
        ({"state_probs": np.ones(2)}, "state_probs has shape"),
        ({"state_probs": np.ones((3, 2))}, "3 rows"),
        ({"state_probs": [[1], [1, 0]]}, "not a regular array"),
        ({"states": [0, 2]}, r"states\[1\] is 2"),
        ({"objects": [-1, 0]}, r"objects\[0\] is -1"),
        ({"states": [0.0, 1.0]}, "integers"),
        ({"seen": np.eye(3, 2, dtype=bool)}, "seen has shape"),
        ({"candidates": np.full((2, 3), 0.3)}, "must be boolean"),
        ({"seen": np.ones((2, 3), bool)}, "no unseen images"),
        ({"seen": np.zeros((2, 3), bool)}, "no seen images"),
        ({"topk": 0}, "topk"),
        ({"topk": 1.5}, "topk"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(PairspaceError, match=message):
        evaluate(**GOOD | change)


def test_probabilities_over_one_are_refused():
    with pytest.raises(PairspaceError, match="A probability is 7"):
        evaluate(**GOOD | {"state_probs": np.full((2, 2), 7.0)})


@pytest.mark.slow
def test_a_later_process_compiles_nothing_and_loads_no_torch():
    program = """
import sys, numpy as np
from numba.core import event
from pairspace.eval import evaluate
with event.install_recorder("numba:compile") as compiled:
    evaluate(np.eye(2), np.eye(2), [0, 1], [0, 1], [[1, 0], [0, 0]])
print(len(compiled.buffer), "torch" in sys.modules)
"""
    outputs = [subprocess.check_output([sys.executable, "-c", program], text=True) for _ in range(2)]
    assert outputs[1].split() == ["0", "False"]


def test_embeddings_match_brute_force_distances(monkeypatch):
    monkeypatch.setattr(MODULE, "_SCORES_PER_BLOCK", 100)
    for seed in range(20):
        _, _, states, objects, seen, candidates, k = random_case(seed, ties=False)
        rng = np.random.default_rng(seed)
        table = rng.normal(size=(seen.size, 3)) / 2
        images = table[states * seen.shape[1] + objects] + rng.normal(size=(len(states), 3)) / 4
        scores = -np.square(images[:, None] - table).sum(axis=2)
        result = evaluate_embeddings(
            2 * images, table, states, objects, seen, candidates, k, offsets=-np.square(table).sum(1)
        )
        assert figures(result) == pytest.approx(BruteForce(scores, states, objects, seen, candidates, k).published())


@pytest.mark.parametrize("seed", range(12))
def test_with_logarithms_the_bias_is_added_to_those(seed):
    rng = np.random.default_rng(seed)
    states, objects = rng.dirichlet(np.ones(4), 60), rng.dirichlet(np.ones(5), 60)
    labels = rng.integers(4, size=60), rng.integers(5, size=60)
    seen, candidates, k = rng.random((4, 5)) < 0.5, rng.random((4, 5)) < 0.8, 1 + seed % 3
    brute = BruteForce(np.log(states[:, :, None] * objects[:, None]), *labels, seen, candidates, k)
    outcomes = evaluate(states, objects, *labels, seen, candidates, k, logarithms=True).outcomes
    for bias in (-2.0, 0.0, 0.7, 3.0):
        assert (outcomes.hits(bias) == brute.hits(bias)).all()
        assert top_pairs(states, objects, seen, candidates, bias, k, logarithms=True).tolist() == brute.top(bias)
