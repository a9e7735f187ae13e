"""Which spellings are one label, which are two, and which are asked about."""

from pathlib import Path

import pytest

from pairspace import PairspaceError
from pairspace.data.labels import Entry, assemble


def states(photos):
    labels = [label for label, count in photos.items() for _ in range(count)]
    entries = [Entry(f"row {row}", f"{row}.png", label, "cup") for row, label in enumerate(labels, 1)]
    return assemble(Path(), entries).vocabulary.states


@pytest.mark.parametrize(
    ("photos", "names"),
    [
        ({"1": 5, "1.0": 9, "2.00": 9, "2": 9, "3.0": 4}, ("1", "2", "3.0")),
        ({"dark red": 9, "Dark Red": 8, "DARK RED": 8}, ("dark red",)),
        ({"5 mm": 20, "5 MM": 1, "5mm": 2}, ("5 mm",)),
    ],
)
def test_spellings_that_are_one_label(photos, names):
    assert states(photos) == names


@pytest.mark.parametrize(
    "photos",
    [
        {"black": 50, "black/white": 20, "white": 50},
        {"shirts": 500, "skirts": 20},
        {"cat": 50, "hat": 1},
        {"grade A": 50, "grade B": 1},
        {"model-10": 50, "model-11": 1},
        {"peeled": 50, "unpeeled": 1},
        {"horse": 50, "house": 1} | {f"rare {number}": 1 for number in range(10, 50)},
    ],
)
def test_labels_that_are_only_alike(photos):
    assert states(photos) == tuple(sorted(photos))


@pytest.mark.parametrize("pair", [("5 mM", "5 mm"), ("1 1/2 in", "11/2 in"), ("mPa", "MPa"), ("1.1", "1.10")])
def test_common_spellings_that_may_differ_in_meaning_are_an_error(pair):
    with pytest.raises(PairspaceError, match="may be another spelling of"):
        states(dict.fromkeys(pair, 10))


@pytest.mark.parametrize("typo", ["haerts", "hearst", "hearrts", "heats", "heerts", "Hearts.", "rde"])
def test_a_rare_typo_is_an_error(typo):
    with pytest.raises(PairspaceError, match=f"row 41: the state '{typo}' is rare, and looks like a typo of"):
        states({"hearts": 20, "red": 20, typo: 1})


def test_a_common_list_is_an_error_too():
    with pytest.raises(PairspaceError, match="'hearts;clubs' has several labels"):
        states({"hearts": 20, "clubs": 20, "hearts;clubs": 20})
