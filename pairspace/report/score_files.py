"""The figures of a file of scores, with the conditions that they hold under."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from pairspace.errors import PairspaceError, look_up
from pairspace.eval import Result, inputs
from pairspace.eval.classes import PerClass, per_class, per_class_json
from pairspace.eval.result import log as evaluator_log
from pairspace.eval.score_files import LABELS, evaluate_arrays, read_arrays
from pairspace.eval.worlds import world_variants
from pairspace.feasibility import Mask, read_feasibility
from pairspace.feasibility.mask import removed_by
from pairspace.features.inspection import Data, read_either
from pairspace.report.document import SPLIT_NAMES
from pairspace.report.text import curve_figures, figures_text, removed_text
from pairspace.storage.files import PathLike


@dataclass(frozen=True, eq=False)
class FileEvaluation:
    path: Path
    result: Result
    conditions: dict[str, Any]  # split, world, mask, topk and backbone; None where the file does not say
    removed: dict[str, int] | None  # by the mask
    _classes: PerClass = field(default_factory=dict)

    def per_class(self) -> PerClass:
        """As a run's. Without a data set, states and objects are named by their indices."""
        return self._classes

    def as_dict(self) -> dict[str, Any]:
        result, is_seen = self.result, self.result.outcomes.is_seen
        return {
            **result.published.figures(),
            "exact": result.exact.figures(),
            "state_accuracy": result.state_accuracy,
            "object_accuracy": result.object_accuracy,
            **self.conditions,
            "mask_removed": self.removed,
            "seen_images": int(is_seen.sum()),
            "unseen_images": int((~is_seen).sum()),
            "file": str(self.path),
            "warnings": result.warnings(),
            **per_class_json(self._classes),
        }

    def __str__(self) -> str:
        split, world, mask, topk, _ = self.conditions.values()
        images = f"{SPLIT_NAMES[split]} split" if split else "the file's own images"
        caption = f"{self.path}: {images}, {world} world, {f'mask {mask}' if mask else 'no mask'}, top-{topk}"
        text = figures_text(f"{caption}, backbone unknown", curve_figures(self.result), self.result)
        return f"{text}\n{removed_text(self.removed)}" if self.removed else text


def evaluate_file(
    file: PathLike,
    data: Data | None = None,
    split: str = "test",
    *,
    world: str = "open",
    topk: int = 1,
    feasibility: PathLike | None = None,
    threshold: float | None = None,
    mask_seen: bool | None = None,
) -> FileEvaluation:
    """Score a .npz or .npy from any model. The labels are the file's, or those of `split` in a data set or cache."""
    path = Path(file)
    arrays, dataset = read_arrays(path), None if data is None else read_either(data)[0]
    if dataset:
        labels = dict(zip(LABELS, (*dataset.labels(split), dataset.seen), strict=True))
        if differing := [name for name in LABELS if name in arrays and not np.array_equal(arrays[name], labels[name])]:
            raise PairspaceError(
                f"{path} and the {SPLIT_NAMES[split]} split of --data differ in `{differing[0]}`. "
                "Check --split, and that images, states and objects are in the data set's order."
            )
        arrays |= labels | {"closed": dataset.closed_world(split)}
    if lacking := [name for name in LABELS if name not in arrays]:
        raise PairspaceError(f"{path} lacks `{lacking[0]}`. Save it too, or take the labels from --data DATASET.")
    seen = inputs.as_pair_matrix(arrays["seen"], f"`seen` in {path}")

    def matrix(name: str) -> np.ndarray:
        return inputs.as_pair_matrix(arrays[name], f"`{name}` in {path}", (len(seen), seen.shape[1]))

    closed = look_up({"open": False, "closed": True}, world, "world")
    if closed and "closed" not in arrays:
        raise PairspaceError(f"{path} does not say which pairs are listed. Save them as `closed`, or pass --data.")
    unmasked = matrix("closed") if closed else np.ones_like(seen)
    masks = {"the file's candidates": matrix("candidates")} if "candidates" in arrays else {}
    if feasibility not in (None, "none"):
        if not dataset:
            raise PairspaceError("Feasibility scores go by name, and the file has no names. Add --data DATASET.")
        mask = Mask(read_feasibility(str(feasibility), dataset.vocabulary), threshold or 0.0, bool(mask_seen))
        masks[str(mask)] = mask.kept(seen)
    elif threshold is not None or mask_seen:
        raise PairspaceError("--threshold and --mask-seen do nothing without scores. Add --feasibility FILE.")

    candidates = np.logical_and.reduce([unmasked, *masks.values()])
    with _warnings_about(f"{path}, {world} world"):
        result = evaluate_arrays(path, arrays, candidates, topk)
    if "pairs" in arrays and "state_probs" not in arrays and len(arrays["pairs"]) < seen.size:
        world = f"{len(arrays['pairs']):,}-pair" + " closed" * closed  # a part of the pairs is no open world
    true_pairs = arrays["states"].astype(np.int64) * seen.shape[1] + arrays["objects"].astype(np.int64)
    conditions = {"split": split if dataset else None, "world": world, "mask": " and ".join(masks) or None}
    removed = removed_by(unmasked, candidates, true_pairs) if masks else None
    names = [[*map(str, range(count))] for count in seen.shape]
    names = [[*dataset.vocabulary.states], [*dataset.vocabulary.objects]] if dataset else names
    classes = per_class(result.outcomes, np.divmod(true_pairs, seen.shape[1]), names)
    return FileEvaluation(path, result, conditions | {"topk": topk, "backbone": None}, removed, classes)


def evaluate_file_worlds(
    file: PathLike, data: Data | None = None, split: str = "test", *, topk: int = 1, **masking: Any
) -> dict[str, FileEvaluation]:
    """`evaluate_file` in each world, and also without the mask if `masking` has a `feasibility`."""
    dataset, masked = None if data is None else read_either(data)[0], masking.get("feasibility") not in (None, "none")
    return {
        name: evaluate_file(file, dataset, split, world=world, topk=topk, **masking if mask or not masked else {})
        for name, world, mask in world_variants(masked)
    }


@contextmanager
def _warnings_about(subject: str) -> Iterator[None]:
    """The evaluator does not know whose scores it warns of."""

    def prefix(record: logging.LogRecord) -> bool:
        record.msg = f"{subject}: {record.msg}"
        return True

    evaluator_log.addFilter(prefix)
    try:
        yield
    finally:
        evaluator_log.removeFilter(prefix)
