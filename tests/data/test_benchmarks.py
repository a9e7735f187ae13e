import logging

import pytest
import torch

from pairspace import PairspaceError
from pairspace.data import read_dataset
from pairspace.data.benchmarks import METADATA, PAIR_LISTS, read_pair_lists, write_standard


def row(image, state, object_, split):
    return {"image": image, "attr": state, "obj": object_, "set": split}


ROWS = [row("1.jpg", "wet", "dog", "train"), row("2.jpg", "dry", "cat", "train"), row("3.jpg", "wet", "cat", "test")]


@pytest.fixture
def root(tmp_path):
    write_standard(tmp_path, ROWS)
    return tmp_path


def test_names_are_sorted_and_rows_outside_the_benchmark_are_left_out(root, caplog):
    outside = [row("4.jpg", "NA", "cat", "train"), row("5.jpg", "wet", "cat", "NA"), row("6.jpg", "dry", "dog", "val")]
    torch.save(outside + ROWS, root / METADATA)
    dataset = read_dataset(root)
    assert (dataset.vocabulary.states, dataset.vocabulary.objects) == (("dry", "wet"), ("cat", "dog"))
    assert dataset.images == ("1.jpg", "2.jpg", "3.jpg")
    assert (dataset.states.tolist(), dataset.objects.tolist()) == ([1, 0, 1], [1, 0, 0])
    assert dataset.closed_world("test").tolist() == [[True, False], [True, True]]
    assert dataset.closed_world("val").tolist() == dataset.seen.tolist() == [[True, False], [False, True]]
    assert "dry dog" in caplog.text


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_pair_lists_saved_on_windows(root, encoding):
    expected = read_dataset(root).digest()
    (root / PAIR_LISTS[0]).write_bytes("dry\tcat \r\n\r\n wet  dog".encode(encoding))
    assert read_dataset(root).digest() == expected


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (row("../../secret.jpg", "wet", "dog", "train"), "row 4: .* inside images/"),
        (row("4.jpg", "wet", "dog", "dev"), "row 4: set is 'dev'"),
        (row("4.jpg", "wet", "cat", "train"), "row 4: .* would count as unseen"),
        ({"image": "4.jpg"}, "row 4: give image, attr"),
    ],
)
def test_a_bad_row_is_named(root, bad, message):
    torch.save([*ROWS, bad], root / METADATA)
    with pytest.raises(PairspaceError, match=message):
        read_dataset(root)


def test_a_bad_pair_list_is_named(root):
    (root / PAIR_LISTS[1]).write_text("wet cat\nvery wet dog\n")
    with pytest.raises(PairspaceError, match=r"val_pairs.txt, line 2"):
        read_dataset(root)
    (root / PAIR_LISTS[1]).unlink()
    with pytest.raises(PairspaceError, match=r"lacks .*val_pairs.txt"):
        read_dataset(root)


def test_a_benchmarks_rows_marked_na_are_counted(tmp_path, caplog):
    write_standard(tmp_path, [{"image": "a", "attr": attr, "obj": "cup", "set": "train"} for attr in ("dry", "NA")])
    with caplog.at_level(logging.INFO, "pairspace"):
        assert len(read_dataset(tmp_path, split=False)) == 1
    assert "1 rows of" in caplog.text


@pytest.mark.parametrize(
    ("lines", "states", "objects"),
    [
        ("dark red+stop sign\nwet+car", ("dark red", "wet"), ("car", "stop sign")),
        ("dark red+car\nwet+stop sign", ("dark red", "wet"), ("car", "stop sign")),
        ("dark red\tstop sign\nwet + car", ("dark red", "wet"), ("car", "stop sign")),
        ("dark red, stop sign\nwet,car", ("dark red", "wet"), ("car", "stop sign")),
        ("A+ egg\nold c++\nwet a+b", ("A+", "old", "wet"), ("a+b", "c++", "egg")),
    ],
)
def test_pair_lists_may_join_names_in_other_ways(tmp_path, lines, states, objects):
    (tmp_path / "pairs.txt").write_text(lines)
    vocabulary, _ = read_pair_lists([tmp_path / "pairs.txt"])
    assert (vocabulary.states, vocabulary.objects) == (states, objects)


def test_folders_may_have_spaces_for_the_metadatas_underscores(tmp_path):
    write_standard(
        tmp_path, [row("wet_dog/a_1.jpg", "wet", "dog", "train"), row("dry_cat/1.jpg", "dry", "cat", "test")]
    )
    for name in ("wet dog", "dry cat", "dry_cat"):
        (tmp_path / "images" / name).mkdir(parents=True)
    assert read_dataset(tmp_path).images == ("wet dog/a_1.jpg", "dry_cat/1.jpg")
