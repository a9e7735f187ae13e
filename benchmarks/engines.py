"""ResNet18 on ONNX Runtime and OpenVINO, inside our own decoding and cache writing, so that only the engine differs."""

import sys
import threading
import timeit
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from pairspace.backbones.fast_resnet import CPU_BATCH
from pairspace.backbones.network import Network, Normalise
from pairspace.backbones.pooling import pool, run_stages, usual_layers
from pairspace.extract.extractor import Extractor
from pairspace.runtime.threads import core_count


class _Exportable(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> list[Tensor]:
        return pool(run_stages(self.model, images), usual_layers(4))


def rival_extractors(ours: Extractor, scratch: Path) -> dict[str, Extractor]:
    """Each engine runs one stream on each core, its way to the most throughput, at the best of three batch sizes."""
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # so that it reports to no one
    try:
        import onnxruntime
        import openvino
    except ImportError:
        print('\nONNX Runtime and OpenVINO are left out. To include them: pip install ".[bench]"')
        return {}
    onnxruntime.disable_telemetry_events()
    path = scratch / "resnet18.onnx"
    example = torch.zeros(2, 3, 224, 224)
    exportable = _Exportable(ours.backbone.model).eval()
    torch.onnx.export(exportable, (example,), path, dynamic_shapes=({0: "batch"},), external_data=False, verbose=False)

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    engines = {"ONNX Runtime, float32": ("float32", lambda size: lambda images: session.run(None, {"images": images}))}

    def on_openvino(hint: str, size: int) -> Any:
        core = openvino.Core()
        per_thread = threading.local()
        model = core.read_model(path)
        model.reshape([size, 3, 224, 224])
        compiled = core.compile_model(model, "CPU", {"NUM_STREAMS": core_count(), "INFERENCE_PRECISION_HINT": hint})

        def run(images: Any) -> Any:
            if not hasattr(per_thread, "request"):
                per_thread.request = compiled.create_infer_request()
            return per_thread.request.infer(images, share_inputs=True).to_tuple()

        return run

    engines["OpenVINO, float32"] = ("float32", partial(on_openvino, "f32"))
    if ours.precision == "bfloat16":
        engines["OpenVINO, bfloat16"] = ("bfloat16", partial(on_openvino, "bf16"))
    return {name: _Rival(ours, precision, build) for name, (precision, build) in engines.items()}


class _Rival(Extractor):
    """An extractor whose network is an engine. `build` makes that for a batch size."""

    def __init__(self, ours: Extractor, precision: str, build: Any) -> None:
        super().__init__(ours.spec, "cpu", precision, backbone=ours.backbone)
        normalise = Normalise(ours.preprocessing)
        pixels = torch.randint(256, (CPU_BATCH, 224, 224, 3), dtype=torch.uint8)

        def run(size: int, engine: Any, pixels: Tensor) -> list[Tensor]:
            parts = [engine(normalise(part).contiguous().numpy()) for part in pixels.split(size)]
            return [torch.cat([torch.from_numpy(output) for output in stage]) for stage in zip(*parts, strict=True)]

        def seconds(network: Network) -> float:
            return min(timeit.repeat(lambda: network(pixels), number=1, repeat=3))

        networks = [partial(run, size, build(size)) for size in (1, 4, CPU_BATCH)]
        self._fastest = min(networks, key=seconds)

    def _network(self) -> Network:
        return self._fastest
