"""The benchmarks' inputs: real where the data is at hand, and otherwise synthetic at a realistic size."""

import os
import zipfile
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from safetensors.torch import save_file

from benchmarks.harness import Bench
from pairspace.backbones.load import Backbone, load_backbone
from pairspace.data import Dataset, Vocabulary, download, read_dataset
from pairspace.data.benchmarks import read_pair_lists
from pairspace.features import Cache, write_cache
from pairspace.features.cache import read_pairs

SHARED = Path(os.environ.get("PAIRSPACE_TEST_DATA", Path(__file__).parents[2] / "shared/data"))


def cgqa_pairs() -> np.ndarray:
    """[train / val / test, 413, 674] bool: C-GQA's real pair lists."""
    paths = [SHARED / f"czsl/cgqa-pairs/{split}_pairs.txt" for split in ("train", "val", "test")]
    if not all(path.is_file() for path in paths):
        raise SystemExit(f"C-GQA's pair lists are not in {paths[0].parent}. Set PAIRSPACE_TEST_DATA.")
    return read_pair_lists(paths)[1]


def predictions(
    listed: np.ndarray, seen: np.ndarray, images: int, spread: float = 2.0, leads: tuple[float, float] = (2.5, 1.9)
) -> tuple[np.ndarray, ...]:
    """State and object probabilities, and labels drawn from the listed pairs.

    Logits are normal with deviation `spread`. The true class is raised by `leads` deviations, for a seen
    and for an unseen image. The default leads give about the paper's C-GQA accuracy: 27% seen, 2% unseen.
    """
    rng = np.random.default_rng(0)
    labels = np.divmod(rng.choice(np.flatnonzero(listed), images), listed.shape[1])
    probabilities = []
    for true, classes in zip(labels, listed.shape, strict=True):
        logits = rng.standard_normal((images, classes), np.float32)
        logits[np.arange(images), true] += np.where(seen[labels], *leads)
        weights = np.exp(np.float32(spread) * logits)
        probabilities.append(weights / weights.sum(axis=1, keepdims=True))
    return *probabilities, *labels


def photo_set(root: Path, names: list[str]) -> Dataset:
    """These files as a data set of one pair."""
    zeros = np.zeros(len(names), np.int32)
    return Dataset(
        root, Vocabulary(("s",), ("o",)), tuple(names), zeros, zeros, zeros.astype(np.int8), np.ones((3, 1, 1), bool)
    )


def zappos(folder: Path) -> Dataset:
    """UT-Zappos, unpacked into this folder unless it is there."""
    root = folder / "ut-zappos"
    if root.exists():
        return read_dataset(root)
    archives = ("ut-zap50k-images.zip", "compositional_split_natural.tar.gz")
    return download("ut-zappos", root, [SHARED / "czsl" / name for name in archives])


def zappos_photos(root: Path, count: int) -> Dataset:
    """Real UT-Zappos photos, spread evenly over the archive."""
    archive = SHARED / "czsl/ut-zap50k-images.zip"
    if not archive.is_file():
        raise SystemExit(f"There is no {archive}. Set PAIRSPACE_TEST_DATA.")
    root.mkdir(parents=True)
    with zipfile.ZipFile(archive) as zipped:
        members = [name for name in zipped.namelist() if name.endswith(".jpg")]
        for number in range(count):
            (root / f"{number}.jpg").write_bytes(zipped.read(members[number * len(members) // count]))
    return photo_set(root, [f"{number}.jpg" for number in range(count)])


def small_photos(bench: Bench, count: int) -> Dataset:
    """UT-Zappos's, or smooth noise of their size."""
    root, rng = bench.scratch / "photos", np.random.default_rng(0)
    if not bench.synthetic:
        return zappos_photos(root, count)
    root.mkdir(parents=True)
    for number in range(count):
        Image.fromarray(rng.integers(256, size=(12, 16, 3), dtype=np.uint8)).resize((136, 102)).save(
            root / f"{number}.jpg"
        )
    return photo_set(root, [f"{number}.jpg" for number in range(count)])


def resnet18(bench: Bench) -> Backbone:
    file = bench.scratch / "random.safetensors"
    if bench.synthetic and not file.exists():
        torch.manual_seed(0)
        save_file(timm.create_model("resnet18", zero_init_last=False).state_dict(), file)
    return load_backbone("resnet18", file) if bench.synthetic else load_backbone()


def kept_folder(scratch: Path) -> Path:
    return Path(os.environ.get("PAIRSPACE_BENCH_DATA", scratch))


def cgqa_cache(path: Path) -> Cache:
    """C-GQA's real pair lists and counts of images. The 1,920 features are noise, with a trace of both labels."""
    (vocabulary, pairs), rng, counts = (
        read_pairs(SHARED / "czsl/cgqa-pairs"),
        np.random.default_rng(0),
        (26_920, 7_280, 5_098),
    )
    drawn = np.concatenate(
        [rng.choice(np.flatnonzero(listed), count) for listed, count in zip(pairs, counts, strict=True)]
    )
    labels, splits = np.divmod(drawn.astype(np.int32), pairs.shape[2]), np.repeat(np.int8([0, 1, 2]), counts)
    features = rng.standard_normal((len(drawn), 1920), np.float32)
    for label, classes in zip(labels, pairs.shape[1:], strict=True):
        features += 0.1 * rng.standard_normal((classes, 1920), np.float32)[label]
    dataset = Dataset(path, vocabulary, tuple(map(str, range(len(drawn)))), *labels, splits, pairs)
    return write_cache(path, dataset, features.clip(min=0), "synthetic")


def phone_photos(root: Path, count: int) -> Dataset:
    """Copies of a synthetic 4000 × 3000 JPEG, with enough detail and grain to take about 3 MB, as a phone's does."""
    rng, pixels = np.random.default_rng(0), np.full((3000, 4000, 3), 128, np.float32)
    for cells, strength in ((8, 40), (100, 15), (1000, 8)):
        coarse = rng.normal(128, strength, (cells * 3 // 4, cells, 3)).clip(0, 255).astype(np.uint8)
        pixels += np.asarray(Image.fromarray(coarse).resize((4000, 3000)), np.float32) - 128
    pixels += 2.5 * rng.standard_normal((3000, 4000, 1), np.float32)
    root.mkdir(parents=True)
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(root / "0.jpg", quality=90)
    for number in range(1, count):
        (root / f"{number}.jpg").hardlink_to(root / "0.jpg")
    return photo_set(root, [f"{number}.jpg" for number in range(count)])


def feature_cache(path: Path, shape: tuple[int, int], train_images: int, val_images: int) -> Cache:
    """512 features an image, sparse and non-negative as after a ReLU, with random labels."""
    rng, images = np.random.default_rng(0), train_images + val_images
    seen = rng.random(shape) < 0.4
    pairs = np.concatenate([rng.choice(np.flatnonzero(seen), train_images), rng.choice(seen.size, val_images)])
    states, objects = np.divmod(pairs.astype(np.int32), shape[1])
    dataset = Dataset(
        path,
        Vocabulary(*(tuple(f"{kind}{index:04}" for index in range(n)) for kind, n in zip("so", shape, strict=True))),
        tuple(map(str, range(images))),
        states,
        objects,
        (np.arange(images) >= train_images).astype(np.int8),
        np.stack([seen, np.ones_like(seen), np.ones_like(seen)]),
    )
    features = rng.standard_normal((images, 512), np.float32)
    features[np.arange(images), states % 256] += 4
    features[np.arange(images), 256 + objects % 256] += 4
    return write_cache(path, dataset, features.clip(min=0), "synthetic")
