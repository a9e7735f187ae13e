"""A trained run: its folder, its scores and its predictions. It needs no training code."""

from typing import TYPE_CHECKING

from pairspace.runtime.extras import lazy_names

if TYPE_CHECKING:
    from pairspace.runs.estimate import Estimate
    from pairspace.runs.evaluation import Evaluation
    from pairspace.runs.photo_evaluation import PhotoEvaluation, evaluate_photos
    from pairspace.runs.prediction import Predictor, predict
    from pairspace.runs.run import Run, open_run
    from pairspace.runs.run_predictions import evaluate_run
    from pairspace.runs.sweep import Sweep, open_sweep
    from pairspace.runs.verification import verify

# Every name is loaded on first use, so that a file of scores is evaluated without torch.
__getattr__ = lazy_names(
    __name__,
    Estimate=".estimate",
    Evaluation=".evaluation",
    PhotoEvaluation=".photo_evaluation",
    Predictor=".prediction",
    Run=".run",
    Sweep=".sweep",
    evaluate_photos=".photo_evaluation",
    evaluate_run=".run_predictions",
    open_run=".run",
    open_sweep=".sweep",
    predict=".prediction",
    verify=".verification",
)

__all__ = [
    "Estimate",
    "Evaluation",
    "PhotoEvaluation",
    "Predictor",
    "Run",
    "Sweep",
    "evaluate_photos",
    "evaluate_run",
    "open_run",
    "open_sweep",
    "predict",
    "verify",
]
