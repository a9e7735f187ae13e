"""Settings from a file: TOML, or the run.json of a run that is to be trained again."""

import logging
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pairspace.errors import PairspaceError, located, look_up
from pairspace.heads import find_head
from pairspace.heads.options import settings_of
from pairspace.heads.registry import unused_settings
from pairspace.runs import Run
from pairspace.settings import FIELDS, Settings, names_a_file
from pairspace.storage.files import PathLike

log = logging.getLogger(__name__)

Values = dict[str, Any]


def given_settings(config: PathLike | None, flags: Mapping[str, Any]) -> Values:
    """The settings of one run: the flags, and the file's where there is no flag."""
    from_file, grid = read_settings(config, [flags["head"]] if "head" in flags else [])
    if grid:
        raise PairspaceError(f"{config} has a [grid] of many runs. Use `pairspace sweep` for it.")
    return from_file | dict(flags)


def read_settings(config: PathLike | None, heads: Sequence[Any] = ()) -> tuple[Values, Values]:
    """A file's settings, and its grid of values to sweep. `heads` are those that the caller names."""
    if config is None:
        return {}, {}
    if run := recorded_run(config):
        run.warn_of_changed_code()
        return {name: value for name, value in run.settings.as_dict().items() if value != ()}, {}
    path = Path(config)
    table = _read_toml(path)
    with located(path):
        lists = table.pop("grid", {})
        if not isinstance(lists, dict) or not all(isinstance(values, list) and values for values in lists.values()):
            raise PairspaceError("Give each key under [grid] a list of values, as in depth = [1, 2, 3].")
        settings = {name: _from_file(name, value, path) for name, value in _by_name(table).items()}
        grid = {name: [_from_file(name, value, path) for value in values] for name, values in _by_name(lists).items()}
        heads = heads or grid.get("head") or [settings.get("head", Settings.head)]
        _check_values({name: [value] for name, value in settings.items()} | grid, heads)
    return settings, grid


def recorded_run(file: object) -> Run | None:
    """The run whose run.json this is, or None for any other file."""
    if not isinstance(file, str | Path) or not str(file).lower().endswith(".json"):
        return None
    run = Run(file)
    run.require_trained("It has no settings to train with. Repeat `pairspace fit` to make it again.")
    return run


def recorded_recipe(config: PathLike | None) -> str | None:
    """The recipe of the run whose run.json this is."""
    run = recorded_run(config)
    return run.record.recipe if run else None


def warn_of_other_inputs(config: PathLike | None, inputs: Mapping[str, str]) -> None:
    """A run's record names its files, which may have been edited since."""
    if run := recorded_run(config):
        for name, digest in run.record.inputs.items():
            if inputs.get(name) != digest:
                what = "photos, labels or features" if name == "source" else name
                log.warning(f"This run differs in its {what} from that of {config}, so its result will too.")


def _read_toml(path: Path) -> Values:
    try:
        return tomllib.loads(path.read_bytes().decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise PairspaceError(f"{path} is not UTF-8, as TOML must be. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise PairspaceError(f"{path} is not valid TOML: {error}. Mend that line.") from None


def _by_name(table: Mapping[str, Any]) -> Values:
    """A table whose keys may be spelled as flags are, under the settings' names."""
    named = {key.replace("-", "_"): value for key, value in table.items()}
    if len(named) < len(table):
        raise PairspaceError("A setting is given twice, with - and with _. Keep one.")
    return named


def _from_file(name: str, value: Any, path: Path) -> Any:
    """A value of the file at `path`, to which the names of other files are relative."""
    if name in FIELDS:  # a head reads its own options
        value = FIELDS[name].parse(value)
    return str(path.parent / value) if names_a_file(name, value) else value


def _check_values(grid: Values, heads: Sequence[str]) -> None:
    """Check each value for the first head that takes it, so that a mistake is named with its file."""
    classes = [find_head(head) for head in heads]
    known = dict(settings_of(classes[0]))
    for options in (*map(settings_of, classes), unused_settings(classes[0])):
        known |= {name: option for name, option in options.items() if name not in known}
    for name, values in grid.items():
        for value in values:
            look_up(known, name, "setting").parse(value)
