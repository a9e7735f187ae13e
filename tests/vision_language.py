"""Tiny random DINOv2, CLIP and SigLIP models, and their embeddings as the transformers library itself gives them."""

import torch
import torch.nn.functional as F
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

WORDS = "a photo of something red green blue pink striped dotted checked circle cross heart square star triangle ring"
TINY = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
LENGTH = 12


def save_dual_model(folder, kind, seed=0, words=WORDS):
    vocabulary = {word: number for number, word in enumerate(["<pad>", "<unk>", "<s>", *words.split(), "</s>"])}
    splitter, end = Tokenizer(models.WordLevel(vocabulary, "<unk>")), vocabulary["</s>"]
    splitter.pre_tokenizer = pre_tokenizers.Whitespace()
    template = "<s> $A </s>" if kind == "clip" else "$A </s>"
    splitter.post_processor = processors.TemplateProcessing(template, special_tokens=[("<s>", 2), ("</s>", end)])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=splitter, pad_token="<pad>", eos_token="</s>")
    text = TINY | {"vocab_size": len(vocabulary), "max_position_embeddings": LENGTH}
    text |= {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": end}
    config = {"text_config": text, "vision_config": TINY | {"image_size": 32, "patch_size": 8}}
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, **config, **({"projection_dim": 10} if kind == "clip" else {}))
    model = transformers.AutoModel.from_config(config)
    with torch.no_grad():
        model.logit_scale.fill_(3.0)
        model.text_model.embeddings.token_embedding.weight.normal_()  # so that words matter more than their places
    for part in (model, tokenizer, transformers.ViTImageProcessor(size={"height": 32, "width": 32})):
        part.save_pretrained(folder)
    return str(folder)


def save_dinov2(folder, seed=0, **changes):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "mlp_ratio": 1}
    config = transformers.Dinov2Config(image_size=16, patch_size=4, initializer_range=0.3, **sizes | changes)
    transformers.Dinov2Model(config).save_pretrained(folder)
    transformers.ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained(folder)
    return str(folder)


class Library:
    def __init__(self, folder):
        self.model = transformers.AutoModel.from_pretrained(folder).eval()
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self.processor = transformers.AutoImageProcessor.from_pretrained(folder)
        self.padding = {} if self.model.config.model_type == "clip" else {"padding": "max_length", "max_length": LENGTH}
        self.scale = self.model.logit_scale.exp().item()

    @torch.no_grad()
    def photos(self, images):
        return self.model.get_image_features(**self.processor(images, return_tensors="pt")).pooler_output

    def texts(self, texts):
        """One at a time, and of length 1."""
        tokens = (self.tokenizer(text, return_tensors="pt", **self.padding).input_ids for text in texts)
        return F.normalize(torch.cat([self.model.get_text_features(input_ids=own).pooler_output for own in tokens]))
