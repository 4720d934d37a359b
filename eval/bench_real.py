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
from turboquant_hf.eval.timing import Entry, operator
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
        self.layers: list[tuple[list[Tensor], Tensor, float]] = [
            ([x.bfloat16().contiguous() for x in record.given], seen.queries.bfloat16(), seen.scale)
            for record in records
            if (seen := record.seen) and seen.queries is not None and not record.is_sliding
        ]
        if not self.layers or len(self.layers) < len(records):
            raise ValueError(f"{name} has layers other than full attention under SDPA: choose another --model")

    def filled(self, recipe: Recipe) -> TurboQuantCache:
        """With all that precedes the first step."""
        cache, past = TurboQuantCache(self.config, recipe), slice(-_STEPS[0])
        for index, ((keys, values), queries, scale) in enumerate(self.layers):
            _stand_ins, layer = cache.update(keys[:, :, past], values[:, :, past], index), cache.layers[index]
            layer.sequences.learn(has_queries=True)
            layer.finish(Observation(layer.length, queries[:, :, :, past], scale))
        return cache

    def packed_steps(self, recipe: Recipe) -> tuple[list[Any], list[TurboQuantCache]]:
        calls, filled = [], self.filled(recipe)
        caches = [copy.deepcopy(filled) for _ in _STEPS]
        for back, cache in zip(_STEPS, caches, strict=True):
            for index, ((keys, values), queries, scale) in enumerate(self.layers):
                if back < _STEPS[0]:
                    cache.update(keys[:, :, -_STEPS[0] : -back], values[:, :, -_STEPS[0] : -back], index)
                keys, values = cache.update(keys[:, :, -back, None], values[:, :, -back, None], index)
                query = queries[:, :, :, -back].flatten(1, 2)[:, :, None].contiguous()
                calls.append(partial(sdpa, query, keys, values, scale=scale, enable_gqa=True))
        return calls, caches

    def dense_steps(self) -> Iterator[Any]:
        """With each query group folded, as is fastest."""
        for back in _STEPS:
            for pair, queries, scale in self.layers:
                keys, values = (x[:, :, : x.shape[2] - back + 1] for x in pair)
                yield partial(sdpa, queries[:, :, :, -back].contiguous(), keys, values, scale=scale)


def _attention(recording: Any, preset: str, device: torch.device) -> list[Entry]:
    """The speedup is over the same preset with nothing skipped."""
    recorded, recipe = recording(), Recipe.load(preset)
    calls, caches = recorded.packed_steps(recipe)
    for call in calls:
        call()
    shares = [row.skipped for cache in caches for row in cache.layer_reports()]
    unskipped = recorded.packed_steps(replace(recipe, skip=0))[0]
    return [
        operator("SDPA, group folded", "peer", [*recorded.dense_steps()], device),
        operator(f"{preset}, skip: 0", "baseline", unskipped, device),
        operator(f"{preset}, {sum(shares) / len(shares):.0%} skipped", "ours", calls, device),
    ]


def cases(name: str, text: Path | None, device: torch.device, quick: bool) -> Iterator[Case]:
    recording = lru_cache(partial(Recording, name, text, device))
    for preset in ("default", "compact", "extreme")[: 1 if quick else 3]:
        yield f"{name}, {preset}", partial(_attention, recording, preset, device)
