import json

import numpy as np

from pairspace.eval import evaluate, score_files
from tests.eval.brute_force import FIGURES, figures, products
from tests.helpers import RunsCode, cli, write_scores


def test_every_form_of_file_gives_the_same_figures(cache, tmp_path, monkeypatch):
    monkeypatch.setattr(score_files, "_VALUES_PER_READ", 100)
    dataset, rng = cache.dataset, np.random.default_rng(0)
    (states, objects), seen = dataset.labels("test"), dataset.seen
    truths = [np.eye(count)[labels] for count, labels in zip(seen.shape, (states, objects), strict=True)]
    probs = [0.8 * rng.dirichlet(np.ones(truth.shape[1]), len(truth)) + 0.2 * truth for truth in truths]
    scores, labels = products(*probs), {"states": states, "objects": objects, "seen": seen}
    np.save(tmp_path / "a.npy", scores)
    np.savez_compressed(tmp_path / "b.npz", scores=scores.reshape(len(states), -1), **labels)
    np.savez(tmp_path / "c.npz", state_probs=probs[0], object_probs=probs[1])
    np.savez(tmp_path / "d.npz", image_embeddings=scores.reshape(len(states), -1), pair_embeddings=np.eye(seen.size))
    feasible = rng.random(seen.shape) < 0.5
    mask = write_scores(tmp_path / "mask.csv", dataset.vocabulary, feasible.astype(int))
    expected = figures(evaluate(*probs, states, objects, seen, feasible | seen, 2))
    for name in ("a.npy", "b.npz", "c.npz", "d.npz"):
        printed = json.loads(
            cli("evaluate", tmp_path / name, "--data", cache.path, "--feasibility", mask, "--topk", 2, "--json").stdout
        )
        assert [printed[key] for key in FIGURES] == expected
        assert printed["mask_removed"]["pairs"] == (~feasible & ~seen).sum()
    assert "the file's own images, open world, no mask, top-1" in " ".join(
        cli("evaluate", tmp_path / "b.npz").stdout.split()
    )
    assert (
        "differ in `states`"
        in cli("evaluate", tmp_path / "b.npz", "--data", cache.path, "--split", "val", fails=True).stderr
    )
    assert "--data" in cli("evaluate", tmp_path / "a.npy", fails=True).stderr


def test_damaged_and_hostile_files_are_refused(cache, tmp_path):
    scores = np.zeros((len(cache.dataset.rows("test")), 12))
    np.save(tmp_path / "cut.npy", scores)
    (tmp_path / "cut.npy").write_bytes((tmp_path / "cut.npy").read_bytes()[:-9])
    np.save(tmp_path / "code.npy", np.array([[RunsCode(tmp_path / "ran")]]))
    np.savez(tmp_path / "code.npz", scores=scores, seen=np.array([RunsCode(tmp_path / "ran")]))
    np.savez(tmp_path / "other.npz", logits=scores)
    (tmp_path / "text.npz").write_text("no archive")
    messages = {
        "cut.npy": "cut short",
        "code.npy": "type object",
        "code.npz": "cannot be read",
        "other.npz": "holds logits",
        "text.npz": "cannot be read",
    }
    for name, message in messages.items():
        error = cli("evaluate", tmp_path / name, "--data", cache.path, fails=True).stderr
        assert message in error and name in error
    assert not (tmp_path / "ran").exists()
