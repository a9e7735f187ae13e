"""The loop that trains a backbone and a head together."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from pairspace.cores import core_count
from pairspace.errors import PairspaceError
from pairspace.extract.images import Preprocessing
from pairspace.extract.network import Normalise
from pairspace.extract.stages import pool, run_stages
from pairspace.hardware import PRECISIONS, training_precision
from pairspace.heads import Batch
from pairspace.progress import progress
from pairspace.train.photos import PhotoBatch, PhotoBatches
from pairspace.train.plan import Plan
from pairspace.train.trainee import Trainee, derive_seeds

CHECKPOINT_SECONDS = 60.0


class Tuner:
    def __init__(
        self, plan: Plan, folder: Path, model: Any, preprocessing: Preprocessing, device: torch.device
    ) -> None:
        self.settings, self.device = plan.settings, device
        self.model = model.to(device, memory_format=torch.channels_last)
        self.frozen = freeze(self.model, plan.settings.unfreeze)
        self.trainee = Trainee(plan, folder, device, self.model)
        self.normalise = Normalise(preprocessing).to(device)
        self.batches = PhotoBatches(plan.dataset, plan.settings, preprocessing)
        self.dtype = PRECISIONS[training_precision(plan.settings.precision, device)]

    def run(self, step: int = 0, loss_sum: float = 0.0) -> None:
        """Train to the end, from this step of the trainee's coming epoch."""
        trainee, batches, size = self.trainee, self.batches, self.settings.batch_size
        optimiser = self._optimiser(trainee.epoch * batches.train_steps + step)
        stream, images, saved = (
            self._stream(trainee.epoch * batches.per_epoch + step),
            len(batches.train_rows),
            time.monotonic(),
        )
        done = trainee.epoch * images + min(step * size, images)
        with progress("Fine-tuning", self.settings.epochs * images, "img", done) as bar:
            while not trainee.done:
                total = torch.tensor(loss_sum, device=self.device)
                trainee.parts.train()
                if not step:
                    trainee.head.begin_epoch(trainee.epoch)
                for module in self.frozen:
                    module.training = False  # so that frozen batch norms keep their statistics
                for index in range(step, batches.train_steps):
                    if time.monotonic() - saved >= CHECKPOINT_SECONDS:
                        trainee.save_checkpoint(step=index, loss_sum=total.item())
                        saved = time.monotonic()
                    batch = next(stream)
                    trainee.head.noise.seed(derive_seeds(self.settings.seed, trainee.epoch, index + 1)[1:], self.device)
                    total += len(batch.pixels) * self._step(batch, optimiser)
                    bar.update(len(batch.pixels))
                trainee.parts.eval()
                with torch.no_grad():
                    features = torch.cat([self._features(next(stream).pixels) for _ in range(batches.val_steps)])
                trainee.close_epoch(total.item() / images, features)
                bar.set_postfix_str(f"best val {trainee.plan.criterion} {100 * max(trainee.scores, default=0):.1f}")
                step, loss_sum = 0, 0.0
        if not trainee.failure:
            trainee.save_checkpoint()  # extraction comes next, and may be interrupted

    def _step(self, batch: PhotoBatch, optimiser: torch.optim.Optimizer) -> Tensor:
        states, objects = (labels.to(self.device, non_blocking=True) for labels in (batch.states, batch.objects))
        features = self._features(batch.pixels)
        with self._autocast():
            loss = self.trainee.head.loss(Batch(features, states, objects))
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        return loss.detach()

    def _features(self, pixels: Tensor) -> Tensor:
        images = self.normalise(pixels.to(self.device, non_blocking=True))
        with self._autocast():
            return torch.cat(pool(run_stages(self.model, images), self.settings.layers), dim=1)

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, self.dtype, self.dtype != torch.float32)

    def _optimiser(self, steps_done: int) -> torch.optim.Optimizer:
        """Adam, with its moments in the trainee, which checkpoints them."""
        trainee, settings = self.trainee, self.settings
        groups = [
            *(
                {"params": [weight], "lr": rate}
                for weight, rate in zip(trainee.head.parameters(), trainee.rates(), strict=True)
            ),
            {
                "params": [weight for weight in self.model.parameters() if weight.requires_grad],
                "lr": settings.backbone_lr,
            },
        ]
        optimiser = torch.optim.Adam(groups, weight_decay=settings.weight_decay, fused=True)
        for weight, mean, square in zip(trainee.parts.parameters(), trainee.means, trainee.squares, strict=True):
            step = torch.tensor(float(steps_done), device=self.device)
            optimiser.state[weight] = {"step": step, "exp_avg": mean, "exp_avg_sq": square}
        return optimiser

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
