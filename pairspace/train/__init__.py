"""Training heads on a cache, one at a time or in sweeps, and scoring the runs."""

from pairspace.train.ablations import ablate_depth, ablate_masking
from pairspace.train.run import Run, open_run
from pairspace.train.scoring import Evaluation, evaluate_run
from pairspace.train.single import train
from pairspace.train.sweep import Sweep, open_sweep, sweep

__all__ = [
    "Evaluation",
    "Run",
    "Sweep",
    "ablate_depth",
    "ablate_masking",
    "evaluate_run",
    "open_run",
    "open_sweep",
    "sweep",
    "train",
]
