"""The page of `predict --explain`: each photo, what its answer rests on, and its nearest training photos."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps
from PIL import Image

from pairspace.errors import PairspaceError
from pairspace.extract.encoder import Photos, list_photos
from pairspace.extract.images import open_rgb
from pairspace.features import Cache
from pairspace.features.likeness import Likeness
from pairspace.report.details import small_jpeg, thumbnail_of
from pairspace.report.document import Block, Gallery, Note, Section, Thumbnail
from pairspace.report.writer import require_report_folder, write_sections
from pairspace.runs import Predictor, Run
from pairspace.runs.accuracy import label_name, told_apart
from pairspace.runs.heat import heat_maps
from pairspace.runs.prediction import Prediction, split_caches
from pairspace.runs.provenance import training_rows
from pairspace.runtime.progress import progress
from pairspace.storage.files import PathLike, local_path

log = logging.getLogger(__name__)

MOST_PHOTOS = 200
_SIDE = 448  # of a photo as parts of it are hidden: as large as usual backbones read
_SHOWN_SIDE = 288
_NEIGHBOURS = 3
_LEAST_FALL = 1.0  # in log odds: a map whose hottest cell is under this stays faint
_OPENING = (
    "A heat map is bright where hiding that part of the photo most lowers the odds of the answer. A faint map means "
    "that no one part decides it. A bright background means that the model may have learnt the setting."
)


def explain(run: PathLike | Run | Predictor, photos: Photos, out: PathLike, skip_unreadable: bool = False) -> Path:
    """Write a page that shows why a run names these photos as it does, and return its path."""
    folder = local_path(out)
    require_report_folder(folder)
    caches, others = split_caches(photos)
    given: list[Any] = [cache.dataset.root / image for cache in caches for image in cache.dataset.images]
    listed, _ = list_photos([*given, others])
    if len(listed) > MOST_PHOTOS:
        raise PairspaceError(
            f"A page explains at most {MOST_PHOTOS} photos, and these are {len(listed):,}. Give fewer."
        )
    predictor = run if isinstance(run, Predictor) else Predictor(run)
    names, features = predictor.encoder(listed, predictor.run.settings.layers, skip_unreadable)
    by_name = {str(photo) if isinstance(photo, Path) else f"image {place}": photo for place, photo in enumerate(listed)}
    blocks: list[Block] = [Note(f"{predictor.classifier.caption()} {_OPENING}")]
    try:
        nearest = _nearest_training_photos(predictor.run, features)
    except PairspaceError as error:
        nearest = [[] for _ in names]
        blocks.append(Note(f"The nearest training photos cannot be shown. {error}"))
    with progress("Explaining", len(names), "img") as bar:
        for prediction, neighbours in zip(predictor.name(names, features, 1), nearest, strict=True):
            blocks.append(_gallery(predictor, open_rgb(by_name[prediction.image], _SIDE), prediction))
            if neighbours:
                blocks.append(Gallery("Its nearest training photos, with their labels.", neighbours))
            bar.update()
    return write_sections(folder, f"pairspace answers: {predictor.run.path.resolve().name}", [Section("Why", blocks)])


def _gallery(predictor: Predictor, photo: Image.Image, prediction: Prediction) -> Gallery:
    photo = photo.copy()
    photo.thumbnail((_SIDE, _SIDE))
    (guess,) = prediction.pairs
    vocabulary = predictor.run.vocabulary
    labels = vocabulary.states.index(guess.state), vocabulary.objects.index(guess.object)
    pictures = [Thumbnail(small_jpeg(photo, _SHOWN_SIDE), prediction.image, "The photo")]
    kinds = (("state", guess.state, guess.state_probability), ("object", guess.object, guess.object_probability))
    for heat, (kind, name, probability) in zip(heat_maps(predictor, photo, *labels), kinds, strict=True):
        if kind in told_apart(vocabulary):
            picture = small_jpeg(_overlaid(photo, heat), _SHOWN_SIDE)
            pictures.append(Thumbnail(picture, f"heat map of the {kind}", f"Why {name} ({probability:.0%})"))
    caption = f"{prediction.image}: {label_name(vocabulary, labels)} ({guess.probability:.0%})."
    if prediction.unsure:
        caption += f" It is unsure: {prediction.reason}."
    return Gallery(caption, pictures, large=True)


def _overlaid(photo: Image.Image, heat: np.ndarray) -> Image.Image:
    shares = heat.clip(min=0) / max(heat.max(), _LEAST_FALL)
    enlarged = Image.fromarray(shares.astype(np.float32)).resize(photo.size, Image.Resampling.BICUBIC)
    colours = Image.fromarray(colormaps["inferno"](np.asarray(enlarged).clip(0, 1), bytes=True)[..., :3])
    return Image.blend(photo.convert("L").convert("RGB"), colours, 0.6)


def _nearest_training_photos(run: Run, features: np.ndarray) -> list[list[Thumbnail]]:
    cache = run.cache()
    rows = training_rows(run, cache)
    if len(rows) < 2:
        raise PairspaceError("The run learnt from too few photos.")
    nearest = rows[Likeness(cache, run.settings.layers, rows).nearest(features).rows[:, :_NEIGHBOURS]]
    return [[picture for row in of_photo if (picture := _training_photo(cache, row))] for of_photo in nearest]


def _training_photo(cache: Cache, row: int) -> Thumbnail | None:
    dataset = cache.dataset
    label = label_name(dataset.vocabulary, (dataset.states[row], dataset.objects[row]))
    return thumbnail_of(cache, row, label)
