"""Writing a run as an ONNX model, which is first checked against the run itself."""

import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from pairspace import __version__
from pairspace.errors import PairspaceError, first_line
from pairspace.export.pipeline import Pipeline
from pairspace.runs import Predictor, Run
from pairspace.runtime.extras import import_extra
from pairspace.storage.files import PathLike, local_path
from pairspace.storage.ownership import lone_file

log = logging.getLogger(__name__)

_PRODUCER = "pairspace"
_MOST_BYTES = 2 * 10**9  # of one protobuf message, less room for the graph
_OPSET, _IR_VERSION = 18, 10  # what onnxruntime 1.18 reads. torch's defaults rise with its releases.
_TOLERANCE = 0.05  # as a share of each probability: a pixel that is rounded the other way moves it a little


def export_model(
    run: PathLike | Run,
    out: PathLike,
    *,
    weights: PathLike | None = None,
    overwrite: bool = False,
    **choices: Any,
) -> Path:
    """Write one .onnx file that holds the run's preprocessing, backbone, head, calibration and labels.

    It maps uint8 RGB [photos, height, width, 3] to the probabilities of [photos, states × objects], and to [photos]
    bool for those that are unsure. `choices` are those of `Predictor`, such as `world`.
    """
    for module in ("onnx", "onnxscript", "onnxruntime"):
        import_extra(module, "onnx", "Exporting a run")
    path = local_path(out)
    with lone_file(path, overwrite, "an ONNX model", _is_ours) as temporary:
        predictor = Predictor(run, weights=weights, device="cpu", **choices)
        temporary.write_bytes(_serialised(predictor))
    log.info(predictor.classifier.caption())
    return path


def _serialised(predictor: Predictor) -> bytes:
    run = predictor.run
    pipeline = Pipeline(predictor)
    model = _traced(pipeline, run)
    model.producer_name = _PRODUCER
    model.producer_version = __version__
    model.doc_string = predictor.classifier.caption()
    for key, names in (("states", run.vocabulary.states), ("objects", run.vocabulary.objects)):
        model.metadata_props.add(key=key, value=json.dumps(names))
    applies_profiles = any(source.preprocessing and source.preprocessing.faithful for source in run.spec.sources)
    model.metadata_props.add(key="colours", value="sRGB" if applies_profiles else "as stored")
    content = model.SerializeToString()
    _check(content, pipeline, run)
    return content


def _traced(pipeline: Pipeline, run: Run) -> Any:
    from onnxscript import optimizer

    example = torch.zeros(2, 40, 56, 3, dtype=torch.uint8)
    free = ("photos", "height", "width")  # the axes that may have any size
    try:
        with _quietly(), torch.no_grad():
            shapes = [dict.fromkeys(range(len(free)), torch.export.Dim.DYNAMIC)]
            exported = torch.export.export(pipeline, (example,), dynamic_shapes=shapes)
            _require_room(exported, run)
            program = torch.onnx.export(
                exported,
                opset_version=_OPSET,
                input_names=["photos"],
                output_names=["probabilities", "unsure"],
                optimize=False,  # it would drop the tiny terms that keep logarithms finite
                verbose=False,
            )
            assert program is not None
            optimizer.fold_constants(program.model)
            optimizer.remove_unused_nodes(program.model)
    except PairspaceError:
        raise
    except Exception as error:  # the exporter's errors have no common base
        raise _cannot(run, first_line(error)) from error
    model = program.model_proto
    model.ir_version = _IR_VERSION
    names = {axis.dim_param: name for axis, name in zip(_axes(model.graph.input[0]), free, strict=False)}
    for value in (*model.graph.input, *model.graph.output, *model.graph.value_info):
        for axis in _axes(value):
            if axis.dim_param and axis.dim_param in names:
                axis.dim_param = names[axis.dim_param]
    for part in (model.graph, *model.graph.node):
        del part.metadata_props[:]  # they hold stack traces, with this machine's paths
    return model


def _require_room(exported: torch.export.ExportedProgram, run: Run) -> None:
    """Refuse a model that one file cannot hold. Its constants count too, such as a table of prompts."""
    tensors = [*exported.state_dict.values(), *exported.constants.values()]
    size = sum(tensor.nbytes for tensor in tensors if isinstance(tensor, torch.Tensor))
    if size > _MOST_BYTES:
        raise PairspaceError(
            f"The weights and tables of {run.path} take {size / 1e9:.1f} GB, and one ONNX file holds 2. "
            "Use a smaller backbone or head."
        )


def _axes(value: Any) -> Any:
    return value.type.tensor_type.shape.dim


@torch.no_grad()
def _check(content: bytes, pipeline: Pipeline, run: Run) -> None:
    """Compare the model with the run on other numbers and sizes of photos, since tracing may have fixed those."""
    import onnxruntime

    rng = np.random.default_rng(0)
    for count, size in ((1, (301, 173)), (3, (47, 90))):
        noise = rng.integers(256, size=(count, 9, 9, 3), dtype=np.uint8)
        photos = np.stack([np.asarray(Image.fromarray(pixels).resize(size)) for pixels in noise])
        wanted = pipeline(torch.from_numpy(photos))[0].numpy()
        try:
            session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
            given = session.run(None, {"photos": photos})[0]
        except Exception as error:  # nor have onnxruntime's
            raise _cannot(run, first_line(error)) from error
        if given.shape != wanted.shape or not np.allclose(given, wanted, rtol=_TOLERANCE, atol=1e-5):
            raise _cannot(run, "the model would give other probabilities than the run")


def _cannot(run: Run, cause: str) -> PairspaceError:
    return PairspaceError(
        f"{run.path}, with the head {run.settings.head} on {run.backbone}, cannot be exported: "
        f"{cause.rstrip('.')}. A head must score with torch operations alone. Use another, or `pairspace predict`."
    )


def _is_ours(path: Path) -> bool:
    import onnx

    with suppress(Exception):  # whatever it is, it is then no model
        return onnx.load_model_from_string(path.read_bytes()).producer_name == _PRODUCER
    return False


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter warns of its own internals. The check afterwards is what tells whether it worked."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
