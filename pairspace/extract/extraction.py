"""`pairspace extract`: from a data set and the user's options to a finished cache."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from pairspace.backbones.load import Recorded, load_backbone
from pairspace.cluster import Cluster
from pairspace.data import Dataset, read_dataset
from pairspace.errors import PairspaceError
from pairspace.extract.extractor import Extractor
from pairspace.extract.recipes import describe_features
from pairspace.extract.shards import cluster_helpers, follow, leading
from pairspace.extract.update import update_cache
from pairspace.features import Cache, open_cache
from pairspace.runtime.ranks import joined_ranks
from pairspace.settings import EMBEDDING
from pairspace.storage.files import PathLike, local_path

log = logging.getLogger(__name__)

MAX_VIEWS = 64


def extract(
    dataset: PathLike | Dataset,
    out: PathLike,
    *,
    recipe: str = "default",
    backbone: str | None = None,
    weights: PathLike | None = None,
    view: str | None = None,
    size: str | int | None = None,
    views: int = 0,
    layers: str | Sequence[str] = (),
    device: str = "auto",
    precision: str = "auto",
    dtype: str = "float32",
    skip_unreadable: bool = False,
    overwrite: bool = False,
    distributed: bool = False,
    cluster: Cluster | None = None,
    held_out_only: bool = False,
) -> Cache:
    """Make or update the cache `out`. Running it again resumes, repairs, or does nothing.

    view: "whole" or "crop", at `size`, such as 224 or "256x192". Unless given, both are the recipe's.
    views: how many augmented views of each photo to store too.
    layers: such as "stage3+stage4+stage4.max". "stage4.map" and "stage12.tokens" keep their shape.
    dtype: what the features are stored in, "float32" or "float16".
    distributed: divide the work among the ranks of torchrun or srun, all of which must make this call.
    cluster: divide it among the jobs of an array. `device` is then theirs.
    held_out_only: leave out the training photos, which the zero-shot head does not need. Their pairs stay seen.

    A row is reused only for a file with the same bytes, under the same weights and preprocessing.
    A cache made in another way, or from other photos, is replaced only with `overwrite`.
    """
    if not isinstance(views, int) or not 0 <= views <= MAX_VIEWS:
        raise PairspaceError(f"views is {views!r}. Give a whole number from 0 to {MAX_VIEWS}.")
    out = local_path(out)
    any_precision = precision == "auto"
    if cluster and any_precision:  # this machine cannot ask the jobs' hardware
        precision = "float16" if device.startswith("cuda") else "float32"

    with joined_ranks(distributed, "cpu" if cluster else device, out) as ranks:
        if not ranks.leads:
            follow(ranks)
            return open_cache(out)
        dataset = read_dataset(dataset)
        network = load_backbone(backbone, weights, None if overwrite else _recorded_in(out))
        if held_out_only:
            dataset = _held_out_part(dataset, out, overwrite)
        spec = describe_features(network, recipe, view=view, size=size, layers=layers, views=views, dtype=dtype)
        extractor = Extractor(spec, str(ranks.device), precision, backbone=network, widens=any_precision)
        _warn_of_size_for_text(extractor)
        with leading(ranks) as helpers:
            if cluster:
                helpers = cluster_helpers(cluster, device, logs=out.resolve().with_name(f"{out.name}.jobs"))
            return update_cache(
                dataset,
                out,
                extractor,
                skip_unreadable=skip_unreadable,
                overwrite=overwrite,
                any_precision=any_precision,
                helpers=helpers,
            )


def _recorded_in(out: Path) -> Recorded | None:
    """The backbone of the cache that is to be updated, if it has rows to keep."""
    try:
        cache = Cache(out)
        has_rows = cache.complete or cache.intact_rows().any()
    except PairspaceError:  # `update_cache` says what is wrong with the folder
        return None
    spec = cache.spec
    if has_rows and spec.architecture and spec.weights_sha256:
        return Recorded(spec.architecture, spec.weights_sha256)
    return None


def _held_out_part(dataset: Dataset, out: Path, overwrite: bool) -> Dataset:
    rows = np.flatnonzero(dataset.splits)
    if not len(rows):
        raise PairspaceError("The data set has only training photos. Leave out --held-out-only.")
    if not overwrite and _has_training_photos(out):
        raise PairspaceError(f"{out} holds the training photos too, and would lose them. Leave out --held-out-only.")
    return replace(dataset.subset(rows), labels_from_rows=False, default_split=False)


def _has_training_photos(cache: Path) -> bool:
    try:
        return bool((Cache(cache).dataset.splits == 0).any())
    except PairspaceError:  # `update_cache` says what is wrong with the folder
        return False


def _warn_of_size_for_text(extractor: Extractor) -> None:
    side = extractor.backbone.model.pretrained_cfg["input_size"][-1]
    if EMBEDDING in extractor.spec.layers and extractor.preprocessing.size != (side, side):
        log.warning(
            f"{extractor.backbone.name} learnt to match text at --size {side}. The further a size is from that, "
            "the worse zero-shot, CSP and searching by a phrase become."
        )
