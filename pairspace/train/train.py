"""Training one head on a cache."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from pairspace.features import Cache, open_cache
from pairspace.runs import Run, open_run
from pairspace.runs.folder import stored_run
from pairspace.runs.writer import RunWriter
from pairspace.runtime.hardware import choose_device, memory_limit
from pairspace.runtime.progress import progress
from pairspace.storage.files import PathLike, local_path
from pairspace.train.batches import load_features
from pairspace.train.config import given_settings, recorded_recipe, recorded_run, warn_of_other_inputs
from pairspace.train.extension import last_checkpoint
from pairspace.train.learner import Epoch, Learner
from pairspace.train.loop import Training
from pairspace.train.plan import Planner


def train(
    cache: PathLike | Cache,
    out: PathLike,
    *,
    recipe: str | None = None,
    config: PathLike | None = None,
    device: str = "auto",
    cuda_graph: bool = True,
    overwrite: bool = False,
    extend: bool = False,
    tensorboard: bool = False,
    callback: Callable[[Epoch], object] | None = None,
    **settings: Any,
) -> Run:
    """Train a head into the folder `out`, keeping the epoch with the best validation AUC (HM with partial labels).

    `settings` are fields of `Settings` and the head's own options. They beat the file `config`, which beats the recipe.
    Unless a `recipe` is given, it is the one that the cache was extracted by.
    The same call resumes an unfinished run, and leaves a finished one as it is. `callback` is given each `Epoch`.
    A run's run.json, as `config` or in place of `cache`, trains that run again.
    With `extend`, the finished run in `out` goes on to the `epochs` that are now given.
    """
    if earlier := recorded_run(cache):
        config = config or str(cache)
        cache = earlier.cache()
    cache = open_cache(cache)
    place = choose_device(device)
    planner = Planner(cache, recipe or recorded_recipe(config), memory_limit(place))
    plan = planner.plan(given_settings(config, settings))
    warn_of_other_inputs(config, plan.inputs)
    repeated = recorded_run(config)
    if repeated and not recipe and repeated.record.cache.identity == cache.identity:
        plan = replace(plan, exact=repeated.record.exact)  # so that the same epoch is chosen
    shorter = stored_run(local_path(out)) if extend else None
    extends = bool(shorter and shorter.status == "finished" and Run(out).key != plan.key)
    with RunWriter(out, overwrite or extends, [cache.path], tensorboard) as run:
        last = last_checkpoint(run.path, plan) if extends else None
        if not run.holds(plan.key):
            learner = Learner(plan, run, place, callback, keeps_last=True, last=last)
            features = load_features(cache, plan, place)
            with progress("Training", plan.settings.epochs, "epoch") as bar:
                Training([learner], features, bar, cuda_graph).run()
    return open_run(run.path)
