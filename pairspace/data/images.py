"""What a photo's file is: its format, its range of values, and the fingerprint of its bytes."""

import hashlib
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image
from PIL.ExifTags import Base as Tag

from pairspace.data.dataset import Dataset
from pairspace.errors import PairspaceError, first_line
from pairspace.runtime.extras import import_extra
from pairspace.runtime.progress import progress
from pairspace.runtime.threads import core_count, ordered_map
from pairspace.storage.inputs import LIMITS, why_absent

RAW_ENDING = re.compile(r"(?i)\.(dng|cr[23w]|nef|nrw|arw|sr[2fw]|raf|orf|rw[2l]|pef|3fr|iiq|erf|[dk]cr|mos|x3f)$")
PHOTO_ENDING = re.compile(rf"{RAW_ENDING.pattern}|\.(jpe?g|jpe|jfif|png|webp|tiff?|bmp|gif|hei[cf]|hif|avif|jxl)$")
_FORMATS = re.compile(  # how each format starts, under Pillow's name for it
    rb"(?s)(?P<RAW>II\*\0....CR|IIR|IIU|MMOR|FUJIFILM|....ftypcrx)"
    rb"|(?P<JPEG>\xff\xd8)"
    rb"|(?P<PNG>\x89PNG)"
    rb"|(?P<WEBP>RIFF)"
    rb"|(?P<TIFF>II|MM)"
    rb"|(?P<BMP>BM)"
    rb"|(?P<GIF>GIF8)"
    rb"|(?P<AVIF>....ftyp.{,32}avi[fs])"
    rb"|(?P<HEIF>....ftyp(?:he[iv]|m[is]f1))"
)
_RAW = "a RAW file, or another that opens with a preview; convert it to JPEG or TIFF first"
_FILES_PER_TASK = 64

if Image.MAX_IMAGE_PIXELS:  # a program may have lifted Pillow's limit altogether
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, LIMITS["pixels"])
warnings.filterwarnings("ignore", "(?i).*(corrupt exif|metadata warning|decompression bomb)", module="PIL")


class UnreadablePhoto(PairspaceError):
    """A photo cannot be read. The message is the reason alone, since callers list many photos together."""


def unreadable(photo: Path | Image.Image, error: Exception) -> UnreadablePhoto:
    """Word any error in reading a photo as a short reason."""
    if isinstance(error, FileNotFoundError) and isinstance(photo, Path) and (reason := why_absent(photo)):
        return UnreadablePhoto(reason)
    return UnreadablePhoto(getattr(error, "strerror", None) or first_line(error))


def photo_format(path: Path, start: bytes) -> str:
    """Tell a photo's format by its first bytes. Most RAW files start as TIFF does, so their names count too."""
    if not start:
        raise UnreadablePhoto("an empty file")
    match = _FORMATS.match(start)
    kind = match.lastgroup if match else None
    if not kind and (reason := why_absent(path)):
        raise UnreadablePhoto(reason)
    if kind == "RAW" or (kind in (None, "TIFF") and RAW_ENDING.search(path.name)):
        raise UnreadablePhoto(_RAW)
    if not kind:
        raise UnreadablePhoto("not a JPEG, PNG, WebP, TIFF, BMP, GIF, AVIF or HEIC image")
    return kind


@contextmanager
def opened(photo: Path | Image.Image) -> Iterator[Image.Image]:
    """Yield the image, not yet decoded. Whatever goes wrong inside is an UnreadablePhoto."""
    try:
        if isinstance(photo, Image.Image):
            yield photo
            return
        with photo.open("rb") as file:
            kind = photo_format(photo, file.peek(64))
            if kind == "HEIF":
                import_extra("pillow_heif", "heic", "Reading HEIC").register_heif_opener()
            image = Image.open(file, formats=[kind])
            if image.width * image.height > LIMITS["pixels"]:
                raise Image.DecompressionBombError
            tags = getattr(image, "tag_v2", {})
            is_preview = tags.get(Tag.NewSubfileType, 0) & 1
            if is_preview or Tag.DNGVersion in tags:
                raise UnreadablePhoto(_RAW)
            yield image
    except Image.DecompressionBombError:
        raise UnreadablePhoto(f"larger than the limit of {LIMITS['pixels'] // 10**6} megapixels") from None
    except Image.UnidentifiedImageError:
        raise UnreadablePhoto(f"a damaged {kind}, or one of an unusual depth; save it with 8 or 16 bits") from None
    except Exception as error:  # Pillow's decoders raise many kinds on damaged files
        raise unreadable(photo, error) from error


def black_and_white(image: Image.Image) -> tuple[int, int]:
    """The values of black and of white in a grey image of over 8 bits.

    A TIFF says how many bits it has, whether one is a sign, and whether zero is white.
    """
    tags = getattr(image, "tag_v2", {})
    bits = tags.get(Tag.BitsPerSample, (16,))[0]
    if tags.get(Tag.SampleFormat) == (2,):  # signed
        bits -= 1
    top = 1 if image.mode == "F" else 2 ** min(bits, 16) - 1
    zero_is_white = tags.get(Tag.PhotometricInterpretation) == 0
    return (top, 0) if zero_is_white else (0, top)


def require_full_range(image: Image.Image) -> None:
    """Refuse an image of over 8 bits whose values lie outside its range, or in its lowest quarter alone.

    The second is what 12 bits stored in 16 look like, and nothing in the file says which value is white.
    The image must not be decoded yet, since Pillow then forgets that its colours had 16 bits.
    """
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image)
        highest = sum(black_and_white(image))  # one of the two is 0
    elif image.mode.startswith("RGB") and ";16" in str(getattr(image, "tile", "")):
        values = np.asarray(image)[..., :3] * np.uint16(257)  # Pillow keeps the high bytes
        highest = 65535
    else:
        return
    if not 0 <= values.min() <= values.max() <= highest:
        raise UnreadablePhoto(f"its pixel values are outside 0 to {highest}; save it with 8 or 16 bits")
    if values.max() < highest / 4:
        raise UnreadablePhoto(
            f"its pixel values stop at about {values.max():.5g} of {highest}, so it would be read as nearly blank; "
            "scale them to the full range, or save it with 8 bits"
        )


def fingerprint(path: Path) -> str:
    """The SHA-256 of an image file. Sizes and dates can stay the same when a photo changes."""
    try:
        with path.open("rb", buffering=0) as file:
            start = file.read(1 << 16)
            kind = photo_format(path, start)
            digest = hashlib.sha256(start)
            while block := file.read(1 << 16):
                digest.update(block)
    except OSError as error:
        raise unreadable(path, error) from error

    may_be_deep = kind == "TIFF" or (kind == "PNG" and start[24:25] == b"\x10")  # the byte that gives a PNG's depth
    if not may_be_deep:
        return digest.hexdigest()
    with opened(path) as image:
        require_full_range(image)  # here too, so that no stored row of such a photo is kept
        if image.mode.startswith(("I", "F")) and black_and_white(image)[1] not in (65535, 1):
            # This photo is scaled by its own range. A stored row under the hash of its bytes alone holds
            # the features of unscaled values, and must not be taken for it.
            digest.update(b"rescaled")
    return digest.hexdigest()


def fingerprint_all(
    dataset: Dataset, decode: Callable[[Path], object] | None = None
) -> tuple[list[str], dict[int, str]]:
    """Return each file's hash, or "", and the reason for each row that cannot be read. `decode` is a further test."""
    fingerprints = [""] * len(dataset)
    problems: dict[int, str] = {}

    def check_files(start: int) -> int:
        images = dataset.images[start : start + _FILES_PER_TASK]
        for row, image in enumerate(images, start):
            try:
                fingerprints[row] = fingerprint(dataset.root / image)
                if decode:
                    decode(dataset.root / image)
            except UnreadablePhoto as error:
                problems[row] = str(error)
        return len(images)

    threads = core_count() if decode else min(core_count(), 2)  # for hashing alone, more only fight for the GIL
    with progress("Checking files", len(dataset), "img") as bar:
        for count in ordered_map(check_files, range(0, len(dataset), _FILES_PER_TASK), threads):
            bar.update(count)
    return fingerprints, problems
