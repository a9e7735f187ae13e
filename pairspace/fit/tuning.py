"""The best recipe's last step: fine-tuning a backbone without some photos, which then say whether to keep it."""

import logging
from dataclasses import replace
from pathlib import Path

import numpy as np

from pairspace.backbones.load import load_backbone
from pairspace.data.dataset import TRAIN, VAL
from pairspace.features import Cache
from pairspace.features.layers import layer_sets, part_name, part_of
from pairspace.fit.cross_validation import Fold
from pairspace.fit.examples import Candidate
from pairspace.fit.feature_choice import Verdict, choose_features
from pairspace.fit.source import GivenPhotos
from pairspace.runs.folder import trial_folder
from pairspace.train import finetune

log = logging.getLogger(__name__)


def try_fine_tuning(
    source: GivenPhotos, cache: Cache, folder: Path, rows: np.ndarray, fold: Fold, frozen: Candidate, seed: int
) -> tuple[Cache, Candidate | None, list[Verdict]]:
    """The run's cache, the candidate with the fine-tuned backbone if one beats `frozen`, and the fold's verdicts."""
    dataset = cache.dataset
    validation = rows[fold.held_out][dataset.has_both_labels[rows[fold.held_out]]]
    if not len(validation):
        log.warning("No held-out photo has both labels, by which fine-tuning is judged, so it is left out.")
        return cache, None, []
    used = np.union1d(rows[fold.learnt], validation)
    splits = np.where(np.isin(used, validation), VAL, TRAIN).astype(np.int8)
    photos = replace(dataset.subset(used).with_splits(splits), default_split=False)
    log.info(f"Fine-tuning without {len(fold.held_out):,} of the photos, which will judge it.")
    choices = {
        name: source.extraction[name] for name in ("backbone", "weights", "size", "view") if name in source.extraction
    }
    place = trial_folder(folder, "fit")
    tuned = finetune(photos, place, strength="bold", select="accuracy", seed=seed, device=source.device, **choices)
    if not tuned.best_epoch:
        return cache, None, []

    frozen_parts = len(cache.spec.sources)
    if not cache.spec.parts:
        frozen = frozen._replace(layers=tuple(part_name(layer, 1) for layer in frozen.layers))
    joined = source.features_with(cache, load_backbone(str(place)), folder)
    candidates = [frozen]
    for set_name, layers in layer_sets(joined.shapes).items():
        of_tuned = tuple(layer for layer in layers if part_of(layer) > frozen_parts)
        name = f"{joined.spec.parts[-1].backbone}, {set_name}"
        candidates.append(Candidate(name, of_tuned))
        candidates.append(frozen._replace(name=f"{name}, with {frozen.name}", layers=frozen.layers + of_tuned))
    chosen, verdicts = choose_features(joined, rows, candidates, seed, [fold])
    if any(part_of(layer) > frozen_parts for layer in chosen.layers):
        return joined, chosen, verdicts
    return source.features_with(cache, None, folder), None, verdicts
