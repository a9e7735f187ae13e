"""From a label such as `Boots.Mid-Calf` to the words that a source may know."""

import re
import unicodedata
from collections.abc import Container, Iterable, Mapping
from itertools import combinations
from pathlib import Path

from pairspace.data.dataset import Vocabulary
from pairspace.data.tables import read_table
from pairspace.data.text import name_key, tidy
from pairspace.errors import PairspaceError, some
from pairspace.storage.files import PathLike

_STOP_WORDS = {"a", "an", "and", "of", "or", "the", "with"}  # they say nothing, and would drag an average about


def plain_words(name: str) -> str:
    """A label in lower-case words: `1. Bell Pepper`, `bell_pepper` and `BellPepper` all give `bell pepper`."""
    name = re.sub(r"^\d+[.)]\s+", "", tidy(name))  # a list's number
    name = name.replace("’", "'")
    name = re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", " ", name)  # camel case
    lower_case = name.lower()
    # Beside letters and digits, a word may hold combining marks, joiners, and the dots between syllables.
    marks = "".join(character for character in set(lower_case) if unicodedata.category(character).startswith("M"))
    word = rf"[^\W_](?:[^\W_]|[{marks}\u200c\u200d]|[·་](?=\w))*"
    words = re.findall(rf"{word}(?:'{word})?", lower_case)
    return " ".join(words) or name


def spellings(text: str) -> set[str]:
    """Every run of the text's words, joined by _: all the keys that `resolve` may ask for."""
    words = text.split()
    return {"_".join(words[start:stop]) for start, stop in combinations(range(len(words) + 1), 2)}


def resolve(text: str, known: Container[str]) -> tuple[list[str], list[str]]:
    """The keys that cover the text, longest phrases first, and the words that no key covers."""
    words = text.split()
    keys = []
    unknown = []
    while words:
        length = len(words)
        while length > 1 and "_".join(words[:length]) not in known:
            length -= 1
        key = "_".join(words[:length])
        words = words[length:]
        if key in _STOP_WORDS and key != text:
            continue
        if key in known:
            keys.append(key)
        else:
            unknown.append(key)
    return keys, unknown


def plain_vocabulary(vocabulary: Vocabulary, aliases: PathLike | Mapping[str, str] | None) -> Vocabulary:
    """The same vocabulary in plain words, with the user's aliases in place of the names that have one."""
    if not isinstance(aliases, Mapping):
        aliases = _read_aliases(Path(aliases)) if aliases else {}
    known = {name_key(name) for name in (*vocabulary.states, *vocabulary.objects)}
    unknown = [name for name in aliases if name_key(name) not in known]
    if unknown:
        raise PairspaceError(
            f"There are aliases for {some(map(repr, unknown))}, but no such state or object. Check the spelling."
        )
    alias_by_key = {name_key(name): alias for name, alias in aliases.items()}

    def plain(labels: Iterable[str]) -> tuple[str, ...]:
        texts = {label: alias_by_key.get(name_key(label), label) for label in labels}
        first_label: dict[str, str] = {}
        for label, text in texts.items():
            other = first_label.setdefault(plain_words(text), label)
            if text != texts[other]:  # one alias for two labels is the user's choice
                raise PairspaceError(
                    f"{other!r} and {label!r} both read as the words {plain_words(text)!r}, so no model of words can "
                    "tell them apart. Give them other words, with no signs, in a name,alias table for --aliases."
                )
        return tuple(map(plain_words, texts.values()))

    return Vocabulary(plain(vocabulary.states), plain(vocabulary.objects))


def _read_aliases(path: Path) -> dict[str, str]:
    aliases: dict[str, str] = {}
    table = read_table(path, {"name": ("name", "label"), "alias": ("alias",)}, ("name", "alias"))
    for number, name, alias in table[["name", "alias"]].itertuples():
        if not name or not alias:
            raise PairspaceError(f"{path}, row {number} lacks its name or its alias. Fill it in, or delete the row.")
        first_alias = aliases.setdefault(name_key(name), alias)
        if alias != first_alias:
            raise PairspaceError(f"{path}, row {number} gives {name!r} a second alias. Keep one.")
    return aliases
