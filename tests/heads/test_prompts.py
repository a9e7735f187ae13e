"""The shared space and the heads that use it, on tiny random models, against the transformers library's own results."""

import json
import pickle
import shutil
import sqlite3
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from pairspace import PairspaceError
from pairspace.data import read_dataset
from pairspace.extract import extract, neighbors_of_text
from pairspace.extract.images import load_pixels
from pairspace.feasibility import build_feasibility
from pairspace.features import join_caches
from pairspace.heads import HEADS, Batch
from pairspace.heads.registry import build_head
from pairspace.report import write_report
from pairspace.runs import Predictor, evaluate_run, open_run
from pairspace.runtime.plugins import load_plugin
from pairspace.train import finetune, train
from pairspace.train.plan import Planner
from pairspace.words import text_encoder
from pairspace.words.text_encoder import TextEncoder
from tests.eval.brute_force import BruteForce
from tests.helpers import cli, train_until_interrupted, write_scores
from tests.vision_language import Library, save_dual_model

pytestmark = pytest.mark.slow

EXACT = {"device": "cpu", "precision": "float32"}
CSP = {"head": "csp", "epochs": 2, "batch_size": 64, **EXACT}


@pytest.fixture(scope="module", params=["clip", "siglip"])
def model(request, tmp_path_factory):
    return save_dual_model(tmp_path_factory.mktemp(request.param), request.param)


@pytest.fixture(scope="module")
def library(model):
    return Library(model)


@pytest.fixture(scope="module")
def dataset(drawn):
    return read_dataset(drawn).subset(np.arange(0, 540, 3))


@pytest.fixture(scope="module")
def cache(model, dataset, tmp_path_factory):
    return extract(dataset, tmp_path_factory.mktemp("shared") / "cache", backbone=model, **EXACT)


@pytest.fixture(scope="module")
def runs(cache, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    return {"zero-shot": train(cache, folder / "z", head="zero-shot"), "csp": train(cache, folder / "c", **CSP)}


def files(dataset, rows):
    return [dataset.root / dataset.images[row] for row in rows]


def unit_features(cache, rows=None):
    return F.normalize(torch.from_numpy(cache.features(["embedding"], rows)))


def prompts(states, objects, template="a photo of {} {}"):
    return [template.format(state, object_) for state in states for object_ in objects]


def slow_soft_prompts(library, state_vectors, object_vectors):
    """Each pair alone, with its two vectors written into the model's table of tokens."""
    ids = library.tokenizer("a photo of pink ring", return_tensors="pt", **library.padding).input_ids
    slots = torch.tensor(library.tokenizer.convert_tokens_to_ids(["pink", "ring"]))
    table, rows = library.model.text_model.embeddings.token_embedding, []
    own = table._parameters.pop("weight")
    for pair in zip(state_vectors, object_vectors, strict=True):
        table.weight = own.detach().index_put((slots,), torch.stack(pair))
        rows.append(library.model.get_text_features(input_ids=ids).pooler_output)
    table.weight = own
    return F.normalize(torch.cat(rows))


def test_a_cache_holds_the_librarys_embedding_beside_the_layers_that_heads_had(cache, library, dataset):
    preprocessing = cache.spec.preprocessing
    expected = library.photos([load_pixels(file, preprocessing).copy() for file in files(dataset, range(5))])
    np.testing.assert_allclose(cache.features(["embedding"], np.arange(5)), expected, atol=1e-5)
    assert np.array_equal(cache.features(), cache.features(["stage2"])) and cache.features(["all"]).shape[1] == 4 * 16


def test_a_cache_from_before_the_embedding_goes_on_without_it(model, dataset, tmp_path):
    few = dataset.subset(np.arange(0, 180, 4))
    older = extract(few, tmp_path / "c", backbone=model, layers="stage1.std+stage2.std+stage1+stage2", **EXACT)
    assert extract(few, tmp_path / "c", backbone=model, **EXACT).identity == older.identity
    with pytest.raises(PairspaceError, match=r"no layer `embedding`.*Extract a new cache"):
        train(older, tmp_path / "run", head="zero-shot")


def test_other_backbones_have_no_embedding(dataset, tiny_backbone, drawn_cache, tmp_path):
    with pytest.raises(PairspaceError, match="needs CLIP or SigLIP"):
        extract(dataset, tmp_path / "c", layers="embedding", size=32, **tiny_backbone)
    with pytest.raises(PairspaceError, match="A search by phrase compares photos with text"):
        neighbors_of_text(drawn_cache, "red")


@torch.no_grad()
def test_zero_shot_scores_are_the_models_own_logits(cache, runs, library, dataset):
    rows, vocabulary = dataset.rows("test"), dataset.vocabulary
    expected = (
        library.scale * unit_features(cache, rows) @ library.texts(prompts(vocabulary.states, vocabulary.objects)).T
    )
    scores = open_run(runs["zero-shot"].path).head().scorer()(torch.from_numpy(cache.features(["embedding"], rows)))
    torch.testing.assert_close(scores, expected, atol=1e-4, rtol=0)
    brute, evaluation = (
        BruteForce(scores.numpy(), *dataset.labels("test"), dataset.seen, None, 1),
        evaluate_run(runs["zero-shot"]),
    )
    assert evaluation.predicted_pairs().tolist() == [top[0] for top in brute.top(evaluation.bias)]


@torch.no_grad()
def test_templates_are_averaged_and_those_of_one_name_give_a_product(cache, library, dataset, tmp_path):
    features, (states, objects) = unit_features(cache), (dataset.vocabulary.states, dataset.vocabulary.objects)
    several = train(cache, tmp_path / "a", head="zero-shot", templates="{State} {object} | a  {object} of {state}|")
    mean = library.texts(prompts(states, objects, "{} {}")) + library.texts(prompts(states, objects, "a {1} of {0}"))
    expected = library.scale * features @ F.normalize(mean).T
    torch.testing.assert_close(several.head().scorer()(features), expected, atol=1e-4, rtol=0)

    product = train(cache, tmp_path / "b", head="zero-shot", templates="something {state} | a {object}").head()
    texts = [f"something {state}" for state in states], [f"a {name}" for name in objects]
    expected = [(library.scale * features @ library.texts(own).T).softmax(1) for own in texts]
    assert product.factorises
    torch.testing.assert_close([*product(features)], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        *(({"templates": text}, "Put both") for text in ("a photo", "{state}", "{state}|{state} {object}", "|")),
        ({"templates": "a " * 20 + "{state} {object}"}, r"has 2\d tokens.*reads 12"),
        ({"templates": "{state} {objet}"}, "have a slot {objet}"),
        ({"layers": "stage2"}, "reads the frozen layer embedding"),
        ({"standardise": True}, "always has standardise False"),
    ],
)
def test_what_would_spoil_the_comparison_with_text_is_refused(settings, message, cache, tmp_path):
    with pytest.raises(PairspaceError, match=message):
        train(cache, tmp_path / "run", head="zero-shot", **settings)


def test_prompt_heads_are_not_fine_tuned(model, dataset, tmp_path):
    with pytest.raises(PairspaceError, match="reads the frozen layer"):
        finetune(dataset, tmp_path / "run", backbone=model, head="csp")


def test_prompts_are_embedded_once_and_a_damaged_store_is_named(runs, model, tmp_path, monkeypatch):
    run = runs["zero-shot"]
    expected = evaluate_run(run.path).score
    with monkeypatch.context() as patch:
        patch.setattr(text_encoder, "_load", None)
        assert evaluate_run(run.path).score == expected
    monkeypatch.setenv("PAIRSPACE_HOME", str(tmp_path))
    assert evaluate_run(run.path).score == pytest.approx(expected)
    (own,) = (tmp_path / "prompts").iterdir()
    with sqlite3.connect(own) as db:
        db.execute("UPDATE prompts SET embedding = zeroblob(length(embedding)) WHERE rowid = 3")
    db.close()
    for _ in range(2):
        with pytest.raises(PairspaceError, match=rf"{own.name}.*delete it"):
            evaluate_run(run.path)
        own.write_bytes(b"not a database" * 100)


def test_a_model_that_has_changed_is_refused(model, dataset, library, tmp_path, monkeypatch):
    own = str(shutil.copytree(model, tmp_path / "model"))
    cache = extract(dataset, tmp_path / "cache", backbone=own, **EXACT)
    run = train(cache, tmp_path / "run", head="zero-shot")
    changed = Library(own).model
    changed.text_model.final_layer_norm.bias.data += 1
    changed.save_pretrained(own)
    with pytest.raises(PairspaceError, match="text_encoder"):
        train(cache, tmp_path / "run", head="zero-shot")
    monkeypatch.setenv("PAIRSPACE_HOME", str(tmp_path))
    with pytest.raises(PairspaceError, match=r"text encoder of .* has changed"):
        evaluate_run(run.path)
    save_dual_model(own, changed.config.model_type, seed=1)
    with pytest.raises(PairspaceError, match="no longer has the weights"):
        train(cache, tmp_path / "other", head="zero-shot")


def test_a_model_whose_folder_has_moved_is_found_in_the_current_one(model, dataset, tmp_path, monkeypatch):
    own = shutil.copytree(model, tmp_path / "model")
    cache = extract(dataset, tmp_path / "cache", backbone=str(own), **EXACT)
    run, photo = train(cache, tmp_path / "run", head="zero-shot").path, cache.dataset.root / cache.dataset.images[0]

    def answers():
        predictor = Predictor(run, device="cpu", new_states=["pink"])
        return predictor([photo]), neighbors_of_text(cache, "a red star", device="cpu")

    before = answers()
    (tmp_path / "elsewhere").mkdir()
    moved = own.rename(tmp_path / "elsewhere/model")
    monkeypatch.setenv("PAIRSPACE_HOME", str(tmp_path))  # no prompt is kept there
    with pytest.raises(PairspaceError, match=r"no longer at .* under the name model"):
        answers()
    monkeypatch.chdir(moved.parent)
    assert answers() == before
    save_dual_model(moved, Library(moved).model.config.model_type, seed=1)
    with pytest.raises(PairspaceError, match=r"does not have the weights|has changed"):
        answers()


def test_zero_shot_needs_no_training_photos(model, dataset, cache, runs, tmp_path):
    held_out = extract(dataset, tmp_path / "c", backbone=model, held_out_only=True, **EXACT)
    run = train(held_out, tmp_path / "run", head="zero-shot")
    assert not len(held_out.dataset.rows("train"))
    assert evaluate_run(run).figures() == pytest.approx(evaluate_run(runs["zero-shot"]).figures())
    with pytest.raises(PairspaceError, match="without --held-out-only"):
        train(held_out, tmp_path / "csp", **CSP)
    with pytest.raises(PairspaceError, match="would lose them"):
        extract(dataset, cache.path, backbone=model, held_out_only=True, **EXACT)


def test_another_size_than_the_models_own_is_warned_of(model, dataset, tmp_path, caplog):
    extract(dataset, tmp_path / "own", backbone=model, held_out_only=True, **EXACT)
    assert "learnt to match text" not in caplog.text
    extract(dataset, tmp_path / "other", backbone=model, held_out_only=True, size=64, **EXACT)
    assert "learnt to match text" in caplog.text


def test_with_no_seen_pair_the_figure_is_accuracy(model, dataset, library, tmp_path):
    held_out = dataset.subset(np.flatnonzero(dataset.splits))
    cache = extract(held_out.with_splits(held_out.splits), tmp_path / "c", backbone=model, **EXACT)
    run, vocabulary = train(cache, tmp_path / "run", head="zero-shot"), dataset.vocabulary
    scores = (
        unit_features(cache, held_out.rows("test")) @ library.texts(prompts(vocabulary.states, vocabulary.objects)).T
    )
    result = json.loads(cli("evaluate", run.path, "--json").stdout)
    assert result["accuracy"] == pytest.approx(np.mean(scores.argmax(1).numpy() == held_out.true_pairs("test")))
    assert result["labels"] == "none" and "artial labels" not in write_report(run.path).path.read_text()


@pytest.mark.parametrize("most_at_once", [128, 4])
def test_csp_has_the_loss_and_the_gradients_of_its_formula(most_at_once, cache, library, dataset, monkeypatch):
    monkeypatch.setattr(text_encoder, "_MOST_AT_ONCE", most_at_once)
    monkeypatch.setattr(text_encoder, "_BATCH", 5)
    plan, rows = Planner(cache, "paper").plan({"head": "csp", "dropout": 0}), dataset.rows("train")
    head, features = build_head(plan.task, plan.settings), torch.from_numpy(cache.features(["embedding"], rows))
    head.noise.seed([0], torch.device("cpu"))
    loss = head.loss(Batch(features, *(torch.from_numpy(each).long() for each in dataset.labels("train"))))

    pairs = np.argwhere(dataset.seen).tolist()
    texts = slow_soft_prompts(library, [head.states[s] for s, _ in pairs], [head.objects[o] for _, o in pairs])
    targets = torch.tensor([pairs.index([*labels]) for labels in zip(*dataset.labels("train"), strict=True)])
    expected = F.cross_entropy(library.scale * F.normalize(features) @ texts.T, targets)
    found, slow = ([each, *torch.autograd.grad(each, [head.states, head.objects])] for each in (loss, expected))
    torch.testing.assert_close(found, slow, atol=1e-5, rtol=1e-3)


@torch.no_grad()
def test_csp_begins_as_zero_shot_from_the_mean_of_each_names_tokens(cache, runs, library, tmp_path):
    plan, features = Planner(cache, "paper").plan({"head": "csp"}), unit_features(cache)
    scores = build_head(plan.task, plan.settings).eval().scorer()(features)
    torch.testing.assert_close(scores, runs["zero-shot"].head().scorer()(features), atol=1e-4, rtol=0)
    (tmp_path / "aliases.csv").write_text("name,alias\nblue,pink ring\n")
    plan = Planner(cache, "paper").plan({"head": "csp", "aliases": tmp_path / "aliases.csv"})
    table = library.model.text_model.embeddings.token_embedding.weight
    expected = table[library.tokenizer.convert_tokens_to_ids(["pink", "ring"])].mean(0)
    torch.testing.assert_close(build_head(plan.task, plan.settings).states[0], expected)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_csp_learns_and_its_stored_run_scores_with_its_learnt_tokens(device, cache, library, tmp_path):
    run = train(cache, tmp_path / "run", **CSP | {"epochs": 6, "lr": 0.3, "average": True, "device": device})
    head, features = open_run(run.path).head(), unit_features(cache)
    texts = slow_soft_prompts(library, head.states.repeat_interleave(6, dim=0), head.objects.repeat(6, 1))
    torch.testing.assert_close(head.scorer()(features), library.scale * features @ texts.T, atol=1e-3, rtol=0)
    assert run.history[-1]["loss"] < 0.95 * run.history[0]["loss"]
    assert evaluate_run(run, "val", device=device).score == pytest.approx(run.validation["auc"])


def test_csp_resumes_and_follows_float32_in_half_precision(cache, runs, tmp_path):
    train_until_interrupted(1, cache, tmp_path / "cut", **CSP)
    assert train(cache, tmp_path / "cut", **CSP).history == runs["csp"].history
    half = train(cache, tmp_path / "half", **CSP | {"precision": "bfloat16"})
    assert half.history[0]["loss"] == pytest.approx(runs["csp"].history[0]["loss"], rel=0.03)


@torch.no_grad()
@pytest.mark.parametrize("name", ["zero-shot", "csp"])
def test_new_words_are_scored_by_their_prompts_and_leave_the_others_as_they_were(name, runs, cache, library, dataset):
    predictor = Predictor(runs[name].path, new_states="Pink", new_objects=["ring"], device="cpu")
    features = unit_features(cache, np.arange(4))
    scores = predictor.classifier.head.scorer()(features).unflatten(1, (7, 7))
    torch.testing.assert_close(scores[:, :6, :6].flatten(1), runs[name].head().scorer()(features), atol=1e-4, rtol=0)
    expected = library.scale * features @ library.texts(["a photo of pink ring"])[0]
    torch.testing.assert_close(scores[:, 6, 6], expected, atol=1e-4, rtol=0)
    (prediction,) = predictor(files(dataset, [0]), 49)
    assert sum(guess.probability for guess in prediction.pairs) == pytest.approx(1, abs=1e-4)
    assert [guess.seen for guess in prediction.pairs if guess.state == "Pink"] == [False] * 7


def test_new_words_from_the_command_line(runs, cache, dataset, tmp_path):
    scores = write_scores(tmp_path / "scores.csv", dataset.vocabulary, -np.ones((6, 6)) + 2 * np.eye(6))
    masked, (photo,) = train(cache, tmp_path / "masked", head="zero-shot", feasibility=scores), files(dataset, [0])
    for run, more in ((masked, []), (runs["csp"], ["--feasibility", scores])):
        (result,) = json.loads(
            cli("predict", run.path, photo, "--new-object", "ring", "--topk", 99, "--json", *more).stdout
        )
        assert len(result["pairs"]) == (dataset.seen | np.eye(6, dtype=bool)).sum() + 6
    for flags, message in (
        (["--new-state", "RED"], "already there, as 'red'"),
        (["--new-state", "pink", "--world", "seen"], "open world"),
    ):
        assert message in cli("predict", masked.path, photo, *flags, fails=True).stderr
    plain = train(cache, tmp_path / "kgsp", epochs=1, depth=1)
    assert "--head zero-shot" in cli("predict", plain.path, photo, "--new-state", "pink", fails=True).stderr


def test_photos_are_found_by_a_phrase(cache, library, dataset):
    pytest.importorskip("faiss")
    cosines = unit_features(cache) @ library.texts(["a red star"])[0]
    (result,) = json.loads(cli("neighbors", cache.path, "--text", "A red star", "--topk", 3, "--json").stdout)
    assert result["text"] == "A red star"
    assert [each["neighbor"] for each in result["neighbors"]] == [*map(str, files(dataset, cosines.topk(3).indices))]
    assert "A red star" in cli("neighbors", cache.path, "--text", "A red star").stdout
    assert "either photos or --text" in cli("neighbors", cache.path, fails=True).stderr


@torch.no_grad()
def test_the_caches_encoder_gives_word_vectors_and_feasibility(cache, library, dataset):
    states, objects = library.texts(dataset.vocabulary.states), library.texts(dataset.vocabulary.objects)
    plan = Planner(cache, "paper").plan({"head": "compcos"})
    np.testing.assert_allclose(plan.task.vectors, torch.cat([states, objects]), atol=1e-5)
    np.testing.assert_allclose(build_feasibility(cache.path).scores, states @ objects.T, atol=1e-5)


def test_a_joined_cache_keeps_the_shared_space(cache, runs, dataset, tiny_backbone, tmp_path):
    other = extract(dataset, tmp_path / "other", size=32, **tiny_backbone)
    run = train(join_caches([other, cache], tmp_path / "both"), tmp_path / "run", head="zero-shot")
    assert run.settings.layers == ("2_embedding",) and run.history == runs["zero-shot"].history


def test_half_precision_follows_float32_and_is_kept_apart(model, library, tmp_path, monkeypatch):
    monkeypatch.setenv("PAIRSPACE_HOME", str(tmp_path))
    monkeypatch.setattr(text_encoder, "inference_precision", lambda *_: "bfloat16")
    half, full = (TextEncoder.load(model, precision=name).embed(["a red star"]) for name in ("bfloat16", "float32"))
    torch.testing.assert_close(full, library.texts(["a red star"]))
    assert 0 < torch.dist(half, full) < 0.05


def test_an_encoder_travels_without_its_weights(model):
    encoder = TextEncoder.load(model)
    packed = pickle.dumps(encoder)
    assert len(packed) < 1000
    torch.testing.assert_close(pickle.loads(packed).token_means(["red"]), encoder.token_means(["red"]))


def test_coop_starts_as_zero_shot_and_learns_only_its_prefix(cache, runs, tmp_path):
    plan = Planner(cache, "default").plan({"head": "coop"})
    head = build_head(plan.task, plan.settings).eval()
    features = unit_features(cache, np.arange(9))
    expected = runs["zero-shot"].head().scorer()(features)
    some = torch.tensor([0, 7, 30])
    torch.testing.assert_close(head.scorer(some)(features), expected[:, some], atol=1e-4, rtol=0)
    torch.testing.assert_close(head.scorer()(features), expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(runs["zero-shot"].head().scorer(some)(features), expected[:, some], atol=1e-4, rtol=0)

    run = train(cache, tmp_path / "coop", **CSP | {"head": "coop"})
    trained = run.load_head()
    assert run.history[-1]["loss"] < run.history[0]["loss"] and run.record.parameters == 3 * 16
    assert trained.states.equal(head.states) and not trained.prefix.equal(head.prefix)
    wider = Predictor(run, new_states="pink").classifier.head
    torch.testing.assert_close(wider.scorer()(features)[:, :36], trained.scorer()(features), atol=1e-4, rtol=0)


def test_the_example_reads_the_embedding_beside_the_patches(model, dataset, tmp_path):
    load_plugin(Path(__file__).parents[2] / "examples/patch_prompts.py")
    layers = "embedding+stage2.tokens"
    cache = extract(dataset, tmp_path / "c", backbone=model, layers=layers, **EXACT)
    try:
        run = train(cache, tmp_path / "run", head="patch-prompts", layers=layers, epochs=6, batch_size=16, lr=1e-2)
        rows = dataset.rows("test")[:4]
        named = Predictor(run, bias="validation")(files(dataset, rows), topk=1)
        assert [photo.pairs[0].state for photo in named] == evaluate_run(run).table().state_1[:4].tolist()
        assert run.history[-1]["loss"] < 0.8 * run.history[0]["loss"]
    finally:
        del HEADS["patch-prompts"]
