"""Photos through a frozen backbone, with decoding, copying and the network at work together."""

import logging
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pairspace.backbones.convolutions import CPU_BATCH
from pairspace.backbones.loading import Backbone
from pairspace.backbones.network import Network, plain_network, tuned_network
from pairspace.backbones.preprocessing import Preprocessing
from pairspace.backbones.stages import Stage, pool, run_stages, usual_layers
from pairspace.errors import PairspaceError, first_line
from pairspace.extract.images import Photo, UnreadablePhoto, load_views
from pairspace.extract.recipes import rounded_resize
from pairspace.features.layers import view_name
from pairspace.features.layout import choose_layout, finite_rows, require_float16_range
from pairspace.runtime.cores import core_count, ordered_map
from pairspace.runtime.hardware import (
    PRECISIONS,
    choose_device,
    inference_precision,
    keep_freed_memory,
    torch_threads,
    true_float32,
    wider_precision,
)
from pairspace.runtime.loader import load_batches
from pairspace.settings import COLOURS, EMBEDDING

log = logging.getLogger(__name__)

MIN_COSINE = 0.998  # between a feature from the tuned network and the plain float32 one
GPU_BATCH = 64
Problems = dict[int, str]  # a photo's place in its batch -> why it cannot be read


class Imprecise(PairspaceError):
    """A backbone's features overflow, or are rounded too much, in the precision that they were computed in."""

    def __init__(self, problem: str, remedy: str) -> None:
        super().__init__(f"{problem}. {remedy}")
        self.problem = problem


class Extracted(NamedTuple):
    features: dict[str, np.ndarray]  # layer -> [photos, ..., channels] as it is stored; NaN for an unreadable photo
    problems: Problems


class Extractor:
    """`layers` are such as `stage4` and `stage4.map`. `views` counts the augmented views beside the plain one.

    With no `layers`, four stages are stored: each as it is usually pooled, and in each of `pools`.
    Those may name `colours`. CLIP and SigLIP then store their `embedding` too.
    `precision` is what the network computes in, and `dtype` what its features are stored in.
    With `widens`, or if `precision` is auto, it goes on in a wider precision where the network needs one.
    """

    def __init__(
        self,
        backbone: Backbone,
        preprocessing: Preprocessing,
        device: str = "auto",
        precision: str = "auto",
        layers: Sequence[str] = (),
        views: int = 0,
        pools: Sequence[str] = (),
        dtype: str = "float32",
        widens: bool = False,
    ) -> None:
        self.backbone, self.preprocessing, self.views, self.dtype = backbone, preprocessing, views, dtype
        self.device = choose_device(device)
        self.precision = inference_precision(precision, self.device)
        self.widens = widens or precision == "auto"
        self._networks: dict[str, Network] = {}  # by precision
        self._checked: set[str] = set()  # the precisions that have passed the check against the plain network
        self.batch_size = CPU_BATCH if self.device.type == "cpu" else GPU_BATCH
        stages = blank_stages(backbone, preprocessing)
        shared = [EMBEDDING] * (stages[-1].embed is not None and not backbone.weights_file)
        of_stages = [each for each in pools if each != COLOURS and len(stages) > 1]
        usual = [COLOURS] * (COLOURS in pools) + usual_layers(len(stages), of_stages)
        self.layers, self._older_layers = list(dict.fromkeys(layers)) or usual + shared, None if layers else usual
        if len(set(preprocessing.size)) > 1 and any(".grid" in layer for layer in self.layers):
            raise PairspaceError("A grid of regions needs square images. Give --size one side.")
        blank = torch.zeros(1, *reversed(preprocessing.size), 3, dtype=torch.uint8)
        pooled = list(zip(self.layers, pool(stages, self.layers, blank), strict=True))
        self.shapes = {view_name(name, view): (*each.shape[1:],) for view in range(1 + views) for name, each in pooled}
        self.layouts = {layer: choose_layout(shape, dtype) for layer, shape in self.shapes.items()}
        self.widths = {layer: layout.width for layer, layout in self.layouts.items()}

    def record(self) -> dict[str, Any]:
        """All that decides a photo's features, as JSON would give it back."""
        return {
            "backbone": self.backbone.name,
            "architecture": self.backbone.architecture,
            **({"weights_file": str(self.backbone.weights_file)} if self.backbone.weights_file else {}),
            **({"commit": self.backbone.commit} if self.backbone.commit else {}),
            "weights_sha256": self.backbone.weights_hash(),
            **({"revision": self._revision} if self._revision > 1 else {}),
            "preprocessing": self.preprocessing.as_json(),
            "precision": self.precision,
            "layers": self.layers,
            "views": self.views,
            **({"dtype": self.dtype} if self.dtype != "float32" else {}),
        }

    def continuing(self, extraction: Mapping[str, Any]) -> "Extractor":
        """One that makes rows as an older release made those of this record, so that old and new rows match."""
        backbone, preprocessing = self.backbone, self.preprocessing
        if preprocessing.draft:  # the default recipe
            rounded = replace(preprocessing, resize=rounded_resize(backbone.model.pretrained_cfg, preprocessing.crop))
            preprocessing = rounded if extraction.get("preprocessing") == rounded.as_json() else preprocessing
        recorded = extraction.get("weights_sha256", "")
        if recorded != backbone.weights_hash() and recorded in backbone.hashes():
            backbone = replace(backbone, recorded_hash=recorded)
        older = extraction.get("revision", 1) < self._revision
        if older and recorded == backbone.weights_hash():
            backbone = replace(backbone, model=backbone.model.first_revision())
        layers = self._older_layers if extraction.get("layers") == self._older_layers else None
        if backbone is self.backbone and preprocessing == self.preprocessing and layers in (None, self.layers):
            return self
        layers = layers or self.layers
        return Extractor(
            backbone, preprocessing, str(self.device), self.precision, layers, self.views, (), self.dtype, self.widens
        )

    def settle_precision(self, photos: Sequence[Photo]) -> None:
        """Try a few photos, so that `precision` is the one that the backbone needs before it is recorded."""
        if self.widens and self.precision != "float32":
            list(self.run([photos]))

    def run(self, batches: Sequence[Sequence[Photo]]) -> Generator[Extracted, None, None]:
        """The features of each batch, in order."""
        done = 0
        while done < len(batches):
            try:
                with closing(self._run(batches, done)) as results:
                    for extracted in results:
                        done += 1
                        yield extracted
            except Imprecise as error:
                wider = wider_precision(self.precision, self.device)
                if not self.widens or not wider:
                    raise
                log.warning(f"{error.problem}. It goes on in {wider}.")
                self.precision = wider

    def _run(self, batches: Sequence[Sequence[Photo]], start: int) -> Generator[Extracted, None, None]:
        """The first few photos that this extractor meets are checked against the plain network."""
        indices = range(start, len(batches))
        loop = self._on_cores if self.device.type == "cpu" else self._on_accelerator
        with closing(loop(_each_view(self._network()), batches, indices)) as results:
            for index, (stages, problems) in zip(indices, results, strict=True):
                photos = batches[index]
                readable = [place for place in range(len(photos)) if place not in problems]
                of_readable = [stage[readable] for stage in stages] if problems else stages
                self._check_values([photos[place] for place in readable], of_readable)
                if readable and self.precision not in self._checked:
                    sample = readable[:2]
                    self._check_against_plain([photos[i] for i in sample], [stage[sample] for stage in stages])
                    self._checked.add(self.precision)
                with np.errstate(over="ignore"):  # only in the row of an unreadable photo
                    features = {
                        layer: stage.numpy().astype(self.dtype, "C")
                        for layer, stage in zip(self.widths, stages, strict=True)
                    }
                for values in features.values():
                    values[list(problems)] = np.nan
                yield Extracted(features, problems)

    @property
    def _revision(self) -> int:
        return getattr(self.backbone.model, "revision", 1)

    def _network(self) -> Network:
        if self.precision not in self._networks:
            dtype = PRECISIONS[self.precision]
            network = tuned_network(self.backbone.model, self.preprocessing, self.layers, self.device, dtype)
            self._networks = {self.precision: network}
        return self._networks[self.precision]

    def _on_cores(
        self, network: Network, batches: Sequence[Sequence[Photo]], indices: range
    ) -> Generator[tuple[list[Tensor], Problems], None, None]:
        """Each core decodes and runs its own batch, so no core waits for another or competes with one."""
        decode = _Decoder(batches, self.preprocessing, self.views)

        @torch.no_grad()
        def work(index: int) -> tuple[list[Tensor], Problems]:
            pixels, problems = decode(index)
            return network(torch.from_numpy(pixels)), problems

        keep_freed_memory()
        with torch_threads(1), true_float32():
            yield from ordered_map(work, indices, core_count())

    def _on_accelerator(
        self, network: Network, batches: Sequence[Sequence[Photo]], indices: range
    ) -> Generator[tuple[list[Tensor], Problems], None, None]:
        """Processes decode, since threads that share the GIL cannot keep up with a GPU.

        A short job is not worth many processes, so there each has threads for the cores that are left.
        """
        workers = min(core_count() - 1, len(indices) // 4, 32)
        threads = -(-core_count() // max(1, workers))
        decode = _Decoder(batches, self.preprocessing, self.views, threads)
        decoded = load_batches(decode, indices, workers, self.device)
        if self.device.type == "cuda":
            yield from _overlapped(network, decoded, self.device)
            return
        for pixels, problems in decoded:
            with torch.no_grad():
                stages = [stage.cpu() for stage in network(pixels.to(self.device))]
            yield stages, problems

    @torch.no_grad()
    def _plain(self, pixels: Tensor) -> list[Tensor]:
        return plain_network(self.backbone.model, self.preprocessing, self.layers)(pixels)

    def _check_values(self, photos: Sequence[Photo], stages: list[Tensor]) -> None:
        finite = np.all([finite_rows(stage.numpy()) for stage in stages], axis=0)
        if not finite.all():
            raise Imprecise(
                f"{self.backbone.name} gives NaN or infinity for {photos[finite.argmin()]} in {self.precision}",
                "Use other weights." if self.precision == "float32" else "Use --precision float32.",
            )
        if self.dtype == "float16":
            for layer, stage in zip(self.shapes, stages, strict=True):
                require_float16_range(stage.numpy(), [f"The {layer} of {photo}" for photo in photos])

    def _check_against_plain(self, photos: Sequence[Photo], stages: list[Tensor]) -> None:
        pixels, _ = _Decoder([photos], self.preprocessing, self.views)(0)
        plain = _each_view(self._plain)(torch.from_numpy(pixels))
        cosines = {
            layer: F.cosine_similarity(a.flatten(1), b.flatten(1)).min().item()
            for layer, a, b in zip(self.shapes, stages, plain, strict=True)
        }
        # Covariances magnify rounding, most of all on a plain photo, so the other layers speak for the network.
        cosine = min([value for layer, value in cosines.items() if ".cov" not in layer] or cosines.values())
        if cosine < MIN_COSINE:
            raise Imprecise(
                f"In {self.precision} on {self.device}, the features of {self.backbone.name} have cosine "
                f"{cosine:.4f} with the plain float32 ones, under the {MIN_COSINE} required",
                "Use --precision float32.",
            )


@torch.no_grad()
def blank_stages(backbone: Backbone, preprocessing: Preprocessing) -> list[Stage]:
    """The stages of one blank image, which tell their number and widths. They must not be left to chance."""
    width, height = preprocessing.size
    blank, generator = torch.zeros(1, 3, height, width), torch.get_rng_state()
    try:
        with torch.random.fork_rng(devices=[]):
            stages = run_stages(backbone.model, blank)
            again = stages if torch.get_rng_state().equal(generator) else run_stages(backbone.model, blank)
    except (RuntimeError, AssertionError, ValueError, TypeError) as error:
        raise PairspaceError(
            f"{backbone.name} cannot read {width} × {height} images: {first_line(error)} "
            "Choose another --size; the default recipe uses a backbone's own."
        ) from error
    if again is not stages and not again[-1].positions.equal(stages[-1].positions):
        raise PairspaceError(f"{backbone.name} gives random features, even in evaluation. Choose another --backbone.")
    return stages


def _each_view(network: Network) -> Network:
    return lambda views: [layer for pixels in views for layer in network(pixels)]


@dataclass
class _Decoder:
    batches: Sequence[Sequence[Photo]]
    preprocessing: Preprocessing
    views: int
    threads: int = 1

    def __call__(self, index: int) -> tuple[np.ndarray, Problems]:
        """A batch as [views, photos, height, width, 3] uint8, and its unreadable photos."""
        photos = self.batches[index]
        width, height = self.preprocessing.size
        pixels = np.zeros((1 + self.views, len(photos), height, width, 3), np.uint8)

        def decode(place: int) -> str | None:
            try:
                for view, values in enumerate(load_views(photos[place], self.preprocessing, self.views)):
                    pixels[view, place] = values
            except UnreadablePhoto as error:
                return str(error)
            return None

        places = range(len(photos))
        reasons = ordered_map(decode, places, self.threads) if self.threads > 1 else map(decode, places)
        return pixels, {place: reason for place, reason in enumerate(reasons) if reason}


def _overlapped(
    network: Network, decoded: Iterable[tuple[Tensor, Problems]], device: torch.device
) -> Iterator[tuple[list[Tensor], Problems]]:
    """Queue each batch's copy and network before waiting for the results of the batch before it."""
    upload, compute = torch.cuda.Stream(device), torch.cuda.current_stream(device)
    queued: list[tuple[torch.cuda.Event, list[Tensor], Problems]] = []

    def oldest() -> tuple[list[Tensor], Problems]:
        done, stages, problems = queued.pop(0)
        done.synchronize()
        return stages, problems

    for pixels, problems in decoded:
        with torch.cuda.stream(upload):
            pixels = pixels.to(device, non_blocking=True)
        compute.wait_stream(upload)
        pixels.record_stream(compute)
        with torch.no_grad(), true_float32():
            stages = [stage.to("cpu", non_blocking=True) for stage in network(pixels)]
        queued.append((compute.record_event(), stages, problems))
        if len(queued) > 1:
            yield oldest()
    while queued:
        yield oldest()
