"""Describes what a program can rely on, and says what a later release has taken from such a description.

A description names no module but the one to import from, and a flag is held by whether its command parses it.
So code can move, and be built in another way, without changing the description.
"""

import ast
import dataclasses
import inspect
import json
from contextlib import suppress
from importlib import import_module
from inspect import Parameter
from pathlib import Path

import click
import numpy as np

from pairspace import PairspaceError, entail
from pairspace.data import read_dataset
from pairspace.eval import evaluate, paired_bootstrap
from pairspace.extract import neighbors
from pairspace.feasibility import read_feasibility
from pairspace.features import open_cache
from pairspace.heads import HEADS, SeenPairs, Words
from pairspace.report import check, compare_sources, evaluate_file, write_report
from pairspace.settings import Settings
from pairspace.train import Predictor, evaluate_run, open_run, open_sweep

PACKAGES = ("", ".data", ".entail", ".eval", ".extract", ".feasibility", ".features", ".heads", ".report", ".train")
HEAD_PARTS = ("base", "layers", "pairs", "noise", "standardise", "pseudo_labels")
OTHER_NAMES = (
    "pairspace.__version__",
    "pairspace.cli.main",
    "pairspace.cluster.Cluster",
    "pairspace.settings.Settings",
)
VALUE = "2"  # stands for any value of an argument or a flag
_EXAMPLES = {"--device": "cpu", "--recipe": "paper", "--head": "kgsp", "--source": "cosine"}
_PLAIN_BASES = ("object", "tuple", "RunFolder", "_BatchNorm", "_NormBase")  # that no program names
_SPECIAL_METHODS = ("__call__", "__len__", "forward")
_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def exported_names():
    return {f"pairspace{package}": " ".join(import_module(f"pairspace{package}").__all__) for package in PACKAGES}


def public_paths():
    """The packages' names, the built-in heads, and what an own head is built from."""
    paths = [f"{package}.{name}" for package, names in exported_names().items() for name in names.split()]
    for part in HEAD_PARTS:
        module = import_module(f"pairspace.heads.{part}")
        own = (
            name
            for name, thing in vars(module).items()
            if isinstance(thing, int | tuple) or inspect.getmodule(thing) is module
        )
        paths += [f"{module.__name__}.{name}" for name in own if not name.startswith("_")]
    heads = [f"{head.__module__}.{head.__name__}" for head in HEADS.values() if _is_ours(head)]
    return [*paths, *heads, *OTHER_NAMES]


def find(path):
    module, _, name = path.rpartition(".")
    return getattr(import_module(module), name)


def returned_objects():
    """One of each kind of object that the public functions return, made from the stored files in the current folder."""
    photo, new = "photos/dry-cup-0.png", {"weights": "tiny.safetensors", "device": "cpu"}
    cache, evaluation = open_cache("extracted.zarr"), evaluate_run("runs/masked", device="cpu")
    dataset, predictor, judgement = (
        cache.dataset,
        Predictor("runs/kgsp", **new),
        entail.evaluate("claims-run", device="cpu"),
    )
    (prediction,), (near,) = predictor(photo), neighbors(cache, photo, **new)
    (finding,) = entail.predict("claims-run", photo, state="wet", object="hat", **new)
    probabilities = (np.full((len(dataset), count), 1 / count) for count in dataset.vocabulary.shape)
    result = evaluate(*probabilities, dataset.states, dataset.objects, dataset.seen)
    heads = {
        name: open_run(f"runs/{name}").head() for name in HEADS if Path("runs", name).exists() and _is_ours(HEADS[name])
    }
    only_seen = dataclasses.replace(dataset, pairs=dataset.pairs & dataset.seen)
    task, noise = heads["aop"].task, heads["aop"].noise
    return {
        "Cache": cache,
        "Check": check(cache),
        "Claim": judgement.claims[0],
        "ClaimCache": entail.ClaimCache("claims"),
        "ClaimRun": judgement.run,
        "Curve": result.published,
        "Dataset": read_dataset("photos.csv"),
        "Dataset.labels()": dataset.labels("val"),
        "Evaluation": evaluation,
        "Evaluation.ranking": evaluation.ranking,
        "Feasibility": read_feasibility("scores.csv"),
        "FileEvaluation": evaluate_file("scores.npy", cache),
        "Finding": finding,
        "Guess": prediction.pairs[0],
        "Judgement": judgement,
        "Mask": evaluation.mask,
        "Neighbour": near[1][0],
        "Noise": noise,
        "Outcomes": result.outcomes,
        "Point": result.at(0),
        "Prediction": prediction,
        "Predictor": predictor,
        "Report": write_report("runs/imported", "report", device="cpu"),
        "Result": result,
        "Run": evaluation.run,
        "SeenPairs": SeenPairs(task, noise),
        "Sweep": open_sweep("sweep"),
        "Table": compare_sources(only_seen, ["scores.csv"]),
        "Task": task,
        "Verdict": finding.elements[0],
        "Vocabulary": dataset.vocabulary,
        "Vocabulary.shape": dataset.vocabulary.shape,
        "Words": Words(task, trainable=True),
        "neighbors()[0]": near,
        "paired_bootstrap()": paired_bootstrap([result.outcomes], [result.outcomes], resamples=10),
        **{f"head {name}": head for name, head in heads.items()},
    }


def returned_keys(objects):
    """The keys of the dicts, and the columns of the table, that those objects give."""
    run, evaluation, judgement = objects["Run"], objects["Evaluation"], objects["Judgement"]
    return {
        "Curve.figures()": objects["Curve"].figures(),
        "Evaluation.conditions()": evaluation.conditions(),
        "Evaluation.figures()": evaluation.figures(),
        "Evaluation.removed()": evaluation.removed(),
        "HEADS": dict.fromkeys(name for name, head in HEADS.items() if _is_ours(head)),
        "Judgement.scores()": dict.fromkeys(judgement.scores()),
        "Run.validation": run.validation,
        "Sweep.table()": dict.fromkeys(objects["Sweep"].table()),
    }


def describe(thing):
    """Of a constant, a function, a class or an instance."""
    if isinstance(thing, int) or (isinstance(thing, tuple) and thing and all(isinstance(each, str) for each in thing)):
        return {"value": repr(thing)}
    if inspect.isfunction(thing):
        return {"call": _text(inspect.signature(thing))}
    kind, facts = thing if isinstance(thing, type) else type(thing), {}
    if issubclass(kind, tuple):
        facts["tuple"] = _order(thing)
    if not _is_ours(kind) or isinstance(thing, click.Command) or thing is Settings:  # those two are held by behaviour
        return facts
    if thing is kind and not issubclass(kind, Exception) and not _built_by_torch(kind):
        facts["call"] = _text(inspect.signature(kind))
    bases = [base.__name__ for base in kind.__mro__[1:] if base.__name__ not in _PLAIN_BASES]
    if thing is kind and bases:
        facts["bases"] = " ".join(bases)
    foreign = {name for base in kind.__mro__ if not _is_ours(base) for name in dir(base)} | {"training"}
    own = {name for base in kind.__mro__ if _is_ours(base) for name in vars(base)}
    names = sorted({name for name in dir(thing) if name[0] != "_"} - foreign)
    names += [name for name in _SPECIAL_METHODS if name in own]
    methods = [name for name in names if _is_method(kind, name)]
    if attributes := [name for name in names if name not in methods]:
        facts["attributes"] = " ".join(attributes)
    return facts | {f"{name}()": _text(inspect.signature(getattr(kind, name))) for name in methods}


def losses(thing, facts):
    """Each way in which `thing` no longer does what `describe` once said of it."""
    kind = thing if isinstance(thing, type) else type(thing)
    for fact, text in facts.items():
        if fact == "value" and repr(thing) != text:
            yield f"it was {text}, and is {thing!r}"
        elif fact == "tuple" and _order(thing) != text:
            yield f"it was a tuple of {text}, and is {_order(thing)}"
        elif fact == "bases":
            yield from (
                f"it is no longer a {name}" for name in lost_words(text, (base.__name__ for base in kind.__mro__))
            )
        elif fact == "attributes":
            for name in text.split():
                if _is_method(kind, name) or not (name in dir(thing) or hasattr(thing, name)):
                    yield f"it lost the attribute {name}"
        elif fact == "call":
            yield from _call_losses(text, inspect.signature(thing))
        elif fact.endswith("()"):
            if callable(method := getattr(kind, fact[:-2], None)):
                yield from (f"{fact}: {loss}" for loss in _call_losses(text, inspect.signature(method)))
            else:
                yield f"it lost {fact}"


def lost_words(text, words):
    return sorted(set(text.split()) - set(words))


def key_paths(value, prefix=""):
    """Every key of nested JSON, as in `[].pairs[].state`. Spaces in a key become underscores."""
    if isinstance(value, list):
        return list(dict.fromkeys(path for item in value for path in key_paths(item, f"{prefix}[]")))
    items = value.items() if isinstance(value, dict) else ()
    named = ((f"{prefix}.{key}".lstrip(".").replace(" ", "_"), item) for key, item in items)
    return [path for name, item in named for path in (name, *key_paths(item, name))]


POSITIONAL_SETTINGS = 47  # those that came after the first release are given by name


def describe_settings():
    """Each setting in its positional order, with its default and, if one is found, another value that it takes."""

    def values(name, default):
        for other in (True, 7, 0.25, "visprod", "float32", "gumbel", "closed"):
            with suppress(PairspaceError):
                if (value := getattr(Settings(**{name: other}), name)) != default:
                    return [default, value]
        return [default]

    return {name: json.dumps(values(name, default)) for name, default in Settings().as_dict().items()}


def settings_losses(kind, described):
    before = []
    for name, text in described.items():
        default, *others = (tuple(value) if isinstance(value, list) else value for value in json.loads(text))
        try:
            if (getattr(kind(), name), kind().as_dict()[name]) != (default, default):
                yield f"the default of {name} is no longer {default!r}"
            for other in others:
                given = kind(**{name: other})
                if (getattr(given, name), given.as_dict()[name]) != (other, other) or given == kind():
                    yield f"{name} does not keep its value"
                if len(before) < POSITIONAL_SETTINGS and kind(*before, other) != given:
                    yield f"{name} is no longer argument {len(before) + 1}"
                if dataclasses.replace(kind(), **{name: other}) != given or dataclasses.replace(given) != given:
                    yield f"dataclasses.replace loses {name}"
        except (AttributeError, KeyError, TypeError, PairspaceError) as error:
            yield f"{name}: {error!r}"
        before.append(default)


def describe_commands(group, prefix=""):
    """Each command's shortest line, and its flags. `=` marks a value, with any choices, and `...` what can repeat."""
    described = {}
    for name, command in group.commands.items():
        if isinstance(command, click.Group):
            described |= describe_commands(command, f"{prefix}{name} ")
            continue
        line, flags = [], []
        for parameter in command.get_params(click.Context(command, help_option_names=[])):
            value = "|".join(getattr(parameter.type, "choices", ()))
            if isinstance(parameter, click.Argument):
                line.append((value or parameter.name.upper()) + "..." * (parameter.nargs < 0))
                continue
            value = (
                ""
                if parameter.is_flag
                else "=" + (value or _EXAMPLES.get(parameter.opts[0]) or ",".join("X" * parameter.nargs))
            )
            spellings = [
                f"{flag}{value}{'...' * parameter.multiple}" for flag in (*parameter.opts, *parameter.secondary_opts)
            ]
            (line if parameter.required else flags).extend(spellings)
        described[prefix + name] = {"line": " ".join(line), "flags": " ".join(flags)}
    return described


def command_losses(group, name, line, flags):
    """The current folder must hold a file named VALUE. Nothing is run: each line is only parsed."""
    command, parent = group, None
    for word in name.split():
        parent = click.Context(command, parent, **command.context_settings)
        if (command := command.get_command(parent, word)) is None:
            yield "it is gone"
            return

    def parse(words):
        return command.make_context(name, list(words), parent).params

    shortest = {token: _spellings(token)[0] for token in line.split()}
    for token in (*shortest, *flags.split()):
        for spelling in _spellings(token):
            words = [word for each in (shortest | {token: spelling}).values() for word in each]
            try:
                once = parse(words)
                if token.endswith("...") and parse(words + spelling) == once:
                    yield f"{token} can no longer be repeated"
            except click.UsageError as error:
                yield f"{' '.join(words)}: {error.format_message()}"


def _spellings(token):
    """Each way to type an argument or a flag, as a list of words."""
    flag, takes_value, value = token.removesuffix("...").partition("=")
    if not flag.startswith("-"):
        return [[VALUE]] if flag.isupper() else [[choice] for choice in flag.split("|")]
    if not takes_value:
        return [[flag]]
    first, *others = value.replace("X", VALUE).split(",")
    return [[f"{flag}={choice}", *others] for choice in first.split("|")]


def _is_ours(kind):
    return kind.__module__.partition(".")[0] == "pairspace"


def _is_method(kind, name):
    return inspect.isroutine(member := getattr(kind, name, None)) and callable(member)


def _built_by_torch(kind):
    """Then its arguments are torch's, and change with torch."""
    return getattr(kind.__init__, "__module__", "").startswith("torch")


def _order(thing):
    """A named tuple's fields, or a plain one's length."""
    if not issubclass(thing if isinstance(thing, type) else type(thing), tuple):
        return "no tuple"
    return " ".join(getattr(thing, "_fields", ())) or f"{len(thing)} items"


class _Shown(str):
    __repr__ = str.__str__


def _shown(default):
    """A default as source text. One that has no literal, such as a function, is only known to exist."""
    with suppress(SyntaxError, ValueError):
        return repr(ast.literal_eval(repr(default)))
    return "..."


def _text(signature):
    plain = [
        each.replace(
            annotation=each.empty, default=each.empty if each.default is each.empty else _Shown(_shown(each.default))
        )
        for each in signature.parameters.values()
    ]
    return str(inspect.Signature(plain))


def _call_losses(text, signature):
    """Whether every call that fitted the signature `text` still means what it meant."""
    old, new = inspect.signature(eval(f"lambda {text[1:-1]}: None")).parameters, signature.parameters
    places = [name for name, each in new.items() if each.kind in _POSITIONAL]
    for place, (name, was) in enumerate(old.items()):
        now = new.get(name)
        if was.kind in _VARIADIC:
            if all(each.kind != was.kind for each in new.values()):
                yield f"it no longer takes {was}"
        elif now is None or now.kind in _VARIADIC or now.kind == Parameter.POSITIONAL_ONLY != was.kind:
            yield f"it no longer takes {name}"
        elif was.kind in _POSITIONAL and places[place : place + 1] != [name]:
            yield f"{name} is no longer argument {place + 1}"
        elif was.default is not was.empty and now.default is now.empty:
            yield f"{name} is now required"
        elif was.default not in (was.empty, ...) and now.default != was.default:
            yield f"the default of {name} was {was.default!r}, and is {now.default!r}"
    required = (name for name, each in new.items() if each.default is each.empty and each.kind not in _VARIADIC)
    yield from (f"it needs a new argument, {name}" for name in required if name not in old)
