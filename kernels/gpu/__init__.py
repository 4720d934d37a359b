"""The GPU back end: launchers for the Triton kernels. `backend.Backend` documents them."""

import math
from collections.abc import Callable, Sequence
from functools import cache, wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import cdiv

from turboquant_hf.format.bases import Encoder
from turboquant_hf.format.layout import KEYS, MOST_HEAD_WIDTH, PAGE, VALUES, Layout
from turboquant_hf.kernels import reference
from turboquant_hf.kernels.gpu import attention, copying, encoding, halves, merging, settings, vectors
from turboquant_hf.kernels.gpu.addressing import Call, Layer
from turboquant_hf.kernels.gpu.launching import Launcher
from turboquant_hf.kernels.gpu.settings import books, pieces
from turboquant_hf.kernels.tables import Geometry, Queries, Side, Tables, broadcast_strides, page_addresses

NAME = "triton"
FOLLOWS_ADDRESSES = True
IS_ASYNCHRONOUS = True
MOST_TOKENS = 1024
# Plain vectors can be wider than any tile of the fused encode.
quantize = reference.quantize

# A head's queries from which on they are taken in large blocks.
_MANY_QUERIES = 65
# Programs that share a row's exact tokens, for each small block of queries.
_EXACT_PARTS = 4

_launchers: dict[tuple[Any, ...], Any] = {}


def _once[T](make: Callable[..., T]) -> Callable[..., T]:
    """Keep launchers, by arguments that say all that their kernels are compiled for, dtypes included."""

    @wraps(make)
    def find(*key: Any) -> T:
        if (found := _launchers.get((make, key))) is None:
            found = _launchers[make, key] = make(*key)
        return found

    return find


def serves(side: Side) -> bool:
    return 0 < side.width <= MOST_HEAD_WIDTH and side.dtype in (torch.float32, torch.bfloat16, torch.float16)


def prepare(geometry: Geometry, device: torch.device) -> None:
    for layout in geometry.layouts:
        books(layout, device)


def split_pages(device: torch.device, head_pages: int, tokens: int = 1) -> int:
    return settings.gpu_of(device).split_pages(head_pages, tokens)


def rounds_to_bytes(geometry: Geometry) -> bool:
    return False


def outruns_sdpa(tables: Tables, packed: int, exact: int, queries: int) -> bool:
    """SDPA has the better loop for exact tokens, and so keeps a long prompt that follows a short past."""
    return packed >= exact and settings.gpu_of(tables.table.device).has_tensor_cores


def _strided(tensor: Tensor) -> tuple[Tensor, tuple[int, int, int]]:
    """A `Strided`."""
    if (strides := tensor.stride())[3] != 1:
        strides = (tensor := tensor.contiguous()).stride()
    batch, heads, count, _ = tensor.shape
    return tensor, (strides[0] if batch > 1 else 0, strides[1] if heads > 1 else 0, strides[2] if count > 1 else 0)


def _layer(tables: Tables) -> tuple[Any, ...]:
    return tuple(Layer(tables.table, tables.lengths, *tables.lengths.shape))


def _rows(tables: Tables, queries: Queries, side: int) -> int:
    """The most queries that a KV head has."""
    _, query_heads, count, _ = queries.vectors.shape
    return query_heads // tables.geometry.sides[side].heads * (count if queries.starts is None else queries.tokens)


class _Plan:
    """All of a call that stays the same from step to step."""

    def __init__(self, tables: Tables, queries: Queries, side: int, launchers: tuple[Any, Launcher]) -> None:
        (_, query_heads, count, _), geometry, extent = queries.vectors.shape, tables.geometry, tables.extent
        (heads, _, _, layout), width = geometry.sides[side], geometry.sides[VALUES].width
        self.first, self.second, block = *launchers, launchers[1].constants[-1].block
        blocks, splits = cdiv(rows := _rows(tables, queries, side), block), extent.splits if layout else 0
        exact_parts = _EXACT_PARTS if rows < _MANY_QUERIES else 1
        self.layer, self.books = _layer(tables), [tuple(books(x.layout, tables.table.device)) for x in geometry.sides]
        self.call = Call(
            query_heads // heads,
            count,
            queries.tokens,
            queries.origin,
            queries.size,
            geometry.sliding_window,
            int(queries.notes),
            splits,
            exact_parts,
        )
        self.plain_call = tuple(self.call)
        self.parts = (splits + extent.rows * exact_parts, heads, blocks)
        self.merges = (extent.rows * cdiv(width, merging.CHANNELS.value), heads, blocks)
        self.results, self.out_shape = math.prod(self.parts) * (width + 2) * block, (*queries.vectors.shape[:3], width)
        self.out_strides = broadcast_strides(torch.empty(self.out_shape, device="meta"))


@_once
def _appending(geometry: Geometry, device: torch.device, is_ragged: bool) -> Launcher:
    return Launcher(copying.append, device, 1, *(settings.Sizes(side.heads, side.width) for side in geometry.sides))


def append(tables: Tables, keys: Tensor, values: Tensor, starts: Tensor | None) -> None:
    if not (plan := tables.plans.get(is_ragged := starts is not None)):
        layer = _layer(tables)
        plan = tables.plans[is_ragged] = (
            _appending(tables.geometry, keys.device, is_ragged),
            (*tables.lengths.shape, 1),
            layer,
        )
    launcher, grid, layer = plan
    launcher(grid, layer, _strided(keys), _strided(values), starts, keys.shape[2])


class _Kind(NamedTuple):
    """Of a call: what its kernels are compiled for."""

    dtype: torch.dtype
    mask_dtype: torch.dtype | None
    one_mask_row: bool
    is_ragged: bool
    softens: bool
    sinks_dtype: torch.dtype | None


@_once
def _attending(geometry: Geometry, device: torch.device, kind: _Kind, block: int) -> tuple[Launcher, Launcher]:
    gpu, (keys, values) = settings.gpu_of(device), geometry.sides
    tiles = settings.tiling(gpu, geometry.sides, bool(kind.mask_dtype) or kind.is_ragged or kind.softens, block)
    shape = settings.shape(gpu, keys, values, tiles, kind.dtype)
    own = shape._replace(
        one_mask_row=kind.one_mask_row, softens=kind.softens, skips=geometry.skip > 0 and block < settings.BLOCKS[-1]
    )
    cuts, registers = (pieces(x.layout, tiles) for x in geometry.sides), settings.attention_registers(own)
    parts = Launcher(attention.attend_parts, device, tiles.warps, *cuts, own, registers=registers)
    return parts, Launcher(merging.merge, device, 4, shape)


def attend(tables: Tables, queries: Queries) -> Tensor:
    query, tokens, origin, _, scale, mask, starts, notes, softcap, sinks = queries
    masking, mask_dtype, one_mask_row, sinks_dtype = None, None, True, None
    if mask is not None:
        masking = _strided(mask.view(torch.uint8) if mask.dtype == torch.bool else mask)
        mask_dtype, one_mask_row = mask.dtype, not any(masking[1][1:])
    if sinks is not None:
        sinks, sinks_dtype = _own(sinks), sinks.dtype
    kind = (query.dtype, mask_dtype, one_mask_row, starts is not None, softcap > 0, sinks_dtype)
    if not (plan := tables.plans.get(key := (query.shape, tokens, notes, kind))):
        rows = _rows(tables, queries, KEYS)
        block = settings.BLOCKS[(rows > settings.BLOCKS[0]) + (rows >= _MANY_QUERIES)]
        launchers = _attending(tables.geometry, query.device, _Kind(*kind), block)
        plan = tables.plans[key] = _Plan(tables, queries, KEYS, launchers)
    out, results = query.new_empty(plan.out_shape), query.new_empty(plan.results, dtype=torch.float32)
    call = plan.plain_call if origin == plan.call.origin else plan.call._replace(origin=origin)
    factors = (float(scale), float(softcap), tables.geometry.skip)
    plan.first(plan.parts, plan.layer, call, factors, _strided(query), masking, starts, results, *plan.books)
    plan.second(plan.merges, plan.layer, call, starts, sinks, results, (out, plan.out_strides))
    return out


@_once
def _half(side: Side, index: int, device: torch.device, dtype: torch.dtype) -> tuple[Launcher, Launcher]:
    tiles = settings.tiling(gpu := settings.gpu_of(device), (side,), is_masked=True)._replace(tiers=8)
    first, second = (halves.score_splits, halves.score_exact) if index == KEYS else (halves.sum_parts, merging.merge)
    shape = settings.shape(gpu, side, side, tiles, dtype)
    return Launcher(first, device, tiles.warps, pieces(side.layout, tiles), shape), Launcher(second, device, 4, shape)


def _half_plan(tables: Tables, queries: Queries, side: int) -> _Plan:
    vectors = queries.vectors
    if not (plan := tables.plans.get(key := (side, vectors.shape[:3], vectors.dtype, queries.tokens, queries.notes))):
        launchers = _half(tables.geometry.sides[side], side, vectors.device, vectors.dtype)
        plan = tables.plans[key] = _Plan(tables, queries, side, launchers)
    plan.call = plan.call._replace(origin=queries.origin, size=queries.size)
    return plan


def logits(tables: Tables, queries: Queries) -> Tensor:
    query, plan = queries.vectors, _half_plan(tables, queries, KEYS)
    shared, out = (plan.layer, plan.call, _strided(query)), query.new_zeros(*query.shape[:3], queries.size)
    if tables.geometry.sides[KEYS].layout:
        plan.first((plan.call.splits, *plan.parts[1:]), *shared, _strided(out), plan.books[KEYS])
    plan.second((tables.extent.rows, *plan.parts[1:]), *shared, float(queries.scale), _strided(out))
    return out


def weighted_sum(tables: Tables, weights: Queries) -> Tensor:
    shares, plan = weights.vectors, _half_plan(tables, weights, VALUES)
    out, results = shares.new_empty(plan.out_shape), shares.new_empty(plan.results, dtype=torch.float32)
    plan.first(plan.parts, plan.layer, plan.call, _strided(shares), results, plan.books[VALUES])
    plan.second(plan.merges, plan.layer, plan.call, None, None, results, (out, plan.out_strides))
    return out


@_once
def _dequantizing(side: Side, index: int, device: torch.device) -> tuple[Any, Launcher]:
    tiles = settings.tiling(settings.gpu_of(device), (side,), is_masked=True, block=settings.BLOCKS[-1])
    splits = side.layout and Launcher(
        copying.dequantize_splits, device, tiles.warps, pieces(side.layout, tiles), side.width, index, tiles.block
    )
    return splits, Launcher(copying.dequantize_exact, device, 4, side.width, index)


def dequantize(tables: Tables, side: int, origin: int, first_head: int, out: Tensor) -> None:
    (rows, heads, size, width), extent, own = out.shape, tables.extent, tables.geometry.sides[side]
    splits, exact = _dequantizing(own, side, out.device)
    shared = (_layer(tables), _strided(out), origin, size, first_head)
    if splits:
        splits((extent.splits, heads, cdiv(width, splits.constants[-1])), *shared, books(own.layout, out.device))
    exact((rows, heads, cdiv(extent.key_slots if side == KEYS else extent.value_slots, copying.SLOTS.value)), *shared)


@cache
def _encoding_tables(layout: Layout, device: torch.device) -> tuple[Tensor, Tensor]:
    plan, levels = (torch.from_numpy(x).to(device, non_blocking=True) for x in (layout.chunk_plan, layout.levels))
    return plan, levels


@_once
def _encoding(form: encoding.Format, device: torch.device, has_projection: bool, dtype: torch.dtype) -> Launcher:
    return Launcher(encoding.encode, device, 4 if form.padded <= 128 else 8, form)


def _own(tensor: Tensor) -> Tensor:
    """Contiguous and aligned."""
    is_ready = tensor.is_contiguous() and tensor.data_ptr() % 16 == 0
    return tensor if is_ready else tensor.clone(memory_format=torch.contiguous_format)


def encode(layout: Layout, vectors: Tensor, means: Tensor, encoder: Encoder) -> Tensor:
    # So wide a projection's operands would pass 64 KB of shared memory.
    if not (method := layout.method).is_scalar or (layout.sketch and layout.padded > 256):
        return reference.encode(layout, vectors, means, encoder)
    (batch, heads, tokens, _), device = vectors.shape, vectors.device
    plan, levels = _encoding_tables(layout, device)
    plan, pages = (plan, (heads, layout.rows)) if encoder.plan is None else (encoder.plan, (1, encoder.page_rows))
    words = vectors.new_empty(tokens // PAGE, batch, *pages, PAGE, dtype=torch.int16)
    operands = [None if x is None else _own(x) for x in (vectors, means, *encoder[:3], plan)]
    numbers = (
        encoding.Owners(*encoder.matrix.shape[:2]),
        encoding.Rows(pages[1], layout.groups[-1].row, int(method.is_allotted), int(method.has_byte_scales)),
    )
    launcher = _encoding(
        settings.encoding_format(settings.gpu_of(device), layout), device, layout.sketch, vectors.dtype
    )
    launcher((tokens // encoding.TOKENS.value, heads, batch), *operands, levels, words, *numbers)
    return words


@_once
def _on_vectors(kernel: Any, layout: Layout, device: torch.device) -> Launcher:
    tiles = settings.tiling(settings.gpu_of(device), (Side(1, layout.width, torch.float32, layout),), is_masked=False)
    if kernel is vectors.unpack:
        return Launcher(kernel, device, 8, pieces(layout, tiles), layout.rows)
    return Launcher(kernel, device, tiles.warps, pieces(layout, tiles), layout.columns)


def unpack(layout: Layout, slab: Tensor) -> Tensor:
    out = slab.new_empty(layout.columns, len(slab) * PAGE, dtype=torch.float32)
    _on_vectors(vectors.unpack, layout, slab.device)((len(slab), 1, 1), _own(slab), books(layout, slab.device), out)
    return out.mT


def _product(kernel: Any, layout: Layout, slabs: Sequence[Tensor], count: int, operand: Tensor) -> Tensor:
    device, queries, pages = operand.device, len(operand), cdiv(count, PAGE)
    table = torch.from_numpy(page_addresses(slabs)).to(device, non_blocking=True)
    step = split_pages(device, pages * cdiv(queries, vectors.BLOCK.value))
    grid = (cdiv(pages, step), cdiv(queries, vectors.BLOCK.value), 1)
    out = operand.new_empty((queries, count) if kernel is vectors.score else (grid[0], queries, layout.columns))
    _on_vectors(kernel, layout, device)(grid, table, books(layout, device), _own(operand), out, step, count, queries)
    return out


def score(layout: Layout, slabs: Sequence[Tensor], count: int, coded: Tensor) -> Tensor:
    return _product(vectors.score, layout, slabs, count, coded.float())


def accumulate(layout: Layout, slabs: Sequence[Tensor], weights: Tensor) -> Tensor:
    largest = weights.abs().amax(-1, keepdim=True).float().clamp_min(1e-30)
    return _product(vectors.accumulate, layout, slabs, weights.shape[1], weights / largest).sum(0) * largest
