import csv
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from pairspace import PairspaceError
from pairspace.data import split_dataset, stratified_split
from pairspace.data.labels import Entry, assemble
from pairspace.data.stratified import extend_split
from tests.cases.small_set import rows_of, without, write_table
from tests.helpers import cli, toy_data


def listing(labels, groups=None):
    entries = [Entry("", f"{n}.jpg", s, o, "", groups[n] if groups else "") for n, (s, o) in enumerate(labels)]
    return assemble(Path("nowhere"), entries)


def test_random_data_sets_get_a_sound_split():
    for seed in range(40):
        rng = np.random.default_rng(seed)
        shape, count = rng.integers(3, 7, 2), int(rng.integers(250, 500))
        labels = [(f"s{rng.integers(shape[0])}", f"o{rng.integers(shape[1])}") for _ in range(count)]
        # No groups, groups within a pair, or a few specimens that are photographed in several states.
        groups = [
            None,
            [f"{label}{rng.integers(4)}" for label in labels],
            [f"{o}{rng.integers(60)}" for _, o in labels],
        ][seed % 3]
        dataset = split_dataset(listing(labels, groups), seed)
        states, objects = dataset.labels("train")
        assert (len(set(states)), len(set(objects))) == dataset.vocabulary.shape
        assert set(dataset.true_pairs("train")) == set(np.flatnonzero(dataset.seen))
        for split in ("val", "test"):
            assert set(dataset.seen.take(dataset.true_pairs(split))) == {True, False}
        if groups:
            assert len(set(zip(groups, dataset.splits, strict=True))) == len(set(groups))
        else:
            assert not (dataset.pairs[1] & dataset.pairs[2] & ~dataset.seen).any()
            assert (~dataset.seen & dataset.pairs.any(axis=0)).sum() == round(0.3 * dataset.pairs.any(axis=0).sum())
        assert split_dataset(dataset, seed).digest() == dataset.digest() != split_dataset(dataset, seed + 1).digest()


def test_partly_labelled_photos_stay_in_training_and_one_spare_pair_is_shared(caplog):
    dataset = split_dataset(listing([("wet", "dog"), ("wet", "cat"), ("dry", "dog")] * 10))
    assert "validation and test have to share" in caplog.text
    assert dataset.vocabulary.pair_name(*np.flatnonzero(dataset.pairs[2] & ~dataset.seen)) == "wet dog"
    dataset = split_dataset(listing([(s, o) for s in ("a", "b", "c", "") for o in "xyz"] * 6))
    assert not dataset.splits[dataset.states < 0].any()


@pytest.mark.parametrize(
    ("labels", "groups", "message"),
    [
        ([("wet", "dog"), ("dry", "cat")] * 9, None, r"only pair of its state or of its object \(wet, dry"),
        ([(s, o) for s in "ab" for o in "xy"] * 2, ["one"] * 8, "Use smaller groups"),
        ([(s, o) for s in "abc" for o in "xyz"], None, "too few for 9 pairs"),
    ],
)
def test_an_impossible_split_says_why(labels, groups, message):
    with pytest.raises(PairspaceError, match=message):
        split_dataset(listing(labels, groups))


def whole(seed, grouped):
    dataset, rng = toy_data("abcde", "wxyz", images=400, seed=seed)[0], np.random.default_rng(100 + seed)
    groups = tuple(f"{s} {o} {rng.integers(6)}" for s, o in zip(dataset.states, dataset.objects, strict=True))
    return replace(dataset, groups=groups if grouped else None)


def divided(dataset):
    return len(set(zip(dataset.groups, dataset.splits, strict=True))) - len(set(dataset.groups))


@pytest.mark.parametrize("seed", range(10))
def test_a_stratified_split_gives_each_pair_its_shares(seed):
    result = stratified_split(whole(seed, False), seed, 0.4)
    counts = np.stack([np.bincount(result.true_pairs(split), minlength=20) for split in ("train", "val", "test")])
    assert (
        np.abs(counts - np.outer([0.6, 0.2, 0.2], counts.sum(0))).max() < 1 and not (result.pairs & ~result.seen).any()
    )
    grouped = stratified_split(whole(seed, True), seed)
    assert (
        not divided(grouped) and not (grouped.pairs & ~grouped.seen).any() and 0.6 < np.mean(grouped.splits == 0) < 0.8
    )


@pytest.mark.parametrize("seed", range(10))
def test_new_photos_move_no_old_one_divide_no_group_and_leave_unseen_pairs_unseen(seed):
    dataset = whole(seed, seed % 2)
    rows = np.sort(np.random.default_rng(seed).permutation(400)[:250])
    old, splits = split_dataset(dataset.subset(rows), seed), np.full(400, -1)
    splits[rows] = old.splits
    result, unseen = extend_split(dataset, splits, seed), old.pairs.any(axis=0) & ~old.seen
    assert (result.splits[rows] == old.splits).all() and (result.pairs[:, unseen] == old.pairs[:, unseen]).all()
    assert not (result.groups and divided(result)) and set(np.delete(result.splits, rows)) == {0, 1, 2}


def test_the_command_keeps_an_earlier_split_wherever_it_is(tmp_path, monkeypatch):
    def split(*arguments, out="s.csv"):
        printed = cli("split", *arguments, "--out", out, "--overwrite").stderr
        return {row["image"]: row["split"] for row in csv.DictReader(Path(out).read_text().splitlines())}, printed

    monkeypatch.chdir(tmp_path)
    rows = without("split", rows_of(2))
    write_table("few.csv", rows[::2])
    write_table("all.csv", rows)
    old, _ = split("few.csv", "--seed", 3)
    write_table("grown.csv", [row | {"split": old.get(row["image"], "")} for row in rows])
    assert "pairspace split" in cli("check", "grown.csv", fails=True).stderr
    grown = (
        split("all.csv", "--keep", "s.csv", out="a.csv")[0],
        split("grown.csv", out="b.csv")[0],
        split("all.csv", "--seed", 3)[0],
    )
    assert all(old.items() < each.items() for each in grown) and split("all.csv")[0] == grown[2]
    assert split("all.csv", "--stratified")[0] == split("all.csv", "--seed=1")[0] == grown[2]
    assert "now in another split" in split("all.csv", "--anew")[1]
