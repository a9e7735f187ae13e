"""Running general text models from the hub or a folder: encoders for vectors, and language models for answers."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from pairspace.backbones.hub import from_hub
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
    for rows, tokens in _batches(tokenizer, texts, model.device):
        means = encoder(input_ids=tokens).last_hidden_state.mean(1)
        vectors.update(zip(rows, means.cpu().numpy(), strict=True))
    return np.array([vectors[row] for row in range(len(texts))], float)


@torch.no_grad()
def yes_against_no(prompts: Sequence[str], name: str, device: str) -> np.ndarray:
    """[prompts]: (p(Yes) − p(No)) / (p(Yes) + p(No)) for the next word, which is over 0 where Yes is likelier."""
    tokenizer, model = _load(name, "AutoModelForCausalLM", device)
    yes = tokenizer(" Yes", add_special_tokens=False).input_ids
    no = tokenizer(" No", add_special_tokens=False).input_ids
    if len(yes) != 1 or len(no) != 1:
        raise PairspaceError(
            f"{name} has no single token for ' Yes' or for ' No'. Choose another model, such as GPT-2."
        )
    scores = np.empty(len(prompts))
    for rows, tokens in _batches(tokenizer, prompts, model.device):
        logits = model(input_ids=tokens, logits_to_keep=1, use_cache=False).logits[:, -1]
        log_odds = logits[:, yes[0]] - logits[:, no[0]]
        scores[rows] = (log_odds / 2).tanh().cpu().numpy()  # the same ratio, with no softmax
    return scores


def _batches(tokenizer: Any, texts: Sequence[str], device: torch.device) -> Iterator[tuple[list[int], torch.Tensor]]:
    """Yield each batch's rows in `texts`, and its tokens. Texts of one length go together, so nothing is padded."""
    encoded = tokenizer(list(texts)).input_ids
    rows_by_length = defaultdict(list)
    for row, tokens in enumerate(encoded):
        rows_by_length[len(tokens)].append(row)
    with progress("Scoring", len(texts), "text") as bar:
        for rows in rows_by_length.values():
            for start in range(0, len(rows), _BATCH):
                batch = rows[start : start + _BATCH]
                yield batch, torch.tensor([encoded[row] for row in batch], device=device)
                bar.update(len(batch))


def _load(name: str, kind: str, device: str) -> tuple[Any, Any]:
    """Load a tokenizer, and its model with the transformers class `kind`."""
    chosen_device = choose_device(device)  # first, so that a wrong device fails before any download
    tokenizer = from_hub("AutoTokenizer", name, "text model")
    model, loading_info = from_hub(kind, name, "text model", output_loading_info=True)
    untrained = [key for key in loading_info["missing_keys"] if "pooler" not in key]
    if untrained:
        raise PairspaceError(
            f"{name} has no weights for {untrained[0]}, so it is not this kind of model. Choose another."
        )
    return tokenizer, model.float().to(chosen_device).eval()
