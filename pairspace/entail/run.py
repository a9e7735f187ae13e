"""A trained claim head, and its figures on one split."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pairspace.entail.batches import Graphs
from pairspace.entail.cache import ClaimCache
from pairspace.entail.claims import ENTAILED, Claim
from pairspace.entail.head import ClaimHead
from pairspace.entail.metrics import Verdicts, copied, score, trivial_scores
from pairspace.entail.settings import ClaimSettings
from pairspace.errors import PairspaceError
from pairspace.files import PathLike
from pairspace.hardware import choose_device
from pairspace.train.folder import WEIGHTS, RunFolder
from pairspace.train.run import find_cache

TASK = "entail"
_CLAIMS_AT_ONCE = 1024


class ClaimRun(RunFolder):
    def __init__(self, path: PathLike) -> None:
        super().__init__(path, TASK)
        self.settings = ClaimSettings(**self.record["settings"])
        self.extraction: dict[str, Any] = self.record["cache"]["extraction"]

    def head(self) -> ClaimHead:
        self.require_finished()
        with torch.random.fork_rng(devices=[]):
            head = ClaimHead(self.record["shape"], self.settings.dropout)
        head.load_state_dict(self.tensors(WEIGHTS))
        return head.eval()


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
    def judge(self, head: ClaimHead) -> tuple[Verdicts, list[int]]:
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
        return others.pop("elements") | {"others": others} | self.conditions()


def evaluate(run: PathLike, split: str = "test", *, cache: PathLike | None = None, device: str = "auto") -> Judgement:
    """`cache` may hold other claims, if it was made with the same models."""
    opened, place = ClaimRun(run), choose_device(device)
    head, found = opened.head().to(place), ClaimCache(cache or find_cache(opened))
    if not cache and found.identity != opened.record["cache"]["identity"]:
        raise PairspaceError(f"{found.path} has changed since {run} was trained. Train again, or pass it as --cache.")
    for key in ("weights_sha256", "preprocessing", "layers", "text_model"):
        if found.extraction[key] != opened.extraction[key]:
            raise PairspaceError(f"{found.path} differs in {key} from the cache of {run}. Extract it in the same way.")
    inputs = Inputs(found, split, opened.settings, place)
    return Judgement(opened, split, inputs.claims, *inputs.judge(head))
