"""Options that several commands share, so that one idea has one flag."""

import functools
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import click

from pairspace.options import Option
from pairspace.settings import CACHE_SETTINGS, FIELDS, FILE_SETTINGS, FINETUNE_SETTINGS, KNOWN, show_setting
from pairspace.storage.files import is_url
from pairspace.storage.opening import why_absent

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]
_OTHER_SPELLINGS = {"--start": ("--start-from",)}  # torchrun takes --start for a prefix of its own flags
_FROM_THE_RECIPE = {
    "layers",
    "power",
    "lr",
    "weight_decay",
    "batch_size",
    "epochs",
    "backbone_lr",
    "relative_lr",
    "crops",
}
_COMMON_OPTIONS = {
    "depth": "Linear layers in each MLP.",
    "widths": "The widths of each MLP's hidden layers.",
    "dropout": "Share of hidden units dropped.",
    "balance": "How much KG-SP discounts the pairs' frequency in training, from 0 to 1.",
    "vectors": "Word vectors, for a head that reads them: a file, or a folder to take its own from.",
    "text_model": "A text encoder, in place of word vectors.",
    "aliases": "A name,alias table of other words for labels.",
}


class _PathOrUrl(click.Path):
    """A URL stays text: as a Path it would lose a slash."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return value if is_url(value) else super().convert(value, param, ctx)


class _LocalPath(click.Path):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if is_url(value):
            self.fail(
                f"{value} is a URL. Only a cache can be read from one, and nothing is written to one.", param, ctx
            )
        return super().convert(value, param, ctx)


class _File(click.Path):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if not Path(value).exists() and (reason := why_absent(Path(value))) != "missing":
            self.fail(f"{value} is {reason}.", param, ctx)
        return super().convert(value, param, ctx)


PATH = _LocalPath(path_type=Path)
CACHE = _PathOrUrl(path_type=Path)
FILE = _File(exists=True, dir_okay=False, path_type=Path)


def out(what: str) -> Decorator:
    return click.option("--out", required=True, type=PATH, metavar=what, help="The folder to write.")


def together(*decorators: Decorator) -> Decorator:
    def apply(command: Callable[..., Any]) -> Callable[..., Any]:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


device = click.option(
    "--device", default="auto", metavar="D", help="cpu, cuda, cuda:N or mps.  [CUDA, else MPS, else the CPU]"
)
recipe = click.option(
    "--recipe",
    default="default",
    metavar="NAME",
    help="A set of defaults: default; quick, for a smaller head; best, for the most accurate; or paper, as published.",
)
overwrite = click.option("--overwrite", is_flag=True, help="Replace what pairspace wrote at --out before.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
stack = click.option("--stack/--no-stack", default=True, help="Train several heads at once where that is quicker.")
config = click.option(
    "--config", type=FILE, help="A TOML file of settings, or a run.json. Flags beat it, and it beats the recipe."
)
cuda_graph = click.option("--cuda-graph/--no-cuda-graph", default=True, help="Replay each step as a CUDA graph.")
tensorboard = click.option(
    "--tensorboard", is_flag=True, help="Write each epoch's figures for TensorBoard, in the run."
)
training = together(recipe, config, device, cuda_graph, tensorboard)
weights = click.option("--weights", type=FILE, help="The backbone's weights, as a .safetensors or .pth file.")
backbone = together(
    click.option(
        "--backbone", metavar="NAME", help="A timm or transformers model, or a fine-tuned run.  [resnet18.a1_in1k]"
    ),
    weights,
)
view = together(
    click.option(
        "--view", type=click.Choice(["whole", "crop"]), help="The whole photo, or its centre.  [the recipe's]"
    ),
    click.option("--size", metavar="WxH", help="What the backbone is given, such as 224 or 256x192.  [its own]"),
)
skip_unreadable = click.option(
    "--skip-unreadable", is_flag=True, help="Leave out missing and unreadable photos, and say so."
)
masking = together(
    click.option("--feasibility", metavar="FILE", help="Scores that mask pairs, in place of the run's own; or none."),
    click.option("--threshold", type=float, metavar="X", help="Mask pairs that score this or less.  [the run's, or 0]"),
    click.option("--mask-seen/--no-mask-seen", default=None, help="Let the mask remove seen pairs too."),
)
naming = together(
    click.option("--bias", type=float, metavar="X", help="Added to the score of each unseen pair.  [the run's]"),
    click.option(
        "--world",
        type=click.Choice(["open", "closed", "seen"]),
        help="Name any pair, only those of the run's data set, or only those that it trained on.  [open]",
    ),
    masking,
)
scoring = together(
    click.option(
        "--world",
        type=click.Choice(["open", "closed", "both"]),
        default="open",
        help="Every pair, the listed ones, or both side by side, each with any mask and without.  [open]",
    ),
    masking,
    click.option(
        "--topk", type=click.IntRange(1), default=1, metavar="K", help="A hit is a true pair in the top K.  [1]"
    ),
    click.option("--cache", type=CACHE, metavar="CACHE", help="Where the cache is, if it has moved or changed."),
    device,
)


def layout(command: Callable[..., Any]) -> Callable[..., Any]:
    """The options that describe a user's own data, handed to the command as one dict, `layout`."""

    @click.option("--pattern", metavar="TEXT", help="For folders: where the labels are, as in '{object}/{state}'.")
    @click.option(
        "--column",
        multiple=True,
        metavar="NAME=HEADER",
        help="For a table: its header for image, state, object, split or group.",
    )
    @click.option("--images", type=PATH, metavar="DIR", help="For a table: where its paths start.  [beside the table]")
    @click.option("--missing", multiple=True, metavar="TEXT", help="For a table: its word for an empty cell, as NA.")
    @functools.wraps(command)
    def gathered(*, column: tuple[str, ...], **others: Any) -> Any:
        layout = {name: others.pop(name) for name in ("pattern", "images", "missing")}
        return command(layout=layout | {"columns": _named(column, "--column")}, **others)

    return gathered


def cluster(command: Callable[..., Any]) -> Callable[..., Any]:
    """The options of a job array, handed to the command as `cluster`, or None."""

    @click.option(
        "--jobs", type=click.IntRange(1), metavar="N", help="Submit the work as an array of N jobs, and wait."
    )
    @click.option("--engine", type=click.Choice(["slurm", "local"]), help="What runs the jobs.  [slurm]")
    @click.option("--slurm", multiple=True, metavar="NAME=VALUE", help="For each job, as partition=gpu. Repeatable.")
    @functools.wraps(command)
    def gathered(*, jobs: int | None, engine: str | None, slurm: tuple[str, ...], **others: Any) -> Any:
        from pairspace.cluster import REPEATABLE, Cluster

        if not jobs and (engine or slurm):
            raise click.UsageError("--engine and --slurm describe a job array. Add --jobs N.")
        values = _named(slurm, "--slurm", REPEATABLE)
        return command(cluster=Cluster(jobs, engine or "slurm", values) if jobs else None, **others)

    return gathered


def settings(several: Collection[str] = (), without: Collection[str] = (), finetuning: bool = False) -> Decorator:
    """A flag for each setting, and --set for a head's own options. Those in `several` take lists, by commas."""
    left_out = {*without, *(CACHE_SETTINGS if finetuning else FINETUNE_SETTINGS), "fold", *({"folds"} - {*several})}
    lists = "set" in several

    def with_set(command: Callable[..., Any]) -> Callable[..., Any]:
        text = "Any option of the head, as `pairspace heads` lists them. Repeatable."

        @click.option("--set", "pairs", multiple=True, metavar="NAME=VALUE" + ",..." * lists, help=text)
        @functools.wraps(command)
        def gathered(*, pairs: tuple[str, ...], **others: Any) -> Any:
            if not all("=" in pair for pair in pairs):
                raise click.BadParameter("give it as NAME=VALUE.", param_hint="--set")
            flags = {*others} - {*KNOWN}
            for name, value in (pair.split("=", 1) for pair in pairs):
                name = name.strip().replace("-", "_")
                many = name in several or (lists and name not in KNOWN)
                if name in flags or (not many and others.get(name) is not None):
                    raise click.BadParameter(f"{name} is given twice, or is no setting.", param_hint="--set")
                values = (value,) if name in FILE_SETTINGS else by_commas(None, None, (value,))
                others[name] = (*others.get(name, ()), *values) if many else value.strip()
            return command(**others)

        return gathered

    flags = [_flag(own, name in several, finetuning) for name, own in KNOWN.items() if name not in left_out]
    general = len(FIELDS.keys() - left_out)
    return together(*flags[:general], with_set, *flags[general:])


def _flag(setting: Option, many: bool, finetuning: bool) -> Decorator:
    name, flag, kinds = setting.name, f"--{setting.name.replace('_', '-')}", get_args(setting.kind) or [setting.kind]
    text = setting.help or _COMMON_OPTIONS.get(name, "")
    shown: dict[str, Any] = {"hidden": not text}  # a head's rarer options have flags, but help sends users to --set
    if setting.kind is bool and not many:
        return click.option(f"{flag}/--no-{flag[2:]}", default=None, help=text, **shown)
    if get_origin(setting.kind) is Literal:
        metavar, text = "NAME", f"{setting.expected().capitalize()}. {text}"
    else:
        metavar = {bool: "BOOL", int: "N", float: "X", str: "NAME"}[kinds[0]]
        metavar = "FILE" if name in FILE_SETTINGS else f"{metavar}+{metavar}" if ... in kinds else metavar
    if name in _FROM_THE_RECIPE or (finetuning and name in ("schedule", "warmup")):
        text += "  [the recipe's]"
    elif setting.help and not many and setting.default is not None:
        text += f"  [{show_setting(setting.default)}]"
    split = many and name not in FILE_SETTINGS
    names = flag, *_OTHER_SPELLINGS.get(flag, ()), name
    metavar = "RUN" if name == "start" else metavar + ",..." * split
    return click.option(
        *names, metavar=metavar, multiple=many, callback=by_commas if split else None, help=text, **shown
    )


def given(options: dict[str, Any]) -> dict[str, Any]:
    """The options that the user set. The library has the defaults of the rest."""
    return {name: value for name, value in options.items() if value not in (None, ())}


def by_commas(_context: object, _parameter: object, texts: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(value.strip() for text in texts for value in text.split(","))


def _named(texts: tuple[str, ...], flag: str, repeatable: Collection[str] = ()) -> dict[str, str]:
    """A `repeatable` name gets each of its values on a line, and any other its last."""
    if not all("=" in text for text in texts):
        raise click.BadParameter("give it as NAME=VALUE.", param_hint=flag)
    values: dict[str, str] = {}
    for name, value in (text.split("=", 1) for text in texts):
        values[name] = f"{values[name]}\n{value}" if name in values and name in repeatable else value
    return values
