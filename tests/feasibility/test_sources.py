import numpy as np
import pytest
import torch
import transformers

from pairspace import PairspaceError
from pairspace.feasibility import build_feasibility
from pairspace.report import compare_sources
from tests.helpers import cli, shared, toy_data, write_scores
from tests.words.vector_files import FORMATS, VECTORS, WORDS, as_text

DATA = toy_data(("Faux.Leather", "wet", "Nubuck", "Crème"), ("Boots.Mid-Calf", "bell pepper", "dog"))[0]


def cosine(first, second):
    return first @ second / np.linalg.norm(first) / np.linalg.norm(second)


@pytest.fixture
def vector_file(tmp_path):
    (tmp_path / "vectors.txt").write_bytes(as_text(VECTORS))
    return tmp_path / "vectors.txt"


def test_numberbatch_is_downloaded_once_and_gives_cosines(server, tmp_path, monkeypatch, caplog):
    server.files["/numberbatch-en-19.08.txt.gz"] = FORMATS["numberbatch"](VECTORS)
    monkeypatch.setattr("pairspace.words.vectors.NUMBERBATCH_URL", f"{server.url}/numberbatch-en-19.08.txt.gz")
    monkeypatch.setenv("PAIRSPACE_HOME", str(tmp_path))
    server.faults = [404]
    with pytest.raises(PairspaceError, match="--vectors FILE"):
        build_feasibility(DATA)
    scores = build_feasibility(DATA).scores
    assert scores[0, 0] == pytest.approx(
        cosine(VECTORS["faux"] + VECTORS["leather"], VECTORS["boots"] + VECTORS["mid_calf"])
    )
    assert scores[3, 1] == pytest.approx(cosine(VECTORS["crème"], VECTORS["bell_pepper"]))
    assert np.isnan(scores).all(axis=1).tolist() == [False, False, True, False]
    assert "no vector for 'nubuck'" in caplog.text
    (tmp_path / "aliases.csv").write_text("Name;Alias\nnubuck;leather\n")
    assert build_feasibility(DATA, aliases=tmp_path / "aliases.csv").scores[2, 2] == pytest.approx(
        cosine(VECTORS["leather"], VECTORS["dog"])
    )
    assert len(server.requests) == 2
    with pytest.raises(PairspaceError, match="'nubuk', but no such"):
        build_feasibility(DATA, aliases={"nubuk": "leather"})


def test_compcos_matches_its_formula(vector_file):
    states, objects = WORDS[:4], WORDS[4:]
    for seed in range(10):
        data = toy_data(states, objects)[0]
        seen = data.pairs[0] = np.random.default_rng(seed).random((4, 6)) < 0.25
        scores = build_feasibility(data, "compcos", vectors=vector_file).scores
        for s, o in np.ndindex(4, 6):
            by_object = max(
                (cosine(VECTORS[objects[o]], VECTORS[objects[k]]) for k in range(6) if seen[s, k]), default=-1
            )
            by_state = max((cosine(VECTORS[states[s]], VECTORS[states[k]]) for k in range(4) if seen[k, o]), default=-1)
            assert scores[s, o] == pytest.approx(1 if seen[s, o] else (by_object + by_state) / 2)


@pytest.mark.slow
def test_a_text_encoder_knows_what_goes_together():
    data = toy_data(("ripe", "rusty"), ("banana", "Iron.Nail"))[0]
    scores = build_feasibility(data, text_model="sentence-transformers/all-MiniLM-L6-v2", device="cpu").scores
    assert scores.argmax(axis=1).tolist() == [0, 1]


@pytest.mark.slow
@torch.no_grad()
def test_the_language_model_weighs_yes_against_no():
    name = "distilbert/distilgpt2"
    scores = build_feasibility(DATA, "language-model", text_model=name, device="cpu").scores
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    for pair, words in (((0, 0), "faux leather boots mid calf"), ((1, 2), "wet dog")):
        following = (
            model(**tokenizer(f"Question: Is this a {words}? Answer:", return_tensors="pt")).logits[0, -1].softmax(0)
        )
        yes, no = (following[tokenizer.encode(word)[0]].item() for word in (" Yes", " No"))
        assert scores[pair] == pytest.approx((yes - no) / (yes + no), abs=1e-3)


def test_comparing_sources(tmp_path):
    data = toy_data()[0]
    data.pairs[1:] = False
    data.pairs[1, 0, 0] = data.pairs[2, 3, 0] = True  # ten real pairs, two of them unseen, and two others
    scores = np.ones((4, 3))
    scores[0, 0], scores[1, 2], scores[2, 1] = 0, -1, 0.5
    (row,) = compare_sources(data, [write_scores(tmp_path / "s.csv", data.vocabulary, scores)], tmp_path / "out").rows
    assert [str(cell) for cell in row.values()] == ["s.csv", "12", "90.0", "50.0", "50.0", "75.0"]
    assert (tmp_path / "out/figures/sources.pdf").exists()


@pytest.mark.slow
def test_building_from_the_real_pair_lists(tmp_path):
    lists, vectors = shared("czsl/cgqa-pairs"), shared("knowledge/glove-cgqa.txt")
    cli("feasibility", "build", lists, "--vectors", vectors, "--sample", 500, "--out", tmp_path / "s.csv")
    assert " 1,000 " in cli("feasibility", "compare", lists, tmp_path / "s.csv").stdout
