"""What the paper's table 1 reports on frozen features, and how a run differs from those that it reports."""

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

FIGURE_TITLES = ("Seen", "Unseen", "HM", "AUC")
# Those figures in percent, on the test split in the open world. Each is the best of several runs.
TABLE_1_FIGURES = {
    "mit-states": {
        "TMN": (12.6, 0.9, 1.2, 0.1),
        "AoP": (16.6, 5.7, 4.7, 0.7),
        "LE+": (14.2, 2.5, 2.7, 0.3),
        "VisProd": (20.9, 5.8, 5.6, 0.7),
        "SymNet": (21.4, 7.0, 5.8, 0.8),
        "CompCos (closed world)": (25.3, 5.5, 5.9, 0.9),
        "CGE": (29.6, 4.0, 4.9, 0.7),
        "CompCos": (25.4, 10.0, 8.9, 1.6),
        "KG-SP": (23.4, 7.0, 6.7, 1.0),
    },
    "ut-zappos": {
        "TMN": (55.9, 18.1, 21.7, 8.4),
        "AoP": (50.9, 34.2, 29.4, 13.7),
        "LE+": (60.4, 36.5, 30.5, 16.3),
        "VisProd": (54.6, 42.8, 36.9, 19.7),
        "SymNet": (53.3, 44.6, 34.5, 18.5),
        "CompCos (closed world)": (59.8, 45.6, 36.3, 20.8),
        "CGE": (58.8, 46.5, 38.0, 21.5),
        "CompCos": (59.3, 46.8, 36.9, 21.3),
        "KG-SP": (58.0, 47.2, 39.1, 22.9),
    },
    "cgqa": {
        "LE+": (19.2, 0.7, 1.0, 0.08),
        "VisProd": (24.8, 1.7, 2.8, 0.33),
        "SymNet": (26.7, 2.2, 3.3, 0.43),
        "CompCos (closed world)": (28.0, 1.0, 1.6, 0.20),
        "CGE": (28.3, 1.3, 2.2, 0.30),
        "CompCos": (28.4, 1.8, 2.8, 0.39),
        "KG-SP": (26.6, 2.1, 3.4, 0.44),
    },
}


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
