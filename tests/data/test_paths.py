"""Photos that a table names by ids, URLs or links."""

import os

import pytest

from pairspace import PairspaceError
from tests.data.photo_tables import ROWS, make_photos, read, stored_away, write


@pytest.fixture(autouse=True)
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_photos(tmp_path)


@pytest.mark.parametrize(
    "spell",
    [
        "my photos/é {}".format,
        "my%20photos/%C3%A9%20{}.png".format,
        "/data/local-files/?d=my%20photos/%C3%A9%20{}.png".format,
        "http://localhost:8080/data/local-files/?d=home/ann/my%20photos/%C3%A9%20{}.png".format,
        "/data/local-files/?d=Users%5Cann%5Cmy%20photos%5C%C3%A9%20{}.png".format,
        "s3://bucket/set/my photos/é {}.png".format,
        "https://example.com/my%20photos/%C3%A9%20{}.png?token=a/b".format,
        lambda n: f"file://{os.getcwd()}/my%20photos/%C3%A9%20{n}.png",  # noqa: PTH109
        "~/my photos/é {}.png".format,
    ],
)
def test_a_photo_may_be_named_by_its_id_or_by_a_url(spell, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert read(write([spell(n), *row[1:]] for n, row in enumerate(ROWS))) == ROWS


def test_label_studios_uploads_are_found_under_their_own_names():
    rows = ([f"/data/upload/3/{n:08x}-%C3%A9%20{n}.png", *row[1:]] for n, row in enumerate(ROWS))
    assert read(write(rows), images="my photos") == ROWS


@pytest.mark.parametrize("name", ["50%20.png", "a\\b.png", " a.png", "1.5.png"])
def test_a_name_that_only_looks_escaped_is_taken_as_it_is(name, tmp_path):
    for each in (name, "50 .png"):
        (tmp_path / each).touch()
    assert read(write([[name, "dry", "cup"]]))[0][0] == name


def test_an_id_of_two_photos_names_both(tmp_path):
    for name in ("1.5.jpg", "1.5.png", "1.5.json"):
        (tmp_path / name).touch()
    with pytest.raises(PairspaceError, match=r"could be 1\.5\.jpg or 1\.5\.png,"):
        read(write([["1.5", "dry", "cup"]]))


def test_a_name_that_is_not_utf8_is_named(tmp_path):
    (tmp_path / "p/cup/dry").mkdir(parents=True)
    try:
        (tmp_path / os.fsdecode(b"p/cup/dry/caf\xe9.jpg")).touch()
    except (OSError, UnicodeError):
        pytest.skip("this file system takes no such name")
    with pytest.raises(PairspaceError, match=r"caf\\xe9\.jpg: its name is not UTF-8"):
        read("p", pattern="{object}/{state}")


def test_a_linked_table_finds_its_photos_beside_the_link_or_its_target(tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere/t.csv").symlink_to(tmp_path / write(ROWS))
    assert read("elsewhere/t.csv") == ROWS
    assert read(stored_away(tmp_path / "t.csv")) == ROWS
