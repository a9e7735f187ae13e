"""Tables and lists as labelling tools, R, pandas and versioning tools write them."""

import csv
import os
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from pairspace import PairspaceError
from pairspace.backbones.loading import load_backbone
from pairspace.data import read_dataset
from pairspace.data.readers.standard import read_pair_lists
from pairspace.entail import read_claims
from pairspace.feasibility import read_feasibility
from pairspace.report import check, evaluate_file
from pairspace.words.vector_files import read_vectors
from tests.helpers import cli

LABELS = [(state, object_) for state in ("dry", "old", "wet") for object_ in ("cup", "hat", "pot")] * 4
ROWS = [[f"my photos/é {n}.png", *labels] for n, labels in enumerate(LABELS)]


@pytest.fixture(autouse=True)
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my photos").mkdir()
    for number, row in enumerate(ROWS):
        Image.new("L", (2, 2), number).save(row[0])


def write(rows, path="t.csv", header=("image", "state", "object")):
    with open(path, "w", newline="", encoding="utf-8") as file:  # noqa: PTH123
        csv.writer(file).writerows([header, *rows])
    return path


def read(path, **layout):
    dataset = read_dataset(path, split=False, **layout)
    states, objects = ((*names, "") for names in (dataset.vocabulary.states, dataset.vocabulary.objects))
    photos = [os.path.relpath(dataset.root / image) for image in dataset.images]
    return [[photo, states[s], objects[o]] for photo, s, o in zip(photos, dataset.states, dataset.objects, strict=True)]


def with_state(cell):
    return [ROWS[0], [ROWS[1][0], cell, ROWS[1][2]], *ROWS[2:]]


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


def test_split_writes_only_paths_that_exist(tmp_path):
    write([[f"é {n}", state or "NA", object_] for n, (_, state, object_) in enumerate(with_state(""))])
    assert "36 of the 36 photos are not in" in cli("split", "t.csv", "--out", "new/s.csv", fails=True).stderr
    cli("split", "t.csv", "--images", "my photos", "--missing", "NA", "--out", "new/s.csv")
    assert read("new/s.csv") == with_state("")
    (tmp_path / ROWS[0][0]).unlink()
    assert "1 of the 36" in cli("split", "new/s.csv", "--out", "s.csv", fails=True).stderr
    assert not (tmp_path / "s.csv").exists()
    cli("split", "t.csv", "--no-photos", "--out", "s.csv")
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


def stored_away(path):
    """As DVC, git-annex and model hubs keep a file: under its hash, with a link in its place."""
    (store := path.parent / "store").mkdir(exist_ok=True)
    path.symlink_to(path.rename(store / f"{len(list(store.iterdir())):08x}"))
    return path


def test_a_linked_table_finds_its_photos_beside_the_link_or_its_target(tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere/t.csv").symlink_to(tmp_path / write(ROWS))
    assert read("elsewhere/t.csv") == ROWS
    assert read(stored_away(tmp_path / "t.csv")) == ROWS


def test_links_keep_the_name_that_was_given(tmp_path, tiny_backbone):
    (tmp_path / "model.safetensors").write_bytes(tiny_backbone["weights"].read_bytes())
    linked, plain = load_backbone("test_resnet", stored_away(tmp_path / "model.safetensors")), tiny_backbone.values()
    assert (linked.name, linked.weights_hash()) == (
        "test_resnet (model.safetensors)",
        load_backbone(*plain).weights_hash(),
    )
    assert (
        load_backbone("test_resnet", (tmp_path / "model.safetensors").resolve()).weights_hash() == linked.weights_hash()
    )

    torch.save({"epoch": 3, "model_state_dict": linked.model.state_dict(), "loss": np.float32(1)}, "c.pt")
    assert load_backbone("test_resnet", "c.pt").weights_hash() == linked.weights_hash()

    np.save("s.npy", {"cup": {"dry": 0.5}})
    assert read_feasibility(stored_away(tmp_path / "s.npy").resolve()).scores.tolist() == [[0.5]]

    stored_away(tmp_path / ROWS[0][0])
    (claim,) = read_claims(write([[*ROWS[0], "test", "e"]], header=("image", "state", "object", "split", "label")))
    assert claim.image == str(tmp_path / ROWS[0][0])


def test_a_mask_is_named_after_its_link(tmp_path, cache):
    write(
        [[cache.dataset.vocabulary.states[0], cache.dataset.vocabulary.objects[0], 1]],
        header=("state", "object", "score"),
    )
    quick = "--epochs", 1, "--widths", 8, "--feasibility", stored_away(tmp_path / "t.csv")
    assert "mask t.csv > 0" in cli("train", cache.path, "--out", "r", *quick).stdout


def test_a_flag_says_how_to_fetch_its_file(tmp_path):
    (tmp_path / "link").symlink_to(".git/annex/objects/a")
    assert "git annex get" in cli("feasibility", "show", "link", fails=True).stderr


def test_an_empty_file_of_vectors_is_called_so(tmp_path):
    (tmp_path / "v").touch()
    with pytest.raises(PairspaceError, match="v is empty"):
        read_vectors(tmp_path / "v", {"a"})


def test_ones_own_weights_may_have_the_name_of_a_runs(tmp_path, tiny_backbone):
    plain = load_backbone(*tiny_backbone.values())
    save_file(plain.model.state_dict(), "backbone.safetensors")
    assert load_backbone("test_resnet", "backbone.safetensors").weights_hash() == plain.weights_hash()
    (tmp_path / "run.json").touch()
    with pytest.raises(PairspaceError, match="its checksum is wrong"):
        load_backbone("test_resnet", "backbone.safetensors")


@pytest.mark.parametrize(
    "reader",
    [
        read,
        read_claims,
        read_feasibility,
        lambda path: read_vectors(path, {"a"}),
        lambda path: load_backbone(None, path),
    ],
)
def test_a_file_that_is_not_fetched_says_how_to_fetch_it(tmp_path, reader):
    (tmp_path / "pointer").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n")
    (tmp_path / "link").symlink_to(".git/annex/objects/a")
    (tmp_path / "kept.dvc").touch()
    for name, remedy in (("pointer", "git lfs pull"), ("link", "git annex get"), ("kept", "dvc pull")):
        with pytest.raises(PairspaceError, match=f"{name} is .*{remedy}"):
            reader(tmp_path / name)


@pytest.mark.parametrize("shape", [(40, 9), (40, 3, 3)])
def test_scores_may_be_stored_by_column(shape):
    rng = np.random.default_rng(0)
    scores, labels = rng.normal(size=shape), {"states": rng.integers(3, size=40), "objects": rng.integers(3, size=40)}
    np.savez("rows.npz", scores=scores, seen=np.eye(3, dtype=bool), **labels)
    np.savez_compressed("columns.npz", scores=np.asfortranarray(scores), seen=np.eye(3, dtype=bool), **labels)
    by_row, by_column = (evaluate_file(name).result for name in ("rows.npz", "columns.npz"))
    assert by_row.exact.figures() == by_column.exact.figures() and by_row.auc > 0
