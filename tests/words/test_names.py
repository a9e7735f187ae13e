import pytest

from pairspace.words.names import plain_words, resolve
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
