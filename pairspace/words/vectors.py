"""A vector for each state and object, from Numberbatch or another file of word vectors."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from pairspace.data.dataset import Vocabulary
from pairspace.data.download.fetch import fetch
from pairspace.errors import PairspaceError, some
from pairspace.storage.files import PathLike, home_folder, sole_writer
from pairspace.words.names import resolve, spellings
from pairspace.words.vector_files import read_vectors

log = logging.getLogger(__name__)

NUMBERBATCH_URL = "https://conceptnet.s3.amazonaws.com/downloads/2019/numberbatch/numberbatch-en-19.08.txt.gz"


def numberbatch_file() -> Path:
    """ConceptNet Numberbatch (CC BY-SA 4.0), downloaded on first use."""
    path = home_folder() / NUMBERBATCH_URL.rsplit("/", 1)[1]
    if path.exists():
        return path
    with sole_writer(path.parent, wait=True):  # jobs start together, and the first downloads it for all
        return fetch(NUMBERBATCH_URL, path, f"Get {path.name} another way, and pass it with --vectors FILE.")


def word_vectors(
    words: Vocabulary, file: PathLike | None, text_model: str | None, device: str = "auto", complete: bool = False
) -> np.ndarray:
    """[states + objects, width], from the file, or the text encoder, or else Numberbatch.

    A name that has no vector is an error if they must be `complete`, and otherwise NaN with a warning.
    """
    texts = [*words.states, *words.objects]
    if file and text_model:
        raise PairspaceError("Give --vectors or --text-model, not both.")
    if text_model:
        from pairspace.runtime.hardware import choose_device
        from pairspace.words.text_encoder import TextEncoder, has_shared_space
        from pairspace.words.text_models import encode

        if has_shared_space(text_model):
            return TextEncoder.load(text_model).embed(texts, device=choose_device(device)).cpu().double().numpy()
        return encode(texts, text_model, device)
    return from_file(Path(file) if file else numberbatch_file(), texts, complete)


def from_file(path: Path, texts: Sequence[str], complete: bool = False) -> np.ndarray:
    """Each text's phrase, or else the mean of its words."""
    vectors = read_vectors(path, set().union(*map(spellings, texts)))
    vectors = {key: vector for key, vector in vectors.items() if vector.any()}  # zeros stand for an unknown word
    if not vectors:
        raise PairspaceError(f"{path} has none of the words {some(texts)}. Use other vectors, or give --aliases.")
    rows, gaps = np.full((len(texts), len(next(iter(vectors.values())))), np.nan), {}
    for row, text in zip(rows, texts, strict=True):
        keys, lacking = resolve(text, vectors)
        if keys and not lacking:
            row[:] = np.mean([vectors[key] for key in keys], axis=0)
        else:
            gaps[text] = repr(text) if lacking in ([], [text]) else f"{' '.join(lacking)!r} (in {text!r})"
    if gaps and complete:
        raise PairspaceError(
            f"{path} has no vector for {some(gaps.values(), 30)}, and this head needs one for every state and "
            "object. Give other words with --aliases, or use other --vectors or a --text-model."
        )
    if gaps:
        log.warning(
            f"{path.name} has no vector for {some(gaps.values(), 30)}. Their pairs get no score, and stay feasible. "
            "To score them, give other words with --aliases."
        )
    return rows
