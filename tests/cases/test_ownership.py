"""Nothing that is not ours is deleted or replaced, and nothing of ours outlives what it was made from."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import zarr

from pairspace.features import open_cache, writer
from pairspace.runs import open_run, verify
from tests.cases.small_set import QUICK, imported, rows_of, without, write_photos, write_table
from tests.helpers import cli, flags, write_vectors


def plant(*names, text="mine"):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    return lambda: all(Path(name).is_file() and Path(name).read_text() == text for name in names)


def contents(folder="."):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and path.suffix != ".lock"}


@pytest.mark.parametrize("command", ["extract", "import", "nothing new", "overwrite", "repair"])
def test_updating_a_cache_keeps_all_else_in_and_beside_it(command, extract):
    rows = rows_of()
    write_photos(rows)
    write_table("t.csv", rows[:-1])
    imported(rows) if command == "import" else extract("t.csv", "--out", "c.zarr")
    cli("train", "c.zarr", "--out", "c.zarr/run", *QUICK)
    zarr.open_group("c.zarr").create_array("pca", data=np.arange(3))
    inside = ("notes.txt", "thesis.partial", "image/notes.txt", "image/c/a.partial", ".pairspace-tmp-mine")
    beside = ("-mine/a", "-0123456789ab/a", "-replaced/a")
    intact = plant(*(f"c.zarr/{name}" for name in inside), *(f"c.zarr.pairspace-draft{name}" for name in beside))
    before = open_cache("c.zarr").identity

    if command == "import":
        imported([rows[0] | {"state": "old"}, *rows[1:]], features=np.load("f.npy"))
    elif command == "extract":
        write_table("t.csv", rows)
    elif command == "repair":
        Path("c.zarr/image/c/0").unlink()
    if command != "import":
        extract("t.csv", "--out", "c.zarr", *(["--overwrite", "--layers", "stage2"] if command == "overwrite" else []))

    assert (open_cache("c.zarr").identity == before) == (command in ("nothing new", "repair"))
    assert intact() and verify("c.zarr") == verify("c.zarr/run") == [] and list(zarr.open("c.zarr/pca")) == [0, 1, 2]
    assert len(list(Path().glob("c.zarr*"))) == 4 and Path("c.zarr/stage4").exists() == (
        command not in ("import", "overwrite")
    )


def test_a_kill_while_a_cache_is_swapped_loses_nothing(monkeypatch):
    rows = rows_of()
    imported(rows)
    intact, features, rename = plant("c.zarr/notes.txt"), np.load("f.npy"), Path.rename
    for number in range(3):  # the old cache's move, the new one's, and that of the notes
        moves, rows[number]["state"] = [], "old"

        def dying(path, target, moves=moves, number=number):
            moves.append(path)
            if len(moves) > number:
                raise KeyboardInterrupt
            return rename(path, target)

        with monkeypatch.context() as patch, pytest.raises(AssertionError, match="Stopped"):
            patch.setattr(writer.Path, "rename", dying)
            imported(rows, features=features)
        imported(rows, features=features)
        assert intact() and open_cache("c.zarr").dataset.states[number] == 1 and len(list(Path().glob("c.zarr*"))) == 1


def test_a_new_layer_does_not_take_a_users_name(extract):
    write_photos(rows := rows_of())
    write_table("t.csv", rows)
    extract("t.csv", "--out", "c.zarr", "--layers", "stage1")
    intact = plant("c.zarr/stage2/zarr.json")
    assert "left alone" in extract("t.csv", "--out", "c.zarr", "--overwrite", fails=True).stderr and intact()


@pytest.mark.parametrize(
    ("command", "names"),
    [
        ("train c.zarr --overwrite", "run.json weights.safetensors checkpoint.safetensors backbone.safetensors"),
        ("train c.zarr", ".lock"),
        ("finetune t.csv --overwrite", "run.json"),
        ("sweep c.zarr", "sweep.json"),
        ("ablate depth c.zarr", "sweep.json ablation.json"),
        ("report run", "report.json report.md"),
        ("import f.npy t.csv --overwrite", "zarr.json"),
        ("demo", "demo.json"),
    ],
)
def test_a_name_alone_does_not_make_a_folder_ours(command, names):
    imported(rows_of())
    cli("train", "c.zarr", "--out", "run", *QUICK)
    plant(*(f"mine/{name}" for name in names.split()), text='{"mine": 1}')
    before = {path: path.read_bytes() for path in Path("mine").iterdir()}
    assert "left alone" in cli(*command.split(), "--out", "mine", fails=True).stderr
    assert {path: path.read_bytes() for path in Path("mine").iterdir()} == before


def test_a_file_of_claims_is_not_taken_for_a_cache_of_claims(tiny_backbone):
    write_photos(rows := rows_of()[:2])
    claims = "\n".join(
        f'{{"image": "../{row["image"]}", "split": "train", "label": 0, "amr": "(c / cup)"}}' for row in rows
    )
    intact = plant("mine/claims.json", text=claims)
    result = cli("entail", "extract", "mine/claims.json", *flags(out="mine", size=64, **tiny_backbone), fails=True)
    assert "left alone" in result.stderr and intact()


@pytest.mark.parametrize("name", ["run.json", "weights.safetensors"])
@pytest.mark.parametrize("left", [None, 0, 40])
def test_a_damaged_run_can_be_overwritten(name, left):
    imported(rows_of())
    cli("train", "c.zarr", "--out", "r", *QUICK)
    path = Path("r", name)
    path.unlink() if left is None else path.write_bytes(path.read_bytes()[:left])
    cli("train", "c.zarr", "--out", "r", *QUICK, fails=True)
    cli("train", "c.zarr", "--out", "r", *QUICK, "--overwrite")
    assert verify("r") == []


@pytest.mark.slow
def test_what_came_of_a_replaced_run_goes_with_it_and_nothing_else(extract):
    write_photos(rows := rows_of())
    write_table("t.csv", rows)
    extract("t.csv", "--out", "c.zarr")
    cli("train", "c.zarr", "--out", "frozen", *QUICK)
    tune = ("finetune", "t.csv", "--start", "frozen", "--epochs", 1)
    cli(*tune, "--out", "r")
    cli("report", "r")
    intact, before = plant("r/notes.txt", "r/report/tables/mine.csv", "r/cache/notes.txt"), contents()
    for own_input in (("train", "r/cache"), ("finetune", "t.csv", "--start", "r"), (*tune[:2], "--backbone", "r")):
        assert "is an input" in cli(*own_input, "--out", "r", "--overwrite", fails=True).stderr
    assert contents() == before

    cli("train", "c.zarr", "--out", "r", *QUICK, "--overwrite")
    left = {path.as_posix() for path in contents("r").keys() - contents("r/cache").keys() if path.name != ".lock"}
    assert intact() and len(left - {f"r/{name}" for name in ("run.json", *open_run("r").record.checksums)}) == 2
    assert verify("r/cache") == []

    shutil.copytree("c.zarr", "frozen/cache")
    intact = plant("frozen/backbone.safetensors")
    cli("train", "frozen/cache", "--out", "frozen", *QUICK, "--overwrite")
    assert "left alone" in cli("finetune", "t.csv", "--start", "r", "--out", "frozen", "--overwrite", fails=True).stderr
    assert intact() and verify("frozen/cache") == verify("frozen") == []


def test_a_sweep_and_its_report_leave_other_files_alone():
    imported(rows_of())
    sweep = ("sweep", "c.zarr", "--out", "s", *QUICK)
    cli(*sweep)
    cli("report", "s", "--test", "none")
    intact = plant("s/runs/002_seed=1/weights.safetensors", "s/report/tables/test.csv", "s/feasibility.safetensors")
    assert "left alone" in cli("report", "s", fails=True).stderr
    cli(*sweep)
    assert Path("s/report/report.html").exists()
    cli(*sweep, "--seed", "0,1")
    assert not Path("s/report/report.html").exists()
    write_table("s.csv", [{"state": "wet", "object": "hat", "score": 1}])
    assert (
        "left alone" in cli("ablate", "masking", *sweep[1:], "--seed", 0, "--feasibility", "s.csv", fails=True).stderr
    )
    assert intact()
    intact = plant("s/ablation.json")
    assert "left alone" in cli(*sweep, fails=True).stderr and intact()


WRITERS = ["export c.zarr", "split t.csv", "feasibility build t.csv --vectors v.txt", "entail claims t.csv"]


@pytest.mark.parametrize("command", WRITERS)
def test_overwrite_replaces_only_a_file_of_the_commands_own_kind(command):
    imported(rows_of())
    write_vectors(Path("v.txt"), open_cache("c.zarr").dataset.vocabulary)
    write_table("notes.csv", [row | {"note": "mine"} for row in rows_of()])
    np.savez("mine.npz", features=[1])
    plant("thesis.docx")
    for number, each in enumerate(WRITERS):
        cli(*each.split(), "--out", f"{number}.out")
    own, before = f"{WRITERS.index(command)}.out", contents()
    for out in {
        "thesis.docx",
        "t.csv",
        "notes.csv",
        "mine.npz",
        "c.zarr/zarr.json",
        *map(str, Path().glob("*.out")),
    } - {own}:
        assert "left alone" in cli(*command.split(), "--out", out, "--overwrite", fails=True).stderr
    assert "--overwrite" in cli(*command.split(), "--out", own, fails=True).stderr and contents() == before
    cli(*command.split(), "--out", own, "--overwrite")


@pytest.mark.parametrize("command", ["split", "entail claims"])
def test_no_command_replaces_its_own_input(command):
    write_table("t.csv", without("split", rows_of()))
    cli(*command.split(), "t.csv", "--out", "own.csv")
    Path("link.csv").symlink_to("own.csv")
    before = contents()
    assert "is an input" in cli(*command.split(), "link.csv", "--out", "own.csv", "--overwrite", fails=True).stderr
    assert contents() == before
