"""Writing the rows that a cache lacks: borrowed from another cache where one has them, and else computed."""

import logging
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pairspace.extract.extractor import Extractor
from pairspace.features.cache import Cache, chunk_rows
from pairspace.features.layout import CHUNK_ROWS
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
        """Returns the rows whose photos cannot be read. A thread writes each chunk while the next is computed."""
        problems: dict[int, str] = {}
        waiting: dict[str, list[np.ndarray]] = {layer: [] for layer in self.cache.layouts}
        with ThreadPoolExecutor(1) as writer, closing(self._pieces(root, extractor, problems)) as pieces:
            writing = writer.submit(lambda: None)
            for stop, piece in pieces:
                writing.result()
                writing = writer.submit(self._write_full_chunks, waiting, piece, stop)
            writing.result()
        return problems

    def _pieces(
        self, root: Path, extractor: Extractor, problems: dict[int, str]
    ) -> Generator[tuple[int, dict[str, np.ndarray]], None, None]:
        """The row that each piece ends before, and its layers. Unreadable photos are added to `problems`."""
        cache, size = self.cache, extractor.batch_size
        # A piece is what memory holds: a chunk of vectors, or as little as one batch of large rows. Its length is a
        # power of two, as each chunk's is, so that it lies within one chunk or makes up whole ones.
        least = min(layout.chunk_rows for layout in cache.layouts.values())
        pieces = [piece for rows in self.chunks for piece in _divided(rows, max(least, 1 << (size - 1).bit_length()))]
        plans = [_divided(rows[self.source[rows] < 0], size) for rows in pieces]
        photos = _Paths(root, cache.dataset.images, [batch for plan in plans for batch in plan])
        with closing(extractor.run(photos)) as results, progress("Extracting", self.count, "img") as bar:
            for rows, plan in zip(pieces, plans, strict=True):
                piece = self._held(rows)
                for batch in plan:
                    features, unreadable = next(results)
                    for layer, values in piece.items():
                        values[batch - rows[0]] = features[layer]
                    for place, reason in unreadable.items():
                        log.warning(f"{cache.dataset.images[batch[place]]} cannot be read: {reason}")
                        problems[int(batch[place])] = reason
                    bar.update(len(batch))
                yield int(rows[-1]) + 1, piece

    def _write_full_chunks(self, waiting: dict[str, list[np.ndarray]], piece: dict[str, np.ndarray], stop: int) -> None:
        """`waiting` has each layer's unwritten pieces. `piece` joins them, and ends before the row `stop`."""
        for layer, pieces in waiting.items():
            pieces.append(piece[layer])
            if stop % self.cache.layouts[layer].chunk_rows == 0 or stop == len(self.cache.dataset):
                values = np.concatenate(pieces) if len(pieces) > 1 else pieces[0]
                write_rows(self.cache, np.arange(stop - len(values), stop), {layer: values})
                pieces.clear()

    def _held(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        piece = {layer: np.empty((len(rows), *each.shape), each.dtype) for layer, each in self.cache.layouts.items()}
        for index in set(self.source[rows].tolist()) - {-1}:
            held, holder = self.source[rows] == index, [self.cache, *self.lenders][index]
            for layer, values in piece.items():
                values[held] = holder.salvage(layer, self.source_row[rows[held]])
            holder.require_unchanged()
        return piece


def _divided(rows: np.ndarray, size: int) -> list[np.ndarray]:
    return [rows[start : start + size] for start in range(0, len(rows), size)]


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
