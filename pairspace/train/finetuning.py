"""Fine-tuning: from photos to a run that holds its own backbone and its own cache."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pairspace.data import Dataset, read_dataset
from pairspace.errors import PairspaceError
from pairspace.extract.backbone import Backbone, load_backbone
from pairspace.extract.extractor import Extractor
from pairspace.extract.images import Preprocessing
from pairspace.extract.job import readable_part, update_cache
from pairspace.extract.recipes import recipe_preprocessing
from pairspace.extract.reuse import recorded_backbone
from pairspace.features.cache import cache_identity
from pairspace.features.layers import ALL
from pairspace.files import FINE_TUNED_FILE, PathLike, require_ours, sole_writer
from pairspace.heads import Head, find_head
from pairspace.settings import parse_setting
from pairspace.train.plan import Plan, Planner
from pairspace.train.run import MANIFEST, Run, cache_record, open_run
from pairspace.train.single import given_settings, needs_training
from pairspace.train.tensors import save_tensors
from pairspace.train.tuner import Tuner

# What a head must share with the one it starts from
_SHAPE = ("head", "layers", "depth", "widths", "embedding", "graph_width", "train_world")


@dataclass
class _Photos:
    """Stands where a frozen run has its cache."""

    path: Path
    identity: str
    dataset: Dataset
    widths: dict[str, int]
    extraction: dict[str, Any]
    fingerprints: list[str]


def finetune(
    dataset: PathLike | Dataset,
    out: PathLike,
    *,
    recipe: str = "default",
    config: PathLike | None = None,
    backbone: str | None = None,
    weights: PathLike | None = None,
    device: str = "auto",
    skip_unreadable: bool = False,
    overwrite: bool = False,
    **settings: Any,
) -> Run:
    """Train a backbone and a head together. The same call resumes, from within an epoch.

    `settings` are fields of `Settings`, among them `backbone_lr`, `unfreeze` and `start`. At the end the best
    epoch's backbone is stored and run over the data set, so that the run evaluates like any other.
    """
    dataset, folder, given = read_dataset(dataset), Path(out), given_settings(config, settings)
    require_ours(folder, MANIFEST, "run")
    start = open_run(given["start"]) if given.get("start") else None
    network = (
        recorded_backbone(start.extraction, weights or start.own_backbone)
        if start and not backbone
        else load_backbone(backbone, weights)
    )
    if start and "preprocessing" in start.extraction:
        preprocessing = Preprocessing(**start.extraction["preprocessing"])
    else:
        preprocessing = recipe_preprocessing(recipe, network.model.pretrained_cfg, "crop")
    layers = parse_setting("layers", given.get("layers", start.settings.layers if start else ()))
    initial = Extractor(network, preprocessing, device, layers=() if layers == (ALL,) else layers)
    record = {key: value for key, value in initial.record().items() if key in ("weights_sha256", "preprocessing")}

    readable, fingerprints = readable_part(dataset, skip_unreadable)
    origin = json.dumps([cache_identity(readable, fingerprints, record), start and start.record["checksums"]])
    identity = hashlib.sha256(origin.encode()).hexdigest()
    photos = _Photos(folder / "cache", identity, readable, initial.widths, initial.record(), fingerprints)
    kept = ("head", "layers", *find_head(start.settings.head).reads) if start else ()
    inherited = {name: getattr(start.settings, name) for name in kept if start}
    plan = Planner(photos, recipe, finetuning=True).plan(inherited | given)
    if not find_head(plan.settings.head).learns:
        raise PairspaceError(f"The head {plan.settings.head} has no loss to fine-tune with. Choose another --head.")
    first_head = _starting_head(start, plan) if start else None

    with sole_writer(folder):
        if overwrite or needs_training(folder, plan):
            tuner = Tuner(plan, folder, network.model, preprocessing, initial.device)
            if first_head:
                tuner.trainee.head.load_state_dict(first_head.state_dict())
            notes = tuner.trainee.begin(resume=not overwrite)
            tuner.run(notes.get("step", 0), notes.get("loss_sum", 0.0))
            if tuner.trainee.failure:
                tuner.trainee.finish()
            else:
                tuned = _store_backbone(tuner, network, folder)
                cache = update_cache(
                    dataset,
                    photos.path,
                    Extractor(tuned, preprocessing, device, layers=initial.layers),
                    skip_unreadable,
                    True,
                )
                tuner.trainee.finish(cache=cache_record(cache, folder), finetuned=True)
    return open_run(folder)


def _starting_head(start: Run, plan: Plan) -> Head:
    differences = [name for name in _SHAPE if getattr(start.settings, name) != getattr(plan.settings, name)]
    differences += ["word vectors"] * (start.key["vectors"] != plan.key["vectors"])
    differences += ["vocabulary"] * (start.vocabulary != plan.dataset.vocabulary)
    differences += ["backbone"] * (start.extraction.get("weights_sha256") != plan.source.extraction["weights_sha256"])
    differences += ["labels (it saw both of each image)"] * (plan.dataset.is_partial and not start.is_partial)
    if differences:
        raise PairspaceError(
            f"The heads of {start.path} cannot be started from: they differ in {' and '.join(differences)}. "
            "Start from a run that was trained as this one will be."
        )
    return start.head()


def _store_backbone(tuner: Tuner, initial: Backbone, folder: Path) -> Backbone:
    name = f"{initial.name.removesuffix(', fine-tuned')}, fine-tuned"
    save_tensors(
        folder / FINE_TUNED_FILE, tuner.trainee.best_weights("backbone"), architecture=initial.architecture, name=name
    )
    return load_backbone(weights=folder / FINE_TUNED_FILE)
