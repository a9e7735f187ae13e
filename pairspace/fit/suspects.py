"""`check --labels`: the photos whose labels cross-validation doubts."""

from dataclasses import replace
from typing import Any

import numpy as np

from pairspace.errors import PairspaceError
from pairspace.features import open_cache
from pairspace.features.cache import Data, is_cache
from pairspace.fit.cross_validation import (
    cross_validate,
    folds_to_try,
    specimen_groups,
)
from pairspace.fit.examples import Examples
from pairspace.fit.feature_choice import candidates_of, choose_features, sample_of
from pairspace.report import Check, check
from pairspace.report.accuracy import suspects_table
from pairspace.runs.accuracy import suspects_of
from pairspace.settings import parse_setting

_SHOWN_SUSPECTS = 40


def check_labels(cache: Data, *, seed: int = 0, **options: Any) -> Check:
    """As `check`, with the `suspects` of every split: photos whose likeliest label is not their own."""
    if not is_cache(cache):
        raise PairspaceError(
            "Labels are checked against features, so --labels needs a cache. Run `pairspace fit`, whose report shows "
            "the suspects and whose RUN/cache is one, or `pairspace extract`."
        )
    opened = open_cache(cache)  # type: ignore[arg-type]
    result = check(opened, **options)
    rows = np.arange(len(opened.dataset))
    seed = parse_setting("seed", seed)
    chosen, _ = choose_features(opened, sample_of(opened.dataset, rows, seed), candidates_of(opened), seed)
    examples, _ = Examples.load(opened, rows, chosen)
    groups = specimen_groups(opened, rows)
    validation = cross_validate(examples, rows, groups, folds_to_try(examples, groups, seed, every_photo=True), seed)
    suspects = suspects_of(validation.chosen.answers, opened.dataset)
    if not suspects:
        return replace(result, suspects=[], notes=[*result.notes, "Every photo's label is its likeliest one."])
    return replace(result, suspects=suspects, tables=[*result.tables, suspects_table(suspects, _SHOWN_SUSPECTS)])
