import torch
import transformers

from pairspace.extract.extractor import Extractor
from pairspace.extract.recipes import describe_features

TINY = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
VIT = TINY | {"image_size": 32, "patch_size": 8}  # 16 patches


def save_model(folder, kind, processor=None, **config):
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **config)).eval()
    for part in (model, processor or transformers.ViTImageProcessor(size={"height": 32, "width": 32})):
        part.save_pretrained(folder)
    return model


def extractor_of(backbone, preprocessing, device, precision="auto", layers=(), recipe="paper"):
    """Unless `layers` or `recipe` is given, it stores the means of four stages."""
    spec = describe_features(backbone, recipe, preprocessing=preprocessing, layers=layers)
    return Extractor(spec, device, precision, backbone=backbone)
