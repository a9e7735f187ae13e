"""A trained claim head, and its figures on one split."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from pairspace.data.leaks import Leaks, PhotoIndex
from pairspace.entail.cache import ClaimCache
from pairspace.entail.claims import ENTAILED, Claim
from pairspace.entail.graphs import Graphs
from pairspace.entail.heads import AlignedHead, ClaimHead
from pairspace.entail.metrics import Verdicts, copied, score, trivial_scores
from pairspace.errors import PairspaceError, look_up
from pairspace.extract.differences import feature_differences
from pairspace.features import FeatureSpec
from pairspace.options import option, options_of
from pairspace.runs.provenance import stored_index
from pairspace.runs.record import PROBE, WEIGHTS, RunFolder
from pairspace.runtime.hardware import choose_device
from pairspace.storage.files import PathLike

log = logging.getLogger(__name__)

TASK = "entail"
CONTROLS = ("none", "text-only", "shuffled")
_CLAIMS_AT_ONCE = 1024
AnyHead = ClaimHead | AlignedHead


@dataclass(frozen=True, kw_only=True)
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
        for name, declared in options_of(ClaimSettings).items():
            object.__setattr__(self, name, declared.parse(getattr(self, name)))
        look_up(dict.fromkeys(CONTROLS), self.control, "control")
        if not self.claim_weight and not self.instance_weight:
            raise PairspaceError("Give each loss a weight of 0 or more, and the claim or the instance loss above 0.")


class ClaimRun(RunFolder):
    """A trained claim head, in its folder."""

    def __init__(self, path: PathLike) -> None:
        super().__init__(path, TASK)
        assert self.record.claims
        self.settings = ClaimSettings(**self.record.settings)
        self.grid: int = self.record.claims["grid"]
        self.text_model: str = self.record.claims["text_model"]

    def head(self) -> AnyHead:
        self.require_finished()
        with torch.random.fork_rng(devices=[]):
            head = new_head(self.spec, self.record.shape, self.settings)
        head.load_state_dict(self.tensors(WEIGHTS))
        return head.eval()

    def cache(self, given: PathLike | None = None) -> ClaimCache:
        """The cache that it was trained on, or another that was made with the same models."""
        cache = ClaimCache(given or self.find_cache())
        if not given and cache.identity != self.record.cache.identity:
            raise PairspaceError(
                f"{cache.path} has changed since {self.path} was trained. Train again, or pass it as --cache."
            )
        differences = feature_differences(self.spec, cache.spec)
        if cache.spec.layers != self.spec.layers:
            differences.append("layers")
        if cache.text_model != self.text_model:
            differences.append("text_model")
        if differences:
            raise PairspaceError(
                f"{cache.path} differs in {' and '.join(differences)} from the cache of {self.path}. "
                "Extract it in the same way."
            )
        return cache

    def photos(self, at_hand: ClaimCache) -> PhotoIndex | None:
        """The photos that it was made from. If it stores no index of them, its own cache may still tell."""
        if index := stored_index(self):
            return index
        if at_hand.identity == self.record.cache.identity:
            return at_hand.photo_index()
        with suppress(PairspaceError):
            return self.cache().photo_index()
        return None

    def require_same_encoder(self, vector_of: Callable[[str], Tensor | None]) -> None:
        """Refuse another text encoder. `vector_of` gives a word's vector, or None if it has none."""
        ((word, expected),) = self.tensors(PROBE).items()
        found = vector_of(word)
        if found is None:
            return
        if found.shape != expected.shape or torch.dist(found, expected) > 0.01 * expected.norm():
            raise PairspaceError(
                f"{self.text_model} has changed since {self.path} was trained. Extract and train again."
            )


def new_head(spec: FeatureSpec, shape: Sequence[int], settings: ClaimSettings) -> AnyHead:
    kind = AlignedHead if spec.shared_space() else ClaimHead
    return kind(shape, settings.dropout)


class Inputs:
    """One split on the device, as the control has it."""

    def __init__(self, cache: ClaimCache, split: str, settings: ClaimSettings, device: torch.device) -> None:
        self.claims = cache.claims(split)
        self.words = cache.word_features(device)
        self.regions, self.photo_of, self.graphs = cache.tensors(split, device)
        self.labels = torch.tensor([claim.label for claim in self.claims], device=device)
        if settings.control == "text-only":
            self.regions.zero_()
        if settings.control == "shuffled":
            order = torch.randperm(len(self.claims), generator=torch.Generator().manual_seed(settings.seed))
            self.photo_of = self.photo_of[order.to(device)]

    def batch(self, rows: Tensor | slice) -> tuple[Tensor, Graphs, Tensor]:
        """A head's arguments, for these claims."""
        return self.regions[self.photo_of[rows]], self.graphs.take(rows), self.words

    @torch.no_grad()
    def judge(self, head: AnyHead) -> tuple[Verdicts, list[int]]:
        """Each element's label, and the classifier's label of each claim."""
        head.eval()
        padded = []
        classified = []
        for start in range(0, len(self.claims), _CLAIMS_AT_ONCE):
            elements, claims = head(*self.batch(slice(start, start + _CLAIMS_AT_ONCE)))
            padded += elements.argmax(-1).tolist()
            classified += claims.argmax(-1).tolist()
        verdicts = [labels[: len(claim.elements)] for labels, claim in zip(padded, self.claims, strict=True)]
        return verdicts, classified


@dataclass(frozen=True)
class Judgement:
    """What a run said of the claims of one split."""

    run: ClaimRun
    split: str
    claims: list[Claim]
    verdicts: Verdicts
    classified: list[int]
    warnings: list[str] = field(default_factory=list)  # every reason to doubt the figures

    def scores(self) -> dict[str, dict[str, Any]]:
        """The figures of the head, of two ways to use its claim classifier if that was trained, and of no model."""
        ways = {"elements": self.verdicts}
        if self.run.settings.claim_weight:
            copies = copied(self.claims, self.classified)
            ways["elements + classifier"] = [
                copy if label == ENTAILED else labels
                for labels, copy, label in zip(self.verdicts, copies, self.classified, strict=True)
            ]
            ways["classifier's label copied"] = copies
        return {name: score(self.claims, verdicts) for name, verdicts in ways.items()} | trivial_scores(self.claims)

    def conditions(self) -> dict[str, Any]:
        return {
            "split": self.split,
            "claims": len(self.claims),
            "backbone": self.run.spec.backbone,
            "text_model": self.run.text_model,
            "control": self.run.settings.control,
        }

    def as_dict(self) -> dict[str, Any]:
        others = self.scores()
        figures = others.pop("elements")
        return figures | {"others": others, "warnings": self.warnings} | self.conditions()


def evaluate(
    run: PathLike,
    split: str = "test",
    *,
    cache: PathLike | None = None,
    device: str = "auto",
    allow_leaks: bool = False,
) -> Judgement:
    """Judge the claims of one split with a run.

    `cache` may hold other claims, made with the same models. Photos that were trained on are refused.
    """
    opened = ClaimRun(run)
    place = choose_device(device)
    head = opened.head().to(place)
    claims = opened.cache(cache)
    known = opened.photos(claims)
    leaks = Leaks(run, claims.photos.dataset, known and known.overlap(claims.photo_index()), left_out=not allow_leaks)
    if not allow_leaks and split != "train":
        leaks.refuse(split)
    inputs = Inputs(claims.without(leaks, split), split, opened.settings, place)
    vectors = dict(zip(claims.words.dataset.images, inputs.words.cpu(), strict=True))
    opened.require_same_encoder(vectors.get)
    warnings = leaks.warnings(split)
    for warning in warnings:
        log.warning(warning)
    return Judgement(opened, split, inputs.claims, *inputs.judge(head), warnings)
