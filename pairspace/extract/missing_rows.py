"""Writing the rows that a cache lacks: borrowed from another cache where one has them, and else computed."""

import logging
from collections.abc import Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from pairspace.extract.extractor import Extractor
from pairspace.extract.images import Problems
from pairspace.features import Cache, FeatureSpec
from pairspace.features.layers import CHUNK_ROWS, THUMBNAIL, chunk_rows, part_name, split_rows
from pairspace.features.writer import write_rows
from pairspace.runtime.progress import progress

log = logging.getLogger(__name__)

_NOWHERE = -1

Piece = dict[str, np.ndarray]  # layer -> [rows, ..., channels], of consecutive rows


@dataclass(frozen=True)
class Lender:
    """A cache, or one `part` of a joined cache, whose rows another cache may take."""

    cache: Cache
    part: int = 0

    def salvage(self, layer: str, rows: np.ndarray) -> np.ndarray:
        is_of_part = self.part and layer != THUMBNAIL
        return self.cache.salvage(part_name(layer, self.part) if is_of_part else layer, rows)


def lenders_among(caches: Iterable[Cache], spec: FeatureSpec) -> list[Lender]:
    """Those that hold these features, among others or alone. The same weights are in many commits and files."""
    lenders = []
    for cache in caches:
        for number, source in enumerate(cache.spec.sources, 1):
            same_features = replace(source, commit=spec.commit, weights_file=spec.weights_file, layers=spec.layers)
            if same_features == spec and set(source.layers) >= set(spec.layers):
                lenders.append(Lender(cache, number if cache.spec.parts else 0))
    return lenders


class MissingRows:
    """What a cache lacks, in all its chunks or in those numbered. `lenders` are caches of the same features."""

    def __init__(self, cache: Cache, lenders: Sequence[Lender], chunks: Sequence[int] | None = None) -> None:
        self.cache = cache
        self.lenders = lenders
        wanted = chunk_rows(len(cache.dataset))
        if chunks is not None:
            wanted = [wanted[number] for number in chunks]
        intact = cache.intact_rows(wanted)
        self.chunks = [rows for rows in wanted if not intact[rows].all()]  # the rows of each chunk to write
        # For each row: which of [cache, *lenders] holds it, and at which row.
        self.source = np.where(intact, 0, _NOWHERE)
        self.source_row = np.arange(len(cache.dataset))
        if self.chunks:
            self._find_in_lenders()
        self.count = sum(len(self._to_compute(rows)) for rows in self.chunks)  # the photos that have to be read

    def chunks_to_compute(self) -> list[int]:
        """List the numbers of the chunks with a row that no cache holds."""
        return [int(rows[0]) // CHUNK_ROWS for rows in self.chunks if len(self._to_compute(rows))]

    def fill(self, root: Path, extractor: Extractor) -> Problems:
        """Write the rows, and return those whose photos cannot be read. A thread writes while the network runs."""
        problems: Problems = {}
        unwritten: dict[str, list[np.ndarray]] = {layer: [] for layer in self.cache.layouts}
        writing: Future[None] | None = None
        with ThreadPoolExecutor(1) as writer, closing(self._pieces(root, extractor, problems)) as pieces:
            for piece, stop in pieces:
                if writing:
                    writing.result()
                writing = writer.submit(self._write_full_chunks, unwritten, piece, stop)
            if writing:
                writing.result()
        return problems

    def _find_in_lenders(self) -> None:
        for number, lender in enumerate(self.lenders, 1):
            lacking = np.flatnonzero(self.source == _NOWHERE)
            fingerprints = lender.cache.fingerprints
            if set(fingerprints).isdisjoint(self.cache.fingerprints[row] for row in lacking):
                continue
            lender_rows = {fingerprints[row]: row for row in np.flatnonzero(lender.cache.intact_rows())}
            for row in lacking:
                fingerprint = self.cache.fingerprints[row]
                if fingerprint in lender_rows:
                    self.source[row] = number
                    self.source_row[row] = lender_rows[fingerprint]

    def _to_compute(self, rows: np.ndarray) -> np.ndarray:
        return rows[self.source[rows] == _NOWHERE]

    def _piece_rows(self, batch_size: int) -> list[np.ndarray]:
        """Divide the chunks into the pieces that memory holds: a chunk of vectors, or a batch of large rows.

        A piece's length is a power of two, as each chunk's is, so that it lies within one chunk or makes up whole ones.
        """
        size = min(layout.chunk_rows for layout in self.cache.layouts.values())
        while size < batch_size:
            size *= 2
        return [piece for rows in self.chunks for piece in split_rows(rows, size)]

    def _pieces(self, root: Path, extractor: Extractor, problems: Problems) -> Generator[tuple[Piece, int], None, None]:
        """Yield each piece, and the row that it ends before. Unreadable photos are added to `problems`."""
        images = self.cache.dataset.images
        piece_rows = self._piece_rows(extractor.batch_size)
        piece_batches = [split_rows(self._to_compute(rows), extractor.batch_size) for rows in piece_rows]
        paths = _BatchPaths(root, images, list(chain.from_iterable(piece_batches)))
        with closing(extractor.run(paths)) as results, progress("Extracting", self.count, "img") as bar:
            for rows, batches in zip(piece_rows, piece_batches, strict=True):
                piece = self._stored_rows(rows)
                for batch in batches:
                    features, unreadable, thumbnails = next(results)
                    computed = features | {THUMBNAIL: thumbnails}
                    for layer, values in piece.items():
                        values[batch - rows[0]] = computed[layer]
                    for place, reason in unreadable.items():
                        log.warning(f"{images[batch[place]]} cannot be read: {reason}")
                        problems[int(batch[place])] = reason
                    bar.update(len(batch))
                yield piece, int(rows[-1]) + 1

    def _stored_rows(self, rows: np.ndarray) -> Piece:
        """Begin a piece with the rows that some cache holds. The others are left unset."""
        layouts = self.cache.layouts
        piece = {layer: np.empty((len(rows), *layout.shape), layout.dtype) for layer, layout in layouts.items()}
        for number, holder in enumerate([Lender(self.cache), *self.lenders]):
            held = self.source[rows] == number
            if held.any():
                for layer, values in piece.items():
                    values[held] = holder.salvage(layer, self.source_row[rows[held]])
                holder.cache.require_unchanged()
        return piece

    def _write_full_chunks(self, unwritten: dict[str, list[np.ndarray]], piece: Piece, stop: int) -> None:
        """Add a piece that ends before row `stop` to `unwritten`, and write each layer whose chunk is then full."""
        for layer, pieces in unwritten.items():
            pieces.append(piece[layer])
            if stop % self.cache.layouts[layer].chunk_rows == 0 or stop == len(self.cache.dataset):
                values = np.concatenate(pieces) if len(pieces) > 1 else pieces[0]
                write_rows(self.cache, np.arange(stop - len(values), stop), {layer: values})
                pieces.clear()


@dataclass
class _BatchPaths(Sequence[list[Path]]):
    """Each batch's paths, made on demand: millions of them would outweigh all else that extraction holds."""

    root: Path
    images: Sequence[str]
    batches: list[np.ndarray]

    def __len__(self) -> int:
        return len(self.batches)

    def __getitem__(self, index: Any) -> Any:
        return [self.root / self.images[row] for row in self.batches[index]]
