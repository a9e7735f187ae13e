"""The loop that trains a backbone and a head together."""

import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from itertools import islice
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from pairspace.backbones.network import Normalise
from pairspace.backbones.preprocessing import Preprocessing
from pairspace.backbones.stages import pool, run_stages
from pairspace.heads import Batch, Head
from pairspace.heads.outputs import loss_terms
from pairspace.runtime.cores import core_count
from pairspace.runtime.hardware import PRECISIONS, training_precision
from pairspace.runtime.progress import progress
from pairspace.runtime.ranks import Ranks
from pairspace.runtime.seeding import seeded
from pairspace.train.averaging import EpochMean
from pairspace.train.finetune.batches import PhotoBatch, PhotoBatches
from pairspace.train.finetune.frozen_stages import KeptMaps, freeze, last_frozen
from pairspace.train.optimiser import Optimiser
from pairspace.train.plan import Plan
from pairspace.train.recording import Watch
from pairspace.train.trainee import Trainee, derive_seeds

CHECKPOINT_SECONDS = 60.0
Stream = Iterator[tuple[PhotoBatch, Any]]  # with its pictures' numbers, if their maps are kept


class _Loss(nn.Module):
    """Backbone and head as one module, which DistributedDataParallel can wrap."""

    def __init__(self, model: Any, head: Head, preprocessing: Preprocessing, dtype: torch.dtype) -> None:
        super().__init__()
        self.model, self.head, self.normalise, self.dtype = model, head, Normalise(preprocessing), dtype
        self.maps: KeptMaps | None = None

    def forward(self, pixels: Tensor, states: Tensor, objects: Tensor, pictures: Any = None) -> dict[str, Tensor]:
        features = self.head.standardise(self.features(pixels, pictures))
        with self._autocast(pixels.device):
            return loss_terms(self.head, Batch(features, states, objects))

    def features(self, pixels: Tensor, pictures: Any = None) -> Tensor:
        return torch.cat(self.maps(pixels, pictures) if self.maps else self.layers(pixels), dim=-1)

    def layers(self, pixels: Tensor) -> list[Tensor]:
        images = self.normalise(pixels)
        with self._autocast(pixels.device):
            return pool(run_stages(self.model, images), self.head.settings.layers, pixels)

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
        self.mean = EpochMean(self.trainee.parts, self.batches.train_steps) if plan.settings.average else None
        self.trainee.epoch_means = self.mean.means if self.mean else []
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

    def begin(
        self, watch: Watch, frozen_head: Callable[[], Head] | None = None, **environment: Any
    ) -> tuple[int, dict[str, float]]:
        """The step to go on from, and the epoch's losses so far. A new run starts from any `frozen_head`."""
        trainee, ranks = self.trainee, self.ranks
        notes = ranks.from_lead(ranks.leads and trainee.begin(watch, ranks=ranks.count, **environment))
        if frozen_head and not notes:
            if ranks.leads:
                trainee.head.load_state_dict(frozen_head().state_dict(), strict=False)  # but for a tuned cutoff
            ranks.tell_all()  # the others wait here for as long as that takes, since NCCL would give up
            if self.settings.warm_start:
                features = self._val_features(self._stream(range(self.batches.train_steps, self.batches.per_epoch)))
                if ranks.leads:
                    trainee.validate_start(features)
            if ranks.leads:
                trainee.save_checkpoint()
            notes = ranks.from_lead({"step": 0})
        if notes and not ranks.leads:
            trainee.load_checkpoint()
        return notes.get("step", 0), notes.get("losses", {"loss": notes.get("loss_sum", 0.0)})

    def run(self, step: int = 0, losses: dict[str, Any] | None = None) -> None:
        """Train to the end, from this step of the trainee's coming epoch."""
        trainee, batches, size = self.trainee, self.batches, self.settings.batch_size
        optimiser, sums = Optimiser(self.settings, [trainee.optimising(step)]), defaultdict(float, losses or {})
        self._keep_maps(trainee.epoch + bool(step))
        stream = self._stream(range(trainee.epoch * batches.per_epoch + step, len(batches)))
        images, saved = len(batches.train_rows), time.monotonic()
        done = trainee.epoch * images + min(step * size, images)
        with progress("Fine-tuning", self.settings.epochs * images, "img", done) as bar:
            while not trainee.done:
                trainee.parts.train()
                if not step:
                    trainee.begin_epoch()
                for module in self.model.modules() if self.settings.fixed_norms else self.frozen:
                    module.training = False  # so that frozen batch norms keep their statistics
                for index in range(step, batches.train_steps):
                    if self.ranks.leads and time.monotonic() - saved >= CHECKPOINT_SECONDS:
                        trainee.save_checkpoint(step=index, losses={name: float(each) for name, each in sums.items()})
                        saved = time.monotonic()
                    seed = derive_seeds(self.settings.seed, trainee.epoch, index + 1)[1] ^ self.ranks.rank
                    trainee.head.noise.seed([seed], self.device)
                    count = min(size, images - index * size)
                    with seeded(seed, self.device):
                        for name, term in self._step(*next(stream), optimiser).items():
                            sums[name] += count * term
                    if self.mean:
                        self.mean.after_step(index)
                    bar.update(count)
                with self.mean.in_place_of_weights() if self.mean else nullcontext():
                    self._validate(stream, {name: float(each) / images for name, each in sums.items()})
                bar.set_postfix_str(f"best val {trainee.selected_by} {100 * max(trainee.scores, default=0):.1f}")
                step, sums = 0, defaultdict(float)
        if self.loss.maps:
            self.loss.maps.file.close()
        if self.ranks.leads and not trainee.failure:
            trainee.save_checkpoint()  # extraction comes next, and may be interrupted

    def _keep_maps(self, whole_epoch: int) -> None:
        """If views will recur after this epoch, the first that is run whole. Ranks would seldom meet one again."""
        batches, unfreeze = self.batches, self.settings.unfreeze
        if unfreeze and self.ranks.count == 1 and 0 < batches.views < self.settings.epochs - whole_epoch:
            boundary = self.model.get_submodule(last_frozen(self.model.eval(), unfreeze))
            sample = torch.from_numpy(batches.decode(batches.train_steps)[0][[0, -1]]).to(self.device)
            pictures = len(batches.val_rows) + batches.views * len(batches.train_rows)
            self.loss.maps = KeptMaps.open(self.loss.layers, boundary, sample, pictures, self.trainee.folder)
            if self.loss.maps:
                batches.known_from = whole_epoch + batches.views, self.trainee.epoch + 1

    def _step(self, batch: PhotoBatch, pictures: Any, optimiser: Optimiser) -> dict[str, Any]:
        """Returns the loss of the whole batch, and its terms."""
        terms = self.shared_loss(*(part.to(self.device, non_blocking=True) for part in batch[:3]), pictures)
        (batch.share * terms["loss"] * self.ranks.count).backward()  # the wrapper takes the mean over ranks
        optimiser.step([[slot.weight.grad for slot in self.trainee.slots]])
        self.loss.zero_grad()
        means = batch.share * torch.stack([term.detach().float().reshape(()) for term in terms.values()])
        if self.ranks.count > 1:
            dist.all_reduce(means, group=self.group)
        return dict(zip(terms, means, strict=True))

    def _validate(self, stream: Stream, losses: dict[str, float]) -> None:
        trainee, features = self.trainee, self._val_features(stream)
        if self.ranks.leads:
            trainee.close_epoch(losses, features)
        trainee.history, trainee.failure = self.ranks.from_lead([trainee.history, trainee.failure])

    @torch.no_grad()
    def _val_features(self, stream: Stream) -> Tensor:
        ranks, parts = self.ranks, []
        self.trainee.parts.eval()
        for statistic in self.model.buffers() if ranks.count > 1 else ():
            dist.broadcast(statistic, 0, self.group)
        for batch, pictures in islice(stream, self.batches.val_steps):
            own = self.loss.features(batch.pixels.to(self.device, non_blocking=True), pictures)
            parts.append(own if ranks.count == 1 else _interleaved(ranks.gather(own if batch.share else own[:0])))
        return torch.cat(parts).to(self.device)

    def _stream(self, indices: range) -> Stream:
        cores = core_count()
        workers = cores // 8 if self.device.type == "cpu" else min(cores - 1, 32)  # a CPU's cores are the network's
        loader = self.batches.load(indices, min(workers, len(indices) // 4), self.device)
        for index, batch in zip(indices, loader, strict=True):
            yield batch, self.batches.pictures(index) if self.loss.maps else None


def _interleaved(shares: list[Tensor]) -> Tensor:
    """Undo the dealing of rows to ranks."""
    whole = torch.cat(shares)
    for rank, share in enumerate(shares):
        whole[rank :: len(shares)] = share
    return whole
