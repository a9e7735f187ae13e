import numpy as np
import pytest
from PIL import Image
from torchvision.transforms import functional

from pairspace.extract import images
from pairspace.extract.images import Preprocessing, UnreadablePhoto, load_pixels, open_rgb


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
    monkeypatch.setattr(images, "MAX_PIXELS", 10**6)
    with pytest.raises(UnreadablePhoto, match="limit of 1 megapixels"):
        open_rgb(tmp_path / "a.jpg")
