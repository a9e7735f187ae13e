"""Each optimiser and schedule against a plain torch loop, stacked and resumed."""

import math

import pytest
import torch
from torch.optim import lr_scheduler

from pairspace import PairspaceError
from pairspace.heads import HEADS
from pairspace.heads.registry import build_head
from pairspace.runs import writer
from pairspace.train import finetune, sweep, train
from pairspace.train.state import derive_seeds
from tests.helpers import SMALL
from tests.train.trainers import new_trainer, train_epoch

BASE = {"depth": 2, "widths": 8, "dropout": 0, "batch_size": 90, "lr": 0.02, "weight_decay": 0.05, "epochs": 4}
CHOICES = [
    {"optimizer": "adam", "schedule": "cosine", "warmup": 1.5, "clip": 0.3},
    {"optimizer": "adamw", "schedule": "step", "step_epochs": 1, "step_factor": 0.5, "momentum": 0.8},
    {"optimizer": "adamw", "schedule": "linear", "warmup": 1},
    {"optimizer": "sgd", "warmup": 1, "clip": 0.5},
    {"optimizer": "sgd", "momentum": 0, "schedule": "step"},
]


class Grouped(HEADS["kgsp"]):
    def __init__(self, task, settings):
        super().__init__(task, settings)
        self.states[0].bias.requires_grad_(False)

    def parameter_groups(self):
        return [{"params": self.objects.parameters(), "lr": self.settings.lr / 4, "weight_decay": 0.0}]


def plain_optimiser(head, settings, steps):
    groups = (
        [*head.parameter_groups(), {"params": head.states.parameters()}]
        if isinstance(head, Grouped)
        else head.parameters()
    )
    kind = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW, "sgd": torch.optim.SGD}[settings.optimizer]
    momentum = {"momentum": settings.momentum} if settings.optimizer == "sgd" else {"betas": (settings.momentum, 0.999)}
    optimiser = kind(groups, settings.lr, weight_decay=settings.weight_decay, **momentum)
    warm, total = math.ceil(settings.warmup * steps), settings.epochs * steps
    after = {
        "constant": lambda: lr_scheduler.ConstantLR(optimiser, 1),
        "cosine": lambda: lr_scheduler.CosineAnnealingLR(optimiser, total - warm),
        "linear": lambda: lr_scheduler.LinearLR(optimiser, 1, 0, total - warm),
        "step": lambda: lr_scheduler.StepLR(optimiser, (settings.step_epochs or 2) * steps, settings.step_factor),
    }[settings.schedule]()
    if not warm:
        return optimiser, after
    rising = lr_scheduler.LambdaLR(optimiser, lambda step: (step + 1) / warm)
    return optimiser, lr_scheduler.SequentialLR(optimiser, [rising, after], [warm])


@pytest.mark.filterwarnings("ignore:.*epoch parameter")
@pytest.mark.parametrize("name", ["kgsp", "grouped"])
@pytest.mark.parametrize("choice", CHOICES)
def test_training_equals_a_plain_torch_loop(choice, name, cache, monkeypatch):
    monkeypatch.setitem(HEADS, "grouped", Grouped)
    (state,), trainer = new_trainer(cache, [BASE | choice | {"head": name, "precision": "float32"}])
    features = trainer.batches.features
    head = build_head(state.head.task, state.settings)
    optimiser, schedule = plain_optimiser(head, state.settings, trainer.batches.steps)
    for epoch in range(4):
        train_epoch(trainer)
        for rows in features.shuffled(derive_seeds(0, epoch)[:1], 90):
            optimiser.zero_grad()
            head.loss(features.batch(rows[0])).backward()
            torch.nn.utils.clip_grad_norm_(head.parameters(), state.settings.clip or math.inf)
            optimiser.step()
            schedule.step()
    torch.testing.assert_close(state.head.state_dict(), head.state_dict(), atol=2e-5, rtol=0)


def stop_once_after(number):
    epochs = []

    def callback(epoch):
        epochs.append(epoch.number)
        if len(epochs) == number:
            raise KeyboardInterrupt

    return callback, epochs


@pytest.mark.parametrize("choice", CHOICES)
def test_each_resumes_exactly_and_stacks(choice, cache, tmp_path, monkeypatch, stacks):
    settings, (callback, epochs) = SMALL | BASE | choice, stop_once_after(3)
    monkeypatch.setattr(writer, "CHECKPOINT_SECONDS", 0)
    whole = train(cache, tmp_path / "whole", **settings)
    with pytest.raises(KeyboardInterrupt):
        train(cache, tmp_path / "cut", callback=callback, **settings)
    resumed = train(cache, tmp_path / "cut", callback=callback, **settings)
    assert epochs == [1, 2, 3, 3, 4] and (resumed.history, resumed.record.checksums) == (
        whole.history,
        whole.record.checksums,
    )

    stacks.clear()
    stacked = sweep(cache, tmp_path / "sweep", {"epochs": [4, 2], "lr": [0.02, 0.1]}, **settings).runs[0]
    assert stacks == [4, 4, 2, 2]
    torch.testing.assert_close(stacked.head().state_dict(), whole.head().state_dict(), atol=1e-4, rtol=0)


@pytest.mark.slow
def test_fine_tuning_resumes_a_schedule_and_is_repeated_from_its_record(drawn, tiny_backbone, tmp_path, monkeypatch):
    from pairspace.data import read_dataset

    dataset, (callback, epochs) = read_dataset(drawn).subset(range(0, 540, 11)), stop_once_after(2)
    settings = (
        tiny_backbone | CHOICES[0] | {"depth": 1, "epochs": 2, "batch_size": 16, "backbone_lr": 1e-3, "device": "cpu"}
    )
    monkeypatch.setattr(writer, "CHECKPOINT_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt):
        finetune(dataset, tmp_path / "cut", callback=callback, **settings)
    resumed = finetune(dataset, tmp_path / "cut", callback=callback, **settings)
    whole = finetune(dataset, tmp_path / "whole", config=resumed.path / "run.json", device="cpu")
    assert epochs == [1, 2, 2] and (resumed.history, resumed.record.checksums) == (
        whole.history,
        whole.record.checksums,
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"warmup": 500}, "counts epochs"),
        ({"step_epochs": 2}, "Add --schedule step"),
        ({"optimizer": "lion"}, "adam, adamw, sgd"),
    ],
)
def test_settings_that_cannot_be_meant_are_refused(settings, message, cache, tmp_path):
    with pytest.raises(PairspaceError, match=message):
        train(cache, tmp_path, **SMALL | settings)
