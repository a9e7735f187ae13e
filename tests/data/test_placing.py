"""Stratified splits, and splits that grow."""

import csv
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from pairspace.data import split_dataset, stratified_split
from pairspace.data.placing import extend_split
from tests.cases.small_set import rows_of, without, write_table
from tests.helpers import cli, toy_data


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
    for flag in ("--anew", "--stratified", "--seed=1"):
        assert "now in another split" in split("all.csv", flag)[1]
