import pytest

from pairspace.data import read_dataset
from tests.data.photo_tables import ROWS, make_photos, read, with_state, write
from tests.helpers import cli


@pytest.fixture(autouse=True)
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_photos(tmp_path)


def test_split_writes_only_paths_that_exist(tmp_path):
    write([[f"é {n}", state or "NA", object_] for n, (_, state, object_) in enumerate(with_state(""))])
    assert (
        "36 of the 36 photos are not in"
        in cli("split", "t.csv", "--missing", "NA", "--out", "new/s.csv", fails=True).stderr
    )
    cli("split", "t.csv", "--images", "my photos", "--missing", "NA", "--out", "new/s.csv")
    assert read("new/s.csv") == with_state("")
    (tmp_path / ROWS[0][0]).unlink()
    assert "1 of the 36" in cli("split", "new/s.csv", "--out", "s.csv", fails=True).stderr
    assert not (tmp_path / "s.csv").exists()
    cli("split", "t.csv", "--no-photos", "--missing", "NA", "--out", "s.csv")
    assert [row[0] for row in read("s.csv")] == [f"é {n}" for n in range(36)]


def test_split_refuses_ids_whose_photos_lie_elsewhere(tmp_path):
    (tmp_path / "labels").mkdir()
    table = write(([f"é {n}", *row[1:]] for n, row in enumerate(ROWS)), "labels/t.csv")
    for out in ("s.csv", "labels/s.csv"):
        assert "pass --no-photos" in cli("split", table, "--out", out, fails=True).stderr
        assert not (tmp_path / out).exists()


def test_split_repeats_the_names_of_features_but_makes_no_path_of_them(tmp_path):
    (tmp_path / "labels").mkdir()
    table = write(([f"{n}.png", *row[1:]] for n, row in enumerate(ROWS)), "labels/t.csv")
    cli("split", table, "--out", "s.csv", fails=True)
    assert "only names" in cli("split", table, "--out", "labels/s.csv").stderr
    assert read_dataset("labels/s.csv").images == tuple(f"{n}.png" for n in range(36))


def test_labels_that_look_like_lists_or_gaps_read_back_the_same(tmp_path):
    states = ("None", "['x']", "{a, b}")
    for row, (image, _, object_) in enumerate(ROWS):
        (folder := tmp_path / "p" / object_ / states[row // 3 % 3]).mkdir(parents=True, exist_ok=True)
        (tmp_path / image).rename(folder / f"{row}.png")
    cli("split", "p", "--pattern", "{object}/{state}", "--out", "s.csv")
    assert read("s.csv") == read("p", pattern="{object}/{state}")
