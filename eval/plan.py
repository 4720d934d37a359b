"""`turboquant-hf plan`: what fits in some memory, from a model's config alone."""

from argparse import Namespace
from bisect import bisect_right
from collections.abc import Callable
from functools import partial

import torch
from tabulate import tabulate
from transformers import AutoConfig, AutoModelForCausalLM

from turboquant_hf import TurboQuantCache
from turboquant_hf.hf.estimating import Estimate, LayerShape, layer_shapes
from turboquant_hf.recipe import presets

_LONGEST, _GIB = 2**26, 2**30


def _plain(shapes: list[LayerShape], share: float, tokens: int) -> int:
    """With keys and values at that share of their size."""
    return sum(x._replace(token_bytes=int(x.token_bytes * share)).dense(tokens) for x in shapes)


def _generating(estimate: Estimate, tokens: int) -> int:
    return estimate.nbytes(0, tokens)


def main(args: Namespace) -> None:
    config, dtype = AutoConfig.from_pretrained(args.model), torch.bfloat16
    caches = {name: TurboQuantCache(config, name) for name in args.recipe or presets()}
    model = next(iter(caches.values())).model
    shapes, context = layer_shapes(model, dtype), model.fields.get("max_position_embeddings")
    with torch.device("meta"):
        weights = 0 if args.cache_only else dtype.itemsize * AutoModelForCausalLM.from_config(config).num_parameters()
    if (room := args.memory - weights) <= 0:
        raise ValueError(f"the weights alone take {weights / _GIB:.1f} GiB in bf16; --cache-only leaves them out")

    sizes: dict[str, Callable[[int], int]] = {"bf16": partial(_plain, shapes, 1), "fp8": partial(_plain, shapes, 0.5)}
    sizes |= {name: partial(_generating, Estimate(cache.layers, shapes)) for name, cache in caches.items()}
    tokens, rows = args.tokens or context or 32768, []
    for name, nbytes in sizes.items():
        longest = bisect_right(range(1, _LONGEST + 1), room // args.batch, key=nbytes)
        rows.append(
            (name, nbytes(tokens) // tokens, "any" if longest == _LONGEST else f"{longest:,}", room // nbytes(tokens))
        )
    print(f"{room / _GIB:.2f} GiB for the cache, after {weights / _GIB:.2f} GiB of weights. Activations need room too.")
    print(f"The model's own context is {context:,} tokens.\n" if context else "")
    headers = (
        "cache",
        f"bytes a token at {tokens:,}",
        f"longest context at batch {args.batch}",
        f"largest batch at {tokens:,}",
    )
    print(tabulate(rows, headers, intfmt=",", colalign=("left", "right", "right", "right")))
