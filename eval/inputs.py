"""Models and caches by name. Whatever can be wrong with one is found before any long work."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, DynamicCache, QuantizedCache, cache_utils

from turboquant_hf import Recipe, TurboQuantCache
from turboquant_hf.hf.report import storage_bytes
from turboquant_hf.recipe import presets

# What a CPU needs to multiply in 16 bits. Without it, torch emulates them, many times slower than float32.
_CPU_FEATURES = {"bfloat16": ("avx512_bf16", "amx_bf16", "bf16"), "float16": ("amx_fp16",)}
# name: (the package it needs, QuantizedCache's arguments). The axes are those that measured best.
BASELINES: dict[str, tuple[str | None, dict[str, Any]]] = {
    "fp8": (None, {"backend": "fp8"}),
    "quanto-4": ("optimum.quanto", {"backend": "quanto", "nbits": 4, "axis_key": 0, "axis_value": 0}),
    "quanto-2": ("optimum.quanto", {"backend": "quanto", "nbits": 2, "axis_key": 0, "axis_value": 0}),
    "hqq-4": ("hqq", {"backend": "hqq", "nbits": 4, "axis_key": 1, "axis_value": 1}),
    "hqq-3": ("hqq", {"backend": "hqq", "nbits": 3, "axis_key": 1, "axis_value": 1}),
}


@dataclass(frozen=True)
class Contender:
    """A named way to make a cache. `settings` is everything that its results depend on."""

    name: str
    settings: dict[str, Any]
    make: Callable[[], Any]


class _MatrixHQQLayer(cache_utils.HQQQuantizedLayer):
    """HQQ unpacks 3 bits on axis 1 only from matrices. The groups are the same either way."""

    def _quantize(self, tensor: Tensor, axis: int) -> Any:
        return super()._quantize(tensor.flatten(0, -2), axis), tensor.shape

    def _dequantize(self, quantized: Any) -> Tensor:
        return super()._dequantize(quantized[0]).view(quantized[1])


def _baseline(config: Any, settings: dict[str, Any]) -> Any:
    cache = QuantizedCache(config=config, **settings)
    if settings["backend"] == "hqq":
        cache.layers = [_MatrixHQQLayer(layer.nbits, layer.axis_key, layer.axis_value) for layer in cache.layers]
    return cache


def contender(name: str, config: Any, aligned: bool = False) -> Contender:
    """`exact`, a baseline, `auto` (a cache with no recipe given), a preset or a recipe file.

    quanto does far better on keys with groups along the tokens, but can form those only if it is
    `aligned`: always given a multiple of 64 tokens to quantize.
    """
    if name.lower() == "exact":
        return Contender("exact", {}, lambda: DynamicCache(config=config))
    if name.lower() in BASELINES:
        package, settings = BASELINES[name.lower()]
        if package and not (find_spec(package.split(".")[0]) and find_spec(package)):
            raise ValueError(f"baseline {name} needs {package}: install this package with its [baselines] extra")
        if package is None and not hasattr(cache_utils, "Fp8QuantizedLayer"):
            raise ValueError("this version of transformers has no fp8 cache: upgrade transformers")
        if aligned and settings["backend"] == "quanto":
            settings = {**settings, "axis_key": -1}
        made = Contender(name.lower(), settings, lambda: _baseline(config, settings))
    elif name == "auto" or os.path.isfile(os.path.expanduser(name)) or Recipe.is_shipped(name):
        recipe = TurboQuantCache(config, None if name == "auto" else name).recipe
        made = Contender(name, recipe.settings(), lambda: TurboQuantCache(config, recipe))
    else:
        known = ", ".join([*presets(), "auto", "exact", *BASELINES])
        raise ValueError(f"unknown cache {name!r}: give a recipe file that exists, or one of {known}")
    made.make()
    return made


def contenders(names: list[str] | None, config: Any, aligned: bool = False) -> list[Contender]:
    """The exact cache, then each of those named, once."""
    return list(
        {
            entry.name: entry
            for entry in (contender(name, config, aligned) for name in ["exact", *(names or ["auto"])])
        }.values()
    )


def cache_bytes(cache: Any) -> int:
    """Every byte that any kind of cache holds."""
    seen: set[tuple[Any, int]] = set()
    return sum(storage_bytes(layer, seen) for layer in cache.layers)


def packed_share(cache: Any) -> float:
    """The share of the tokens held that are quantized."""
    if isinstance(cache, TurboQuantCache):
        rows = cache.layer_reports()
        return sum(row.packed for row in rows) / max(sum(row.packed + row.exact for row in rows), 1)
    if isinstance(cache, QuantizedCache):
        recent = cache.layers[0].keys
        return 1 - (recent.shape[2] if recent.dim() == 4 else 0) / cache.get_seq_length()
    return 0.0


def open_model(name: str, tokens: int) -> tuple[Any, Any]:
    """The config and tokenizer of a model that can take `tokens` tokens."""
    try:
        config, tokenizer = AutoConfig.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        cause = str(error).splitlines()[0]
        raise ValueError(f"cannot open model {name!r} ({cause}): give a hub name or a model's folder") from None
    limit = getattr(config.get_text_config(decoder=True), "max_position_embeddings", None)
    if limit and tokens > limit:
        raise ValueError(f"a context of {tokens} tokens is beyond this model's {limit}: choose {limit} or fewer")
    return config, tokenizer


def choose_dtype(name: str, config: Any, device: "str | torch.device") -> str:
    """`fast` becomes the checkpoint's dtype if the device has instructions for it, and otherwise float32."""
    if name != "fast":
        return name
    stored, kind = str(config.dtype or torch.float32).removeprefix("torch."), torch.device(device).type
    if kind == "cpu":
        native = any(map(torch.cpu.get_capabilities().get, _CPU_FEATURES.get(stored, ())))
    else:
        native = (kind, stored) != ("cuda", "bfloat16") or torch.cuda.is_bf16_supported(including_emulation=False)
    return stored if native else "float32"


def load_model(name: str, config: Any, dtype: str, device: "str | torch.device", attention: str | None = None) -> Any:
    """The model. `config` is told its attention implementation, for the caches that are made from it."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, attn_implementation=attention).to(device).eval()
    config._attn_implementation = model.config._attn_implementation
    return model


def token_windows(tokenizer: Any, text: str, context: int, count: int) -> Tensor:
    """[count, context]: the text's first windows, each starting as the tokenizer starts a text."""
    start = [token for token in tokenizer("").input_ids if token == tokenizer.bos_token_id]
    size = context - len(start)
    # No token is longer than this many characters on average, so a large corpus is not tokenized whole.
    tokens = tokenizer(text[: 32 * size * count], add_special_tokens=False, verbose=False).input_ids
    if len(tokens) < size:
        raise ValueError(
            f"the text has {len(tokens)} tokens, fewer than the context of {context}: "
            "use a longer text or a shorter --context"
        )
    if len(tokens) < size * count:
        raise ValueError(
            f"the text has {len(tokens)} tokens, enough for {len(tokens) // size} of the {count} windows: "
            "use a longer text or fewer --windows"
        )
    return torch.tensor([start + tokens[i * size : (i + 1) * size] for i in range(count)])
