"""Has a release write tiny caches and runs of every kind, from synthetic photos, and notes what it says of them.

They are made and read by commands and public names, which releases keep. Paths are relative to the current folder.
"""

import csv
import itertools
import json
import re
import shlex
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from click.testing import CliRunner
from PIL import Image
from safetensors.torch import save_file

from pairspace import entail
from pairspace.cli import main
from pairspace.features import open_cache
from pairspace.heads import HEADS, Head
from pairspace.runs import open_run, open_sweep
from tests.vision_language import save_dinov2, save_dual_model

ROOT = Path(__file__).parents[2]

STATES, OBJECTS = ("dry", "old", "wet"), ("cup", "hat", "pot", "rug")
BACKBONE = "--backbone test_resnet --weights tiny.safetensors --size 32 --device cpu"
QUICK = "--epochs 6 --lr 0.01 --batch-size 16 --precision float32 --device cpu"
WORDS = "--vectors vectors.txt --standardise"
NARROW = "--widths 12 --dropout 0.1"
FROZEN = 1e-12  # a rate that moves no large weight, so that patterned weights stay patterned and take no room
PHOTOS = "photos/dry-cup-0.png photos/wet-hat-1.png photos/old-pot-9.png"
CLAIM = "--state wet --object hat"
STOPPED_AFTER = 3  # epochs of an unfinished run
UNFINISHED = ("runs/kgsp", "runs/scheduled", "runs/dino-tuned")

HEAD_FLAGS = {
    "kgsp": "--widths 12+8 --dropout 0.1",
    "visprod": "",
    "le+": f"{WORDS} --set embedding=6",
    "aop": WORDS,
    "tmn": f"{WORDS} --widths 2+2 --set gate_lr=0.01",
    "symnet": f"{WORDS} --set embedding=6",
    "compcos": WORDS,
    "cge": f"{WORDS} --set embedding=6 --set graph_width=6",
}
WIDE = ("tmn", "symnet", "compcos", "cge", "attention")  # heads with large layers that no setting makes small


def run(command):
    result = CliRunner().invoke(main, shlex.split(command), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def making_commands():
    """Each output, in the order of making, and its command but for --out."""
    photos = f"photos.csv {BACKBONE} --precision float32"
    tiny = f"{QUICK} {NARROW}"
    return {
        "extracted.zarr": f"extract {photos} --layers stage1",
        "imported.zarr": "import features.npy photos.csv",
        "joined.zarr": "join extracted.zarr imported.zarr",
        **{f"runs/{head}": f"train extracted.zarr --head {head} {QUICK} {flags}" for head, flags in HEAD_FLAGS.items()},
        "runs/knn": "train extracted.zarr --head knn --set neighbors=5 --device cpu",
        "runs/masked": f"train extracted.zarr {tiny} --recipe paper --feasibility scores.csv",
        "runs/partial": f"train extracted.zarr {tiny} --partial half --feasibility scores.csv",
        "runs/scheduled": f"train extracted.zarr {tiny} --optimizer sgd --schedule cosine --warmup 1 --select closed",
        "runs/imported": f"train imported.zarr {tiny}",
        "runs/joined": f"train joined.zarr {tiny}",
        "runs/word-sum": f"--plugin mine.py train extracted.zarr --head word-sum {QUICK} {WORDS} --set warmth=10",
        "maps.zarr": f"extract {photos} --layers stage4.map --dtype float16",
        "runs/attention": f"--plugin attention.py train maps.zarr --head attention {QUICK} --set glimpses=1",
        "runs/finetuned": f"finetune photos.csv {QUICK} --start runs/kgsp --epochs 1 --backbone-lr {FROZEN} "
        "--unfreeze 1 --backbone test_resnet --weights tiny.safetensors",
        "best.zarr": f"extract few.csv {BACKBONE} --precision float32 --layers colours+stage1.cov+stage1.centre",
        "runs/best": f"train best.zarr {QUICK} --widths 2 --recipe best",
        "siglip.zarr": "extract photos.csv --backbone siglip --layers embedding --precision float32 --device cpu",
        "runs/zero-shot": "train siglip.zarr --head zero-shot --device cpu",
        "runs/csp": f"train siglip.zarr --head csp {QUICK}",
        "dino.zarr": "extract photos.csv --backbone dino --precision float32 --device cpu",
        "runs/dino": f"train dino.zarr {tiny}",
        "runs/dino-tuned": f"finetune photos.csv --backbone dino {tiny} --recipe paper --backbone-lr 1e-3",
        "fitted": "fit extracted.zarr --device cpu",
        "fitted-blend": "fit imported.zarr --all-photos --device cpu",
        "fitted-dino": "fit photos.csv --backbone dino --device cpu",
        "sweep": f"sweep imported.zarr {tiny} --depth 1,2 --seed 0,1",
        "halved": f"sweep imported.zarr {tiny} --halving --weight-decay 0,0.3,1,3",
        "folds": f"sweep imported.zarr {QUICK} --depth 1 --folds 2",
        "masking": f"ablate masking imported.zarr {tiny} --seed 0 --feasibility scores.csv",
        "claims": f"entail extract claims.csv {BACKBONE} --grid 2 --text-model encoder",
        "claims-run": f"entail train claims --epochs 1 --lr {FROZEN} --device cpu",
    }


def asking_commands(out, making):
    """The commands that print JSON about an output. `making` is the command that made it."""
    on_resnet = re.search("extracted|best|maps|claims", making)
    weights = "--weights tiny.safetensors" if on_resnet else ""
    if out == "claims-run":
        commands = [f"entail evaluate {out}", f"entail predict {out} {PHOTOS} {CLAIM} {weights}"]
    elif out == "extracted.zarr":
        scores = f"evaluate scores.npy --data {out}"
        commands = [f"neighbors {out} {PHOTOS} --topk 2 {weights}", scores, f"{scores} --feasibility scores.csv"]
    elif out == "fitted-blend":
        commands = [making, f"evaluate {out} --photos imported.zarr --allow-leaks"]
    elif out.startswith("fitted"):
        commands = [making, f"evaluate {out}", f"predict {out} {PHOTOS} --topk 2 {weights}"]
    elif out.startswith("runs/"):
        commands = [f"evaluate {out}", f"evaluate {out} --world closed --topk 2"]
        if out not in ("runs/imported", "runs/joined"):
            commands.append(f"predict {out} {PHOTOS} --topk 2 {weights}")
    else:
        commands = []
    plugin = re.match(r"(--plugin \S+ )?", making)[0]
    return [f"{plugin}{command.strip()} --device cpu --json" for command in commands]


def contents(out):
    """What Python reads from an output."""
    if out.endswith(".zarr"):
        return _cache_contents(open_cache(out))
    if Path(out, "sweep.json").exists():
        sweep = open_sweep(out)
        runs = {each.path.name: contents(str(each.path)) for each in sweep.runs}
        stopped = [[each.run.path.name, each.epoch, each.best, each.run.history] for each in sweep.stopped]
        return runs | {"stopped": stopped}
    if out.startswith("claims"):
        return claims_contents(out)
    opened = open_run(out)
    features = torch.from_numpy(opened.cache().features(opened.settings.layers)[::12])
    with torch.no_grad():
        probabilities = [each.tolist() for each in opened.head()(features)]
    return {"best_epoch": opened.best_epoch, "history": opened.history, "probabilities": probabilities}


def claims_contents(out):
    if out == "claims-run":
        judgement = entail.evaluate(out, device="cpu")
        sums = {name: tensor.double().sum().item() for name, tensor in judgement.run.head().state_dict().items()}
        return {"weight_sums": sums, "verdicts": judgement.verdicts, "classified": judgement.classified}
    cache = entail.ClaimCache(out)
    claims = [[claim.image, claim.label, [each.name for each in claim.elements]] for claim in cache.claims("test")]
    return {"photos": _cache_contents(cache.photos), "words": _cache_contents(cache.words), "test_claims": claims}


def _cache_contents(cache):
    dataset = cache.dataset
    features = cache.features(["all"]).astype(float).reshape(len(dataset), -1)
    labels = np.column_stack([dataset.states, dataset.objects, dataset.splits]).tolist()
    return {
        "backbone": cache.backbone,
        "widths": cache.widths,
        "rows": [[image, *row] for image, row in zip(dataset.images, labels, strict=True)],
        "row_sums": features.sum(1).tolist(),
        "column_sums": features.sum(0).tolist(),
    }


def write_all(wanted=()):
    """Fill the current folder with the wanted outputs, or with all, and return what a later release must find."""
    _write_inputs()
    commands = making_commands()
    assert all(f"runs/{head}" in commands for head in HEADS), "Give each new head a command."
    outputs = {}
    for out in wanted or commands:
        command = f"{commands[out]} --out {out}"
        with _compressible(out), _blending(out):
            run(command)
        printed = {asking: json.loads(run(asking).stdout) for asking in asking_commands(out, command)}
        outputs[out] = {"command": command, "contents": contents(out), "printed": printed}
    unfinished = []
    for whole in UNFINISHED:
        if whole in outputs:
            out = whole.replace("runs/", "unfinished/")
            command = f"{commands[whole]} --out {out}"
            _interrupt(command, Path(out))
            unfinished.append({"command": command, "epochs": STOPPED_AFTER, "ends_as": whole})
    return {"outputs": outputs, "unfinished": unfinished}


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
            patches.enter_context(mock.patch.object(Head, "rate_factor", rate_factor))
            patches.enter_context(mock.patch.object(HEADS.get(name, Head), "rate_factor", rate_factor))
        yield


@contextmanager
def _blending(out):
    """One fitted run has every kind of member, although it has too few photos to choose them all."""
    with ExitStack() as patches:
        if out == "fitted-blend":
            patches.enter_context(mock.patch("pairspace.fit.cross_validation.MANY_PHOTOS", 0))
            patches.enter_context(mock.patch("pairspace.fit.cross_validation.best_trial", lambda trials: trials[-1]))
            patches.enter_context(mock.patch("pairspace.heads.members._HIDDEN", 8))
        yield


def _interrupt(command, out):
    """Ctrl-C after an epoch, under a clock so fast that a checkpoint is saved at every chance."""
    clock = itertools.count(step=1000)

    def monotonic():
        checkpoint = out / "checkpoint.safetensors"
        if checkpoint.exists() and f'epoch\\": {STOPPED_AFTER},'.encode() in checkpoint.read_bytes():
            raise KeyboardInterrupt
        return next(clock)

    with mock.patch("time.monotonic", monotonic):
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
    _write_heads()
    _write_csv("few.csv", ("image", "state", "object", "split"), [row for row in rows if row[0][-5] in "067"])
    run("entail claims few.csv --out claims.csv")


def _write_csv(name, header, rows):
    with Path(name).open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])


def _write_heads():
    """The manual's two examples, as a user would have copied them."""
    page = (ROOT / "docs/own-method.md").read_text("utf-8")
    Path("mine.py").write_text(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    Path("attention.py").write_bytes((ROOT / "examples/attention_pooling.py").read_bytes())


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
    save_dinov2("dino")
