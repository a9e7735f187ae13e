"""Caches and runs that a release wrote open whole, give what they gave, and count as done."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest

from pairspace.runs import verify
from pairspace.storage.files import read_versioned, write_manifest
from tests.release.record import WORK
from tests.release.stored import contents, run

# Float32 sums differ in their last digits between CPUs, and training compounds that.
READING, TRAINING = 2e-4, 2e-3


def differences(found, expected, tolerance, place=""):
    """Where `found` departs from `expected`. It may have more keys."""
    if isinstance(expected, dict) and isinstance(found, dict):
        for key, value in expected.items():
            yield from differences(found.get(key, "absent"), value, tolerance, f"{place}.{key}")
    elif isinstance(expected, list) and isinstance(found, list) and len(found) == len(expected):
        for number, pair in enumerate(zip(found, expected, strict=True)):
            yield from differences(*pair, tolerance, f"{place}[{number}]")
    elif found != (pytest.approx(expected, rel=tolerance, abs=tolerance) if isinstance(expected, float) else expected):
        yield f"{place} was {expected!r}, and is {found!r}"


def costly_files(out):
    """Trained weights and extracted chunks. A file that is written again has a new time, even with the same bytes."""
    patterns = ("weights.safetensors", "stage*/c/*/0", "stage*/c.*", "embedding/c/*/0")
    return {path: path.stat().st_mtime_ns for pattern in patterns for path in Path(out).rglob(pattern)}


def with_its_settings(command, out):
    """Recipes change, so a command that trains takes its settings from the stored run, as the changelog advises."""
    if command.startswith("ablate masking"):  # it sets its own grid, and so takes no run's settings
        return f"{command} --depth 3 --balance 0"
    if not re.match(r"(--plugin \S+ )?(train|sweep|finetune) ", command):
        return command
    return f"{command} --config {shlex.quote(str(min(Path(out).rglob('run.json'))))}"


def unsure_if_unlikely(prediction):
    """A recorded prediction, with the one reason to be unsure that its release lacked."""
    if prediction.get("unsure") is False and prediction["pairs"][0]["probability"] < 0.5:
        return prediction | {"unsure": True, "reason": "likelier wrong than right"}
    return prediction


def test_the_comparison_notices_a_change():
    expected = {"pairs": [{"state": "wet", "score": 0.5}]}
    assert not list(differences({"pairs": [{"state": "wet", "score": 0.50001, "new": 1}]}, expected, READING))
    for pairs in ([], [{"state": "wet"}], [{"state": "dry", "score": 0.5}], [{"state": "wet", "score": 0.501}]):
        assert list(differences({"pairs": pairs}, expected, READING))


def test_each_is_whole_and_holds_what_it_held(written):
    assert not WORK.exists(), f"Runs would find their files in {WORK}, and not in the copy."
    for out, output in written["outputs"].items():
        assert verify(out) == [] and output["contents"]
        assert list(differences(contents(out), output["contents"], READING, out)) == []


def test_figures_and_predictions_are_as_they_were(written):
    for output in written["outputs"].values():
        for command, expected in output["printed"].items():
            if "runs/knn" in command and "exact" in expected:  # its votes tie, and faiss's last digit breaks the ties
                expected = {key: value for key, value in expected.items() if key != "exact"}
            if re.match(r"(--plugin \S+ )?predict ", command):  # these releases always added validation's bias
                command += " --bias validation"
                expected = list(map(unsure_if_unlikely, expected))
            found = json.loads(run(command).stdout)
            if "unsure_images" in expected:  # which that reason adds to
                assert found["unsure_images"] >= expected["unsure_images"]
                expected = expected | {"unsure_images": found["unsure_images"]}
            assert list(differences(found, expected, READING)) == [], command


@pytest.mark.slow
def test_an_unfinished_run_resumes_to_the_result_that_the_release_got(written):
    for unfinished in written["unfinished"]:
        out = unfinished["command"].split()[-1]
        assert "unfinished" in verify(out)[0]
        resumed = run(with_its_settings(unfinished["command"], out))
        assert re.search(rf"Resuming .*epoch {unfinished['epochs'] + 1}\b", resumed.stderr)
        expected = written["outputs"][unfinished["ends_as"]]["contents"]
        assert list(differences(contents(out), expected, TRAINING, out)) == []


@pytest.mark.parametrize("version", ["0.2.0"], indirect=True)
def test_a_fit_to_photos_that_was_stopped_is_finished(written, monkeypatch):
    """The release recorded nothing of the features until the end."""
    monkeypatch.setattr("pairspace.runtime.hardware.has_bfloat16", lambda _: False)  # as where it was recorded
    out = shutil.copytree("fitted-dino", "stopped", ignore=shutil.ignore_patterns("*.safetensors", "report"))
    record, version = read_versioned(Path(out, "run.json"), "run", 2)
    del record["checksums"]
    record |= {"status": "training", "feature_width": 0}
    record["settings"]["layers"] = []
    record["cache"] |= {"identity": "", "extraction": {}}
    record["fit"] = {name: record["fit"][name] for name in ("request", "own_cache", "partial")}
    write_manifest(Path(out, "run.json"), "run", version, record)
    assert "unfinished" in verify(out)[0]
    output = written["outputs"]["fitted-dino"]
    run(f"{output['command']} --out {out}")
    run(f"{output['command']} --out fresh --recipe quick")
    assert verify(out) == [] and list(differences(contents(out), contents("fresh"), TRAINING, out)) == []


@pytest.mark.parametrize("version", ["0.1.0", "0.2.0"], indirect=True)
def test_an_own_head_trains_as_it_did(written):
    output = written["outputs"]["runs/word-sum"]
    run(f"{with_its_settings(output['command'], 'runs/word-sum')} --out again")
    assert list(differences(contents("again"), output["contents"], TRAINING)) == []


@pytest.mark.slow
def test_repeating_a_command_finds_it_done(written):
    """Each cache comes before its runs, which are still done once its command has been repeated."""
    for out, output in written["outputs"].items():
        before = costly_files(out)
        run(with_its_settings(output["command"], out))
        assert costly_files(out) == before, out
        assert before or out in ("imported.zarr", "joined.zarr")
        assert list(differences(contents(out), output["contents"], READING, out)) == []
