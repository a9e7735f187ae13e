import hashlib
import io
import struct
import sys
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps
from torchvision.transforms import functional

from pairspace import PairspaceError
from pairspace.backbones.preprocessing import Preprocessing
from pairspace.data import colours
from pairspace.data import images as data_images
from pairspace.data.images import UnreadablePhoto, opened
from pairspace.extract import extract, images
from pairspace.extract.images import load_pixels, open_rgb
from pairspace.storage.inputs import LIMITS
from tests.helpers import toy_data


def picture(width, height, seed=0):
    coarse = np.random.default_rng(seed).integers(256, size=(6, 8, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height))


def distance(first, second):
    return np.abs(np.asarray(first, float) - np.asarray(second, float))


def test_pixels_are_torchvisions():
    rng = np.random.default_rng(0)
    for width, height in [(136, 102), (256, 256), (1, 9), *rng.integers(20, 900, (25, 2)).tolist()]:
        image = Image.fromarray(rng.integers(256, size=(height, width, 3), dtype=np.uint8))
        difference = distance(
            load_pixels(image, Preprocessing()), functional.center_crop(functional.resize(image, 256), 224)
        )
        assert not difference.any()


def test_a_thin_strip_gives_its_centre():
    strip = Image.new("RGB", (3_000_000, 2))
    strip.paste("white", (1_499_990, 0, 1_500_010, 2))
    assert load_pixels(strip, Preprocessing()).min() == 255


@pytest.mark.parametrize(
    ("name", "convert"),
    [
        ("a.PNG", lambda image: image.convert("RGBA")),
        ("a.webp", lambda image: image),
        ("a.avif", lambda image: image),
        ("a.bmp", lambda image: image),
        ("a.jpg", lambda image: image.convert("CMYK")),
        ("a.tif", lambda image: image.convert("CMYK")),
        ("a.png", lambda image: image.quantize()),
    ],
)
def test_colour_formats(tmp_path, name, convert):
    convert(picture(120, 90)).save(tmp_path / name, quality=95)
    assert distance(open_rgb(tmp_path / name), picture(120, 90)).mean() < 8


@pytest.mark.parametrize("name", ["deep.png", "deep.tiff"])
def test_sixteen_bits_are_scaled_and_not_clipped(tmp_path, name):
    grey = picture(60, 40).convert("L")
    Image.fromarray(np.asarray(grey).astype(np.uint16) * 257).save(tmp_path / name)
    assert distance(open_rgb(tmp_path / name), grey.convert("RGB")).max() == 0


def test_transparency_shows_white(tmp_path):
    Image.new("RGBA", (8, 8), (9, 9, 9, 0)).save(tmp_path / "a.png")
    Image.new("P", (8, 8)).save(tmp_path / "b.png", transparency=0)
    assert np.min(open_rgb(tmp_path / "a.png")) == np.min(open_rgb(tmp_path / "b.png")) == 255


@pytest.mark.parametrize("name", ["a.jpg", "a.tif", "a.png"])
def test_exif_rotation(tmp_path, name):
    upright, exif = picture(90, 120), Image.Exif()
    exif[0x0112] = 6
    upright.rotate(90, expand=True).save(tmp_path / name, exif=exif, **({"quality": 95} if name == "a.jpg" else {}))
    assert distance(open_rgb(tmp_path / name), upright).mean() < 4


def test_draft_decoding_touches_only_large_photos(tmp_path):
    for name, size, limit in (("small.jpg", (1200, 1000), 0), ("large.jpg", (2800, 2100), 1.5)):
        picture(*size).save(tmp_path / name)
        exact, draft = (load_pixels(tmp_path / name, Preprocessing(draft=draft)) for draft in (False, True))
        assert distance(exact, draft).mean() <= limit
    assert open_rgb(tmp_path / "large.jpg", 256).size == (350, 263)


def test_too_many_pixels_are_refused_before_decoding(tmp_path, monkeypatch):
    picture(2000, 1000).save(tmp_path / "a.jpg")
    (tmp_path / "a.jpg").write_bytes((tmp_path / "a.jpg").read_bytes()[:2000])
    monkeypatch.setitem(LIMITS, "pixels", 10**6)
    with pytest.raises(UnreadablePhoto, match="limit of 1 megapixels"):
        open_rgb(tmp_path / "a.jpg")


def test_a_phones_200_megapixels_are_within_the_limit(tmp_path):
    Image.new("1", (16320, 12240), 1).save(tmp_path / "a.png", compress_level=1)
    with opened(tmp_path / "a.png") as image:
        assert image.size == (16320, 12240)


def test_heic_is_read_upright_or_its_extra_is_named(tmp_path, monkeypatch):
    import pillow_heif

    exif = Image.Exif()
    exif[0x0112] = 6
    pillow_heif.from_pillow(picture(64, 96).rotate(90, expand=True)).save(
        tmp_path / "a", exif=exif.tobytes(), quality=95
    )
    assert distance(open_rgb(tmp_path / "a", 8), picture(64, 96)).mean() < 8
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(UnreadablePhoto, match=r'HEIC .* pip install "\.\[heic\]"'):
        open_rgb(tmp_path / "a")


def directory(tags):
    """A little-endian TIFF header and directory. Each tag is a number's one LONG, or (type, count, value)."""
    fields = [(tag, *(value if isinstance(value, tuple) else (4, 1, value))) for tag, value in sorted(tags.items())]
    return b"II*\0" + struct.pack("<IH", 8, len(tags)) + b"".join(struct.pack("<HHII", *it) for it in fields) + bytes(4)


def grey_tiff(values, bits, more=None):
    strip = values.astype("<u2") if bits == 16 else np.packbits(values.reshape(-1, 1) >> np.arange(bits)[::-1] & 1)
    tags = {256: values.shape[1], 257: len(values), 258: bits, 262: 1, 273: 256, 279: strip.nbytes} | (more or {})
    return directory(tags).ljust(256, b"\0") + strip.tobytes()


def colour_png(values):
    """With 16 bits a channel, which Pillow cannot write."""
    rows = b"".join(b"\0" + row.tobytes() for row in np.dstack([values] * 3).astype(">u2"))
    chunks = b"IHDR" + struct.pack(">IIBB3x", *values.shape[::-1], 16, 2), b"IDAT" + zlib.compress(rows), b"IEND"
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(it) - 4) + it + struct.pack(">I", zlib.crc32(it)) for it in chunks
    )


GREY = np.asarray(picture(32, 24).convert("L")).astype(int)


def in_bits(bits):
    return np.rint(GREY * ((2**bits - 1) / 255)).astype(int)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_is_applied_whatever_else_the_exif_holds(tmp_path, orientation):
    turn, resolution_as_text = {0x0112: (3, 1, orientation)}, {0x011A: (2, 3, 0x3237)}
    for name, tags in (("clean.jpg", turn), ("odd.jpg", turn | resolution_as_text)):
        picture(32, 24).save(tmp_path / name, exif=b"Exif\0\0" + directory(tags), dpi=(72, 72))
    with Image.open(tmp_path / "clean.jpg") as clean:
        assert not distance(open_rgb(tmp_path / "odd.jpg"), ImageOps.exif_transpose(clean)).any()


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp"])
def test_exif_that_cannot_be_read_does_not_matter(tmp_path, name):
    picture(32, 24).save(tmp_path / name, exif=b"Exif\0\0" + bytes(16), dpi=(72, 72), quality=95)
    assert distance(open_rgb(tmp_path / name), picture(32, 24)).mean() < 8


@pytest.mark.parametrize(
    "content",
    [grey_tiff(in_bits(12), 12), grey_tiff(in_bits(15), 16, {339: 2}), grey_tiff(65535 - in_bits(16), 16, {262: 0})],
    ids=len,
)
def test_a_tiff_says_which_value_is_white(tmp_path, content):
    (tmp_path / "a.tif").write_bytes(content)
    assert (np.asarray(open_rgb(tmp_path / "a.tif")) == GREY[..., None]).all()


def three_photos(root, first):
    (root / "0.jpg").write_bytes(first)
    for number in (1, 2):
        picture(32, 24, number).save(root / f"{number}.jpg")
    return replace(toy_data()[0].subset(np.arange(3)), root=root)


@pytest.mark.parametrize("write", [lambda values: grey_tiff(values, 16), colour_png])
@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
def test_fewer_bits_padded_to_sixteen_are_unreadable(tmp_path, write, bits):
    _, problems = data_images.fingerprint_all(three_photos(tmp_path, write(in_bits(bits))))
    assert list(problems) == ([0] if bits < 16 else [])
    for photo in (tmp_path / "0.jpg", Image.open(io.BytesIO((tmp_path / "0.jpg").read_bytes()))):
        if bits == 16:
            assert distance(open_rgb(photo), GREY[..., None]).max() == 0
            continue
        with pytest.raises(UnreadablePhoto, match=r"stop at about \d+ of 65535.*scale them to the full range"):
            open_rgb(photo)


@pytest.mark.parametrize("values", [in_bits(12).astype(np.uint16), GREY.astype(np.int32), GREY / np.float32(4095)])
def test_a_deep_image_in_memory_that_would_be_black_is_unreadable(values):
    with pytest.raises(UnreadablePhoto, match="full range"):
        open_rgb(Image.fromarray(values))


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("a.NEF", grey_tiff(GREY, 8), "RAW file"),
        ("a.tif", grey_tiff(GREY, 8, {254: 1}), "RAW file, or another that opens with a preview"),
        ("a", grey_tiff(GREY, 8, {50706: (1, 4, 0x0401)}), "RAW file"),
        ("a", b"\0\0\0\x18ftypcrx " + bytes(30), "RAW file"),
        ("a.tif", grey_tiff(in_bits(14), 14), "unusual depth"),
        ("a.jpg", b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "git lfs pull"),
        ("a.jpg", b"/annex/objects/SHA256E-s9--0.jpg\n", "git annex get"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_what_is_not_the_photo_itself_is_named(tmp_path, name, content, reason):
    (tmp_path / name).write_bytes(content)
    for read in (open_rgb, data_images.fingerprint):
        with pytest.raises(UnreadablePhoto, match=reason):
            read(tmp_path / name)


def test_a_photo_that_is_not_fetched_is_named(tmp_path):
    (tmp_path / "a.jpg").symlink_to(".git/annex/objects/a")
    (tmp_path / "photos.dvc").touch()
    for name, reason in (
        ("a.jpg", "a link to .git/annex"),
        ("photos/b.jpg", "dvc pull"),
        ("c.jpg", "^missing$"),
        ("d" * 300, "too long"),
    ):
        for read in (open_rgb, data_images.fingerprint):
            with pytest.raises(UnreadablePhoto, match=reason):
                read(tmp_path / name)


@pytest.mark.parametrize("seed", range(6))
def test_torchs_resize_is_pillows_but_for_rounding_and_older_features_keep_pillows(seed):
    rng = np.random.default_rng(seed)
    photo = Image.fromarray(rng.integers(256, size=(*rng.integers(20, 200, size=2), 3), dtype=np.uint8))
    older = Preprocessing(interpolation=("bilinear", "bicubic")[seed % 2], whole=(48, 32))
    expected = np.asarray(photo.resize((48, 32), older.resampling))
    assert np.array_equal(images.load_pixels(photo, older), expected)
    errors = np.abs(images.load_pixels(photo, replace(older, faithful=True)).astype(int) - expected)
    assert errors.max() <= 5 and errors.mean() < 0.3  # on noise, which is the worst


@pytest.fixture
def extract_as_release_0_1(monkeypatch, tiny_backbone):
    """It hashed bytes alone, took 65535 for white, and read a preview as any TIFF."""
    opened = images.opened

    def run(dataset, out):
        with monkeypatch.context() as patch:
            patch.setattr(data_images, "fingerprint", lambda path: hashlib.sha256(path.read_bytes()).hexdigest())
            patch.setattr(
                images, "opened", lambda photo: Image.open(photo) if isinstance(photo, Path) else opened(photo)
            )
            patch.setattr(images, "require_full_range", lambda _: None)
            patch.setattr(colours, "black_and_white", lambda _: (0, 65535))
            return extract(dataset, out, size=32, **tiny_backbone).features()

    return run


def test_an_old_caches_row_of_a_misread_photo_is_computed_again(tmp_path, extract_as_release_0_1, tiny_backbone):
    dataset = three_photos(tmp_path, grey_tiff(in_bits(12), 12))
    wrong = extract_as_release_0_1(dataset, tmp_path / "old")
    updated, fresh = (extract(dataset, tmp_path / out, size=32, **tiny_backbone).features() for out in ("old", "new"))
    np.testing.assert_allclose(updated, fresh, atol=0.02 * fresh.max())
    assert (updated[1:] == wrong[1:]).all() and not np.allclose(wrong[0], fresh[0], atol=0.02 * fresh.max())


def test_an_old_caches_row_of_a_preview_is_not_kept(tmp_path, extract_as_release_0_1, tiny_backbone):
    dataset = three_photos(tmp_path, grey_tiff(GREY, 8, {254: 1}))
    extract_as_release_0_1(dataset, tmp_path / "old")
    with pytest.raises(PairspaceError, match=r"0\.jpg: a RAW file"):
        extract(dataset, tmp_path / "old", size=32, **tiny_backbone)
    assert len(extract(dataset, tmp_path / "old", size=32, skip_unreadable=True, **tiny_backbone).dataset) == 2


def test_a_skipped_photo_is_tried_again(tmp_path, monkeypatch, tiny_backbone):
    picture(64, 48).save(tmp_path / "large.png")
    dataset = three_photos(tmp_path, (tmp_path / "large.png").read_bytes())
    for limit, photos in ((1000, 2), (1000, 2), (5000, 3)):
        monkeypatch.setitem(LIMITS, "pixels", limit)
        assert len(extract(dataset, tmp_path / "c", size=32, skip_unreadable=True, **tiny_backbone).dataset) == photos
