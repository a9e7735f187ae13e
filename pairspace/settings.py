"""The settings that every head has. Each field says what it affects, so that no other module lists their names."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Flag, auto
from typing import Any, Literal, get_args

from pairspace.errors import PairspaceError, look_up
from pairspace.options import options_of

Strategy = Literal["auto", "none", "confident", "gumbel", "knowledge"]
STRATEGIES = get_args(Strategy)[1:]
EMBEDDING = "embedding"  # the layer in the space that CLIP or SigLIP shares with text
COLOURS = "colours"  # the layer that is taken from the pixels themselves
HALF = "half"  # for `partial`, in place of a file


class Trait(Flag):
    """What a setting affects, and where it applies."""

    NONE = 0
    FEATURES = auto()  # it decides which features are loaded, so runs that differ in it each load their own
    MODEL = auto()  # it decides what the head is, so fine-tuning takes it from its start
    OPTIMISER = auto()  # it decides how the weights are learnt, so a frozen start has its own
    PER_HEAD = auto()  # the heads of one stack may differ in it
    FILE = auto()  # it names a file, which counts by its contents
    BY_RECIPE = auto()  # recipes change it, so its help shows no default
    CACHE_ONLY = auto()  # `finetune` does not take it
    FINETUNE_ONLY = auto()  # only `finetune` takes it


def setting(default: Any, help: str, group: str, traits: Trait = Trait.NONE, **rules: Any) -> Any:
    """A field of `Settings`. `group` is its heading in a command's help.

    `rules` are the bounds that `option` takes, and these:
    needs: another setting, and the value of it without which this one does nothing.
    yields_to: another setting that decides the same thing, and that replaces a recipe's value of this one.
    """
    return field(default=default, metadata={"help": help, "group": group, "traits": traits, **rules})


_INPUT = Trait.FEATURES | Trait.MODEL
_RATE = Trait.OPTIMISER | Trait.PER_HEAD
_TUNING = Trait.FINETUNE_ONLY


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What any head is trained with. Each field is also a flag, a key in a TOML file, and an axis of sweeps.

    The defaults are the paper's. A stored run that lacks a field has its default, so a default never changes:
    a recipe overrides it.
    """

    head: str = setting("kgsp", "The method, built in or your own. `pairspace heads` lists them.", "Head", Trait.MODEL)
    layers: tuple[str, ...] = setting((), "Cached layers to read, or all.", "Features", _INPUT | Trait.BY_RECIPE)
    augment: bool = setting(
        False,
        "Each epoch, draw one of each photo's views, if the cache has several.",
        "Features",
        Trait.FEATURES | Trait.CACHE_ONLY,
    )
    standardise: bool = setting(
        False, "Give each feature mean 0 and sd 1 over the training photos.", "Features", _INPUT
    )
    power: float = setting(
        1.0,
        "Before standardising, raise each feature to this power, keeping its sign.",
        "Features",
        _INPUT | Trait.BY_RECIPE,
        above=0,
        needs=("standardise", True),
    )
    average: bool = setting(
        False, "Validate and keep each epoch's mean weights, not its last.", "Training", Trait.OPTIMISER
    )
    optimizer: Literal["adam", "adamw", "sgd"] = setting(
        "adam", "adamw decays the weights apart from the gradient.", "Training", Trait.OPTIMISER
    )
    lr: float = setting(5e-5, "The learning rate.", "Training", _RATE | Trait.BY_RECIPE, above=0)
    weight_decay: float = setting(5e-5, "The strength of L2 decay.", "Training", _RATE | Trait.BY_RECIPE, least=0)
    momentum: float = setting(
        0.9, "SGD's momentum, or Adam's first beta.", "Training", Trait.OPTIMISER, least=0, below=1
    )
    schedule: Literal["constant", "cosine", "linear", "step"] = setting(
        "constant", "How the rate falls after any warm-up.", "Schedule", _RATE
    )
    warmup: float = setting(0.0, "Epochs over which the rate first rises from 0.", "Schedule", _RATE, least=0)
    step_epochs: int | None = setting(
        None,
        "Epochs between falls of the step schedule; else a third of all.",
        "Schedule",
        _RATE,
        least=1,
        needs=("schedule", "step"),
    )
    step_factor: float = setting(
        0.1, "What each of those falls multiplies the rate by.", "Schedule", _RATE, above=0, needs=("schedule", "step")
    )
    clip: float | None = setting(
        None, "Shorten any gradient whose norm is over this.", "Training", Trait.OPTIMISER, above=0
    )
    batch_size: int = setting(256, "Photos in a step.", "Training", Trait.OPTIMISER | Trait.BY_RECIPE, least=1)
    window: int | None = setting(
        None,
        "Hold the features of this many training photos at a time. Set for you if all would not fit.",
        "Features",
        Trait.FEATURES | Trait.CACHE_ONLY,
        least=1,
    )
    epochs: int = setting(50, "Passes over the training photos.", "Training", _RATE | Trait.BY_RECIPE, least=1)
    most_epochs: int | None = setting(
        None,
        "Go on past --epochs while validation still rises, up to this many.",
        "Training",
        _RATE | Trait.BY_RECIPE | Trait.CACHE_ONLY,
        least=1,
        needs=("schedule", "constant"),
    )
    patience: int | None = setting(
        None, "Stop after this many epochs with no gain on validation.", "Training", _RATE, least=1
    )
    select: Literal["open", "closed", "accuracy"] = setting(
        "open",
        "What chooses the epoch to keep: validation AUC in the open or the closed world, or pair accuracy.",
        "Training",
        Trait.PER_HEAD | Trait.BY_RECIPE,
    )
    seed: int = setting(
        0, "Decides initial weights, batches and every random draw.", "Training", Trait.PER_HEAD, least=0
    )
    precision: Literal["auto", "float32", "bfloat16"] = setting(
        "auto", "What the matrix products are computed in.", "Hardware"
    )
    feasibility: str | None = setting(
        None,
        "A feasibility table that masks pairs: state,object,score rows, or a .npy.",
        "Mask",
        Trait.FILE | Trait.PER_HEAD,
    )
    threshold: float = setting(0.0, "Mask pairs that score this or less.", "Mask", Trait.PER_HEAD)
    mask_seen: bool = setting(False, "Let the mask remove seen pairs too.", "Mask", Trait.PER_HEAD)
    partial: str | None = setting(
        None, "Keep one label of each training photo: a partial_*_split.pkl, or half.", "Partial labels", Trait.FILE
    )
    partial_seed: int = setting(
        0, "Decides which label each photo keeps under --partial half.", "Partial labels", least=0
    )
    pseudo_labels: Strategy = setting(
        "auto", "How missing labels are guessed. auto is knowledge if there is --feasibility.", "Partial labels"
    )
    confidence: float = setting(
        0.95, "The probability that a confident pseudo-label must exceed.", "Partial labels", least=0, below=1
    )
    folds: int | None = setting(
        None,
        "Cross-validate over held-out pairs, within training and validation photos.",
        "Training",
        Trait.FEATURES | Trait.CACHE_ONLY,
        least=2,
    )
    fold: int = setting(0, "Which of the folds a run is, from 0.", "Training", Trait.FEATURES, least=0)
    allow_leaks: bool = setting(
        False, "Validate and test on photos that training has too, and say so.", "Options", Trait.FEATURES
    )
    backbone_lr: float = setting(
        5e-6, "The backbone's learning rate.", "Fine-tuning", _TUNING | Trait.BY_RECIPE, above=0
    )
    relative_lr: float | None = setting(
        None,
        "In place of one backbone rate, each tensor's rate as a share of the size of its weights.",
        "Fine-tuning",
        _TUNING | Trait.BY_RECIPE,
        above=0,
        yields_to="backbone_lr",
    )
    fixed_norms: bool = setting(
        False, "Run the backbone as in evaluation, so that batch norms keep their statistics.", "Fine-tuning", _TUNING
    )
    crops: Literal["imagenet", "mild", "none"] = setting(
        "imagenet", "How training photos are cropped.", "Fine-tuning", _TUNING | Trait.BY_RECIPE
    )
    flips: bool = setting(True, "Mirror half of the crops.", "Fine-tuning", _TUNING | Trait.BY_RECIPE)
    unfreeze: int | None = setting(None, "Train only the backbone's last N stages.", "Fine-tuning", _TUNING, least=1)
    views: int | None = setting(
        None,
        "With --unfreeze, go round N crops of each photo, for which the frozen stages run only once.",
        "Fine-tuning",
        _TUNING,
        least=1,
    )
    start: str | None = setting(None, "Start from this run's head and backbone.", "Fine-tuning", _TUNING | Trait.FILE)
    warm_start: bool = setting(
        False, "Begin from a head trained on frozen features, and keep it if no epoch beats it.", "Fine-tuning", _TUNING
    )
    options: Mapping[str, Any] = field(default_factory=dict, hash=False)  # the head's own, which it checks

    def __post_init__(self) -> None:
        for name, declared in FIELDS.items():
            object.__setattr__(self, name, declared.parse(getattr(self, name)))
        if self.fold >= (self.folds or 1):
            raise PairspaceError(f"There is no fold {self.fold}. Give folds, and number them from 0.")

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "Settings":
        """The inverse of `as_dict`, whose result may have been through JSON."""
        options: Any = {name: tuple(value) if isinstance(value, list) else value for name, value in values.items()}
        general = {name: options.pop(name) for name in FIELDS if name in options}
        return cls(**general, options=options)

    @property
    def last_epoch(self) -> int:
        """The epoch after which training ends, however validation goes."""
        return max(self.epochs, self.most_epochs or 0)

    @property
    def world(self) -> str:
        """The world in which epochs are validated."""
        return "closed" if self.select == "closed" else "open"

    def as_dict(self) -> dict[str, Any]:
        """Every setting by name, with the head's options after the head."""
        general = {name: getattr(self, name) for name in FIELDS}
        return {"head": self.head, **self.options, **general}

    def __getattr__(self, name: str) -> Any:
        """One of the head's options."""
        options = vars(self).get("options", {})
        if name not in options:
            raise AttributeError(f"There is no setting {name!r}.")
        return options[name]


FIELDS = {name: declared for name, declared in options_of(Settings).items() if name != "options"}


def settings_with(traits: Trait) -> tuple[str, ...]:
    """The names of the settings that have any of these traits."""
    return tuple(name for name, declared in FIELDS.items() if declared.metadata["traits"] & traits)


FILE_SETTINGS = (*settings_with(Trait.FILE), "vectors", "aliases")  # with the two files that a head may read
FINETUNE_SETTINGS = settings_with(Trait.FINETUNE_ONLY)


def parse_setting(name: str, value: Any) -> Any:
    """The value of a general setting, checked and in its own type."""
    return look_up(FIELDS, name, "setting").parse(value)


def names_a_file(name: str, value: Any) -> bool:
    return name in FILE_SETTINGS and isinstance(value, str) and value != "none" and (name, value) != ("partial", HALF)
