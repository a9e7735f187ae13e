from collections import Counter

import pytest

from pairspace import PairspaceError
from pairspace.data import read_dataset
from pairspace.entail import amr_elements, pair_elements, read_claims, score, write_pair_claims
from pairspace.entail.claims import Claim
from pairspace.entail.metrics import trivial_scores
from tests.helpers import cli, shared


def names(amr):
    return [element.name for element in amr_elements(amr)]


def test_the_boy_rides_a_motorcycle():
    elements = amr_elements("# ::snt The boy rides.\n(r / ride-01\n  :ARG0 (b / boy)\n  :ARG1 (m / motorcycle))")
    assert [element.name for element in elements[:3]] == ["r ride", "b boy", "m motorcycle"]
    assert elements[3] == ("r ride :arg0 b boy", ("ride", "arg0", "boy"), (0, 1))
    assert elements[4].nodes == (0, 2) and len(elements) == 5


def test_inverses_co_reference_constants_and_numbered_roles():
    assert names("(d / day :ARG1-of (h / hot-05))")[-1] == "h hot :arg1 d day"
    wants = names("(w / want-01 :ARG0 (b / boy) :ARG1 (g / go-02 :ARG0 b))")
    assert wants.count("b boy") == 1 and "g go :arg0 b boy" in wants
    assert names('(n / name :op1 "New (York" :op2 "City" :quant 1000)')[1:] == [
        *('"new (york"', '"city"', "1000"),
        *('n name :op "new (york"', 'n name :op "city"', "n name :quant 1000"),
    ]
    assert names("(m / multi-sentence :snt1 (a / boeing-747))")[-1] == "m multi-sentence :snt a boeing-747"


def test_a_pair_has_two_nodes_and_one_tuple():
    *_, both = pair_elements("Faux.Leather", "Boots.Mid-Calf")
    assert (both.words, both.nodes) == (("boots mid calf", "mod", "faux leather"), (0, 1))


@pytest.mark.parametrize(
    ("cells", "words"),
    [
        *((f"(a / b{rest},neutral,", "malformed") for rest in ("", "))", " :mod)", ") (c / d)", " :mod z9)", ") and")),
        ("(a / b :mod (a / c)),neutral,", "defined twice"),
        ("(a),neutral,", "missing"),
        ("a boy rides,neutral,", "malformed"),
        (",neutral,", "either as an amr"),
        ("(a / b),maybe,", "no label 'maybe'"),
        ("(a / b),3,", "no label '3'"),
        ('(a / b),neutral,"{""a c"": 1}"', "no element 'a c'"),
        ('(a / b),neutral,"{""a b"": 7}"', "no label '7'"),
        ("(a / b),neutral,a b=1", "JSON"),
    ],
)
def test_a_bad_row_is_named(tmp_path, cells, words):
    (tmp_path / "c.csv").write_text(f'image,split,amr,label,elements\na.jpg,test,"(a /\nb)",E,\na.jpg,test,{cells}\n')
    with pytest.raises(PairspaceError, match=f"c.csv, row 4: .*{words}"):
        read_claims(tmp_path / "c.csv")


def test_the_authors_annotations():
    claims = read_claims(path := shared("entailment/amr_annotations.json"))
    assert Counter(claim.label for claim in claims) == {0: 100, 1: 101, 2: 100}
    assert len({claim.image for claim in claims}) == 251
    pairs = [pair for claim in claims for pair in zip(claim.elements, claim.truths, strict=True)]
    counts = Counter((len(element.words), truth) for element, truth in pairs)
    assert [[counts[words, truth] for truth in range(4)] for words in (1, 3)] == [
        [669, 135, 123, 119],
        [446, 175, 159, 46],
    ]
    assert sum(len(element.nodes) == 1 for element, _ in pairs) == 43
    assert [round(100 * each["element_accuracy"], 2) for each in trivial_scores(claims).values()] == [65.32, 61.28]
    assert "65.32" in cli("entail", "check", path).stdout


def test_figures_on_a_worked_example():
    elements = pair_elements("wet", "dog")
    claims = [Claim("a", "test", 2, elements, (0, 2, 2)), Claim("b", "test", 1, elements, (0, 1, 3))]
    assert score(claims, [(0, 2, 1), (0, 0, 0)]) == {
        "element_accuracy": 3 / 5,
        "recall": 1 / 2,
        "recall_entailed": 1,
        "recall_neutral": 0,
        "recall_contradicted": 1 / 2,
        "claim_accuracy": 1 / 2,
        "structural_accuracy": 4 / 6,
    }


def test_made_claims_are_balanced_true_to_the_labels_and_hide_training_elements(drawn, tmp_path):
    dataset = read_dataset(drawn)
    write_pair_claims(dataset, tmp_path / "c.csv")
    claims, kinds = read_claims(tmp_path / "c.csv"), Counter()
    row_of = {str(dataset.root / image): row for row, image in enumerate(dataset.images)}
    for claim in claims:
        row = row_of[claim.image]
        true = pair_elements(
            dataset.vocabulary.states[dataset.states[row]], dataset.vocabulary.objects[dataset.objects[row]]
        )
        wrong = tuple(2 * (ours != theirs) for ours, theirs in zip(claim.elements, true, strict=True))
        assert claim.label == max(wrong) and claim.truths == ((3, 3, 3) if claim.split == "train" else wrong)
        kinds[wrong] += 1
    assert list(kinds.values()) == [len(dataset)] * 4


def test_a_number_keeps_its_sign():
    assert [each.words for each in amr_elements("(t / temperature :quant -5.5 :polarity -)")[1:3]] == [
        ("-5.5",),
        ("-",),
    ]
