"""The paper's table 1: each method's published settings, vectors and selection, and the figures beside ours."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from pairspace import PairspaceError
from pairspace.backbones.load import load_backbone
from pairspace.backbones.preprocessing import Preprocessing
from pairspace.data import benchmarks
from pairspace.extract import extraction as job
from pairspace.features import FeatureSpec
from pairspace.report import write_report
from pairspace.report.quoted import dataset_key, read_quotes
from pairspace.runs import evaluate_run
from pairspace.runs.scores import score_images
from pairspace.train import baselines, published, train
from pairspace.train.recipes import resolve
from pairspace.words.vectors import find_vectors
from tests.helpers import cli, shared, small_settings, write_vectors

TINY = {"epochs": 2, "embedding": 8, "graph_width": 8, "device": "cpu"}


@pytest.fixture
def as_zappos(cache, monkeypatch):
    toy = replace(benchmarks.BENCHMARKS["ut-zappos"], shape=(4, 3), seen_pairs=int(cache.dataset.seen.sum()))
    monkeypatch.setitem(benchmarks.BENCHMARKS, "ut-zappos", toy)


@pytest.fixture
def folder(cache, tmp_path):
    (tmp_path / "vectors").mkdir()
    for width, name in enumerate(["glove.6B.300d.txt", "GoogleNews-vectors.txt", "crawl-300d-2M.vec"], 4):
        write_vectors(tmp_path / "vectors" / name, cache.dataset.vocabulary, width)
    return tmp_path / "vectors"


def test_a_table_without_vectors_says_what_it_needs_before_any_work(cache, as_zappos, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("pairspace.train.ablations.sweep", lambda *_, **__: pytest.exit("training began"))
    for heads, warned in ((["kgsp"], False), (["kgsp", "le+"], True)):
        with pytest.raises(pytest.exit.Exception):
            baselines(cache, tmp_path, heads=heads)
        assert ("folder of those files as --vectors" in caplog.text) == warned


@pytest.mark.slow
def test_each_method_gets_its_vectors_and_its_world_and_stands_beside_the_paper(cache, folder, as_zappos, tmp_path):
    table = baselines(cache, tmp_path / "t", [0, 1], vectors=folder, once=["tmn"], **TINY)
    firsts = [run for run in table.runs if not run.settings.seed]
    assert [
        (run.settings.head, run.head().task.vectors is not None and run.head().task.vectors.shape[1], run.selected_by)
        for run in firsts
    ] == [
        *(("tmn", 5, "closed_auc"), ("aop", 4, "closed_auc"), ("le+", 4, "closed_auc"), ("visprod", False, "auc")),
        *(("symnet", 6, "closed_auc"), ("compcos", 5, "closed_auc"), ("cge", 5, "auc"), ("compcos", 5, "auc")),
        ("kgsp", False, "auc"),
    ]
    blocks = write_report(table).headline
    place = next(place for place, block in enumerate(blocks) if getattr(block, "name", "") == "baselines-published")
    beside, features, settings = blocks[place : place + 3]
    assert [row["Published AUC"] for row in beside.rows] == [8.4, 13.7, 16.3, 19.7, 18.5, 20.8, 21.5, 21.3, 22.9]
    best = max(evaluate_run(run).score for run in table.runs if run.settings.head == "cge")
    assert beside.rows[6]["Best seed"].mean == pytest.approx(100 * best)
    assert features.urgent and "come from toy, and not resnet18.tv_in1k" in features.text
    assert "TMN: epochs=2 (paper: 100), patience=10 (paper: none), widths=16 (paper: 300)" in settings.text
    assert "in place of" not in settings.text
    assert "select" not in settings.text and "train_world" not in settings.text


def test_other_vectors_and_selection_are_taken_and_named(cache, folder, as_zappos, tmp_path):
    flags = ("--head", "le+,cge", "--select", "open", "--seed", 0, "--epochs", 1, "--set", "graph_width=8")
    result = cli("baselines", cache.path, "--out", tmp_path / "t", "--vectors", folder / "glove.6B.300d.txt", *flags)
    text = " ".join(result.stdout.split())
    assert "CGE: glove.6B.300d.txt in place of word2vec" in text
    assert "LE+: epochs=1 (paper: 2000), patience=200 (paper: none), select=open (paper: closed)" in text
    assert "not the paper's features" in result.stderr


@pytest.mark.slow
def test_a_data_set_is_extracted_as_the_paper_did(drawn, tiny_backbone, tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr(
        job, "load_backbone", lambda *names: asked.append(names) or load_backbone(*tiny_backbone.values())
    )
    for _ in range(2):
        (run,) = baselines(drawn, tmp_path / "t", [0], ["visprod"], epochs=1, device="cpu").runs
    assert asked[0][:2] == (published.BACKBONE, None) and run.cache().path.resolve().parent == tmp_path / "t"
    assert "cropped" not in published.unlike_features(run.spec)
    assert "cropped" in published.unlike_features(replace(run.spec, preprocessing=Preprocessing(whole=(32, 32))))
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/notes.txt").write_text("mine")
    with pytest.raises(PairspaceError, match="left alone"):
        baselines(drawn, tmp_path / "mine")
    assert [path.name for path in (tmp_path / "mine").iterdir()] == ["notes.txt"]


def test_the_papers_weights_are_known_by_their_hash():
    digest = load_backbone(published.BACKBONE).weights_hash()
    assert published.unlike_features(FeatureSpec(backbone="resnet18 (mine.pth)", weights_sha256=digest)) is None


def test_the_published_figures_are_the_papers():
    lines = shared("../spec/kg-sp-paper.txt").read_text(encoding="utf-8").splitlines()
    start = next(place for place, line in enumerate(lines) if "TMN" in line and "55.9" in line)
    rows = [line.split("\t")[2:] for line in lines[start : start + 10]]
    del rows[8]  # the fine-tuned CGE
    for column, name in enumerate(("mit-states", "ut-zappos", "cgqa")):
        cells = (row[4 * column :][:4] for row in rows)
        assert [tuple(map(float, each)) for each in cells if "NA" not in each] == [
            tuple(quote.figures.values())
            for quote in read_quotes()
            if (quote.dataset, quote.backbone) == (dataset_key(name), "ResNet18, frozen") and "KG-SP" in quote.source
        ]


def test_a_folder_of_vectors_must_leave_no_doubt(tmp_path):
    for name in ("glove.6B.50d.txt", "glove.6B.300d.txt", "word2vec-cgqa.txt", "Word2Vec-ut-zappos.txt"):
        (tmp_path / name).touch()
    assert find_vectors(tmp_path, "glove", ("ut-zappos", "300")).name == "glove.6B.300d.txt"
    assert find_vectors(tmp_path, "word2vec", ("ut-zappos", "300")).name == "Word2Vec-ut-zappos.txt"
    for family, message in (("word2vec", "several files of word2vec"), ("fasttext", "no fastText vectors")):
        with pytest.raises(PairspaceError, match=message):
            find_vectors(tmp_path, family, ("300",))


def test_cge_is_deep_on_frozen_features_and_shallow_end_to_end(cache):
    def shape(finetuning, **given):
        values = resolve({"head": "cge", **given}, "paper", cache.dataset, finetuning, lambda *_: None)
        return [values[name] for name in ("depth", "regularise_last", "graph_width", "embedding", "train_world")]

    assert shape(False) == shape(True, warm_start=True) == [3, True, 4096, 600, "closed"]
    assert shape(True) == [1, False, 600, 300, "open"]


def test_compcos_tunes_its_cutoff_on_validation_unless_one_is_given(cache, vectors, tmp_path, monkeypatch):
    monkeypatch.setattr("pairspace.train.validation.is_benchmark", lambda _: True)  # where any gain counts
    settings = small_settings("compcos", vectors) | {"recipe": "paper", "depth": 2}
    tuned = train(cache, tmp_path / "tuned", **settings)
    unseen = tuned.head().feasibility().detach().numpy()[~tuned.seen.ravel()]
    head, scores = tuned.head(), []
    features = torch.from_numpy(cache.features(tuned.settings.layers, cache.dataset.rows("val")))
    for cutoff in (-2, *np.sort(unseen)[1:]):
        head.tuned_cutoff.fill_(float(cutoff))
        scores.append(
            score_images(head, features)
            .rank(cache.dataset.labels("val"), tuned.seen, [None])[0]
            .outcomes.published()
            .auc
        )
    assert len(set(scores)) > 1 and scores[0] == pytest.approx(tuned.history[tuned.best_epoch - 1]["auc"])
    assert evaluate_run(tuned, "val").score == pytest.approx(max(scores)) == tuned.validation["auc"]
    given = train(cache, tmp_path / "given", cutoff=0.5, **settings)
    assert not given.settings.tune_cutoff and given.record.kept is None
