"""Tiny random models of the transformers library, each with tokens or inputs of its own kind."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from pairspace.backbones.load import load_backbone
from pairspace.backbones.pooling import run_stages
from pairspace.extract.recipes import recipe_preprocessing
from tests.extract.helpers import TINY, VIT, extractor_of, save_model

IMAGES = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))


@torch.no_grad()
@pytest.mark.parametrize(
    ("kind", "config", "patches"),
    [
        ("deit", VIT, slice(2, 18)),
        ("pixio", VIT | {"n_cls_tokens": 8}, slice(8, 24)),
        ("dinov2_with_registers", VIT | {"num_register_tokens": 4}, slice(5, 21)),
        ("yolos", VIT | {"image_size": [32, 32], "num_detection_tokens": 9}, slice(1, 17)),
        ("dinov3_convnext", {"hidden_sizes": [4] * 4, "depths": [1] * 4}, slice(1, 2)),
    ],
)
def test_no_token_is_pooled_as_a_patch(kind, config, patches, tmp_path):
    expected = save_model(tmp_path, kind, **config)(IMAGES).last_hidden_state
    last = run_stages(load_backbone(str(tmp_path)).model, IMAGES)[-1]
    torch.testing.assert_close((last.positions, last.token), (expected[:, patches], expected[:, 0]))


@torch.no_grad()
def test_a_masked_autoencoder_sees_every_patch_in_its_place(tmp_path):
    """Its encoder is a plain ViT."""
    weights = save_model(tmp_path, "vit_mae", **VIT).state_dict()
    plain = transformers.ViTModel(transformers.ViTConfig(**VIT), add_pooling_layer=False).eval()
    plain.load_state_dict(weights)
    last = run_stages(load_backbone(str(tmp_path)).model, IMAGES)[-1]
    torch.testing.assert_close(last.positions, plain(IMAGES).last_hidden_state[:, 1:])


@torch.no_grad()
def test_naflex_is_given_the_patches_that_its_processor_makes(tmp_path):
    processor = transformers.Siglip2ImageProcessor(patch_size=8, max_num_patches=24)
    vision = TINY | {"patch_size": 8, "num_patches": 16}
    model = save_model(tmp_path, "siglip2", processor, text_config=TINY, vision_config=vision)
    photo = Image.fromarray(np.random.default_rng(0).integers(256, size=(32, 48, 3), dtype=np.uint8))
    expected, backbone = model.get_image_features(**processor(photo, return_tensors="pt")), load_backbone(str(tmp_path))
    assert recipe_preprocessing("default", backbone.model.pretrained_cfg).size == (32, 32)
    preprocessing = recipe_preprocessing("default", backbone.model.pretrained_cfg, size="48x32")
    (batch,) = extractor_of(backbone, preprocessing, "cpu", "float32").run([[photo]])
    np.testing.assert_allclose(batch.features["stage2"], expected.pooler_output, atol=1e-4)


def test_threads_in_one_model_get_their_own_rows(tmp_path):
    save_model(tmp_path, "vit", **VIT)
    model, inside, counts = load_backbone(str(tmp_path)).model, [], []

    def linger(*_):
        inside.append(None)
        deadline = time.monotonic() + 10
        while max(len(inside), *counts, 0) < 2 and time.monotonic() < deadline:
            time.sleep(0.001)
        counts.append(len(inside))
        inside.pop()

    def rows(image):
        return [stage.positions for stage in run_stages(model, image[None])]

    alone = [*map(rows, IMAGES)]
    with model.tower.embeddings.register_forward_hook(linger), ThreadPoolExecutor(2) as threads:
        torch.testing.assert_close([*threads.map(rows, IMAGES)], alone)
    assert max(counts) == 2
