"""Ways of scoring pairs. A new one is a function and a line in SOURCES."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pairspace.data.dataset import Vocabulary
from pairspace.errors import PairspaceError, look_up
from pairspace.feasibility.table import Feasibility
from pairspace.features.inspection import Data, is_cache, read_either, read_pairs
from pairspace.features.shared_space import shared_space
from pairspace.storage.files import PathLike
from pairspace.words.names import plain_vocabulary
from pairspace.words.vectors import word_vectors

log = logging.getLogger(__name__)

DEFAULT_LANGUAGE_MODEL = "openai-community/gpt2"


@dataclass(frozen=True, eq=False)
class Request:
    words: Vocabulary  # the names, in plain words
    seen: np.ndarray  # [states, objects] bool
    wanted: np.ndarray  # [states, objects] bool: a costly source need score only these
    vectors: Path | None
    text_model: str | None
    device: str

    def unit_vectors(self) -> tuple[np.ndarray, np.ndarray]:
        """[states, width] and [objects, width], from the file, or the encoder, or else Numberbatch."""
        vectors = word_vectors(self.words, self.vectors, self.text_model, self.device)
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
        return vectors[: len(self.words.states)], vectors[len(self.words.states) :]


def cosine(request: Request) -> np.ndarray:
    """The paper's equation 3: how related a state's vector is to an object's."""
    states, objects = request.unit_vectors()
    return states @ objects.T


def compcos(request: Request) -> np.ndarray:
    """1 for a seen pair. Otherwise the mean of two cosines: of the object with the likest one seen in that
    state, and of the state with the likest one seen on that object. Where there is none, that cosine is −1.
    """
    seen = request.seen
    if not seen.any():
        raise PairspaceError("CompCos's formula needs the seen pairs. Give a data set or a cache that has them.")
    states, objects = request.unit_vectors()

    def nearest_seen(vectors: np.ndarray, seen_with: np.ndarray) -> np.ndarray:
        likeness = vectors @ vectors.T
        best = np.array([np.fmax.reduce(likeness[row], axis=0, initial=-1) for row in seen_with])
        return np.where(np.isnan(vectors[:, 0]), np.nan, best)

    return np.where(seen, 1, (nearest_seen(objects, seen) + nearest_seen(states, seen.T).T) / 2)


def language_model(request: Request) -> np.ndarray:
    """Yes against No, after the prompt of the paper's appendix B."""
    from pairspace.words.text_models import PROMPT, yes_against_no

    if request.vectors:
        raise PairspaceError("A language model reads no word vectors. Leave out --vectors.")
    words, scores = request.words, np.full(request.wanted.shape, np.nan)
    prompts = [PROMPT.format(state=words.states[s], object=words.objects[o]) for s, o in np.argwhere(request.wanted)]
    scores[request.wanted] = yes_against_no(prompts, request.text_model or DEFAULT_LANGUAGE_MODEL, request.device)
    return scores


SOURCES: dict[str, Callable[[Request], np.ndarray]] = {
    "cosine": cosine,
    "compcos": compcos,
    "language-model": language_model,
}


def build_feasibility(
    data: Data,
    source: str = "cosine",
    *,
    vectors: PathLike | None = None,
    text_model: str | None = None,
    aliases: PathLike | Mapping[str, str] | None = None,
    sample: int | None = None,
    device: str = "auto",
) -> Feasibility:
    """Score every pair of a data set, a cache or a folder of pair lists.

    Vectors come from the file `vectors`, the text encoder `text_model`, that of a cache from CLIP or SigLIP,
    or else ConceptNet Numberbatch.
    `sample` scores only that many listed pairs and as many others, to try out a costly source.
    """
    score = look_up(SOURCES, source, "source")
    vocabulary, pairs = read_pairs(data)
    cache = read_either(data)[1] if is_cache(data) else None
    if cache and not (vectors or text_model or score is language_model) and (space := shared_space(cache.extraction)):
        text_model = space.model
        log.info(f"The names are embedded by the cache's own text encoder, {text_model}.")
    wanted = np.full(vocabulary.shape, sample is None)
    for kind in (pairs.any(axis=0), ~pairs.any(axis=0)) if sample else ():
        wanted.flat[np.random.default_rng(0).permutation(np.flatnonzero(kind))[:sample]] = True
    request = Request(
        plain_vocabulary(vocabulary, aliases), pairs[0], wanted, Path(vectors) if vectors else None, text_model, device
    )
    scores = np.where(wanted, score(request), np.nan)
    if np.isnan(scores).all():
        raise PairspaceError(
            "No pair could be scored, as no state or no object has a vector. Use other vectors, or give --aliases."
        )
    return Feasibility(source, vocabulary, scores)
