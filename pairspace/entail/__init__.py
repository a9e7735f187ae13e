"""Fine-grained visual entailment (Thomas, Zhang and Chang, 2022), as a light head on frozen features."""

from pairspace.entail.cache import ClaimCache, extract_claims
from pairspace.entail.claims import LABELS, Claim, read_claims
from pairspace.entail.elements import Element, amr_elements, pair_elements
from pairspace.entail.metrics import score
from pairspace.entail.prediction import predict
from pairspace.entail.probes import write_pair_claims
from pairspace.entail.run import ClaimRun, ClaimSettings, evaluate
from pairspace.entail.training import train

__all__ = [
    "LABELS",
    "Claim",
    "ClaimCache",
    "ClaimRun",
    "ClaimSettings",
    "Element",
    "amr_elements",
    "evaluate",
    "extract_claims",
    "pair_elements",
    "predict",
    "read_claims",
    "score",
    "train",
    "write_pair_claims",
]
