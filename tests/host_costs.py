"""Decode from a 16-token prompt on the Triton path, through a driver that does nothing, and print what the host did."""

import json
import sys

import torch
from helpers import attend, rows, segments, tiny_config

from turboquant_hf import Recipe, TurboQuantCache
from turboquant_hf.eval.null_cuda import NullDriver, Operations
from turboquant_hf.kernels import cpu, gpu

LAYERS, PROMPT, STEPS = 32, 16, 2300


@torch.no_grad()
def costs(max_cache_len=None, is_masked=False, is_tuned=False):
    (driver := NullDriver()).activate()
    recipe = Recipe(layers={i: {"key_bits": 4, "value_bits": 2} for i in range(0, LAYERS, 3) if is_tuned})
    cache = TurboQuantCache(tiny_config(num_hidden_layers=LAYERS), recipe, max_cache_len=max_cache_len)
    torch.manual_seed(0)
    vectors, queries = torch.randn(2, 2, PROMPT + STEPS, 32), torch.randn(2, 4, PROMPT + STEPS, 32)
    append, encode = gpu.append, gpu.encode

    def step(start, stop, moves_tokens=True):
        # The packer's decisions need real tokens and pages, which no kernel here would write.
        gpu.append = (lambda *args: append(*args) or cpu.append(*args)) if moves_tokens else append
        gpu.encode = (lambda *args: encode(*args).copy_(cpu.encode(*args))) if moves_tokens else encode
        new, query = vectors[:, :, start:stop], queries[:, :, start:stop]
        mask = (
            torch.ones(2, 1, stop - start, max_cache_len or stop, dtype=torch.bool).tril(start) if is_masked else None
        )
        return lambda: [attend(cache, new, new, query, mask, layer) for layer in range(LAYERS)] and cache.crop(0)

    def counted(run):
        before = driver.launches
        with Operations() as operations:
            run()
        return {
            "launches": driver.launches - before,
            "operations": operations.launches.total(),
            "syncs": operations.syncs,
        }

    step(0, PROMPT)()
    cache.activate_past_recording()
    step(PROMPT, PROMPT + 1)()
    kernels, found = driver.kernels, {}
    for length in range(PROMPT + 1, PROMPT + STEPS - 2):
        step(length, length + 1)()
        if length + 1 == 17 * 128 + 56:
            found["packing step"] = counted(step(length + 1, length + 2, moves_tokens=False))
            found["plain step"] = counted(step(length + 2, length + 3, moves_tokens=False))
            for layer in cache.layers:
                layer.sequences.device_lengths.fill_(layer.length)
    return found | {"kernels after the first step": driver.kernels - kernels, "segments": len(segments(rows(cache)[0]))}


if __name__ == "__main__":
    print(json.dumps(costs(**json.loads(sys.argv[1]))))
