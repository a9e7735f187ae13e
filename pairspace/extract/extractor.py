"""Photos through a frozen backbone, with decoding, copying and the network at work together."""

import logging
import math
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pairspace.backbones.fast_resnet import CPU_BATCH
from pairspace.backbones.hub import load_recorded
from pairspace.backbones.load import Backbone, Recorded, load_backbone
from pairspace.backbones.network import Network, plain_network, tuned_network
from pairspace.backbones.pooling import pool
from pairspace.errors import PairspaceError
from pairspace.extract.images import BatchDecoder, Photo, Problems
from pairspace.extract.recipes import backbone_revision, blank_stages
from pairspace.extract.thumbnails import thumbnails_of
from pairspace.features import FeatureSpec
from pairspace.features.layers import choose_layout, finite_rows, require_float16_range, view_name
from pairspace.runtime.hardware import (
    PRECISIONS,
    choose_device,
    inference_precision,
    keep_freed_memory,
    torch_threads,
    true_float32,
    wider_precision,
)
from pairspace.runtime.loader import decoding_workers, load_batches
from pairspace.runtime.threads import core_count, ordered_map
from pairspace.shapes import Shape
from pairspace.storage.files import PathLike

log = logging.getLogger(__name__)

MIN_COSINE = 0.998  # between a feature from the tuned network and the plain float32 one
GPU_BATCH = 64

Batches = Sequence[Sequence[Photo]]
Outputs = tuple[list[Tensor], Problems]  # of a batch: each view's layers and the thumbnails, and the unreadable photos


class Imprecise(PairspaceError):
    """A backbone's features overflow, or are rounded too much, in the precision that they were computed in."""

    def __init__(self, problem: str, remedy: str) -> None:
        super().__init__(f"{problem}. {remedy}")
        self.problem = problem


class Extracted(NamedTuple):
    features: dict[str, np.ndarray]  # layer -> [photos, ..., channels] as it is stored; NaN for an unreadable photo
    problems: Problems
    thumbnails: np.ndarray  # [photos, values] uint8


def recorded_backbone(spec: FeatureSpec, weights: PathLike | None = None) -> Backbone:
    """Load the backbone that made these features. `weights` is where its file lies now, if that has moved."""
    if spec.parts:
        raise PairspaceError(f"These features join several backbones ({spec.backbone}). Use a cache of one.")
    if not spec.weights_sha256 or not spec.architecture:
        raise PairspaceError(
            f"These features were made elsewhere ({spec.backbone}), so new photos cannot be given "
            "matching ones. Use a cache from `pairspace extract`."
        )
    file = weights or spec.weights_file
    if file and not Path(file).exists():
        raise PairspaceError(f"The backbone's weights are not at {file}. Say where they are with --weights.")
    load = partial(load_backbone, weights=file, recorded=Recorded(spec.architecture, spec.weights_sha256))
    backbone = load_recorded(load, spec.architecture, spec.commit)
    if not backbone.recorded_hash:
        raise PairspaceError(
            f"{file or backbone.name} does not have the weights that made these features. "
            "Pass the original file with --weights."
        )
    return backbone if file else replace(backbone, name=spec.backbone)


class Extractor:
    """Computes the features that a spec describes.

    With no `backbone` the recorded one is loaded, from `weights` if that is given.
    `precision` is what the network computes in, whatever the spec says. With `widens`, or if `precision` is auto,
    the extractor goes on in a wider precision where the network needs one.
    """

    def __init__(
        self,
        spec: FeatureSpec,
        device: str = "auto",
        precision: str = "auto",
        *,
        backbone: Backbone | None = None,
        weights: PathLike | None = None,
        widens: bool = False,
    ) -> None:
        if backbone is None:
            backbone = recorded_backbone(spec, weights)
        if spec.revision < backbone_revision(backbone):
            backbone = replace(backbone, model=backbone.model.first_revision())
        assert spec.preprocessing
        self._spec = spec
        self.backbone = backbone
        self.preprocessing = spec.preprocessing
        self.device = choose_device(device)
        self.precision = inference_precision(precision, self.device)
        self.widens = widens or precision == "auto"
        self.batch_size = CPU_BATCH if self.device.type == "cpu" else GPU_BATCH
        self.shapes = self._measure_shapes()  # of a row of each layer of each view
        self.layouts = {layer: choose_layout(shape, spec.dtype) for layer, shape in self.shapes.items()}
        self._networks: dict[str, Network] = {}  # that of the current precision alone, once it is built
        self._checked: set[str] = set()  # the precisions that have passed the check against the plain network

    @property
    def spec(self) -> FeatureSpec:
        """The spec, with the precision that is now in use."""
        return replace(self._spec, precision=self.precision)

    def settle_precision(self, photos: Sequence[Photo]) -> None:
        """Try a few photos, so that `precision` is the one that the backbone needs before it is recorded."""
        if self.widens and self.precision != "float32":
            list(self.run([photos]))

    def run(self, batches: Batches) -> Generator[Extracted, None, None]:
        """Yield the features of each batch, in order."""
        done = 0
        while done < len(batches):
            try:
                with closing(self._run_from(done, batches)) as results:
                    for extracted in results:
                        done += 1
                        yield extracted
            except Imprecise as error:
                wider = wider_precision(self.precision, self.device)
                if not self.widens or not wider:
                    raise
                log.warning(f"{error.problem}. It goes on in {wider}.")
                self.precision = wider

    def _measure_shapes(self) -> dict[str, Shape]:
        layers = self._spec.layers
        width, height = self.preprocessing.size
        stages = blank_stages(self.backbone, self.preprocessing)
        if width != height and any(".grid" in layer for layer in layers):
            raise PairspaceError("A grid of regions needs square images. Give --size one side.")
        outputs = pool(stages, layers, torch.zeros(1, height, width, 3, dtype=torch.uint8))
        shapes = {}
        for view in range(1 + self._spec.views):
            for layer, output in zip(layers, outputs, strict=True):
                shapes[view_name(layer, view)] = tuple(output.shape[1:])
        return shapes

    def _run_from(self, start: int, batches: Batches) -> Generator[Extracted, None, None]:
        """Yield the features of the batches from `start` on, in the current precision."""
        indices = range(start, len(batches))
        loop = self._on_cores if self.device.type == "cpu" else self._on_accelerator
        with closing(loop(_with_thumbnails(_for_each_view(self._network())), batches, indices)) as results:
            for index, ((*outputs, thumbnails), problems) in zip(indices, results, strict=True):
                self._check(batches[index], outputs, problems)
                features = {}
                for layer, output in zip(self.shapes, outputs, strict=True):
                    with np.errstate(over="ignore"):  # only in the row of an unreadable photo
                        features[layer] = output.numpy().astype(self._spec.dtype, "C")
                    features[layer][list(problems)] = np.nan
                yield Extracted(features, problems, thumbnails.numpy())

    def _network(self) -> Network:
        if self.precision not in self._networks:
            dtype = PRECISIONS[self.precision]
            network = tuned_network(self.backbone.model, self.preprocessing, self._spec.layers, self.device, dtype)
            self._networks = {self.precision: network}
        return self._networks[self.precision]

    @torch.no_grad()
    def _plain(self, pixels: Tensor) -> list[Tensor]:
        return plain_network(self.backbone.model, self.preprocessing, self._spec.layers)(pixels)

    def _on_cores(self, network: Network, batches: Batches, indices: range) -> Generator[Outputs, None, None]:
        """Let each core decode and run its own batch, so that no core waits for another or competes with one."""
        decode = BatchDecoder(batches, self.preprocessing, self._spec.views)

        @torch.no_grad()
        def decode_and_run(index: int) -> Outputs:
            pixels, problems = decode(index)
            return network(torch.from_numpy(pixels)), problems

        keep_freed_memory()
        if len(batches) == 1:  # the cores can only share it
            with true_float32():
                outputs = decode_and_run(0)
            yield outputs
            return
        with torch_threads(1), true_float32():
            yield from ordered_map(decode_and_run, indices, core_count())

    def _on_accelerator(self, network: Network, batches: Batches, indices: range) -> Generator[Outputs, None, None]:
        """Decode in processes, since threads that share the GIL cannot keep up with a GPU.

        A short job is not worth many processes, so there each has threads for the cores that are left.
        """
        workers = min(decoding_workers(), len(indices) // 4)
        threads = math.ceil(core_count() / max(1, workers))
        decode = BatchDecoder(batches, self.preprocessing, self._spec.views, threads)
        decoded = load_batches(decode, indices, workers, self.device)
        if self.device.type == "cuda":
            yield from _run_overlapped(network, decoded, self.device)
            return
        for pixels, problems in decoded:
            with torch.no_grad():
                outputs = [output.cpu() for output in network(pixels.to(self.device))]
            yield outputs, problems

    def _check(self, photos: Sequence[Photo], outputs: list[Tensor], problems: Problems) -> None:
        """Check the values of every readable photo, and the first two in each precision against the plain network."""
        if problems:
            readable = [place for place in range(len(photos)) if place not in problems]
            photos = [photos[place] for place in readable]
            outputs = [output[readable] for output in outputs]
        self._check_values(photos, outputs)
        if photos and self.precision not in self._checked:
            self._check_against_plain(photos[:2], [output[:2] for output in outputs])
            self._checked.add(self.precision)

    def _check_values(self, photos: Sequence[Photo], outputs: list[Tensor]) -> None:
        finite = np.all([finite_rows(output.numpy()) for output in outputs], axis=0)
        if not finite.all():
            raise Imprecise(
                f"{self.backbone.name} gives NaN or infinity for {photos[finite.argmin()]} in {self.precision}",
                "Use other weights." if self.precision == "float32" else "Use --precision float32.",
            )
        if self._spec.dtype == "float16":
            for layer, output in zip(self.shapes, outputs, strict=True):
                require_float16_range(output.numpy(), [f"The {layer} of {photo}" for photo in photos])

    def _check_against_plain(self, photos: Sequence[Photo], outputs: list[Tensor]) -> None:
        decode = BatchDecoder([photos], self.preprocessing, self._spec.views)
        pixels, _ = decode(0)
        references = _for_each_view(self._plain)(torch.from_numpy(pixels))
        cosines = {}
        for layer, output, reference in zip(self.shapes, outputs, references, strict=True):
            cosines[layer] = F.cosine_similarity(output.flatten(1), reference.flatten(1)).min().item()
        # Covariances magnify rounding, most of all on a plain photo, so the other layers speak for the network.
        telling = [cosine for layer, cosine in cosines.items() if ".cov" not in layer]
        least = min(telling or cosines.values())
        if least < MIN_COSINE:
            raise Imprecise(
                f"In {self.precision} on {self.device}, the features of {self.backbone.name} have cosine "
                f"{least:.4f} with the plain float32 ones, under the {MIN_COSINE} required",
                "Use --precision float32.",
            )


def _for_each_view(network: Network) -> Network:
    """Wrap a network to take [views, photos, height, width, 3], and give the layers of one view after another."""

    def run(views: Tensor) -> list[Tensor]:
        outputs = []
        for pixels in views:
            outputs += network(pixels)
        return outputs

    return run


def _with_thumbnails(network: Network) -> Network:
    """Wrap a network of views to give the plain view's thumbnails last."""
    return lambda views: [*network(views), thumbnails_of(views[0])]


def _run_overlapped(
    network: Network, decoded: Iterable[tuple[Tensor, Problems]], device: torch.device
) -> Iterator[Outputs]:
    """Queue each batch's copy and network before waiting for the results of the batch before it."""
    upload = torch.cuda.Stream(device)
    compute = torch.cuda.current_stream(device)
    queued: list[tuple[torch.cuda.Event, list[Tensor], Problems]] = []

    def wait_for_oldest() -> Outputs:
        done, outputs, problems = queued.pop(0)
        done.synchronize()
        return outputs, problems

    for pixels, problems in decoded:
        with torch.cuda.stream(upload):
            pixels = pixels.to(device, non_blocking=True)
        compute.wait_stream(upload)
        pixels.record_stream(compute)
        with torch.no_grad(), true_float32():
            outputs = [output.to("cpu", non_blocking=True) for output in network(pixels)]
        queued.append((compute.record_event(), outputs, problems))
        if len(queued) > 1:
            yield wait_for_oldest()
    while queued:
        yield wait_for_oldest()
