"""A preallocated layer under `torch.compile`: four opaque operators, so no break and no recompile.

Each runs the layer's ordinary code when the graph runs, packing and refits included. That makes
them unfit to replay, so they are tagged for Inductor to capture CUDA graphs around them. They find
their layer by a handle, and are kept in order by the token counter that they declare they change.
"""

import itertools
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from turboquant_hf.hf.lazy import KEYS, StandIn

_layers: WeakValueDictionary[int, Any] = WeakValueDictionary()
_handles = itertools.count()


def register(layer: Any) -> Tensor:
    """A handle in a CPU tensor: reading it needs no sync, and a graph is not specialised to it."""
    handle = next(_handles)
    _layers[handle] = layer
    return torch.tensor(handle, device="cpu")


def _operator(name: str, changes: tuple[str, ...] = ("counter",)) -> Any:
    return torch.library.custom_op(f"turboquant_hf::{name}", mutates_args=changes, tags=(torch.Tag.cudagraph_unsafe,))


@_operator("append")
def append(handle: Tensor, counter: Tensor, keys: Tensor, values: Tensor) -> None:
    layer = _layers[int(handle)]
    layer.compiled_step = None
    layer.compiled_step = layer.append(keys, values)
    counter.fill_(layer.store.length)


@_operator("attend")
def _attend(
    handle: Tensor, counter: Tensor, query: Tensor, mask: Tensor | None, scale: float, causal: bool, width: int
) -> Tensor:
    # The layer may keep the query, whose buffer the graph will reuse.
    return _layers[int(handle)].compiled_step.attend(query.clone(), mask, scale, causal).contiguous()


@_operator("product")
def _product(handle: Tensor, counter: Tensor, left: Tensor, side: int, size: int, width: int) -> Tensor:
    return _layers[int(handle)].compiled_step.product(left.clone(), side, size).contiguous()


@_operator("dense")
def _dense(handle: Tensor, counter: Tensor, side: int, shape: list[int], dtype: torch.dtype) -> Tensor:
    dense = _layers[int(handle)].compiled_step.dense(side, shape, dtype)
    return dense.clone(memory_format=torch.contiguous_format)


append.register_fake(lambda handle, counter, keys, values: None)
_attend.register_fake(
    lambda handle, counter, query, mask, scale, causal, width: query.new_empty(*query.shape[:3], width)
)
_product.register_fake(lambda handle, counter, left, side, size, width: left.new_empty(*left.shape[:3], width))
_dense.register_fake(lambda handle, counter, side, shape, dtype: counter.new_empty(shape, dtype=dtype))


class TracedStep:
    """A `lazy.Step` that records those operators."""

    presumes_mask = False  # a prompt is not compiled, and has checked

    def __init__(self, handle: Tensor, counter: Tensor, value_width: int) -> None:
        self.handle, self.counter, self.value_width = handle, counter, value_width

    def filled(self, size: int) -> bool:
        return False

    def attend(self, query: Tensor, mask: Tensor | None, scale: float, causal: bool) -> Tensor:
        return _attend(self.handle, self.counter, query, mask, scale, causal, self.value_width)

    def product(self, left: Tensor, side: int, size: int) -> Tensor:
        return _product(self.handle, self.counter, left, side, size, size if side == KEYS else self.value_width)

    def dense(self, side: int, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return _dense(self.handle, self.counter, side, list(shape), dtype)


class TracedTensor(StandIn):
    """A stand-in that is a plain object, which Dynamo traces away."""

    def __init__(
        self, step: Any, side: int, stored: Any, shape: Any, transposed: bool, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.step, self.side, self.stored, self.shape = step, side, stored, shape
        self.transposed, self.dtype, self.device = transposed, dtype, device

    def __getattr__(self, name: str) -> Any:
        return getattr(self.materialize(), name)
