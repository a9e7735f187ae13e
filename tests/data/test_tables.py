"""Tables as other tools write them. A reader never returns fewer rows than the file holds."""

import csv
import io
import sys
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest

from pairspace import PairspaceError
from pairspace.data import Vocabulary, read_dataset
from pairspace.data.tables import read_table, write_csv
from pairspace.entail import read_claims
from pairspace.feasibility import read_feasibility
from pairspace.report import check
from pairspace.storage.inputs import LIMITS
from pairspace.words.names import plain_vocabulary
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


@pytest.mark.parametrize("end", [6, 9, 13])
def test_rows_between_two_stray_quotes_are_an_error(save, end):
    with pytest.raises(PairspaceError, match=r"row 5 has a quote .* lines that look like rows"):
        count(save(noted({5: '"big', end: '12"'})))


def test_true_notes_are_read_without_a_word(save, caplog):
    notes = {3: '12" wide', 4: '"Big" one', 5: '"red, round\nand ""soft""\n\nat one end" ', 13: '"two\nlines"'}
    assert count(save(noted(notes))) == 12
    assert not caplog.text


def test_stray_quotes_never_lose_rows(save):
    rng = np.random.default_rng(0)
    for _ in range(300):
        order, text = rng.permutation(5), io.StringIO()
        csv.writer(text).writerows([row[i] for i in order] for row in noted({7: "two\nlines"}))
        characters = list(text.getvalue())
        for place in rng.choice([at + 1 for at, it in enumerate(characters) if it in ",\n"], rng.integers(1, 4)):
            characters.insert(place - rng.integers(2), '"')
        try:
            assert count(save("".join(characters))) == 12
        except PairspaceError as error:
            assert "t.csv" in str(error)


def test_random_tables_give_the_cells_that_were_written(save):
    rng = np.random.default_rng(0)
    for _ in range(150):
        cells = ["x" + "".join(rng.choice(list("a1 ,;|\t\"'#\\é"), rng.integers(4))) + "x" for _ in range(24)]
        rows = [[*cells[at : at + 2], *["two\nlines", ""][: rng.integers(3)]] for at in range(0, 24, 2)]
        text = io.StringIO()
        writer = csv.writer(text, delimiter=rng.choice(list(",;|\t")), quoting=int(rng.integers(2)))
        for row in [["Title"], ["A", "b", "note", "more"], *rows]:
            writer.writerows([row, *[[], ["", " "], [" "]][: rng.integers(4)]])
        table = read_table(save(text.getvalue()), {"a": ["a"], "b": ["b"]}, ["a", "b"])
        assert table.to_numpy().tolist() == [row[:2] for row in rows]


def test_a_title_and_a_repeated_header_are_passed_over(save):
    assert (
        count(save([["Our photos"], ["By", "Ann", "Bo", "Cy", "Di"], HEADER, *NOTED_ROWS[:6], HEADER, *NOTED_ROWS[6:]]))
        == 12
    )
    with pytest.raises(PairspaceError, match="row 8 is a header in another order"):
        count(save([HEADER, *NOTED_ROWS[:6], ["image", "object", "state", "split", "note"], *NOTED_ROWS[6:]]))


@pytest.mark.parametrize("row", [["x.png", "new", "fig", "val", "odd"], ["99.png", "", "cup"]])
def test_data_above_the_header_is_an_error(save, row):
    with pytest.raises(PairspaceError, match="row 2 looks like data, but is above the header"):
        count(save([["Our photos"], row, HEADER, *NOTED_ROWS]))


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


def test_a_sheet_that_goes_on_without_the_header_is_an_error(tmp_path):
    def with_sheet(row):
        return workbook(tmp_path / "t.xlsx", lambda sheet: sheet.parent.create_sheet("more").append(row))

    assert count(with_sheet(["dry", "cup", 12])) == count(with_sheet([])) == 12
    with pytest.raises(PairspaceError, match="row 1 looks like data, but is in the sheet 'more'"):
        count(with_sheet(NOTED_ROWS[0][:4]))


@pytest.mark.parametrize(
    ("value", "old", "new"),
    [
        ("dry_x000D_", b"", b""),
        ("dry_x000D_\n", b"", b""),
        ("=A1", b'"B2"><f>A1</f>', b'"B2" t="str"><f>A1</f><v>dry</v>'),
    ],
)
def test_a_workbooks_cell_is_what_it_shows(tmp_path, value, old, new):
    def change(sheet):
        sheet["A2"], sheet["B2"] = "tile_x0010_y.png", value

    assert read(workbook(tmp_path / "t.xlsx", change, old, new))[0] == ["tile_x0010_y.png", "dry", "cup"]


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
        "dry;wet",
        "Dry | wet",
        "dry/wet",
    ],
)
def test_a_cell_of_several_labels_is_an_error(cell):
    with pytest.raises(PairspaceError, match=r"row 3: the state .*has several labels: 'dry', 'wet'"):
        read(write(with_state(cell)))


@pytest.mark.parametrize(
    ("cell", "label"),
    [('{"choices": ["dry"]}', "dry"), ("['dry']", "dry"), ('{"dry": true}', "dry"), ("[]", ""), ("[odd]", "[odd]")],
)
def test_a_cell_of_one_label_is_that_label(cell, label):
    assert read(write(with_state(cell))) == with_state(label)


@pytest.mark.parametrize("label", ["[new] 'boxed'", '[3" x 5"]', "{a, b}", "(used)", "(2)", "'90s", "c(x)"])
def test_a_cell_that_only_starts_as_a_list_does_is_a_label(label):
    assert read(write(with_state(label))) == with_state(label)


def test_random_labels_read_back_as_they_were_written(tmp_path):
    rng = np.random.default_rng(0)
    pieces = [*"[]{}()'\",:=-1a", "NA", "none", "c(", "['a']", "[1, 2]", "Ã©"]
    labels = ["".join(rng.choice(pieces, rng.integers(1, 5))) for _ in range(3000)]
    write_csv(tmp_path / "t.csv", ["state", "group"], zip(labels, labels, strict=True))
    table = read_table(tmp_path / "t.csv", {"state": ["state"], "group": ["group"]}, ["state"], missing=())
    assert table["state"].tolist() == table["group"].tolist() == labels


def test_a_huge_cell_in_another_column_does_not_matter():
    assert read(write([[*ROWS[0], "1," * 100_000], *ROWS[1:]], header=("image", "state", "object", "mask"))) == ROWS


@pytest.mark.parametrize("spelling", ["NA", "nan", "NULL", "None", "N/A", "\\N"])
def test_a_spelling_of_missing_is_asked_about(spelling):
    with pytest.raises(PairspaceError, match=r"row 3: the state is .* pass --missing '.+ pass --missing ''"):
        read(write(with_state(spelling)), missing="?")
    assert read("t.csv", missing=spelling) == with_state("")
    assert read("t.csv", missing="") == with_state(spelling)


def test_a_spelling_of_missing_is_no_group_and_a_float_is_its_number():
    rows = [[*row, group] for row, group in zip(ROWS, ["NA", "nan", "7", "7.0", "8.0"], strict=False)]
    table = write(rows, header=("image", "state", "object", "group"))
    assert read_dataset(table, split=False).groups == ("", "", "7", "7", "8.0")


@pytest.mark.parametrize(("state", "conflict"), [("wet", True), ("dry", False), ("", False)])
def test_identical_files_with_two_labels_are_named(tmp_path, state, conflict):
    (tmp_path / "copy.png").write_bytes((tmp_path / ROWS[0][0]).read_bytes())
    warning = "Identical files with different labels: 1: my photos/é 0.png (dry cup) = copy.png (wet cup)."
    found = [it for it in check(write([*ROWS, ["copy.png", state, "cup"]])).warnings if "Identical" in it]
    assert found == [warning] * conflict


def unquoted(path, header, rows):
    path.write_text("\n".join(map(",".join, [header.split(), *rows])), "utf-8")
    return path


@pytest.mark.parametrize(("place", "cell", "title"), [(3, "Thing, large", "Thing"), (1, "dry, old", "")])
def test_a_stray_separator_is_an_error(tmp_path, place, cell, title):
    rows = [[*row, title] for row in ROWS]
    rows[0][place] = cell
    with pytest.raises(PairspaceError, match="row 2 has 5 cells under a header of 4"):
        read(unquoted(tmp_path / "t.csv", "image state object title", rows))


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


@pytest.mark.parametrize("cell", [{"bytes": b"\x89PNG", "path": "1.png"}, b"\x89PNG", "data:image/png;base64,iVBO"])
def test_photos_inside_a_table_are_named(cell):
    pd.DataFrame([[cell, "dry", "cup"]], columns=["image", "state", "object"]).to_parquet("t")
    with pytest.raises(PairspaceError, match="row 1: the image is a photo that is stored inside the table"):
        read("t")


@pytest.mark.parametrize("kind", ["parquet", "feather"])
def test_categories_count_once_towards_the_unpacked_size(monkeypatch, kind):
    monkeypatch.setitem(LIMITS, "times its own size when unpacked", 2)
    names = [f"{'folder/' * 10}{number}.png" for number in range(10_000)]
    getattr(pd.DataFrame({"image": pd.Categorical(names)}), f"to_{kind}")("t")
    assert read_table(Path("t"), {"image": ["image"]}, ["image"])["image"].tolist() == names


@pytest.mark.parametrize("kind", [int, bool, float])
@pytest.mark.parametrize("labels", [["state", "object"], ["state"]])
def test_a_one_hot_table_is_called_so(kind, labels):
    table = pd.DataFrame(ROWS, columns=["filename", "state", "object"])
    pd.get_dummies(table, prefix="", prefix_sep="", columns=labels, dtype=kind).to_csv("t.csv", index=False)
    with pytest.raises(PairspaceError, match="one-hot, with a column for each label: 'dry', 'old', 'wet'"):
        read("t.csv", one_kind=True)


def test_parquets_extra_is_named(monkeypatch):
    pd.DataFrame(ROWS, columns=["image", "state", "object"]).to_parquet("t")
    monkeypatch.setitem(sys.modules, "pyarrow.dataset", None)
    with pytest.raises(PairspaceError, match=r'Parquet .* pip install "\.\[parquet\]"'):
        read("t")
