"""What decides a run on claims."""

import math
from dataclasses import dataclass

from pairspace.errors import PairspaceError, look_up
from pairspace.settings import parse_setting

CONTROLS = ("none", "text-only", "shuffled")


@dataclass(frozen=True)
class ClaimSettings:
    """The weights and regularisers are the paper's. Its rate of 5e-5 is for fine-tuning, and too low for a new head."""

    claim_weight: float = 0.5
    instance_weight: float = 1.0
    structural_weight: float = 1.0
    control: str = "none"  # text-only blanks every photo; shuffled gives each claim another claim's photo
    lr: float = 1e-3
    weight_decay: float = 0.05
    dropout: float = 0.3
    batch_size: int = 128
    epochs: int = 10
    seed: int = 0

    def __post_init__(self) -> None:
        for name in ("lr", "weight_decay", "dropout", "batch_size", "epochs", "seed"):
            object.__setattr__(self, name, parse_setting(name, getattr(self, name)))
        look_up(dict.fromkeys(CONTROLS), self.control, "control")
        weights = self.claim_weight, self.instance_weight, self.structural_weight
        if not all(0 <= weight < math.inf for weight in weights) or not any(weights[:2]):
            raise PairspaceError("Give each loss a weight of 0 or more, and the claim or the instance loss above 0.")
