"""Continuous batching with transformers' paged cache and with ours, each as full as the same memory allows."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers import ContinuousBatchingConfig, GenerationConfig

from turboquant_hf import disable, enable
from turboquant_hf.eval.bench_models import random_model, shape_for
from turboquant_hf.eval.runs import Row

_PAGE, _BATCH_TOKENS, _TIMED_STEPS = 256, 2048, 24


def _serve(model: Any, length: int, blocks: int) -> Row:
    """Only the steps that every request takes are timed, so no prompt is among them."""
    sizes = {"num_blocks": blocks, "page_size": _PAGE, "max_batch_tokens": _BATCH_TOKENS, "safety_margin": 0.0}
    configs = {
        "generation_config": GenerationConfig(do_sample=False, eos_token_id=-1),
        "continuous_batching_config": ContinuousBatchingConfig(**sizes),
    }
    with model.continuous_batching_context_manager(**configs) as manager:
        memory = getattr(manager.batch_processor.cache, "memory", None)
        count = memory.capacity // memory.bytes_for(length) if memory else blocks // -(-length // _PAGE)
        # The first request goes on decoding while the others' prompts are read.
        new = count * (length // _BATCH_TOKENS + 1) + _TIMED_STEPS
        prompts = torch.randint(model.config.vocab_size, (count, length - new)).tolist()
        manager.add_requests(prompts, new, record_timestamps=True)
        outputs = [manager.get_result() for _ in prompts]
    if errors := [output.error for output in outputs if output.error]:
        raise ValueError(f"continuous batching failed: {errors[0]}")
    start, stop = max(x.timestamps[0] for x in outputs), min(x.timestamps[-1] for x in outputs)
    steps = [torch.tensor([t for t in x.timestamps if start < t <= stop], dtype=torch.float64).diff() for x in outputs]
    step = float(torch.cat(steps).median())
    first = min(x.timestamps[0] - x.created_time for x in outputs)
    return {"requests": count, "ms": 1e3 * step, "tokens_per_s": count / step, "first_token_s": first}


def _compare(device: torch.device, length: int, requests: int) -> list[Row]:
    model, blocks = random_model(shape_for(device), device), requests * -(-length // _PAGE)
    rows = [{"contender": "transformers' paged cache", **_serve(model, length, blocks)}]
    enable(model)
    try:
        row = _serve(model, length, blocks)
    finally:
        disable(model)  # other suites share it
    return [*rows, {"contender": "default", **row, "speedup": row["tokens_per_s"] / rows[0]["tokens_per_s"]}]


def case(device: torch.device, quick: bool) -> tuple[str, Callable[[], list[Row]]]:
    length, requests = (2000, 2) if quick else (8000, 2)
    return f"{length} tokens, memory for {requests} plain", partial(_compare, device, length, requests)
