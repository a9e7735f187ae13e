"""Training heads, alone, in sweeps or with their backbone, and using the runs."""

from typing import TYPE_CHECKING

from pairspace.lazy import lazy_names
from pairspace.train.ablations import ablate_depth, ablate_masking, ablate_pseudo_labels, baselines
from pairspace.train.run import Run, open_run
from pairspace.train.scoring import Evaluation, evaluate_run
from pairspace.train.single import train
from pairspace.train.sweep import Sweep, open_sweep, sweep
from pairspace.train.verification import verify

if TYPE_CHECKING:
    from pairspace.train.finetuning import finetune
    from pairspace.train.prediction import Predictor, predict

# These need timm.
__getattr__ = lazy_names(__name__, finetune="finetuning", predict="prediction", Predictor="prediction")
__all__ = [
    "Evaluation",
    "Predictor",
    "Run",
    "Sweep",
    "ablate_depth",
    "ablate_masking",
    "ablate_pseudo_labels",
    "baselines",
    "evaluate_run",
    "finetune",
    "open_run",
    "open_sweep",
    "predict",
    "sweep",
    "train",
    "verify",
]
