"""The first release had one closed class of settings, with the options of all its heads among them."""

from typing import Any

# In the order of that class's arguments. A run of format 1 has these and no others.
RELEASED_SETTINGS = (
    *("head", "depth", "widths", "dropout", "layers", "augment", "standardise", "power", "average", "temperature"),
    *("lr", "weight_decay", "batch_size", "window", "epochs", "patience", "seed", "precision", "feasibility"),
    *("threshold", "mask_seen", "partial", "partial_seed", "pseudo_labels", "confidence", "entropy", "vectors"),
    *("text_model", "aliases", "freeze_vectors", "embedding", "marginalise", "margin", "aux_weight", "train_world"),
    *("scale", "margin_epochs", "cutoff", "graph_width", "gate_lr", "neighbors", "folds", "fold", "allow_leaks"),
    *("backbone_lr", "unfreeze", "start"),
)

# These options keep their own flags. Any head's `settings` has them, with these values unless given others.
RELEASED_OPTIONS: dict[str, Any] = {
    **{"depth": 3, "widths": (768, 1024), "dropout": 0.5, "temperature": 1.0, "entropy": 0.0, "embedding": 300},
    **{"vectors": None, "text_model": None, "aliases": None, "freeze_vectors": False, "marginalise": False},
    **{"margin": 0.5, "aux_weight": 1.0, "train_world": "open", "scale": 50.0, "margin_epochs": 100, "cutoff": 0.0},
    **{"graph_width": 600, "gate_lr": 1e-6, "neighbors": 20},
}


def option_type(name: str, default: Any) -> Any:
    kind = tuple[int, ...] if name == "widths" else str if default is None else type(default)
    return kind | None if default is None or name == "cutoff" else kind
