"""Filling a cache's layers from a saved file."""

import warnings
from collections.abc import Callable
from itertools import zip_longest
from typing import Any

import torch
from transformers.cache_utils import LinearAttentionLayer

from turboquant_hf.hf.layer import PackedLayer
from turboquant_hf.hf.model import ModelFacts
from turboquant_hf.storage.saved.header import AttentionLayer, Header, Layer, State
from turboquant_hf.storage.saved.reading import FLOATS, SOME, Reader, Sizes, check_row, require
from turboquant_hf.storage.sequences import Sequences

# A model makes its masks `max_cache_len` wide. A file may ask for this much, or for the model's whole context.
_LONGEST_RESERVE = 2**20
INPUT_IDS = "input_ids"


class SavedCache:
    """An open file, whose header has passed the schema."""

    def __init__(
        self, file: Any, header: Header[Any], read_layer: Callable[..., Any], model: ModelFacts, device: torch.device
    ) -> None:
        self.read, self.header, self.read_layer, self.model, self.device = (
            Reader(file),
            header,
            read_layer,
            model,
            device,
        )
        self.recipe, asked = header.recipe, header.max_cache_len
        text = (entry for index, entry in enumerate(header.layers) if index not in model.cross_layers)
        self.length = max((entry.length for entry in text if isinstance(entry, AttentionLayer)), default=0)
        require(not asked or self.length <= asked, f"a length of {self.length} is past its max_cache_len of {asked}")
        self.input_ids = (
            self.read(INPUT_IDS, "int64", SOME, self.length).clone() if INPUT_IDS in self.read.unread else None
        )
        longest = max(_LONGEST_RESERVE, model.fields.get("max_position_embeddings") or 0)
        self.max_cache_len = asked if asked and asked <= longest else None

    def restore(self, layers: list[Any]) -> None:
        # Versions of transformers differ in whether layers that store nothing are listed.
        pairs = [(layer, entry or Layer()) for layer, entry in zip_longest(layers, self.header.layers)]
        for index, (layer, entry) in enumerate(pairs):
            if not isinstance(entry, AttentionLayer):
                require(not isinstance(layer, PackedLayer), f"attention layer {index} is missing from its header")
            elif isinstance(layer, PackedLayer):
                self._restore_attention(f"layers.{index}", entry, layer)
            else:
                require(not entry.length, f"it has tokens for layer {index}, where this model keeps none")
        rows = {len(layer.sequences.rows) for layer in layers if isinstance(layer, PackedLayer) and layer.sequences}
        for index, (layer, entry) in enumerate(pairs):
            if isinstance(layer, LinearAttentionLayer):
                self._restore_states(f"layers.{index}", entry.states, layer, tuple(rows) or SOME)
        require(not self.read.unread, f"its header has no place for the tensor {min(self.read.unread, default='')!r}")
        if self.max_cache_len != self.header.max_cache_len:
            warnings.warn(
                f"the saved max_cache_len={self.header.max_cache_len} is past the model's context, "
                "and too long to honour: the loaded cache grows as it fills",
                stacklevel=3,
            )

    def _restore_attention(self, prefix: str, entry: AttentionLayer, layer: PackedLayer) -> None:
        settings = layer.new_settings()
        # Pages are added as they fill, which compiled steps allow too.
        settings.is_latent, settings.is_blind, settings.reserves = entry.latent, entry.blind, False
        if not (found := self.read_layer(self.read, prefix, entry, settings)):
            return
        geometry, contents = found
        keys = geometry.sides[0]
        self.model.check(torch.empty(0, keys.heads, 0, keys.width))
        require(not entry.latent or keys.width == self.model.latent_width, f"{prefix} cannot hold latents")
        for row in contents:
            check_row(prefix, settings, geometry, row)
        if entry.length:
            layer.sequences = Sequences(settings, geometry, self.device)
            layer.sequences.fill(contents, self.device)

    def _restore_states(self, prefix: str, listed: dict[str, State] | None, layer: Any, rows: Sizes) -> None:
        """A header need not list a layer's states, and then only their `rows` can be checked."""
        updates = {"conv": layer.update_conv_state, "recurrent": layer.update_recurrent_state}
        places = {f"{kind}.{i}": (updates[kind], i) for kind in updates for i in range(layer.number_of_states)}
        for name in [name for name in places if f"{prefix}.{name}" in self.read.unread] if listed is None else listed:
            require(name in places, f"{prefix} has no place for a state {name!r}")
            shape, (update, i) = self.read.shape(f"{prefix}.{name}"), places[name]
            require(len(shape) > 1 and all(shape), f"{prefix}.{name} has the impossible shape {shape}")
            if listed:
                update(
                    self.read(f"{prefix}.{name}", listed[name].dtype, *listed[name].shape).to(self.device, copy=True), i
                )
            else:
                update(
                    self.read(f"{prefix}.{name}", (*FLOATS, "int32", "int64"), rows, *shape[1:]).to(
                        self.device, copy=True
                    ),
                    i,
                )
        if hasattr(layer, "cumulative_length_linear"):  # not in transformers 5.17
            layer.cumulative_length_linear.fill_(self.length)
