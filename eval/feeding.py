"""Feeding tokens through caches.

One forward pass never reads the cache, so its logits say nothing about one. Scored tokens go
through in short steps, after a prompt.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from turboquant_hf import Recipe, TurboQuantCache
from turboquant_hf.hf.calls import forward
from turboquant_hf.hf.layer import PackedLayer
from turboquant_hf.store import Store

# Every preset packs at a multiple of this, so steps meet the same packed tokens as single tokens do.
STEP = 8


@dataclass
class _Recorder(Store):
    """Keeps what a layer is shown during a prompt, in place of packing it."""

    shown: tuple[Tensor | None, Tensor | None] = (None, None)

    def wants_queries(self, tokens: int, group: int) -> bool:
        return True

    def settle(self, query: Tensor | None = None, visible: Callable[[], Tensor] | None = None) -> None:
        self.shown = (query, visible() if visible else None)

    def evict(self) -> None:
        pass


class Prompt:
    """A prompt that is computed once and then put into any number of caches.

    A first prompt attends to exact keys whatever the cache, so every cache would be given the same
    keys, values and queries. Models with other state than those run the prompt again each time.
    """

    def __init__(self, model: Any, tokens: Tensor) -> None:
        self.model, self.tokens = model, tokens
        cache = TurboQuantCache(model.config, Recipe(key_bits="exact", value_bits="exact"))
        self.records: dict[int, _Recorder] = {}
        if all(type(layer) is PackedLayer for layer in cache.layers):
            for index, layer in enumerate(cache.layers):
                self.records[index] = layer.store = _Recorder(layer.recipe, layer.sliding_window)
            self._run(cache)

    @torch.no_grad()
    def _run(self, cache: Any) -> None:
        forward(self.model, self.tokens, cache, logits_to_keep=1)

    def fill(self, cache: Any) -> Any:
        if not self.records:
            self._run(cache)
        for index, record in self.records.items():
            if not record.sides:
                continue
            # The layer waits for queries only while these stand-ins live.
            _stand_ins = cache.update(*(side.window(0, record.length) for side in record.sides), index)
            if isinstance(layer := cache.layers[index], PackedLayer):
                query, valid = record.shown
                layer.store.queries.scale, layer.store.blind = record.queries.scale, record.blind
                layer.settle(query, None if valid is None else valid.clone)
        return cache


@torch.no_grad()
def stepped_logits(model: Any, tokens: Tensor, cache: Any, step: int = STEP) -> Iterator[Tensor]:
    """Logits [batch, step, vocabulary] for each step of `tokens`, fed after whatever the cache holds."""
    for part in tokens.split(step, 1):
        yield forward(model, part, cache)


def divergence(exact: Tensor, other: Tensor) -> Tensor:
    """KL(exact || other) in nats, from log-probabilities over the last axis."""
    return (exact.exp() * (exact - other)).where(exact > -torch.inf, 0).sum(-1).clamp_min(0)


def score_window(
    model: Any, window: Tensor, caches: dict[str, Any], prefill: int, step: int
) -> dict[str, dict[str, list[float]]]:
    """Each cache's `nll`, `kl` and `agrees` for the tokens of `window` that follow position `prefill`.

    The caches run in step with the first, which is the exact one, and no logits are kept.
    """
    window = window[None].to(model.device)
    prompt = Prompt(model, window[:, :prefill])
    streams = [stepped_logits(model, window[:, prefill:-1], prompt.fill(cache), step) for cache in caches.values()]
    del prompt
    scores: dict[str, dict[str, list[float]]] = {name: {"nll": [], "kl": [], "agrees": []} for name in caches}
    for targets, *logits in zip(window[0, prefill + 1 :].split(step), *streams, strict=True):
        predictions = [x[0].float().log_softmax(-1) for x in logits]
        for score, prediction in zip(scores.values(), predictions, strict=True):
            score["nll"] += (-prediction.gather(1, targets[:, None])[:, 0]).tolist()
            score["kl"] += divergence(predictions[0], prediction).tolist()
            score["agrees"] += (prediction.argmax(-1) == predictions[0].argmax(-1)).int().tolist()
    return scores
