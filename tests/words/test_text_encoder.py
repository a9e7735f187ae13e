import torch
import transformers
from tokenizers import Tokenizer, models, normalizers, processors

from pairspace.words.text_encoder import TextEncoder
from tests.vision_language import save_dual_model


def test_a_names_tokens_are_those_that_it_has_in_a_prompt(tmp_path):
    """SigLIP 2's tokenizer, like this one, puts no space before a text."""
    save_dual_model(tmp_path, "siglip")
    vocabulary = {"<pad>": 0, "</s>": 1, "a": 2, "▁": 3, "x": 4, "▁x": 5}
    splitter = Tokenizer(models.BPE(vocabulary, [("▁", "x")]))
    splitter.normalizer = normalizers.Replace(" ", "▁")
    splitter.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    transformers.PreTrainedTokenizerFast(tokenizer_object=splitter, pad_token="<pad>").save_pretrained(tmp_path)
    encoder = TextEncoder.load(str(tmp_path))
    soft = encoder.embed_soft("a", encoder.token_means(["x"])[:, None])
    torch.testing.assert_close(soft, encoder.embed(["a x"]))
