"""Training one head."""

import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

from pairspace.errors import PairspaceError
from pairspace.features import Cache, open_cache
from pairspace.runs.folder import CHECKPOINT, MANIFEST
from pairspace.runs.replacing import require_run_folder
from pairspace.runs.run import Run, open_run
from pairspace.runtime.hardware import choose_device, memory_limit
from pairspace.settings import FILE_SETTINGS, read_config, show_setting
from pairspace.storage.files import PathLike, local_path, sole_writer
from pairspace.train.loop import fit
from pairspace.train.plan import Plan, Planner

log = logging.getLogger(__name__)


def train(
    cache: PathLike | Cache,
    out: PathLike,
    *,
    recipe: str = "default",
    config: PathLike | None = None,
    device: str = "auto",
    cuda_graph: bool = True,
    overwrite: bool = False,
    **settings: Any,
) -> Run:
    """Train a head into the folder `out`, keeping the epoch with the best validation AUC (HM with partial labels).

    `settings` are fields of `Settings`; they beat the TOML file `config`, which beats the recipe.
    The same call resumes an unfinished run, and leaves a finished one as it is.
    """
    cache, folder = open_cache(cache), local_path(out)
    plan = Planner(cache, recipe, memory=memory_limit(choose_device(device))).plan(given_settings(config, settings))
    require_run_folder(folder, overwrite, [cache.path])
    with sole_writer(folder):
        if needs_training(folder, plan, overwrite):
            fit(cache, {folder: plan}, device, cuda_graph)
    return open_run(folder)


def given_settings(config: PathLike | None, flags: dict[str, Any]) -> dict[str, Any]:
    from_file, grid = read_config(config)
    if grid:
        raise PairspaceError(f"{config} has a [grid] of many runs. Use `pairspace sweep` for it.")
    return from_file | flags


def needs_training(folder: Path, plan: Plan, overwrite: bool) -> bool:
    """Whether the folder lacks this plan's finished run. Other work that is stored there is an error."""
    if overwrite or not (folder / MANIFEST).exists():
        with suppress(PairspaceError):
            if (run := Run(folder)).key == plan.key and run.code_has_changed:
                (folder / CHECKPOINT).unlink(missing_ok=True)  # any other checkpoint of this plan is resumed
        return True
    run = Run(folder)
    changed = [name for name, value in plan.key.items() if run.key.get(name) != value]
    changed += ["code"] if not changed and run.status == "finished" and run.code_has_changed else []
    if changed and (run.status == "finished" or (folder / CHECKPOINT).exists()):
        changes = "".join(f"\n  {_change(name, run.key.get(name), plan.key.get(name))}" for name in changed)
        raise PairspaceError(
            f"{folder} holds another run:{changes}\nChoose another --out, or pass --overwrite to replace it."
        )
    if run.status == "finished":
        run.warn_of_changed_code()
        run.head()  # fails if the weights are damaged
        log.info(f"{folder} already holds this run: nothing to train.")
    return run.status != "finished"


def _change(name: str, old: Any, new: Any) -> str:
    if name == "code":
        return "the code of its head has changed since"
    if name == "source":
        return "its photos, labels or backbone differ"
    return f"{name} differs" if name in FILE_SETTINGS else f"{name}: {show_setting(old)} there, {show_setting(new)} now"
