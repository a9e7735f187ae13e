"""Training a claim head on whole-claim labels alone."""

import logging
import math
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pairspace.entail.cache import ClaimCache
from pairspace.entail.losses import instance_loss, structural_loss
from pairspace.entail.run import TASK, AnyHead, ClaimRun, Inputs, known_photos, new_head
from pairspace.entail.settings import ClaimSettings
from pairspace.errors import PairspaceError
from pairspace.runs.folder import MANIFEST, PHOTOS, PROBE, WEIGHTS, cache_record, write_run
from pairspace.runs.replacing import discard_run, require_run_folder
from pairspace.runtime.hardware import choose_device, keep_freed_memory
from pairspace.runtime.progress import progress
from pairspace.runtime.seeding import seeded
from pairspace.storage.files import PathLike, local_path, sole_writer

log = logging.getLogger(__name__)


def train(
    cache: PathLike | ClaimCache, out: PathLike, *, device: str = "auto", overwrite: bool = False, **given: Any
) -> ClaimRun:
    """Train a claim head on the labels of whole claims.

    `given` are fields of `ClaimSettings`. The epoch with the best claim accuracy on validation is kept.
    """
    cache = cache if isinstance(cache, ClaimCache) else ClaimCache(cache)
    settings, folder, place = ClaimSettings(**given), local_path(out), choose_device(device)
    require_run_folder(folder, overwrite)
    with sole_writer(folder):
        if not overwrite and (folder / MANIFEST).exists() and (run := ClaimRun(folder)).status == "finished":
            if (run.settings, run.record["cache"]["identity"]) != (settings, cache.identity):
                raise PairspaceError(f"{folder} holds another run. Choose another --out, or pass --overwrite.")
            run.head()  # fails if the weights are damaged
            log.info(f"{folder} already holds this run: nothing to train.")
            return run
        inputs, validation = (Inputs(cache, split, settings, place) for split in ("train", "val"))
        shape = *inputs.regions.shape[1:], inputs.words.shape[1]
        record = {"task": TASK, "settings": asdict(settings), "cache": cache_record(cache, folder), "shape": shape}
        discard_run(folder, [WEIGHTS, PROBE, PHOTOS])
        write_run(folder, record | {"status": "training"})
        with seeded(settings.seed, place):
            weights, history = _fit(new_head(cache.extraction, shape, settings).to(place), inputs, validation, settings)
        files = {
            WEIGHTS: weights,
            PROBE: {cache.words.dataset.images[-1]: inputs.words[-1]},
            PHOTOS: known_photos(cache).tensors(),
        }
        write_run(folder, record | {"status": "finished", "history": history}, files)
    return ClaimRun(folder)


def _fit(
    head: AnyHead, inputs: Inputs, validation: Inputs, settings: ClaimSettings
) -> tuple[dict[str, Tensor], list[dict[str, float]]]:
    keep_freed_memory()
    head.fit(inputs.regions, inputs.graphs, inputs.words)
    count, device = len(inputs.claims), inputs.labels.device
    matrices, vectors = ([weight for weight in head.parameters() if weight.ndim == ndim] for ndim in (2, 1))
    groups: Any = [{"params": matrices, "weight_decay": settings.weight_decay}, {"params": vectors, "weight_decay": 0}]
    optimiser = torch.optim.AdamW(groups, settings.lr, fused=True)
    decay = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0, settings.epochs * math.ceil(count / settings.batch_size))
    chances = (1 / inputs.labels.bincount()[inputs.labels]).cpu()  # each label is drawn as often as the others
    history: list[dict[str, float]] = []
    with progress("Training", settings.epochs * count, "claim") as bar:
        for epoch in range(1, settings.epochs + 1):
            total = torch.zeros((), device=device)
            head.train()
            for rows in torch.multinomial(chances, count, replacement=True).to(device).split(settings.batch_size):
                loss = _loss(head, inputs, rows, settings)
                optimiser.zero_grad()
                loss.backward()
                torch.nn.utils.clip_grad_norm_(head.parameters(), 1.0)
                optimiser.step()
                decay.step()
                total += len(rows) * loss.detach()
                bar.update(len(rows))
            if not total.isfinite():
                raise PairspaceError(f"Training diverged in epoch {epoch}. Lower --lr.")
            verdicts, classified = validation.judge(head)
            labels = classified if settings.claim_weight else [max(own) for own in verdicts]
            accuracy = float(np.mean(np.equal(labels, validation.labels.cpu().numpy())))
            if all(accuracy > entry["claim_accuracy"] for entry in history):
                best = {name: tensor.clone() for name, tensor in head.state_dict().items()}
            history.append({"epoch": epoch, "loss": total.item() / count, "claim_accuracy": accuracy})
    return best, history


def _loss(head: AnyHead, inputs: Inputs, rows: Tensor, settings: ClaimSettings) -> Tensor:
    (regions, graphs, words), labels = inputs.batch(rows), inputs.labels[rows]
    elements, claims = head(regions, graphs, words)
    return (
        settings.claim_weight * F.cross_entropy(claims, labels)
        + settings.instance_weight * instance_loss(elements, graphs, labels)
        + settings.structural_weight * structural_loss(elements, graphs)
    )
