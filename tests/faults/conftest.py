"""The fault harness. `pytest tests/faults --all-faults` runs all of it, and plain `pytest` a quick subset."""

import shutil
import zlib
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from pairspace.data import read_dataset
from pairspace.data.benchmarks import BENCHMARKS
from pairspace.train import train
from tests.faults.commands import serve_as_cgqa
from tests.helpers import flags

TRAINING = {"widths": 32, "batch_size": 36, "precision": "float32", "device": "cpu"}


@pytest.fixture
def rng(request):
    return np.random.default_rng([request.config.getoption("--fault-seed"), zlib.crc32(request.node.name.encode())])


@pytest.fixture
def how_many(request):
    return lambda quick, full: full if request.config.getoption("--all-faults") else quick


@pytest.fixture(scope="session")
def frozen_run(drawn_cache, tmp_path_factory):
    return train(drawn_cache, tmp_path_factory.mktemp("frozen") / "run", epochs=2, **TRAINING)


@pytest.fixture(scope="session")
def drawn_archive(drawn, tmp_path_factory):
    return shutil.make_archive(tmp_path_factory.mktemp("archive") / "drawn", "zip", drawn.parent, drawn.name)


@pytest.fixture
def jobs(drawn, drawn_archive, drawn_cache, tiny_backbone, frozen_run, server):
    """For each long command: its arguments but for --out, and what its process must do first."""
    server.files["/drawn.zip"] = Path(drawn_archive).read_bytes()
    dataset, url = read_dataset(drawn), f"{server.url}/drawn.zip"
    served = {"images_url": url, "split_url": url, "split_folder": drawn.name, "images": (None,) * 3}
    benchmark = replace(BENCHMARKS["cgqa"], **served, shape=dataset.vocabulary.shape, seen_pairs=dataset.seen.sum())
    return {
        "extract": (["extract", drawn, *flags(size=32, device="cpu", **tiny_backbone)], None),
        "train": (["train", drawn_cache.path, *flags(epochs=8, **TRAINING)], None),
        "sweep": (["sweep", drawn_cache.path, *flags(epochs=5, depth="1,2", seed="0,1", **TRAINING)], None),
        "finetune": (
            ["finetune", drawn, *flags(start=frozen_run.path, epochs=2, **TRAINING | {"batch_size": 108})],
            None,
        ),
        "fit": (["fit", drawn, *flags(size=32, device="cpu", **tiny_backbone)], None),
        "download": (["download", "cgqa"], partial(serve_as_cgqa, benchmark)),
    }
