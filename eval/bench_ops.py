"""Benchmarks of single operations, through the same calls that a model makes."""

import copy
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention as sdpa
from transformers import DynamicCache, LlamaConfig

from turboquant_hf import TurboQuant, TurboQuantCache, TurboQuantConfig
from turboquant_hf.eval.timing import Entry, operator
from turboquant_hf.policy.queries import Observation
from turboquant_hf.recipe import presets

Case = tuple[str, Callable[[], list[Entry]]]
# Copies are visited in turn until they add up to this, so that no one is timed out of a cache.
_WORKING_SET = 2**27
_MOST_COPIES = 32


@dataclass(frozen=True)
class Shape:
    tokens: int = 32768
    batch: int = 1
    width: int = 128
    group: int = 4
    queries: int = 1
    padded: bool = False
    heads: int = 8

    def __str__(self) -> str:
        extras = ", padded" * self.padded + f", {self.queries} queries" * (self.queries > 1)
        return f"{self.tokens} tokens, batch {self.batch}, width {self.width}, group {self.group}{extras}"

    def vectors(self, heads: int, tokens: int, device: torch.device) -> Tensor:
        return torch.randn(self.batch, heads, tokens, self.width, device=device, dtype=torch.bfloat16)

    def cache(self, recipe: str) -> TurboQuantCache:
        heads = self.heads * self.group
        sizes = {"num_attention_heads": heads, "num_key_value_heads": self.heads, "hidden_size": heads * self.width}
        return TurboQuantCache(LlamaConfig(num_hidden_layers=1, head_dim=self.width, **sizes), recipe)

    def mask(self, device: torch.device) -> Tensor | None:
        if not self.padded and self.queries == 1:
            return None
        mask = torch.ones(self.batch, 1, self.queries, self.tokens, dtype=torch.bool, device=device)
        for row in range(self.batch * self.padded):
            mask[row, ..., : row * self.tokens // (2 * self.batch)] = False
        return mask.tril(self.tokens - self.queries)


def _in_turn(
    name: str, role: str, call: Callable[..., object], make: Callable[[], Any], nbytes: int, queries: int = 1
) -> Entry:
    """Many queries are bound by arithmetic, and need fewer copies."""
    copies = [make() for _ in range(min(-(-_WORKING_SET // (nbytes * queries)), _MOST_COPIES))]
    return operator(name, role, [partial(call, *operands) for operands in copies], copies[0][0].device, nbytes)


def _packed(
    shape: Shape, recipe: str, keys: Tensor, values: Tensor, call: Callable[..., object], share: float = 1
) -> Entry:
    cache, past = shape.cache(recipe), shape.tokens - shape.queries
    cache.update(keys[:, :, :past], values[:, :, :past], 0)
    nbytes = int(cache.nbytes * share)
    return _in_turn(
        recipe,
        "ours",
        call,
        lambda: copy.deepcopy(cache).update(keys[:, :, past:], values[:, :, past:], 0),
        nbytes,
        shape.queries,
    )


def _attention(shape: Shape, recipes: list[str], device: torch.device) -> list[Entry]:
    keys, values = (shape.vectors(shape.heads, shape.tokens, device) for _ in range(2))
    query, mask = shape.vectors(shape.heads * shape.group, shape.queries, device), shape.mask(device)
    folded = query.view(shape.batch, shape.heads, -1, shape.width)
    folded_mask = mask if mask is None or shape.queries == 1 else mask.repeat(1, 1, shape.group, 1)
    grouped = partial(sdpa, query, attn_mask=mask, enable_gqa=True)
    forms: dict[str, Callable[..., object]] = {"SDPA, group folded": partial(sdpa, folded, attn_mask=folded_mask)}
    if shape.group > 1 and (mask is None or device.type == "cpu"):  # a GPU would copy K and V for each query head
        forms["SDPA, enable_gqa"] = grouped
    dense = [
        _in_turn(name, "baseline", form, lambda: (keys.clone(), values.clone()), 2 * keys.nbytes, shape.queries)
        for name, form in forms.items()
    ]
    if device.type == "cpu":  # where half floats can be the slower
        wide = partial(sdpa, folded.float(), attn_mask=folded_mask)
        make, nbytes = lambda: (keys.float(), values.float()), 4 * keys.nbytes
        dense.append(_in_turn("SDPA, float32", "baseline", wide, make, nbytes, shape.queries))
    return dense + [_packed(shape, recipe, keys, values, grouped) for recipe in recipes]


def _logits(shape: Shape, recipes: list[str], device: torch.device) -> list[Entry]:
    keys, query = (shape.vectors(shape.heads, shape.tokens, device), shape.vectors(shape.heads, shape.group, device))

    def dense(dtype: torch.dtype, role: str) -> Entry:
        name, typed = f"{str(dtype).removeprefix('torch.')} keys", query.to(dtype)
        return _in_turn(
            name, role, lambda k: typed @ k.mT, lambda: (keys.to(dtype, copy=True),), keys.numel() * dtype.itemsize
        )

    packed = [
        _packed(shape, recipe, keys, keys, lambda k, _: query @ k.transpose(2, 3), share=0.5) for recipe in recipes
    ]
    return [dense(torch.float32, "baseline"), dense(torch.bfloat16, "peer"), *packed]


def _encode(shape: Shape, recipes: list[str], device: torch.device) -> list[Entry]:
    """Everything that follows a prompt's attention: the fit, the allotment, the pins and the packing."""
    keys, queries = (shape.vectors(heads, shape.tokens, device) for heads in (shape.heads, shape.heads * shape.group))
    seen = Observation(shape.tokens, queries.unflatten(1, (shape.heads, -1)), shape.width**-0.5)

    def pack(recipe: str) -> Callable[[], object]:
        cache = shape.cache(recipe)
        stand_ins, layer = cache.update(keys, keys, 0), cache.layers[0]
        layer.sequences.learn(has_queries=True)
        return lambda: (stand_ins, layer.finish(seen))  # which would pack it sooner, if they were dropped

    return [Entry(recipe, partial(pack, recipe), nbytes=2 * keys.nbytes) for recipe in recipes]


def _storage(shape: Shape, operation: str, device: torch.device) -> list[Entry]:
    """A plain cache is saved as safetensors. Both files reach the disk, and both loads own their memory."""
    folder, keys, ours = TemporaryDirectory(), shape.vectors(shape.heads, shape.tokens, device), shape.cache("default")
    plain = DynamicCache(config=ours.model.config)
    for cache in (ours, plain):
        cache.update(keys, keys, 0)

    def path(name: str) -> Path:
        return Path(folder.name) / name

    def save_plain() -> None:
        save_file({"keys": plain.layers[0].keys, "values": plain.layers[0].values}, path("plain"))
        with path("plain").open("rb+") as file:
            os.fsync(file.fileno())

    calls: dict[str, list[Callable[[], object]]] = {
        "deepcopy": [partial(copy.deepcopy, plain), partial(copy.deepcopy, ours)],
        "save": [save_plain, lambda: ours.save(path("ours"))],
        "load": [
            lambda: [x.to(device, copy=True) for x in load_file(path("plain")).values()],
            lambda: TurboQuantCache.load(path("ours"), ours.model.config, device=device),
        ],
    }
    for save in calls["save"]:
        save()
    baseline, packed = calls[operation]
    return [Entry("DynamicCache", lambda: baseline, "baseline"), Entry("default", lambda: packed)]


def _vectors(count: int, operation: str, device: torch.device) -> list[Entry]:
    x, query = torch.randn(count, 128, device=device), torch.randn(128, device=device)
    entries = [
        Entry(
            "float32 product",
            lambda: lambda: x @ query,
            "baseline" if operation == "inner_product" else "peer",
            nbytes=x.nbytes,
        )
    ]
    for name, qjl in (("3 bits + QJL", True), ("3 bits", False)):
        quantizer = TurboQuant(TurboQuantConfig(128, 3, qjl))
        packed = quantizer.compress(x)
        if operation == "compress":
            entries.append(Entry(name, partial(partial, quantizer.compress, x), nbytes=x.nbytes))
        else:
            prepare = partial(partial, quantizer.inner_product, query, packed)
            entries.append(Entry(name, prepare, nbytes=packed.nbytes))
    return entries


def cases(suite: str, device: torch.device, quick: bool) -> Iterator[Case]:
    """One thing at a time is varied from a base shape."""
    base, main = Shape(batch=8 if device.type == "cuda" else 1), ["default", "quality", "compact", "extreme"]
    short = replace(base, tokens=4096)
    if suite == "vectors":
        for count in (1, 1_000_000):
            for operation in ("compress", "inner_product"):
                yield f"{operation}, {count:,} vectors", partial(_vectors, count, operation, device)
    elif suite == "encode":
        yield str(short), partial(_encode, short, main if quick else presets(), device)
    elif suite == "storage":
        for operation in ("deepcopy", "save", "load"):
            yield f"{operation}, {base}", partial(_storage, base, operation, device)
    elif suite == "logits":
        yield str(base), partial(_logits, base, main, device)
    elif suite == "attention":
        yield str(base), partial(_attention, base, main if quick else presets(), device)
        varied = [replace(base, tokens=tokens, batch=1) for tokens in (128, 1024, 4096, 131072)]
        varied += [replace(short, batch=batch) for batch in (8, 32)] + [replace(short, batch=8, padded=True)]
        varied += [replace(short, width=width) for width in (64, 96, 256)] + [
            replace(short, group=group) for group in (1, 8)
        ]
        varied += [replace(short, queries=queries) for queries in (5, 16, 512)]
        for shape in varied:
            yield str(shape), partial(_attention, shape, main[:1] if quick else presets(), device)
