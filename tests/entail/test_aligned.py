import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from pairspace import entail
from pairspace.data import read_dataset
from pairspace.entail.graphs import pack, words_of
from pairspace.entail.heads import AlignedHead
from pairspace.entail.training import instance_loss
from tests.helpers import cli, flags
from tests.vision_language import Library, save_dual_model

pytestmark = pytest.mark.slow

E, N, C = range(3)
RIDE = entail.amr_elements("(r / ride-01 :ARG0 (b / boy :mod (s / small)) :ARG1 (h / horse) :location (p / park))")


def test_padding_changes_no_logit():
    pair = entail.pair_elements("wet", "dog")
    rows = {word: row for row, word in enumerate(words_of([pair, RIDE]))}
    head, photos, words = AlignedHead((5, 6, 6), 0.3).eval(), torch.randn(2, 5, 6), torch.randn(len(rows), 6)
    alone, beside = (head(photos[: len(own)], pack(own, rows), words) for own in ([pair], [pair, RIDE]))
    torch.testing.assert_close(alone, (beside[0][:1, :3], beside[1][:1]), atol=1e-5, rtol=1e-4)


def test_a_wrong_relation_is_blamed_on_the_tuple_and_a_wrong_word_on_its_node():
    """In this space a thing is the sum of its two words. A photo has one on each side, and is the sum of both."""
    torch.manual_seed(0)
    states, objects = "abcdef", "uvwxyz"
    vectors = {word: torch.randn(256) for word in (*states, *objects, "mod")}
    kinds = {(0, 0): [E, E, E], (1, 1): [E, E, E], (0, 1): [E, E, C], (2, 0): [E, C, C], (1, 2): [C, E, C]}
    rng, photos, claims = np.random.default_rng(0), [], []
    for _ in range(60):
        s, o = rng.permutation([*states]), rng.permutation([*objects])
        left, right = (vectors[s[side]] + vectors[o[side]] for side in (0, 1))
        photos += [torch.stack([left + right, left, right]) + torch.randn(3, 256)] * len(kinds)
        claims += [entail.pair_elements(s[state], o[object_]) for state, object_ in kinds]
    graphs, truths = (
        pack(claims, dict(map(reversed, enumerate(vectors)))),
        torch.tensor([*kinds.values()] * 60),
    )
    inputs, head = (
        (torch.stack(photos), graphs, torch.stack([*vectors.values()])),
        AlignedHead((3, 256, 256), 0),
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
    expected = Library(model).texts(["a photo of red"]).detach()
    np.testing.assert_allclose(words.features()[[words.dataset.images.index("red")]], expected, atol=0.02)

    run = entail.train(tmp_path / "cache", tmp_path / "run", epochs=2)
    judgement = entail.evaluate(run.path)
    assert isinstance(run.head(), AlignedHead)
    for claim, verdicts in [*zip(judgement.claims, judgement.verdicts, strict=True)][::7]:
        object_, state = (element.words[0] for element in claim.elements[:2])
        asked = drawn / "images" / claim.image, *flags(state=state, object=object_), "--json"
        (found,) = json.loads(cli("entail", "predict", run.path, *asked).stdout)
        assert [entail.LABELS.index(each["label"]) for each in found["elements"]] == verdicts
    blind = entail.train(tmp_path / "cache", tmp_path / "blind", epochs=1, control="text-only")
    assert np.isfinite(blind.record.history[0]["loss"])


def test_a_cache_that_was_begun_with_regions_goes_on_with_them(drawn, tmp_path):
    model = save_dual_model(tmp_path / "model", "siglip")
    entail.write_pair_claims(read_dataset(drawn).subset(np.arange(0, 540, 9)), tmp_path / "claims.csv")
    first, again = (
        entail.extract_claims(tmp_path / "claims.csv", tmp_path / "cache", backbone=model, **more)
        for more in ({"aligned": False}, {})
    )
    assert again.identity == first.identity and again.spec.layers == ("stage1.grid3", "stage2.grid3")
