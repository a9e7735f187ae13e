"""What runs are called in a table: their method, and the settings that tell them apart."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pairspace.heads import HEADS, WORD_SETTINGS, find_head
from pairspace.heads.options import head_options
from pairspace.heads.registry import unused_settings
from pairspace.options import show_setting
from pairspace.runs.record import Trials
from pairspace.runs.run import Run
from pairspace.settings import FILE_SETTINGS, FINETUNE_SETTINGS

# A head's input and the choice of its epoch. Methods that differ in these are not compared fairly.
FOOTING = ("layers", "standardise", "power", "select")
_ALWAYS_SHOWN = ("head", "backbone", "source", "feasibility", "partial", *FOOTING)  # if they vary at all
_BY_CONTENTS = ("feasibility", "partial", "vectors", "source")  # files, which their names may not tell apart
_UNUSED = "–"


def used_settings(run: Run) -> dict[str, Any]:
    """A run's settings and options, less those that its head does not read."""
    unused = unused_settings(find_head(run.settings.head))
    return {name: value for name, value in run.settings.as_dict().items() if name not in unused}


def users_options(run: Run) -> dict[str, str]:
    """The options that a user's own head adds to ours, as they would be typed, less those left at their defaults."""
    head = find_head(run.settings.head)
    ours = set(WORD_SETTINGS)
    for base in head.__mro__:
        if base.__module__.startswith("pairspace."):
            ours.update(getattr(base, "reads", ()))
    changed = {}
    for name, option in head_options(head).items():
        value = run.settings.options.get(name, option.default)
        if name not in ours and value != option.parse(option.default):
            changed[name] = show_setting(value)
    return changed


def footing_phrases(run: Run) -> dict[str, str]:
    """A run's `FOOTING` in words. A head that does not learn has no epoch to choose."""
    settings = run.settings
    scaling = f"standardised at power {settings.power:g}" if settings.standardise else "not standardised"
    phrases = {"input": f"layers {' + '.join(settings.layers)} {scaling}"}
    if find_head(settings.head).learns:
        how = "by accuracy" if settings.select == "accuracy" else f"in the {settings.select} world"
        phrases["epoch"] = f"epoch chosen {how}"
    return phrases


def trials_text(trials: Trials, figure: str) -> str:
    """What fine-tuning's trials gave, in words. `figure` is what they were judged by."""
    outcomes = []
    for strength, score in trials.items():
        outcome = "diverged" if score is None else f"reached a validation {figure} of {100 * score:.1f}"
        outcomes.append(f"the {strength} trial {outcome}")
    return ", and ".join(outcomes)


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
        _name_by_contents(name, [run.key[name] for run in runs], shown)
    changed_options = {name for run in runs for name in users_options(run)}

    # A method is a head, frozen or fine-tuned. It stands for its recipe, so what varies only with it is left out.
    methods = [(run.settings.head, run.record.finetuned) for run in runs]
    varying = []
    for name in dict.fromkeys(name for values in shown for name in values):
        column = [values.get(name, _UNUSED) for values in shown]
        varies_within_a_method = len(set(zip(methods, column, strict=True))) > len(set(methods))
        if len(set(column)) > 1 and (varies_within_a_method or name in _ALWAYS_SHOWN or name in changed_options):
            varying.append(name)

    found = []
    for (head, is_finetuned), values in zip(methods, shown, strict=True):
        unused = set(unused_settings(find_head(head)))
        if not is_finetuned:
            unused.update(FINETUNE_SETTINGS)
        found.append({name: _UNUSED if name in unused else values.get(name, _UNUSED) for name in varying})
    return found


def _name_by_contents(name: str, digests: Sequence[str | None], shown: Sequence[dict[str, str]]) -> None:
    """Show one name for each of a setting's inputs, with its hash where two share a name. None is no input."""
    file_names = {digest: values[name] for digest, values in zip(digests, shown, strict=True) if digest}
    for digest, values in zip(digests, shown, strict=True):
        if digest:
            values[name] = file_names[digest]
            if list(file_names.values()).count(values[name]) > 1:
                values[name] += f" ({digest[:6]})"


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
