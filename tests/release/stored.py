"""Has a release write tiny caches and runs of every kind, from synthetic photos, and notes what it says of them.

They are made and read by commands and public names, which releases keep. Paths are relative to the current folder.
"""

import csv
import itertools
import json
import shlex
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from click.testing import CliRunner
from PIL import Image
from safetensors.torch import save_file

from pairspace.cli import main
from pairspace.features import open_cache
from pairspace.heads import HEADS
from pairspace.train import open_run, open_sweep
from pairspace.train.trainee import Trainee
from tests.vision_language import save_dual_model

STATES, OBJECTS = ("dry", "old", "wet"), ("cup", "hat", "pot", "rug")
BACKBONE = "--backbone test_resnet --weights tiny.safetensors --size 32 --device cpu"
QUICK = "--epochs 6 --lr 0.01 --batch-size 16 --precision float32 --device cpu"
WORDS = "--vectors vectors.txt --standardise"
NARROW = "--widths 12 --dropout 0.1"
FROZEN = 1e-12  # a rate that moves no large weight, so that patterned weights stay patterned and take no room
PHOTOS = "photos/dry-cup-0.png photos/wet-hat-1.png photos/old-pot-9.png"
CLAIM = "--state wet --object hat"
STOPPED_AFTER = 3

HEAD_FLAGS = {
    "kgsp": "--widths 12+8 --dropout 0.1",
    "visprod": "",
    "le+": f"{WORDS} --embedding 6",
    "aop": WORDS,
    "tmn": f"{WORDS} --widths 2+2 --gate-lr 0.01",
    "symnet": f"{WORDS} --embedding 6",
    "compcos": WORDS,
    "cge": f"{WORDS} --embedding 6 --graph-width 6",
    "word-sum": WORDS,
    "warming": "--widths 12",
}
WIDE = ("tmn", "symnet", "compcos", "cge")  # heads with large layers that no setting makes small


def run(command):
    result = CliRunner().invoke(main, shlex.split(command), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def making_commands():
    """Each output, in the order of making, and its command but for --out."""
    return {
        "extracted.zarr": f"extract photos.csv {BACKBONE} --layers stage1 --precision float32",
        "imported.zarr": "import features.npy photos.csv",
        "joined.zarr": "join extracted.zarr imported.zarr",
        **{f"runs/{head}": f"train extracted.zarr --head {head} {QUICK} {flags}" for head, flags in HEAD_FLAGS.items()},
        "runs/knn": "train extracted.zarr --head knn --neighbors 5 --device cpu",
        "runs/masked": f"train extracted.zarr {QUICK} {NARROW} --recipe paper --feasibility scores.csv",
        "runs/partial": f"train extracted.zarr {QUICK} {NARROW} --partial half --feasibility scores.csv",
        "runs/imported": f"train imported.zarr {QUICK} {NARROW}",
        "runs/joined": f"train joined.zarr {QUICK} {NARROW}",
        "runs/finetuned": f"finetune photos.csv {QUICK} --start runs/kgsp --epochs 1 --backbone-lr {FROZEN} "
        "--unfreeze 1 --backbone test_resnet --weights tiny.safetensors",
        "best.zarr": f"extract photos.csv {BACKBONE} --layers colours+stage1.cov+stage1.centre --precision float32",
        "runs/best": f"train best.zarr {QUICK} --widths 2 --recipe best",
        "siglip.zarr": "extract photos.csv --backbone siglip --layers embedding --precision float32 --device cpu",
        "runs/zero-shot": "train siglip.zarr --head zero-shot --device cpu",
        "runs/csp": f"train siglip.zarr --head csp {QUICK}",
        "fitted": "fit extracted.zarr --device cpu",
        "sweep": f"sweep imported.zarr {QUICK} {NARROW} --depth 1,2 --seed 0,1",
        "folds": f"sweep imported.zarr {QUICK} --depth 1 --folds 2",
        "masking": f"ablate masking imported.zarr {QUICK} {NARROW} --seed 0 --feasibility scores.csv",
        "claims": f"entail extract claims.csv {BACKBONE} --grid 2 --text-model encoder",
        "claims-run": f"entail train claims --epochs 1 --lr {FROZEN} --device cpu",
    }


def asking_commands(out):
    """The commands that print JSON about an output."""
    weights = "--weights tiny.safetensors" * (out not in ("runs/finetuned", "runs/zero-shot", "runs/csp"))
    if out == "claims-run":
        commands = [f"entail evaluate {out}", f"entail predict {out} {PHOTOS} {CLAIM} {weights}"]
    elif out == "extracted.zarr":
        scores = f"evaluate scores.npy --data {out}"
        commands = [f"neighbors {out} {PHOTOS} --topk 2 {weights}", scores, f"{scores} --feasibility scores.csv"]
    elif out == "fitted":
        commands = [f"fit extracted.zarr --out {out}", f"predict {out} {PHOTOS} --topk 2 {weights}"]
    elif out.startswith("runs/"):
        commands = [f"evaluate {out}", f"evaluate {out} --world closed --topk 2"]
        commands += [f"predict {out} {PHOTOS} --topk 2 {weights}"] * (out not in ("runs/imported", "runs/joined"))
    else:
        commands = []
    checks = [f"check {out} --labels --json"] * (out == "extracted.zarr")
    return [*(f"{command.strip()} --device cpu --json" for command in commands), *checks]


def contents(out):
    """What Python reads from an output."""
    if out.endswith(".zarr"):
        cache = open_cache(out)
        features, dataset = cache.features(["all"]).astype(float), cache.dataset
        rows = zip(
            dataset.images, *(each.tolist() for each in (dataset.states, dataset.objects, dataset.splits)), strict=True
        )
        sums = {"row_sums": features.sum(1).tolist(), "column_sums": features.sum(0).tolist()}
        return {"backbone": cache.backbone, "widths": cache.widths, "rows": [*map(list, rows)], **sums}
    if Path(out, "sweep.json").exists():
        return {each.path.name: contents(str(each.path)) for each in open_sweep(out).runs}
    if out.startswith("claims"):
        return {}
    opened = open_run(out)
    features = torch.from_numpy(opened.cache().features(opened.settings.layers)[::12])
    with torch.no_grad():
        probabilities = [each.tolist() for each in opened.head()(features)]
    return {"best_epoch": opened.best_epoch, "history": opened.history, "probabilities": probabilities}


def write_all():
    """Fill the current folder, and return what a later release must find in it."""
    _write_inputs()
    outputs = {}
    for out, command in making_commands().items():
        with _compressible(out):
            run(f"{command} --out {out}")
        printed = {asking: json.loads(run(asking).stdout) for asking in asking_commands(out)}
        outputs[out] = {"command": f"{command} --out {out}", "contents": contents(out), "printed": printed}
    assert all(f"runs/{head}" in outputs for head in HEADS), "Give each new head a command."
    command = f"{making_commands()['runs/kgsp']} --out unfinished"
    _interrupt(command)
    return {"outputs": outputs, "unfinished": {"command": command, "epochs": STOPPED_AFTER, "ends_as": "runs/kgsp"}}


@contextmanager
def _compressible(out):
    """Large layers start patterned, and are not trained."""
    name = out.removeprefix("runs/")

    def rate_factor(head, parameter):
        return float(head.get_parameter(parameter).numel() < 1000)

    with ExitStack() as patches:
        if name in (*WIDE, "claims-run"):
            patches.enter_context(mock.patch.multiple(torch.nn.init, kaiming_uniform_=_pattern, zeros_=_pattern))
        if name in WIDE:
            patches.enter_context(mock.patch.object(HEADS[name], "rate_factor", rate_factor))
        yield


def _interrupt(command):
    """Ctrl-C, under a clock so fast that each epoch is checkpointed."""
    close, clock = Trainee.close_epoch, itertools.count(step=1000)

    def monotonic():
        return next(clock)

    def close_epoch(trainee, *given):
        if trainee.epoch == STOPPED_AFTER:
            raise KeyboardInterrupt
        close(trainee, *given)

    with mock.patch("time.monotonic", monotonic), mock.patch.object(Trainee, "close_epoch", close_epoch):
        assert CliRunner().invoke(main, shlex.split(command)).exit_code == 130


@torch.no_grad()
def _pattern(weight, *_, **__):
    """Random values that repeat, and so compress. Their number is a prime, so that rows differ."""
    values = np.random.default_rng(0).normal(size=251) / np.sqrt(weight[0].numel())
    return weight.copy_(torch.from_numpy(np.resize(values, weight.shape)))


def _write_inputs():
    rng, rows = np.random.default_rng(0), []
    colours, shapes = rng.normal(size=(len(STATES), 3)), rng.normal(size=(len(OBJECTS), 4, 4, 1))
    held_out = {("dry", "cup"): "val", ("old", "rug"): "val", ("wet", "hat"): "test", ("dry", "pot"): "test"}
    Path("photos").mkdir()
    for (s, state), (o, object_), number in itertools.product(enumerate(STATES), enumerate(OBJECTS), range(10)):
        pixels = 128 + 20 * colours[s] + 30 * shapes[o] + 20 * rng.normal(size=(4, 4, 3))
        name = f"photos/{state}-{object_}-{number}.png"
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(name)
        rows.append(
            (name, state, object_, held_out.get((state, object_), (["train"] * 6 + ["val", "test"] * 2)[number]))
        )
    _write_csv("photos.csv", ("image", "state", "object", "split"), rows)
    pairs = [*itertools.product(STATES, OBJECTS)]
    _write_csv("scores.csv", ("state", "object", "score"), [(*p, -1 if p == ("old", "rug") else 0.5) for p in pairs])
    labels = np.array([[name in row for name in (*STATES, *OBJECTS)] for row in rows])
    np.save("features.npy", (labels + 0.5 * rng.normal(size=labels.shape)).astype(np.float32))
    truth = np.array([[row[1:3] == pair for pair in pairs] for row in rows if row[3] == "test"])
    np.save("scores.npy", (truth + 0.5 * rng.normal(size=truth.shape)).astype(np.float32))
    lines = (" ".join([name, *map(str, rng.normal(size=4).round(2))]) for name in (*STATES, *OBJECTS))
    Path("vectors.txt").write_text("\n".join(lines))
    _write_models()
    _write_csv("few.csv", ("image", "state", "object", "split"), [row for row in rows if row[0][-5] in "067"])
    run("entail claims few.csv --out claims.csv")


def _write_csv(name, header, rows):
    with Path(name).open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])


def _write_models():
    """Untrained backbones and text encoders, so that nothing is downloaded."""
    import timm
    import transformers

    torch.manual_seed(0)
    weights = timm.create_model("test_resnet", num_classes=0, zero_init_last=False).state_dict()
    save_file({name: _pattern(w) if w.ndim > 1 else w for name, w in weights.items()}, "tiny.safetensors")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *STATES, *OBJECTS]
    transformers.BertTokenizer({word: number for number, word in enumerate(words)}).save_pretrained("encoder")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.BertConfig(vocab_size=len(words), max_position_embeddings=8, initializer_range=1.0, **sizes)
    transformers.BertModel(config).save_pretrained("encoder")
    save_dual_model("siglip", "siglip", words=" ".join(["a photo of", *STATES, *OBJECTS]))
