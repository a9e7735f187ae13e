"""A small synthetic data set: shapes, drawn in colours and textures."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from pairspace.data.benchmarks import write_standard
from pairspace.data.tables import write_csv
from pairspace.storage.files import atomic

_SIDE = 128
_TURN = np.linspace(0, 2 * np.pi, 60, endpoint=False)


def _polygon(corners: int, inner: float = 1.0) -> np.ndarray:
    """[corners] complex points on the unit circle, with every second one drawn in to `inner`."""
    return np.exp(2j * np.pi * np.arange(corners) / corners) * np.resize([1, inner], corners)


SHAPES = {
    "circle": _polygon(60),
    "cross": np.array([point * 1j**turn for turn in range(4) for point in (1 - 0.3j, 1 + 0.3j, 0.3 + 0.3j)]),
    "heart": np.sin(_TURN) ** 3 - 1j * np.cos(np.outer(_TURN, [1, 2, 3, 4])) @ [0.8, -0.3, -0.12, -0.06],
    "square": _polygon(4),
    "star": _polygon(10, 0.45),
    "triangle": _polygon(3),
}
_COLOURS = {"red": (215, 45, 45), "green": (45, 170, 70), "blue": (50, 90, 215)}
_TEXTURES: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "striped": lambda x, y: np.sin(x) > 0,
    "dotted": lambda x, y: np.cos(x) + np.cos(y) < 0.9,
    "checked": lambda x, y: np.sin(x / 1.5) * np.sin(y / 1.5) > 0,
}
STATES = (*_COLOURS, *_TEXTURES)


def pair_role(state: str, shape: str) -> str:
    """The role of a pair. Of each state's six, three are seen, two are held out, and one never occurs."""
    roles = ("train", "val", "train", "test", "train", "never")
    offset = list(SHAPES).index(shape) - STATES.index(state)
    return roles[offset % len(roles)]


def draw_shapes(root: Path, train_per_pair: int = 40, held_out_per_pair: int = 10, seed: int = 0) -> None:
    """Write the data set in the standard layout, and `feasibility.csv` beside it.

    The scores are synthetic too: noisy, and lower on average for the pairs that never occur.
    """
    rng = np.random.default_rng(seed)
    rows = []
    scores = []
    for state in STATES:
        for shape in SHAPES:
            role = pair_role(state, shape)
            score = rng.normal(-0.2 if role == "never" else 0.4, 0.15)
            scores.append((state, shape, round(score, 3)))
            if role == "never":
                continue
            if role == "train":
                counts = {"train": train_per_pair, "val": held_out_per_pair // 2, "test": held_out_per_pair // 2}
            else:
                counts = {role: 2 * held_out_per_pair}
            for split, count in counts.items():
                for number in range(count):
                    name = f"{state}_{shape}/{split}-{number}.jpg"
                    with atomic(root / "images" / name, durable=False) as temporary:
                        _draw(state, shape, rng).save(temporary, quality=90)
                    rows.append({"image": name, "attr": state, "obj": shape, "set": split})
    write_csv(root / "feasibility.csv", ("state", "object", "score"), scores)
    write_standard(root, rows)


def _draw(state: str, shape: str, rng: np.random.Generator) -> Image.Image:
    """Draw one photo. Points are complex numbers, so that a product turns them."""
    centre = _SIDE / 2 * (1 + 1j) + rng.uniform(-8, 8) + 1j * rng.uniform(-8, 8)
    outline = centre + SHAPES[shape] * rng.uniform(30, 46) * np.exp(1j * rng.uniform(-0.5, 0.5))
    inside = Image.new("L", (_SIDE, _SIDE))
    ImageDraw.Draw(inside).polygon([(point.real, point.imag) for point in outline], fill=255)

    if state in _COLOURS:
        fill = np.full((_SIDE, _SIDE, 3), _COLOURS[state]) + rng.normal(0, 18, 3)
    else:
        across, down = np.mgrid[:_SIDE, :_SIDE]
        plane = (across + 1j * down) * rng.uniform(0.5, 0.8) * np.exp(1j * rng.uniform(0, np.pi))
        inked = _TEXTURES[state](plane.real, plane.imag)
        fill = np.where(inked[..., None], rng.uniform(10, 70, 3), 150)
    background = rng.uniform(215, 250, 3)
    pixels = np.where(np.asarray(inside)[..., None] > 0, fill, background)
    pixels += rng.normal(0, 3, pixels.shape)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
