"""Looking for labelling mistakes in a cache."""

from dataclasses import replace
from typing import Any

import numpy as np

from pairspace.errors import PairspaceError
from pairspace.features import open_cache
from pairspace.features.inspection import Data, is_cache
from pairspace.fit.checkpoint import Checkpoint
from pairspace.fit.examples import Examples, readable_layers
from pairspace.fit.validation import cross_validate
from pairspace.report import Check, check
from pairspace.report.suspects import suspects_of, suspects_table
from pairspace.settings import parse_setting

_SHOWN = 40


def check_labels(cache: Data, *, seed: int = 0, **options: Any) -> Check:
    """As `check`, with the `suspects` of every split: photos whose likeliest label is not their own."""
    if not is_cache(cache):
        raise PairspaceError(
            "Labels are checked against features, so --labels needs a cache. Run `pairspace fit`, whose report shows "
            "the suspects and whose RUN/cache is one, or `pairspace extract`."
        )
    opened = open_cache(cache)  # type: ignore[arg-type]
    result, rows = check(opened, **options), np.arange(len(opened.dataset))
    examples, _ = Examples.load(opened, readable_layers(opened), rows)
    found = cross_validate(opened, rows, examples, parse_setting("seed", seed), Checkpoint(), new_pairs=False)
    if not (suspects := suspects_of(found.chosen.answers, opened.dataset)):
        return replace(result, suspects=[], notes=[*result.notes, "Every photo's label is its likeliest one."])
    return replace(result, suspects=suspects, tables=[*result.tables, suspects_table(suspects, _SHOWN)])
