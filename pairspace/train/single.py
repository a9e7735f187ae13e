"""Training one head."""

import logging
from pathlib import Path
from typing import Any

from pairspace.errors import PairspaceError
from pairspace.features import Cache, open_cache
from pairspace.files import PathLike, require_ours, sole_writer
from pairspace.settings import read_config, show_setting
from pairspace.train.examples import require_trainable
from pairspace.train.loop import fit
from pairspace.train.plan import Plan, Planner, run_key
from pairspace.train.run import MANIFEST, Run, open_run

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
    """Train a head into the folder `out`, keeping the epoch with the best validation AUC.

    `settings` are fields of `Settings`; they beat the TOML file `config`, which beats the recipe.
    The same call resumes an unfinished run, and leaves a finished one as it is.
    """
    cache, folder = open_cache(cache), Path(out)
    from_file, grid = read_config(config)
    if grid:
        raise PairspaceError(f"{config} has a [grid] of many runs. Use `pairspace sweep` for it.")
    plan = Planner(cache, recipe).plan(from_file | settings)
    require_trainable(cache.dataset)
    require_ours(folder, MANIFEST, "run")
    with sole_writer(folder):
        if overwrite or needs_training(folder, plan):
            fit({folder: plan}, device, cuda_graph, resume=not overwrite)
    return open_run(folder)


def needs_training(folder: Path, plan: Plan) -> bool:
    """Whether the folder lacks this plan's finished run. Another finished run there is an error."""
    if not (folder / MANIFEST).exists():
        return True
    run, key = Run(folder), run_key(plan.settings, plan.inputs())
    if run.key == key and run.status == "finished":
        run.head()
        log.info(f"{folder} already holds this run: nothing to train.")
        return False
    if run.key != key and run.status == "finished":
        changes = "".join(
            f"\n  {name}: "
            + (
                "other contents"
                if name in plan.inputs()
                else f"{show_setting(run.key[name])} there, {show_setting(value)} now"
            )
            for name, value in key.items()
            if run.key.get(name) != value
        )
        raise PairspaceError(
            f"{folder} holds another run:{changes}\nChoose another --out, or pass --overwrite to replace it."
        )
    return True
