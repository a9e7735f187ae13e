"""VisProd (Misra, Gupta and Hebert, 2017): a linear classifier for states, and another for objects."""

from typing import Any, ClassVar

from pairspace.heads.kgsp import KGSP


class VisProd(KGSP):
    title = "VisProd"
    reads = ("depth", "temperature", "balance")
    fixed: ClassVar[dict[str, Any]] = {"depth": 1}
    paper: ClassVar[dict[str, Any]] = {"batch_size": 512, "epochs": 800}  # a linear head needs far more steps
    tuned: ClassVar[dict[str, Any]] = KGSP.tuned | {"batch_size": 256, "epochs": 100}
    quickened: ClassVar[dict[str, Any]] = {"lr": 3e-3, "epochs": 30}
    perfected: ClassVar[dict[str, Any]] = {}
