import json
import re
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch

from pairspace import PairspaceError
from pairspace.eval import Stream, evaluate, stream
from pairspace.runtime.threads import core_count
from tests.eval.brute_force import FIGURES, BruteForce, figures, products, random_case
from tests.helpers import shared

SEEN = np.eye(2, 3, dtype=bool)


def streamed(scores, states, objects, *arguments, size=7, **options):
    evaluator = Stream(*arguments, **options)
    for start in range(0, len(states), size):
        evaluator.update(*(column[start : start + size] for column in (scores, states, objects)))
    return evaluator


@pytest.mark.parametrize("ties", [False, True])
def test_any_scores_match_brute_force(ties, monkeypatch):
    monkeypatch.setattr(stream, "_VALUES_PER_PART", 40)
    for seed in range(80):
        _, _, states, objects, seen, candidates, k = random_case(seed, ties)
        rng, size = np.random.default_rng(seed), (len(states), seen.size)
        scores = (rng.integers(-4, 5, size) / 16 if ties else rng.normal(size=size)).astype(
            rng.choice(["f2", "f4", "f8"])
        )
        pairs, columns, allowed = None, np.arange(seen.size), candidates
        if seed % 2:  # a shuffled list of some of the pairs
            listed = rng.random(seen.shape) < 0.5
            listed[states, objects] = True
            columns, allowed = (
                rng.permutation(np.flatnonzero(listed)),
                listed if candidates is None else listed & candidates,
            )
            pairs = np.stack(np.divmod(columns, seen.shape[1]), axis=1)
        evaluator = streamed(scores[:, columns], states, objects, seen, candidates, k, pairs=pairs)
        result, brute = evaluator.result(), BruteForce(scores, states, objects, seen, allowed, k)
        assert figures(result) == pytest.approx(brute.published()), seed
        assert not ties or list(result.exact.figures().values()) == pytest.approx(brute.exact()), seed
        for bias in (-0.125, 0, 0.25):
            assert [row[row >= 0].tolist() for row in evaluator.top_pairs(bias)] == brute.top(bias)
        tops = brute.top(0)
        in_top = [true in [pair // seen.shape[1] for pair in top] for true, top in zip(states, tops, strict=True)]
        assert result.state_accuracy == pytest.approx(np.mean(in_top))


@pytest.mark.parametrize("name", ["ut-zappos", "medium"])
def test_reference_figures(name):
    arrays = dict(np.load(shared(f"protocol/{name}.npz")))
    scores = products(arrays["state_probs"], arrays["object_probs"])
    for row in json.loads(shared("protocol/expected.json").read_text())[name]:
        given = arrays["seen"], row["candidates"] and arrays[row["candidates"]], row["topk"]
        result = streamed(scores, arrays["states"], arrays["objects"], *given, size=500).result()
        assert figures(result) == pytest.approx([row[key] for key in FIGURES], abs=1e-6)
        assert result.at(result.best_hm_bias).hm == result.best_hm


def test_minus_infinity_rules_a_pair_out():
    state_probs, object_probs, states, objects, seen, candidates, k = random_case(4, ties=False)
    scores = np.where(candidates, products(state_probs, object_probs), -np.inf)
    expected = evaluate(state_probs, object_probs, states, objects, seen, candidates, k)
    assert figures(streamed(scores, states, objects, seen, None, k).result()) == figures(expected)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_tensors_in_half_precision_with_gradients(device):
    _, _, states, objects, seen, *_ = random_case(1, ties=False)
    scores = torch.randn(seen.size, len(states), device=device, requires_grad=True).bfloat16().T
    labels = (torch.tensor(column, device=device) for column in (states, objects))
    brute = BruteForce(scores.detach().float().cpu().numpy(), states, objects, seen, None, 1)
    assert figures(streamed(scores, *labels, torch.tensor(seen)).result()) == pytest.approx(brute.published())


def test_memory_does_not_grow_with_the_batch():
    seen = np.random.default_rng(0).random((413, 674)) < 0.02
    scores, labels = np.zeros((128, seen.size), np.float16), np.zeros(128, int)
    streamed(scores[:1], labels[:1], labels[:1], seen)
    tracemalloc.start()
    streamed(scores, labels, labels, seen, size=128)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8e6 + 4e6 * core_count()


@pytest.mark.parametrize(
    ("scores", "options", "message"),
    [
        ([[0, 0, 0, 0, np.nan, 0]], {}, r"Image 0 has the score nan for the pair \(1, 1\)"),
        ([[0, np.inf, 0, 0, 0, 0]], {}, r"score inf for the pair \(0, 1\)"),
        (np.zeros((1, 5)), {}, "a row of 6 scores"),
        (np.zeros((1, 3, 2)), {}, "a row of 6 scores"),
        (np.zeros((2, 6)), {}, "Give 2 integers"),
        (np.full((1, 6), "1"), {}, "real numbers"),
        (np.zeros((1, 2)), {"pairs": [[0, 1], [0, 1]]}, r"lists \(0, 1\) twice"),
        (np.zeros((1, 2)), {"pairs": [[0, 1], [0, 3]]}, "from 0 to 2"),
        (np.zeros((1, 2)), {"pairs": [[0, 1], [0, 2]]}, r"true pair \(0, 0\) of an image is not in"),
        (np.zeros((1, 6)), {}, "no unseen images"),
    ],
)
def test_bad_batches_are_refused(scores, options, message):
    with pytest.raises(PairspaceError, match=message):
        streamed(scores, [0], [0], SEEN, **options).result()


def test_the_documented_replacement_runs():
    page = (Path(__file__).parents[2] / "docs/evaluation.md").read_text(encoding="utf-8")
    code = next(block for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "Stream(" in block)
    assert len(code.strip().splitlines()) <= 10
    state_probs, object_probs, states, objects, seen, *_ = random_case(3, ties=False)
    every, scores = (
        [(s, o) for s in range(seen.shape[0]) for o in range(seen.shape[1])],
        products(state_probs, object_probs),
    )
    names = {"train_pairs": [pair for pair in every if seen[pair]], "pairs": every, "model": lambda x: x}
    names |= {
        "n_states": seen.shape[0],
        "n_objects": seen.shape[1],
        "loader": [(scores.reshape(len(states), -1), states, objects)],
    }
    exec(code, names)
    assert figures(names["result"]) == figures(evaluate(state_probs, object_probs, states, objects, seen))
