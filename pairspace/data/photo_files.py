"""What a photo's file is: its format, and which of its values are black and white."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from PIL import Image
from PIL.ExifTags import Base as Tag

from pairspace.errors import PairspaceError, first_line
from pairspace.runtime.extras import import_extra
from pairspace.storage.limits import LIMITS
from pairspace.storage.opening import why_absent

RAW_ENDING = re.compile(r"(?i)\.(dng|cr[23w]|nef|nrw|arw|sr[2fw]|raf|orf|rw[2l]|pef|3fr|iiq|erf|[dk]cr|mos|x3f)$")
PHOTO_ENDING = re.compile(rf"{RAW_ENDING.pattern}|\.(jpe?g|jpe|jfif|png|webp|tiff?|bmp|gif|hei[cf]|hif|avif|jxl)$")
_FORMATS = re.compile(  # by Pillow's names for them
    rb"(?s)(?P<RAW>II\*\0....CR|IIR|IIU|MMOR|FUJIFILM|....ftypcrx)|(?P<JPEG>\xff\xd8)|(?P<PNG>\x89PNG)|(?P<WEBP>RIFF)"
    rb"|(?P<TIFF>II|MM)|(?P<BMP>BM)|(?P<GIF>GIF8)|(?P<AVIF>....ftyp.{,32}avi[fs])|(?P<HEIF>....ftyp(?:he[iv]|m[is]f1))"
)
_RAW = "a RAW file, or another that opens with a preview; convert it to JPEG or TIFF first"

Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS and max(Image.MAX_IMAGE_PIXELS, LIMITS["pixels"])
warnings.filterwarnings("ignore", "(?i).*(corrupt exif|metadata warning|decompression bomb)", module="PIL")


class UnreadablePhoto(PairspaceError):
    """Its message is the reason alone, since callers list many photos together."""


def photo_format(path: Path, start: bytes) -> str:
    """By the file's first bytes. Most RAW files start as TIFF does."""
    kind = (match := _FORMATS.match(start)) and match.lastgroup
    if not kind and (reason := why_absent(path) if start else "an empty file"):
        raise UnreadablePhoto(reason)
    if kind == "RAW" or (kind in (None, "TIFF") and RAW_ENDING.search(path.name)):
        raise UnreadablePhoto(_RAW)
    if not kind:
        raise UnreadablePhoto("not a JPEG, PNG, WebP, TIFF, BMP, GIF, AVIF or HEIC image")
    return kind


@contextmanager
def opened(photo: Path | Image.Image) -> Iterator[Image.Image]:
    """The image, not yet decoded. Whatever goes wrong inside is an UnreadablePhoto."""
    try:
        if isinstance(photo, Image.Image):
            yield photo
            return
        with photo.open("rb") as file:
            if (kind := photo_format(photo, file.peek(64))) == "HEIF":
                import_extra("pillow_heif", "heic", "Reading HEIC").register_heif_opener()
            image = Image.open(file, formats=[kind])
            if image.width * image.height > LIMITS["pixels"]:
                raise Image.DecompressionBombError
            if (tags := getattr(image, "tag_v2", {})).get(Tag.NewSubfileType, 0) & 1 or Tag.DNGVersion in tags:
                raise UnreadablePhoto(_RAW)
            yield image
    except Image.DecompressionBombError:
        raise UnreadablePhoto(f"larger than the limit of {LIMITS['pixels'] // 10**6} megapixels") from None
    except Image.UnidentifiedImageError:
        raise UnreadablePhoto(f"a damaged {kind}, or one of an unusual depth; save it with 8 or 16 bits") from None
    except Exception as error:  # Pillow's decoders raise many kinds on damaged files
        raise unreadable(photo, error) from error


def unreadable(photo: Path | Image.Image, error: Exception) -> UnreadablePhoto:
    absent = isinstance(error, FileNotFoundError) and isinstance(photo, Path) and why_absent(photo)
    return UnreadablePhoto(absent or getattr(error, "strerror", None) or first_line(error))


def black_and_white(image: Image.Image) -> tuple[int, int]:
    """For a grey image of over 8 bits. A TIFF says how many it has, whether one is a sign, and which is white."""
    tags = getattr(image, "tag_v2", {})
    bits = min(tags.get(Tag.BitsPerSample, (16,))[0] - (tags.get(Tag.SampleFormat) == (2,)), 16)
    top = 1 if image.mode == "F" else 2**bits - 1
    return (top, 0) if tags.get(Tag.PhotometricInterpretation) == 0 else (0, top)
