"""A vector for each state and object, from Numberbatch, a word2vec, GloVe or fastText file, or a text model."""

import codecs
import logging
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pairspace.data.dataset import Vocabulary
from pairspace.errors import PairspaceError, some
from pairspace.storage.compression import unpacked
from pairspace.storage.fetch import fetch
from pairspace.storage.files import PathLike, home_folder, write_lock
from pairspace.storage.inputs import require_within
from pairspace.words.names import resolve, spellings

log = logging.getLogger(__name__)

NUMBERBATCH_URL = "https://conceptnet.s3.amazonaws.com/downloads/2019/numberbatch/numberbatch-en-19.08.txt.gz"

_FASTTEXT_MODEL_MAGIC = (793712314).to_bytes(4, "little")
_HEADER = re.compile(rb"\s*(\d{1,12})[ \t]+(\d{1,6})[ \t]*(?:\r\n?|\n)")  # the number of vectors, and their width
_TO_UNDERSCORES = str.maketrans(".- ", "___")
_Entry = tuple[int, bytes, bytes]  # a line's number, its word, and its vector unparsed


class Family(NamedTuple):
    """A kind of word vectors that published methods use."""

    title: str
    pattern: str  # in the names that its files are published under


FAMILIES = {
    "glove": Family("GloVe", "glove"),
    "word2vec": Family("word2vec", "word2vec|googlenews"),
    "fasttext": Family("fastText", r"fasttext|crawl-300d|cc\.en\.300"),
}


def word_vectors(
    words: Vocabulary, file: PathLike | None, text_model: str | None, device: str = "auto", complete: bool = False
) -> np.ndarray:
    """[states + objects, width] vectors, from the file, or the text model, or else Numberbatch.

    A name that has no vector is an error if they must be `complete`, and otherwise NaN with a warning.
    """
    texts = [*words.states, *words.objects]
    if file and text_model:
        raise PairspaceError("Give --vectors or --text-model, not both.")
    if text_model:
        return _vectors_from_model(text_model, texts, device)
    path = Path(file) if file else numberbatch_file()
    return vectors_from_file(path, texts, complete)


def _vectors_from_model(name: str, texts: Sequence[str], device: str) -> np.ndarray:
    # These import torch, which a file of vectors does not need.
    from pairspace.runtime.hardware import choose_device
    from pairspace.words.text_encoder import TextEncoder, has_shared_space
    from pairspace.words.text_models import encode

    if has_shared_space(name):
        embeddings = TextEncoder.load(name).embed(texts, device=choose_device(device))
        return embeddings.cpu().double().numpy()
    return encode(texts, name, device)


def vectors_from_file(path: Path, texts: Sequence[str], complete: bool = False) -> np.ndarray:
    """[texts, width]: the vector of each text as one phrase, or else the mean of those of its parts."""
    wanted = {key for text in texts for key in spellings(text)}
    vectors = read_vectors(path, wanted)
    vectors = {key: vector for key, vector in vectors.items() if vector.any()}  # zeros stand for an unknown word
    if not vectors:
        raise PairspaceError(f"{path} has none of the words {some(texts)}. Use other vectors, or give --aliases.")

    width = len(next(iter(vectors.values())))
    rows = np.full((len(texts), width), np.nan)
    missing = {}  # by text, since a state and an object may have the same name
    for row, text in zip(rows, texts, strict=True):
        keys, unknown = resolve(text, vectors)
        if keys and not unknown:
            row[:] = np.mean([vectors[key] for key in keys], axis=0)
        elif unknown in ([], [text]):
            missing[text] = repr(text)
        else:
            missing[text] = f"{' '.join(unknown)!r} (in {text!r})"
    if missing and complete:
        raise PairspaceError(
            f"{path} has no vector for {some(missing.values(), 30)}, and this head needs one for every state and "
            "object. Give other words with --aliases, or use other --vectors or a --text-model."
        )
    if missing:
        log.warning(
            f"{path.name} has no vector for {some(missing.values(), 30)}. Their pairs get no score, and stay "
            "feasible. To score them, give other words with --aliases."
        )
    return rows


def numberbatch_file() -> Path:
    """The file of ConceptNet Numberbatch (CC BY-SA 4.0), which is downloaded on first use."""
    path = home_folder() / NUMBERBATCH_URL.rsplit("/", 1)[1]
    if path.exists():
        return path
    with write_lock(path.parent, wait=True):  # jobs start together, and the first downloads it for all
        return fetch(NUMBERBATCH_URL, path, f"Get {path.name} another way, and pass it with --vectors FILE.")


def family_of(name: str) -> str | None:
    """The key in FAMILIES that a file's name suggests, if any."""
    for key, family in FAMILIES.items():
        if re.search(family.pattern, name.lower()):
            return key
    return None


def find_vectors(folder: Path, family: str, hints: tuple[str, ...]) -> Path:
    """Find the folder's one file of a family. Each hint narrows the choice to the names that contain it, if any do."""
    title = FAMILIES[family].title
    files = [path for path in sorted(folder.iterdir()) if family_of(path.name) == family]
    for hint in hints:
        hinted = [path for path in files if hint in path.name.lower()]
        if hinted:
            files = hinted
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


def read_vectors(path: Path, wanted: Collection[str]) -> dict[str, np.ndarray]:
    """Stream a file of word vectors, and keep only those that are wanted.

    `wanted` holds lower-case words, with _ in phrases. Another spelling serves if the file lacks that one.
    """
    blocks = unpacked(path)
    start = next(blocks, b"").removeprefix(codecs.BOM_UTF8)
    _require_vector_file(path, start)
    header = _HEADER.match(start)
    if header:
        start = start[header.end() :]
        width = int(header[2])
        binary = _is_binary(start, width)
    else:
        width = _first_line_width(path, start)
        binary = False
    read_entries = _binary_entries if binary else _text_entries
    first_line = 2 if header else 1

    vectors: dict[str, np.ndarray] = {}
    file_spellings: dict[str, bytes] = {}  # of the word that each key's vector was taken from
    count = 0
    for line, raw_word, values in read_entries(path, chain([start], blocks), width, first_line):
        count += 1
        raw_word = raw_word.removeprefix(b"/c/en/")  # multilingual Numberbatch's prefix
        word = unicodedata.normalize("NFC", raw_word.decode(errors="replace"))
        key = word.lower().translate(_TO_UNDERSCORES)
        if key not in wanted:
            continue
        vector = _parse_vector(values, width, binary, f"{path}, line {line}")
        if raw_word == file_spellings.get(key):
            if (vector != vectors[key]).any():
                raise PairspaceError(f"{path}, line {line} gives {word!r} a second vector. Keep one.")
        elif key not in vectors or raw_word == key.encode():  # the exact spelling replaces any other
            vectors[key] = vector
            file_spellings[key] = raw_word
    if header and count != int(header[1]):
        raise PairspaceError(f"{path} has {count:,} vectors, and its first line says {int(header[1]):,}. Get it again.")
    return vectors


def _require_vector_file(path: Path, start: bytes) -> None:
    if not start.strip():
        raise PairspaceError(f"{path} is empty. Get it again.")
    if start.startswith(_FASTTEXT_MODEL_MAGIC):
        raise PairspaceError(f"{path} is a fastText model. Give its .vec file.")
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise PairspaceError(f"{path} is UTF-16 text. Save it as UTF-8.")


def _is_binary(start: bytes, width: int) -> bool:
    """Whether the bytes that follow the first word cannot be numbers in text."""
    word_and_rest = start.split(maxsplit=1)
    if len(word_and_rest) < 2:
        return False
    sample = word_and_rest[1][: min(32, 2 * width)]  # a number in text takes at least two bytes
    return bool(re.search(rb"[^\s0-9eE.+-]", sample))


def _first_line_width(path: Path, start: bytes) -> int:
    """The width of the vectors in a file that has no header, which must be at least 2."""
    numbers = start.lstrip().splitlines()[0].split()[1:]
    vector = _parse_vector(b" ".join(numbers), max(len(numbers), 2), False, f"{path}, line 1")
    return len(vector)


def _text_entries(path: Path, blocks: Iterable[bytes], width: int, first_line: int) -> Iterator[_Entry]:
    rest = b""  # a block's last line, which may go on in the next
    for block in chain(blocks, [b"\n", b"\n"]):  # these end the file's last line, and then push it out of `rest`
        lines = (rest + block).splitlines(keepends=True)
        rest = lines.pop() if lines else b""
        _require_limits(path, rest, first_line + len(lines))
        for number, raw_line in enumerate(lines, first_line):
            line = raw_line.strip()
            if line.count(b" ") == width and b"\t" not in line:  # far quicker than splitting
                word, _, values = line.partition(b" ")
                yield number, word, values
            elif line:
                fields = line.split()
                # Some words of GloVe have spaces in them, and some of fastText are blank.
                if len(fields) < (width if raw_line[:1].isspace() else width + 1):
                    raise PairspaceError(
                        f"{path}, line {number} has too few numbers for a vector of {width}. Get it again."
                    )
                yield number, b" ".join(fields[:-width]), b" ".join(fields[-width:])
        first_line += len(lines)


def _binary_entries(path: Path, blocks: Iterable[bytes], width: int, first_line: int) -> Iterator[_Entry]:
    # A word, a space and the float32 values. The third group takes the part of an entry that ends a block.
    entry = re.compile(rb"\n?([^ ]*) (.{%d})|(.+)" % (4 * width), re.DOTALL)
    rest = b""
    for block in blocks:
        matches = entry.findall(rest + block)
        rest = matches[-1][2] if matches else b""
        if rest:
            matches.pop()
        _require_limits(path, rest, first_line + len(matches))
        for number, (word, values, _) in enumerate(matches, first_line):
            yield number, word, values
        first_line += len(matches)


def _require_limits(path: Path, unfinished_entry: bytes, rows: int) -> None:
    require_within("bytes in one entry", len(unfinished_entry), path)
    require_within("rows", rows, path)


def _parse_vector(values: bytes, width: int, binary: bool, where: str) -> np.ndarray:
    with suppress(ValueError):
        if binary:
            vector = np.frombuffer(values, "<f4").astype(float)
        else:
            vector = np.array([float(number) for number in values.split()])
        if len(vector) == width and np.isfinite(vector).all():
            return vector
    raise PairspaceError(f"{where} is not a word and {width} finite numbers. Give a word2vec, GloVe or fastText file.")
