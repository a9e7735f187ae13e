"""A trainer on a cache's features, with no run around it."""

import torch

from pairspace.train.batches import FeatureBatches, load_features
from pairspace.train.plan import Planner
from pairspace.train.state import TrainingState, head_rates
from pairspace.train.trainer import Trainer


def new_state(plan, device="cpu"):
    head = plan.build_head().to(device)
    return TrainingState(head, plan.settings, head_rates(head), plan.selected_by)


def new_trainer(cache, heads, device="cpu", cuda_graph=True):
    """A state for each of these settings, under the paper recipe, and the trainer of their stack."""
    planner = Planner(cache, "paper")
    plans = [planner.plan({name: value for name, value in head.items() if name != "device"}) for head in heads]
    states = [new_state(plan, device) for plan in plans]
    batches = FeatureBatches(load_features(cache, plans[0], torch.device(device)), plans[0].settings, len(plans))
    return states, Trainer(sorted(states, key=TrainingState.epoch_seeds), batches, cuda_graph)


def train_epoch(trainer):
    """Train an epoch, and record it with no validation."""
    for state, losses in zip(trainer.states, trainer.train_epoch(), strict=True):
        state.record_epoch(losses, {state.selected_by: 0.0})
