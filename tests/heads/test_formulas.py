"""Each method's shortcuts against its formula, written the slow and obvious way."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from pairspace.feasibility.sources import Request, compcos
from pairspace.heads import HEADS, Batch, Task, cge, layers, symnet, tmn
from pairspace.heads.noise import Noise
from pairspace.heads.pairs import per_distinct
from pairspace.heads.registry import build_head
from pairspace.settings import Settings

SEEN = np.add.outer(np.arange(4), np.arange(3)) % 3 != 0
VECTORS = np.random.default_rng(0).normal(size=(7, 5)).astype(np.float32)
PAIRS = list(itertools.product(range(4), range(3)))
STATES, OBJECTS = map(torch.tensor, np.nonzero(SEEN))
BATCH = Batch(torch.randn(8, 6, generator=torch.Generator().manual_seed(0)), STATES, OBJECTS)
TRUE = STATES * 3 + OBJECTS


def head_of(name, seen=SEEN, **settings):
    """With every parameter random, so that no term vanishes by its initial value."""
    small = {"dropout": 0, "embedding": 7, "widths": 2, "graph_width": 9}
    head = build_head(Task(6, 4, 3, None, seen, VECTORS), Settings.from_dict({"head": name, **small, **settings}))
    generator = torch.Generator().manual_seed(1)
    for weight in head.parameters():
        weight.data += 0.1 * torch.randn(weight.shape, generator=generator)
    return head


def assert_same_loss_and_gradients(head, expected):
    head.noise.seed([0], torch.device("cpu"))
    both = [[loss, *torch.autograd.grad(loss, list(head.parameters()))] for loss in (head.loss(BATCH), expected)]
    torch.testing.assert_close(*both, atol=2e-4, rtol=1e-3)


def negatives(head):
    head.noise.seed([0], torch.device("cpu"))
    return head.seen.negatives(BATCH)


def triplet(anchor, positive, negative, margin):
    return ((anchor - positive).norm(dim=1) - (anchor - negative).norm(dim=1) + margin).relu().mean()


def test_negatives_are_uniform_over_the_other_seen_pairs():
    states, objects = head_of("le+").seen.negatives(Batch(None, torch.full((14_000,), 1), torch.full((14_000,), 1)))
    expected = SEEN.astype(float)
    expected[1, 1] = 0
    assert np.bincount(states * 3 + objects, minlength=12) / 2000 == pytest.approx(expected.ravel(), rel=0.08)


def test_images_with_the_same_labels_are_computed_once():
    labels, table, counts = (
        torch.randint(3, (2, 200), generator=torch.Generator().manual_seed(0)),
        torch.randn(3, 3),
        [],
    )
    found = per_distinct(lambda rows, columns: counts.append(len(rows)) or table[rows, columns], *labels)
    assert torch.equal(found, table[labels[0], labels[1]]) and counts == [9]


def test_label_embed():
    head = head_of("le+")
    table = torch.stack(
        [head.rest(head.first(torch.cat([head.words.states[s], head.words.objects[o]]))) for s, o in PAIRS]
    )
    z, (states, objects) = head.image(BATCH.features), negatives(head)
    torch.testing.assert_close(head.scorer()(BATCH.features), z.square().sum(1)[:, None] - torch.cdist(z, table) ** 2)
    assert_same_loss_and_gradients(head, triplet(z, table[TRUE], table[states * 3 + objects], 0.5))


def test_attributes_as_operators():
    head = head_of("aop", aux_weight=3)

    def act(states, vectors):
        return torch.stack([(head.operators[s] @ v).relu() for s, v in zip(states, vectors, strict=True)])

    z, own, (states, objects) = head.image(BATCH.features), head.objects[OBJECTS], negatives(head)
    draws = head.noise.integers(8, torch.device("cpu")).tolist()
    others = [np.flatnonzero(SEEN[:, o])[draw % SEEN[:, o].sum()] for o, draw in zip(OBJECTS, draws, strict=True)]
    table = act([s for s, _ in PAIRS], [head.objects[o] for _, o in PAIRS])
    torch.testing.assert_close(head.scorer()(BATCH.features), z.square().sum(1)[:, None] - torch.cdist(z, table) ** 2)
    positive = table[TRUE]
    auxiliary = F.cross_entropy(head.state_classifier(positive), STATES) + F.cross_entropy(
        head.object_classifier(positive), OBJECTS
    )
    commutator = (act(STATES, act(others, own)) - act(others, act(STATES, own))).square().sum(1).mean()
    assert_same_loss_and_gradients(
        head, triplet(z, positive, table[states * 3 + objects], 0.5) + 3 * auxiliary + commutator
    )
    assert [head.rate_factor(name) for name in ("operators", "objects")] == [0.1, 1]


def cosines(head):
    table = torch.stack([head.pair(torch.cat([head.words.states[s], head.words.objects[o]])) for s, o in PAIRS])
    return F.normalize(head.image(BATCH.features)) @ F.normalize(table).T


def test_compcos(monkeypatch):
    head, unseen = head_of("compcos", scale=20, margin=0.4, margin_epochs=4, cutoff=0.2), torch.tensor(~SEEN.ravel())
    monkeypatch.setattr(
        Request, "unit_vectors", lambda _: [F.normalize(part).detach().numpy() for part in head.words.parameters()]
    )
    rho = torch.tensor(compcos(Request(None, SEEN, None, None, None, "cpu"))).float().flatten()
    assert 0 < (rho < 0.2).sum() < unseen.sum()
    torch.testing.assert_close(head.scorer()(BATCH.features), cosines(head).masked_fill(rho < 0.2, -1))
    for epochs, share in ((1, 0.25), (9, 1)):
        head.begin_epoch(epochs)
        assert_same_loss_and_gradients(head, F.cross_entropy(20 * (cosines(head) - 0.4 * share * rho * unseen), TRUE))
    head.begin_epoch(0)
    for each in (head, head_of("compcos", scale=20, train_world="closed")):
        assert_same_loss_and_gradients(each, F.cross_entropy(20 * cosines(each).masked_fill(unseen, -10), TRUE))


@pytest.mark.parametrize("world", ["open", "closed"])
def test_cge_is_a_dense_graph_network(world, monkeypatch):
    head, adjacency = head_of("cge", train_world=world), torch.eye(19)
    for node, (s, o) in enumerate(PAIRS, 7):
        for a, b in itertools.permutations((s, 4 + o, node), 2):
            adjacency[a, b] = 1
    adjacency /= adjacency.sum(1, keepdim=True)
    inputs = torch.tensor(np.vstack([VECTORS, *((VECTORS[s] + VECTORS[4 + o]) / 2 for s, o in PAIRS)]))
    hidden = (adjacency @ inputs @ head.first.weight.T + head.first.bias).relu()
    table = F.normalize(adjacency @ hidden @ head.second.weight.T + head.second.bias)[7:]
    scores = head.image(BATCH.features) @ table.T
    trained = scores.masked_fill(torch.tensor(~SEEN.ravel()), -torch.inf) if world == "closed" else scores
    assert_same_loss_and_gradients(head, F.cross_entropy(trained, TRUE))
    monkeypatch.setattr(cge, "_HIDDEN_PER_BLOCK", 45)  # five nodes at a time
    torch.testing.assert_close(head.eval().scorer()(BATCH.features), scores)


def test_a_subclass_of_cge_trains_by_its_own_scores(monkeypatch):
    class Doubled(cge.CGE):
        def scorer(self):
            return lambda features: 2 * cge.CGE.scorer(self)(features)

    monkeypatch.setitem(HEADS, "doubled", Doubled)
    head = head_of("doubled", train_world="closed")
    scores = head.scorer()(BATCH.features).masked_fill(torch.tensor(~SEEN.ravel()), -torch.inf)
    assert_same_loss_and_gradients(head, F.cross_entropy(scores, TRUE))


def test_the_last_hidden_layer_is_regularised_on_request():
    for asked, kinds in ((False, "Li La Re Dr Li Re Li"), (True, "Li La Re Dr Li La Re Dr Li")):
        assert " ".join(type(layer).__name__[:2] for layer in head_of("kgsp", regularise_last=asked).states) == kinds


@pytest.mark.parametrize("count", [5, 600])
def test_tmn(count, monkeypatch):
    monkeypatch.setattr(tmn, "NEGATIVES", count)
    head = head_of("tmn")
    head.loss(BATCH)  # moves the running statistics
    head.eval()

    def score(s, o):
        gates = head.gate(torch.cat([head.words.states[s], head.words.objects[o]])[None]).view(49, 24).softmax(1)
        x = head.first(BATCH.features).view(8, 24, 2)
        for weights, (before, affine, after, _) in zip(gates[:48].split(24), head.later, strict=True):
            x = before((weights @ x).flatten(1)).view(8, 24, 2)
            x = torch.stack([x[:, m] @ affine.weight[2 * m : 2 * m + 2, :, 0].T for m in range(24)], 1).flatten(1)
            x = after(x + affine.bias).relu().view(8, 24, 2)
        return head.last[0](gates[48] @ x) @ head.last[1].weight.flatten() + head.last[1].bias

    scores = torch.stack([score(s, o) for s, o in PAIRS], 1)
    torch.testing.assert_close(head.scorer()(BATCH.features), scores)
    head.noise.seed([0], torch.device("cpu"))
    drawn = TRUE[head.noise.integers(count, torch.device("cpu")) % 8]
    losses = [
        -torch.cat([row[true, None], row[drawn[drawn != true]]]).log_softmax(0)[0]
        for row, true in zip(scores, TRUE, strict=True)
    ]
    assert_same_loss_and_gradients(head, torch.stack(losses).mean())


def test_symnet():
    head = head_of("symnet", margin=1, aux_weight=0.1)

    def move(network, z, words):
        return network.second(network.first(torch.cat([z * (1 + network.attention(words).sigmoid()), words], 1)).relu())

    z, words = head.image(BATCH.features), head.words.states
    far = [
        (move(head.remove, z, w.expand(8, -1)) - z).norm(dim=1) - (move(head.add, z, w.expand(8, -1)) - z).norm(dim=1)
        for w in words
    ]
    r, given = torch.stack(far, 1), {"s": words[STATES], "t": words[negatives(head)[0]]}
    torch.testing.assert_close(head.probabilities(BATCH.features)[0], r.softmax(1), atol=1e-4, rtol=1e-3)

    def of(text):
        """ "Rs At" is R_s A_t z."""
        x = z
        for network, state in reversed(text.split()):
            x = move(head.add if network == "A" else head.remove, x, given[state])
        return x

    axioms = [("Rs As", "Rs"), ("At Rt", "At"), ("As Rs", ""), ("Rt At", ""), ("Rt As", "As Rt")]
    loss = sum(F.cross_entropy(logits, STATES) for logits in (head.states(z), r, -head.states(of("Rs"))))
    loss += 0.1 * sum(F.cross_entropy(head.objects(of(text)), OBJECTS) for text in ("", "Rs", "At"))
    loss += 0.01 * sum(F.mse_loss(of(text), z) for text in ("As", "Rt"))
    loss += 0.03 * sum(F.mse_loss(of(a), of(b)) for a, b in axioms)
    loss += 0.5 * (triplet(z, of("As"), of("Rs"), 1) + triplet(z, of("Rt"), of("At"), 1))
    assert_same_loss_and_gradients(head, loss)


def test_symnets_blocks_drop_the_same_units_when_recomputed(monkeypatch):
    head = head_of("symnet", dropout=0.5)
    head.noise.seed([0], torch.device("cpu"))
    whole = head.loss(BATCH)
    monkeypatch.setattr(symnet, "_ROWS_PER_BLOCK", 24)
    assert_same_loss_and_gradients(head, whole)


def test_dropout_in_place_is_dropout():
    noise, results = Noise(), []
    dropout, first, second = layers.Dropout(0.3, noise), layers.Linear(6, 40), layers.Linear(40, 2)
    for network in (lambda hidden: dropout.between(hidden, second), lambda hidden: second(dropout(hidden.relu()))):
        noise.seed([0], torch.device("cpu"))
        output = network(first(BATCH.features))
        results.append([output, *torch.autograd.grad(output.square().sum(), [first.weight, second.weight])])
    torch.testing.assert_close(*results)


def test_marginals_and_the_partial_loss():
    head = head_of("compcos", None, scale=9, entropy=2, pseudo_labels="confident", confidence=0.45, marginalise=True)
    joint = (9 * cosines(head)).softmax(1).view(8, 4, 3)
    torch.testing.assert_close(head.probabilities(BATCH.features), (joint.sum(2), joint.sum(1)))
    has_state, expected, confident = torch.arange(8) < 3, 0, 0
    for p, labels, known in ((joint.sum(2), STATES, has_state), (joint.sum(1), OBJECTS, ~has_state)):
        best = p[~known].max(1).values
        expected -= p[known, labels[known]].log().mean() + best[best > 0.45].log().mean().nan_to_num()
        expected -= 2 * (p * p.log()).sum(1).mean() / p.shape[1]
        confident += (best > 0.45).sum()
    assert 0 < confident < 8
    partial = Batch(BATCH.features, STATES.where(has_state, -1), OBJECTS.where(~has_state, -1))
    torch.testing.assert_close(head.loss(partial), expected)
