"""The conditions that are shown side by side."""

from collections.abc import Sequence
from typing import TypeVar

WORLDS = ("open", "closed")
BOTH = "both"

T = TypeVar("T")


def world_variants(mask: T | None, worlds: Sequence[str] = WORLDS) -> list[tuple[str, str, T | None]]:
    """(name, world, mask) for each world: under the mask, and then without it."""
    masks: dict[str, T | None] = {"": mask, "_unmasked": None} if mask else {"": None}
    return [(world + suffix, world, each) for world in worlds for suffix, each in masks.items()]
