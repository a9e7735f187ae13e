"""A trained run: its folder, its scores and its predictions. It needs no training code."""

from typing import TYPE_CHECKING

from pairspace.runs.estimate import Estimate
from pairspace.runs.evaluation import Evaluation, evaluate_run
from pairspace.runs.photo_evaluation import PhotoEvaluation, evaluate_photos
from pairspace.runs.run import Run, open_run
from pairspace.runs.sweep_folder import Sweep, open_sweep
from pairspace.runs.verification import verify
from pairspace.runtime.lazy import lazy_names

if TYPE_CHECKING:
    from pairspace.runs.prediction import Predictor, predict

__getattr__ = lazy_names(__name__, predict="prediction", Predictor="prediction")  # they need timm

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
