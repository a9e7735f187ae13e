"""Time and memory at ten times the images, and at ten times the pairs."""

import shutil
from collections.abc import Callable
from functools import partial

import numpy as np

from benchmarks.evaluation import IMAGES
from benchmarks.extraction import into_cache
from benchmarks.harness import Bench, Job, show
from benchmarks.inputs import cgqa_pairs, feature_cache, predictions, zappos_photos
from pairspace.backbones.load import load_backbone
from pairspace.eval import evaluate
from pairspace.extract.extractor import Extractor
from pairspace.extract.recipes import describe_features
from pairspace.train import train


def tenfold(bench: Bench) -> None:
    seen, _, test = cgqa_pairs()
    backbone = load_backbone()
    extractor = Extractor(describe_features(backbone, "paper"), "cpu", backbone=backbone)

    def evaluating(images: int, states: int, objects: int) -> Job:
        """Evaluate on C-GQA's pair lists, tiled."""
        tiled_seen = np.tile(seen, (states, objects))
        tiled_test = np.tile(test, (states, objects))
        return partial(evaluate, *predictions(tiled_test, tiled_seen, images), tiled_seen)

    def training(images: int, states: int, objects: int) -> Job:
        shape = (seen.shape[0] * states, seen.shape[1] * objects)
        cache = feature_cache(bench.scratch / f"cache-{images}-{states}", shape, images, images // 8)

        def job() -> None:
            shutil.rmtree(bench.scratch / "run", ignore_errors=True)
            train(cache.path, bench.scratch / "run", recipe="paper", epochs=1, device="cpu")

        return job

    def extracting(images: int) -> Job:
        return partial(
            into_cache, extractor, zappos_photos(bench.scratch / f"photos-{images}", images), bench.scratch / "out"
        )

    def sizes(make: Callable[[int, int, int], Job], images: int) -> dict[str, Job]:
        return {
            f"{images:,} images, {seen.size:,} pairs": make(images, 1, 1),
            "10× the images": make(10 * images, 1, 1),
            "10× the pairs": make(images, 2, 5),
        }

    races = {
        "extract": ({"256 photos": extracting(256), "10× the photos": extracting(2_560)}, 2),
        "train for one epoch": (sizes(training, 5_120), 3),
        "evaluate": (sizes(evaluating, IMAGES), 30),
    }
    for name, (jobs, repeats) in races.items():
        next(iter(jobs.values()))()  # what is loaded only once belongs to neither size
        show(f"Scaling: {name}", bench.race(jobs, repeats), "ms", lambda seconds: 1000 * seconds, slower=True)
