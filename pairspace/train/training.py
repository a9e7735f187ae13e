"""Training one head."""

import logging
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from pairspace.errors import PairspaceError
from pairspace.features import Cache, open_cache
from pairspace.heads import find_head
from pairspace.runs.folder import CHECKPOINT, MANIFEST
from pairspace.runs.released import released_heads
from pairspace.runs.replacing import require_run_folder
from pairspace.runs.run import Run, open_run
from pairspace.runtime.hardware import choose_device, memory_limit
from pairspace.settings import FILE_SETTINGS, show_setting
from pairspace.storage.files import PathLike, local_path, sole_writer
from pairspace.train.config import given_settings, recorded_run, warn_of_other_inputs
from pairspace.train.loop import Manner, train_plans
from pairspace.train.plan import Plan, Planner
from pairspace.train.recipes import has_own_epochs
from pairspace.train.recording import Epoch, Watch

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
    tensorboard: bool = False,
    callback: Callable[[Epoch], object] | None = None,
    **settings: Any,
) -> Run:
    """Train a head into the folder `out`, keeping the epoch with the best validation AUC (HM with partial labels).

    `settings` are fields of `Settings` and the head's own options. They beat the file `config`, which beats the recipe.
    The same call resumes an unfinished run, and leaves a finished one as it is. `callback` is given each `Epoch`.
    A run's run.json, as `config` or in place of `cache`, trains that run again.
    """
    if again := recorded_run(cache):
        config, cache = config or str(cache), again.cache()
    cache, folder, manner = (
        open_cache(cache),
        local_path(out),
        Manner(device, cuda_graph, Watch(tensorboard, callback).checked()),
    )
    given = _older_epochs(folder, overwrite) | given_settings(config, settings)
    released = released_heads([] if overwrite else [folder])
    plan = Planner(cache, recipe, memory=memory_limit(choose_device(device)), released=released).plan(given)
    warn_of_other_inputs(config, plan)
    require_run_folder(folder, overwrite, [cache.path])
    with sole_writer(folder):
        if needs_training(folder, plan, overwrite):
            train_plans(cache, {folder: plan}, manner)
    return open_run(folder)


def needs_training(folder: Path, plan: Plan, overwrite: bool) -> bool:
    """Whether the folder lacks this plan's finished run. Other work that is stored there is an error."""
    if overwrite or not (folder / MANIFEST).exists():
        with suppress(PairspaceError):
            if (run := Run(folder)).key == plan.key and run.code_has_changed:
                (folder / CHECKPOINT).unlink(missing_ok=True)  # any other checkpoint of this plan is resumed
        return True
    run = Run(folder)
    changed = [name for name in plan.key | run.key if run.key.get(name) != plan.key.get(name)]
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


def _older_epochs(folder: Path, overwrite: bool) -> dict[str, int]:
    """The first release raised a head's own epochs on small data. The command that made such a run still finds it."""
    with suppress(PairspaceError):
        if (
            not overwrite
            and "head_code" not in (run := Run(folder)).record
            and has_own_epochs(find_head(run.settings.head))
        ):
            return {"epochs": run.settings.epochs}
    return {}


def _change(name: str, old: Any, new: Any) -> str:
    if name == "code":
        return "the code of its head has changed since"
    if name == "source":
        return "its photos, labels or backbone differ"
    return f"{name} differs" if name in FILE_SETTINGS else f"{name}: {show_setting(old)} there, {show_setting(new)} now"
