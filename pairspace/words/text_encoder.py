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

from pairspace.backbones.hub_loading import WITH_SHARED_SPACE, from_hub, load_recorded
from pairspace.backbones.weights import State, as_published, namings, weights_hash
from pairspace.errors import PairspaceError
from pairspace.runtime.hardware import PRECISIONS, inference_precision, true_float32
from pairspace.runtime.progress import progress
from pairspace.words.kept_prompts import KeptPrompts

log = logging.getLogger(__name__)

_BATCH = 32
_MOST_AT_ONCE = 128  # soft prompts whose activations are kept for the backward pass
_MANY = 10_000


class _Tower(NamedTuple):
    model: Any  # without its vision tower
    tokenizer: Any
    hashes: list[str]  # of all that decides a text's embedding. The first is recorded, and any is accepted.
    vision_hashes: list[str]  # likewise, as a cache records it


class TextEncoder:
    """It is loaded only when a text is asked for that it has not embedded before. All embeddings have length 1.

    `precision` is that of the photos' embeddings. A device whose own it is not computes in float32.
    """

    def __init__(
        self, name: str, sha256: str, scale: float, width: int, precision: str, commit: str | None = None
    ) -> None:
        self.commit = commit
        self.name, self.sha256, self.width, self.precision = name, sha256, width, precision
        self.scale = scale  # the model's own factor from cosines to logits
        self._in_use: WeakValueDictionary[object, Tensor] = WeakValueDictionary()  # heads share a large table

    @classmethod
    def load(
        cls, name: str, vision_sha256: str | None = None, precision: str = "float32", commit: str | None = None
    ) -> Self:
        """With `vision_sha256`, it must be the partner of the vision tower that has this hash."""
        tower = load_recorded(_load, name, commit) if vision_sha256 else _load(name)
        if vision_sha256 not in (None, *tower.vision_hashes):
            raise PairspaceError(f"{name} no longer has the weights that made these features. Extract them again.")
        model = tower.model
        width = getattr(model.config, "projection_dim", None) or model.config.text_config.projection_size
        encoder = cls(name, tower.hashes[0], model.logit_scale.exp().item(), width, precision, commit)
        encoder._tower = tower
        return encoder

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy, or a job on a cluster, loads the model for itself."""
        return type(self), (*self.record().values(),)

    def record(self) -> dict[str, Any]:
        """The arguments that make it again."""
        return {name: getattr(self, name) for name in ("name", "sha256", "scale", "width", "precision", "commit")}

    def embed(self, *wordings: Sequence[str], device: torch.device | str = "cpu") -> Tensor:
        """[texts, width]. Given several wordings of the same texts, their mean direction. Do not change the result."""
        key = hashlib.sha256(repr(wordings).encode()).digest(), torch.device(device)
        if (table := self._in_use.get(key)) is None:
            table = torch.zeros(len(wordings[0]), self.width)
            # Those in the photos' own precision serve any device, such as the CPU that exports a run from a GPU.
            own = KeptPrompts(f"{self.sha256[:32]}-{self.precision}")
            here = KeptPrompts(f"{self.sha256[:32]}-{self._precision_on(torch.device(device))}")
            with own, here:
                self._fill(here, own.lacking([text for texts in wordings for text in texts]), device)
                for texts in wordings:
                    for row, text in zip(table.numpy(), texts, strict=True):
                        kept = own.get(text)
                        row += here.get(text) if kept is None else kept
            table = self._in_use[key] = table.div_(table.norm(dim=1, keepdim=True)).to(device)
        return table

    @torch.no_grad()
    def token_means(self, names: Sequence[str]) -> Tensor:
        """[names, token width]: the mean of the vectors that the encoder reads for each name's tokens."""
        # After a word, as in a prompt: SigLIP 2 has other tokens for a name that no space comes before.
        first, *phrases = self._tower.tokenizer(
            ["a", *(f"a {name}" for name in names)], add_special_tokens=False
        ).input_ids
        tokens = [phrase[len(first) :] for phrase in phrases]
        table = self._token_table.weight
        for name, own in zip(names, tokens, strict=True):
            if not own:
                raise PairspaceError(f"{self.name} has no token for {name!r}. Give it other words with --aliases.")
        return torch.stack([table[own].mean(0) for own in tokens]).cpu()

    def embed_soft(self, prefix: str, vectors: Tensor) -> Tensor:
        """[prompts, width], for `prefix` and then [prompts, tokens, token width] vectors. Gradients reach those."""
        *before, end = self._tokens([prefix], vectors.shape[1])[0]
        start, stop = len(before), len(before) + vectors.shape[1]
        tokens = self._padded([[*before, *[int(end == 0)] * vectors.shape[1], end]], vectors.device)

        def run(part: Tensor) -> Tensor:
            def put_in(_module: object, _tokens: object, own: Tensor) -> Tensor:
                return torch.cat([own[:, :start], part.to(own.dtype), own[:, stop:]], dim=1)

            with self._token_table.register_forward_hook(put_in):
                return self._run(tokens.expand(len(part), -1))

        again = torch.is_grad_enabled() and len(vectors) > _MOST_AT_ONCE
        parts = vectors.split(_BATCH if vectors.is_cpu else _MOST_AT_ONCE)
        return torch.cat([checkpoint(run, part, use_reentrant=False) if again else run(part) for part in parts])

    @torch.no_grad()
    def _fill(self, kept: KeptPrompts, texts: Sequence[str], device: torch.device | str) -> None:
        if not (missing := kept.lacking(texts)):
            return
        tokens, size = self._tokens(missing), _BATCH * (1 if torch.device(device).type == "cpu" else 16)
        if len(missing) >= _MANY:
            log.info(f"Embedding {len(missing):,} prompts into {kept.path}. If it is stopped, it goes on from there.")
        with progress("Embedding", len(missing), "prompt") as bar, true_float32():
            for start in range(0, len(missing), size):
                padded = self._padded(tokens[start : start + size], device)
                embeddings = self._run(padded).cpu()
                if not embeddings.isfinite().all():  # half precision has overflowed
                    embeddings = self._run(padded, "float32").cpu()
                kept.add(missing[start : start + size], embeddings.numpy())
                bar.update(len(embeddings))

    def _tokens(self, texts: Sequence[str], room: int = 0) -> list[list[int]]:
        """Both models were trained on lower case."""
        tokens = self._tower.tokenizer([text.lower() for text in texts], verbose=False).input_ids
        for text, own in zip(texts, tokens, strict=True):
            if len(own) + room > self._most_tokens:
                raise PairspaceError(
                    f"{text[:60]!r}... has {len(own) + room} tokens, and {self.name} reads {self._most_tokens}. "
                    "Shorten it."
                )
        return tokens

    def _padded(self, tokens: Sequence[list[int]], device: torch.device | str) -> Tensor:
        """CLIP ignores all after a text's end. SigLIP reads the last position, and was trained at its full length."""
        length = max(map(len, tokens)) if self._tower.model.config.model_type == "clip" else self._most_tokens
        pad = self._tower.tokenizer.pad_token_id
        return torch.tensor([own + [pad] * (length - len(own)) for own in tokens], device=device)

    def _run(self, tokens: Tensor, precision: str | None = None) -> Tensor:
        """In training, the run's own precision holds."""
        dtype = PRECISIONS[precision or self._precision_on(tokens.device)]
        half = torch.autocast(tokens.device.type, dtype) if dtype != torch.float32 else nullcontext()
        with nullcontext() if torch.is_grad_enabled() else half:
            features = self._tower.model.to(tokens.device).get_text_features(input_ids=tokens)
        return F.normalize(features.pooler_output.float(), dim=1)

    def _precision_on(self, device: torch.device) -> str:
        return self.precision if self.precision == inference_precision("auto", device) else "float32"

    @property
    def _most_tokens(self) -> int:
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
    return from_hub("AutoConfig", name, "text model").model_type in WITH_SHARED_SPACE


def _load(name: str) -> _Tower:
    with torch.random.fork_rng(devices=[]):
        model, notes = from_hub("AutoModel", name, "text model", output_loading_info=True)
    if model.config.model_type not in WITH_SHARED_SPACE or notes["missing_keys"]:
        raise PairspaceError(f"{name} is not a whole CLIP or SigLIP model, with both of its towers. Choose one.")
    tokenizer = from_hub("AutoTokenizer", name, "text model")
    vision = model.vision_model.state_dict(prefix="tower.")
    vision_hashes = _hashes(as_published(model, vision, "vision_model.", "tower."), vision)
    del model.vision_model
    text = model.state_dict()
    vocabulary = repr(sorted(tokenizer.get_vocab().items()))
    hashes = [
        hashlib.sha256((each + vocabulary).encode()).hexdigest() for each in _hashes(as_published(model, text), text)
    ]
    return _Tower(model.float().eval().requires_grad_(False), tokenizer, hashes, vision_hashes)


def _hashes(published: State, current: State) -> list[str]:
    """Under each set of names, of which most are the same."""
    distinct = {frozenset(naming): naming for naming in namings(published, current)}
    return [weights_hash(naming) for naming in distinct.values()]
