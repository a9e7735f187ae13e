"""Settings from a file: TOML, or the run.json of a run that is to be trained again."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pairspace.errors import PairspaceError, located, look_up
from pairspace.heads import find_head
from pairspace.heads.declaration import settings_of
from pairspace.runs import Run
from pairspace.runs.folder import MANIFEST
from pairspace.settings import Settings, read_config
from pairspace.storage.files import PathLike
from pairspace.train.plan import Plan

log = logging.getLogger(__name__)


def recorded_run(file: object) -> Run | None:
    if not isinstance(file, str | Path) or not str(file).lower().endswith(Path(MANIFEST).suffix):
        return None
    (run := Run(file)).require_trained("It has no settings to train with. Repeat `pairspace fit` to make it again.")
    return run


def read_settings(config: PathLike | None, heads: Sequence[Any] = ()) -> tuple[dict[str, Any], dict[str, list[Any]]]:
    """A file's settings, and its grid of values to sweep. `heads` are those that the caller names."""
    if run := recorded_run(config):
        run.warn_of_changed_code()
        return {name: value for name, value in run.settings.as_dict().items() if value != ()}, {}
    settings, grid = read_config(config)
    if config:
        with located(config):
            heads = [*heads] or grid.get("head") or [settings.get("head", Settings.head)]
            known = [settings_of(find_head(head)) for head in heads]
            for name, values in ({name: [value] for name, value in settings.items()} | grid).items():
                own = look_up(next((each for each in known if name in each), known[0]), name, "setting")
                for value in values:
                    own.parse(value)
    return settings, grid


def given_settings(config: PathLike | None, flags: Mapping[str, Any]) -> dict[str, Any]:
    from_file, grid = read_settings(config, [flags["head"]] if "head" in flags else [])
    if grid:
        raise PairspaceError(f"{config} has a [grid] of many runs. Use `pairspace sweep` for it.")
    return from_file | dict(flags)


def warn_of_other_inputs(config: PathLike | None, plan: Plan) -> None:
    """A run's record names its files, which may have been edited since."""
    if run := recorded_run(config):
        for name, digest in run.record["inputs"].items():
            if plan.inputs.get(name) != digest:
                what = "photos, labels or features" if name == "source" else name
                log.warning(f"This run differs in its {what} from that of {config}, so its result will too.")
