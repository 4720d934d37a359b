"""`TurboQuantCache`."""

import os
import sys
from collections import defaultdict
from collections.abc import Iterator
from types import FrameType
from typing import Any, Self

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, EncoderDecoderCache, PreTrainedConfig, StaticCache, cache_utils

from turboquant_hf.hf import callers, compiled, estimating, prefixes, replay, report, saving
from turboquant_hf.hf.layer import PackedHybridLayer, PackedLayer
from turboquant_hf.hf.model import ModelFacts, may_cross_attend
from turboquant_hf.policy import allotting
from turboquant_hf.recipe import Recipe

_ATTENTION = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)
_HYBRID = (cache_utils.LinearAttentionAndFullAttentionLayer, cache_utils.LinearAttentionAndSlidingWindowAttentionLayer)


class TurboQuantCache(Cache):
    """A KV cache that stores tokens in a few bits and attends straight from the packed data.

    Args:
        config: The model's config.
        recipe: A preset's name, a YAML file's path or a `Recipe`. Left out, it is `default`.
        max_cache_len: Preallocate for this many tokens, and make decode steps compilable.
        offloading: Keep layers on the CPU between their uses, as transformers' caches can.
    """

    def __new__(cls, config: PreTrainedConfig | None = None, *args: Any, **kwargs: Any) -> Any:
        has_halves = cls is TurboQuantCache and isinstance(config, PreTrainedConfig) and may_cross_attend(config)
        return super().__new__(_EncoderDecoderCache if has_halves else cls)

    def __init__(
        self,
        config: PreTrainedConfig,
        recipe: "str | os.PathLike[str] | Recipe | None" = None,
        *,
        max_cache_len: int | None = None,
        offloading: bool = False,
    ) -> None:
        if not isinstance(config, PreTrainedConfig):
            raise TypeError(f"expected the model's config (model.config), not a {type(config).__name__}")
        if max_cache_len is not None and (type(max_cache_len) is not int or max_cache_len < 1):
            raise ValueError(f"max_cache_len must be a positive whole number, not {max_cache_len!r}")
        self.model = ModelFacts(config)
        self.recipe = Recipe.load("default" if recipe is None else recipe)
        self._max_cache_len = max_cache_len
        self._ids: Tensor | None = None  # of the tokens that were saved or loaded
        self._opener: tuple[int, int] | None = None  # the layer that the last call began, and its caller's id
        offloading = offloading and torch.cuda.is_available()  # without a GPU everything is on the CPU already

        # transformers decides what each layer is, and we replace the kinds that we can pack.
        layers = DynamicCache(config=self.model.decoder).layers
        others = StaticCache(self.model.decoder, max_cache_len).layers if max_cache_len else layers
        self.recipe.check_layers(self.model.fields.get("num_hidden_layers", len(layers)))
        for index, layer in enumerate(layers):
            window = getattr(layer, "sliding_window", None)
            args = (self.model, self.recipe.for_layer(index), window, max_cache_len, offloading)
            if index in self.model.cross_layers:
                exact = Recipe(key_bits="exact", value_bits="exact")
                layers[index] = PackedLayer(self.model, exact, None, None, offloading)
            elif type(layer) in _ATTENTION:
                layers[index] = PackedLayer(*args)
            elif type(layer) in _HYBRID:
                layers[index] = PackedHybridLayer(layer.number_of_states, *args)
            else:
                layers[index] = others[index]
        if not any(isinstance(layer, PackedLayer) for layer in layers):
            kinds = ", ".join(sorted({type(layer).__name__ for layer in layers})) or "none"
            raise ValueError(f"a {config.model_type} model has no attention layer to pack (its cache layers: {kinds})")
        Cache.__init__(self, layers, offloading=offloading, offload_only_non_sliding=False)
        self._handle = compiled.register(self)
        self._link_accounts()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _handle=compiled.register(self))
        self._link_accounts()

    def _link_accounts(self) -> None:
        """Layers trade bits if a bit costs them the same, and their recipe gives them none of their own."""
        alike = defaultdict(list)
        for index, layer in enumerate(self.layers):
            if isinstance(layer, PackedLayer) and layer.recipe.is_allotted and index not in self.recipe.layers:
                alike[layer.sliding_window].append(layer)
        for layers in alike.values():
            allotting.link([layer.account for layer in layers])
            for layer in layers:
                layer.commons = layers[0].commons

    def upkeep(self) -> None:
        """Pack and make room for the next step. Call it before each replay of a CUDA graph that you captured yourself.

        It waits for the device, and calling it again changes nothing. No other use of the cache needs it.
        """
        replay.between_replays([layer for layer in self.layers if isinstance(layer, PackedLayer)])

    def __bool__(self) -> bool:
        """True, except where a Phi-3 would discard a true cache to no purpose."""
        if not self.model.first_context or (length := self.get_seq_length()) > self.model.first_context:
            return True
        return bool(length) and callers.truth_value(sys._getframe(1), self.model)

    @property
    def max_cache_len(self) -> int:
        """The most tokens that the cache takes, or -1 if it grows."""
        callers.warn_of_prefix_tuning(sys._getframe(1))
        return self._max_cache_len or -1

    def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            if not self.layers[layer_idx].is_compileable:
                return torch.compiler.disable(self._update)(key_states, value_states, layer_idx, False)
            place = (self._handle, layer_idx)
            return self.layers[layer_idx].update(key_states, value_states, lazy=self.model.shows_queries, place=place)
        elif layer_idx >= len(self.layers):
            # Every layer has taken this call's tokens by now.
            if self.get_seq_length() <= key_states.shape[2]:
                self.reset()
            else:
                self.crop(-key_states.shape[2])
            raise ValueError(
                self.model.mismatch(f"it has {len(self.layers)} cache layers, and the model uses layer {layer_idx}")
            )
        elif isinstance(layer := self.layers[layer_idx], PackedLayer):
            if self._opener or not layer.is_initialized:
                self._check_first_pass(key_states, layer_idx, sys._getframe(1))
            if not self.offloading:
                return layer.take(key_states, value_states, self.model.shows_queries, self.layers)
        return self._update(key_states, value_states, layer_idx, self.model.shows_queries)

    def _check_first_pass(self, keys: Tensor, index: int, caller: FrameType) -> None:
        """Refuse another model's keys, and a model that would write the same layer twice."""
        module = callers.calling_module(caller)
        opener, self._opener = self._opener, None
        if not self.layers[index].is_initialized:
            self.model.check(keys)
            callers.check_single_prefill(caller)
            # In a model's last layer, the next writer may belong to the next pass.
            if module is not None and any(isinstance(layer, PackedLayer) for layer in self.layers[index + 1 :]):
                self._opener = (index, id(module))
        elif opener and module is not None and opener[0] == index and opener[1] != id(module):
            self.reset()
            raise ValueError(
                f"this {self.model.fields['model_type']} model writes twice into cache layer {index} in one pass, the "
                f"second time from a {type(module).__name__}. If that is cross-attention, pass "
                "EncoderDecoderCache(cache, DynamicCache())"
            )

    def _update(self, keys: Tensor, values: Tensor, index: int, lazy: bool) -> Any:
        if self.offloading and keys.is_cuda:
            # Memory that a prefetch reuses may still be in use by the previous layer's kernels.
            self.prefetch_stream.wait_stream(torch.cuda.default_stream(keys.device))
            return Cache.update(self, keys, values, index, lazy=lazy)
        return self.layers[index].update(keys, values, lazy=lazy)

    def __iter__(self) -> Iterator[tuple[Tensor | None, Tensor | None, Tensor | None]]:
        """Each layer's keys, values and sliding window, as `DynamicCache` gives them, and takes them."""
        for layer in self.layers:
            window = getattr(layer, "sliding_window", None)
            yield layer.keys, layer.values, None if window is None else torch.tensor(window)

    def crop(self, tokens_to_remove: int) -> None:
        """Remove the last `-tokens_to_remove` tokens, packed or not."""
        layers = [layer for index, layer in enumerate(self.layers) if index not in self.model.cross_layers]
        # Refuse before any layer has changed.
        lengths = [layer.length_after_crop(tokens_to_remove) for layer in layers if isinstance(layer, PackedLayer)]
        for layer in layers:
            layer.crop(tokens_to_remove)
        for index in () if any(lengths) else self.model.cross_layers:
            self.layers[index].reset()

    def reorder_cache(self, beam_idx: Tensor) -> None:
        """Rows are chosen on the host, which waits for the indices once and not in every layer."""
        on_host = beam_idx.cpu()
        for layer in self.layers:
            layer.reorder_cache(on_host if type(layer) is PackedLayer else beam_idx)

    def layer_reports(self) -> list[report.LayerReport]:
        """The rows of `report()`, as data."""
        return report.layer_reports(self.layers)

    @property
    def nbytes(self) -> int:
        """Every byte held: codes, scales, means, bases, exact tokens, slack and scratch."""
        return sum(row.nbytes for row in self.layer_reports())

    def report(self) -> str:
        """A table: each layer's tokens packed and exact, its bytes, and the path its attention last took."""
        return report.render(self.recipe.name, self.layer_reports())

    @classmethod
    def estimate(
        cls,
        config: PreTrainedConfig,
        tokens: int,
        batch: int = 1,
        recipe: "str | os.PathLike[str] | Recipe | None" = None,
        dtype: torch.dtype = torch.bfloat16,
        *,
        new_tokens: int = 0,
    ) -> int:
        """The most bytes held after so many tokens of ordinary text, in one prompt or in chunks of 256 or more.

        With `new_tokens`, it is the most at any step of generating so many more. No weights are read.
        """
        for name, count, least in (("tokens", tokens, 0), ("batch", batch, 1), ("new_tokens", new_tokens, 0)):
            if not isinstance(count, int) or count < least:
                raise ValueError(f"{name} must be a whole number of at least {least}, not {count!r}")
        cache = cls(config, recipe)
        shapes = estimating.layer_shapes(cache.model, dtype)
        return batch * estimating.Estimate(cache.layers, shapes).nbytes(tokens, new_tokens)

    def _text_layers(self) -> list[PackedLayer]:
        layers = (layer for index, layer in enumerate(self.layers) if index not in self.model.cross_layers)
        return [layer for layer in layers if isinstance(layer, PackedLayer)]

    def _held_ids(self, ids: Any) -> Tensor:
        if self.model.whole_config.is_encoder_decoder:
            raise ValueError("an encoder-decoder's cache depends on more than its token ids, and so takes none")
        held = [layer.sequences for layer in self._text_layers() if layer.sequences and layer.length]
        return prefixes.held_ids(ids, *(len(held[0].rows), held[0].length) if held else (len(prefixes.as_rows(ids)), 0))

    def _remember(self, ids: Tensor) -> None:
        self._ids = ids
        for layer in self._text_layers():
            layer.unchanged = layer.length

    def keep_prefix(self, new_ids: Any) -> int:
        """Crop to the tokens that `new_ids` share with the ids that were saved, and return how many those are.

        At least the last of `new_ids` stays uncached. If a layer cannot go back that far, the cache is reset.
        """
        if self._ids is None:
            raise ValueError("this cache does not know its tokens' ids: save it with save(path, input_ids=...)")
        layers, shared = self._text_layers(), prefixes.shared_length(self._ids, prefixes.as_rows(new_ids), self.model)
        for layer in layers:
            layer.settle()
        length = min(shared, min((layer.unchanged for layer in layers if layer.length), default=0))
        if length and (extra := int(self.get_seq_length()) - length):
            if all(type(layer) is PackedLayer for layer in self.layers) and all(x.can_crop(length) for x in layers):
                self.crop(-extra)
            else:
                length = 0
        if not length:
            self.reset()
        return length

    def save(self, path: "str | os.PathLike[str]", input_ids: Any = None) -> None:
        """Write one safetensors file. Whatever was at `path` stays until the new file is whole.

        With `input_ids`, the ids of the tokens held, the file holds the text too, and `keep_prefix` can be used.
        """
        for layer in self._text_layers():
            layer.settle()
        ids = None if input_ids is None else self._held_ids(input_ids)
        saving.save(path, self.layers, self.model, self.recipe, self._max_cache_len, ids)
        if ids is not None:
            self._remember(ids)

    @classmethod
    def load(
        cls,
        path: "str | os.PathLike[str]",
        config: PreTrainedConfig,
        *,
        device: "torch.device | str" = "cpu",
        offloading: bool = False,
    ) -> Self:
        """Read what `save` wrote. Attention layers follow the model from `device` at their first use."""
        with saving.opened(path, ModelFacts(config), torch.device(device)) as saved:
            cache = cls(config, saved.recipe, max_cache_len=saved.max_cache_len, offloading=offloading)
            saved.restore(cache.layers)
            if saved.input_ids is not None:
                cache._remember(cache._held_ids(saved.input_ids))
        return cache


class _EncoderDecoderCache(TurboQuantCache, EncoderDecoderCache):
    """What a model that may cross-attend gets: packed self-attention, and exact cross-attention."""

    def __init__(self, config: PreTrainedConfig, *args: Any, **kwargs: Any) -> None:
        TurboQuantCache.__init__(self, config, *args, **kwargs)
        decoder = object.__new__(TurboQuantCache)
        decoder.__setstate__(self.__dict__)
        self._start_cross_attention(decoder)

    def _start_cross_attention(self, decoder: Cache) -> None:
        # Made without the config, whose sliding window would cut the encoder's tokens.
        cross = DynamicCache()
        cross.layers.extend(cache_utils.DynamicLayer() for _ in self.layers)
        EncoderDecoderCache.__init__(self, decoder, cross)

    def reset(self) -> None:
        # transformers 5.17 resets a dynamic layer to zeros of the same length, which would be attended.
        self.self_attention_cache.reset()
        self._start_cross_attention(self.self_attention_cache)

    __iter__ = EncoderDecoderCache.__iter__
    reorder_cache = EncoderDecoderCache.reorder_cache

    def check_dynamic_cache(self, method: str) -> None:
        """Both halves can repeat and select rows."""

    def layer_reports(self) -> list[report.LayerReport]:
        return report.layer_reports([*self.layers, *self.cross_attention_cache.layers])
