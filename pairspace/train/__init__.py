"""Training heads, alone, in sweeps or with their backbone."""

from pairspace.train.ablations import ablate_depth, ablate_masking, ablate_options, ablate_pseudo_labels, baselines
from pairspace.train.finetune import finetune
from pairspace.train.learner import Epoch
from pairspace.train.sweep import sweep
from pairspace.train.train import train

__all__ = [
    "Epoch",
    "ablate_depth",
    "ablate_masking",
    "ablate_options",
    "ablate_pseudo_labels",
    "baselines",
    "finetune",
    "sweep",
    "train",
]
