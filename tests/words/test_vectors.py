import gzip

import numpy as np
import pytest

from pairspace import PairspaceError
from pairspace.words.names import plain_words
from pairspace.words.vectors import read_vectors, vectors_from_file
from tests.words.vector_files import FORMATS, VECTORS, WORDS, as_binary, as_text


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
        (b"wet 1 1\nWet 2 2\nwet 3 3\n", "line 3 gives 'wet' a second vector"),
    ],
)
def test_a_bad_vector_file_is_named(tmp_path, content, message):
    (tmp_path / "v").write_bytes(content)
    with pytest.raises(PairspaceError, match=message):
        read_vectors(tmp_path / "v", {"wet"})


def test_a_label_of_many_words_finds_its_own_vector(tmp_path):
    (tmp_path / "v.txt").write_text("Shoes.Sneakers.and.Athletic.Shoes 1 2\nshoes 5 5\n")
    assert vectors_from_file(tmp_path / "v.txt", ["shoes sneakers and athletic shoes"]).tolist() == [[1, 2]]


@pytest.mark.parametrize(
    "word",
    ["काला", "சிவப்பு", "น้ำแข็ง", "أَحْمَر", "שָׁחוֹר", "ọ̀gẹ̀dẹ̀", "نیم\u200cپز", "\u095bर्द", "cre\u0300me", "col·liri", "དམར་པོ"],
)
def test_combining_marks_and_joiners_are_part_of_their_word(tmp_path, word):
    (tmp_path / "v").write_text(f"{word[0]} 9 9\n{word} 1 2\nwet 3 4\n", "utf-8")
    texts = [plain_words(word), plain_words(f"Wet.{word}")]
    assert vectors_from_file(tmp_path / "v", texts).tolist() == [[1, 2], [2, 3]]


@pytest.mark.parametrize("name", ["glove", "windows", "binary"])
def test_entries_may_cross_the_blocks_that_a_file_is_read_in(tmp_path, monkeypatch, name):
    content = FORMATS[name](VECTORS)
    for step in range(1, 40):
        blocks = [content[:100], *(content[at : at + step] for at in range(100, len(content), step))]
        monkeypatch.setattr("pairspace.words.vectors.unpacked", lambda _, blocks=blocks: iter(blocks))
        found = read_vectors(tmp_path, set(WORDS))
        np.testing.assert_allclose([found[word] for word in WORDS], list(VECTORS.values()), atol=1e-6)


@pytest.mark.parametrize("blank", ["", " ", "\t", "\u00a0"])
def test_a_blank_word_is_passed_over(tmp_path, blank):
    (tmp_path / "v").write_text(f"3 2\n{blank} 1 0.25 \nwet 3 4 \n{blank} 5 6 \n", "utf-8")
    assert {word: list(vector) for word, vector in read_vectors(tmp_path / "v", {"wet", "1"}).items()} == {
        "wet": [3, 4]
    }
