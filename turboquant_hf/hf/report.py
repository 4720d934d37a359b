"""Counting what a cache holds."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from tabulate import tabulate
from torch import Tensor

from turboquant_hf.hf.layer import PackedLayer
from turboquant_hf.pages import Tokens
from turboquant_hf.paging import tensors
from turboquant_hf.store import Store


class LayerReport(NamedTuple):
    layer: int
    packed: int  # tokens a row
    exact: int  # tokens a row, pinned ones included
    key_bits: float  # of code for each coordinate, without scales
    value_bits: float
    nbytes: int  # a tensor that layers share counts toward the first of them
    dense_nbytes: int  # of the same tokens, unpacked
    path: str
    reserved_nbytes: int = 0  # the part of `nbytes` in pages that `max_cache_len` keeps for tokens to come
    dtype: torch.dtype | None = None  # the model's, which `dense_nbytes` is in


def held_tensors(value: Any) -> Iterator[Tensor]:
    """The tensors in a value, however nested in containers, in tensor subclasses or in a packed layer."""
    if hasattr(value, "__tensor_flatten__"):
        yield from held_tensors([getattr(value, name) for name in value.__tensor_flatten__()[0]])
    elif isinstance(value, Tensor):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from held_tensors(item)
    elif isinstance(value, Store):
        yield from value.tensors()
    elif isinstance(value, PackedLayer):
        for side in value.compiled_step.sides if value.compiled_step else ():
            yield from tensors(side)


def storage_bytes(layer: Any, seen: set[tuple[Any, int]]) -> int:
    """Bytes of any cache layer's allocations, leaving out those in `seen`, which is then extended."""
    held = held_tensors([layer, vars(layer)])
    storages = {(x.device, x.untyped_storage().data_ptr()): x.untyped_storage().nbytes() for x in held if x.dim()}
    total = sum(size for key, size in storages.items() if key not in seen)
    seen.update(storages)
    return total


def _bits(side: Tokens) -> float:
    if not side.pages:
        return 8.0 * side.exact.itemsize
    return 16 * side.pages.layout.groups[0].scale_row / side.pages.layout.width


def _reserved(side: Tokens) -> int:
    if not (pages := side.pages):
        return 0
    return (pages.slab_starts[-1] - pages.first - pages.count) * pages.slabs[0][0].nbytes


def _packed_report(index: int, layer: PackedLayer, nbytes: int) -> LayerReport:
    store = layer.store
    tokens = store.length - store.visible_from(store.length)
    pins = max(side.pins.shape[2] for side in store.sides)
    exact = min(store.length - store.packed_end + pins, tokens)
    dense = sum(side.exact[:, :, :1].nbytes for side in store.sides) * tokens
    key_bits, value_bits = map(_bits, store.sides)
    path = "packed, not yet attended" if layer.path == "exact" and store.packed_end else layer.path
    reserved = sum(map(_reserved, store.sides))
    return LayerReport(index, tokens - exact, exact, key_bits, value_bits, nbytes, dense, path, reserved, layer.dtype)


def layer_reports(layers: Iterable[Any]) -> list[LayerReport]:
    rows, seen = [], set[tuple[Any, int]]()
    for index, layer in enumerate(layers):
        nbytes = storage_bytes(layer, seen)
        if not isinstance(layer, PackedLayer):
            rows.append(LayerReport(index, 0, 0, 0, 0, nbytes, nbytes, f"not packed ({type(layer).__name__})"))
        elif not layer.store.sides:
            rows.append(LayerReport(index, 0, 0, 0, 0, nbytes, nbytes, "empty"))
        else:
            rows.append(_packed_report(index, layer, nbytes))
    return rows


def render(recipe: str, rows: list[LayerReport]) -> str:
    headers = ("layer", "packed", "exact", "key bits", "value bits", "bytes used", "reserved", "attention")
    cells = [(*row[:5], row.nbytes - row.reserved_nbytes, row.reserved_nbytes, row.path) for row in rows]
    reserved, dense = sum(row.reserved_nbytes for row in rows), sum(row.dense_nbytes for row in rows)
    used = sum(row.nbytes for row in rows) - reserved
    total = f"total: {used:,} bytes used"
    if dtypes := sorted({str(row.dtype).removeprefix("torch.") for row in rows if row.dtype}):
        total += f", against {dense:,} in {' and '.join(dtypes)} ({dense / used:.2f}x)"
    if reserved:
        total += f"; {reserved:,} more reserved, so {used + reserved:,} held"
    return f"recipe: {recipe}\n{tabulate(cells, headers, floatfmt='.3g', intfmt=',')}\n{total}"
