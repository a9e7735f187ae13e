"""Writing the rows that a cache lacks: borrowed from another cache where one has them, and else computed."""

import logging
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pairspace.extract.extractor import Extractor
from pairspace.features.cache import CHUNK_ROWS, Cache, chunk_rows
from pairspace.features.writer import write_rows
from pairspace.runtime.progress import progress

log = logging.getLogger(__name__)


class Gaps:
    """What a cache lacks, in all its chunks or in those numbered."""

    def __init__(self, cache: Cache, lenders: Sequence[Cache], chunks: Sequence[int] | None = None) -> None:
        self.cache, self.lenders, every = cache, lenders, chunk_rows(len(cache.dataset))
        wanted = every if chunks is None else [every[number] for number in chunks]
        # For each row: who holds it (0 for the cache, 1 and up for a lender, −1 for none), and at which row.
        self.source, self.source_row = np.where(cache.intact_rows(wanted), 0, -1), np.arange(len(cache.dataset))
        self.chunks = [rows for rows in wanted if self.source[rows].any()]
        for index, lender in enumerate(lenders if self.chunks else (), 1):
            held = {lender.fingerprints[row]: row for row in np.flatnonzero(lender.intact_rows())}
            for row in np.flatnonzero(self.source < 0):
                if cache.fingerprints[row] in held:
                    self.source[row], self.source_row[row] = index, held[cache.fingerprints[row]]
        self.new = [rows[self.source[rows] < 0] for rows in self.chunks]  # the rows to compute, by chunk

    @property
    def count(self) -> int:
        """How many photos have to be read."""
        return sum(map(len, self.new))

    def costly_chunks(self) -> list[int]:
        return [int(rows[0]) // CHUNK_ROWS for rows in self.new if len(rows)]

    def fill(self, root: Path, extractor: Extractor) -> dict[int, str]:
        """Returns the rows whose photos cannot be read."""
        cache, size, problems = self.cache, extractor.batch_size, {}
        plans = [[rows[start : start + size] for start in range(0, len(rows), size)] for rows in self.new]
        photos = _Paths(root, cache.dataset.images, [batch for plan in plans for batch in plan])
        with closing(extractor.run(photos)) as results, progress("Extracting", self.count, "img") as bar:
            for rows, plan in zip(self.chunks, plans, strict=True):
                chunk = self._held(rows)
                for batch in plan:
                    features, unreadable = next(results)
                    for layer, values in chunk.items():
                        values[batch - rows[0]] = features[layer]
                    for place, reason in unreadable.items():
                        log.warning(f"{cache.dataset.images[batch[place]]} cannot be read: {reason}")
                        problems[int(batch[place])] = reason
                    bar.update(len(batch))
                write_rows(cache, rows, chunk)
        return problems

    def _held(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        chunk = {layer: np.empty((len(rows), width), np.float32) for layer, width in self.cache.widths.items()}
        for index in set(self.source[rows].tolist()) - {-1}:
            held, holder = self.source[rows] == index, [self.cache, *self.lenders][index]
            for layer, values in chunk.items():
                values[held] = holder.salvage(layer, self.source_row[rows[held]])
            holder.require_unchanged()
        return chunk


@dataclass
class _Paths(Sequence[list[Path]]):
    """Each batch's paths, made on demand: millions of them would outweigh all else that extraction holds."""

    root: Path
    images: Sequence[str]
    batches: list[np.ndarray]

    def __len__(self) -> int:
        return len(self.batches)

    def __getitem__(self, index: Any) -> Any:
        return [self.root / self.images[row] for row in self.batches[index]]
