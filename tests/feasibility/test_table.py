import csv

import numpy as np
import pytest
import torch

from pairspace import PairspaceError
from pairspace.data import Vocabulary
from pairspace.feasibility import Feasibility, Mask, read_feasibility
from pairspace.storage.unpickle import load_pickle
from tests.helpers import cli, shared, toy_data

VOCABULARY = Vocabulary(("NA", "pâle"), ("007", "bell pepper"))
SCORES = [[0.5, -0.25], [0, 1]]
CLEAN = "state,object,score\nNA,007,0.5\nNA,bell pepper,-0.25\npâle,007,0\npâle,bell pepper,1\n"


def read(tmp_path, text, encoding="utf-8"):
    (tmp_path / "scores.csv").write_bytes(text.encode(encoding))
    return read_feasibility(tmp_path / "scores.csv", VOCABULARY).scores


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CLEAN, "utf-8"),
        (CLEAN.replace("\n", "\r\n"), "utf-8-sig"),
        (CLEAN.replace(",", "\t"), "utf-16"),
        (CLEAN.replace(",", ";").replace(".", ","), "cp1252"),
        ("My scores\n\n" + CLEAN.replace("\n", "\n,,\n").replace(",", " , "), "utf-8"),
        (CLEAN.replace("state,object,score", "Attribute,OBJ,Score").replace("bell pepper", "Bell_Pepper"), "utf-8"),
        (CLEAN.replace("â", "a\u0302").replace("-", "−") + CLEAN, "utf-8"),
    ],
)
def test_a_table_as_people_save_it(tmp_path, text, encoding):
    assert read(tmp_path, text, encoding).tolist() == SCORES


def test_random_names_and_dialects_round_trip(tmp_path):
    rng = np.random.default_rng(0)
    for _ in range(100):
        names = [f"{n}{''.join(rng.choice(list('ab ,;|é' + chr(34) + chr(39)), 5))}x" for n in range(5)]
        vocabulary, scores = Vocabulary(tuple(names[:2]), tuple(names[2:])), rng.normal(size=(2, 3))
        rows = [(s, o, scores[i, j]) for i, s in enumerate(names[:2]) for j, o in enumerate(names[2:])]
        order = rng.permutation(3)
        with (tmp_path / "t.csv").open("w", newline="", encoding="utf-8") as file:
            writer = csv.writer(file, delimiter=rng.choice(list(",;\t|")), quoting=int(rng.integers(2)))
            writer.writerows([row[i] for i in order] for row in [("state", "object", "score"), *rows])
        assert (read_feasibility(tmp_path / "t.csv", vocabulary).scores == scores).all()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("0.5", "high"), "row 2: 'high' is not a finite number"),
        (CLEAN.replace("0.5", "nan"), "row 2: 'nan'"),
        (CLEAN.replace("0.5", "0,5"), "row 2 has 4 cells"),
        (CLEAN.replace("0.5", '"1,234"'), "decimals or thousands"),
        (CLEAN.replace("NA,007", '"NA,007'), "row 2 has a quote"),
        (CLEAN + "NA,007,0.7\n", "row 6: .* at row 2"),
        (CLEAN + ",007,0.7\n", "row 6 lacks"),
        (CLEAN.replace("state,object", "object,state"), "columns swapped"),
        (CLEAN.replace("score", "value"), "no header with the columns"),
        (CLEAN.replace("NA,bell pepper", "NA,bell peper"), "'bell peper' looks like a typo"),
        (CLEAN.replace("NA,bell pepper", "NA.,bell pepper"), "'NA.' looks like a typo"),
        ("", "empty"),
    ],
)
def test_a_bad_table_names_its_row(tmp_path, text, message):
    with pytest.raises(PairspaceError, match=message):
        read(tmp_path, text)


def test_pairs_with_no_score_are_reported_and_stay_feasible(tmp_path, caplog):
    scores = read(tmp_path, "state,object,score\nNA,007,-1\nNA,kiwi,1\npâle,007,\n")
    assert "no score for 3 of 4 pairs" in caplog.text
    assert "'kiwi'" in caplog.text
    kept = Mask(Feasibility("x", VOCABULARY, scores), threshold=5).kept(np.zeros((2, 2), bool))
    assert kept.tolist() == [[False, True], [True, True]]


def test_the_authors_files():
    path = shared("knowledge/mit_conceptnet.npy")
    table = load_pickle(path)
    vocabulary = Vocabulary(tuple(sorted(table["paint"])), tuple(sorted(table)))
    scores = read_feasibility(path, vocabulary).scores
    assert scores.shape == (115, 245)
    assert [vocabulary.pair_name(pair) for pair in (scores.argmax(), scores.argmin())] == [
        "painted paint",
        "grimy balloon",
    ]
    with pytest.raises(PairspaceError, match="another data set"):
        read_feasibility(shared("knowledge/zappos_conceptnet.npy"), vocabulary)


def test_spellings_of_one_name_make_one_row(tmp_path):
    (tmp_path / "s.csv").write_text("state,object,score\nRIPE,fig,1\nripe,pea,2\n\uff52ipe,yam,3\n", "utf-8")
    assert read_feasibility(tmp_path / "s.csv").scores.tolist() == [[1, 2, 3]]


def test_a_name_takes_its_commonest_spelling_and_digits_may_be_full_width(tmp_path):
    rows = "pa\u0302le,fig,1\npa\u0302le,pea,2\n\uff50âle,yam,\uff0d\uff13\n"
    (tmp_path / "s.csv").write_text(f"state,object,score\n{rows}", "utf-8")
    table = read_feasibility(tmp_path / "s.csv")
    assert (table.vocabulary.states, table.scores.tolist()) == (("pâle",), [[1, 2, -3]])


def test_a_saved_table_reads_back_and_is_not_overwritten(tmp_path):
    vocabulary = toy_data(("=1+1", "'-x", "NA"), ("a,b", "007"))[0].vocabulary
    scores = np.array([[1e-9, -0.5], [np.nan, 0], [1, 0.123456]])
    Feasibility("x", vocabulary, scores).save(tmp_path / "s.csv")
    assert "\n'=1+1," in (tmp_path / "s.csv").read_text()
    np.testing.assert_array_equal(read_feasibility(tmp_path / "s.csv", vocabulary).scores, scores)
    with pytest.raises(PairspaceError, match="--overwrite"):
        Feasibility("x", vocabulary, scores).save(tmp_path / "s.csv")


def test_table_6():
    lines = cli("feasibility", "show", shared("knowledge/mit_conceptnet.npy")).stdout.splitlines()
    assert lines[2].startswith("painted paint")
    assert "grimy balloon" in lines[2]


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_torch_file_is_called_so(tmp_path, is_zip):
    torch.save({"feasibility": torch.zeros(4)}, tmp_path / "f.pt", _use_new_zipfile_serialization=is_zip)
    with pytest.raises(PairspaceError, match="is a torch file"):
        read_feasibility(tmp_path / "f.pt", VOCABULARY)
