"""Saved caches: one safetensors file, whose format docs/saved-caches.md defines."""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers.cache_utils import LinearAttentionLayer

from turboquant_hf.fitting import shared_basis
from turboquant_hf.hf.layer import PackedLayer
from turboquant_hf.hf.model import ModelFacts
from turboquant_hf.hf.report import held_tensors
from turboquant_hf.layout import PAGE, Layout
from turboquant_hf.pages import Pages, Split, Tokens, pages_for
from turboquant_hf.recipe import Recipe
from turboquant_hf.store import Store, bookkeeping

FORMAT = "turboquant_hf.cache"
VERSION = 1
_SIDES = ("keys", "values")
_NUMBERS = ("length", "latent", "blind", "refit_due")
_TALLIES = ("valid_packed", "fitted_on", "pin_scores")


def _describe_store(store: Store, tensors: dict[str, Tensor]) -> dict[str, Any]:
    facts: dict[str, Any] = {name: getattr(store, name) for name in _NUMBERS}
    facts["queries"] = [(logged.start, logged.stop, logged.step) for _, logged in store.queries.entries]
    facts["query_scale"] = store.queries.scale
    tensors |= {f"queries.{i}": sample for i, (sample, _) in enumerate(store.queries.entries)}
    tensors |= {name: getattr(store, name) for name in _TALLIES if store.packed_end}
    for name, side in zip(_SIDES, store.sides, strict=False):
        facts[name] = {"start": side.start}
        held = {"exact": side.exact[:, :, : side.slot(store.length)], "pins": side.pins}
        if pages := side.pages:
            facts[name] |= {"layout": asdict(pages.layout), "first": pages.first, "starts": pages.starts}
            held |= {
                "means": pages.means,
                "choices": pages.choices,
                "bases": pages.bases,
                "importance": pages.importance,
            }
            held["words"] = pages.words(Split(pages.first, pages.count, 0))
        tensors |= {f"{name}.{part}": tensor for part, tensor in held.items()}
    return facts


def _describe_layer(layer: Any, tensors: dict[str, Tensor]) -> dict[str, Any]:
    facts = {}
    if isinstance(layer, PackedLayer):
        layer.settle()
        facts = _describe_store(layer.store, tensors)
    elif type(layer) is not LinearAttentionLayer and any(x.dim() for x in held_tensors(vars(layer))):
        raise ValueError(f"cannot save this model's cache: the format has no place for a {type(layer).__name__}")
    if isinstance(layer, LinearAttentionLayer):
        for i in (i for i, used in layer.has_previous_state.items() if used):
            tensors[f"conv.{i}"] = layer.conv_states[i][..., -layer.conv_kernel_size[i] :]
        tensors |= {f"recurrent.{i}": state for i, state in layer.recurrent_states.items() if state is not None}
    return facts


def save(
    path: "str | os.PathLike[str]", layers: list[Any], model: ModelFacts, recipe: Recipe, max_cache_len: int | None
) -> None:
    header: dict[str, Any] = {"model": model.identity, "max_cache_len": max_cache_len, "layers": []}
    header["recipe"] = {**recipe.settings(), "name": recipe.name}
    tensors = {}
    for index, layer in enumerate(layers):
        own: dict[str, Tensor] = {}
        header["layers"].append(_describe_layer(layer, own))
        for name, tensor in own.items():
            tensors[f"layers.{index}.{name}"] = tensor.detach().to(
                "cpu", copy=True, memory_format=torch.contiguous_format
            )
    path = Path(path)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=f".{path.name}.") as folder:
        draft = Path(folder) / "draft"
        save_file(tensors, draft, {"format": FORMAT, "version": str(VERSION), "cache": json.dumps(header)})
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.replace(path)


class SavedCache:
    """An open file. Kernels read by address, so every shape is checked before it is believed."""

    def __init__(self, file: Any, header: dict[str, Any], device: torch.device) -> None:
        self.file, self.header, self.device, self.names = file, header, device, set(file.keys())
        overrides = {int(index): settings for index, settings in header["recipe"]["layers"].items()}
        self.recipe = Recipe(**{**header["recipe"], "layers": overrides})
        self.max_cache_len = header["max_cache_len"]

    def _tensor(self, name: str, dtype: torch.dtype | None = None, *shape: Any) -> Tensor:
        """Each entry of `shape` is a size, a tuple of sizes, or None for any."""
        tensor = self.file.get_tensor(name)
        allowed = [wanted if isinstance(wanted, tuple) else (wanted,) for wanted in shape]
        fits = not shape or all(
            None in sizes or size in sizes for size, sizes in zip(tensor.shape, allowed, strict=True)
        )
        if not fits or dtype not in (None, tensor.dtype):
            raise ValueError(f"{name} is {tensor.dtype} {list(tensor.shape)}, which its header contradicts")
        return tensor.to(self.device, copy=True)

    def _pages(self, prefix: str, facts: dict[str, Any], exact: Tensor, store: Store) -> Pages:
        layout = Layout(**{**facts["layout"], "bits": tuple(facts["layout"]["bits"])})
        first, end, starts = facts["first"], facts["start"], tuple(facts["starts"])
        batch, heads, _, width = exact.shape
        count, ordered = pages_for(end) - first, list(starts) == sorted(set(starts))
        if layout.width != width or len(layout.bits) * 16 != layout.padded or not ordered:
            raise ValueError(f"{prefix} has an impossible layout")
        if not 0 <= starts[0] <= first or starts[-1] >= pages_for(end) or count < 1:
            raise ValueError(f"{prefix} has impossible segments")
        words = self._tensor(f"{prefix}.words", torch.int16, count, batch, heads, layout.rows, PAGE)
        if store.reserve:
            words = torch.cat([words, words.new_zeros(pages_for(store.reserve) - count, *words.shape[1:])])
        fitted = layout.method == "fitted"
        means = self._tensor(
            f"{prefix}.means", torch.bfloat16, batch, heads, count if fitted else len(starts), layout.padded
        )
        bases = self._tensor(f"{prefix}.bases", torch.bfloat16, None, (1, heads), layout.columns, layout.padded)
        importance = self._tensor(f"{prefix}.importance", torch.float32, *bases.shape[:2], layout.padded)
        choices = self._tensor(f"{prefix}.choices", torch.int32, batch, len(starts))
        if choices.min() < 0 or choices.max() >= len(bases):
            raise ValueError(f"{prefix} chooses a basis that it lacks")
        if not fitted and torch.equal(bases, (plain := shared_basis(layout, store.recipe.seed, self.device))[0]):
            bases, importance = plain
        slabs = tuple(page.clone() for page in words.split(1)) if store.sliding_window else (words,)
        return Pages(layout, slabs, first, end, starts, means, choices, bases, importance)

    def _restore_store(self, prefix: str, facts: dict[str, Any], store: Store) -> None:
        for name in _NUMBERS:
            setattr(store, name, facts[name])
        for name in (name for name in _SIDES if store.length):
            start, is_packed = facts[name]["start"], "layout" in facts[name]
            pins = self._tensor(f"{prefix}.{name}.pins", torch.int32, None, None, store.recipe.pinned * is_packed)
            exact = self._tensor(
                f"{prefix}.{name}.exact", None, *pins.shape[:2], pins.shape[2] + store.length - start, None
            )
            if start > store.length or (pins >= start).any():
                raise ValueError(f"{prefix}.{name} has impossible positions")
            pages = self._pages(f"{prefix}.{name}", facts[name], exact, store) if is_packed else None
            store.sides += (Tokens(exact, pins, start, pages),)
        if (
            len(
                {
                    (side.pins.shape, side.start, side.pages.first, side.pages.starts)
                    for side in store.sides
                    if side.pages
                }
            )
            > 1
        ):
            raise ValueError(f"the keys and values of {prefix} disagree")
        for name in (name for name in _TALLIES if store.packed_end):
            setattr(store, name, self._tensor(f"{prefix}.{name}"))
        store.queries.scale = facts["query_scale"]
        store.queries.entries = [
            (self._tensor(f"{prefix}.queries.{i}"), range(*span)) for i, span in enumerate(facts["queries"])
        ]

    def restore(self, layers: list[Any]) -> None:
        length = max(facts.get("length", 0) for facts in self.header["layers"])
        # Versions of transformers differ in whether layers that store nothing are listed.
        for index, (layer, facts) in enumerate(zip(layers, self.header["layers"], strict=False)):
            prefix = f"layers.{index}"
            if isinstance(layer, PackedLayer):
                self._restore_store(prefix, facts, layer.store)
                layer.counter.fill_(layer.store.length)
            if isinstance(layer, LinearAttentionLayer):
                for i in range(layer.number_of_states):
                    if f"{prefix}.conv.{i}" in self.names:
                        layer.update_conv_state(self._tensor(f"{prefix}.conv.{i}"), i)
                    if f"{prefix}.recurrent.{i}" in self.names:
                        layer.update_recurrent_state(self._tensor(f"{prefix}.recurrent.{i}"), i)
                if hasattr(layer, "cumulative_length_linear"):  # not in transformers 5.17
                    layer.cumulative_length_linear.fill_(length)


@contextmanager
def opened(path: "str | os.PathLike[str]", model: ModelFacts, device: torch.device) -> Iterator[SavedCache]:
    """Open a saved cache for `model`. Whatever goes wrong inside the block is reported with the path."""
    try:
        with safe_open(path, "pt") as file, bookkeeping(device):
            metadata = file.metadata() or {}
            if metadata.get("format") != FORMAT:
                raise ValueError("it is not a saved TurboQuantCache")
            if int(metadata["version"]) > VERSION:
                raise ValueError(
                    f"its format version {metadata['version']} is newer than {VERSION}; upgrade turboquant_hf"
                )
            header = json.loads(metadata["cache"])
            for name, ours in model.identity.items():
                theirs = header["model"].get(name)
                if None not in (ours, theirs) and ours != theirs:
                    raise ValueError(
                        f"it is another model's cache: its {name} is {theirs!r}, and this model's is {ours!r}"
                    )
            yield SavedCache(file, header, device)
    except (SafetensorError, KeyError, IndexError) as error:
        raise ValueError(f"cannot load {path}: it is truncated or damaged ({error})") from None
    except ValueError as error:
        raise ValueError(f"cannot load {path}: {error}") from None
