"""Feeding tokens through caches.

One forward pass never reads the cache, so its logits say nothing about one. Scored tokens go
through in short steps, after a prompt.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from turboquant_hf import TurboQuantCache
from turboquant_hf.hf.call import Call
from turboquant_hf.hf.layer import PackedLayer
from turboquant_hf.hf.running import forward
from turboquant_hf.policy.queries import Observation
from turboquant_hf.storage.sequences import Sequences

# Every preset packs at a multiple of this, so steps meet the same packed tokens as single tokens do.
STEP = 8


class _Recorder(PackedLayer):
    """Keeps what a layer is given and shown during a prompt."""

    given: tuple[Tensor, ...] = ()
    seen: Observation | None = None

    def append(self, keys: Tensor, values: Tensor, peers: Any = ()) -> Call:
        self.given = (keys, values)
        return super().append(keys, values)

    def finish(self, seen: Observation, peers: Any = ()) -> None:
        self.seen, self.open_call = seen, None
        self.is_blind = bool(self.sequences and self.sequences.settings.is_blind)
        self.sequences = Sequences.like(self.new_settings(), *(x[:, :, :0] for x in self.given))
        self.sequences.length = seen.tokens


class Prompt:
    """A prompt that is computed once and then put into any number of caches.

    A first prompt attends to exact keys whatever the cache, so every cache would be given the same
    keys, values and queries. Models with other state than those run the prompt again each time.
    """

    def __init__(self, model: Any, tokens: Tensor) -> None:
        self.model, self.tokens = model, tokens
        cache = TurboQuantCache(model.config, "default")
        self.records: dict[int, _Recorder] = {}
        if all(type(layer) is PackedLayer for layer in cache.layers):
            for index, layer in enumerate(cache.layers):
                recorder = _Recorder(layer.model, layer.recipe, layer.sliding_window, None, False)
                self.records[index] = cache.layers[index] = recorder
            self._run(cache)

    @torch.no_grad()
    def _run(self, cache: Any) -> None:
        forward(self.model, self.tokens, cache, logits_to_keep=1)

    def fill(self, cache: Any) -> Any:
        if not self.records:
            self._run(cache)
        for index, record in self.records.items():
            if not record.seen:
                continue
            # The layer waits for queries only while these stand-ins live.
            _stand_ins = cache.update(*record.given, index)
            if isinstance(layer := cache.layers[index], PackedLayer) and layer.sequences:
                layer.sequences.learn(record.seen.queries is not None, record.is_blind)
                layer.finish(record.seen)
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
