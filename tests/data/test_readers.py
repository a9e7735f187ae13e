import datetime
import json
from pathlib import Path

import openpyxl
import pandas as pd
import pytest
from PIL import Image

from pairspace import PairspaceError
from pairspace.data import read_dataset, write_photo_table

ROWS = [
    ["a/1.jpg", "ripe", "bell pepper", "train"],
    ["b/1.JPG", "pâle", "007", "train"],
    ["b/é.png", "raw", "007", "val"],
    ["a/2.jpg", "pâle", "bell pepper", "test"],
]
CLEAN = "".join(",".join(row) + "\n" for row in [["image", "state", "object", "split"], *ROWS])


def touch(root, *names):
    for number, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (1 + number, 1)).save(root / name, "PNG")


def rows_of(dataset):
    states, objects = ((*names, "") for names in (dataset.vocabulary.states, dataset.vocabulary.objects))
    columns = zip(dataset.images, dataset.states, dataset.objects, dataset.splits, strict=True)
    return [[image, states[s], objects[o], ("train", "val", "test")[split]] for image, s, o, split in columns]


@pytest.fixture
def read(tmp_path):
    touch(tmp_path, *(row[0] for row in ROWS))

    def read(text, encoding="utf-8", **options):
        (tmp_path / "t.csv").write_bytes(text.encode(encoding))
        return rows_of(read_dataset(tmp_path / "t.csv", **options))

    return read


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CLEAN, "utf-8-sig"),
        ("sep=;\r\n" + CLEAN.replace(",", ";").replace("\n", "\r\n"), "cp1252"),
        (CLEAN.replace(",", "\t").replace("\n", "\r"), "utf-16"),
        ("Our photos, 2026\n,,,\n" + CLEAN.replace(",", " , ").replace("\n", ",,\n\n"), "utf-8"),
        (CLEAN.replace("image,state,object,split", "File Name,ATTR,Obj,Set").replace("val", "Validation"), "utf-8"),
        (CLEAN.replace("/", "\\").replace("a\\1", ".\\a\\1"), "utf-8"),
        (CLEAN.replace("\na/", "\nC:\\Users\\Ann\\a\\").replace("\nb/", "\nC:\\Users\\Ann\\b\\"), "utf-8"),
        (
            CLEAN.replace("b/1.JPG", "B/1.jpg")
            .replace("é", "e\u0301")
            .replace("bell pepper,test", "bell\u00a0 pepper,test"),
            "utf-8",
        ),
        (
            "".join(
                json.dumps(dict(zip(("path", "state", "object", "split"), row, strict=True))) + "\n" for row in ROWS
            ),
            "utf-8",
        ),
    ],
)
def test_a_table_as_people_save_it(read, text, encoding):
    assert read(text, encoding) == ROWS


def test_a_workbook(read, tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes"])
    sheet = book.create_sheet("labels")
    for row in (["Our photos"], [], ["Image", "State", "Object", "Split", "Taken"], *ROWS):
        sheet.append(row)
    sheet["C5"], sheet["C5"].number_format, sheet["E5"] = 7, "000", datetime.date(2026, 1, 1)
    sheet.merge_cells("C5:C6")
    book.save(tmp_path / "t.xlsx")
    assert rows_of(read_dataset(tmp_path / "t.xlsx")) == ROWS
    for value in ("=A1", datetime.date(2026, 1, 2), "#N/A"):
        sheet["B4"] = value
        book.save(tmp_path / "t.xlsx")
        with pytest.raises(PairspaceError, match="row 4: the state is"):
            read_dataset(tmp_path / "t.xlsx")
    book.copy_worksheet(sheet)
    book.save(tmp_path / "t.xlsx")
    with pytest.raises(PairspaceError, match="Save the right one alone"):
        read_dataset(tmp_path / "t.xlsx")


def test_columns_can_be_named_and_spellings_are_merged_with_a_note(read, caplog):
    text = CLEAN.replace("state,object", "Condition,state") + "a/1.jpg,PÂLE,Bell Pepper,train\n"
    assert read(text, columns={"state": "condition", "object": "state"})[-1] == [
        "a/1.jpg",
        "pâle",
        "bell pepper",
        "train",
    ]
    assert "'Bell Pepper', 'bell pepper' are taken as one: 'bell pepper'" in caplog.text


def test_an_empty_cell_is_a_partial_label_and_is_announced(read, caplog):
    assert read(CLEAN + "a/2.jpg,,007,train\n")[-1] == ["a/2.jpg", "", "007", "train"]
    assert "row 6" in caplog.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "c.jpg,,007,test\n", "row 6 lacks its state"),
        (CLEAN + "c.jpg,,,train\n", "row 6 has neither"),
        (CLEAN + ",ripe,007,train\n", "row 6 names no image"),
        (CLEAN + "c.jpg,ripe,007,\n", "row 6 has the split ''"),
        (CLEAN + "c.jpg,ripe\n", "row 6 has 2 cells"),
        (CLEAN + "c.jpg,ripe,salt, pepper,train\n", "row 6 has 5 cells"),
        (CLEAN.replace("split", "path"), "'image' and 'path' could each be the image.*--column"),
        (CLEAN.replace("state", "colour"), "no header with .*'colour'.*--column"),
        ("image,state,object\n", "no rows"),
        ('```json\n{"image": "a", "state": "b", "object": "c"}\n```', "line 1 is not valid JSON.*```json"),
        ('{"image": "a", "state": "b", "object": "c"}\n{"image": ', "line 2 is not valid JSON"),
        ('{"image": "a", "state": ["b", "d"], "object": "c"}', "row 1: the state has several"),
    ],
)
def test_what_is_ambiguous_is_named(read, text, message):
    with pytest.raises(PairspaceError, match=message):
        read(text)


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("{object}/{state}", ["dog/wet/1.jpg", "red fox/dry/1.JPG"]),
        ("{state}_{object}", ["dry_red fox/1.webp", "wet_dog/1.jpg"]),
        ("*/{state}-{object}.*", ["a/dry-red fox.tif", "b/wet-dog.jpg"]),
        ("{state} {group}/{object}_*.png", ["dry 1/red fox_2.PNG", "wet 2/dog_1.png"]),
    ],
)
def test_folder_patterns(tmp_path, pattern, names):
    folder = Path(names[0]).parent
    touch(tmp_path, *names, ".DS_Store", f"{folder}/._1.jpg", f"{folder}/Thumbs.db", f"__MACOSX/{names[0]}")
    (tmp_path / "README.txt").write_text("BMW")
    rows = rows_of(read_dataset(tmp_path, pattern=pattern, split=False))
    assert [row[0] for row in rows] == names
    assert sorted(row[1:3] for row in rows) == [["dry", "red fox"], ["wet", "dog"]]


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        (None, "such as dark_red_apple/1.jpg.*--pattern"),
        ("{state}_{object}", "in two ways"),
        ("{object}/{state}", "do not fit"),
        ("{object}/{colour}", "once each"),
    ],
)
def test_folders_are_never_guessed_at(tmp_path, pattern, message):
    touch(tmp_path, "dark_red_apple/1.jpg")
    with pytest.raises(PairspaceError, match=message):
        read_dataset(tmp_path, pattern=pattern)


def test_the_default_split_is_announced_keeps_copies_together_and_can_be_saved(tmp_path, caplog):
    names = [f"{o}/{s}/{n}.png" for s in ("=a", "b", "c") for o in "xyz" for n in range(6)]
    touch(tmp_path / "p", *names)
    for name in names:
        (tmp_path / "p" / name).with_suffix(".copy.png").write_bytes((tmp_path / "p" / name).read_bytes())
    dataset = read_dataset(tmp_path / "p", pattern="{object}/{state}")
    assert "gets a compositional split" in caplog.text
    assert (dataset.splits[::2] == dataset.splits[1::2]).all()
    write_photo_table(dataset, tmp_path / "elsewhere/t.csv")
    saved = read_dataset(tmp_path / "elsewhere/t.csv")
    assert [row[1:] for row in rows_of(saved)] == [row[1:] for row in rows_of(dataset)]
    assert all((saved.root / image).is_file() for image in saved.images)


def test_photos_are_found_whatever_their_names(tmp_path):
    touch(tmp_path, "cup/dry/1.png", "cup/wet/1", "cup/wet/2.jpg_large")
    (tmp_path / "cup/wet/notes").write_text("II. BMW")
    assert len(read_dataset(tmp_path, pattern="{object}/{state}", split=False)) == 3


def test_folders_beyond_the_pattern_are_an_error_unless_it_allows_them(tmp_path):
    touch(tmp_path, "train/cup/dry/1.png", "test/cup/wet/1.png")
    with pytest.raises(PairspaceError, match=r"do not fit .*\{split\}/\{object\}/\{state\}"):
        read_dataset(tmp_path, pattern="{object}/{state}", split=False)
    with pytest.raises(PairspaceError, match="the objects are test, train, which are splits"):
        read_dataset(tmp_path, pattern="{object}/{state}/**", split=False)
    touch(tmp_path, "train/cup/dry/more/2.png")
    assert len(read_dataset(tmp_path, pattern="{split}/{object}/{state}/**")) == 3


@pytest.mark.parametrize("table", ["{}/metadata.jsonl", "{}/labels.csv", "{}.csv", "metadata.csv"])
def test_a_folder_with_a_table_for_each_split(tmp_path, table):
    rows = pd.DataFrame(ROWS, columns=["file_name", "state", "object", "split"]).replace("val", "validation")
    touch(tmp_path, *(rows["split"] + "/" + rows["file_name"]))
    expected = [[f"{folder}/{image}", *rest] for folder, (image, *rest) in zip(rows["split"], ROWS, strict=True)]
    if "/" not in table:
        rows["file_name"] = [row[0] for row in expected]
    for name, part in rows.drop(columns="split").groupby(rows["split"].map(table.format)):
        text = part.to_json(orient="records", lines=True) if "json" in name else part.to_csv(index=False)
        (tmp_path / name).write_text(text, "utf-8")
    assert sorted(rows_of(read_dataset(tmp_path))) == sorted(expected)


def test_a_column_that_may_hold_the_absent_label_is_asked_about(read):
    text = CLEAN.replace("state", "condition")
    with pytest.raises(PairspaceError, match=r"'condition'.* pass --column state= "):
        read(text, one_kind=True)
    assert read(text, one_kind=True, columns={"state": "condition"}) == ROWS
    assert {row[1] for row in read(text, one_kind=True, columns={"state": ""})} == {"any"}


def test_hidden_photos_are_announced(tmp_path, caplog):
    for name in ("cup/dry/1.png", "cup/dry/.2.png", "cup/.22 calibre/1.png", "cup/dry/._1.png", "cup/dry/3.jp2"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    assert read_dataset(tmp_path, pattern="{object}/{state}", split=False).images == ("cup/dry/1.png",)
    assert "cup/.22 calibre, cup/dry/.2.png, cup/dry/3.jp2." in caplog.text
