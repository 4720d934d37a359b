"""Counting what a cache holds."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from tabulate import tabulate
from torch import Tensor

from turboquant_hf.hf.layer import PackedLayer
from turboquant_hf.pages import Tokens
from turboquant_hf.paging import tensors


class LayerReport(NamedTuple):
    layer: int
    packed: int  # tokens a row
    exact: int  # tokens a row, pinned ones included
    key_bits: float  # of code for each coordinate, without scales
    value_bits: float
    nbytes: int  # a tensor that layers share counts toward the first of them
    dense_nbytes: int  # of the same tokens, unpacked
    path: str


def held_tensors(value: Any) -> Iterator[Tensor]:
    """The tensors in a value, however nested in containers, in tensor subclasses or in a packed layer."""
    if hasattr(value, "__tensor_flatten__"):
        yield from held_tensors([getattr(value, name) for name in value.__tensor_flatten__()[0]])
    elif isinstance(value, Tensor):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from held_tensors(item)
    elif isinstance(value, PackedLayer):
        value.settle()
        yield from value.store.tensors()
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


def layer_reports(layers: Iterable[Any]) -> list[LayerReport]:
    rows, seen = [], set[tuple[Any, int]]()
    for index, layer in enumerate(layers):
        nbytes = storage_bytes(layer, seen)
        if not isinstance(layer, PackedLayer):
            rows.append(LayerReport(index, 0, 0, 0, 0, nbytes, nbytes, f"not packed ({type(layer).__name__})"))
        elif not (store := layer.store).sides:
            rows.append(LayerReport(index, 0, 0, 0, 0, nbytes, nbytes, "empty"))
        else:
            tokens = store.length - store.visible_from(store.length)
            pins = max(side.pins.shape[2] for side in store.sides)
            exact = min(store.length - store.packed_end + pins, tokens)
            dense = sum(side.exact[:, :, :1].nbytes for side in store.sides) * tokens
            key_bits, value_bits = map(_bits, store.sides)
            rows.append(LayerReport(index, tokens - exact, exact, key_bits, value_bits, nbytes, dense, layer.path))
    return rows


def render(recipe: str, rows: list[LayerReport]) -> str:
    headers = ("layer", "packed", "exact", "key bits", "value bits", "bytes", "attention")
    table = tabulate([(*row[:6], row.path) for row in rows], headers, floatfmt=".3g", intfmt=",")
    total, dense = sum(row.nbytes for row in rows), sum(row.dense_nbytes for row in rows)
    ratio = f", against {dense:,} unpacked ({dense / total:.2f}x)" if total else ""
    return f"recipe: {recipe}\n{table}\ntotal: {total:,} bytes{ratio}"
