"""Filling a cache's layers from a saved file.

Kernels read by address, so no shape, dtype or index is believed until the header and the config bear it out.
Every allocation is a copy of bytes that the file really has.
"""

import warnings
from dataclasses import replace
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import LinearAttentionLayer

from turboquant_hf.fitting import shared_basis
from turboquant_hf.hf.header import NUMBERS, SIDES, AttentionLayer, ExactSide, Header, Layer, PackedSide, State
from turboquant_hf.hf.layer import PackedLayer
from turboquant_hf.hf.model import ModelFacts
from turboquant_hf.layout import MOST_HEAD_WIDTH, PAGE
from turboquant_hf.pages import Pages, Tokens, pages_for
from turboquant_hf.pinning import MOST_PINS
from turboquant_hf.queries import QueryLog
from turboquant_hf.store import Store

_FLOATS = ("float16", "bfloat16", "float32", "float64")
# Bounded, since a tensor with no elements can claim any size for its other axes.
_ANY, _SOME = range(2**20), range(1, 2**20)
# A model makes its masks `max_cache_len` wide. A file may ask for this much, or for the model's whole context.
_LONGEST_RESERVE = 2**20

Size = int | tuple[int, ...] | range  # or a choice of sizes


def dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _require(condition: Any, fault: str) -> None:
    if not condition:
        raise ValueError(f"it is damaged: {fault}")


class SavedCache:
    """An open file, whose header has passed the schema."""

    def __init__(self, file: Any, header: Header, model: ModelFacts, device: torch.device) -> None:
        self.file, self.header, self.model, self.device = file, header, model, device
        self.unread = set(file.keys())
        self.recipe, asked = header.recipe, header.max_cache_len
        text = (entry for index, entry in enumerate(header.layers) if index not in model.cross_layers)
        self.length = max((entry.length for entry in text if isinstance(entry, AttentionLayer)), default=0)
        _require(not asked or self.length <= asked, f"a length of {self.length} is past its max_cache_len of {asked}")
        longest = max(_LONGEST_RESERVE, model.fields.get("max_position_embeddings") or 0)
        self.max_cache_len = asked if asked and asked <= longest else None

    def restore(self, layers: list[Any]) -> None:
        # Versions of transformers differ in whether layers that store nothing are listed.
        pairs = [(layer, entry or Layer()) for layer, entry in zip_longest(layers, self.header.layers)]
        for index, (layer, entry) in enumerate(pairs):
            if not isinstance(entry, AttentionLayer):
                _require(not isinstance(layer, PackedLayer), f"attention layer {index} is missing from its header")
            elif isinstance(layer, PackedLayer):
                self._restore_attention(f"layers.{index}", entry, layer)
            else:
                _require(not entry.length, f"it has tokens for layer {index}, where this model keeps none")
        rows = {len(side.exact) for layer in layers if isinstance(layer, PackedLayer) for side in layer.store.sides}
        for index, (layer, entry) in enumerate(pairs):
            if isinstance(layer, LinearAttentionLayer):
                self._restore_states(f"layers.{index}", entry.states, layer, tuple(rows) or _SOME)
        _require(not self.unread, f"its header has no place for the tensor {min(self.unread, default='')!r}")
        if self.max_cache_len != self.header.max_cache_len:
            warnings.warn(
                f"the saved max_cache_len={self.header.max_cache_len} is past the model's context, "
                "and too long to honour: the loaded cache grows as it fills",
                stacklevel=3,
            )

    def _shape(self, name: str) -> list[int]:
        _require(name in self.unread, f"the tensor {name} is missing")
        return self.file.get_slice(name).get_shape()

    def _tensor(self, name: str, dtypes: str | tuple[str, ...], *sizes: Size) -> Tensor:
        shape, choices = self._shape(name), [(size,) if isinstance(size, int) else size for size in sizes]
        fits = len(shape) == len(choices) and all(size in own for size, own in zip(shape, choices, strict=True))
        wanted = ", ".join("n" if isinstance(own, range) else " or ".join(map(str, own)) for own in choices)
        _require(fits, f"{name} has shape {shape}, which contradicts the [{wanted}] that the rest of the file gives")
        tensor, dtypes = self.file.get_tensor(name), (dtypes,) if isinstance(dtypes, str) else dtypes
        _require(dtype_name(tensor) in dtypes, f"{name} has dtype {dtype_name(tensor)}, not {' or '.join(dtypes)}")
        self.unread.remove(name)
        return tensor.to(self.device, copy=True)

    def _restore_attention(self, prefix: str, entry: AttentionLayer, layer: PackedLayer) -> None:
        store = layer.store
        store.reserve = 0  # Pages are added as they fill, which compiled steps allow too.
        for name in NUMBERS:
            setattr(store, name, getattr(entry, name))
        store.queries.scale = entry.query_scale
        layer.counter.fill_(entry.length)
        sides = {name: side for name in SIDES if (side := getattr(entry, name))}
        if not (entry.length or sides or entry.queries):
            return
        _require(len(sides) == len(SIDES), f"{prefix} has a length of {entry.length}, but lacks keys or values")
        store.sides = tuple(self._exact(f"{prefix}.{name}", side, store) for name, side in sides.items())
        keys, values = (tokens.exact for tokens in store.sides)
        _require(keys.shape[3], f"{prefix} has keys of no width")
        self.model.check(keys)
        # Autocast can leave the two in different dtypes, but float64 takes other kernels.
        is_alike = (keys.dtype == torch.float64) == (values.dtype == torch.float64)
        _require(is_alike, f"the keys and values of {prefix} disagree in dtype")
        _require(not entry.latent or keys.shape[3] == self.model.latent_width, f"{prefix} cannot hold latents")

        if any(isinstance(side, PackedSide) for side in sides.values()):
            self._restore_packed(prefix, sides, store)
        elif store.first_fit < torch.inf:
            _require(not store.oldest, f"{prefix} has dropped tokens that it would have packed")
        _require(store.oldest <= store.visible_from(entry.length), f"{prefix} lacks its tokens before {store.oldest}")

        for i, logged in enumerate(range(*span) for span in entry.queries):
            _require(logged and logged[-1] < entry.length, f"{prefix}.queries.{i} has impossible positions")
            sample = self._tensor(f"{prefix}.queries.{i}", _FLOATS, *keys.shape[:2], _SOME, len(logged), keys.shape[3])
            store.queries.entries.append((sample, logged))
        store.visibility.unmasked = min(entry.unmasked, entry.length)
        if f"{prefix}.marks" in self.unread:
            waiting = range(entry.length - store.packed_end + 1)
            store.visibility.marks = self._tensor(f"{prefix}.marks", "int8", len(keys), waiting)
        if not entry.length:  # after an update of no tokens
            store.sides = ()

    def _exact(self, prefix: str, side: ExactSide, store: Store) -> Tokens:
        """A side's pins and window."""
        _require(side.start <= store.length, f"{prefix} starts at {side.start}, past its length of {store.length}")
        counts, some = (range(store.recipe.pinned, MOST_PINS + 1), _SOME) if isinstance(side, PackedSide) else (0, _ANY)
        pins = self._tensor(f"{prefix}.pins", "int32", some, some, counts)
        slots, width = pins.shape[2] + store.length - side.start, some if side.width is None else side.width
        exact = self._tensor(f"{prefix}.exact", _FLOATS, *pins.shape[:2], slots, width)
        ordered = pins.sort().values
        repeated = (ordered.diff() == 0) & (ordered[..., 1:] >= 0)
        is_possible = (pins >= -1).all() and (pins < side.start).all() and not repeated.any()
        _require(is_possible, f"{prefix}.pins has impossible positions")
        return Tokens(exact, pins, side.start)

    def _restore_packed(self, prefix: str, sides: dict[str, ExactSide], store: Store) -> None:
        shapes = [tokens.exact.shape for tokens in store.sides]
        batch, heads = shapes[0][:2]
        _require(shapes[1][:2] == (batch, heads), f"the keys and values of {prefix} disagree in rows or heads")
        is_packable = all(0 < shape[3] <= MOST_HEAD_WIDTH for shape in shapes)
        _require(is_packable, f"{prefix} has heads of a width that is never packed")
        # Layouts are compiled into kernels. Whether the queries were hidden when packing began is not recorded.
        layouts = tuple(side.layout if isinstance(side, PackedSide) else None for side in sides.values())
        possible = [replace(store, blind=blind, queries=QueryLog()).first_layouts() for blind in (False, True)]
        _require(layouts in possible, f"{prefix} has bits or a layout that its recipe cannot give")

        store.sides = tuple(
            replace(tokens, pages=self._pages(f"{prefix}.{name}", side, batch, heads, store))
            if isinstance(side, PackedSide)
            else tokens
            for (name, side), tokens in zip(sides.items(), store.sides, strict=True)
        )
        keys, values = store.sides
        if keys.pages and values.pages:  # The fused kernels find both by the keys' positions.
            extents = {(pages.first, pages.end, pages.starts) for pages in (keys.pages, values.pages)}
            agree = len(extents) == 1 and torch.equal(keys.pins, values.pins)
            _require(agree, f"the keys and values of {prefix} disagree in pages, segments or pins")

        store.pin_scores = self._tensor(f"{prefix}.pin_scores", "float32", *(keys if keys.pages else values).pins.shape)
        for name in ("valid_packed", "fitted_on"):
            counts = self._tensor(f"{prefix}.{name}", "int64", batch)
            _require(((counts >= 0) & (counts < 2**31)).all(), f"{prefix}.{name} has impossible counts")
            setattr(store, name, counts)

    def _pages(self, prefix: str, side: PackedSide, batch: int, heads: int, store: Store) -> Pages:
        layout, starts, stop = side.layout, side.starts, pages_for(side.start)
        is_ordered = list(starts) == sorted(set(starts))
        is_covered = starts[0] <= side.first < stop and starts[-1] < stop
        _require(is_ordered and is_covered, f"{prefix} has impossible segments")
        count, fitted = stop - side.first, layout.method == "fitted"
        words = self._tensor(f"{prefix}.words", "int16", count, batch, heads, layout.rows, PAGE)
        means = self._tensor(
            f"{prefix}.means", "bfloat16", batch, heads, count if fitted else len(starts), layout.padded
        )
        owners = heads if fitted else (1, heads)
        bases = self._tensor(f"{prefix}.bases", "bfloat16", _SOME, owners, layout.columns, layout.padded)
        importance = self._tensor(f"{prefix}.importance", "float32", *bases.shape[:2], layout.padded)
        choices = self._tensor(f"{prefix}.choices", "int32", batch, len(starts))
        _require(choices.min() >= 0 and choices.max() < len(bases), f"{prefix} chooses a basis that it lacks")
        if not fitted and torch.equal(bases, (plain := shared_basis(layout, store.recipe.seed, self.device))[0]):
            bases, importance = plain
        slabs = tuple(page.clone() for page in words.split(1)) if store.sliding_window else (words,)
        return Pages(layout, slabs, side.first, side.start, starts, means, choices, bases, importance)

    def _restore_states(self, prefix: str, listed: dict[str, State] | None, layer: Any, rows: Size) -> None:
        """A header need not list a layer's states, and then only their `rows` can be checked."""
        updates = {"conv": layer.update_conv_state, "recurrent": layer.update_recurrent_state}
        places = {f"{kind}.{i}": (updates[kind], i) for kind in updates for i in range(layer.number_of_states)}
        for name in [name for name in places if f"{prefix}.{name}" in self.unread] if listed is None else listed:
            _require(name in places, f"{prefix} has no place for a state {name!r}")
            shape, (update, i) = self._shape(f"{prefix}.{name}"), places[name]
            _require(len(shape) > 1 and all(shape), f"{prefix}.{name} has the impossible shape {shape}")
            if listed:
                update(self._tensor(f"{prefix}.{name}", listed[name].dtype, *listed[name].shape), i)
            else:
                update(self._tensor(f"{prefix}.{name}", (*_FLOATS, "int32", "int64"), rows, *shape[1:]), i)
        if hasattr(layer, "cumulative_length_linear"):  # not in transformers 5.17
            layer.cumulative_length_linear.fill_(self.length)
