"""Colour profiles. All photos are synthetic."""

from dataclasses import replace

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageCms

from pairspace.backbones.load import load_backbone
from pairspace.extract import extract
from pairspace.extract.encoder import PhotoEncoder
from pairspace.extract.extractor import Extractor
from pairspace.extract.images import load_pixels, open_rgb
from pairspace.extract.recipes import describe_features, recipe_preprocessing
from pairspace.extract.update import update_cache
from tests.data.profiles import SPACES, cmyk_profile, grey_profile, in_space, light_of, rgb_profile
from tests.extract.test_images import distance, picture, three_photos

PICTURE = picture(64, 48)
P3 = Image.fromarray(in_space(PICTURE, "p3"))


@pytest.mark.parametrize("space", SPACES)
@pytest.mark.parametrize("ending", ["jpg", "png", "tif", "webp", "avif", "heic"])
def test_a_wide_space_gives_the_pixels_of_srgb(tmp_path, space, ending):
    pillow_heif.register_heif_opener()
    path = tmp_path / f"a.{ending}"
    exact = {"jpg": {"quality": 100, "subsampling": 0}, "webp": {"lossless": True}}
    exact |= {"avif": {"quality": 100, "subsampling": "4:4:4"}, "heic": {"quality": -1, "chroma": 444}}
    Image.fromarray(in_space(PICTURE, space)).save(path, icc_profile=rgb_profile(space), **exact.get(ending, {}))
    assert distance(open_rgb(path), PICTURE).mean() < 2 < distance(open_rgb(path, faithful=False), PICTURE).mean()


def test_a_palette_and_a_cut_out_are_converted_too(tmp_path):
    P3.quantize().save(tmp_path / "a.png", icc_profile=rgb_profile("p3"))
    P3.quantize().convert("RGB").save(tmp_path / "b.png", icc_profile=rgb_profile("p3"))
    assert not distance(open_rgb(tmp_path / "a.png"), open_rgb(tmp_path / "b.png")).any()
    alpha = np.zeros((48, 64), np.uint8)
    alpha[:24] = 255
    Image.fromarray(np.dstack([P3, alpha])).save(tmp_path / "c.png", icc_profile=rgb_profile("p3"))
    shown = np.asarray(open_rgb(tmp_path / "c.png"))
    assert shown[24:].min() == 255 and distance(shown[:24], np.asarray(PICTURE)[:24]).mean() < 1


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_grey_follows_its_gamma(tmp_path, dtype):
    grey = np.arange(256).reshape(16, 16)
    stored = np.rint(light_of(grey) ** (1 / 1.8) * np.iinfo(dtype).max).astype(dtype)
    Image.fromarray(stored).save(tmp_path / "a.png", icc_profile=grey_profile(1.8))
    assert distance(open_rgb(tmp_path / "a.png"), grey[..., None]).max() <= 2


@pytest.mark.parametrize("name", ["a.jpg", "a.tif"])
def test_inks_have_the_colours_of_their_press(tmp_path, name):
    Image.new("CMYK", (8, 8), (255, 0, 0, 0)).save(tmp_path / name, icc_profile=cmyk_profile())
    assert np.ptp(open_rgb(tmp_path / name)) <= 2
    assert open_rgb(tmp_path / name, faithful=False).getpixel((0, 0)) == (0, 255, 255)


def test_srgb_itself_and_a_profile_that_cannot_be_used_change_nothing(tmp_path):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    for profile in (srgb, b"broken", rgb_profile("p3")[:200], grey_profile(1.0), cmyk_profile()):
        PICTURE.save(tmp_path / "a.png", icc_profile=profile)
        assert not distance(open_rgb(tmp_path / "a.png"), PICTURE).any()


def test_a_damaged_profile_never_costs_the_photo():
    rng = np.random.default_rng(0)
    for _ in range(60):
        profile = np.frombuffer(rgb_profile("p3"), np.uint8).copy()
        profile[rng.integers(len(profile), size=3)] = rng.integers(256, size=3)
        photo = P3.copy()
        photo.info["icc_profile"] = profile.tobytes()
        assert open_rgb(photo).size == P3.size


def test_the_paper_recipe_and_a_cache_made_without_profiles_keep_their_pixels(tmp_path, tiny_backbone):
    path = tmp_path / "p3.png"
    P3.save(path, icc_profile=rgb_profile("p3"))
    backbone = load_backbone(*tiny_backbone.values())
    paper = recipe_preprocessing("paper", backbone.model.pretrained_cfg)
    assert (load_pixels(path, paper) == load_pixels(P3, paper)).all() and "faithful" not in paper.as_json()

    dataset = three_photos(tmp_path, path.read_bytes())
    spec = describe_features(backbone, size=32)
    older = replace(spec, preprocessing=replace(spec.preprocessing, faithful=False))
    update_cache(dataset.subset(np.arange(1, 3)), tmp_path / "old", Extractor(older, "cpu", "float32"))
    for out, photo in (("old", P3), ("new", open_rgb(path))):
        cache = extract(dataset, tmp_path / out, size=32, precision="float32", device="cpu", **tiny_backbone)
        _, features = PhotoEncoder(cache.spec, device="cpu")([path, photo], ["stage1"])
        np.testing.assert_allclose(features, cache.features(["stage1"], [0, 0]), atol=1e-5)
