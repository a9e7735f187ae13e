"""Finding near-copies by their thumbnails: one picture that was saved again, resized, mirrored or turned.

Features could not tell them from look-alikes, nor know a photo that was turned. Only photos whose labels agree are
compared, since a copy under another label flatters no figure, and the turn may be the very state.
"""

from collections.abc import Iterator

import numpy as np

from pairspace.data.dataset import TEST, UNKNOWN, VAL, Dataset
from pairspace.features.layers import THUMBNAIL_SIDE
from pairspace.features.likeness import NEIGHBOURS, Neighbours

NO_ORIGINAL = -1

# These bound the difference between two thumbnails, in levels of 255.
_ROUNDING = 2.5  # in any one value
_MOST = 12  # likewise
_PEAK = 4  # times the root mean square: saving and resizing spread their errors, but a look-alike differs in one place
_FAINT = 0.06  # the root mean square, as a share of the picture's contrast
_STANDS_OUT = 0.3  # of the distance to a label's other photos, which a fixed camera makes all alike
_PAIRS_AT_A_TIME = 1024
_YCBCR = np.array([[0.299, -0.169, 0.5], [0.587, -0.331, -0.419], [0.114, 0.5, -0.081]], np.float32)  # as JPEG has it


def split_originals(dataset: Dataset, thumbnails: np.ndarray) -> np.ndarray:
    """[images]: for each held-out photo, the row of the earliest split's photo that it is a near-copy of."""
    labels = np.stack([dataset.states, dataset.objects], axis=1)
    originals = np.full(len(dataset), NO_ORIGINAL)
    for split in (VAL, TEST):  # training's photos come first
        later = np.flatnonzero((dataset.splits >= split) & (originals == NO_ORIGINAL))
        earlier = np.flatnonzero(dataset.splits == split - 1)
        copies, sources = near_copies(thumbnails[later], labels[later], thumbnails[earlier], labels[earlier])
        originals[later[copies]] = earlier[sources]
    return originals


def near_copies(
    thumbnails: np.ndarray, labels: np.ndarray, known_thumbnails: np.ndarray, known_labels: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Pair photos with the known photos that they are near-copies of, and return the places of both: [pairs] each.

    Thumbnails are [photos, values] uint8, and labels [photos, 2].
    """
    outlines = _outlines(thumbnails)
    known_outlines = _outlines(known_thumbnails)
    candidates = [np.empty((0, 2), int)]
    for places, known in _with_agreeing_labels(labels, known_labels):
        nearest = Neighbours.of(outlines[places], known_outlines[known])
        is_near = nearest.distances <= _MOST / 2
        if len(known) >= NEIGHBOURS:
            is_near &= nearest.distances < _STANDS_OUT * nearest.distances[:, -1:]
        photos, ranks = np.nonzero(is_near)
        candidates.append(np.stack([places[photos], known[nearest.rows[photos, ranks]]], axis=1))
    pairs = np.concatenate(candidates)
    blocks = np.split(pairs, range(_PAIRS_AT_A_TIME, len(pairs), _PAIRS_AT_A_TIME))
    is_copy = [are_one_picture(thumbnails[block[:, 0]], known_thumbnails[block[:, 1]]) for block in blocks]
    copies, sources = pairs[np.concatenate(is_copy)].T
    return copies, sources


def are_one_picture(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """[pairs] bool: whether two thumbnails, under some turn or mirror, differ no more than saving and resizing do."""
    pictures = _pictures(first) @ _YCBCR
    contrast = np.sqrt(pictures.var(axis=(1, 2)).sum(axis=1))  # [pairs]
    is_same = np.zeros(len(first), bool)
    for turned in _turns(_pictures(second) @ _YCBCR):
        errors = np.abs(pictures - turned)
        spread = np.sqrt(np.square(errors).mean(axis=(1, 2, 3)))
        peak = errors.max(axis=(1, 2, 3))
        is_same |= (spread < _FAINT * contrast) & (peak <= np.minimum(_ROUNDING + _PEAK * spread, _MOST))
    return is_same


def _with_agreeing_labels(labels: np.ndarray, known_labels: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The places of each label's photos, and of the known photos that share its state or object and contradict none."""
    kinds, kind_of_known = np.unique(known_labels, axis=0, return_inverse=True)
    known_places = _places_of_each(kind_of_known)
    distinct, kind_of_photo = np.unique(labels, axis=0, return_inverse=True)
    for label, places in zip(distinct, _places_of_each(kind_of_photo), strict=False):
        is_comparable = (kinds != UNKNOWN) & (label != UNKNOWN)  # [kinds, 2]
        agreeing = np.flatnonzero(is_comparable.any(axis=1) & ~(is_comparable & (kinds != label)).any(axis=1))
        if len(agreeing):
            yield places, np.concatenate([known_places[kind] for kind in agreeing])


def _places_of_each(kinds: np.ndarray) -> list[np.ndarray]:
    return np.split(kinds.ravel().argsort(kind="stable"), np.bincount(kinds.ravel()).cumsum()[:-1])


def _outlines(thumbnails: np.ndarray) -> np.ndarray:
    """[photos, 96]: points that no turn or mirror moves. Two lie no further apart than their root mean square error."""
    cell = THUMBNAIL_SIDE // 4
    rows = _pictures(thumbnails).reshape(-1, 4, cell, 4 * cell * 3).sum(axis=2, dtype=np.uint16)
    coarse = rows.reshape(-1, 4, 4, cell, 3).sum(axis=3, dtype=np.uint16) / np.float32(cell**2) @ _YCBCR
    corners = np.stack([turned[:, :2, :2] for turned in _turns(coarse)], axis=-1)  # [photos, 2, 2, 3, turns]
    return np.sort(corners).reshape(-1, 96) / np.float32(96**0.5)


def _pictures(thumbnails: np.ndarray) -> np.ndarray:
    return thumbnails.reshape(-1, THUMBNAIL_SIDE, THUMBNAIL_SIDE, 3)


def _turns(pictures: np.ndarray) -> list[np.ndarray]:
    """[photos, side, side, 3] in its four quarter turns, plain and mirrored."""
    return [np.rot90(face, turns, axes=(1, 2)) for face in (pictures, pictures[:, :, ::-1]) for turns in range(4)]
