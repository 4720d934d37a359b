"""What a layer's decode step costs the host on the Triton path. At small batch, a GPU waits for nothing else."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa
from transformers import DynamicCache, LlamaConfig

from turboquant_hf import TurboQuantCache
from turboquant_hf.eval import timing
from turboquant_hf.eval.null_cuda import NullDriver
from turboquant_hf.eval.runs import Row
from turboquant_hf.kernels.backend import VARIABLE

_CONFIG = LlamaConfig(num_hidden_layers=1, num_attention_heads=4, num_key_value_heads=1, head_dim=16, hidden_size=64)
# After this prompt and the few tokens that open its window, so many steps need no upkeep.
# The baseline's tensors stay too small for arithmetic to count.
_PROMPT, _OPENING, _STEPS, _TINY_STEPS = 1080, 9, 112, 8


def _steps(make: Callable[[], Any], prompt: int, steps: int, copies: int, device: torch.device) -> Callable[[], object]:
    past, token, query = (
        torch.randn(1, heads, count, 16, device=device) for heads, count in ((1, prompt), (1, 1), (4, 1))
    )
    caches = [make() for _ in range(copies)]
    for cache in caches:
        cache.update(past, past, 0)
        if prompt > _OPENING:
            cache.update(past[:, :, :_OPENING], past[:, :, :_OPENING], 0)

    def run() -> None:
        for cache in caches:
            for _ in range(steps):
                keys, values = cache.update(token, token, 0)
                sdpa(query, keys, values, enable_gqa=True)

    return run


@torch.no_grad()
def host_times(device: torch.device) -> list[Row]:
    """For a fresh process. With no GPU, Triton launches into a driver that does nothing."""
    if device.type != "cuda":
        os.environ.pop("TRITON_INTERPRET", None)
        os.environ[VARIABLE] = "triton"
        torch.set_num_threads(1)
        (_driver := NullDriver()).activate()
    tiny = partial(_steps, partial(DynamicCache, config=_CONFIG), 1, _TINY_STEPS, _STEPS // _TINY_STEPS, device)
    entries = [timing.Entry("DynamicCache + SDPA", tiny, "baseline", _STEPS)]
    for name, room in (("default", None), ("default, max_cache_len", 2048)):
        make = partial(TurboQuantCache, _CONFIG, "default", max_cache_len=room)
        entries.append(timing.Entry(name, partial(_steps, make, _PROMPT, _STEPS, 1, device), units=_STEPS))
    return timing.compare(entries, device, rounds=31)
