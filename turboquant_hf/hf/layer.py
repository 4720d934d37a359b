"""A `Store` behind transformers' interface for one cache layer."""

import pickle
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin, LinearAttentionAndFullAttentionLayer, LinearAttentionLayer

from turboquant_hf import attention
from turboquant_hf.hf import compiled, surgery
from turboquant_hf.hf.lazy import KEYS, VALUES, LazyTensor
from turboquant_hf.hf.model import ModelFacts
from turboquant_hf.hf.readonly import ReadOnlyTensor
from turboquant_hf.hf.step import EagerStep
from turboquant_hf.pages import Span
from turboquant_hf.recipe import Recipe
from turboquant_hf.store import Store, bookkeeping


class PackedLayer(CacheLayerMixin):
    is_croppable = True

    def __init__(
        self, model: ModelFacts, recipe: Recipe, sliding_window: int | None, max_cache_len: int | None, offloading: bool
    ) -> None:
        self.model, self.recipe, self.max_cache_len, self.offloading = model, recipe, max_cache_len, offloading
        self.is_sliding, self.sliding_window = sliding_window is not None, sliding_window
        self.record_past = False
        self.home: torch.device | None = None  # where offloaded tensors return to
        self.offloads = False
        self.arrival: torch.cuda.Event | None = None  # of a prefetch, which runs on another stream
        with bookkeeping(torch.device("cpu")):
            self.handle, self.counter = compiled.register(self), torch.tensor(0)
        PackedLayer.reset(self)

    def reset(self) -> None:
        reserve = 0 if self.is_sliding else self.max_cache_len or 0
        self.store = Store(self.recipe, self.sliding_window, reserve)
        self.path = "exact"
        self.assigned: dict[int, Tensor | None] = {}  # by side: what a user has set, until the other side follows
        self.unsettled: object | None = None  # set from an append until the packing that follows it
        self.compiled_step: EagerStep | None = None
        self._count()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "compiled_step": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, handle=compiled.register(self))
        # A copy made in inference mode must still be writable outside it.
        self.store.map_tensors(lambda x, _: x.clone() if x.is_inference() else x)

    @property
    def is_compileable(self) -> bool:
        """Whether the model is shown `max_cache_len` tokens at every step, and masks those that are not there yet.

        Flash-attention takes no such mask, and offloading moves tensors behind a graph's back.
        """
        return self.max_cache_len is not None and self.model.takes_masks and not self.offloading

    @property
    def is_initialized(self) -> bool:
        return bool(self.store.sides or self.assigned)

    def __getattr__(self, name: str) -> Any:
        """`device` and `dtype`. They cannot be properties, since a recurrent state assigns its own."""
        if name not in ("device", "dtype"):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        held = getattr(self.store.sides[KEYS].exact, name) if self.store.sides else None
        return self.home or held if name == "device" else held

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        """Nothing: shapes and dtypes come from the first real tokens."""

    def _check_room(self, tokens: int) -> None:
        if self.max_cache_len and self.store.length + tokens > self.max_cache_len:
            raise ValueError(
                f"{tokens} more tokens after {self.store.length} would pass "
                f"max_cache_len={self.max_cache_len}; raise it, or leave it out for a cache that grows"
            )

    def append(self, keys: Tensor, values: Tensor) -> EagerStep:
        self.settle()
        self._check_room(keys.shape[2])
        store = self.store
        if keys.device != self.home or self.offloads:
            self.home = keys.device
            self.prefetch()
        if not store.sides:
            store.latent = keys.shape[1] == 1 and keys.shape[3] == self.model.latent_width
        store.append(keys, values)
        return EagerStep(self, keys, values)

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, lazy: bool = True, **kwargs: Any) -> Any:
        """With `lazy` false, the tensors returned are real, and the model's queries go unseen."""
        step: Any
        size = self.get_mask_sizes(key_states.shape[2])[0]
        kind: Any = LazyTensor
        if self.max_cache_len and self.counter.device != key_states.device:
            self.counter = self.counter.to(key_states.device)
        if torch.compiler.is_compiling():
            compiled.append(self.handle, self.counter, key_states, value_states)
            kind, step = (compiled.TracedTensor, compiled.TracedStep(self.handle, self.counter, value_states.shape[3]))
        else:
            step = self.append(key_states, value_states)
            self._count()
        pair = []
        for side, states in enumerate((key_states, value_states)):
            shape = (states.shape[0], states.shape[1], size, states.shape[3])
            if lazy:
                pair.append(kind(step, side, shape, shape, False, states.dtype, states.device))
            else:
                pair.append(step.dense(side, shape, states.dtype))
        return tuple(pair)

    def _count(self) -> None:
        """Compiled code reads the length from a tensor."""
        if self.max_cache_len:
            with torch.inference_mode(self.counter.is_inference()):
                self.counter.fill_(self.store.length)

    def settle(self, query: Tensor | None = None, visible: Callable[[], Tensor] | None = None) -> None:
        """Finish the last append: pack, evict and offload. Whatever needs a settled layer calls this."""
        if self.arrival:
            self.arrival.wait()
            self.arrival = None
        if self.assigned:
            self._adopt()
        if self.unsettled is None:
            return
        self.unsettled, before = None, self.store.sides
        self.store.settle(query, visible)
        if self.is_sliding and not self.record_past:
            self.store.evict()
        if self.compiled_step and self.store.sides is not before:
            # The graph may still attend through this step, but it must not keep a prompt dense.
            self.compiled_step.sides = self.store.sides if not self.is_sliding else before
        if self.offloads:
            self.offload()

    def offload(self) -> None:
        """transformers asks for this before attention, so it waits for the packing that comes after."""
        self.offloads = True
        if self.unsettled is None:
            self.store.map_tensors(lambda x, _: x.cpu())

    def prefetch(self) -> None:
        if self.store.sides and (home := self.home) and self.store.sides[KEYS].exact.device != home:
            self.store.map_tensors(lambda x, _: x.to(home, non_blocking=home.type == "cuda"))
            self.arrival = torch.cuda.current_stream(home).record_event() if home.type == "cuda" else None

    def get_seq_length(self) -> Any:
        if torch.compiler.is_compiling() and self.is_compileable:
            return self.counter
        if self.assigned.get(KEYS) is not None:
            return self.store.visible_from(self.store.length) + self.keys.shape[2]
        return self.store.length

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        # Masks are made before any layer runs, so recurrent layers have not moved on yet.
        if not torch.compiler.is_compiling():
            if self.assigned:
                self._adopt()
            self._check_room(query_length)
        if self.max_cache_len and self.is_compileable:
            return self.max_cache_len, 0
        offset = self.store.visible_from(self.store.length)
        return self.store.length - offset + query_length, offset

    def get_max_length(self) -> int:
        return self.max_cache_len or self.sliding_window or -1

    def _dense(self, side: int) -> Any:
        if side in self.assigned or not (store := self.store).sides:
            return self.assigned.get(side)
        dense = attention.dequantize(store.sides[side], Span(store.visible_from(store.length), store.length))
        # Exact tokens come as a view of the window, which later steps write into.
        return (dense if store.sides[side].pages else dense.clone()).as_subclass(ReadOnlyTensor)

    def _assign(self, side: int, tokens: Tensor | None) -> None:
        self.assigned[side] = tokens
        if len(self.assigned) == 2:
            self._adopt()

    def _adopt(self) -> None:
        """Pack what was assigned. A side that was not is packed anew, from its dequantized tokens."""
        keys, values = self.keys, self.values
        if keys is None or values is None or not (keys.numel() or values.numel()):
            return PackedLayer.reset(self)
        store = surgery.rebuilt(self.store, keys, values)
        self._check_room(store.length - self.store.length)
        PackedLayer.reset(self)
        self.store = store
        self._count()

    keys = property(
        lambda self: self._dense(KEYS),
        lambda self, tokens: self._assign(KEYS, tokens),
        doc="A read-only, dequantized copy. Assigning it replaces the layer's keys.",
    )
    values = property(
        lambda self: self._dense(VALUES),
        lambda self, tokens: self._assign(VALUES, tokens),
        doc="A read-only, dequantized copy. Assigning it replaces the layer's values.",
    )

    def activate_past_recording(self, **kwargs: Any) -> None:
        self.record_past = True

    def length_after_crop(self, tokens_to_remove: int) -> int:
        """A negative number is tokens to remove, and a positive one a length to keep (transformers 5.17)."""
        count, length = int(tokens_to_remove), self.store.length
        length = min(count, length) if count > 0 else max(length + count, 0)
        if self.store.sides:
            self.store.check_crop(length)
        return length

    def crop(self, tokens_to_remove: int) -> None:
        self.settle()
        if not (length := self.length_after_crop(tokens_to_remove)):
            return PackedLayer.reset(self)
        if length < self.store.length:
            self.store.crop(length)
            self._count()
        self.store.evict()

    def batch_select_indices(self, indices: Any) -> None:
        self.settle()
        self.compiled_step = None  # it would keep the old rows alive
        if self.store.sides:
            exact = self.store.sides[KEYS].exact
            index = indices.to(exact.device) if isinstance(indices, Tensor) else indices
            self.store.select(torch.arange(len(exact), device=exact.device)[index])

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.settle()
        if self.store.sides:
            self.batch_select_indices(torch.arange(len(self.store.sides[KEYS].exact)).repeat_interleave(repeats))


class PackedHybridLayer(PackedLayer, LinearAttentionAndFullAttentionLayer):
    """Attention and a recurrent state in one layer. The state is transformers' own, untouched."""

    def __init__(self, states: int, *args: Any) -> None:
        LinearAttentionLayer.__init__(self, number_of_states=states)
        PackedLayer.__init__(self, *args)

    supports_early_init = False
    lazy_initialization = LinearAttentionLayer.lazy_initialization
    activate_past_recording = LinearAttentionLayer.activate_past_recording

    def reset(self) -> None:
        LinearAttentionLayer.reset(self)
        PackedLayer.reset(self)

    def crop(self, tokens_to_remove: int) -> None:
        LinearAttentionLayer.crop(self, tokens_to_remove)
        PackedLayer.crop(self, tokens_to_remove)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        LinearAttentionLayer.reorder_cache(self, beam_idx)
        PackedLayer.reorder_cache(self, beam_idx)


def _by_value(layer: PackedLayer) -> tuple[Any, ...]:
    """How `multiprocessing` sends a layer.

    Left to itself it would move each tensor to shared memory: from under the addresses that kernels hold,
    and to where both processes would write their next tokens.
    """
    return pickle.loads, (pickle.dumps(layer),)


ForkingPickler.register(PackedLayer, _by_value)
ForkingPickler.register(PackedHybridLayer, _by_value)
