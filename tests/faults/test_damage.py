"""Each file of a cache or a run is damaged in each way. It is named, or else nothing that is read has changed."""

import json
import re
import shutil

import pytest

from pairspace import PairspaceError
from pairspace.extract import extract
from pairspace.extract.missing_rows import MissingRows
from pairspace.features import open_cache
from pairspace.runs import evaluate_run, verify
from pairspace.train import finetune, sweep
from tests.faults.commands import result_in
from tests.helpers import DAMAGE, cli, snapshot, toy_cache

pytestmark = pytest.mark.slow


def damaged_copies(source, tmp_path, damage, rng, count):
    files = sorted(path.relative_to(source) for path in source.rglob("[!.]*") if path.is_file())
    for number, file in enumerate(rng.permutation(files)[:count]):
        copy = shutil.copytree(source, tmp_path / str(number))
        DAMAGE[damage](copy / file, int(rng.integers(1 << 30)))
        yield copy, file


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_cache_is_named_and_only_that_is_extracted(
    drawn, drawn_cache, tiny_backbone, tmp_path, damage, rng, how_many, monkeypatch
):
    expected, fill, extracted = result_in(drawn_cache.path), MissingRows.fill, []
    monkeypatch.setattr(
        MissingRows, "fill", lambda missing, *given: extracted.append(missing.count) or fill(missing, *given)
    )
    for cache, file in damaged_copies(drawn_cache.path, tmp_path, damage, rng, how_many(4, None)):
        if problems := verify(cache):
            assert file.parts[0] in problems[0] or "its labels" in problems[0], file
            with pytest.raises(PairspaceError, match=r"pairspace extract|Upgrade"):
                result_in(cache)
                open_cache(cache).thumbnails()
            if "Upgrade" in problems[0]:  # the flip fell on the version
                continue
        else:
            assert (damage, file.name) == ("flipped", "zarr.json")
        extract(drawn, cache, size=32, device="cpu", **tiny_backbone)
        assert result_in(cache) == expected and verify(cache) == []
        assert extracted.pop() in (
            (256, len(drawn_cache.dataset) % 256)
            if re.match("stage|thumbnail", str(file)) and "c" in file.parts
            else (0,)
        )


@pytest.fixture(scope="module")
def tuned(drawn, frozen_run, tmp_path_factory):
    return finetune(drawn, tmp_path_factory.mktemp("tuned") / "run", start=frozen_run.path, epochs=1, device="cpu")


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_run_is_named_and_gives_no_other_figure(tuned, tmp_path, damage, rng, how_many):
    bare = shutil.copytree(tuned.path, tmp_path / "bare", ignore=shutil.ignore_patterns("cache"))
    expected = evaluate_run(tuned).figures()
    for round_ in range(how_many(1, 10) if damage == "flipped" else 1):
        for run, file in damaged_copies(bare, tmp_path / str(round_), damage, rng, None):
            shutil.copytree(tuned.path / "cache", run / "cache")
            problems = verify(run)
            assert file.name in problems[0] if problems else damage == "flipped", file
            try:
                assert evaluate_run(run).figures() == expected
            except PairspaceError as error:
                assert problems and file.name in str(error)


def test_fine_tuning_again_repairs_the_cache_in_its_run(drawn, frozen_run, tuned):
    (tuned.path / "cache/stage4/c/1/0").unlink()
    assert "stage4/c/1/0" in cli("verify", tuned.path, fails=True).stdout
    finetune(drawn, tuned.path, start=frozen_run.path, epochs=1, device="cpu")
    assert "is whole" in cli("verify", tuned.path).stdout


def test_a_damaged_run_is_found_in_its_sweep(cache, tmp_path):
    runs = sweep(cache, tmp_path, {"seed": [0, 1]}, depth=1, epochs=1).runs
    DAMAGE["cut"](runs[1].path / "weights.safetensors", 0)
    (problem,) = verify(tmp_path)
    assert runs[1].path.name in problem


@pytest.mark.parametrize("kind", ["cache", "run"])
def test_a_newer_format_is_refused_and_left_alone(jobs, drawn_cache, frozen_run, tmp_path, kind):
    source, name, writer = (
        (drawn_cache, "zarr.json", "extract") if kind == "cache" else (frozen_run, "run.json", "train")
    )
    copy = shutil.copytree(source.path, tmp_path / "newer")
    record = json.loads((copy / name).read_text())
    record.get("attributes", record)["format_version"] = 99
    (copy / name).write_text(json.dumps(record))
    before = snapshot(copy)
    assert "Upgrade pairspace" in cli("verify", copy, fails=True).stdout
    for force in ((), ("--overwrite",)):
        assert "Upgrade pairspace" in cli(*jobs[writer][0], "--out", copy, *force, fails=True).stderr
    assert {path: held[1] for path, held in snapshot(copy).items()} == {path: held[1] for path, held in before.items()}


def test_a_cache_that_is_replaced_while_in_use_lends_no_rows(tmp_path):
    toy_cache(tmp_path / "cache")
    opened = open_cache(tmp_path / "cache")
    shutil.rmtree(tmp_path / "cache")
    toy_cache(tmp_path / "cache", seed=1)
    with pytest.raises(PairspaceError, match="replaced while it was in use"):
        opened.features()
