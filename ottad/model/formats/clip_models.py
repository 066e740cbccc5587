"""CLIP as a classifier: its image encoder, under a head that its text encoder makes from the class names."""

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn import functional

from ottad.config.schema import ModelConfig
from ottad.errors import UsageError
from ottad.model.labels import open_vocabulary

ORIGIN = "clip_origin"
"""In `pretrained_cfg`: what transformers loads it from."""
_CONTEXT = "a photo of a"
_NAMES_AT_ONCE = 256


class Wording:
    """The text encoder, on a sentence for each class. They all begin with the same `context`."""

    def __init__(self, clip: Any, tokenizer: Any, names: list[str], device: torch.device) -> None:
        self._encoder, self._projection = (
            part.eval().requires_grad_(False).to(device) for part in (clip.text_model, clip.text_projection)
        )
        self._scale, self._embedding = float(clip.logit_scale.detach().exp()), self._encoder.embeddings.token_embedding
        sentences = [f"{_CONTEXT} {name.replace('_', ' ')}." for name in names]
        self.tokens = tokenizer(sentences, padding=True, return_tensors="pt")["input_ids"].to(device)
        if self.tokens.shape[1] > clip.config.text_config.max_position_embeddings:
            raise UsageError(f"`model.labels`: `{max(names, key=len)[:60]}` is too long for CLIP to read")
        self.context = self._embedding(self.tokens[0, 1 : 1 + len(tokenizer.tokenize(_CONTEXT))])

    def __call__(self, context: Tensor, classes: slice = slice(None)) -> Tensor:
        """The head's weight, (classes, width), with these vectors in place of the context's."""

        def reword(_: nn.Module, __: object, words: Tensor) -> Tensor:
            return torch.cat([words[:, :1], context.expand(len(words), -1, -1), words[:, 1 + len(context) :]], 1)

        with self._embedding.register_forward_hook(reword):
            read = [self._encoder(some).pooler_output for some in self.tokens[classes].split(_NAMES_AT_ONCE)]
        return self._scale * functional.normalize(self._projection(torch.cat(read)))


class ZeroShot(nn.Module):
    def __init__(self, clip: Any, weight: Tensor) -> None:
        super().__init__()
        self.encoder, self.projection = clip.vision_model, clip.visual_projection
        self.head = nn.Linear(weight.shape[1], len(weight), bias=False)
        self.head.weight = nn.Parameter(weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(functional.normalize(self.projection(self.encoder(x).pooler_output)))


def classifier(clip: Any, place: Any, how: dict[str, Any], config: ModelConfig) -> tuple[ZeroShot, dict[str, Any]]:
    """And what to add to its `pretrained_cfg`. The text encoder isn't kept."""
    if not config.labels:
        raise UsageError(f"{config.name} is a CLIP model: put the names of your classes in a file, for `model.labels`")
    if config.checkpoint:
        raise UsageError(f"a CLIP model's weights come from {config.name}; leave out `model.checkpoint`")
    names, tokenizer = open_vocabulary(config.labels), _tokenizer(place, how)
    if len(tokenizer) < clip.config.text_config.vocab_size / 2:  # with no files, transformers makes an empty one
        raise UsageError(f"{config.name} lacks its tokenizer's files")
    wording = Wording(clip, tokenizer, names, torch.device("cpu"))
    return ZeroShot(clip, wording(wording.context)), {ORIGIN: (place, how, names)}


_wordings: WeakKeyDictionary[Any, Wording] = WeakKeyDictionary()


def wording_of(network: Any) -> Wording | None:
    """None unless it is a CLIP model. Loaded once for each."""
    if ORIGIN in network.net.pretrained_cfg and network not in _wordings:
        from transformers import CLIPModel

        place, how, names = network.net.pretrained_cfg[ORIGIN]
        clip = CLIPModel.from_pretrained(place, dtype=torch.float32, weights_only=True, **how)
        _wordings[network] = Wording(clip, _tokenizer(place, how), names, network.device)
    return _wordings.get(network)


def _tokenizer(place: Any, how: dict[str, Any]) -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(place, **how)
