"""The text encoder of CLIP or SigLIP, whose embeddings lie in one space with those of photos."""

import hashlib
import logging
from collections.abc import Sequence
from contextlib import nullcontext
from functools import cached_property
from typing import Any, NamedTuple, Self
from weakref import WeakValueDictionary

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from pairspace.backbones.hub import WITH_SHARED_SPACE, from_hub, load_recorded
from pairspace.backbones.weights import State, as_published, namings, weights_hash
from pairspace.errors import PairspaceError
from pairspace.runtime.hardware import PRECISIONS, inference_precision, true_float32
from pairspace.runtime.progress import progress
from pairspace.words.prompt_store import PromptStore

log = logging.getLogger(__name__)

_BATCH = 32  # texts at a time on a CPU
_MOST_AT_ONCE = 128  # soft prompts whose activations are kept for the backward pass
_MANY_PROMPTS = 10_000  # so many take long enough to be worth a message


class _Tower(NamedTuple):
    model: Any  # without its vision tower
    tokenizer: Any
    hashes: list[str]  # of all that decides a text's embedding. The first is recorded, and any is accepted.
    vision_hashes: list[str]  # likewise, as a cache records it


class TextEncoder:
    """A text encoder that loads its model only for a text that it has not embedded before. Embeddings have length 1.

    `precision` is that of the photos' embeddings. A device with another native precision computes in float32.
    """

    def __init__(
        self, name: str, sha256: str, scale: float, width: int, precision: str, commit: str | None = None
    ) -> None:
        self.name = name
        self.sha256 = sha256
        self.scale = scale  # the model's own factor from cosines to logits
        self.width = width
        self.precision = precision
        self.commit = commit
        self._tables: WeakValueDictionary[object, Tensor] = WeakValueDictionary()  # so that heads share a large one

    @classmethod
    def load(
        cls, name: str, vision_sha256: str | None = None, precision: str = "float32", commit: str | None = None
    ) -> Self:
        """Load a model's text encoder. With `vision_sha256`, the model's vision tower must have that hash."""
        tower = load_recorded(_load, name, commit) if vision_sha256 else _load(name)
        if vision_sha256 is not None and vision_sha256 not in tower.vision_hashes:
            raise PairspaceError(f"{name} no longer has the weights that made these features. Extract them again.")
        config = tower.model.config
        width = getattr(config, "projection_dim", None) or config.text_config.projection_size
        scale = tower.model.logit_scale.exp().item()
        encoder = cls(name, tower.hashes[0], scale, width, precision, commit)
        encoder._tower = tower
        return encoder

    def __reduce__(self) -> tuple[Any, ...]:
        """Leave the model out of a pickle, so that a copy, or a job on a cluster, loads it for itself."""
        return type(self), tuple(self.record().values())

    def record(self) -> dict[str, Any]:
        """The arguments that make this encoder again."""
        return {name: getattr(self, name) for name in ("name", "sha256", "scale", "width", "precision", "commit")}

    def embed(self, *wordings: Sequence[str], device: torch.device | str = "cpu") -> Tensor:
        """[texts, width]. Given several wordings of the same texts, their mean direction. Do not change the result."""
        device = torch.device(device)
        key = (hashlib.sha256(repr(wordings).encode()).digest(), device)
        table = self._tables.get(key)
        if table is None:
            sums = self._sum_embeddings(wordings, device)
            table = sums.div_(sums.norm(dim=1, keepdim=True)).to(device)
            self._tables[key] = table
        return table

    @torch.no_grad()
    def token_means(self, names: Sequence[str]) -> Tensor:
        """[names, token width]: the mean of the vectors that the encoder reads for each name's tokens."""
        # Each name follows a word, as in a prompt: SigLIP 2 has other tokens for a name with no space before it.
        texts = ["a"] + [f"a {name}" for name in names]
        article, *phrases = self._tower.tokenizer(texts, add_special_tokens=False).input_ids
        means = []
        for name, phrase in zip(names, phrases, strict=True):
            tokens = phrase[len(article) :]
            if not tokens:
                raise PairspaceError(f"{self.name} has no token for {name!r}. Give it other words with --aliases.")
            means.append(self._token_table.weight[tokens].mean(0))
        return torch.stack(means).cpu()

    def embed_soft(self, prefix: str, vectors: Tensor) -> Tensor:
        """[prompts, width], for `prefix` and then [prompts, tokens, token width] vectors. Gradients reach those."""
        slots = vectors.shape[1]
        *prefix_tokens, end_token = self._tokenize([prefix], extra_tokens=slots)[0]
        placeholder = 1 if end_token == 0 else 0  # any token but the end's, by which CLIP finds where to pool
        tokens = self._pad([prefix_tokens + [placeholder] * slots + [end_token]], vectors.device)
        start = len(prefix_tokens)

        def run(part: Tensor) -> Tensor:
            def replace_placeholders(_module: object, _tokens: object, looked_up: Tensor) -> Tensor:
                return torch.cat([looked_up[:, :start], part.to(looked_up.dtype), looked_up[:, start + slots :]], dim=1)

            with self._token_table.register_forward_hook(replace_placeholders):
                return self._run(tokens.expand(len(part), -1))

        parts = vectors.split(_BATCH if vectors.is_cpu else _MOST_AT_ONCE)
        if torch.is_grad_enabled() and len(vectors) > _MOST_AT_ONCE:
            return torch.cat([checkpoint(run, part, use_reentrant=False) for part in parts])
        return torch.cat([run(part) for part in parts])

    def _sum_embeddings(self, wordings: Sequence[Sequence[str]], device: torch.device) -> Tensor:
        """[texts, width] on the CPU: the sum of each text's embeddings over its wordings."""
        sums = torch.zeros(len(wordings[0]), self.width)
        # Embeddings in the photos' precision serve any device, such as the CPU that exports a run from a GPU.
        preferred_store = PromptStore(f"{self.sha256[:32]}-{self.precision}")
        device_store = PromptStore(f"{self.sha256[:32]}-{self._precision_on(device)}")
        with preferred_store, device_store:
            all_texts = [text for texts in wordings for text in texts]
            self._embed_into(device_store, preferred_store.missing(all_texts), device)
            for texts in wordings:
                for row, text in zip(sums.numpy(), texts, strict=True):
                    embedding = preferred_store.get(text)
                    if embedding is None:
                        embedding = device_store.get(text)
                    row += embedding
        return sums

    @torch.no_grad()
    def _embed_into(self, store: PromptStore, texts: Sequence[str], device: torch.device) -> None:
        """Embed the texts that the store lacks, and add them to it batch by batch."""
        missing = store.missing(texts)
        if not missing:
            return
        tokens = self._tokenize(missing)
        batch_size = _BATCH if device.type == "cpu" else 16 * _BATCH
        if len(missing) >= _MANY_PROMPTS:
            log.info(f"Embedding {len(missing):,} prompts into {store.path}. If it is stopped, it goes on from there.")
        with progress("Embedding", len(missing), "prompt") as bar, true_float32():
            for start in range(0, len(missing), batch_size):
                batch = slice(start, start + batch_size)
                padded = self._pad(tokens[batch], device)
                embeddings = self._run(padded).cpu()
                if not embeddings.isfinite().all():  # half precision has overflowed
                    embeddings = self._run(padded, "float32").cpu()
                store.add(missing[batch], embeddings.numpy())
                bar.update(len(embeddings))

    def _tokenize(self, texts: Sequence[str], extra_tokens: int = 0) -> list[list[int]]:
        """The tokens of each text, which must leave room for `extra_tokens` more."""
        lower_case = [text.lower() for text in texts]  # as both models were trained on
        sequences = self._tower.tokenizer(lower_case, verbose=False).input_ids
        for text, tokens in zip(texts, sequences, strict=True):
            length = len(tokens) + extra_tokens
            if length > self._max_tokens:
                raise PairspaceError(
                    f"{text[:60]!r}... has {length} tokens, and {self.name} reads {self._max_tokens}. Shorten it."
                )
        return sequences

    def _pad(self, sequences: Sequence[list[int]], device: torch.device) -> Tensor:
        # CLIP ignores all after a text's end. SigLIP reads the last position, and was trained at its full length.
        is_clip = self._tower.model.config.model_type == "clip"
        length = max(map(len, sequences)) if is_clip else self._max_tokens
        padding = self._tower.tokenizer.pad_token_id
        return torch.tensor([tokens + [padding] * (length - len(tokens)) for tokens in sequences], device=device)

    def _run(self, tokens: Tensor, precision: str | None = None) -> Tensor:
        """[texts, tokens] -> [texts, width] float32. In training, the run's own precision holds."""
        dtype = PRECISIONS[precision or self._precision_on(tokens.device)]
        autocasts = dtype != torch.float32 and not torch.is_grad_enabled()
        model = self._tower.model.to(tokens.device)
        with torch.autocast(tokens.device.type, dtype) if autocasts else nullcontext():
            features = model.get_text_features(input_ids=tokens)
        return F.normalize(features.pooler_output.float(), dim=1)

    def _precision_on(self, device: torch.device) -> str:
        return self.precision if self.precision == inference_precision("auto", device) else "float32"

    @property
    def _max_tokens(self) -> int:
        return int(self._tower.model.config.text_config.max_position_embeddings)

    @property
    def _token_table(self) -> Any:
        return self._tower.model.text_model.embeddings.token_embedding

    @cached_property
    def _tower(self) -> _Tower:
        tower = load_recorded(_load, self.name, self.commit)
        if self.sha256 not in tower.hashes:
            raise PairspaceError(f"The text encoder of {self.name} has changed since. Restore it, or train again.")
        return tower


def has_shared_space(name: str) -> bool:
    """Whether the model is of a kind that embeds texts and photos in one space."""
    return from_hub("AutoConfig", name, "text model").model_type in WITH_SHARED_SPACE


def _load(name: str) -> _Tower:
    with torch.random.fork_rng(devices=[]):
        model, loading_info = from_hub("AutoModel", name, "text model", output_loading_info=True)
    if model.config.model_type not in WITH_SHARED_SPACE or loading_info["missing_keys"]:
        raise PairspaceError(f"{name} is not a whole CLIP or SigLIP model, with both of its towers. Choose one.")
    tokenizer = from_hub("AutoTokenizer", name, "text model")

    vision_state = model.vision_model.state_dict(prefix="tower.")  # as a HubModel names it
    vision_hashes = _hashes(as_published(model, vision_state, "vision_model.", "tower."), vision_state)
    del model.vision_model

    text_state = model.state_dict()
    text_hashes = _hashes(as_published(model, text_state), text_state)
    vocabulary = repr(sorted(tokenizer.get_vocab().items()))
    hashes = [hashlib.sha256((text_hash + vocabulary).encode()).hexdigest() for text_hash in text_hashes]
    return _Tower(model.float().eval().requires_grad_(False), tokenizer, hashes, vision_hashes)


def _hashes(published: State, current: State) -> list[str]:
    """The weights' hash under each distinct set of names that they may have been recorded with."""
    distinct = {frozenset(naming): naming for naming in namings(published, current)}
    return [weights_hash(naming) for naming in distinct.values()]
