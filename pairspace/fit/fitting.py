"""`fit`, from top to bottom: read, cross-validate, choose, learn from every photo, and report."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pairspace.data.leaks import guard_against_leaks
from pairspace.errors import PairspaceError, look_up
from pairspace.features import Cache
from pairspace.features.inspection import Data
from pairspace.fit import recording
from pairspace.fit.blending import Weights
from pairspace.fit.checkpoint import Checkpoint
from pairspace.fit.duplicates import nearest_cosines
from pairspace.fit.examples import Examples, readable_layers
from pairspace.fit.priors import prior_scores
from pairspace.fit.rounds import Round
from pairspace.fit.source import EXTRACTION, LAYOUT, as_learnt, read_source
from pairspace.fit.validation import LEARNERS, cross_validate
from pairspace.runs import Run, open_run
from pairspace.runs import folder as files
from pairspace.runs.calibration import close_gap
from pairspace.runs.known_photos import KnownPhotos, sketch
from pairspace.runs.novelty import MOST_PHOTOS, Novelty
from pairspace.runs.provenance import backbone_runs, inherit
from pairspace.runs.replacing import require_run_folder
from pairspace.runtime.hardware import choose_device
from pairspace.runtime.progress import progress
from pairspace.settings import parse_setting
from pairspace.storage.files import PathLike, local_path, sole_writer


def fit(
    dataset: Data,
    out: PathLike,
    *,
    seed: int = 0,
    all_photos: bool = False,
    device: str = "auto",
    overwrite: bool = False,
    **options: Any,
) -> Run:
    """Make the run `out`, and its report, from folders of photos, a table of them, or a cache.

    It chooses a head by cross-validation, calibrates it, and trains it on every photo but those of the data set's own
    test split. With `all_photos` it trains on those too. The same call resumes, or leaves a finished run as it is.

    `options` are the `pattern`, `columns`, `images` and `missing` of `read_dataset`, and the `backbone`, `weights`,
    `size`, `view`, `layers` and `skip_unreadable` of `extract`. `device` runs the backbone. Heads learn on the CPU.
    """
    for name in options:
        look_up(dict.fromkeys(LAYOUT + EXTRACTION), name, "option")
    folder, seed = local_path(out), parse_setting("seed", seed)
    choose_device(device)
    require_run_folder(
        folder, overwrite, [dataset.path if isinstance(dataset, Cache) else _path(dataset), options.get("weights")]
    )
    source = read_source(
        dataset, {name: value for name, value in options.items() if value not in (None, False, (), {})}
    )
    if source.dataset.seen.size < 2:
        raise PairspaceError("All the photos have the same labels, so there is nothing to tell apart. Add others.")
    request = {"source": source.identity, "seed": seed, "all_photos": all_photos}
    with sole_writer(folder):
        if recording.needs_fitting(folder, request, overwrite):
            recording.begin(folder, source, request)
            _fit(source.features(folder, device), folder, seed, all_photos)
    return open_run(folder)


def _path(dataset: Data) -> PathLike | None:
    return dataset if isinstance(dataset, str | Path) else None


def _fit(cache: Cache, folder: Path, seed: int, all_photos: bool) -> None:
    dataset, layers = as_learnt(cache, all_photos), readable_layers(cache)
    rows = dataset.rows("train")
    guard_against_leaks(dataset, cache.fingerprints, allowed=False)
    photos = KnownPhotos.of(dataset, cache.fingerprints, sketch(cache, layers))
    for earlier in backbone_runs(cache.extraction, cache.path):
        photos = inherit(photos, dataset, earlier, ("test",))

    examples, standardise = Examples.load(cache, layers, rows)
    checkpoint = Checkpoint(folder / files.CHECKPOINT, cache.identity)
    rounds, trials, (weights, answers), new_pairs = cross_validate(cache, rows, examples, seed, checkpoint)
    head = _learn_from_all(examples, weights, seed) | standardise.state_dict(prefix="standardise.")

    calibration = _novelty(cache, layers, rows, rounds[0]).tensors()
    calibration |= {
        "floor": torch.tensor(weights.floor),
        "close_gap": torch.tensor(close_gap(torch.tensor(answers.gaps))),
    }
    kept = {
        files.WEIGHTS: head,
        files.PAIRS: {"seen": examples.pair_counts() > 0},
        files.PHOTOS: photos.tensors(),
        files.CALIBRATION: calibration,
        files.ANSWERS: answers.tensors("photos")
        | (new_pairs.tensors("pairs") if new_pairs else {})
        | {"nearest": nearest_cosines(cache, rows, rounds)},
    }
    found = {
        "folds": len(rounds),
        "members": weights.members,
        "estimate": answers.figures(),
        "trials": [{"members": [*own.members], "loss": own.loss, **said.figures()} for own, said in trials],
        "test_images": len(dataset) - len(rows),
    }
    recording.finish(
        folder,
        found,
        kept,
        settings=recording.settings_of(seed, tuple(layers)).as_dict(),
        cache=files.cache_record(cache, folder),
        feature_width=examples.features.shape[1],
        **asdict(dataset.vocabulary),
    )


def _learn_from_all(examples: Examples, weights: Weights, seed: int) -> dict[str, Tensor]:
    """The tensors of a `Blend`, with each member's weight multiplied in."""
    tensors, offsets = {"places": examples.places}, {}
    with progress("Learning from every photo", len(weights.members), "head") as bar:
        for name, weight in weights.members.items():
            member, offsets[name] = LEARNERS[name](examples, seed)
            member.weight, member.bias = weight * member.weight, weight * member.bias
            tensors |= member.state_dict(prefix=f"members.{name}.")
            bar.update()
    return tensors | {"offsets": weights.offsets(offsets, prior_scores(examples))}


def _novelty(cache: Cache, layers: list[str], rows: np.ndarray, round_: Round) -> Novelty:
    samples = (rows[places[:: -(-len(places) // MOST_PHOTOS)]] for places in round_)
    return Novelty.of(*(torch.from_numpy(cache.features(layers, sample)) for sample in samples))
