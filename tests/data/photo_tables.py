"""A small table of photos, and ways to write and read it."""

import csv
import os

from PIL import Image

from pairspace.data import read_dataset

LABELS = [(state, object_) for state in ("dry", "old", "wet") for object_ in ("cup", "hat", "pot")] * 4
ROWS = [[f"my photos/é {n}.png", *labels] for n, labels in enumerate(LABELS)]


def write(rows, path="t.csv", header=("image", "state", "object")):
    with open(path, "w", newline="", encoding="utf-8") as file:  # noqa: PTH123
        csv.writer(file).writerows([header, *rows])
    return path


def read(path, **layout):
    dataset = read_dataset(path, split=False, **layout)
    states, objects = ((*names, "") for names in (dataset.vocabulary.states, dataset.vocabulary.objects))
    photos = [os.path.relpath(dataset.root / image) for image in dataset.images]
    return [[photo, states[s], objects[o]] for photo, s, o in zip(photos, dataset.states, dataset.objects, strict=True)]


def with_state(cell):
    return [ROWS[0], [ROWS[1][0], cell, ROWS[1][2]], *ROWS[2:]]


def stored_away(path):
    """As DVC, git-annex and model hubs keep a file: under its hash, with a link in its place."""
    (store := path.parent / "store").mkdir(exist_ok=True)
    path.symlink_to(path.rename(store / f"{len(list(store.iterdir())):08x}"))
    return path


def make_photos(root):
    (root / "my photos").mkdir()
    for number, row in enumerate(ROWS):
        Image.new("L", (2, 2), number).save(root / row[0])
