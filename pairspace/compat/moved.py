"""Modules that have moved since a release. A program can still import each from where it was."""

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED = {  # to one module, or to several among which its names were divided
    "cores": "runtime.cores",
    "data.archives": "data.download.archives",
    "data.fetch": "data.download.fetch",
    "data.folders": "data.readers.folders",
    "data.grids": "data.readers.grids",
    "data.layouts": "data.readers.layouts",
    "data.listing": "data.readers.listing",
    "data.photo_table": "data.readers.photo_table",
    "data.pickles": "storage.pickles",
    "data.standard": "data.readers.standard",
    "data.tables": "data.readers.tables",
    "data.text": "data.readers.text",
    "data.torch_files": "storage.torch_files",
    "extract.backbone": "backbones.loading",
    "extract.convolutions": "backbones.convolutions",
    "extract.filling": "extract.gaps",
    "extract.hub_models": "backbones.hub_models",
    "extract.network": "backbones.network",
    "extract.resnet": "backbones.resnet",
    "extract.reuse": "extract.new_photos extract.neighbours",
    "extract.sharing": "extract.division",
    "extract.stages": "backbones.stages",
    "extract.winograd": "backbones.winograd",
    "extras": "runtime.extras",
    "feasibility.embeddings": "words.vectors",
    "feasibility.hub": "words.text_models",
    "feasibility.names": "words.names",
    "feasibility.vector_files": "words.vector_files",
    "files": "storage.files storage.ownership",
    "hardware": "runtime.hardware",
    "jit": "runtime.jit",
    "launch": "runtime.launch",
    "lazy": "runtime.lazy",
    "limits": "storage.limits",
    "nearest": "runtime.nearest",
    "progress": "runtime.progress",
    "ranks": "runtime.ranks",
    "tensors": "storage.tensors",
    "train.criteria": "runs.criteria",
    "train.finetuning": "train.finetune.job",
    "train.folder": "runs.folder",
    "train.graphs": "train.cuda_graphs",
    "train.photos": "train.finetune.batches",
    "train.prediction": "runs.prediction",
    "train.run": "runs.run runs.folder train.recording",
    "train.scores": "runs.head_outputs",
    "train.scoring": "runs.evaluation",
    "train.single": "train.training",
    "train.starting": "train.finetune.warm_start",
    "train.tuner": "train.finetune.tuner",
    "train.verification": "runs.verification",
}


class _Forwarding(MetaPathFinder, Loader):
    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        package, _dot, old = name.partition(".")
        return ModuleSpec(name, self) if package == "pairspace" and old in MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        homes = [import_module(f"pairspace.{new}") for new in MOVED[module.__name__.partition(".")[2]].split()]
        for home in homes:
            vars(module).update({name: value for name, value in vars(home).items() if not name.startswith("__")})
        if len(homes) == 1:
            sys.modules[module.__name__] = homes[0]


def forward_moved_modules() -> None:
    sys.meta_path.insert(0, _Forwarding())
