"""Whether fine-tuning may begin from another run's head."""

import logging

from pairspace.errors import PairspaceError, some
from pairspace.heads import Head
from pairspace.train.plan import Plan
from pairspace.train.run import Run

log = logging.getLogger(__name__)

_SHAPE = ("head", "layers", "standardise", "power", "depth", "widths", "embedding", "graph_width", "train_world")


def starting_head(start: Run, plan: Plan) -> Head:
    """It must have the plan's shape, and must not have learnt what the plan hides or holds out."""
    differences = [name for name in (*_SHAPE, "folds") if getattr(start.settings, name) != getattr(plan.settings, name)]
    differences += ["word vectors"] * (start.key["vectors"] != plan.key["vectors"])
    differences += ["backbone"] * (start.extraction.get("weights_sha256") != plan.source.extraction["weights_sha256"])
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
    if not plan.settings.allow_leaks and (leaked := _held_out_photos_it_trained_on(start, plan)):
        raise PairspaceError(
            f"{start.path} was trained on {len(leaked):,} photos that are now held out: {some(leaked, 3)}. "
            "The figures would flatter. Use its split, or pass --allow-leaks."
        )
    return start.head()


def _held_out_photos_it_trained_on(start: Run, plan: Plan) -> list[str]:
    try:
        cache = start.cache()
    except PairspaceError:
        log.warning(f"The cache of {start.path} is gone or has changed. Be sure that it had this run's split.")
        return []
    hashes, dataset = plan.source.fingerprints, plan.dataset
    trained_on = {cache.fingerprints[row] for row in cache.dataset.rows("train")}
    trained_on -= {hashes[row] for row in dataset.rows("train")}  # copies within this split have their own warning
    return [image for image, own in zip(dataset.images, hashes, strict=True) if own in trained_on]
