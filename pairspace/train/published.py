"""How a run differs from those that the paper's table 1 reports on frozen features."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pairspace.backbones.preprocessing import Preprocessing
from pairspace.data.dataset import Dataset
from pairspace.features import FeatureSpec
from pairspace.heads import find_head
from pairspace.heads.options import head_options, parse_for
from pairspace.heads.registry import unused_settings
from pairspace.options import show_setting
from pairspace.settings import FIELDS, Settings, names_a_file
from pairspace.train.recipes import for_dataset, recipe_settings
from pairspace.words.vectors import FAMILIES, family_of

BACKBONE = "resnet18.tv_in1k"
_WEIGHTS = "a34b14fb9a3177a6f19ff516ab20508241cbe683839c07c5b83960ff9b6df5f7"  # their hash, in any file
_SAME_WEIGHTS = "microsoft/resnet-18"  # under other names, and so with another hash
_NO_DIFFERENCE = ("head", "seed", "precision", "window", "layers", "vectors", "text_model", "pseudo_labels")


def is_closed_world(method: Mapping[str, Any]) -> bool:
    """Whether the published run of this head and `train_world` had its epoch chosen in the closed world."""
    head = method["head"]
    if head == "compcos":
        return method.get("train_world") == "closed"
    return head in ("tmn", "aop", "le+", "symnet")


def unlike_features(spec: FeatureSpec) -> str | None:
    """A warning, unless these are the paper's features."""
    differences = []
    if spec.weights_sha256 != _WEIGHTS and spec.backbone != _SAME_WEIGHTS:
        differences.append(f"they come from {spec.backbone}, and not {BACKBONE}")
    if spec.preprocessing not in (None, Preprocessing()):
        differences.append("the photos were not resized and cropped as by --recipe paper")
    if not differences:
        return None
    return (
        f"These are not the paper's features: {' and '.join(differences)}. "
        "Give `baselines` the data set in place of the cache, and it extracts the paper's."
    )


def unlike_method(settings: Settings, dataset: Dataset) -> list[str]:
    """Each way in which a run's word vectors and settings differ from its method's published ones."""
    return _unlike_vectors(settings, dataset) + _unlike_settings(settings, dataset)


def _unlike_vectors(settings: Settings, dataset: Dataset) -> list[str]:
    """The vectors of a run, if by their file's name they are not the method's own."""
    head = find_head(settings.head)
    if "vectors" not in head.reads:
        return []
    wanted = for_dataset(head.paper_vectors, dataset)
    file = Path(settings.vectors).name if settings.vectors else None
    if file and family_of(file) == wanted:
        return []
    return [f"{file or settings.text_model or 'Numberbatch'} in place of {FAMILIES[wanted].title}"]


def _unlike_settings(settings: Settings, dataset: Dataset) -> list[str]:
    """The settings that are not the method's published ones, as flags spell them, each with the published value."""
    head = find_head(settings.head)
    values = settings.as_dict()
    paper = {name: option.default for name, option in (FIELDS | head_options(head)).items()}
    paper |= recipe_settings("paper", head, dataset)
    paper |= head.fixed
    if settings.head == "compcos":
        paper["train_world"] = settings.train_world  # each world is a row of the table
    if is_closed_world(values):
        paper["select"] = "closed"

    left_out = {*_NO_DIFFERENCE, *unused_settings(head)}
    differences = []
    for name, published in paper.items():
        if name not in left_out and values[name] != parse_for(head, name, published):
            ours = Path(values[name]).name if names_a_file(name, values[name]) else show_setting(values[name])
            differences.append(f"{name}={ours} (paper: {show_setting(published)})")
    if settings.layers != ("stage4",):
        differences.append(f"layers={show_setting(settings.layers)} (paper: stage4)")
    return differences
