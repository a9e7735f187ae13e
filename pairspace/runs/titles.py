"""What runs are called in a table: their method, and the settings that tell them apart."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pairspace.heads import HEADS, find_head
from pairspace.heads.registry import BUILT_IN, unused_settings
from pairspace.options import show_setting
from pairspace.runs.run import Run
from pairspace.settings import FIELDS, FILE_SETTINGS, FINETUNE_SETTINGS

_ALWAYS_SHOWN = ("head", "backbone", "source", "layers", "feasibility", "partial")  # if they vary at all
_BY_CONTENTS = ("feasibility", "partial", "vectors", "source")  # files, which their names may not tell apart
_UNUSED = "–"


def is_built_in(name: str) -> bool:
    """Whether a name is a general setting, or an option of a built-in head."""
    return name in FIELDS or any(name in head.reads for head in BUILT_IN)


def used_settings(run: Run) -> dict[str, Any]:
    """A run's settings and options, less those that its head does not read."""
    unused = unused_settings(find_head(run.settings.head))
    return {name: value for name, value in run.settings.as_dict().items() if name not in unused}


def users_options(run: Run) -> dict[str, str]:
    """The options that only a user's own head has, as they would be typed."""
    return {name: show_setting(value) for name, value in used_settings(run).items() if not is_built_in(name)}


def head_title(name: str) -> str:
    """A head's title. Two heads never look alike: a title belongs to the first head that has it."""
    title = find_head(name).title or name
    owner = next((other for other, head in HEADS.items() if getattr(head, "title", None) == title), name)
    return title if owner == name else f"{title} ({name})"


def method_title(run: Run) -> str:
    """The title of a run's head, with the additions that the paper's tables count as methods of their own."""
    values = used_settings(run)
    published = find_head(run.settings.head).paper
    title = head_title(run.settings.head)
    if values.get("train_world") == "closed" and published.get("train_world") != "closed":
        title += " (closed world)"
    if values.get("marginalise"):
        title += ", marginalised"
    if values["pseudo_labels"] != "none":
        title += " + pseudo-labels"
    if values.get("entropy") and run.is_partial:
        title += " + entropy"
    return title


def setting_label(values: dict[str, str], run: Run) -> str:
    """One run's `distinguishing_values` in words, or its head if it has none."""
    return ", ".join(f"{name}={value}" for name, value in values.items() if value != _UNUSED) or run.settings.head


def distinguishing_values(runs: Sequence[Run]) -> list[dict[str, str]]:
    """For each run, its values of whatever is not the same in all. A setting that it does not read has a dash."""
    shown = [_shown_values(run) for run in runs]
    for name in _BY_CONTENTS:
        digests = [run.key[name] for run in runs]
        file_names = {digest: values[name] for digest, values in zip(digests, shown, strict=True)}
        files_per_name = Counter(file_names.values())
        for digest, values in zip(digests, shown, strict=True):
            values[name] = file_names[digest]
            if files_per_name[values[name]] > 1:
                values[name] += f" ({digest[:6]})"

    # A method is a head, frozen or fine-tuned. It stands for its recipe, so what varies only with it is left out.
    methods = [(run.settings.head, run.record.finetuned) for run in runs]
    varying = []
    for name in dict.fromkeys(name for values in shown for name in values):
        column = [values.get(name, _UNUSED) for values in shown]
        varies_within_a_method = len(set(zip(methods, column, strict=True))) > len(set(methods))
        is_option = not is_built_in(name) and name != "code"  # no recipe sets these
        if len(set(column)) > 1 and (varies_within_a_method or name in _ALWAYS_SHOWN or is_option):
            varying.append(name)

    found = []
    for (head, is_finetuned), values in zip(methods, shown, strict=True):
        unused = set(unused_settings(find_head(head)))
        if not is_finetuned:
            unused.update(FINETUNE_SETTINGS)
        found.append({name: _UNUSED if name in unused else values.get(name, _UNUSED) for name in varying})
    return found


def _shown_values(run: Run) -> dict[str, str]:
    """All that could tell a run from the runs of another setting, as text."""
    settings = run.settings.as_dict()
    values = {name: show_setting(value) for name, value in settings.items() if name not in ("seed", "fold")}
    for name in FILE_SETTINGS:
        values[name] = Path(str(settings.get(name) or "none")).name
    values["backbone"] = run.spec.backbone
    values["source"] = Path(run.record.cache.path).name
    values["code"] = (run.record.head_code or "built-in")[-8:]
    return values
