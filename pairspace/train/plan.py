"""All that decides a run: its settings, resolved, and the inputs that they name."""

import hashlib
import logging
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache as remembered
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from pairspace.data.benchmarks import recognise
from pairspace.data.dataset import Dataset
from pairspace.data.folds import fold_dataset
from pairspace.data.groups import group_numbers
from pairspace.data.leaks import guard_against_leaks
from pairspace.data.partial import hide_labels
from pairspace.errors import PairspaceError
from pairspace.feasibility import Feasibility, Mask, read_feasibility
from pairspace.feasibility.mask import blind_mask, gives_away
from pairspace.features import Cache
from pairspace.features.layers import choose_layers, count_views, joined_shape
from pairspace.features.shared_space import require_shared_space, shared_space
from pairspace.heads import WORD_SETTINGS, Head, PromptHead, Task, find_head
from pairspace.heads.base import Text
from pairspace.heads.code_hash import code_hash
from pairspace.heads.kgsp import KGSP
from pairspace.heads.registry import BUILT_IN
from pairspace.runs.criteria import choose_criterion
from pairspace.runs.folder import Origin, RunFolder
from pairspace.runs.known_photos import KnownPhotos, sketch
from pairspace.runs.provenance import backbone_runs, inherit
from pairspace.runs.run import array_hash, run_key
from pairspace.settings import COLOURS, KNOWN, Settings, names_a_file
from pairspace.storage.opening import as_given
from pairspace.train.recipes import for_dataset, resolve
from pairspace.words.families import find_vectors
from pairspace.words.names import plain_vocabulary
from pairspace.words.text_encoder import TextEncoder
from pairspace.words.vectors import word_vectors

log = logging.getLogger(__name__)

_WINDOW_BYTES, _WINDOW_ROWS = 1 << 28, 8192
_NEED_SEEN_PAIRS = {"train_world", "tune_cutoff"}


@dataclass(frozen=True, eq=False)
class Plan:
    settings: Settings
    task: Task
    dataset: Dataset  # the cache's, less any labels that the settings hide, or split anew for a fold
    mask: Mask | None
    criterion: str
    origin: Origin
    inputs: dict[str, str]  # hashes of what was read, so that a moved file is the same input and an edited one is not
    photos: KnownPhotos
    head_code: str | None

    @property
    def key(self) -> dict[str, Any]:
        return run_key(self.settings, self.inputs)

    @property
    def steps(self) -> int:
        """In an epoch."""
        return -(-len(self.dataset.rows("train")) // self.settings.batch_size)


class Planner:
    """Makes plans for one cache, reading each input file once. `memory` is the bytes that training may hold.

    `released` names the heads whose recipes are to be the first release's.
    """

    def __init__(
        self,
        cache: Cache,
        recipe: str,
        finetuning: bool = False,
        memory: float = math.inf,
        released: Collection[str] = (),
    ) -> None:
        self.cache, self.recipe, self.finetuning, self.memory = cache, recipe, finetuning, memory
        self.released = released
        self._once: Any = remembered(lambda work, *arguments: work(*arguments))

    def plan(self, given: Mapping[str, Any]) -> Plan:
        cache, once = self.cache, self._once
        values = resolve(given, self.recipe, cache.dataset, self.finetuning, partial(once, log.log), self.released)
        values |= {name: str(as_given(value)) for name, value in values.items() if names_a_file(name, value)}
        head, inputs = find_head(values["head"]), {"source": cache.identity}

        if self.recipe == "paper" and cache.extraction.get("preprocessing", {}).get("whole"):
            self._warn("The backbone sees the whole photo, where --recipe paper has a crop, so results will differ.")
        if self.recipe == "best" and not head.uses_text and not given.get("layers") and _lacks_best_layers(cache):
            self._warn(f"{cache.path} lacks the layers of `extract --recipe best`, so the head will be less accurate.")
        space = require_shared_space(cache.extraction, f"The head {values['head']}") if head.uses_text else None
        if space and issubclass(head, PromptHead) and (self.finetuning or values["layers"] not in ((), (space.layer,))):
            raise PairspaceError(
                f"The head {values['head']} reads only the frozen layer {space.layer}. Use `train`, with no --layers."
            )
        values["layers"] = values["layers"] or ((space.layer,) if space else ())
        values["layers"] = layers = tuple(choose_layers(cache.shapes, values["layers"], cache.path))
        *positions, width = joined_shape(cache.shapes, layers)
        if head.learns and not self.finetuning and "window" not in given:
            values["window"] = self._window(layers, values["augment"], bool(positions))

        once(self._guard, values["allow_leaks"])
        dataset = split = once(self._fold, values["folds"], values["fold"]) if values["folds"] else cache.dataset
        if values["folds"] and once(self._groups).max() + 1 < len(dataset):
            inputs["groups"] = array_hash(once(self._groups))
        if values["partial"]:
            dataset = once(hide_labels, dataset, values["partial"], values["partial_seed"])
            inputs["partial"] = array_hash(dataset.states < 0)
        if dataset.is_partial:  # what a recipe does with the seen pairs cannot be done
            values |= {name: KNOWN[name].default for name in _NEED_SEEN_PAIRS & head.paper.keys() - given.keys()}

        feasibility = vectors = mask = None
        if values["feasibility"]:
            feasibility = once(read_feasibility, values["feasibility"], dataset.vocabulary)
            inputs["feasibility"] = array_hash(np.nan_to_num(feasibility.scores, nan=np.inf))
            mask = Mask(feasibility, values["threshold"], values["mask_seen"])
            if dataset.is_partial:
                mask = blind_mask(mask, dataset.seen, values["mask_seen"] if "mask_seen" in given else None)
            mask.kept(dataset.seen)  # a mask that leaves nothing fails here, before any folder is written
            values["mask_seen"] = mask.mask_seen
        _refuse_conflicts(values, head, dataset, feasibility, cache.dataset.seen, bool(positions))
        if values["pseudo_labels"] == "auto":
            values["pseudo_labels"] = "knowledge" if dataset.is_partial and feasibility else "none"
        criterion = choose_criterion(dataset, head.needs_training_photos)
        if "vectors" in head.reads:
            if values["vectors"] and Path(values["vectors"]).is_dir():
                values["vectors"] = str(self._vectors_in(Path(values["vectors"]), head))
            if not values["vectors"] and "text_model" in head.reads and (own := shared_space(cache.extraction)):
                values["text_model"] = values["text_model"] or own.model
                once(log.info, f"The word vectors come from the text encoder of {values['text_model']}.")
            vectors = once(self._vectors, *map(values.get, WORD_SETTINGS))
            inputs["vectors"] = array_hash(vectors)
        text = None
        if space:
            encoder = once(TextEncoder.load, space.model, space.vision_sha256, space.precision, space.commit)
            words = once(plain_vocabulary, dataset.vocabulary, values.get("aliases"))
            text = Text(encoder, words.states, words.objects)
            inputs["text_encoder"] = hashlib.sha256(repr((encoder.sha256, words)).encode()).hexdigest()

        seen, counts = (None, None) if dataset.is_partial else (dataset.seen, dataset.pair_counts("train"))
        names, known = dataset.vocabulary, (feasibility and feasibility.scores, seen, vectors)
        task = Task.of(names.states, names.objects, (*positions, width), *known, text=text, counts=counts)
        photos = once(self._photos, split, layers, values["start"], values["allow_leaks"])
        origin = Origin(cache.path, cache.identity, cache.extraction)
        return Plan(Settings.from_dict(values), task, dataset, mask, criterion, origin, inputs, photos, code_hash(head))

    def _window(self, layers: Sequence[str], augment: bool, shaped: bool) -> int | None:
        """How many rows to hold at a time, if all would take over half of the memory."""
        row = 4 * sum(self.cache.widths[layer] for layer in layers)
        need = row * len(self.cache.dataset.rows("train")) * (1 + augment * count_views(self.cache.widths, layers))
        if need <= self.memory / 2:
            return None
        rows = max(
            _WINDOW_BYTES // row, shaped * min(_WINDOW_ROWS, int(self.memory / 8 // row))
        )  # enough to mix labels
        self._warn(
            f"The training features take {need / 1e9:.1f} GB, and there are {self.memory / 1e9:.1f} GB. "
            f"They are read in shuffled chunks, with --window {rows}."
        )
        return rows

    def _warn(self, message: str) -> None:
        self._once(log.warning, message)

    def _guard(self, allow_leaks: bool) -> None:
        guard_against_leaks(self.cache.dataset, self.cache.fingerprints, allow_leaks)

    def _groups(self) -> np.ndarray:
        return group_numbers(self.cache.dataset, self.cache.fingerprints)

    def _fold(self, folds: int, fold: int) -> Dataset:
        return fold_dataset(self.cache.dataset, folds, fold, self._once(self._groups))

    def _photos(self, split: Dataset, layers: Sequence[str], start: str | None, allow_leaks: bool) -> KnownPhotos:
        cache, is_fold = self.cache, split is not self.cache.dataset
        photos = KnownPhotos.of(split, cache.fingerprints, None if is_fold else sketch(cache, layers))
        for earlier in [RunFolder(start)] if start else backbone_runs(cache.extraction, cache.path):
            photos = inherit(photos, split, earlier, () if allow_leaks else ("val",) if is_fold else ("val", "test"))
        return photos

    def _vectors_in(self, folder: Path, head: type[Head]) -> Path:
        dataset, benchmark = self.cache.dataset, recognise(self.cache.dataset)
        hints = (benchmark.name, "300") if benchmark else ("300",)
        return find_vectors(folder, for_dataset(head.paper_vectors, dataset), hints)

    def _vectors(self, file: str | None, text_model: str | None, aliases: str | None) -> np.ndarray:
        words = plain_vocabulary(self.cache.dataset.vocabulary, aliases)
        return word_vectors(words, file, text_model, "cpu", complete=True).astype(np.float32)


def _lacks_best_layers(cache: Cache) -> bool:
    return not any(layer.endswith(COLOURS) for layer in cache.shapes)


def _refuse_conflicts(
    values: Mapping[str, Any],
    head: type[Head],
    dataset: Dataset,
    scores: Feasibility | None,
    seen: np.ndarray,
    shaped: bool,
) -> None:
    method, hidden, folds = values["head"], dataset.is_partial, values["folds"]
    if values["window"] and not head.learns:
        raise PairspaceError(f"The head {method} holds every training image at once. Leave out --window.")
    if shaped and head in BUILT_IN:
        raise PairspaceError(f"The head {method} reads vectors, not maps or tokens. Give other --layers.")
    if hidden and not head.takes_partial_labels:
        raise PairspaceError(f"The head {method} needs both labels of every image. Choose kgsp, compcos or cge.")
    if hidden and issubclass(head, KGSP) and values.get("balance"):
        raise PairspaceError("Balancing counts pairs, which partial labels do not tell. Pass --balance 0.")
    if folds and (hidden or values["patience"]):
        raise PairspaceError("Folds are compared at one epoch, on full labels. Leave out --patience and --partial.")
    if values["select"] == "closed" and (folds or hidden):
        raise PairspaceError("Folds and partial labels have no closed world to select by. Leave out --select.")
    if not scores and (values["threshold"] or values["mask_seen"]):
        raise PairspaceError("threshold and mask_seen do nothing without scores. Add --feasibility FILE.")
    if head in BUILT_IN and values.get("entropy") and not hidden:
        raise PairspaceError("No training label is missing, so there is no entropy to minimise. Add --partial.")
    if values["pseudo_labels"] not in ("auto", "none") and not hidden:
        raise PairspaceError("No training label is missing, so there is nothing to pseudo-label. Add --partial.")
    if values["pseudo_labels"] == "knowledge" and not scores:
        raise PairspaceError("Knowledge-guided pseudo-labels need scores. Add --feasibility FILE.")
    if folds and scores and gives_away(scores, seen):
        raise PairspaceError(f"{scores.name} marks the seen pairs, which folds hold out. Use outside knowledge.")
