"""Tables as other tools write them. A reader never returns fewer rows than the file holds without saying so."""

import csv
import io
import sys
import tracemalloc
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest

from pairspace import PairspaceError
from pairspace.data import Vocabulary, read_dataset
from pairspace.entail import read_claims
from pairspace.feasibility import read_feasibility
from pairspace.report import check
from pairspace.words.names import plain_vocabulary
from pairspace.words.vectors import read_vectors
from tests.data.photo_tables import ROWS, make_photos, read, with_state, write

HEADER = ["image", "state", "object", "split", "note"]
NOTED_ROWS = [[f"{n}.png", ("dry", "wet")[n % 2], ("cup", "hat", "pot")[n % 3], "train", "fine"] for n in range(12)]


@pytest.fixture(autouse=True)
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_photos(tmp_path)


@pytest.fixture
def save(tmp_path):
    def save(content, name="t.csv"):
        text = content if isinstance(content, str) else "\n".join(map(",".join, content))
        (tmp_path / name).write_text(text, "utf-8", newline="")
        return tmp_path / name

    return save


def noted(notes):
    """The table with these notes, by the row's number in the file."""
    return [HEADER, *([*row[:4], notes.get(number, row[4])] for number, row in enumerate(NOTED_ROWS, 2))]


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
    assert count(save([["Our photos"], *NOTED_ROWS[:2], HEADER, *NOTED_ROWS[2:6], HEADER, *NOTED_ROWS[6:]])) == 10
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


def workbook(path, change=lambda sheet: None, old=b"", new=b""):
    """`old` is replaced by `new` in the XML."""
    book, plain = openpyxl.Workbook(), io.BytesIO()
    for row in (HEADER, *NOTED_ROWS):
        book.active.append(row)
    change(book.active)
    book.save(plain)
    with zipfile.ZipFile(plain) as source, zipfile.ZipFile(path, "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(old, new))
    return path


def test_a_sheet_that_goes_on_without_the_header_is_announced(tmp_path, caplog):
    assert (
        count(workbook(tmp_path / "t.xlsx", lambda sheet: sheet.parent.create_sheet("more").append(NOTED_ROWS[0])))
        == 12
    )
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


@pytest.mark.parametrize(
    "cell",
    [
        '{"choices": ["dry", "wet"]}',
        '[\n "dry",\n "wet"\n]',
        '[{"taxonomy": [["dry"], ["wet"]]}]',
        '{"dry": true, "old": false, "wet": true}',
        "['dry', 'wet']",
        "['dry' 'wet']",
        "{'choices': ['dry', 'wet']}",
        'c("dry", "wet")',
        "('dry', 'wet')",
        "array(['dry', 'wet'], dtype=object)",
        "[dry, wet]",
        "{dry,wet}",
    ],
)
def test_a_cell_of_several_labels_is_an_error(cell):
    with pytest.raises(PairspaceError, match="row 3: the state has several labels: 'dry', 'wet'"):
        read(write(with_state(cell)))


@pytest.mark.parametrize(
    ("cell", "label"),
    [('{"choices": ["dry"]}', "dry"), ("['dry']", "dry"), ('{"dry": true}', "dry"), ("[]", ""), ("[odd]", "[odd]")],
)
def test_a_cell_of_one_label_is_that_label(cell, label):
    assert read(write(with_state(cell))) == with_state(label)


def test_labels_joined_by_a_separator_are_named_by_check():
    assert (
        "Labels that look like several others in one cell: 1: 'dry;wet'."
        in check(write(with_state("dry;wet"))).warnings
    )


def test_a_huge_cell_in_another_column_does_not_matter():
    assert read(write([[*ROWS[0], "1," * 100_000], *ROWS[1:]], header=("image", "state", "object", "mask"))) == ROWS


@pytest.mark.parametrize("spelling", ["NA", "nan", "NULL", "None", "N/A", "\\N"])
def test_a_spelling_of_missing_is_a_label_until_it_is_named(spelling, caplog):
    assert read(write(with_state(spelling))) == with_state(spelling)
    assert f"rows 3: {spelling!r} is read as a name" in caplog.text and f"--missing {spelling!r}" in caplog.text
    assert any(f"missing value, which --missing reads as empty: 1: {spelling}." in it for it in check("t.csv").warnings)
    assert read("t.csv", missing=spelling) == with_state("")


@pytest.mark.parametrize(("state", "conflict"), [("wet", True), ("dry", False), ("", False)])
def test_identical_files_with_two_labels_are_named(tmp_path, state, conflict):
    (tmp_path / "copy.png").write_bytes((tmp_path / ROWS[0][0]).read_bytes())
    warning = "Identical files with different labels: 1: my photos/é 0.png (dry cup) = copy.png (wet cup)."
    found = [it for it in check(write([*ROWS, ["copy.png", state, "cup"]])).warnings if "Identical" in it]
    assert found == [warning] * conflict


def unquoted(path, header, rows):
    path.write_text("\n".join(map(",".join, [header.split(), *rows])), "utf-8")
    return path


@pytest.mark.parametrize("title", ["Thing", "Thing {}", ""])
def test_stray_separators_are_read_only_where_they_shift_no_label(tmp_path, caplog, title):
    rows, header = [[*row, title.format("x" * n)] for n, row in enumerate(ROWS)], "image state object title"
    rows[6][3], rows[20][3] = "Thing, large", "Thing, red, pack of 3"
    assert read(unquoted(tmp_path / "t.csv", header, rows)) == ROWS
    assert "rows 8, 22: The cells beyond the header" in caplog.text
    rows[0][1] = "dry, old"
    with pytest.raises(PairspaceError, match="row 2 has 5 cells under a header of 4"):
        read(unquoted(tmp_path / "t.csv", header, rows))


def test_a_decimal_comma_is_not_taken_for_the_start_of_a_note(tmp_path):
    rows = [["dry", "cup", "0.5", ""], ["wet", "cup", "0.25", "sure"], ["wet", "hat", "0,75", ""]]
    with pytest.raises(PairspaceError, match="row 4 has 5 cells"):
        read_feasibility(unquoted(tmp_path / "s.csv", "state object score note", rows))


@pytest.mark.parametrize("name", ["t.parquet", "t.feather", "t.csv.gz", "t.csv.zip", "t.jsonl.xz"])
def test_the_formats_that_pandas_writes(name, tmp_path):
    table = pd.DataFrame(with_state(None), columns=["image", "state", "object"]).assign(mask=[[1, 2]] * len(ROWS))
    if "jsonl" in name:
        table.to_json(name, orient="records", lines=True)
    else:
        getattr(table, f"to_{name.split('.')[1]}")(name)
    assert read(name) == with_state("")
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-30])
    with pytest.raises(PairspaceError, match=name):
        read(name)


def test_a_column_of_photos_from_the_datasets_library_gives_their_paths():
    rows = [[{"bytes": b"\x89PNG", "path": image}, *labels] for image, *labels in ROWS]
    pd.DataFrame(rows, columns=["image", "state", "object"]).to_parquet("t")
    assert read("t") == ROWS


def test_parquets_extra_is_named(monkeypatch):
    pd.DataFrame(ROWS, columns=["image", "state", "object"]).to_parquet("t")
    monkeypatch.setitem(sys.modules, "pyarrow.dataset", None)
    with pytest.raises(PairspaceError, match=r'Parquet .* pip install "\.\[parquet\]"'):
        read("t")
