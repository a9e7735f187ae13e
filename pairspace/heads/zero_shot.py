"""Zero-shot: a pair's score is the photo's similarity to a sentence that names the pair. Nothing is trained."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from pairspace.heads.base import Batch, Head, Task
from pairspace.heads.pairs import PromptHead
from pairspace.options import option
from pairspace.settings import Settings

_SLOT = re.compile(r"\{([^{}]*)\}")
# The sets of slots that a template may have.
_PAIR = frozenset({"state", "object"})
_STATE = frozenset({"state"})
_OBJECT = frozenset({"object"})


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
    learns = False
    needs_training_photos = False
    takes_partial_labels = True

    def __init__(self, task: Task, settings: Settings) -> None:
        super().__init__(task, settings)
        self.templates = by_slots(self.options.templates)
        self.place = nn.Buffer(torch.zeros(()), persistent=False)  # tells the device, as there are no parameters
        self.tables: dict[object, Tensor] = {}
        if _PAIR not in self.templates:
            self.factorises = True

    def memorise(self, examples: Batch) -> None:
        pass

    def take_over(self, trained: Head) -> None:
        pass

    def scorer(self, pairs: Tensor | None = None) -> Callable[[Tensor], Tensor]:
        if pairs is None or len(pairs) == self.task.states * self.task.objects:
            return partial(self.logits, prompts=self._prompts(_PAIR))
        wordings = [self._fill_template(template, _PAIR, pairs.tolist()) for template in self.templates[_PAIR]]
        return partial(self.logits, prompts=self.text.encoder.embed(*wordings, device=self.place.device))

    def probabilities(self, features: Tensor) -> tuple[Tensor, Tensor]:
        if _PAIR in self.templates:
            return super().probabilities(features)
        state_probs = self.logits(features, self._prompts(_STATE)).softmax(1)
        object_probs = self.logits(features, self._prompts(_OBJECT)).softmax(1)
        return state_probs, object_probs

    def _prompts(self, slots: frozenset[str]) -> Tensor:
        """The embeddings of the prompts: [pairs, states or objects, width]. The encoder stores them, not the run."""
        key = (slots, self.place.device)
        if key not in self.tables:
            wordings = [self._fill_template(template, slots) for template in self.templates[slots]]
            self.tables[key] = self.text.encoder.embed(*wordings, device=self.place.device)
        return self.tables[key]

    def _fill_template(self, template: str, slots: frozenset[str], wanted: Sequence[int] | None = None) -> list[str]:
        """The template's sentence for each pair, state or object, as its slots decide, or for the `wanted` ones."""
        states = self.text.states if "state" in slots else [""]
        objects = self.text.objects if "object" in slots else [""]
        parts = _SLOT.split(template)  # every second part is a slot
        sentences = []
        for place in range(len(states) * len(objects)) if wanted is None else wanted:
            state, object_ = divmod(place, len(objects))
            words = {"state": states[state], "object": objects[object_]}
            sentences.append("".join(words[part] if index % 2 else part for index, part in enumerate(parts)))
        return sentences


def by_slots(templates: str) -> dict[frozenset[str], list[str]]:
    """Split templates that are joined by |, and group them by the slots that they have."""
    groups: dict[frozenset[str], list[str]] = {}
    for text in templates.split("|"):
        template = " ".join(text.lower().split())
        if template:
            slots = frozenset(_SLOT.findall(template))
            groups.setdefault(slots, []).append(template)
    return groups
