"""What decides a run on claims."""

from dataclasses import dataclass

from pairspace.errors import PairspaceError, look_up
from pairspace.options import option, options_of

CONTROLS = ("none", "text-only", "shuffled")


@dataclass(frozen=True)
class ClaimSettings:
    """What a claim head is trained with.

    The weights and regularisers are the paper's. Its rate of 5e-5 is for fine-tuning, and too low for a new head.
    """

    claim_weight: float = option(0.5, least=0)
    instance_weight: float = option(1.0, least=0)
    structural_weight: float = option(1.0, least=0)
    control: str = "none"  # text-only blanks every photo; shuffled gives each claim another claim's photo
    lr: float = option(1e-3, above=0)
    weight_decay: float = option(0.05, least=0)
    dropout: float = option(0.3, least=0, below=1)
    batch_size: int = option(128, least=1)
    epochs: int = option(10, least=1)
    seed: int = option(0, least=0)

    def __post_init__(self) -> None:
        for name, own in options_of(ClaimSettings).items():
            object.__setattr__(self, name, own.parse(getattr(self, name)))
        look_up(dict.fromkeys(CONTROLS), self.control, "control")
        if not self.claim_weight and not self.instance_weight:
            raise PairspaceError("Give each loss a weight of 0 or more, and the claim or the instance loss above 0.")
