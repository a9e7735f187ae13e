"""A folder of all that training on claims needs: the claims, a cache of regions and a cache of words."""

import copy
import hashlib
import json
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from pairspace.backbones.load import load_backbone
from pairspace.backbones.pooling import pool, usual_layers
from pairspace.data import SPLITS, Dataset, Vocabulary
from pairspace.data.leaks import Leaks, PhotoIndex
from pairspace.entail.claims import Claim, read_claims
from pairspace.entail.elements import Element
from pairspace.entail.graphs import Graphs, pack, words_of
from pairspace.errors import PairspaceError, some
from pairspace.extract import extract
from pairspace.extract.recipes import blank_stages, recipe_preprocessing
from pairspace.features import Cache, FeatureSpec, open_cache, write_cache
from pairspace.features.claims_folder import MANIFEST, PHOTOS, WORDS, open_parts, write_record
from pairspace.runtime.extras import import_extra
from pairspace.runtime.hardware import choose_device
from pairspace.settings import EMBEDDING
from pairspace.storage.files import PathLike, local_path, write_lock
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
        self.spec = self.photos.spec
        self.grid: int = record["grid"]
        self.text_model = self.words.backbone
        graphs = [
            tuple(Element(name, tuple(words), tuple(nodes)) for name, words, nodes in elements)
            for elements in record["graphs"]
        ]
        self._claims = [
            Claim(image, split, label, graphs[graph], tuple(truths))
            for image, split, label, graph, truths in record["claims"]
        ]

    def claims(self, split: str) -> list[Claim]:
        if claims := [claim for claim in self._claims if claim.split == split]:
            return claims
        raise PairspaceError(f"{self.path} has no {split} claims. Mark some as {split}, and extract again.")

    def without(self, leaks: Leaks, split: str) -> "ClaimCache":
        """The same cache, less the claims about those of a split's photos that are left out as leaks."""
        leaks.require_rest(split)
        images = self.photos.dataset.images
        scored = {images[row] for row in leaks.scored.rows(split)}
        rest = copy.copy(self)
        rest._claims = [claim for claim in self._claims if claim.split != split or claim.image in scored]
        return rest

    def tensors(self, split: str, device: torch.device) -> tuple[Tensor, Tensor, Graphs]:
        """[photos, regions, width] features, each claim's row among those, and the claims' graphs."""
        claims = self.claims(split)
        row_of = {image: row for row, image in enumerate(self.photos.dataset.images)}
        rows, photo_of = np.unique([row_of[claim.image] for claim in claims], return_inverse=True)
        layers = [self.photos.features([layer], rows) for layer in self.photos.widths]
        regions = regions_of(layers, self.spec, self.grid)
        word_rows = {word: row for row, word in enumerate(self.words.dataset.images)}
        graphs = pack([claim.elements for claim in claims], word_rows, device)
        return regions.to(device), torch.tensor(photo_of, device=device), graphs

    def word_features(self, device: torch.device) -> Tensor:
        return torch.from_numpy(self.words.features()).to(device)

    def photo_index(self) -> PhotoIndex:
        return PhotoIndex.of(self.photos.dataset, self.photos.fingerprints)


def regions_of(layers: Sequence[np.ndarray], spec: FeatureSpec, grid: int) -> Tensor:
    """Each layer's [photos, regions × channels] -> [photos, regions, width].

    In a shared space, the first region is the whole photo. Else a region has the channels of every layer.
    """
    if spec.shared_space():
        return torch.from_numpy(np.concatenate(layers, axis=1)).unflatten(1, (-1, layers[0].shape[1]))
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
    import_extra("sentencepiece", "entail", "Encoding claims")
    folder = local_path(out)
    root, claims = _read_all([files] if isinstance(files, str | os.PathLike) else files, images)
    split_of = {claim.image: claim.split for claim in claims}
    if leaked := sorted({claim.image for claim in claims if split_of[claim.image] != claim.split}):
        raise PairspaceError(f"Some photos have claims in two splits: {some(leaked)}. Keep each in one.")
    network = load_backbone(backbone, weights)
    stages = blank_stages(network, recipe_preprocessing("default", network.model.pretrained_cfg, size=size))
    require_ours(folder, MANIFEST, "claims")
    words = words_of([claim.elements for claim in claims])
    aligned = aligned and (grid, text_model) == (_GRID, TEXT_MODEL) and (overwrite or not _holds_regions(folder))
    vectors = None
    if aligned and stages[-1].embed is not None and not network.weights_file:
        text_model = network.architecture
        layers = [EMBEDDING]
        with suppress(PairspaceError):  # CLIP has no regions
            pool(stages, [f"{EMBEDDING}.grid{grid}"])
            layers.append(f"{EMBEDDING}.grid{grid}")
    else:
        layers = [f"{layer}.grid{grid}" for layer in usual_layers(len(stages))[-3:]]
        vectors = encode(words, text_model, device)  # before the photos, so that a wrong name fails at once

    with write_lock(folder):
        if not (folder / MANIFEST).exists():
            write_record(folder, {})
        photos = extract(
            _unlabelled(root, split_of),
            folder / PHOTOS,
            backbone=backbone,
            weights=weights,
            size=size,
            layers=layers,
            device=device,
            overwrite=overwrite,
        )
        if vectors is None:
            vectors = encode_words(words, photos.spec, text_model, device)
        texts = _store_words(folder / WORDS, _unlabelled(root, dict.fromkeys(words, "train")), vectors, text_model)
        graphs = {elements: number for number, elements in enumerate(dict.fromkeys(claim.elements for claim in claims))}
        rows = [(claim.image, claim.split, claim.label, graphs[claim.elements], claim.truths) for claim in claims]
        record = {"parts": [photos.identity, texts.identity], "grid": grid, "graphs": list(graphs), "claims": rows}
        write_record(folder, record)
    return ClaimCache(folder)


def encode_words(words: Sequence[str], spec: FeatureSpec, text_model: str, device: str) -> np.ndarray:
    """[words, width]: in the space that the photos share with text if they have one, and else by `text_model`."""
    space = spec.shared_space()
    if not space:
        return encode(words, text_model, device)
    encoder = TextEncoder.load(space.model, space.vision_sha256, space.precision, space.commit)
    return encoder.embed([f"a photo of {word}" for word in words], device=choose_device(device)).cpu().numpy()


def _read_all(files: Sequence[PathLike], images: PathLike | None) -> tuple[Path, list[Claim]]:
    """The folder that holds every photo, and the claims with their paths from there."""
    claims = [claim for file in files for claim in read_claims(file, images)]
    root = Path(os.path.commonpath({Path(claim.image).parent for claim in claims}))
    return root, [claim._replace(image=Path(claim.image).relative_to(root).as_posix()) for claim in claims]


def _holds_regions(folder: Path) -> bool:
    """Whether the folder was begun with the regions of a backbone's stages, and so must go on with them."""
    with suppress(PairspaceError):
        return not Cache(folder / PHOTOS).spec.shared_space()
    return False


def _store_words(path: Path, words: Dataset, vectors: np.ndarray, text_model: str) -> Cache:
    """Write the words' cache. Vectors that another machine rounded differently stay, so that runs keep their cache."""
    with suppress(PairspaceError):
        held = open_cache(path)
        stored = held.features()
        is_alike = (held.dataset.images, held.backbone, stored.shape) == (words.images, text_model, vectors.shape)
        if is_alike and np.linalg.norm(stored - vectors) <= 1e-3 * np.linalg.norm(vectors):
            return held
    return write_cache(path, words, vectors, text_model, overwrite=True)


def _unlabelled(root: Path, split_of: dict[str, str]) -> Dataset:
    """A data set of named rows that all have one state and one object."""
    zeros = np.zeros(len(split_of), np.int32)
    splits = np.array([SPLITS.index(split) for split in split_of.values()], np.int8)
    vocabulary = Vocabulary(("any",), ("any",))
    return Dataset(root, vocabulary, tuple(split_of), zeros, zeros, splits, np.ones((3, 1, 1), bool))
