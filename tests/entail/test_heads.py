import itertools
import json
import math
import shutil

import numpy as np
import pytest
import torch

from pairspace import PairspaceError, entail
from pairspace.backbones.pooling import Stage, pool
from pairspace.entail.graphs import pack, words_of
from pairspace.entail.heads import ClaimHead, falsest
from pairspace.entail.training import instance_loss, structural_loss
from tests.helpers import cli, flags

pytestmark = pytest.mark.slow

E, N, C = range(3)
PAIR, LONE = entail.pair_elements("wet", "dog"), entail.amr_elements("(c / cat)")
RIDE = entail.amr_elements("(r / ride-01 :ARG0 (b / boy) :ARG1 (m / motorcycle :quant 2))")


def packed(claims):
    return pack(claims, {word: row for row, word in enumerate(words_of([PAIR, LONE, RIDE]))})


def sigmoid(x):
    return 1 / (1 + math.exp(-x))


def not_(logits, label):
    return -math.log(1 - sigmoid(logits[label]))


def is_(logits, label):
    return (-math.log(sigmoid(logits[label])) + sum(not_(logits, other) for other in {E, N, C} - {label})) / 3


def test_a_neutral_claim_by_hand():
    """σ(0) = 1/2 and σ(ln 3) = 3/4. The state is the likeliest to be neutral, and its tuple says entailed."""
    three = math.log(3)
    logits, graphs = torch.tensor([[[three, 0, 0], [0, three, 0], [three, 0, 0]]]), packed([PAIR])
    is_likeliest = (math.log(4 / 3) + 2 * math.log(2)) / 3
    assert instance_loss(logits, graphs, torch.tensor([N])).item() == pytest.approx(math.log(2) + is_likeliest)
    terms = [is_likeliest, (math.log(2) + math.log(4) + math.log(2)) / 3, math.log(4)]
    assert structural_loss(logits, graphs).item() == pytest.approx(0.75 * np.mean(terms))


@pytest.mark.parametrize("seed", range(20))
def test_losses_match_loops(seed):
    rng = np.random.default_rng(seed)
    claims, labels = [(PAIR, LONE, RIDE)[kind] for kind in rng.integers(3, size=4)], rng.integers(3, size=4)
    logits, instance, terms = 3 * rng.normal(size=(4, max(map(len, claims)), 3)), [], []
    for elements, label, padded in zip(claims, labels, logits, strict=True):
        own = padded[: len(elements)]
        one = is_(own[own[:, label].argmax()], label)
        instance.append([np.mean([is_(k, E) for k in own]), np.mean([not_(k, C) for k in own]) + one, one][label])
        for e, n in ((own[place], own[node]) for place, element in enumerate(elements) for node in element.nodes):
            terms += [sigmoid(e.max()) * term for term in {E: [is_(n, E)], N: [not_(n, C)], C: []}[e.argmax()]]
            terms += [sigmoid(n.max()) * term for term in {E: [], N: [not_(e, E)], C: [is_(e, C)]}[n.argmax()]]
    assert instance_loss(torch.tensor(logits), packed(claims), torch.tensor(labels)).item() == pytest.approx(
        np.mean(instance)
    )
    assert structural_loss(torch.tensor(logits), packed(claims)).item() == pytest.approx(np.mean(terms or [0]))


def test_the_falsest_label_by_enumeration():
    logits, expected = torch.randn(1, 4, 3), torch.zeros(3)
    for labels in itertools.product(range(3), repeat=3):
        expected[max(labels)] += logits.softmax(2)[0, range(3), labels].prod()
    torch.testing.assert_close(falsest(logits, torch.tensor([[True, True, True, False]]))[0].exp(), expected)


def test_padding_changes_no_logit():
    head, regions, words = ClaimHead((4, 6, 5), 0.3).eval(), torch.randn(2, 4, 6), torch.randn(20, 5)
    alone, beside = head(regions[:1], packed([PAIR]), words), head(regions, packed([PAIR, RIDE]), words)
    torch.testing.assert_close(alone, (beside[0][:1, :3], beside[1][:1]), atol=1e-5, rtol=1e-4)


def test_regions_are_the_means_of_a_grid():
    positions = torch.arange(32.0).view(1, 16, 2)
    (regions,) = pool([Stage(positions)], ["stage1.grid2"])
    assert regions.view(4, 2).tolist() == positions.view(2, 2, 2, 2, 2).mean((1, 3)).view(4, 2).tolist()


@pytest.fixture(scope="module")
def claim_cache(drawn, tmp_path_factory):
    folder = tmp_path_factory.mktemp("claims")
    cli("entail", "claims", drawn, "--out", folder / "claims.csv")
    cli("entail", "extract", folder / "claims.csv", *flags(out=folder / "cache", size=64, grid=2))
    return folder / "cache"


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_elements_are_learnt_from_claim_labels_and_predict_agrees(claim_cache, drawn, tmp_path, device):
    for control in ("none", "text-only", "shuffled"):
        cli("entail", "train", claim_cache, *flags(out=tmp_path / control, control=control, epochs=15, device=device))
    figures = json.loads(cli("entail", "evaluate", tmp_path / "none", "--json", "--out", tmp_path / "report").stdout)
    assert figures["recall"] > 0.75 and figures["recall_neutral"] is None
    assert all(entail.evaluate(tmp_path / name).as_dict()["recall"] < 0.62 for name in ("text-only", "shuffled"))
    assert (tmp_path / "report/figures/elements.png").exists() and "is whole" in cli("verify", tmp_path / "none").stdout

    judgement = entail.evaluate(tmp_path / "none")
    both = [
        (claim, own)
        for claim, own in zip(judgement.claims, judgement.verdicts, strict=True)
        if claim.elements == judgement.claims[0].elements
    ]
    object_, state = (element.words[0] for element in both[0][0].elements[:2])
    photos = [drawn / "images" / claim.image for claim, _ in both]
    found = json.loads(
        cli("entail", "predict", tmp_path / "none", *photos, *flags(state=state, object=object_), "--json").stdout
    )
    assert [[entail.LABELS.index(each["label"]) for each in own["elements"]] for own in found] == [
        own for _, own in both
    ]
    claim = flags(state=state, object=object_)
    good, gone = json.loads(
        cli("entail", "predict", tmp_path / "none", photos[0], "gone.png", *claim, "--json", fails=True).stdout
    )
    assert good["label"] == found[0]["label"] and gone["label"] == "cannot be read: missing"
    assert "another kind" in cli("evaluate", tmp_path / "none", fails=True).stderr
    with pytest.raises(PairspaceError, match="blind to photos"):
        entail.predict(tmp_path / "text-only", photos, amr="(c / circle)")


def test_a_seed_repeats_its_run_and_another_run_is_not_replaced(claim_cache, tmp_path):
    first, second = (entail.train(claim_cache, tmp_path / name, epochs=1, device="cpu") for name in "ab")
    assert first.record.checksums == second.record.checksums
    with pytest.raises(PairspaceError, match="holds another run"):
        entail.train(claim_cache, tmp_path / "a", epochs=1, structural_weight=0)


def test_a_photo_in_two_splits_is_refused(tmp_path):
    (tmp_path / "c.csv").write_text("image,split,state,object,label\na.jpg,train,wet,dog,e\na.jpg,test,dry,dog,c\n")
    with pytest.raises(PairspaceError, match=r"two splits: a\.jpg"):
        entail.extract_claims(tmp_path / "c.csv", tmp_path / "cache")


@pytest.mark.parametrize("file", ["claims.json", "words.zarr/zarr.json", "photos.zarr/stage4.grid2/c/0/0"])
def test_damage_to_a_cache_of_claims_is_named(claim_cache, tmp_path, file):
    copy = shutil.copytree(claim_cache, tmp_path / "copy")
    assert "is whole" in cli("verify", copy).stdout
    (copy / file).write_bytes(b"{")
    assert file.split("/")[0] in cli("verify", copy, fails=True).stdout
