"""A preallocated cache under `torch.compile`.

A step is one `upkeep` for the whole model, then operators that know only their arguments, and so can be replayed.
They write a row's tail through the table, which no declaration can express. What they do declare is the lengths, and
that keeps them in order: upkeep before the first layer, and each append before its attention.

A prompt is not worth replaying. It runs the layer's ordinary code, behind one more operator.
"""

import itertools
import operator
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch._guards import CompileContext

from turboquant_hf.format.layout import KEYS, VALUES
from turboquant_hf.hf import replay
from turboquant_hf.hf.call import eager_scale, query_group
from turboquant_hf.hf.lazy import Manner, Source, StandIn
from turboquant_hf.kernels.backend import Backend, backend_for
from turboquant_hf.kernels.tables import Extent, Geometry, Queries, Tables
from turboquant_hf.policy.schedule import STEP_TOKENS
from turboquant_hf.storage import attention

if TYPE_CHECKING:
    from turboquant_hf.hf.layer import PackedLayer

_owners: WeakValueDictionary[int, Any] = WeakValueDictionary()
_handles = itertools.count()
_upkeeps: list[tuple[Any, list[int]]] = []  # each one's graph, and its layers


def register(owner: Any) -> Tensor:
    """A handle in a CPU tensor: reading it needs no sync, and a graph is not specialised to it."""
    handle = next(_handles)
    _owners[handle] = owner
    return torch.tensor(handle, device="cpu")


def _operator(name: str, *changes: str, on_host: bool = False) -> Any:
    tags = (torch.Tag.cudagraph_unsafe,) if on_host else ()
    return torch.library.custom_op(f"turboquant_hf::{name}", mutates_args=changes, tags=tags)


@torch.compiler.assume_constant_result
def _join_upkeep(layer: int, tokens: int) -> int:
    """Runs while tracing. Returns a new upkeep's number, or -1 if one earlier in this graph will serve the layer too.

    An upkeep counts its layers' tokens, so it must know exactly which ones its graph goes on to run: a model may
    be compiled in parts, or only in part.
    """
    graph = (context := CompileContext.get(), context.attempt, tokens)
    if _upkeeps and _upkeeps[-1][0] == graph and _upkeeps[-1][1][-1] < layer:
        _upkeeps[-1][1].append(layer)
        return -1
    _upkeeps.append((graph, [layer]))
    return len(_upkeeps) - 1


@_operator("upkeep", "lengths", on_host=True)
def _upkeep(handle: Tensor, lengths: Tensor, number: int, tokens: int) -> None:
    layers = _owners[int(handle)].layers
    replay.before_compiled_step([layers[index] for index in _upkeeps[number][1]], tokens)


def _opened(
    table: Tensor, lengths: Tensor, reserve: Tensor, geometry: str, extent: list[int]
) -> tuple[Backend, Tables]:
    own = Geometry.parse(geometry)
    backend = backend_for(table.device, own.sides)
    memory = [] if backend.FOLLOWS_ADDRESSES else [reserve, *own.constants(table.device)]
    return backend, Tables(table, lengths, own, Extent(*extent), memory, is_fixed=True)


@_operator("append", "lengths")
def _append(
    table: Tensor, lengths: Tensor, reserve: Tensor, geometry: str, extent: list[int], keys: Tensor, values: Tensor
) -> None:
    backend, tables = _opened(table, lengths, reserve, geometry, extent)
    backend.append(tables, keys, values, None)


@_operator("read")
def _read(
    table: Tensor,
    lengths: Tensor,
    reserve: Tensor,
    geometry: str,
    extent: list[int],
    side: int | None,  # None for both, which is attention
    left: Tensor | None,  # queries or weights; None to dequantize
    mask: Tensor | None,
    tokens: int,
    size: int,
    scale: float,
    notes: bool,
    softcap: float = 0.0,
    sinks: Tensor | None = None,
) -> Tensor:
    backend, tables = _opened(table, lengths, reserve, geometry, extent)
    with torch.autocast(table.device.type, enabled=False):
        if left is None:
            return attention.dequantize(backend, tables, side or KEYS, 0, size, is_full=False)
        queries = Queries(left, tokens, 0, size, scale, mask, None, notes, softcap, sinks)
        out, _ = (
            attention.attend(backend, tables, queries)
            if side is None
            else attention.product(backend, tables, side, queries)
        )
    return out.contiguous()


@_read.register_fake
def _(
    table: Tensor, lengths: Tensor, reserve: Tensor, geometry: str, extent: list[int], side: Any, left: Any, *rest: Any
) -> Tensor:
    size, (heads, width, dtype, _) = rest[2], Geometry.parse(geometry).sides[VALUES if side is None else side]
    if left is None:
        return table.new_empty(extent[0], heads, size, width, dtype=dtype)
    return left.new_empty(*left.shape[:3], size if side == KEYS else width)


@_operator("prompt", "lengths", on_host=True)
def _prompt(
    handle: Tensor,
    lengths: Tensor,
    action: str,
    first: Tensor,
    second: Tensor | None,
    scale: float,
    choice: int,  # the side, or whether attention is causal
    size: int,
    shape: list[int],
    dtype: torch.dtype,
) -> Tensor:
    layer = _owners[int(handle)]
    if action == "append":
        assert second is not None
        # What the call keeps is copied, since the graph will reuse its buffers.
        layer.traced_call = None
        layer.traced_call = layer.append(*((x if layer.length else x.clone()) for x in (first, second)))
        lengths.fill_(layer.length)
        return first.new_empty(shape)
    call = layer.traced_call
    if action == "attend":
        out = call.attend(first, second, Manner(scale, bool(choice)))
    else:
        out = call.product(first.clone(), choice, size) if action == "product" else call.dense(choice, shape, dtype)
    if call.is_observed and not layer.is_sliding:
        call.follow()
    return out.clone(memory_format=torch.contiguous_format)


_upkeep.register_fake(lambda *args: None)
_append.register_fake(lambda *args: None)
_prompt.register_fake(lambda handle, lengths, action, first, *rest: first.new_empty(rest[-2], dtype=rest[-1]))


def _autocast(query: Tensor) -> Tensor:
    device = query.device.type
    return query.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else query


class TracedStep:
    """A `lazy.Source` that records replayable operators."""

    fuses, is_served, presumes_mask = True, False, False  # the prompt has checked the last

    def __init__(self, layer: "PackedLayer", keys: Tensor, values: Tensor) -> None:
        sequences = layer.sequences
        assert sequences is not None and sequences.fixed is not None and sequences.pool.reserve is not None
        fixed, self.layer, self.tokens, self.heads = sequences.fixed, layer, keys.shape[2], keys.shape[1]
        self.state = (fixed.table, fixed.lengths, sequences.pool.reserve.words, fixed.geometry.text, list(fixed.extent))
        self.is_noted, self.route = False, f" ({sequences.backend.NAME})"
        self.is_fused = (
            sequences.backend.FOLLOWS_ADDRESSES and sequences.forms[KEYS].packs == sequences.forms[VALUES].packs
        )
        _append(*self.state, keys, values)

    def filled(self, size: int) -> bool:
        return False

    def _notes(self, query: Tensor) -> bool:
        """Layers that share these tokens come later, and leave the notes alone."""
        notes, self.is_noted = not self.is_noted and query_group(query, self.heads, self.tokens) > 0, True
        return notes

    def attend(self, query: Tensor, mask: Tensor | None, manner: Manner) -> Tensor:
        size = (self.layer.max_cache_len or 0) if mask is None else mask.shape[3]
        scale, causal, softcap, sinks = manner
        if causal:
            mask = torch.ones(1, 1, query.shape[2], size, dtype=torch.bool, device=query.device).tril()
        self.layer.path, notes = ("fused" if self.is_fused else "packed, in steps") + self.route, self._notes(query)
        return _read(*self.state, None, _autocast(query), mask, self.tokens, size, scale, notes, softcap, sinks)

    def product(self, left: Tensor, side: int, size: int) -> Tensor:
        self.layer.path, notes = "packed, in steps" + self.route, side == KEYS and self._notes(left)
        return _read(
            *self.state, side, _autocast(left), None, self.tokens, size, eager_scale(left) if notes else 1.0, notes
        )

    def dense(self, side: int, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        self.layer.path = "dequantized"
        return _read(*self.state, side, None, None, self.tokens, shape[2], 1.0, False)


class TracedPrompt:
    """A `lazy.Source` that records calls to the layer's own `Call`."""

    fuses = is_served = presumes_mask = False

    def __init__(self, layer: "PackedLayer", keys: Tensor, values: Tensor) -> None:
        self.state, self.value_width = (layer.handle, _lengths(layer)), values.shape[3]
        self.like = _prompt(*self.state, "append", keys, values, 1.0, 0, 0, [0], keys.dtype)

    def filled(self, size: int) -> bool:
        return False

    def attend(self, query: Tensor, mask: Tensor | None, manner: Manner) -> Tensor:
        query, shape = _autocast(query), [*query.shape[:3], self.value_width]
        return _prompt(*self.state, "attend", query, mask, manner.scale, int(manner.causal), 0, shape, query.dtype)

    def product(self, left: Tensor, side: int, size: int) -> Tensor:
        left, shape = _autocast(left), [*left.shape[:3], size if side == KEYS else self.value_width]
        return _prompt(*self.state, "product", left, None, 1.0, side, size, shape, left.dtype)

    def dense(self, side: int, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return _prompt(*self.state, "dense", self.like, None, 1.0, side, 0, list(shape), dtype)


def _lengths(layer: "PackedLayer") -> Tensor:
    return layer.sequences.fixed.lengths if layer.sequences and layer.sequences.fixed else layer.counter


def append(layer: "PackedLayer", keys: Tensor, values: Tensor, place: tuple[Tensor, int] | None) -> Source:
    """`place` is the handle of the layer's cache, and its index there."""
    fixed, tokens = layer.sequences.fixed if layer.sequences and not layer.assigned else None, keys.shape[2]
    if fixed is None or place is None or tokens > STEP_TOKENS:
        return TracedPrompt(layer, keys, values)
    if fixed.table.device != keys.device or layer.mismatch(keys, values):
        return TracedPrompt(layer, keys, values)
    if (number := _join_upkeep(place[1], operator.index(tokens))) >= 0:
        _upkeep(place[0], fixed.lengths, number, tokens)
    return TracedStep(layer, keys, values)


class TracedTensor(StandIn):
    """A stand-in that is a plain object, which Dynamo traces away."""

    def __init__(
        self, step: Any, side: int, stored: Any, shape: Any, transposed: bool, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.step, self.side, self.stored, self.shape = step, side, stored, shape
        self.transposed, self.dtype, self.device = transposed, dtype, device

    @classmethod
    def of(cls, *args: Any) -> Any:
        return cls(*args)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.materialize(), name)
