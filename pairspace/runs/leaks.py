"""Held-out photos that a run has learnt from."""

import numpy as np

from pairspace.data.dataset import Dataset
from pairspace.errors import PairspaceError, some
from pairspace.runs.known_photos import Overlap

_SPLIT_NAMES = {"test": "test", "val": "validation", "train": "training"}


class Leaks:
    """`overlap` is None for an older run whose cache is gone, which cannot tell."""

    def __init__(self, run: object, dataset: Dataset, overlap: Overlap | None) -> None:
        self.run, self.dataset, self.overlap = run, dataset, overlap

    def count(self, split: str) -> int | None:
        """How many of a split's photos were trained on."""
        return int(self.overlap.trained[self.dataset.rows(split)].sum()) if self.overlap else None

    def refuse(self, *splits: str) -> None:
        if self.overlap and any(map(self.count, splits)):
            count = sum(self.count(split) or 0 for split in splits)
            raise PairspaceError(
                f"{self.run} was trained on {count:,} photos that are now held out: "
                f"{self._which(self.overlap.trained, *splits[::-1])}. The figures would flatter. "
                "Use the split that it was trained with, or pass --allow-leaks."
            )

    def warnings(self, split: str) -> list[str]:
        if not self.overlap:
            return ["The run does not record its photos, and its own cache is gone. It may have trained on these."]
        sentences = {
            "was trained on {}, so these figures flatter it.": self.overlap.trained,
            "was trained on identical copies of {}.": self.overlap.copied,
            "was trained on other photos from the groups of {}.": self.overlap.grouped,
            "had its epoch chosen on {}.": self.overlap.validated & (split == "test"),
        }
        return [
            f"The run {text.format(which)}" for text, rows in sentences.items() if (which := self._which(rows, split))
        ]

    def _which(self, marked: np.ndarray, *splits: str) -> str:
        rows = {split: self.dataset.rows(split) for split in splits}
        found = {split: own[marked[own]] for split, own in rows.items() if marked[own].any()}
        counts = (
            f"{len(own):,} of the {len(rows[split]):,} {_SPLIT_NAMES[split]} photos" for split, own in found.items()
        )
        examples = (self.dataset.images[own[0]] for own in found.values())
        return f"{' and '.join(counts)}, such as {some(examples)}" if found else ""
