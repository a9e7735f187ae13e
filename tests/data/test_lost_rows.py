"""A reader never returns fewer rows than the file holds without saying so."""

import csv
import io
import logging
import tracemalloc
import zipfile

import numpy as np
import openpyxl
import pytest

from pairspace import PairspaceError
from pairspace.data import Vocabulary, read_dataset
from pairspace.data.download.archives import unpack
from pairspace.data.readers.standard import write_standard
from pairspace.entail import read_claims
from pairspace.feasibility import read_feasibility
from pairspace.words.names import plain_vocabulary
from pairspace.words.vector_files import read_vectors

HEADER = ["image", "state", "object", "split", "note"]
ROWS = [[f"{n}.png", ("dry", "wet")[n % 2], ("cup", "hat", "pot")[n % 3], "train", "fine"] for n in range(12)]


@pytest.fixture
def save(tmp_path):
    def save(content, name="t.csv"):
        text = content if isinstance(content, str) else "\n".join(map(",".join, content))
        (tmp_path / name).write_text(text, "utf-8", newline="")
        return tmp_path / name

    return save


def noted(notes):
    """The table with these notes, by the row's number in the file."""
    return [HEADER, *([*row[:4], notes.get(number, row[4])] for number, row in enumerate(ROWS, 2))]


def count(path):
    return len(read_dataset(path, split=False))


@pytest.mark.parametrize("notes", [{5: '"12 inch'}, {13: '"12 inch'}, {5: '"big', 9: '12" wide'}])
def test_an_open_quote_is_an_error_in_a_column_that_is_not_read(save, notes):
    with pytest.raises(PairspaceError, match=f"row {min(notes)} has a quote that is never closed"):
        count(save(noted(notes)))


@pytest.mark.parametrize(
    ("read", "text"),
    [
        (read_feasibility, 'state;object;score;note\ndry;cup;1;"sure\nwet;cup;0;\n'),
        (read_claims, 'image,split,label,state,object,note\na.png,test,e,dry,cup,"big\nb.png,test,c,wet,cup,\n'),
        (lambda path: plain_vocabulary(Vocabulary(("a",), ("b",)), path), 'name,alias,note\na,x,"big\nb,y,\n'),
    ],
)
def test_so_it_is_in_every_kind_of_table(save, read, text):
    with pytest.raises(PairspaceError, match="row 2 has a quote that is never closed"):
        read(save(text))


def test_a_cell_whose_lines_look_like_rows_is_announced(save, caplog):
    assert count(save(noted({5: '"big', 9: '12"'}))) == 8
    assert "row 5: The lines of one cell look like rows" in caplog.text


def test_true_notes_are_read_without_a_word(save, caplog):
    notes = {3: '12" wide', 4: '"Big" one', 5: '"red, round\nand ""soft""\n\nat one end" ', 13: '"two\nlines"'}
    assert count(save(noted(notes))) == 12
    assert not caplog.text


def test_stray_quotes_never_lose_rows_silently(save, caplog):
    rng = np.random.default_rng(0)
    for _ in range(300):
        order, text = rng.permutation(5), io.StringIO()
        csv.writer(text).writerows([row[i] for i in order] for row in noted({7: "two\nlines"}))
        characters = list(text.getvalue())
        for place in rng.choice([at + 1 for at, it in enumerate(characters) if it in ",\n"], rng.integers(1, 4)):
            characters.insert(place - rng.integers(2), '"')
        caplog.clear()
        try:
            assert count(save("".join(characters))) == 12 or "look like rows" in caplog.text
        except PairspaceError as error:
            assert "t.csv" in str(error)


def test_rows_above_the_header_and_rows_that_repeat_it_are_announced(save, caplog):
    assert count(save([["Our photos"], *ROWS[:2], HEADER, *ROWS[2:6], HEADER, *ROWS[6:]])) == 10
    assert "rows 2, 3: Rows above the header are not read" in caplog.text
    assert "row 9: A row that repeats the header" in caplog.text


@pytest.mark.parametrize(
    ("read", "name", "text"),
    [
        (count, "t.jsonl", '{"image": "a", "state": "b", "object": "c", "image": "d"}'),
        (read_claims, "a.json", '{"a.jpg#1": {"hyp": 2, "z0 cat": 2}, "a.jpg#1": {"hyp": 0, "z0 dog": 0}}'),
        (read_claims, "a.json", '{"a.jpg#1": {"hyp": 2, "z0 cat": 2, "z0 cat": 0}}'),
        (read_claims, "c.csv", 'image|split|label|state|object|elements\na|test|e|dry|cup|{"z0 cup": 0, "Z0 Cup": 2}'),
    ],
)
def test_a_repeated_json_key_is_an_error(save, read, name, text):
    with pytest.raises(PairspaceError, match="twice"):
        read(save(text, name))


def test_a_second_vector_for_a_word_is_announced(save, caplog):
    assert read_vectors(save("wet 1 1\nWet 2 2\nwet 3 3\n"), {"wet"})["wet"].tolist() == [1, 1]
    assert [message.split(", ")[1] for message in caplog.messages] == [
        "line 3 gives 'wet' a second vector. The first is used."
    ]


def test_hidden_photos_are_announced(tmp_path, caplog):
    for name in ("cup/dry/1.png", "cup/dry/.2.png", "cup/.22 calibre/1.png", "cup/dry/._1.png", "cup/dry/3.jp2"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    assert read_dataset(tmp_path, pattern="{object}/{state}", split=False).images == ("cup/dry/1.png",)
    assert "cup/.22 calibre, cup/dry/.2.png, cup/dry/3.jp2." in caplog.text


def test_a_benchmarks_rows_marked_na_are_counted(tmp_path, caplog):
    write_standard(tmp_path, [{"image": "a", "attr": attr, "obj": "cup", "set": "train"} for attr in ("dry", "NA")])
    with caplog.at_level(logging.INFO, "pairspace"):
        assert count(tmp_path) == 1
    assert "1 rows of" in caplog.text


def test_two_members_for_one_photo_are_announced(tmp_path, caplog):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for name in ("old/1.png", "new/1.png"):
            archive.writestr(name, name)
    unpack(tmp_path / "a.zip", dict.fromkeys(archive.namelist(), tmp_path / "1.png"))
    assert "several members for 1.png" in caplog.text


def workbook(path, change=lambda sheet: None, old=b"", new=b""):
    """`old` is replaced by `new` in the XML."""
    book, plain = openpyxl.Workbook(), io.BytesIO()
    for row in (HEADER, *ROWS):
        book.active.append(row)
    change(book.active)
    book.save(plain)
    with zipfile.ZipFile(plain) as source, zipfile.ZipFile(path, "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(old, new))
    return path


def test_a_sheet_that_goes_on_without_the_header_is_announced(tmp_path, caplog):
    assert count(workbook(tmp_path / "t.xlsx", lambda sheet: sheet.parent.create_sheet("more").append(ROWS[0]))) == 12
    assert "Rows of the sheet 'more', which lacks the header, are not read" in caplog.text


@pytest.mark.parametrize(
    "oddity",
    [
        {"change": lambda sheet: sheet.cell(3000, 16384, " ")},
        {"change": lambda sheet: sheet.cell(5, 16384, "a note")},
        {"old": b"</sheetData>", "new": b'</sheetData><mergeCells><mergeCell ref="E1:XFD1048576"/></mergeCells>'},
        {"old": b'<dimension ref="A1:E13"', "new": b'<dimension ref="A1:E3"'},
    ],
)
def test_a_workbook_costs_only_the_cells_that_hold_something(tmp_path, oddity):
    count(workbook(tmp_path / "plain.xlsx"))  # imports
    path = workbook(tmp_path / "t.xlsx", **oddity)
    tracemalloc.start()
    rows, (_, peak) = count(path), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert rows == 12 and peak < 5e6
