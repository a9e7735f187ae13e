"""The walk-throughs' own commands and examples, on a few synthetic photos. test_guide.py has that for own photos."""

import io
import re
import shlex
import sys
from contextlib import redirect_stdout
from pathlib import Path

import pytest

from pairspace.data import read_dataset
from pairspace.data.synthetic import draw_shapes
from pairspace.heads import HEADS
from pairspace.runtime.plugins import PLUGINS
from tests.helpers import cli, write_vectors

pytestmark = pytest.mark.slow

DOCS = Path(__file__).parents[2] / "docs"


@pytest.fixture
def follow(tmp_path, monkeypatch):
    """Runs a page's blocks in order, with shapes in place of the download and one epoch of training."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    draw_shapes(Path("data/ut-zappos"), train_per_pair=3, held_out_per_pair=2)
    Path("vectors").mkdir()
    for file in ("glove.txt", "vectors/glove.txt", "vectors/word2vec.txt", "vectors/fasttext.txt"):
        write_vectors(Path(file), read_dataset("data/ut-zappos").vocabulary)

    def run(page):
        printed = io.StringIO()
        for before, language, code in re.findall(
            r"([^\n]*)\n\n```(\w+)\n(.*?)```", (DOCS / page).read_text("utf-8"), re.DOTALL
        ):
            if name := re.search(r"Save it as `(.*)`", before):
                Path(name[1]).write_text(code)
            elif language == "python":
                with redirect_stdout(printed):
                    exec(code, {})
            for _, *words in map(shlex.split, code.replace("\\\n", "").splitlines() * (language == "sh")):
                if words[0] != "download":
                    printed.write(
                        cli(*words, *["--epochs", 1] * bool({"train", "sweep", "baselines"} & {*words})).stdout
                    )
        return printed.getvalue()

    yield run
    for registry, name in ((HEADS, "word-sum"), (sys.modules, "mine"), (PLUGINS, "pairspace_plugin_mine")):
        registry.pop(name, None)


def test_reproducing_the_paper(follow):
    printed = follow("paper.md")
    assert "backbone resnet18.tv_in1k" in printed and "published protocol" in printed
    for method, seeds in {"TMN": "0", "SymNet": "0", "CGE": "0, 1, 2", "KG-SP": "0, 1, 2"}.items():
        assert re.search(rf"^{method} +(open|closed) +{seeds} ", printed, re.MULTILINE)


def test_trying_ones_own_method(follow):
    printed = follow("own-method.md")
    assert re.search(r"'auc': 0\.\d", printed)
    assert all(name in Path("paper/tables/main.tex").read_text() for name in ("Ours", "KG-SP"))
