"""What earlier releases stored, as this one would have stored it. No other module knows that there were any.

Each function is called as a file is opened, and changes nothing on disk. docs/formats.md lists the formats.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

Record = dict[str, Any]
Value = TypeVar("Value")

# Runs of formats 1 and 2 held all of these options, whichever head they had.
_OPTIONS_OF_EVERY_HEAD = (
    *("depth", "widths", "dropout", "temperature", "entropy", "embedding", "vectors", "text_model", "aliases"),
    *("freeze_vectors", "marginalise", "margin", "aux_weight", "train_world", "scale", "margin_epochs", "cutoff"),
    *("graph_width", "gate_lr", "neighbors"),
)
_OPTIONS_LEFT_OUT = {
    "regularise_last": False,
    "tune_cutoff": False,
    "balance": 0.0,
    "logarithms": False,
}  # where they had these values
_HEADS_OF_RELEASE_0_1 = ("kgsp", "visprod", "knn", "le+", "aop", "tmn", "symnet", "compcos", "cge")

# Release 0.2 hashed and saved tensors under the names that they had in memory. transformers 5.27 made these changes
# to the published names, for DINOv2 and for ViT.
_DINOV2_NAMES = {
    "attention.query": "q_proj",
    "attention.key": "k_proj",
    "attention.value": "v_proj",
    "attention.output.dense": "attention.o_proj",
}
_VIT_NAMES = _DINOV2_NAMES | {"encoder.layer.": "layers.", "intermediate.dense": "mlp.fc1", "output.dense": "mlp.fc2"}


def upgrade_cache_record(record: Mapping[str, Any]) -> dict[str, Any]:
    """Return the record as format 2, with a layout for every layer.

    Format 1 held only float32 vectors and gave no layouts. Release 0.2 gave them only for the other layers.
    """
    stated = record.get("layouts", {})
    layouts = {}
    for layer, width in record["layers"]:
        layouts[layer] = stated.get(layer, {"shape": [width], "dtype": "float32", "chunk_rows": 256})
    return {**record, "format_version": 2, "layouts": layouts}


def is_older_form(
    stored: Mapping[str, Any], wanted: Mapping[str, Any], config: Mapping[str, Any], default_layers: bool = False
) -> bool:
    """Say whether an earlier release wrote `stored` for the options that now give `wanted`.

    Both are a FeatureSpec's JSON. Only their preprocessing, revision and layers are compared, and equal ones pass.
    `config` is the backbone's `pretrained_cfg`. `default_layers` says that the wanted layers are a recipe's.
    """
    preprocessings = [wanted["preprocessing"]]
    if wanted["preprocessing"]["draft"]:  # any recipe but the paper's
        without_profiles = {key: value for key, value in wanted["preprocessing"].items() if key != "faithful"}
        preprocessings += [without_profiles, _with_rounded_resize(without_profiles, config)]
    layer_lists = [wanted["layers"]]
    if default_layers:
        layer_lists.append([layer for layer in wanted["layers"] if layer != "embedding"])
    return (
        stored.get("preprocessing") in preprocessings
        and stored.get("layers") in layer_lists
        and stored.get("revision", 1) <= wanted.get("revision", 1)
    )


def _with_rounded_resize(preprocessing: Mapping[str, Any], config: Mapping[str, Any]) -> dict[str, Any]:
    """Release 0.1 rounded the resize before a centre crop twice, where timm rounds it down once."""
    native_side = config["input_size"][-1]
    native_resize = round(native_side / config.get("crop_pct", 0.875))
    return {**preprocessing, "resize": round(native_resize * preprocessing["crop"] / native_side)}


def upgrade_run(record: Record, version: int, option_names: Callable[[str], tuple[str, ...] | None]) -> Record:
    """A run's record in format 3. `option_names` gives the options of a head, or None if its code is not at hand."""
    if version >= 3:
        return record
    if record["task"] == "entail":
        return _upgrade_claim_run(record)
    record = dict(record)
    record["shape"] = [*record.pop("positions", ()), record.pop("feature_width")]
    record["settings"] = _own_options_only(record["settings"], option_names(record["settings"]["head"]))
    if "fit" in record:
        return _upgrade_fitted_run(record)
    record.setdefault("labels", "full" if record["criterion"] == "auc" else "partial")
    if "head_code" not in record:  # release 0.1
        is_built_in = record["settings"]["head"] in _HEADS_OF_RELEASE_0_1
        record["head_code"] = None if is_built_in else "unrecorded"  # which no Python's hash can be compared with
        if record["finetuned"] and not record["settings"]["start"]:  # it knew only centre crops
            record["environment"] = record["environment"] | {"view": "crop"}
    return record


def _own_options_only(settings: Record, options: tuple[str, ...] | None) -> Record:
    settings = _OPTIONS_LEFT_OUT | settings
    if options is None:
        return settings
    others = {*_OPTIONS_OF_EVERY_HEAD, *_OPTIONS_LEFT_OUT} - set(options)
    return {name: value for name, value in settings.items() if name not in others}


def _upgrade_fitted_run(record: Record) -> Record:
    fit = dict(record["fit"])
    all_photos = fit.pop("request")["all_photos"]
    labels = "partial" if fit.pop("partial") else "full"
    inputs = record["inputs"] | {"all_photos": all_photos}
    extraction = record["cache"]["extraction"] or {"backbone": "unknown"}  # empty until a fit to photos was finished
    cache = record["cache"] | {"extraction": extraction}
    return record | {"fit": fit, "labels": labels, "inputs": inputs, "cache": cache, "recipe": "quick"}


def _upgrade_claim_run(record: Record) -> Record:
    extraction = dict(record["cache"]["extraction"])
    claims = {"grid": extraction.pop("grid"), "text_model": extraction.pop("text_model")}
    cache = record["cache"] | {"extraction": extraction}
    return record | {"cache": cache, "claims": claims, "inputs": {"source": cache["identity"]}}


def upgrade_checkpoint(notes: Record, steps: int, parameters: int) -> Record:
    """A checkpoint's notes. Release 0.1 counted no parameter's updates, and summed a single loss."""
    step = notes.get("step", 0)
    counts = [len(notes["history"]) * steps + step] * parameters
    losses = {"loss": notes["loss_sum"]} if "loss_sum" in notes else {}
    return {"step": step, "start": None, "earlier_epochs": 0, "counts": counts, "losses": losses} | notes


def earlier_namings(published: Mapping[str, Value]) -> Iterator[dict[str, Value]]:
    """A transformers model's tensors, under each further set of names that a stored hash or file may have."""
    for changes in (_DINOV2_NAMES, _VIT_NAMES):
        yield {_changed(name, changes): tensor for name, tensor in published.items()}


def _changed(name: str, changes: Mapping[str, str]) -> str:
    for old, new in changes.items():
        name = name.replace(old, new)
    return name
