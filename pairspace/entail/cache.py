"""A folder of all that training on claims needs: the claims, a cache of regions and a cache of words."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from os.path import commonpath
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pairspace.backbones.loading import load_backbone
from pairspace.backbones.stages import pool, usual_layers
from pairspace.data import SPLITS, Dataset, Vocabulary
from pairspace.entail.batches import Graphs, pack, words_of
from pairspace.entail.claims import Claim, read_claims
from pairspace.entail.elements import Element
from pairspace.errors import PairspaceError, some
from pairspace.extract import extract
from pairspace.extract.extractor import blank_stages
from pairspace.extract.recipes import recipe_preprocessing
from pairspace.features import Cache, open_cache, write_cache
from pairspace.features.claims_folder import MANIFEST, PHOTOS, WORDS, open_parts, write_record
from pairspace.features.shared_space import shared_space
from pairspace.runtime.extras import import_extra
from pairspace.runtime.hardware import choose_device
from pairspace.settings import EMBEDDING
from pairspace.storage.files import PathLike, local_path, sole_writer
from pairspace.storage.ownership import require_ours
from pairspace.words.text_encoder import TextEncoder
from pairspace.words.text_models import encode

TEXT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_GRID = 3


class ClaimCache:
    """A folder from `extract_claims`: the claims, and the features of their photos and words."""

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path)
        record, self.photos, self.words = open_parts(self.path)
        self.identity = hashlib.sha256(json.dumps(record).encode()).hexdigest()
        self.extraction: dict[str, Any] = self.photos.extraction | {
            "grid": record["grid"],
            "text_model": self.words.backbone,
        }
        graphs = [
            tuple(Element(name, tuple(words), tuple(nodes)) for name, words, nodes in own) for own in record["graphs"]
        ]
        self._claims = [
            Claim(image, split, label, graphs[graph], tuple(truths))
            for image, split, label, graph, truths in record["claims"]
        ]

    def claims(self, split: str) -> list[Claim]:
        if claims := [claim for claim in self._claims if claim.split == split]:
            return claims
        raise PairspaceError(f"{self.path} has no {split} claims. Mark some as {split}, and extract again.")

    def tensors(self, split: str, device: torch.device) -> tuple[Tensor, Tensor, Graphs]:
        """[photos, regions, width] features, each claim's row among those, and the claims' graphs."""
        claims, row_of = self.claims(split), {image: row for row, image in enumerate(self.photos.dataset.images)}
        rows, photo_of = np.unique([row_of[claim.image] for claim in claims], return_inverse=True)
        regions = regions_of([self.photos.features([layer], rows) for layer in self.photos.widths], self.extraction)
        word_rows = {word: row for row, word in enumerate(self.words.dataset.images)}
        graphs = pack([claim.elements for claim in claims], word_rows, device)
        return regions.to(device), torch.tensor(photo_of, device=device), graphs

    def word_features(self, device: torch.device) -> Tensor:
        return torch.from_numpy(self.words.features()).to(device)


def regions_of(layers: Sequence[np.ndarray], extraction: Mapping[str, Any]) -> Tensor:
    """[photos, regions, width]. In a shared space, the first region is the whole photo."""
    if not shared_space(extraction):
        return by_region(layers, extraction["grid"])
    return torch.from_numpy(np.concatenate(layers, axis=1)).unflatten(1, (-1, layers[0].shape[1]))


def by_region(layers: Sequence[np.ndarray], grid: int) -> Tensor:
    """Each layer's [photos, grid² × channels] -> [photos, grid², all channels]."""
    return torch.cat([torch.from_numpy(layer).unflatten(1, (grid**2, -1)) for layer in layers], dim=2)


def extract_claims(
    files: PathLike | Sequence[PathLike],
    out: PathLike,
    *,
    images: PathLike | None = None,
    grid: int = _GRID,
    text_model: str = TEXT_MODEL,
    backbone: str | None = None,
    weights: PathLike | None = None,
    size: str | int | None = None,
    device: str = "auto",
    overwrite: bool = False,
    aligned: bool = True,
) -> ClaimCache:
    """Cache a `grid` × `grid` of regions for each photo, and a vector for each word. Running it again resumes.

    A CLIP or SigLIP `backbone` gives the embeddings of photos, their regions and words, in its shared space.
    Without `aligned`, or with another `grid` or `text_model`, it is used as any other backbone is.
    """
    import_extra("transformers", "entail", "Encoding claims")
    files = files if isinstance(files, Sequence) and not isinstance(files, str) else [files]
    folder, claims = local_path(out), [claim for file in files for claim in read_claims(file, images)]
    root = Path(commonpath({Path(claim.image).parent for claim in claims}))
    claims = [claim._replace(image=Path(claim.image).relative_to(root).as_posix()) for claim in claims]
    split_of = {claim.image: claim.split for claim in claims}
    if leaked := sorted({claim.image for claim in claims if split_of[claim.image] != claim.split}):
        raise PairspaceError(f"{len(leaked):,} photos have claims in two splits: {some(leaked)}. Keep each in one.")
    network = load_backbone(backbone, weights)
    stages = blank_stages(network, recipe_preprocessing("default", network.model.pretrained_cfg, size=size))
    require_ours(folder, MANIFEST, "claims")
    words = words_of([claim.elements for claim in claims])
    aligned = aligned and (grid, text_model) == (_GRID, TEXT_MODEL) and (overwrite or not _holds_regions(folder))
    vectors = None
    if aligned and stages[-1].embed is not None and not network.weights_file:
        text_model, layers = network.architecture, [EMBEDDING]
        with suppress(PairspaceError):  # CLIP has no regions
            pool(stages, [f"{EMBEDDING}.grid{grid}"])
            layers.append(f"{EMBEDDING}.grid{grid}")
    else:
        layers = [f"{layer}.grid{grid}" for layer in usual_layers(len(stages))[-3:]]
        vectors = encode(words, text_model, device)  # before the photos, so that a wrong name fails at once

    with sole_writer(folder):
        if not (folder / MANIFEST).exists():
            write_record(folder, {})
        options: dict[str, Any] = {"backbone": backbone, "weights": weights, "size": size, "overwrite": overwrite}
        photos = extract(_unlabelled(root, split_of), folder / PHOTOS, layers=layers, device=device, **options)
        vectors = encode_words(words, photos.extraction, device) if vectors is None else vectors
        texts = _store_words(folder / WORDS, _unlabelled(root, dict.fromkeys(words, "train")), vectors, text_model)
        graphs = {elements: number for number, elements in enumerate(dict.fromkeys(claim.elements for claim in claims))}
        rows = [(*claim[:3], graphs[claim.elements], claim.truths) for claim in claims]
        record = {"parts": [photos.identity, texts.identity], "grid": grid, "graphs": list(graphs), "claims": rows}
        write_record(folder, record)
    return ClaimCache(folder)


def encode_words(words: Sequence[str], extraction: Mapping[str, Any], device: str) -> np.ndarray:
    if not (space := shared_space(extraction)):
        return encode(words, extraction["text_model"], device)
    encoder = TextEncoder.load(space.model, space.vision_sha256, space.precision, space.commit)
    return encoder.embed([f"a photo of {word}" for word in words], device=choose_device(device)).cpu().numpy()


def _holds_regions(folder: Path) -> bool:
    """A cache that was begun with them goes on with them."""
    with suppress(PairspaceError):
        return not shared_space(Cache(folder / PHOTOS).extraction)
    return False


def _store_words(path: Path, words: Dataset, vectors: np.ndarray, text_model: str) -> Cache:
    """Vectors that another machine rounded differently stay, or runs on this cache would be of another."""
    with suppress(PairspaceError):
        held = open_cache(path)
        same = (held.dataset.images, held.backbone, held.features().shape) == (words.images, text_model, vectors.shape)
        if same and np.linalg.norm(held.features() - vectors) <= 1e-3 * np.linalg.norm(vectors):
            return held
    return write_cache(path, words, vectors, text_model, True)


def _unlabelled(root: Path, split_of: dict[str, str]) -> Dataset:
    """Named rows that all have one state and one object."""
    zeros, splits = (
        np.zeros(len(split_of), np.int32),
        np.array([SPLITS.index(each) for each in split_of.values()], np.int8),
    )
    return Dataset(
        root, Vocabulary(("any",), ("any",)), tuple(split_of), zeros, zeros, splits, np.ones((3, 1, 1), bool)
    )
