import pytest

from pairspace import PairspaceError
from pairspace.data import Vocabulary
from pairspace.words.names import plain_vocabulary, plain_words, resolve
from tests.words.vector_files import VECTORS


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


def test_a_typeset_apostrophe_is_a_plain_one():
    assert plain_words("Women’s boots") == "women's boots"


@pytest.mark.parametrize("states", [("grade A+", "grade A-"), ("<5 mm", ">5 mm"), ("-5 C", "5 C")])
def test_labels_with_the_same_words_need_aliases(states):
    vocabulary = Vocabulary(states, ("egg",))
    with pytest.raises(PairspaceError, match=r"both read as the words .* --aliases"):
        plain_vocabulary(vocabulary, None)
    assert plain_vocabulary(vocabulary, dict(zip(states, ("good", "poor"), strict=True))).states == ("good", "poor")
