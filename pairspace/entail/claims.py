"""Labelled claims about photos, from a table or from the authors' annotation file."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from pairspace.data.dataset import SPLITS
from pairspace.data.labels import parse_split
from pairspace.data.paths import locate_photos
from pairspace.data.readers import PHOTO_COLUMNS
from pairspace.data.tables import read_table
from pairspace.data.text import name_key, parse_json, read_text
from pairspace.entail.elements import Elements, amr_elements, named_elements, pair_elements
from pairspace.errors import PairspaceError, located, some
from pairspace.storage.files import PathLike
from pairspace.storage.inputs import as_given

LABELS = ("entailed", "neutral", "contradicted")
ENTAILED, NEUTRAL, CONTRADICTED, UNLABELLED = range(4)  # in rising order of falseness; the last is the opt-out
_SPELLINGS = {
    name: label
    for label, names in enumerate(("entailed entailment e 0", "neutral n 1", "contradicted contradiction c 2", "3"))
    for name in names.split()
}
_COLUMNS: dict[str, Sequence[str]] = {
    **{name: PHOTO_COLUMNS[name] for name in ("image", "state", "object", "split")},
    "label": ("label", "gold_label"),
    "amr": ("amr", "graph"),
    "elements": ("elements", "element_labels"),
}


class Claim(NamedTuple):
    """A statement about a photo, with its label and its elements."""

    image: str
    split: str
    label: int  # an index into LABELS
    elements: Elements
    truths: tuple[int, ...]  # each element's label, or UNLABELLED. Training never reads them.


def read_claims(file: PathLike, images: PathLike | None = None) -> list[Claim]:
    """Read a table of claims, or the authors' annotation file.

    Photos' paths start from `images`, or else from the file's folder, and come back absolute.
    """
    path = Path(file)
    is_annotations = ".json" in map(str.lower, path.suffixes) and re.match(r'\s*\{\s*"[^"]*"\s*:\s*\{', read_text(path))
    claims = list(_annotations(path) if is_annotations else _rows(path))
    if not claims:
        raise PairspaceError(f"{path} has no claims. Add a row for each.")
    root = Path(images or path.parent).resolve()
    names = list(dict.fromkeys(claim.image for claim in claims))
    first: dict[Path, Path] = {}  # links to one file are one photo, under the first name given
    photos = [first.setdefault((root / name).resolve(), as_given(root / name)) for name in locate_photos(root, names)]
    found = dict(zip(names, map(str, photos), strict=True))
    return [claim._replace(image=found[claim.image]) for claim in claims]


@lru_cache(maxsize=1 << 16)
def claim_elements(amr: str | None, state: str | None, object_: str | None) -> Elements:
    """The elements of a claim that is given in either way."""
    if amr and not state and not object_:
        return amr_elements(amr)
    if state and object_ and not amr:
        return pair_elements(state, object_)
    raise PairspaceError("Give a claim either as an amr, or as a state and an object.")


def _rows(path: Path) -> Iterator[Claim]:
    table = read_table(path, _COLUMNS, ("image", "label", "split"), long=("amr", "elements"), missing=None)
    for number, cells in zip(table.index, table.to_dict("records"), strict=True):
        with located(f"{path}, row {number}"):
            if not cells["image"]:
                raise PairspaceError("It names no image. Fill that in, or delete the row.")
            elements = claim_elements(*map(cells.get, ("amr", "state", "object")))
            truths = _truths(elements, _json_object(cells["elements"]) if cells.get("elements") else {})
            split = SPLITS[parse_split(cells["split"], "It")]
            yield Claim(cells["image"], split, _label(cells["label"], LABELS), elements, truths)


def _annotations(path: Path) -> Iterator[Claim]:
    for key, labels in parse_json(read_text(path), str(path)).items():
        with located(f"{path}, claim {key}"):
            if not isinstance(labels, dict) or "hyp" not in labels or len(labels) < 2:
                raise PairspaceError("It needs a label under `hyp`, and one for each element. Add them.")
            label = _label(labels.pop("hyp"), LABELS)
            elements = named_elements(labels)
            yield Claim(key.partition("#")[0], "test", label, elements, _truths(elements, labels))


def _truths(elements: Elements, labels: Mapping[str, Any]) -> tuple[int, ...]:
    given = {name_key(name): label for name, label in labels.items()}
    names = [name_key(element.name) for element in elements]
    if len(given) < len(labels):
        raise PairspaceError("It labels one element twice, in two spellings. Keep one.")
    if strangers := given.keys() - set(names):
        raise PairspaceError(f"It has no element {min(strangers)!r}. Label these: {some(map(repr, names), 12)}.")
    return tuple(_label(given.get(name, UNLABELLED), (*LABELS, "3 for none")) for name in names)


def _label(value: object, allowed: Sequence[str]) -> int:
    label = _SPELLINGS.get(name_key(str(value)).removesuffix(".0"), len(allowed))
    if label >= len(allowed):
        raise PairspaceError(f"There is no label {value!r}. Give one of: {', '.join(allowed)}.")
    return label


def _json_object(text: str) -> dict[str, Any]:
    if isinstance(parsed := parse_json(text, "Its cell of elements"), dict):
        return parsed
    raise PairspaceError('Its elements are no JSON object. Write them as in {"z1 boy": "entailed"}.')
