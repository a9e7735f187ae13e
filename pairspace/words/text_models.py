"""Text models from the model hub, or from a folder."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from pairspace.backbones.hub_loading import from_hub
from pairspace.errors import PairspaceError
from pairspace.runtime.hardware import choose_device
from pairspace.runtime.progress import progress

PROMPT = "Question: Is this a {state} {object}? Answer:"
_BATCH = 128


@torch.no_grad()
def encode(texts: Sequence[str], name: str, device: str) -> np.ndarray:
    """[texts, width]: the mean of each text's output tokens."""
    tokenizer, model = _load(name, "AutoModel", device)
    encoder = model.get_encoder() if model.config.is_encoder_decoder else getattr(model, "text_model", model)
    vectors: dict[int, np.ndarray] = {}
    for places, tokens in _batches(tokenizer, texts, model.device):
        vectors.update(zip(places, encoder(input_ids=tokens).last_hidden_state.mean(1).cpu().numpy(), strict=True))
    return np.array([vectors[place] for place in range(len(texts))], float)


@torch.no_grad()
def yes_against_no(prompts: Sequence[str], name: str, device: str) -> np.ndarray:
    """[prompts]: (p(Yes) − p(No)) / (p(Yes) + p(No)) for the next word, which is over 0 where Yes is likelier."""
    tokenizer, model = _load(name, "AutoModelForCausalLM", device)
    answers = [tokenizer(word, add_special_tokens=False).input_ids for word in (" Yes", " No")]
    if any(len(tokens) != 1 for tokens in answers):
        raise PairspaceError(
            f"{name} has no single token for ' Yes' or for ' No'. Choose another model, such as GPT-2."
        )
    (yes,), (no,) = answers
    scores = np.empty(len(prompts))
    for places, tokens in _batches(tokenizer, prompts, model.device):
        logits = model(input_ids=tokens, logits_to_keep=1, use_cache=False).logits[:, -1]
        scores[places] = ((logits[:, yes] - logits[:, no]) / 2).tanh().cpu().numpy()
    return scores


def _batches(tokenizer: Any, texts: Sequence[str], device: torch.device) -> Iterator[tuple[list[int], torch.Tensor]]:
    """Texts of one length go together, so nothing is padded."""
    encoded, by_length = tokenizer(list(texts)).input_ids, defaultdict(list)
    for place, tokens in enumerate(encoded):
        by_length[len(tokens)].append(place)
    with progress("Scoring", len(texts), "text") as bar:
        for places in by_length.values():
            for start in range(0, len(places), _BATCH):
                batch = places[start : start + _BATCH]
                yield batch, torch.tensor([encoded[place] for place in batch], device=device)
                bar.update(len(batch))


def _load(name: str, kind: str, device: str) -> tuple[Any, Any]:
    place, tokenizer = choose_device(device), from_hub("AutoTokenizer", name, "text model")
    model, notes = from_hub(kind, name, "text model", output_loading_info=True)
    if untrained := [key for key in notes["missing_keys"] if "pooler" not in key]:
        raise PairspaceError(
            f"{name} has no weights for {untrained[0]}, so it is not this kind of model. Choose another."
        )
    return tokenizer, model.float().to(place).eval()
