"""The strengths of fine-tuning, and the trials that choose between them."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pairspace.errors import PairspaceError, look_up
from pairspace.runs.record import Trials
from pairspace.settings import parse_setting
from pairspace.train.plan import Plan

AUTO = "auto"
STRENGTHS: dict[str, dict[str, Any]] = {  # what each changes in the recipe
    "gentle": {},
    "bold": {"relative_lr": 3e-2, "fixed_norms": False, "average": False, "epochs": 12},
}
# Unless weights are chosen, a bold run begins from torchvision's, which suit small photos and large steps better.
BOLD_BACKBONE = "resnet18.tv_in1k"
_BOLD_WARMUP = 0.15  # of the epochs
_TRIAL_SHARE = 1 / 4  # of the epochs
# A bold run first falls far under its start, and takes about this many steps to show what it can do.
_LEAST_TRIAL_STEPS = 300
_ENOUGH_TRIAL_STEPS = 600


def strength_settings(strength: str, recipe: str, given: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """The settings of each strength that may be used. If there are several, trials must choose."""
    look_up({AUTO: None} | STRENGTHS, strength, "strength")
    has_own_rate = recipe == "paper" or given.keys() & {"relative_lr", "backbone_lr"}
    if has_own_rate and strength != AUTO:
        raise PairspaceError("--strength sets the backbone's rate, as --recipe paper and a given rate do. Give one.")
    if has_own_rate or (strength == AUTO and not parse_setting("warm_start", given.get("warm_start", True))):
        strength = "gentle"
    bold = STRENGTHS["bold"] | dict(given)
    bold.setdefault("warmup", round(_BOLD_WARMUP * parse_setting("epochs", bold["epochs"]), 6))
    settings = {"gentle": dict(given), "bold": bold}
    return settings if strength == AUTO else {strength: settings[strength]}


def trial_plans(plans: Mapping[str, Plan]) -> Mapping[str, Plan]:
    """The trial of each plan: its schedule in fewer epochs, or all of it where those would be too few steps."""
    trials = {strength: _shortened(plan) for strength, plan in plans.items()}
    bold = trials["bold"]
    return trials if bold.settings.epochs * bold.steps >= _LEAST_TRIAL_STEPS else plans


def winner(trials: Trials) -> str:
    """The strength whose trial did best on validation, or gentle if both diverged."""
    scores = {strength: score for strength, score in trials.items() if score is not None}
    return max(scores, key=scores.__getitem__, default="gentle")


def _shortened(plan: Plan) -> Plan:
    settings = plan.settings
    epochs = min(math.ceil(_TRIAL_SHARE * settings.epochs), math.ceil(_ENOUGH_TRIAL_STEPS / plan.steps))
    return replace(plan, settings=replace(settings, epochs=epochs, warmup=settings.warmup * epochs / settings.epochs))
