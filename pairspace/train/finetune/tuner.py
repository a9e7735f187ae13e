"""The loop that trains a backbone and a head together."""

import time
import warnings
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from pairspace.backbones.network import Normalise
from pairspace.backbones.preprocessing import Preprocessing
from pairspace.backbones.stages import pool, run_stages
from pairspace.errors import PairspaceError
from pairspace.heads import Batch, Head
from pairspace.heads.outputs import loss_terms
from pairspace.runtime.cores import core_count
from pairspace.runtime.hardware import PRECISIONS, training_precision
from pairspace.runtime.progress import progress
from pairspace.runtime.ranks import Ranks
from pairspace.runtime.seeding import seeded
from pairspace.train.finetune.batches import PhotoBatch, PhotoBatches
from pairspace.train.optimiser import Optimiser
from pairspace.train.plan import Plan
from pairspace.train.recording import Watch
from pairspace.train.trainee import Trainee, derive_seeds

CHECKPOINT_SECONDS = 60.0


class _Loss(nn.Module):
    """Backbone and head as one module, which DistributedDataParallel can wrap."""

    def __init__(self, model: Any, head: Head, preprocessing: Preprocessing, dtype: torch.dtype) -> None:
        super().__init__()
        self.model, self.head, self.normalise, self.dtype = model, head, Normalise(preprocessing), dtype

    def forward(self, pixels: Tensor, states: Tensor, objects: Tensor) -> dict[str, Tensor]:
        features = self.head.standardise(self.features(pixels))
        with self._autocast(pixels.device):
            return loss_terms(self.head, Batch(features, states, objects))

    def features(self, pixels: Tensor) -> Tensor:
        images = self.normalise(pixels)
        with self._autocast(pixels.device):
            return torch.cat(pool(run_stages(self.model, images), self.head.settings.layers), dim=-1)

    def _autocast(self, device: torch.device) -> torch.autocast:
        return torch.autocast(device.type, self.dtype, self.dtype != torch.float32)


class Tuner:
    """Ranks divide each batch, so a step is the same size however many there are. Rank 0 alone writes."""

    def __init__(self, plan: Plan, folder: Path, model: Any, preprocessing: Preprocessing, ranks: Ranks) -> None:
        self.settings, self.ranks, self.device = plan.settings, ranks, ranks.device
        self.model = model.to(self.device, memory_format=torch.channels_last)
        self.frozen = freeze(self.model, plan.settings.unfreeze)
        self.trainee = Trainee(plan, folder, self.device, self.model)
        self.batches = PhotoBatches(plan.dataset, plan.settings, preprocessing, ranks.rank, ranks.count)
        dtype = PRECISIONS[training_precision(plan.settings.precision, self.device)]
        self.loss = _Loss(self.model, self.trainee.head, preprocessing, dtype).to(self.device)
        self.shared_loss: nn.Module = self.loss
        if ranks.count > 1:
            self.group = ranks.gradient_group()
            with warnings.catch_warnings(action="ignore", category=FutureWarning):  # older torch has no other flag
                self.shared_loss = DistributedDataParallel(  # all start alike, and only rank 0's statistics are kept
                    self.loss,
                    process_group=self.group,
                    init_sync=False,
                    broadcast_buffers=False,
                    find_unused_parameters=True,
                )

    def begin(self, watch: Watch, **environment: Any) -> tuple[int, dict[str, float]]:
        """The step to go on from, and the epoch's losses so far."""
        notes = self.ranks.from_lead(
            self.ranks.leads and self.trainee.begin(watch, ranks=self.ranks.count, **environment)
        )
        if notes and not self.ranks.leads:
            self.trainee.load_checkpoint()
        return notes.get("step", 0), notes.get("losses", {"loss": notes.get("loss_sum", 0.0)})

    def run(self, step: int = 0, losses: dict[str, Any] | None = None) -> None:
        """Train to the end, from this step of the trainee's coming epoch."""
        trainee, batches, size = self.trainee, self.batches, self.settings.batch_size
        optimiser, sums = Optimiser(self.settings, [trainee.optimising(step)]), defaultdict(float, losses or {})
        stream = self._stream(trainee.epoch * batches.per_epoch + step)
        images, saved = len(batches.train_rows), time.monotonic()
        done = trainee.epoch * images + min(step * size, images)
        with progress("Fine-tuning", self.settings.epochs * images, "img", done) as bar:
            while not trainee.done:
                trainee.parts.train()
                if not step:
                    trainee.begin_epoch()
                for module in self.frozen:
                    module.training = False  # so that frozen batch norms keep their statistics
                for index in range(step, batches.train_steps):
                    if self.ranks.leads and time.monotonic() - saved >= CHECKPOINT_SECONDS:
                        trainee.save_checkpoint(step=index, losses={name: float(each) for name, each in sums.items()})
                        saved = time.monotonic()
                    seed = derive_seeds(self.settings.seed, trainee.epoch, index + 1)[1] ^ self.ranks.rank
                    trainee.head.noise.seed([seed], self.device)
                    count = min(size, images - index * size)
                    with seeded(seed, self.device):
                        for name, term in self._step(next(stream), optimiser).items():
                            sums[name] += count * term
                    bar.update(count)
                self._validate(stream, {name: float(each) / images for name, each in sums.items()})
                bar.set_postfix_str(f"best val {trainee.selected_by} {100 * max(trainee.scores, default=0):.1f}")
                step, sums = 0, defaultdict(float)
        if self.ranks.leads and not trainee.failure:
            trainee.save_checkpoint()  # extraction comes next, and may be interrupted

    def _step(self, batch: PhotoBatch, optimiser: Optimiser) -> dict[str, Any]:
        """Returns the loss of the whole batch, and its terms."""
        terms = self.shared_loss(*(part.to(self.device, non_blocking=True) for part in batch[:3]))
        (batch.share * terms["loss"] * self.ranks.count).backward()  # the wrapper takes the mean over ranks
        optimiser.step([[slot.weight.grad for slot in self.trainee.slots]])
        self.loss.zero_grad()
        means = batch.share * torch.stack([term.detach().float().reshape(()) for term in terms.values()])
        if self.ranks.count > 1:
            dist.all_reduce(means, group=self.group)
        return dict(zip(terms, means, strict=True))

    @torch.no_grad()
    def _validate(self, stream: Iterator[PhotoBatch], losses: dict[str, float]) -> None:
        trainee, ranks, parts = self.trainee, self.ranks, []
        trainee.parts.eval()
        for statistic in self.model.buffers() if ranks.count > 1 else ():
            dist.broadcast(statistic, 0, self.group)
        for batch in islice(stream, self.batches.val_steps):
            own = self.loss.features(batch.pixels.to(self.device, non_blocking=True))
            parts.append(own if ranks.count == 1 else _interleaved(ranks.gather(own if batch.share else own[:0])))
        if ranks.leads:
            trainee.close_epoch(losses, torch.cat(parts).to(self.device))
        trainee.history, trainee.failure = ranks.from_lead([trainee.history, trainee.failure])

    def _stream(self, start: int) -> Iterator[PhotoBatch]:
        cores, indices = core_count(), range(start, len(self.batches))
        workers = cores // 8 if self.device.type == "cpu" else min(cores - 1, 32)  # a CPU's cores are the network's
        loader = DataLoader(
            self.batches,
            batch_size=None,
            sampler=indices,
            num_workers=min(workers, len(indices) // 4),
            pin_memory=self.device.type == "cuda",
            generator=torch.Generator(),
        )
        for batch in loader:
            if batch.problem:
                raise PairspaceError(f"{batch.problem}. Mend it, or pass --skip-unreadable.")
            yield batch


def _interleaved(shares: list[Tensor]) -> Tensor:
    """Undo the dealing of rows to ranks."""
    whole = torch.cat(shares)
    for rank, share in enumerate(shares):
        whole[rank :: len(shares)] = share
    return whole


def freeze(model: Any, unfrozen_stages: int | None) -> list[nn.Module]:
    """Freeze all that comes before the model's last stages, and return the modules that are frozen."""
    if unfrozen_stages is None:
        return []
    stages = [info["module"] for info in getattr(model, "feature_info", ())]
    if unfrozen_stages >= len(stages):
        raise PairspaceError(
            f"This backbone has {max(len(stages) - 1, 0)} stages after its stem. "
            "Lower --unfreeze, or leave it out to train all."
        )
    modules, boundary = list(model.named_modules()), stages[-unfrozen_stages - 1]
    last = max(place for place, (name, _) in enumerate(modules) if f"{name}.".startswith(f"{boundary}."))
    frozen = [module for _, module in modules[: last + 1]]
    for module in frozen:
        for weight in module.parameters(recurse=False):
            weight.requires_grad_(False)
    return frozen
