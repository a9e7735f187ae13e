"""The head that fine-tuning begins from: another run's, or one that is first trained on frozen features."""

import logging
import tempfile
from pathlib import Path

from pairspace.data import Dataset
from pairspace.errors import PairspaceError
from pairspace.extract.extractor import Extractor
from pairspace.extract.job import update_cache
from pairspace.extract.new_photos import same_weights
from pairspace.heads import Head, find_head
from pairspace.heads.registry import unread_settings
from pairspace.runs.run import Run, build_head
from pairspace.settings import CACHE_SETTINGS, FINETUNE_SETTINGS
from pairspace.train.plan import Plan
from pairspace.train.recipes import recipe_settings
from pairspace.train.training import train

log = logging.getLogger(__name__)

_SHAPE = (
    *("head", "layers", "standardise", "power", "depth", "widths", "regularise_last", "embedding", "graph_width"),
    "train_world",
)
_OF_THE_TUNING = {  # the frozen head has its recipe's
    *("optimizer", "lr", "weight_decay", "momentum", "schedule", "warmup", "step_epochs", "step_factor", "clip"),
    *("batch_size", "epochs", "patience", "average", *CACHE_SETTINGS, *FINETUNE_SETTINGS),
}
_PATIENCE = 1_200_000  # photos, or 53 epochs of UT-Zappos: some published recipes have thousands


def frozen_head(dataset: Dataset, initial: Extractor, plan: Plan, recipe: str, device: str) -> Head:
    """The one that `extract` and `train` would give. Nothing else of them is kept."""
    log.info("First the head is trained on frozen features. To use a run that you have, pass --start RUN.")
    head = find_head(plan.settings.head)
    left_out = _OF_THE_TUNING | unread_settings(head)
    settings = {name: value for name, value in plan.settings.as_dict().items() if name not in left_out}
    settings["epochs"] = recipe_settings(recipe, head, dataset)["epochs"]  # or `train` would advise --epochs
    settings["patience"] = -(-_PATIENCE // len(dataset.rows("train")))
    with tempfile.TemporaryDirectory(prefix="pairspace-") as scratch:
        extractor = Extractor(
            initial.backbone, initial.preprocessing, device, plan.settings.precision, plan.settings.layers, widens=True
        )
        cache = update_cache(dataset, Path(scratch, "cache"), extractor)
        return train(cache, Path(scratch, "frozen"), recipe=recipe, device=device, **settings).head()


def starting_head(start: Run, plan: Plan) -> Head:
    """It must have the plan's shape, and must not have learnt what the plan hides."""
    differences = [name for name in _SHAPE if getattr(start.settings, name) != getattr(plan.settings, name)]
    differences += ["word vectors"] * (start.key["vectors"] != plan.key["vectors"])
    differences += ["backbone"] * (not same_weights(start.extraction, plan.origin.extraction))
    if start.vocabulary != plan.dataset.vocabulary:
        differences.append("vocabulary")
    elif (start.seen & ~plan.dataset.seen).any():
        differences.append("seen pairs")
    if plan.dataset.is_partial and not start.is_partial:
        differences.append("labels (it saw both of each image)")
    elif plan.dataset.is_partial and start.key["partial"] != plan.key["partial"]:
        differences.append("which labels are hidden")
    if differences:
        raise PairspaceError(
            f"The heads of {start.path} cannot be started from: they differ in {' and '.join(differences)}. "
            "Start from a run that was trained as this one will be."
        )
    start.warn_of_changed_code()
    head = start.head()
    shapes = (
        {name: each.shape for name, each in own.named_parameters()}
        for own in (head, build_head(plan.task, plan.settings))
    )
    if next(shapes) != next(shapes):
        raise PairspaceError(
            f"The head of {start.path} has another shape than these options give. Leave them as they were."
        )
    return head
