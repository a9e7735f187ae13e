"""From a label such as `Boots.Mid-Calf` to the words that a source may know."""

import re
import unicodedata
from collections.abc import Container, Iterable, Mapping
from itertools import combinations
from pathlib import Path

from pairspace.data.dataset import Vocabulary
from pairspace.data.readers.tables import read_table
from pairspace.data.readers.text import name_key, tidy
from pairspace.errors import PairspaceError, some
from pairspace.storage.files import PathLike

_LINKS = {"a", "an", "and", "of", "or", "the", "with"}  # they say nothing, and would drag an average about


def plain_words(name: str) -> str:
    """`1. Bell Pepper`, `bell_pepper` and `BellPepper` all give `bell pepper`."""
    name = re.sub(r"^\d+[.)]\s+", "", tidy(name)).replace("’", "'")
    name = re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", " ", name)
    marks = "".join(it for it in set(name.lower()) if unicodedata.category(it).startswith("M"))
    word = rf"[^\W_](?:[^\W_]|[{marks}\u200c\u200d]|[·་](?=\w))*"  # marks, joiners and syllables' dots are within it
    return " ".join(re.findall(rf"{word}(?:'{word})?", name.lower())) or name


def spellings(text: str) -> set[str]:
    """Every run of the text's words, joined by _: all the keys that `resolve` may ask for."""
    words = text.split()
    return {"_".join(words[start:stop]) for start, stop in combinations(range(len(words) + 1), 2)}


def resolve(text: str, known: Container[str]) -> tuple[list[str], list[str]]:
    """The keys that cover the text, longest phrases first, and the words that no key covers."""
    words = text.split()
    keys: list[str] = []
    lacking: list[str] = []
    while words:
        size = next((n for n in range(len(words), 1, -1) if "_".join(words[:n]) in known), 1)
        key, words = "_".join(words[:size]), words[size:]
        if key not in _LINKS or key == text:
            (keys if key in known else lacking).append(key)
    return keys, lacking


def plain_vocabulary(vocabulary: Vocabulary, aliases: PathLike | Mapping[str, str] | None) -> Vocabulary:
    """The same vocabulary in plain words, with the user's aliases in place of the names that have one."""
    given = aliases if isinstance(aliases, Mapping) else _read_aliases(Path(aliases)) if aliases else {}
    names = {name_key(name) for name in (*vocabulary.states, *vocabulary.objects)}
    if strangers := [name for name in given if name_key(name) not in names]:
        raise PairspaceError(
            f"There are aliases for {some(map(repr, strangers))}, but no such state or object. Check the spelling."
        )
    by_key = {name_key(name): alias for name, alias in given.items()}

    def plain(labels: Iterable[str]) -> tuple[str, ...]:
        return tuple(plain_words(by_key.get(name_key(label), label)) for label in labels)

    return Vocabulary(plain(vocabulary.states), plain(vocabulary.objects))


def _read_aliases(path: Path) -> dict[str, str]:
    aliases: dict[str, str] = {}
    for number, cells in read_table(path, {"name": ("name", "label"), "alias": ("alias",)}, ("name", "alias")):
        if not cells["name"] or not cells["alias"]:
            raise PairspaceError(f"{path}, row {number} lacks its name or its alias. Fill it in, or delete the row.")
        if aliases.setdefault(name_key(cells["name"]), cells["alias"]) != cells["alias"]:
            raise PairspaceError(f"{path}, row {number} gives {cells['name']!r} a second alias. Keep one.")
    return aliases
