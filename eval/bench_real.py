"""Attention over a real model's keys, values and queries. Only there can pages be skipped."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention as sdpa

from turboquant_hf import Recipe, TurboQuantCache
from turboquant_hf.eval import inputs
from turboquant_hf.eval.bench_ops import Case
from turboquant_hf.eval.feeding import Prompt
from turboquant_hf.eval.texts import read_text
from turboquant_hf.eval.timing import Entry
from turboquant_hf.policy.queries import Observation

_LONGEST = 32768
# Steps are timed at these distances from the end, each over what precedes it.
_STEPS = (49, 33, 17, 1)


class Recording:
    """What each layer is given over a model's whole context, in bf16. The text defaults to Python's own manual."""

    def __init__(self, name: str, text: Path | None, device: torch.device) -> None:
        self.config, tokenizer = inputs.open_model(name, 1)
        context = min(getattr(self.config.get_text_config(decoder=True), "max_position_embeddings", _LONGEST), _LONGEST)
        prose = read_text(text, "", "", "text") if text else "\n".join(topics.values())
        model = inputs.load_model(name, self.config, inputs.choose_dtype("fast", self.config, device), device, "sdpa")
        records = Prompt(model, inputs.token_windows(tokenizer, prose, context, 1).to(device)).records.values()
        self.layers = [
            (*(x.bfloat16() for x in (*record.given, seen.queries)), seen.scale)
            for record in records
            if (seen := record.seen) and seen.queries is not None and not record.is_sliding
        ]
        if not self.layers or len(self.layers) < len(records):
            raise ValueError(f"{name} has layers other than full attention under SDPA: choose another --model")

    def filled(self, recipe: Recipe) -> TurboQuantCache:
        """With all that precedes the first step."""
        cache, past = TurboQuantCache(self.config, recipe), slice(-_STEPS[0])
        for index, (keys, values, queries, scale) in enumerate(self.layers):
            _stand_ins, layer = cache.update(keys[:, :, past], values[:, :, past], index), cache.layers[index]
            layer.sequences.learn(has_queries=True)
            layer.finish(Observation(layer.length, queries[:, :, :, past], scale))
        return cache

    def packed_steps(self, recipe: Recipe) -> tuple[list[Any], list[TurboQuantCache]]:
        calls, filled = [], self.filled(recipe)
        caches = [copy.deepcopy(filled) for _ in _STEPS]
        for back, cache in zip(_STEPS, caches, strict=True):
            for index, (*pair, queries, scale) in enumerate(self.layers):
                if back < _STEPS[0]:
                    cache.update(*(x[:, :, -_STEPS[0] : -back] for x in pair), index)
                stand_ins = cache.update(*(x[:, :, -back, None] for x in pair), index)
                query = queries[:, :, :, -back].flatten(1, 2)[:, :, None].contiguous()
                calls.append(partial(sdpa, query, *stand_ins, scale=scale, enable_gqa=True))
        return calls, caches

    def dense_steps(self) -> Iterator[Any]:
        """With each query group folded, as is fastest."""
        layers = [([x.contiguous() for x in pair], queries, scale) for *pair, queries, scale in self.layers]
        for back in _STEPS:
            for pair, queries, scale in layers:
                held = (x[:, :, : x.shape[2] - back + 1] for x in pair)
                yield partial(sdpa, queries[:, :, :, -back].contiguous(), *held, scale=scale)


def _entry(name: str, role: str, calls: list[Any]) -> Entry:
    def run() -> list[Tensor]:
        return [call() for call in calls]

    return Entry(name, lambda: run, role, len(calls))


def _attention(recording: Any, preset: str) -> list[Entry]:
    """The speedup is over the same preset with nothing skipped."""
    recorded, recipe = recording(), Recipe.load(preset)
    calls, caches = recorded.packed_steps(recipe)
    for call in calls:
        call()
    shares = [row.skipped for cache in caches for row in cache.layer_reports()]
    return [
        _entry("SDPA, group folded", "peer", [*recorded.dense_steps()]),
        _entry(f"{preset}, skip: 0", "baseline", recorded.packed_steps(replace(recipe, skip=0))[0]),
        _entry(f"{preset}, {sum(shares) / len(shares):.0%} skipped", "ours", calls),
    ]


def cases(name: str, text: Path | None, device: torch.device, quick: bool) -> Iterator[Case]:
    recording = lru_cache(partial(Recording, name, text, device))
    for preset in ("default", "compact", "extreme")[: 1 if quick else 3]:
        yield f"{name}, {preset}", partial(_attention, recording, preset)
