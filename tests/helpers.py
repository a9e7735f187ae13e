"""Small inputs that many tests share."""

import os
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from pairspace.cli import main
from pairspace.data import Dataset, Vocabulary
from pairspace.features import write_cache
from pairspace.heads import find_head
from pairspace.heads.registry import unused_settings

SHARED = Path(os.environ.get("PAIRSPACE_TEST_DATA", Path(__file__).parents[2] / "shared/data"))
SMALL = {"widths": (24, 16), "batch_size": 50, "lr": 3e-3, "epochs": 4, "precision": "float32", "device": "cpu"}


def shared(name):
    if not (SHARED / name).exists():
        pytest.skip(f"{SHARED / name} is absent; set PAIRSPACE_TEST_DATA")
    return SHARED / name


def toy_data(states=("cut", "dry", "old", "wet"), objects=("apple", "bread", "dog"), images=600, seed=0):
    """A data set with every third pair unseen, and features that tell its labels through some noise."""
    rng, shape = np.random.default_rng(seed), (len(states), len(objects))
    seen = np.add.outer(np.arange(shape[0]), np.arange(shape[1])) % 3 != 0
    splits = np.repeat(np.int8([0, 1, 2]), [images - 2 * (images // 5), images // 5, images // 5])
    pairs = np.where(splits == 0, rng.choice(np.flatnonzero(seen), images), rng.choice(seen.size, images))
    labels = np.divmod(pairs.astype(np.int32), shape[1])
    listed = np.zeros((3, *shape), bool)
    listed[splits, *labels] = True
    listed[0] = seen
    names = tuple(f"{row}.jpg" for row in range(images))
    dataset = Dataset(Path("nowhere"), Vocabulary(tuple(states), tuple(objects)), names, *labels, splits, listed)
    signal = rng.normal(size=(shape[0], 20))[labels[0]] + rng.normal(size=(shape[1], 20))[labels[1]]
    return dataset, (signal + 1.5 * rng.normal(size=signal.shape)).astype(np.float32)


def toy_cache(path, **options):
    return write_cache(path, *toy_data(**options), "toy")


def write_scores(path, vocabulary, scores):
    import csv

    with path.open("w", newline="", encoding="utf-8") as file:
        rows = [(s, o, scores[i, j]) for i, s in enumerate(vocabulary.states) for j, o in enumerate(vocabulary.objects)]
        csv.writer(file).writerows([("state", "object", "score"), *rows])
    return path


def cli(*arguments, fails=False):
    """Run a command in this process. An exception that would show a traceback fails the test."""
    result = CliRunner().invoke(main, [str(argument) for argument in arguments], catch_exceptions=False)
    assert (result.exit_code != 0) == fails, result.output
    return result


def snapshot(folder):
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in folder.rglob("*") if path.is_file()}


def unlocked(files):
    """A snapshot without our empty lock files, which trying a lock touches."""
    return {path: held for path, held in files.items() if held[1] or not path.name.endswith(".lock")}


class RunsCode:
    """Makes a folder when it is unpickled."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def write_vectors(path, vocabulary, width=8):
    rng = np.random.default_rng(0)
    lines = [" ".join([name, *map(str, rng.normal(size=width))]) for name in (*vocabulary.states, *vocabulary.objects)]
    path.write_text("\n".join(lines), encoding="utf-8")
    return path


def small_settings(head, vectors):
    """Settings under which any head learns the toy data in a moment."""
    settings = SMALL | {"widths": (4,) if head == "tmn" else (24, 16), "vectors": vectors, "lr": 1e-2, "dropout": 0.1}
    settings |= {"embedding": 16, "graph_width": 16, "gate_lr": 1e-2, "scale": 10}
    return {"head": head} | {
        name: value for name, value in settings.items() if name not in unused_settings(find_head(head))
    }


def train_until_interrupted(epochs_done, *arguments, **settings):
    """Leaves a checkpoint after this many epochs."""
    from pairspace.runs import writer
    from pairspace.train import train

    def interrupt(epoch):
        if epoch.number > epochs_done:
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(writer, "CHECKPOINT_SECONDS", 0)
        train(*arguments, callback=interrupt, **settings)


def _flip(path, bit):
    content = bytearray(path.read_bytes())
    content[bit // 8 % len(content)] ^= 1 << bit % 8
    path.write_bytes(content)


DAMAGE = {  # each takes a file and a random number
    "deleted": lambda path, _: path.unlink(),
    "emptied": lambda path, _: path.write_bytes(b""),
    "cut": lambda path, number: path.write_bytes(path.read_bytes()[: -2 - number % (path.stat().st_size - 2)]),
    "flipped": _flip,
}


def write_backbone(path, name="test_resnet", **options):
    """A network of a few channels with random weights, as the options that name it."""
    import timm
    import torch
    from safetensors.torch import save_file

    torch.manual_seed(0)
    save_file(timm.create_model(name, **options).state_dict(), path)
    return {"backbone": name, "weights": path}


def flags(**options):
    return [str(part) for name, value in options.items() for part in (f"--{name.replace('_', '-')}", value)]
