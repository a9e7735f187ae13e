"""The kinds of word vectors that published methods use, and finding one by its file's name."""

import re
from pathlib import Path
from typing import NamedTuple

from pairspace.errors import PairspaceError, some


class Family(NamedTuple):
    title: str
    pattern: str  # in the names that its files are published under


FAMILIES = {
    "glove": Family("GloVe", "glove"),
    "word2vec": Family("word2vec", "word2vec|googlenews"),
    "fasttext": Family("fastText", r"fasttext|crawl-300d|cc\.en\.300"),
}


def family_of(name: str) -> str | None:
    return next((key for key, family in FAMILIES.items() if re.search(family.pattern, name.lower())), None)


def find_vectors(folder: Path, family: str, hints: tuple[str, ...]) -> Path:
    """The folder's one file of that family. Of several, those stay whose name has each hint, if any has it."""
    files, title = [path for path in sorted(folder.iterdir()) if family_of(path.name) == family], FAMILIES[family].title
    for hint in hints:
        files = [path for path in files if hint in path.name.lower()] or files
    if not files:
        raise PairspaceError(
            f"{folder} has no {title} vectors. Add a file with {family} in its name, or give --vectors one file."
        )
    if len(files) > 1:
        raise PairspaceError(
            f"{folder} has several files of {title} vectors: {some(path.name for path in files)}. "
            "Keep one there, or give --vectors one file."
        )
    return files[0]
