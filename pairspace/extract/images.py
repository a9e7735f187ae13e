"""From an image file to the uint8 pixels that a network reads."""

import zlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from pairspace.backbones.preprocessing import Preprocessing
from pairspace.data.colours import to_rgb
from pairspace.data.images import UnreadablePhoto, opened, require_full_range
from pairspace.runtime.threads import ordered_map

_WIDEST = 50  # times the shorter side
_LEAST_SIDE = 0.7  # of an augmented view, as a share of the photo's
_TURNS = {  # by EXIF's orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

Photo = Path | Image.Image
Size = tuple[int, int]  # width, height
Box = tuple[int, int, int, int]  # left, top, right, bottom
Problems = dict[int, str]  # a photo's place -> why it cannot be read


@dataclass
class BatchDecoder:
    """Decodes the batch with a given index. It is a class so that it can be sent to a worker process."""

    batches: Sequence[Sequence[Photo]]
    preprocessing: Preprocessing
    views: int  # augmented ones, beside the plain view
    threads: int = 1

    def __call__(self, index: int) -> tuple[np.ndarray, Problems]:
        """Return a batch as [1 + views, photos, height, width, 3] uint8, and its unreadable photos."""
        photos = self.batches[index]
        width, height = self.preprocessing.size
        pixels = np.zeros((1 + self.views, len(photos), height, width, 3), np.uint8)

        def decode(place: int) -> str | None:
            try:
                for view, values in enumerate(load_views(photos[place], self.preprocessing, self.views)):
                    pixels[view, place] = values
            except UnreadablePhoto as error:
                return str(error)
            return None

        places = range(len(photos))
        reasons = ordered_map(decode, places, self.threads) if self.threads > 1 else map(decode, places)
        problems = {place: reason for place, reason in enumerate(reasons) if reason}
        return pixels, problems


def load_pixels(photo: Photo, preprocessing: Preprocessing) -> np.ndarray:
    """Load [height, width, 3] uint8: the pixels that torchvision's Resize and CenterCrop give."""
    return load_views(photo, preprocessing, 0)[0]


def load_views(photo: Photo, preprocessing: Preprocessing, augmented: int) -> list[np.ndarray]:
    """Load the plain view, and then `augmented` random crops and flips."""
    image = open_rgb(photo, preprocessing.draft_side, preprocessing.faithful)
    plain = _plain_view(image, preprocessing)
    if not augmented:
        return [plain]
    rng = np.random.default_rng(zlib.crc32(plain.tobytes()))  # so that the photo's name and row do not matter
    return [plain] + [_random_view(image, preprocessing, rng) for _ in range(augmented)]


def _plain_view(image: Image.Image, preprocessing: Preprocessing) -> np.ndarray:
    if preprocessing.whole:
        return resized(image, preprocessing.size, preprocessing)
    shorter = min(image.size)
    longest = _WIDEST * shorter
    if max(image.size) > longest:  # resized whole, a thin strip could fill the memory
        image = image.crop(_centre(image.size, min(image.width, longest), min(image.height, longest)))
    width = int(preprocessing.resize * image.width / shorter)
    height = int(preprocessing.resize * image.height / shorter)
    left, top, right, bottom = _centre((width, height), preprocessing.crop, preprocessing.crop)
    if min(left, top) < 0:  # a crop that is larger than the resized photo gets black edges
        return np.asarray(image.resize((width, height), preprocessing.resampling).crop((left, top, right, bottom)))
    return resized(image, (width, height), preprocessing)[top:bottom, left:right]


def resized(image: Image.Image, size: Size, preprocessing: Preprocessing, box: Box | None = None) -> np.ndarray:
    """[height, width, 3] uint8, of the image or of a box in it.

    torch resizes bytes five times as fast as Pillow, and rounds a little differently. Features that were
    made with Pillow's rounding go on getting it.
    """
    if not preprocessing.faithful or preprocessing.interpolation not in ("bilinear", "bicubic"):
        return np.asarray(image.resize(size, preprocessing.resampling, box))
    import torch  # which checking photos does without

    pixels = torch.from_numpy(np.array(image.crop(box) if box else image))
    images = pixels[None].permute(0, 3, 1, 2)
    images = torch.nn.functional.interpolate(images, size[::-1], mode=preprocessing.interpolation, antialias=True)
    return images.permute(0, 2, 3, 1)[0].numpy()


def _random_view(image: Image.Image, preprocessing: Preprocessing, rng: np.random.Generator) -> np.ndarray:
    sides = rng.uniform(_LEAST_SIDE, 1, 2)  # as shares of the width and the height
    corner = rng.uniform(0, 1 - sides)
    left, top = corner * image.size
    right, bottom = np.minimum(corner + sides, 1) * image.size
    view = np.asarray(image.resize(preprocessing.size, preprocessing.resampling, (left, top, right, bottom)))
    return view[:, ::-1] if rng.random() < 0.5 else view


def _centre(size: Size, width: int, height: int) -> Box:
    left = round((size[0] - width) / 2)
    top = round((size[1] - height) / 2)
    return left, top, left + width, top + height


def open_rgb(photo: Photo, draft_side: int | None = None, faithful: bool = True) -> Image.Image:
    """Open a photo as a viewer shows it: upright, 8-bit RGB, with white behind what is transparent.

    A JPEG at least four times `draft_side` is decoded at a reduced size no smaller than that.
    Without `faithful`, its colour profile is passed over, and a reduced JPEG may be stretched by up to a pixel.
    """
    with opened(photo) as image:
        is_jpeg_file = image is not photo and image.format in ("JPEG", "MPO")  # drafting would change a caller's image
        box: tuple[float, float, float, float] = (0, 0, *image.size)
        if draft_side and is_jpeg_file and min(image.size) >= 4 * draft_side:
            _, box = image.draft(None, (draft_side, draft_side)) or (None, box)
        require_full_range(image)
        image.load()
        rgb = to_rgb(image, faithful)
        if faithful and box[2:] != rgb.size:  # the last row or column lies partly outside the photo
            rgb = rgb.resize(rgb.size, Image.Resampling.BICUBIC, box)
        turn = None
        with suppress(Exception):  # EXIF can be malformed in any way, and only a readable orientation matters
            turn = _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
        return rgb if turn is None else rgb.transpose(turn)


def try_decoding(path: Path) -> None:
    """Raise UnreadablePhoto for what only decoding reveals, such as a file cut short."""
    open_rgb(path, draft_side=32)
