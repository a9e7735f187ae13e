"""Three states × four objects, with `dry cup` all in validation and `wet hat` all in test. All synthetic."""

import csv
import itertools

import numpy as np
from PIL import Image

from tests.helpers import cli

STATES, OBJECTS = ("dry", "old", "wet"), ("cup", "hat", "pot", "rug")
QUICK = ("--epochs", 2, "--widths", 8, "--precision", "float32")


def rows_of(times=1):
    rows = []
    for state, object_ in itertools.product(STATES, OBJECTS):
        whole = {("dry", "cup"): ["val"] * 8, ("wet", "hat"): ["test"] * 8}
        for split in whole.get((state, object_), ["train"] * 4 + ["val"] * 2 + ["test"] * 2) * times:
            rows.append({"image": f"{len(rows)}.png", "state": state, "object": object_, "split": split})
    return rows


def without(column, rows):
    return [{name: cell for name, cell in row.items() if name != column} for row in rows]


def write_table(path, rows):
    with open(path, "w", newline="") as file:  # noqa: PTH123
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)


def features_of(rows):
    features = np.random.default_rng(0).normal(0, 0.3, (len(rows), 16)).astype(np.float32)
    for own, row in zip(features, rows, strict=True):
        own[[STATES.index(row["state"]), 3 + OBJECTS.index(row["object"])]] += 1
    return features


def write_photos(rows):
    for row in rows:
        rng = np.random.default_rng(list(row["image"].encode()))
        Image.fromarray(rng.integers(256, size=(32, 32, 3), dtype=np.uint8)).save(row["image"])


def imported(rows, out="c.zarr", features=None):
    write_table("t.csv", rows)
    np.save("f.npy", features_of(rows) if features is None else features)
    cli("import", "f.npy", "t.csv", "--out", out)


def words(text):
    return " ".join(text.split())
