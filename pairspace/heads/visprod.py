"""VisProd (Misra, Gupta and Hebert, 2017): a linear classifier for states, and another for objects."""

from typing import Any, ClassVar

from pairspace.heads.kgsp import KGSP


class VisProd(KGSP):
    reads = ("depth", "temperature")
    fixed: ClassVar[dict[str, Any]] = {"depth": 1}
