"""A trained claim head, and its figures on one split."""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from pairspace.entail.aligned_head import AlignedHead
from pairspace.entail.batches import Graphs
from pairspace.entail.cache import ClaimCache
from pairspace.entail.claims import ENTAILED, Claim
from pairspace.entail.head import ClaimHead
from pairspace.entail.metrics import Verdicts, copied, score, trivial_scores
from pairspace.entail.settings import ClaimSettings
from pairspace.errors import PairspaceError
from pairspace.extract.new_photos import same_weights
from pairspace.features.shared_space import shared_space
from pairspace.runs.folder import PHOTOS, PROBE, WEIGHTS, RunFolder, find_cache
from pairspace.runs.known_photos import KnownPhotos
from pairspace.runs.leaks import Leaks
from pairspace.runtime.hardware import choose_device
from pairspace.storage.files import PathLike

log = logging.getLogger(__name__)

TASK = "entail"
_CLAIMS_AT_ONCE = 1024
AnyHead = ClaimHead | AlignedHead


class ClaimRun(RunFolder):
    """A trained claim head, in its folder."""

    def __init__(self, path: PathLike) -> None:
        super().__init__(path, TASK)
        self.settings = ClaimSettings(**self.record["settings"])
        self.extraction: dict[str, Any] = self.record["cache"]["extraction"]

    def head(self) -> AnyHead:
        self.require_finished()
        with torch.random.fork_rng(devices=[]):
            head = new_head(self.extraction, self.record["shape"], self.settings)
        head.load_state_dict(self.tensors(WEIGHTS))
        return head.eval()

    def photos(self) -> KnownPhotos | None:
        """An older run has no record of them, but its cache may still tell."""
        if PHOTOS in self.record["checksums"]:
            return KnownPhotos.from_tensors(self.tensors(PHOTOS))
        with suppress(PairspaceError):
            if (own := ClaimCache(find_cache(self))).identity == self.record["cache"]["identity"]:
                return known_photos(own)
        return None

    def require_same_encoder(self, vector_of: Callable[[str], Tensor | None]) -> None:
        """`vector_of` gives a word's vector, or None if it has none."""
        ((word, expected),) = self.tensors(PROBE).items()
        found = vector_of(word)
        if found is not None and (
            found.shape != expected.shape or torch.dist(found, expected) > 0.01 * expected.norm()
        ):
            raise PairspaceError(
                f"{self.extraction['text_model']} has changed since {self.path} was trained. Extract and train again."
            )


def new_head(extraction: Mapping[str, Any], shape: Sequence[int], settings: ClaimSettings) -> AnyHead:
    return (AlignedHead if shared_space(extraction) else ClaimHead)(shape, settings.dropout)


def known_photos(cache: ClaimCache) -> KnownPhotos:
    return KnownPhotos.of(cache.photos.dataset, cache.photos.fingerprints)


class Inputs:
    """One split on the device, as the control has it."""

    def __init__(self, cache: ClaimCache, split: str, settings: ClaimSettings, device: torch.device) -> None:
        self.claims, self.words = cache.claims(split), cache.word_features(device)
        self.regions, self.photo_of, self.graphs = cache.tensors(split, device)
        self.labels = torch.tensor([claim.label for claim in self.claims], device=device)
        if settings.control == "text-only":
            self.regions.zero_()
        if settings.control == "shuffled":
            order = torch.randperm(len(self.claims), generator=torch.Generator().manual_seed(settings.seed))
            self.photo_of = self.photo_of[order.to(device)]

    def batch(self, rows: Tensor | slice) -> tuple[Tensor, Graphs, Tensor]:
        return self.regions[self.photo_of[rows]], self.graphs.take(rows), self.words

    @torch.no_grad()
    def judge(self, head: AnyHead) -> tuple[Verdicts, list[int]]:
        """Each element's label, and the classifier's label of each claim."""
        starts = range(0, len(self.claims), _CLAIMS_AT_ONCE)
        logits = [head.eval()(*self.batch(slice(start, start + _CLAIMS_AT_ONCE))) for start in starts]
        padded, labels = (torch.cat(parts).argmax(-1).tolist() for parts in zip(*logits, strict=True))
        return [own[: len(claim.elements)] for own, claim in zip(padded, self.claims, strict=True)], labels


@dataclass(frozen=True)
class Judgement:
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
            whole = copied(self.claims, self.classified)
            both = zip(self.verdicts, whole, self.classified, strict=True)
            ways["elements + classifier"] = [copy if label == ENTAILED else own for own, copy, label in both]
            ways["classifier's label copied"] = whole
        return {name: score(self.claims, verdicts) for name, verdicts in ways.items()} | trivial_scores(self.claims)

    def conditions(self) -> dict[str, Any]:
        models = {name: self.run.extraction[name] for name in ("backbone", "text_model")}
        return {"split": self.split, "claims": len(self.claims), **models, "control": self.run.settings.control}

    def as_dict(self) -> dict[str, Any]:
        others = self.scores()
        return others.pop("elements") | {"others": others, "warnings": self.warnings} | self.conditions()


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
    opened, place = ClaimRun(run), choose_device(device)
    head, found = opened.head().to(place), ClaimCache(cache or find_cache(opened))
    if not cache and found.identity != opened.record["cache"]["identity"]:
        raise PairspaceError(f"{found.path} has changed since {run} was trained. Train again, or pass it as --cache.")
    for key in ("weights_sha256", "preprocessing", "layers", "text_model"):
        if found.extraction[key] != opened.extraction[key]:
            if key == "weights_sha256" and same_weights(opened.extraction, found.extraction):
                continue
            raise PairspaceError(f"{found.path} differs in {key} from the cache of {run}. Extract it in the same way.")
    inputs = Inputs(found, split, opened.settings, place)
    opened.require_same_encoder(dict(zip(found.words.dataset.images, inputs.words.cpu(), strict=True)).get)
    known = known_photos(found) if found.identity == opened.record["cache"]["identity"] else opened.photos()
    leaks = Leaks(run, found.photos.dataset, known and known.overlap(known_photos(found)))
    if not allow_leaks and split != "train":
        leaks.refuse(split)
    for warning in (warnings := leaks.warnings(split)):
        log.warning(warning)
    return Judgement(opened, split, inputs.claims, *inputs.judge(head), warnings)
