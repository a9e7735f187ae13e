import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from pairspace import entail
from pairspace.data import read_dataset
from pairspace.entail.aligned_head import AlignedHead, beyond
from pairspace.entail.batches import pack, words_of
from pairspace.entail.losses import instance_loss
from tests.helpers import cli, flags
from tests.vision_language import Library, save_dual_model

E, N, C = range(3)
RIDE = entail.amr_elements("(r / ride-01 :ARG0 (b / boy :mod (s / small)) :ARG1 (h / horse) :location (p / park))")


def test_a_tuple_is_put_into_words_by_its_role():
    assert {each.phrase for each in RIDE if each.nodes} == {"boy ride", "small boy", "ride horse", "ride in park"}
    assert entail.pair_elements("Faux.Fur", "Boots")[2].phrase == "faux fur boots"


@pytest.mark.parametrize("seed", range(5))
def test_what_a_phrase_has_beyond_its_words_is_the_residual_of_least_squares(seed):
    phrase, first, second = F.normalize(torch.randn(3, 8, generator=torch.Generator().manual_seed(seed)))
    for words in (torch.stack([first, second], 1), first[:, None]):
        rest = phrase - words @ torch.linalg.lstsq(words, phrase[:, None]).solution[:, 0]
        torch.testing.assert_close(beyond(phrase, first, words[:, -1]), rest / rest.norm(), atol=1e-3, rtol=0)


def test_padding_changes_no_logit():
    pair = entail.pair_elements("wet", "dog")
    rows = {word: row for row, word in enumerate(words_of([pair, RIDE], True))}
    head, photos, words = AlignedHead((1, 6, 6), 0.3).eval(), torch.randn(2, 1, 6), torch.randn(len(rows), 6)
    alone, beside = (head(photos[: len(own)], pack(own, rows, phrases=True), words) for own in ([pair], [pair, RIDE]))
    torch.testing.assert_close(alone, (beside[0][:1, :3], beside[1][:1]), atol=1e-5, rtol=1e-4)


def test_a_wrong_relation_is_blamed_on_the_tuple_and_a_wrong_word_on_its_node():
    """In this space a photo of two things is the sum of their phrases, and a phrase its words and a little more."""
    torch.manual_seed(0)
    states, objects = "abcdef", "uvwxyz"
    vectors = {word: torch.randn(256) for word in (*states, *objects, "mod")}
    vectors |= {f"{s} {o}": vectors[s] + vectors[o] + torch.randn(256) for s in states for o in objects}
    kinds = {(0, 0): [E, E, E], (1, 1): [E, E, E], (0, 1): [E, E, C], (2, 0): [E, C, C], (1, 2): [C, E, C]}
    rng, photos, claims = np.random.default_rng(0), [], []
    for _ in range(60):
        s, o = rng.permutation([*states]), rng.permutation([*objects])
        photos += [vectors[f"{s[0]} {o[0]}"] + vectors[f"{s[1]} {o[1]}"]] * len(kinds)
        claims += [entail.pair_elements(s[state], o[object_]) for state, object_ in kinds]
    graphs, truths = (
        pack(claims, dict(map(reversed, enumerate(vectors))), phrases=True),
        torch.tensor([*kinds.values()] * 60),
    )
    inputs, head = (
        (torch.stack(photos)[:, None], graphs, torch.stack([*vectors.values()])),
        AlignedHead((1, 256, 256), 0),
    )
    head.fit(*inputs)
    optimiser = torch.optim.Adam(head.parameters(), 1e-2)
    for _ in range(150):
        elements, whole = head(*inputs)
        optimiser.zero_grad()
        (0.5 * F.cross_entropy(whole, truths[:, 2]) + instance_loss(elements, graphs, truths[:, 2])).backward()
        optimiser.step()
    right = (head.eval()(*inputs)[0].argmax(2) == truths).all(1).view(60, len(kinds)).float().mean(0)
    assert right.min() > 0.8


@pytest.mark.parametrize("kind", ["clip", "siglip"])
def test_a_shared_space_gives_the_words_and_predict_agrees_with_evaluate(kind, drawn, tmp_path):
    model = save_dual_model(tmp_path / "model", kind)
    entail.write_pair_claims(read_dataset(drawn).subset(np.arange(0, 540, 9)), tmp_path / "claims.csv")
    cli("entail", "extract", tmp_path / "claims.csv", *flags(out=tmp_path / "cache", backbone=model))
    words = entail.ClaimCache(tmp_path / "cache").words
    expected = Library(model).texts(["a photo of red star"]).detach()
    np.testing.assert_allclose(words.features()[[words.dataset.images.index("red star")]], expected, atol=0.02)

    run = entail.train(tmp_path / "cache", tmp_path / "run", epochs=2)
    judgement = entail.evaluate(run.path)
    assert isinstance(run.head(), AlignedHead)
    for claim, verdicts in [*zip(judgement.claims, judgement.verdicts, strict=True)][::7]:
        object_, state = (element.words[0] for element in claim.elements[:2])
        asked = drawn / "images" / claim.image, *flags(state=state, object=object_), "--json"
        (found,) = json.loads(cli("entail", "predict", run.path, *asked).stdout)
        assert [entail.LABELS.index(each["label"]) for each in found["elements"]] == verdicts
    blind = entail.train(tmp_path / "cache", tmp_path / "blind", epochs=1, control="text-only")
    assert np.isfinite(blind.record["history"][0]["loss"])


def test_a_cache_that_was_begun_with_regions_goes_on_with_them(drawn, tmp_path):
    model = save_dual_model(tmp_path / "model", "siglip")
    entail.write_pair_claims(read_dataset(drawn).subset(np.arange(0, 540, 9)), tmp_path / "claims.csv")
    first, again = (
        entail.extract_claims(tmp_path / "claims.csv", tmp_path / "cache", backbone=model, **more)
        for more in ({"regions": True}, {})
    )
    assert again.identity == first.identity and again.extraction["layers"] == ["stage1.grid3", "stage2.grid3"]
