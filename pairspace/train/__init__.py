"""Training heads, alone, in sweeps or with their backbone. The names of `pairspace.runs` are here too."""

from typing import TYPE_CHECKING

from pairspace.runs import Evaluation, Run, Sweep, evaluate_run, open_run, open_sweep, verify
from pairspace.runtime.lazy import lazy_names
from pairspace.train.ablations import ablate_depth, ablate_masking, ablate_pseudo_labels, baselines
from pairspace.train.recording import Epoch
from pairspace.train.sweep import sweep
from pairspace.train.training import train

if TYPE_CHECKING:
    from pairspace.runs import Predictor, predict
    from pairspace.train.finetune.job import finetune
else:
    from pairspace.train import finetune

    del finetune  # the package, which would hide the function when it was first imported

# These need timm.
__getattr__ = lazy_names(__name__, finetune="finetune.job", predict="..runs", Predictor="..runs")

__all__ = [
    "Epoch",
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
