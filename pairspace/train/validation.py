"""Scoring a head on the validation split, and letting it tune itself there."""

from pairspace.eval import Outcomes
from pairspace.heads import Head
from pairspace.runs.criteria import figures
from pairspace.runs.head_outputs import ProductScores, score_images
from pairspace.runs.held_out import Features
from pairspace.runs.run import selected_by
from pairspace.runtime.start_up import await_compiling
from pairspace.train.plan import Plan


def validate(head: Head, plan: Plan, features: Features | ProductScores) -> tuple[dict[str, float], Outcomes]:
    """The figures of an epoch's history, and the open world's outcomes. Scores may stand for features."""
    dataset, labels = plan.dataset, plan.dataset.labels("val")
    scores = features if isinstance(features, ProductScores) else score_images(head, features)
    candidates = plan.mask.kept(dataset.seen) if plan.mask else None
    await_compiling()
    ranking = scores.rank(labels, dataset.seen, candidates)
    found = figures(ranking.outcomes, plan.criterion)
    found |= {"state_accuracy": ranking.state_accuracy, "object_accuracy": ranking.object_accuracy}
    if plan.settings.select == "closed":
        closed = dataset.closed_world("val") & (True if candidates is None else candidates)
        found["closed_auc"] = scores.rank(labels, dataset.seen, closed).outcomes.published().auc
    return found, ranking.outcomes


def deployed_bias(outcomes: Outcomes, plan: Plan) -> float:
    return outcomes.best_bias() if plan.criterion == "auc" else 0.0


def tune(head: Head, plan: Plan, features: Features) -> dict[str, float]:
    """The head's figures after its `choose_on_validation`, or none if that did not use validation."""
    trials: list[float] = []

    def score() -> float:
        trials.append(validate(head, plan, features)[0][selected_by(plan.settings, plan.criterion)])
        return trials[-1]

    head.choose_on_validation(score)
    if not trials:
        return {}
    found, outcomes = validate(head, plan, features)
    return found | {"bias": deployed_bias(outcomes, plan)}
