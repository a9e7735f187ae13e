"""Whether fine-tuning may begin from another run's head."""

from pairspace.errors import PairspaceError
from pairspace.heads import Head
from pairspace.runs.run import Run, build_head
from pairspace.train.plan import Plan

_SHAPE = ("head", "layers", "standardise", "power", "depth", "widths", "embedding", "graph_width", "train_world")


def starting_head(start: Run, plan: Plan) -> Head:
    """It must have the plan's shape, and must not have learnt what the plan hides."""
    differences = [name for name in _SHAPE if getattr(start.settings, name) != getattr(plan.settings, name)]
    differences += ["word vectors"] * (start.key["vectors"] != plan.key["vectors"])
    differences += ["backbone"] * (start.extraction.get("weights_sha256") != plan.origin.extraction["weights_sha256"])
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
