import gzip
import sys

import numpy as np
import pytest
import torch

from pairspace import PairspaceError
from pairspace.feasibility import Feasibility, build_feasibility, read_feasibility
from pairspace.report import compare_sources
from pairspace.words import text_models, vector_files
from pairspace.words import vectors as embeddings
from pairspace.words.names import plain_words, resolve
from pairspace.words.vector_files import read_vectors
from tests.helpers import cli, shared, toy_data, write_scores

WORDS = ["faux", "leather", "wet", "boots", "mid_calf", "bell_pepper", "bell", "dog", "crème", "other"]
VECTORS = dict(zip(WORDS, np.random.default_rng(0).normal(size=(len(WORDS), 6)).round(4), strict=True))
DATA = toy_data(("Faux.Leather", "wet", "Nubuck", "Crème"), ("Boots.Mid-Calf", "bell pepper", "dog"))[0]


def as_text(vectors, header=True, prefix="", end="\n"):
    lines = [f"{prefix}{word} {' '.join(map(str, vector))}{end}" for word, vector in vectors.items()]
    return (f"{len(vectors)} {len(next(iter(vectors.values())))}{end}" * header + "".join(lines)).encode()


def as_binary(vectors, end=b"\n"):
    entries = (word.encode() + b" " + np.asarray(vector, "<f4").tobytes() + end for word, vector in vectors.items())
    return f"{len(vectors)} {len(next(iter(vectors.values())))}\n".encode() + b"".join(entries)


FORMATS = {
    "glove": lambda vectors: as_text(vectors, header=False),
    "fasttext": lambda vectors: as_text(vectors, end=" \n"),
    "windows": lambda vectors: b"\xef\xbb\xbf" + as_text(vectors, end="\r\n").replace(b" ", b"\t"),
    "numberbatch": lambda vectors: gzip.compress(as_text(vectors)),
    "multilingual": lambda vectors: as_text(
        {"/c/de/wet": 0 * next(iter(vectors.values())) + 1} | {f"/c/en/{w}": v for w, v in vectors.items()}
    ),
    "binary": as_binary,
    "binary.gz": lambda vectors: gzip.compress(as_binary(vectors, end=b"")),
}


def cosine(first, second):
    return first @ second / np.linalg.norm(first) / np.linalg.norm(second)


@pytest.fixture
def vector_file(tmp_path):
    (tmp_path / "vectors.txt").write_bytes(as_text(VECTORS))
    return tmp_path / "vectors.txt"


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_gives_just_the_words_asked_for(tmp_path, name):
    rng = np.random.default_rng(1)
    for width in (6, 50, 300, *rng.integers(6, 40, 20)):
        vectors = {word: rng.normal(size=width).round(4) for word in rng.permutation(WORDS).tolist()}
        (tmp_path / "v").write_bytes(FORMATS[name](vectors))
        found = read_vectors(tmp_path / "v", {"wet", "crème", "mid_calf", "absent"})
        assert set(found) == {"wet", "crème", "mid_calf"}
        assert all(np.allclose(found[word], vectors[word], atol=1e-6) for word in found)


def test_an_exact_spelling_wins_and_words_may_hold_spaces(tmp_path):
    (tmp_path / "v").write_text("Wet 1 1\nwet 2 2\nWET 3 3\nDog 4 4\n. . . 5 5\nBell Pepper 6 6\n")
    found = read_vectors(tmp_path / "v", {"wet", "dog", "bell_pepper"})
    assert {word: vector[0] for word, vector in found.items()} == {"wet": 2, "dog": 4, "bell_pepper": 6}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (gzip.compress(as_text(VECTORS))[:-30], "cut short"),
        (as_binary(VECTORS)[:-9], "has 9 vectors, and its first line says 10"),
        (b"cat 1 2 3\nwet 1 x 3\n", "line 2 is not a word and 3 finite numbers"),
        (b"cat 1 2 3\nwet 1 2\n", "line 2 has too few"),
        (b"<!DOCTYPE html PUBLIC x>", "line 1"),
        (b"PK\x03\x04...", "zip archive"),
    ],
)
def test_a_bad_vector_file_is_named(tmp_path, content, message):
    (tmp_path / "v").write_bytes(content)
    with pytest.raises(PairspaceError, match=message):
        read_vectors(tmp_path / "v", {"wet"})


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("Faux.Leather", ["faux", "leather"]),
        ("Boots.Mid-Calf", ["boots", "mid_calf"]),
        ("bell pepper", ["bell_pepper"]),
        ("1. BellPepper", ["bell_pepper"]),
        ("Boots.and.Leather", ["boots", "leather"]),
    ],
)
def test_names_resolve_to_the_longest_known_phrases(name, keys):
    assert resolve(plain_words(name), VECTORS) == (keys, [])


def test_numberbatch_is_downloaded_once_and_gives_cosines(server, tmp_path, monkeypatch, caplog):
    server.files["/numberbatch-en-19.08.txt.gz"] = FORMATS["numberbatch"](VECTORS)
    monkeypatch.setattr(embeddings, "NUMBERBATCH_URL", f"{server.url}/numberbatch-en-19.08.txt.gz")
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


def test_a_text_encoder_knows_what_goes_together():
    data = toy_data(("ripe", "rusty"), ("banana", "Iron.Nail"))[0]
    scores = build_feasibility(data, text_model="sentence-transformers/all-MiniLM-L6-v2", device="cpu").scores
    assert scores.argmax(axis=1).tolist() == [0, 1]


@torch.no_grad()
def test_the_language_model_weighs_yes_against_no():
    name = "distilbert/distilgpt2"
    scores = build_feasibility(DATA, "language-model", text_model=name, device="cpu").scores
    tokenizer, model = text_models._load(name, "AutoModelForCausalLM", "cpu")
    for pair, words in (((0, 0), "faux leather boots mid calf"), ((1, 2), "wet dog")):
        following = (
            model(**tokenizer(f"Question: Is this a {words}? Answer:", return_tensors="pt")).logits[0, -1].softmax(0)
        )
        yes, no = (following[tokenizer.encode(word)[0]].item() for word in (" Yes", " No"))
        assert scores[pair] == pytest.approx((yes - no) / (yes + no), abs=1e-3)


def test_a_missing_extra_names_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(PairspaceError, match=r'pip install "\.\[hub\]"'):
        build_feasibility(DATA, "language-model")


def test_a_saved_table_reads_back_and_is_not_overwritten(tmp_path):
    vocabulary = toy_data(("=1+1", "'-x", "NA"), ("a,b", "007"))[0].vocabulary
    scores = np.array([[1e-9, -0.5], [np.nan, 0], [1, 0.123456]])
    Feasibility("x", vocabulary, scores).save(tmp_path / "s.csv")
    assert "\n'=1+1," in (tmp_path / "s.csv").read_text()
    np.testing.assert_array_equal(read_feasibility(tmp_path / "s.csv", vocabulary).scores, scores)
    with pytest.raises(PairspaceError, match="--overwrite"):
        Feasibility("x", vocabulary, scores).save(tmp_path / "s.csv")


def test_table_6():
    lines = cli("feasibility", "show", shared("knowledge/mit_conceptnet.npy")).stdout.splitlines()
    assert lines[2].startswith("painted paint")
    assert "grimy balloon" in lines[2]


def test_comparing_sources(tmp_path):
    data = toy_data()[0]
    data.pairs[1:] = False
    data.pairs[1, 0, 0] = data.pairs[2, 3, 0] = True  # ten real pairs, two of them unseen, and two others
    scores = np.ones((4, 3))
    scores[0, 0], scores[1, 2], scores[2, 1] = 0, -1, 0.5
    (row,) = compare_sources(data, [write_scores(tmp_path / "s.csv", data.vocabulary, scores)], tmp_path / "out").rows
    assert [str(cell) for cell in row.values()] == ["s.csv", "12", "90.0", "50.0", "50.0", "75.0"]
    assert (tmp_path / "out/figures/sources.pdf").exists()


def test_building_from_the_real_pair_lists(tmp_path):
    lists, vectors = shared("czsl/cgqa-pairs"), shared("knowledge/glove-cgqa.txt")
    cli("feasibility", "build", lists, "--vectors", vectors, "--sample", 500, "--out", tmp_path / "s.csv")
    assert " 1,000 " in cli("feasibility", "compare", lists, tmp_path / "s.csv").stdout


def test_a_typeset_apostrophe_is_a_plain_one():
    assert plain_words("Women’s boots") == "women's boots"


def test_a_label_of_many_words_finds_its_own_vector(tmp_path):
    (tmp_path / "v.txt").write_text("Shoes.Sneakers.and.Athletic.Shoes 1 2\nshoes 5 5\n")
    assert embeddings.from_file(tmp_path / "v.txt", ["shoes sneakers and athletic shoes"]).tolist() == [[1, 2]]


@pytest.mark.parametrize(
    "word",
    ["काला", "சிவப்பு", "น้ำแข็ง", "أَحْمَر", "שָׁחוֹר", "ọ̀gẹ̀dẹ̀", "نیم\u200cپز", "\u095bर्द", "cre\u0300me", "col·liri", "དམར་པོ"],
)
def test_combining_marks_and_joiners_are_part_of_their_word(tmp_path, word):
    (tmp_path / "v").write_text(f"{word[0]} 9 9\n{word} 1 2\nwet 3 4\n", "utf-8")
    texts = [plain_words(word), plain_words(f"Wet.{word}")]
    assert embeddings.from_file(tmp_path / "v", texts).tolist() == [[1, 2], [2, 3]]


@pytest.mark.parametrize("name", ["glove", "windows", "binary"])
def test_entries_may_cross_the_blocks_that_a_file_is_read_in(tmp_path, monkeypatch, name):
    content = FORMATS[name](VECTORS)
    for step in range(1, 40):
        blocks = [content[:100], *(content[at : at + step] for at in range(100, len(content), step))]
        monkeypatch.setattr(vector_files, "unpacked", lambda _, blocks=blocks: iter(blocks))
        found = read_vectors(tmp_path, set(WORDS))
        np.testing.assert_allclose([found[word] for word in WORDS], list(VECTORS.values()), atol=1e-6)
