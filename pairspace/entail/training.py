"""Training a claim head on the labels of whole claims. An element's three logits have a sigmoid each."""

import math
from collections.abc import Generator, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pairspace.data.leaks import Leaks
from pairspace.entail.cache import ClaimCache
from pairspace.entail.claims import CONTRADICTED, ENTAILED, NEUTRAL
from pairspace.entail.graphs import ABSENT, Graphs
from pairspace.entail.run import TASK, AnyHead, ClaimRun, ClaimSettings, Inputs, new_head
from pairspace.runs.provenance import index_tensors
from pairspace.runs.record import PHOTOS, PROBE, WEIGHTS, CacheReference, RunRecord
from pairspace.runs.writer import RunWriter
from pairspace.runtime.hardware import choose_device, keep_freed_memory
from pairspace.runtime.progress import progress
from pairspace.runtime.seeding import seeded
from pairspace.settings import Settings
from pairspace.storage.files import PathLike
from pairspace.train.state import Rate, TrainingState
from pairspace.train.trainer import Loss, Trainer

_CRITERION = "claim_accuracy"


def train(
    cache: PathLike | ClaimCache, out: PathLike, *, device: str = "auto", overwrite: bool = False, **given: Any
) -> ClaimRun:
    """Train a claim head on the labels of whole claims.

    `given` are fields of `ClaimSettings`. The epoch with the best claim accuracy on validation is kept.
    """
    cache = cache if isinstance(cache, ClaimCache) else ClaimCache(cache)
    settings = ClaimSettings(**given)
    place = choose_device(device)
    with RunWriter(out, overwrite) as run:
        if not run.holds(asdict(settings) | {"source": cache.identity}, TASK):
            training = Inputs(cache, "train", settings, place)
            photos = cache.photo_index()
            leaks = Leaks(out, cache.photos.dataset, photos.overlap(photos), left_out=True)
            validation = Inputs(cache.without(leaks, "val"), "val", settings, place)
            record = RunRecord(
                task=TASK,
                settings=asdict(settings),
                inputs={"source": cache.identity},
                cache=CacheReference.to(cache, run.path),
                shape=(*training.regions.shape[1:], training.words.shape[1]),
                criterion=_CRITERION,
                claims={"grid": cache.grid, "text_model": cache.text_model},
            )
            run.begin(record, [WEIGHTS, PROBE, PHOTOS])
            with seeded(settings.seed, place):
                head = new_head(cache.spec, record.shape, settings).to(place)
                state = _train_head(head, training, validation, settings)
            if state.failure:
                run.finish({}, status="failed", history=state.history, failure=state.failure)
            else:
                files = {
                    WEIGHTS: state.best_weights(),
                    PROBE: {cache.words.dataset.images[-1]: training.words[-1]},
                    PHOTOS: index_tensors(photos),
                }
                run.finish(files, history=state.history, best_epoch=state.best_epoch)
    return ClaimRun(run.path)


class ClaimBatches:
    """Claims for a trainer. Each label is drawn as often as the others."""

    def __init__(self, inputs: Inputs, settings: ClaimSettings) -> None:
        self.inputs = inputs
        self.settings = settings
        self.examples = len(inputs.claims)
        self.steps = math.ceil(self.examples / settings.batch_size)
        self.chances = (1 / inputs.labels.bincount()[inputs.labels]).cpu()

    def epoch(self, head: AnyHead, states: Sequence[TrainingState]) -> Generator[Tensor, None, None]:
        rows = torch.multinomial(self.chances, self.examples, replacement=True)
        yield from rows.to(self.inputs.labels.device).split(self.settings.batch_size)

    def loss(self, head: AnyHead, rows: Tensor) -> Loss:
        regions, graphs, words = self.inputs.batch(rows)
        labels = self.inputs.labels[rows]
        elements, claims = head(regions, graphs, words)
        loss = (
            self.settings.claim_weight * F.cross_entropy(claims, labels)
            + self.settings.instance_weight * instance_loss(elements, graphs, labels)
            + self.settings.structural_weight * structural_loss(elements, graphs)
        )
        return Loss(loss, {"loss": loss}, len(rows))


def is_and_not(logits: Tensor) -> tuple[Tensor, Tensor]:
    """For each class c: is(c) = (−log σ(c) + the sum of not(d) over the others) / 3, and not(c) = −log(1 − σ(c))."""
    not_ = F.softplus(logits)
    return (F.softplus(-logits) + not_.sum(-1, keepdim=True) - not_) / 3, not_


def instance_loss(logits: Tensor, graphs: Graphs, labels: Tensor) -> Tensor:
    """Entailed: all elements are. Neutral: none is contradicted and one is neutral. Contradicted: one is."""
    is_, not_ = is_and_not(logits)
    present = graphs.present[..., None]
    likeliest_is = is_.gather(1, logits.masked_fill(~present, -math.inf).argmax(1, keepdim=True))[:, 0]
    all_are = (is_ * present).sum(1) / present.sum(1)
    none_is = (not_ * present).sum(1) / present.sum(1)
    if_entailed = all_are[:, ENTAILED]
    if_neutral = none_is[:, CONTRADICTED] + likeliest_is[:, NEUTRAL]
    if_contradicted = likeliest_is[:, CONTRADICTED]
    return torch.stack([if_entailed, if_neutral, if_contradicted], dim=1).gather(1, labels[:, None]).mean()


def structural_loss(logits: Tensor, graphs: Graphs) -> Tensor:
    """A tuple cannot be truer than either of its nodes. Each term is weighed by the confidence of its premise."""
    claim, place, end = torch.nonzero(graphs.nodes != ABSENT, as_tuple=True)
    tuples = logits[claim, place]  # [links, 3]
    nodes = logits[claim, graphs.nodes[claim, place, end]]
    tuple_is, tuple_not = is_and_not(tuples)
    node_is, node_not = is_and_not(nodes)
    rules = (
        (tuples, ENTAILED, node_is[:, ENTAILED]),
        (tuples, NEUTRAL, node_not[:, CONTRADICTED]),
        (nodes, NEUTRAL, tuple_not[:, ENTAILED]),
        (nodes, CONTRADICTED, tuple_is[:, CONTRADICTED]),
    )
    terms = torch.cat([(given[:, label].sigmoid() * then)[given.argmax(1) == label] for given, label, then in rules])
    return terms.sum() / max(1, len(terms))


def _train_head(head: AnyHead, training: Inputs, validation: Inputs, settings: ClaimSettings) -> TrainingState:
    keep_freed_memory()
    head.fit(training.regions, training.graphs, training.words)
    rates = [Rate(settings.lr, settings.weight_decay if weight.ndim > 1 else 0.0) for weight in head.parameters()]
    optimising = Settings(optimizer="adamw", schedule="linear", clip=1.0, epochs=settings.epochs)
    state = TrainingState(head, optimising, rates, _CRITERION)
    batches = ClaimBatches(training, settings)
    trainer = Trainer([state], batches)
    with progress("Training", settings.epochs * batches.steps, "step") as bar:
        while not state.done:
            (losses,) = trainer.train_epoch(bar.update)
            if not math.isfinite(losses["loss"]):
                state.failure = f"it diverged in epoch {state.epoch + 1}"
                break
            verdicts, classified = validation.judge(head)
            labels = classified if settings.claim_weight else [max(elements) for elements in verdicts]
            accuracy = float(np.mean(np.equal(labels, validation.labels.cpu().numpy())))
            state.record_epoch(losses, {_CRITERION: accuracy})
    return state
