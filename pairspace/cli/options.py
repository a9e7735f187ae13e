"""Options that several commands share, so that one idea has one flag."""

import functools
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import click

from pairspace.options import Option, show_setting
from pairspace.settings import FIELDS, FILE_SETTINGS, Trait, settings_with
from pairspace.storage.files import is_url
from pairspace.storage.inputs import why_absent

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]
_OTHER_SPELLINGS = {"--start": ("--start-from",)}  # torchrun takes --start for a prefix of its own flags
# The heads' options that have a flag of their own, beside --set. Each head checks their values.
HEAD_FLAGS = {
    name: Option(name, kind, None, {"help": help, "group": "Head", "traits": Trait.NONE})
    for name, kind, help in [
        ("depth", int, "Linear layers in each MLP."),
        ("widths", tuple[int, ...], "The widths of each MLP's hidden layers."),
        ("dropout", float, "Share of hidden units dropped."),
        ("balance", float, "How much KG-SP discounts the pairs' frequency in training, from 0 to 1."),
        ("temperature", float, "What KG-SP's logits are divided by when scoring."),
        ("marginalise", bool, "Score a pair by its two marginals, as in the paper's table 2."),
        ("vectors", str, "Word vectors, for a head that reads them: a file, or a folder to take its own from."),
        ("text_model", str, "A text encoder, in place of word vectors."),
        ("aliases", str, "A name,alias table of other words for labels."),
    ]
}
SETTING_FLAGS = FIELDS | HEAD_FLAGS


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
    metavar="NAME",
    help="A set of defaults: default, quick, best, or paper as published.  [a cache's own, or else default]",
)
overwrite = click.option("--overwrite", is_flag=True, help="Replace what pairspace wrote at --out before.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
stack = click.option("--stack/--no-stack", default=True, help="Train several runs at once where that is quicker.")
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
    click.option(
        "--feasibility",
        metavar="FILE",
        help="A feasibility table that masks pairs, in place of the run's own; or none.",
    ),
    click.option("--threshold", type=float, metavar="X", help="Mask pairs that score this or less.  [the run's, or 0]"),
    click.option("--mask-seen/--no-mask-seen", default=None, help="Let the mask remove seen pairs too."),
)
bias = click.option(
    "--bias",
    metavar="X",
    help="A number added to each unseen pair's score, or validation for the bias that did best there.  [0]",
)
min_accuracy = click.option(
    "--min-accuracy",
    type=float,
    metavar="X",
    help="Mark photos as unsure so that the rest are named rightly this often, as in 0.95.",
)
naming = together(
    min_accuracy,
    bias,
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
        help="Every pair, only the data set's, or both side by side, each with any mask and without.  [open]",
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


def settings(
    several: Collection[str] = (), without: Collection[str] = (), finetuning: bool = False, grid: bool = False
) -> Decorator:
    """A flag for each setting, and --set for a head's own options.

    Those in `several` take lists, by commas. In a `grid`, all do.
    """
    left_out = {*without, *settings_with(Trait.CACHE_ONLY if finetuning else Trait.FINETUNE_ONLY), "fold"}
    if not grid:
        left_out.add("folds")

    def flags(declared: Mapping[str, Option]) -> list[Decorator]:
        shown = [setting for name, setting in declared.items() if name not in left_out]
        return [_flag(setting, grid or setting.name in several, finetuning) for setting in shown]

    return together(*flags(FIELDS), _set_flag(several, grid), *flags(HEAD_FLAGS))


def _set_flag(several: Collection[str], grid: bool) -> Decorator:
    """--set NAME=VALUE, which reaches the command as any other flag does."""

    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        @click.option(
            "--set",
            "assignments",
            multiple=True,
            metavar="NAME=VALUE,..." if grid else "NAME=VALUE",
            help="Any option of the head, as `pairspace heads` lists them. Repeatable.",
        )
        @functools.wraps(command)
        def gathered(*, assignments: tuple[str, ...], **others: Any) -> Any:
            commands_own = others.keys() - SETTING_FLAGS.keys()
            for name, value in _assignments(assignments, "--set"):
                name = name.strip().replace("-", "_")
                takes_several = grid or name in several
                if name in commands_own or (not takes_several and others.get(name) is not None):
                    raise click.BadParameter(f"{name} is given twice, or is no setting.", param_hint="--set")
                if takes_several:
                    values = (value,) if name in FILE_SETTINGS else by_commas(None, None, (value,))
                    others[name] = (*others.get(name, ()), *values)
                else:
                    others[name] = value.strip()
            return command(**others)

        return gathered

    return decorate


def _flag(setting: Option, takes_several: bool, finetuning: bool) -> Decorator:
    name = setting.name
    flag = f"--{name.replace('_', '-')}"
    text = setting.help
    if setting.kind is bool and not takes_several:
        return click.option(f"{flag}/--no-{flag[2:]}", default=None, help=text)
    if get_origin(setting.kind) is Literal:
        text = f"{setting.expected().capitalize()}. {text}"
    if setting.metadata["traits"] & Trait.BY_RECIPE or (finetuning and name in ("schedule", "warmup")):
        text += "  [the recipe's]"
    elif setting.default is not None and not takes_several:
        text += f"  [{show_setting(setting.default)}]"
    is_list = takes_several and name not in FILE_SETTINGS  # a file's name may hold a comma
    return click.option(
        flag,
        *_OTHER_SPELLINGS.get(flag, ()),
        name,
        metavar=f"{_metavar(setting)},..." if is_list else _metavar(setting),
        multiple=takes_several,
        callback=by_commas if is_list else None,
        help=text,
    )


def _metavar(setting: Option) -> str:
    if setting.name in FILE_SETTINGS:
        return "RUN" if setting.name == "start" else "FILE"
    if get_origin(setting.kind) is Literal:
        return "NAME"
    kind, *others = get_args(setting.kind) or [setting.kind]
    word = {bool: "BOOL", int: "N", float: "X", str: "NAME"}[kind]
    return f"{word}+{word}" if ... in others else word


def given(options: dict[str, Any]) -> dict[str, Any]:
    """The options that the user set. The library has the defaults of the rest."""
    return {name: value for name, value in options.items() if value not in (None, ())}


def by_commas(_context: object, _parameter: object, texts: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(value.strip() for text in texts for value in text.split(","))


def named_settings(text: str, flag: str) -> dict[str, str]:
    """The settings in a text such as `depth=1,weight-decay=0`."""
    terms = _assignments(tuple(text.split(",")), flag)
    return {name.strip().replace("-", "_"): value.strip() for name, value in terms}


def _assignments(texts: tuple[str, ...], flag: str) -> list[list[str]]:
    if not all("=" in text for text in texts):
        raise click.BadParameter("give it as NAME=VALUE.", param_hint=flag)
    return [text.split("=", 1) for text in texts]


def _named(texts: tuple[str, ...], flag: str, repeatable: Collection[str] = ()) -> dict[str, str]:
    """The values of a NAME=VALUE flag. A `repeatable` name has one on each line, and any other its last."""
    values: dict[str, str] = {}
    for name, value in _assignments(texts, flag):
        values[name] = f"{values[name]}\n{value}" if name in values and name in repeatable else value
    return values
