"""Zero-shot: a pair's score is the likeness of the photo to a sentence that names the pair. Nothing is trained."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from pairspace.heads.base import Batch, Head, Task
from pairspace.heads.prompts import PromptHead
from pairspace.options import option
from pairspace.settings import Settings

_SLOT = re.compile(r"\{([^{}]*)\}")
_PAIR, _STATE, _OBJECT = frozenset({"state", "object"}), frozenset({"state"}), frozenset({"object"})


class ZeroShot(PromptHead):
    @dataclass(frozen=True)
    class Options:
        templates: str = option(
            "a photo of {state} {object}",
            "Sentences, joined by |. Each names both {state} and {object}, or each names one of them.",
        )

        def __post_init__(self) -> None:
            for slot in sorted(frozenset().union(*by_slots(self.templates)) - _PAIR):
                raise ValueError(f"the templates have a slot {{{slot}}}. The slots are {{state}} and {{object}}.")
            if by_slots(self.templates).keys() not in ({_PAIR}, {_STATE, _OBJECT}):
                raise ValueError(
                    f"the templates are {self.templates!r}. Put both {{state}} and {{object}} in each, "
                    "or give some with {state} alone and some with {object} alone, joined by |."
                )

    title = "Zero-shot"
    fixed: ClassVar[dict[str, Any]] = PromptHead.fixed | {"epochs": 1}
    learns = needs_training_photos = False
    takes_partial_labels = True

    def __init__(self, task: Task, settings: Settings) -> None:
        super().__init__(task, settings)
        self.templates, self.place = by_slots(self.options.templates), nn.Buffer(torch.zeros(()), persistent=False)
        self.tables: dict[object, Tensor] = {}
        self.factorises = self.factorises or _PAIR not in self.templates

    def memorise(self, examples: Batch) -> None:
        pass

    def take_over(self, trained: Head) -> None:
        pass

    def scorer(self) -> Callable[[Tensor], Tensor]:
        return partial(self.logits, prompts=self._prompts(_PAIR))

    def probabilities(self, features: Tensor) -> tuple[Tensor, Tensor]:
        if _PAIR in self.templates:
            return super().probabilities(features)
        states, objects = (self.logits(features, self._prompts(slots)).softmax(1) for slots in (_STATE, _OBJECT))
        return states, objects

    def _prompts(self, slots: frozenset[str]) -> Tensor:
        """[pairs, states or objects, width]. The encoder keeps them, so that a run need not."""
        if (key := (slots, self.place.device)) not in self.tables:
            states = self.text.states if "state" in slots else [""]
            objects = self.text.objects if "object" in slots else [""]
            wordings = (
                [_filled(parts, state=state, object=object_) for state in states for object_ in objects]
                for parts in map(_SLOT.split, self.templates[slots])
            )
            self.tables[key] = self.text.encoder.embed(*wordings, device=self.place.device)
        return self.tables[key]


def by_slots(templates: str) -> dict[frozenset[str], list[str]]:
    """The templates that have each set of slots."""
    found: dict[frozenset[str], list[str]] = {}
    for template in filter(None, (" ".join(each.lower().split()) for each in templates.split("|"))):
        found.setdefault(frozenset(_SLOT.findall(template)), []).append(template)
    return found


def _filled(parts: list[str], **words: str) -> str:
    """Every second of a template's parts is a slot."""
    return "".join(words[part] if place % 2 else part for place, part in enumerate(parts))
