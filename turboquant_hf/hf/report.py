"""Counting what a cache holds."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from tabulate import tabulate
from torch import Tensor

from turboquant_hf.format.layout import KEYS, VALUES
from turboquant_hf.hf.layer import PackedLayer
from turboquant_hf.storage.sequences import Sequences


class LayerReport(NamedTuple):
    layer: int
    packed: int  # tokens a row
    exact: int  # tokens a row, pinned ones included
    key_bits: float  # of code for each coordinate, without scales
    value_bits: float
    nbytes: int  # a tensor that layers share counts toward the first of them
    dense_nbytes: int  # of the same tokens, unpacked
    path: str
    reserved_nbytes: int = 0  # the part of `nbytes` that `max_cache_len` keeps for tokens to come
    dtype: torch.dtype | None = None  # the model's, which `dense_nbytes` is in
    skipped: float = 0.0  # the share of the pages met by fused attention whose values it left unread


def held_tensors(value: Any) -> Iterator[Tensor]:
    """The tensors in a value, however nested in containers, in tensor subclasses or in a packed layer."""
    if hasattr(value, "__tensor_flatten__"):
        yield from held_tensors([getattr(value, name) for name in value.__tensor_flatten__()[0]])
    elif isinstance(value, Tensor):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from held_tensors(item)
    elif isinstance(value, Sequences):
        yield from value.tensors()
    elif isinstance(value, PackedLayer) and value.traced_call:
        yield from value.traced_call.tensors()


def storage_bytes(layer: Any, seen: set[tuple[Any, int]]) -> int:
    """Bytes of any cache layer's allocations, leaving out those in `seen`, which is then extended."""
    held = held_tensors([layer, vars(layer)])
    storages = {(x.device, x.untyped_storage().data_ptr()): x.untyped_storage().nbytes() for x in held if x.dim()}
    total = sum(size for key, size in storages.items() if key not in seen)
    seen.update(storages)
    return total


def _bits(sequences: Sequences, side: int) -> float:
    heads, width, dtype, layout = sequences.geometry.sides[side]
    if not (layout and sequences.is_packed):
        return 8.0 * dtype.itemsize
    if not layout.method.is_allotted:
        return 16 * layout.groups[0].scale_row / width
    coded = [each for row in sequences.rows for each in row.history.stretches if not each[0].is_blank]
    rows = sum(pages * segment.code_rows(side) for segment, pages in coded)
    return 16 * rows / (heads * width * max(sum(pages for _, pages in coded), 1))


def _packed_report(index: int, layer: PackedLayer, sequences: Sequences, nbytes: int) -> LayerReport:
    sides, is_packed, tokens = sequences.geometry.sides, sequences.is_packed, layer.length - layer.visible_from()
    exact = min(max(layer.length - row.history.end + row.tail.shape.pins for row in sequences.rows), tokens)
    dense = len(sequences.rows) * tokens * sum(side.heads * side.width * side.dtype.itemsize for side in sides)
    key_bits, value_bits = (_bits(sequences, side) for side in (KEYS, VALUES))
    path = "exact" if not is_packed else "packed, not yet attended" if layer.path == "exact" else layer.path
    reserved = sequences.reserved_nbytes
    return LayerReport(
        index,
        tokens - exact,
        exact,
        key_bits,
        value_bits,
        nbytes,
        dense,
        path,
        reserved,
        sides[0].dtype,
        sequences.skipped_share,
    )


def layer_reports(layers: Iterable[Any]) -> list[LayerReport]:
    rows, seen = [], set[tuple[Any, int]]()
    for index, layer in enumerate(layers):
        nbytes = storage_bytes(layer, seen)
        if not isinstance(layer, PackedLayer):
            rows.append(LayerReport(index, 0, 0, 0, 0, nbytes, nbytes, f"not packed ({type(layer).__name__})"))
            continue
        layer.catch_up()
        if layer.sequences and layer.length:
            rows.append(_packed_report(index, layer, layer.sequences, nbytes))
        else:
            rows.append(LayerReport(index, 0, 0, 0, 0, nbytes, 0, "empty", nbytes))
    return rows


def render(recipe: str, rows: list[LayerReport]) -> str:
    headers = ("layer", "packed", "exact", "key bits", "value bits", "bytes used", "reserved", "skipped", "attention")
    cells = [
        (*row[:5], row.nbytes - row.reserved_nbytes, row.reserved_nbytes, f"{row.skipped:.0%}", row.path)
        for row in rows
    ]
    reserved, dense = sum(row.reserved_nbytes for row in rows), sum(row.dense_nbytes for row in rows)
    used = sum(row.nbytes for row in rows) - reserved
    total = f"total: {used:,} bytes used"
    if dtypes := sorted({str(row.dtype).removeprefix("torch.") for row in rows if row.dtype}):
        total += f", against {dense:,} in {' and '.join(dtypes)} ({dense / used:.2f}x)"
    if reserved:
        total += f"; {reserved:,} more reserved, so {used + reserved:,} held"
    return f"recipe: {recipe}\n{tabulate(cells, headers, floatfmt='.3g', intfmt=',')}\n{total}"
