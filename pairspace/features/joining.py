"""Several caches of one data set as one, so that a head can read them all."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from pairspace.errors import PairspaceError
from pairspace.features.cache import Cache, open_cache
from pairspace.features.layers import count_views, part_name, plain_layers, view_name
from pairspace.features.writer import hold_cache_folder, write_rows
from pairspace.storage.files import PathLike


def join_caches(caches: Sequence[PathLike | Cache], out: PathLike, overwrite: bool = False) -> Cache:
    """Put several caches of one data set side by side.

    Their layers are copied into a new cache, as `1_stage4`, `2_stage12` and so on.
    """
    parts = [open_cache(cache) for cache in caches]
    if len(parts) < 2 or any("parts" in part.extraction for part in parts):
        raise PairspaceError("Give two or more caches to join, none of them itself joined.")
    first = max(parts, key=lambda part: any(part.fingerprints))  # imported features have no fingerprints
    for part in parts:
        if part.dataset.digest() != first.dataset.digest() or (
            any(part.fingerprints) and part.fingerprints != first.fingerprints
        ):
            raise PairspaceError(
                f"{part.path} and {first.path} differ in their photos, labels or splits, so their rows do not match. "
                "Extract both from the data set as it now is."
            )
    sources = {
        part_name(view_name(layer, view), number): (part, layer, view)
        for number, part in enumerate(parts, 1)
        for layer in plain_layers(part.widths)
        for view in range(1 + count_views(part.widths, [layer]))
    }
    extraction = {"backbone": " + ".join(part.backbone for part in parts), "parts": [part.extraction for part in parts]}
    layouts = {name: part.layouts[layer] for name, (part, layer, _) in sources.items()}
    with hold_cache_folder(out, overwrite) as folder:
        if any(Path(part.path).resolve() == folder.path for part in parts):
            raise PairspaceError(f"{out} is one of the caches to join. Choose another --out.")
        folder.require_no_other(extraction)
        groups = next(filter(None, (part.dataset.groups for part in parts)), None)
        cache = folder.begin(replace(first.dataset, groups=groups), first.fingerprints, extraction, layouts)
        for name, (part, layer, view) in sources.items():
            for rows in layouts[name].chunks(np.arange(len(first.dataset))):
                write_rows(cache, rows, {name: part.features([layer], rows, view)})
        return folder.finish(cache, first.dataset.root, first.skipped)
