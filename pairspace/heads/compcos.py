"""CompCos (Mancini, Naeem, Xian and Akata, 2021): cosine logits, with a margin by feasibility on unseen pairs."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pairspace.heads.base import Batch, ByBenchmark, Task, WordOptions
from pairspace.heads.layers import Linear, MlpOptions, mlp
from pairspace.heads.pairs import PairHead, PartialLoss, SeenPairs, Words
from pairspace.options import option
from pairspace.settings import Settings

_FIRST_MARGIN = 10.0  # takes unseen pairs out of the first epoch's softmax
_CUTOFFS, _NO_CUTOFF = 50, -2.0  # feasibility is a cosine


class CompCos(PairHead):
    @dataclass(frozen=True)
    class Options(WordOptions, MlpOptions):
        freeze_vectors: bool = option(False, "Leave the word vectors untrained.")
        embedding: int = option(300, "The width of the space that images and pairs share.", least=1)
        entropy: float = option(0.0, "The weight of entropy minimisation on partial labels.", least=0)
        train_world: Literal["open", "closed"] = option("open", "closed trains on the seen pairs alone.")
        scale: float = option(50.0, "What cosines are multiplied by.", above=0)
        margin: float = option(0.5, "What the feasibility of unseen pairs is weighed by.", least=0)
        margin_epochs: int = option(100, "The epochs over which the margin grows.", least=1)
        cutoff: float | None = option(0.0, "Score −1 where the head's own feasibility is under this.")
        tune_cutoff: bool = field(
            default=False,
            metadata={
                "help": "Choose the cutoff on validation, unless one is given.",
                "yields_to": "cutoff",
                "needs_seen_pairs": True,
            },
        )

    title = "CompCos"
    paper_vectors = "word2vec"
    paper_end_to_end: ClassVar[dict[str, Any]] = {
        "depth": 2,
        "batch_size": 128,
        "epochs": ByBenchmark(100, 100, 160),
        "scale": ByBenchmark(20, 50, 100),
        "margin": ByBenchmark(0.4, 1.0, 0.4),
        "margin_epochs": ByBenchmark(15, 100, 15),
    }
    paper: ClassVar[dict[str, Any]] = paper_end_to_end | {"epochs": 300, "tune_cutoff": True}
    # A cutoff that suits a few validation pairs can rule out every unseen pair of the test split.
    tuned: ClassVar[dict[str, Any]] = {"tune_cutoff": False, "cutoff": None}
    takes_partial_labels = capturable = True

    def __init__(self, task: Task, settings: Settings) -> None:
        super().__init__(task, settings)
        self.scale = self.options.scale
        self.words = Words(task, trainable=not self.options.freeze_vectors)
        self.image = mlp(task.width, self.options.embedding, self.options, self.noise)
        self.pair = Linear(2 * self.words.width, self.options.embedding)
        self.uses_feasibility = task.seen is not None and self.options.train_world == "open"
        self.margins = nn.Buffer(torch.zeros(task.states * task.objects))
        self.tuned_cutoff = nn.Buffer(torch.tensor(_NO_CUTOFF), persistent=self.options.tune_cutoff)
        if task.seen is not None or self.options.train_world == "closed":
            self.seen = SeenPairs(task, self.noise)
        else:
            self.partial_loss = PartialLoss(task, settings, self.noise, self.options.entropy)

    def loss(self, batch: Batch) -> Tensor:
        if self.task.seen is None:
            return self.partial_loss(self.scale * self.cosines(batch.features), batch)
        if not self.uses_feasibility:
            return F.cross_entropy(self.scale * self.cosines(batch.features, seen_only=True), self.seen.places(batch))
        logits = self.scale * (self.cosines(batch.features) - self.margins)
        return F.cross_entropy(logits, batch.states * self.task.objects + batch.objects)

    def cosines(self, features: Tensor, seen_only: bool = False) -> Tensor:
        """[images, pairs]. A pair's embedding is a + b, so its cosine is (⟨z, a⟩ + ⟨z, b⟩) / ‖a + b‖."""
        z = F.normalize(self.image(features).float())
        with torch.autocast(z.device.type, enabled=False):  # the scale would magnify half precision's rounding
            a, b = self.words.affine(self.pair)
            inverse_norms = (a.square().sum(1)[:, None] + b.square().sum(1) + 2 * a @ b.T).clamp(min=1e-12).rsqrt()
            of_states = z @ a.T
            of_objects = z @ b.T
        if seen_only:
            sums = of_states.index_select(1, self.seen.states) + of_objects.index_select(1, self.seen.objects)
            return sums * inverse_norms.flatten().index_select(0, self.seen.indices)
        return ((of_states[:, :, None] + of_objects[:, None, :]) * inverse_norms).flatten(1)

    def scorer(self) -> Callable[[Tensor], Tensor]:
        if self.cutoff is None:
            return self.cosines
        infeasible = self.infeasible()
        return lambda features: self.cosines(features).masked_fill_(infeasible, -1)

    def own_mask(self) -> str | None:
        if self.cutoff is None or not self.infeasible().any():
            return None
        return f"CompCos's feasibility ≥ {float(self.cutoff):.2g}"

    @property
    def cutoff(self) -> Any:
        """The feasibility under which an unseen pair is ruled out, or None."""
        if not self.uses_feasibility or self.factorises:
            return None
        return self.tuned_cutoff if self.options.tune_cutoff else self.options.cutoff

    def infeasible(self) -> Tensor:
        """[pairs] bool: the unseen pairs under the cutoff."""
        return (self.feasibility() < self.cutoff).index_fill(0, self.seen.indices, False)

    @torch.no_grad()
    def begin_epoch(self, epochs_done: int) -> None:
        if not self.uses_feasibility:
            return
        if epochs_done:
            weight = self.options.margin * min(1, epochs_done / self.options.margin_epochs)
            self.margins.copy_(weight * self.feasibility())
        else:
            self.margins.fill_(_FIRST_MARGIN)
        self.margins.index_fill_(0, self.seen.indices, 0)

    @torch.no_grad()
    def choose_on_validation(self, validate: Callable[[], float]) -> None:
        """Choose the cutoff. Of cutoffs that score alike, the lowest is kept."""
        if not self.options.tune_cutoff or not self.uses_feasibility or self.factorises:
            return
        unseen = np.delete(self.feasibility().cpu().numpy(), self.seen.indices.cpu().numpy())

        def score(cutoff: float) -> float:
            self.tuned_cutoff.fill_(cutoff)
            return validate()

        cutoffs = [_NO_CUTOFF, *np.linspace(unseen.min(), unseen.max(), _CUTOFFS)[1:]]
        self.tuned_cutoff.fill_(max(cutoffs, key=score))

    def feasibility(self) -> Tensor:
        """[pairs]: the mean of the object's cosine with the likest one seen in that state, and the state's likewise."""

        def nearest_seen(vectors: Tensor, labels: Tensor, partners: Tensor, count: int) -> Tensor:
            cosines = F.normalize(vectors[labels]) @ F.normalize(vectors).T  # [seen pairs, classes]
            floor = cosines.new_full((count, len(vectors)), -1)
            return floor.scatter_reduce(0, partners[:, None].expand_as(cosines), cosines, "amax")

        of_objects = nearest_seen(self.words.objects, self.seen.objects, self.seen.states, self.task.states)
        of_states = nearest_seen(self.words.states, self.seen.states, self.seen.objects, self.task.objects)
        return ((of_objects + of_states.T) / 2).flatten()
