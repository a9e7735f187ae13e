"""All that decides a run: its settings, resolved, and the inputs that they name."""

import hashlib
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from pairspace.data.benchmarks import recognise
from pairspace.data.dataset import Dataset
from pairspace.data.folds import fold_dataset
from pairspace.data.leaks import Leaks, PhotoIndex, group_numbers, leaves_out_leaks, refuse_shared_paths
from pairspace.data.partial import hide_labels
from pairspace.errors import PairspaceError, counted
from pairspace.extract.thumbnails import index_of_files
from pairspace.feasibility import Mask, read_feasibility
from pairspace.feasibility.mask import partial_label_mask, reveals_seen_pairs
from pairspace.features import Cache, FeatureSpec
from pairspace.features.layers import ALL, choose_layers, count_views
from pairspace.heads import WORD_SETTINGS, Head, PairHead, PromptHead, Task, find_head
from pairspace.heads.base import Text
from pairspace.heads.code_hash import code_hash
from pairspace.heads.kgsp import KGSP
from pairspace.heads.options import scoring_options, settings_of
from pairspace.heads.registry import BUILT_IN, build_head
from pairspace.runs.criteria import choose_criterion, is_benchmark, selected_by
from pairspace.runs.photo_index import index_of
from pairspace.runs.provenance import backbone_photos, inherit, photos_of
from pairspace.runs.record import CacheReference, RunFolder, RunRecord, Trials, array_hash, run_key
from pairspace.runtime.plugins import PLUGINS
from pairspace.settings import COLOURS, Settings, names_a_file
from pairspace.shapes import Shape, joined_shape
from pairspace.storage.inputs import as_given
from pairspace.train.layer_choice import best_layers
from pairspace.train.recipes import Values, choose_recipe, for_dataset, resolve
from pairspace.words.names import plain_vocabulary
from pairspace.words.text_encoder import TextEncoder
from pairspace.words.vectors import find_vectors, word_vectors

log = logging.getLogger(__name__)

_WINDOW_BYTES = 1 << 28
_WINDOW_ROWS = 8192  # at least, of large rows, so that a window mixes labels

Result = TypeVar("Result")


@dataclass
class PhotoSource:
    """The photos that fine-tuning reads. They stand in a plan for the cache that it will end with."""

    path: Path
    identity: str
    spec: FeatureSpec
    dataset: Dataset
    fingerprints: list[str]
    shapes: dict[str, Shape]


@dataclass(frozen=True, eq=False)
class Plan:
    """One run, before it is trained."""

    settings: Settings
    task: Task
    dataset: Dataset  # the source's or a fold's, less its leaks and any labels that the settings hide
    mask: Mask | None
    criterion: str
    exact: bool  # whether its figures are the exact curve's, or the published protocol's
    source: Cache | PhotoSource
    inputs: dict[str, str]  # hashes of what was read, so that a moved file is the same input and an edited one is not
    photos: PhotoIndex
    head_code: str | None
    recipe: str
    rows: np.ndarray  # of the training photos that the head can learn from
    trials: Trials | None = None  # those by which fine-tuning chose this plan

    @property
    def key(self) -> dict[str, Any]:
        return run_key(self.settings.as_dict(), self.inputs)

    @property
    def training_key(self) -> frozenset[tuple[str, Any]]:
        """All that decides its weights after each epoch. Plans that are equal in this can share one training."""
        scoring = scoring_options(find_head(self.settings.head))
        return frozenset(item for item in self.key.items() if item[0] not in scoring)

    @property
    def serves_both_worlds(self) -> bool:
        """Whether it keeps the epoch that is best in the closed world, beside the one that is best in the open."""
        is_frozen = isinstance(self.source, Cache)  # a fine-tuned run has the backbone of one epoch
        return is_frozen and self.selected_by == "auc" and not self.settings.folds

    @property
    def steps(self) -> int:
        """The number of steps in an epoch."""
        return -(-len(self.rows) // self.settings.batch_size)

    @property
    def has_start(self) -> bool:
        """Whether its head comes trained."""
        return bool(self.settings.start or self.settings.warm_start)

    @property
    def selected_by(self) -> str:
        return selected_by(self.settings, self.criterion)

    def build_head(self) -> Head:
        return build_head(self.task, self.settings)

    def record(self, folder: Path, environment: dict[str, Any]) -> RunRecord:
        """The record of its run in this folder, before any epoch."""
        plugin = PLUGINS.get(find_head(self.settings.head).__module__)
        labels = "full" if self.dataset.seen.any() else "none"
        text = None
        if self.task.text:
            assert isinstance(self.task.text.encoder, TextEncoder)
            text = self.task.text._asdict() | {"encoder": self.task.text.encoder.record()}
        return RunRecord(
            settings=self.settings.as_dict(),
            inputs=self.inputs,
            cache=CacheReference.to(self.source, folder),
            shape=self.task.shape,
            layer_shapes=dict(self.task.layers),
            training_photos=self.task.photos,
            states=self.dataset.vocabulary.states,
            objects=self.dataset.vocabulary.objects,
            labels="partial" if self.dataset.is_mostly_partial else labels,
            criterion=self.criterion,
            exact=self.exact,
            head_code=self.head_code,
            plugin=str(plugin) if plugin else None,
            text=text,
            recipe=self.recipe,
            trials=self.trials,
            environment=environment,
        )


class Planner:
    """Makes plans for one source, reading each input file once. `memory` is the bytes that training may hold."""

    def __init__(self, source: Cache | PhotoSource, recipe: str | None, memory: float = math.inf) -> None:
        self.source = source
        self.recipe = choose_recipe(recipe, source.spec)
        if recipe is None and self.recipe != "default":
            log.info(f"The cache was extracted with --recipe {self.recipe}, so its heads take that recipe too.")
        self.memory = memory
        self.finetuning = isinstance(source, PhotoSource)
        self._results: dict[tuple[Any, ...], Any] = {}

    def plan(self, given: Mapping[str, Any]) -> Plan:
        """The plan for these settings. Each step settles some of `values`, and adds the hash of what it reads."""
        values = resolve(given, self.recipe, self.source.dataset, self.finetuning, self._say)
        values |= {name: str(as_given(value)) for name, value in values.items() if names_a_file(name, value)}
        inputs = {"source": self.source.identity}
        head = find_head(values["head"])

        shapes = self._choose_features(values, given, head)
        if not values["allow_leaks"]:
            self._once(refuse_shared_paths, self.source.dataset)
        split = self._split(values, inputs)
        photos, split = self._once(self._photos, split, values["layers"], values["start"], values["allow_leaks"])
        dataset = self._hide_labels(split, values, given, inputs)
        mask = self._mask(dataset, values, given, inputs)
        _refuse_conflicts(values, head, dataset, mask, self.source.dataset.seen, is_shaped=_is_shaped(shapes))
        if values["pseudo_labels"] == "auto":
            values["pseudo_labels"] = "knowledge" if dataset.is_partial and mask else "none"
        criterion = choose_criterion(dataset, values["select"], head.needs_training_photos)
        rows = self._training_rows(dataset, head)
        task = Task.of(
            dataset.vocabulary.states,
            dataset.vocabulary.objects,
            joined_shape(shapes),
            layers=dict(zip(values["layers"], shapes, strict=True)),
            photos=len(rows),
            feasibility=mask.feasibility.scores if mask else None,
            seen=None if dataset.is_mostly_partial else dataset.seen,
            counts=None if dataset.is_mostly_partial else dataset.pair_counts("train"),
            vectors=self._vectors(head, values, inputs) if "vectors" in head.reads else None,
            text=self._text(values, inputs) if head.uses_text else None,
        )
        settings = Settings.from_dict(values)
        return Plan(
            settings=settings,
            task=task,
            dataset=dataset,
            mask=mask,
            criterion=criterion,
            exact=self.recipe != "paper" and not is_benchmark(self.source.dataset.seen),
            source=self.source,
            inputs=inputs,
            photos=photos,
            head_code=code_hash(head),
            recipe=self.recipe,
            rows=rows,
        )

    def _once(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """The function's result, which a sweep's plans share."""
        key = (function.__qualname__, *arguments)
        if key not in self._results:
            self._results[key] = function(*arguments)
        return self._results[key]

    def _say(self, level: int, message: str) -> None:
        self._once(log.log, level, message)

    def _choose_features(self, values: Values, given: Mapping[str, Any], head: type[Head]) -> list[Shape]:
        """Settle the layers and the window, and return the shape of each layer."""
        source = self.source
        if self.recipe == "paper" and source.spec.preprocessing and source.spec.preprocessing.whole:
            self._say(
                logging.WARNING,
                "The backbone sees the whole photo, where --recipe paper has a crop, so results will differ.",
            )
        has_best_layers = any(layer.endswith(COLOURS) for layer in source.shapes)
        if self.recipe == "best" and not head.uses_text and not given.get("layers") and not has_best_layers:
            self._say(
                logging.WARNING,
                f"{source.path} lacks the layers of `extract --recipe best`, so the head will be less accurate.",
            )
        chooses_layers = self.recipe == "best" and values["layers"] == (ALL,) and "layers" not in given
        if head.uses_text:
            embedding = source.spec.require_shared_space(f"The head {values['head']}").layer
            values["layers"] = values["layers"] or (embedding,)
            reads_it = values["layers"] == (embedding,) if head in BUILT_IN else embedding in values["layers"]
            if issubclass(head, PromptHead) and (self.finetuning or not reads_it):
                raise PairspaceError(
                    f"The head {values['head']} reads the frozen layer {embedding}. Use `train`, with no --layers."
                )
        elif chooses_layers and isinstance(source, Cache):
            values["layers"] = self._once(best_layers, source, source.dataset)
        values["layers"] = tuple(choose_layers(source.shapes, values["layers"], source.path))
        if len(set(values["layers"])) < len(values["layers"]):
            raise PairspaceError("--layers names a layer twice. Name each once.")
        shapes = [source.shapes[layer] for layer in values["layers"]]
        if head.learns and not self.finetuning and "window" not in given:
            values["window"] = self._window(values["layers"], values["augment"], shapes)
        return shapes

    def _window(self, layers: Sequence[str], augment: bool, shapes: Sequence[Shape]) -> int | None:
        """How many rows to hold at a time, if all would take over half of the memory."""
        row_bytes = 4 * sum(map(math.prod, shapes))
        views = 1 + count_views(self.source.shapes, layers) if augment else 1
        needed = row_bytes * views * len(self.source.dataset.rows("train"))
        if needed <= self.memory / 2:
            return None
        rows = _WINDOW_BYTES // row_bytes
        if _is_shaped(shapes):
            rows = max(rows, min(_WINDOW_ROWS, int(self.memory / 8 // row_bytes)))
        self._say(
            logging.WARNING,
            f"The training features take {needed / 1e9:.1f} GB, and there are {self.memory / 1e9:.1f} GB. "
            f"They are read in shuffled chunks, with --window {rows}.",
        )
        return rows

    def _split(self, values: Values, inputs: dict[str, str]) -> Dataset:
        """The source's data set, split anew if the run is a fold."""
        if not values["folds"]:
            return self.source.dataset
        groups = self._once(self._groups)
        if groups.max() + 1 < len(groups):
            inputs["groups"] = array_hash(groups)
        return self._once(self._fold, values["folds"], values["fold"])

    def _groups(self) -> np.ndarray:
        return group_numbers(self.source.dataset, self.source.fingerprints)

    def _fold(self, folds: int, fold: int) -> Dataset:
        return fold_dataset(self.source.dataset, folds, fold, self._once(self._groups))

    def _hide_labels(
        self, dataset: Dataset, values: Values, given: Mapping[str, Any], inputs: dict[str, str]
    ) -> Dataset:
        if values["partial"]:
            dataset = self._once(hide_labels, dataset, values["partial"], values["partial_seed"])
            inputs["partial"] = array_hash(dataset.states < 0)
        if dataset.is_mostly_partial:  # what a recipe does with the seen pairs cannot be done
            for name, option in settings_of(find_head(values["head"])).items():
                if option.metadata.get("needs_seen_pairs") and name not in given:
                    values[name] = option.default
        return dataset

    def _training_rows(self, dataset: Dataset, head: type[Head]) -> np.ndarray:
        """Where few photos lack a label, a head that learns from whole pairs does without those."""
        rows = dataset.rows("train")
        learns_from_one_label = head.takes_partial_labels and not issubclass(head, PairHead)
        if not dataset.is_partial or dataset.is_mostly_partial or learns_from_one_label:
            return rows
        if self.finetuning:
            raise PairspaceError("This head learns from whole pairs. Give every photo both labels, or choose kgsp.")
        full = rows[dataset.has_both_labels[rows]]
        self._say(logging.INFO, f"This head does without {counted(len(rows) - len(full), 'photo')} with one label.")
        return full

    def _mask(self, dataset: Dataset, values: Values, given: Mapping[str, Any], inputs: dict[str, str]) -> Mask | None:
        if not values["feasibility"]:
            return None
        feasibility = self._once(read_feasibility, values["feasibility"], dataset.vocabulary)
        inputs["feasibility"] = array_hash(np.nan_to_num(feasibility.scores, nan=np.inf))
        mask = Mask(feasibility, values["threshold"], values["mask_seen"])
        if dataset.is_mostly_partial:
            mask = partial_label_mask(mask, dataset.seen, values["mask_seen"] if "mask_seen" in given else None)
        mask.kept(dataset.seen)  # a mask that leaves nothing fails here, before any folder is written
        values["mask_seen"] = mask.mask_seen
        return mask

    def _vectors(self, head: type[Head], values: Values, inputs: dict[str, str]) -> np.ndarray:
        """[states + objects, width] word vectors."""
        dataset = self.source.dataset
        if values["vectors"] and Path(values["vectors"]).is_dir():
            benchmark = recognise(dataset)
            hints = (benchmark.name, "300") if benchmark else ("300",)
            family = for_dataset(head.paper_vectors, dataset)
            values["vectors"] = str(find_vectors(Path(values["vectors"]), family, hints))
        space = self.source.spec.shared_space()
        if space and not values["vectors"] and "text_model" in head.reads:
            values["text_model"] = values["text_model"] or space.model
            self._say(logging.INFO, f"The word vectors come from the text encoder of {values['text_model']}.")
        vectors = self._once(self._read_vectors, *map(values.get, WORD_SETTINGS))
        inputs["vectors"] = array_hash(vectors)
        return vectors

    def _read_vectors(self, file: str | None, text_model: str | None, aliases: str | None) -> np.ndarray:
        words = plain_vocabulary(self.source.dataset.vocabulary, aliases)
        return word_vectors(words, file, text_model, "cpu", complete=True).astype(np.float32)

    def _text(self, values: Values, inputs: dict[str, str]) -> Text:
        space = self.source.spec.require_shared_space(f"The head {values['head']}")
        encoder = self._once(TextEncoder.load, space.model, space.vision_sha256, space.precision, space.commit)
        words = self._once(plain_vocabulary, self.source.dataset.vocabulary, values.get("aliases"))
        inputs["text_encoder"] = hashlib.sha256(repr((encoder.sha256, words)).encode()).hexdigest()
        return Text(encoder, words.states, words.objects)

    def _photos(
        self, split: Dataset, layers: Sequence[str], start: str | None, allow_leaks: bool
    ) -> tuple[PhotoIndex, Dataset]:
        """The index of the run's photos, with those of any run that it builds on, and the split less its leaks."""
        source = self.source
        is_fold = split is not source.dataset
        if isinstance(source, Cache):
            photos = index_of(source, layers, split)
        else:
            photos = index_of_files(split, source.fingerprints, source.spec)
        held_out = ("val",) if is_fold else ("val", "test")
        earlier = {Path(start): photos_of(RunFolder(start))} if start else backbone_photos(source.spec, source.path)
        photos = inherit(photos, split, earlier, () if allow_leaks else held_out)
        overlap = photos.own_overlap(split, source.fingerprints)
        leaks = Leaks(source.path, split, overlap, leaves_out_leaks(source.dataset, allow_leaks))
        leaks.require_rest("val")
        for warning in leaks.warnings("val"):
            self._say(logging.WARNING, warning)
        return photos, leaks.scored


def _is_shaped(shapes: Sequence[Shape]) -> bool:
    """Whether any of these layers is more than a vector."""
    return any(len(shape) > 1 for shape in shapes)


def _refuse_conflicts(
    values: Values, head: type[Head], dataset: Dataset, mask: Mask | None, seen: np.ndarray, is_shaped: bool
) -> None:
    method = values["head"]
    is_partial = dataset.is_mostly_partial
    folds = values["folds"]
    if values["window"] and not head.learns:
        raise PairspaceError(f"The head {method} holds every training image at once. Leave out --window.")
    if is_shaped and head in BUILT_IN:
        raise PairspaceError(f"The head {method} reads vectors, not maps or tokens. Give other --layers.")
    if is_partial and not head.takes_partial_labels:
        raise PairspaceError(f"The head {method} needs both labels of every image. Choose kgsp, compcos or cge.")
    if is_partial and issubclass(head, KGSP) and values.get("balance"):
        raise PairspaceError("Balancing counts pairs, which partial labels do not tell. Pass --balance 0.")
    if folds and (is_partial or values["patience"]):
        raise PairspaceError("Folds are compared at one epoch, on full labels. Leave out --patience and --partial.")
    if values["select"] == "closed" and (folds or is_partial):
        raise PairspaceError("Folds and partial labels have no closed world to select by. Leave out --select.")
    if values["select"] == "accuracy" and folds:
        raise PairspaceError("Folds hold out pairs, and are compared by AUC. Leave out --select.")
    if not mask and (values["threshold"] or values["mask_seen"]):
        raise PairspaceError("threshold and mask_seen do nothing without scores. Add --feasibility FILE.")
    if head in BUILT_IN and values.get("entropy") and not is_partial:
        raise PairspaceError("Entropy is minimised where most photos lack a label. Add --partial.")
    if values["pseudo_labels"] not in ("auto", "none") and not dataset.is_partial:
        raise PairspaceError("No training label is missing, so there is nothing to pseudo-label. Add --partial.")
    if values["pseudo_labels"] == "knowledge" and not mask:
        raise PairspaceError("Knowledge-guided pseudo-labels need scores. Add --feasibility FILE.")
    if folds and mask and reveals_seen_pairs(mask.feasibility, seen):
        raise PairspaceError(
            f"{mask.feasibility.name} marks the seen pairs, which folds hold out. Use outside knowledge."
        )
