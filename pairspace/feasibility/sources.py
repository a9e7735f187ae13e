"""Ways of scoring pairs. A new one is a function and a line in SOURCES."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pairspace.data.dataset import Vocabulary
from pairspace.errors import PairspaceError, look_up
from pairspace.feasibility.table import Feasibility
from pairspace.features.cache import Data, is_cache, read_either, read_pairs
from pairspace.storage.files import PathLike
from pairspace.words.names import plain_vocabulary
from pairspace.words.vectors import word_vectors

log = logging.getLogger(__name__)

DEFAULT_LANGUAGE_MODEL = "openai-community/gpt2"


@dataclass(frozen=True, eq=False)
class Request:
    """What a source is given to score the pairs with."""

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
        state_count = len(self.words.states)
        return vectors[:state_count], vectors[state_count:]


def cosine(request: Request) -> np.ndarray:
    """The paper's equation 3: how related a state's vector is to an object's."""
    states, objects = request.unit_vectors()
    return states @ objects.T


def compcos(request: Request) -> np.ndarray:
    """CompCos's formula, in which a seen pair scores 1 and any other the mean of two cosines.

    One is of the object with the nearest object that was seen in that state, and the other of the state with the
    nearest state that was seen on that object. Where none was seen, that cosine is −1.
    """
    seen = request.seen
    if not seen.any():
        raise PairspaceError("CompCos's formula needs the seen pairs. Give a data set or a cache that has them.")
    states, objects = request.unit_vectors()
    by_object = _nearest_seen(objects, seen)
    by_state = _nearest_seen(states, seen.T).T
    return np.where(seen, 1, (by_object + by_state) / 2)


def _nearest_seen(vectors: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """For each row of [rows, words] `seen`, each word's largest cosine with a word that the row marks."""
    cosines = vectors @ vectors.T
    largest = np.array([np.fmax.reduce(cosines[row], axis=0, initial=-1) for row in seen])  # fmax skips NaN
    has_no_vector = np.isnan(vectors[:, 0])
    return np.where(has_no_vector, np.nan, largest)


def language_model(request: Request) -> np.ndarray:
    """How much likelier a language model finds Yes than No, after the prompt of the paper's appendix B."""
    from pairspace.words.text_models import PROMPT, yes_against_no

    if request.vectors:
        raise PairspaceError("A language model reads no word vectors. Leave out --vectors.")
    prompts = [
        PROMPT.format(state=request.words.states[state], object=request.words.objects[object_])
        for state, object_ in np.argwhere(request.wanted)
    ]
    scores = np.full(request.wanted.shape, np.nan)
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
    vocabulary, pairs = read_pairs(data)  # [splits, states, objects] bool, with the training split first
    cache = read_either(data)[1] if is_cache(data) else None
    if cache and not vectors and not text_model and score is not language_model:
        space = cache.spec.shared_space()
        if space:
            text_model = space.model
            log.info(f"The names are embedded by the cache's own text encoder, {text_model}.")

    wanted = _sample_pairs(pairs, sample)
    request = Request(
        words=plain_vocabulary(vocabulary, aliases),
        seen=pairs[0],
        wanted=wanted,
        vectors=Path(vectors) if vectors else None,
        text_model=text_model,
        device=device,
    )
    scores = np.where(wanted, score(request), np.nan)
    if np.isnan(scores).all():
        raise PairspaceError(
            "No pair could be scored, as no state or no object has a vector. Use other vectors, or give --aliases."
        )
    return Feasibility(source, vocabulary, scores)


def _sample_pairs(pairs: np.ndarray, sample: int | None) -> np.ndarray:
    """[states, objects] bool: `sample` of the pairs that any split lists and as many others, or all with None."""
    listed = pairs.any(axis=0)
    if sample is None:
        return np.ones(listed.shape, bool)
    chosen = np.zeros(listed.shape, bool)
    for group in (listed, ~listed):
        shuffled = np.random.default_rng(0).permutation(np.flatnonzero(group))
        chosen.flat[shuffled[:sample]] = True
    return chosen
