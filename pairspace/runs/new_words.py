"""A run that can also name states and objects of which it had no photos."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F

from pairspace.data.dataset import Vocabulary
from pairspace.data.readers.text import tidy
from pairspace.errors import PairspaceError
from pairspace.heads import Head
from pairspace.runs.run import Run, build_head
from pairspace.words.names import plain_words

Names = str | Sequence[str]


class WiderRun(Run):
    """The new names come last. Their pairs are unseen, and the run's mask keeps them."""

    def __init__(self, run: Run, states: Names, objects: Names) -> None:
        super().__init__(run.path)
        if not (text := run._text) or "vectors" in run._pairs:
            raise PairspaceError(
                f"The head {run.settings.head} cannot name what it had no photos of. "
                "Train --head zero-shot or --head csp, on a cache from CLIP or SigLIP."
            )
        self.trained, old = run.head(), run.vocabulary
        states, objects = _new(states, old.states, text.states), _new(objects, old.objects, text.objects)
        self.vocabulary = Vocabulary((*old.states, *states), (*old.objects, *objects))
        self._text = text._replace(
            states=(*text.states, *map(plain_words, states)), objects=(*text.objects, *map(plain_words, objects))
        )
        self._pairs = {
            name: F.pad(table, (0, len(objects), 0, len(states)), value=torch.nan if table.is_floating_point() else 0)
            for name, table in run._pairs.items()
        }

    def head(self) -> Head:
        head = build_head(self._task(), self.settings).eval()
        head.take_over(self.trained)
        return head


def _new(given: Names, names: Sequence[str], words: Sequence[str]) -> list[str]:
    known = {plain_words(name): name for name in names} | dict(zip(words, names, strict=True))
    new = [*map(tidy, [given] if isinstance(given, str) else given)]
    for name in new:
        if not name or plain_words(name) in known:
            fault = f"is already there, as {known[plain_words(name)]!r}" if name else "is empty"
            raise PairspaceError(f"The new name {name!r} {fault}. Leave it out.")
        known[plain_words(name)] = name
    return new
