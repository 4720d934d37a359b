"""The GPU back end: launchers for the Triton kernels. `backend.Backend` documents them."""

from collections.abc import Callable, Sequence
from functools import cache, wraps
from typing import Any, TypeVar

import torch
from torch import Tensor
from triton import cdiv

from turboquant_hf.format.bases import Encoder
from turboquant_hf.format.layout import KEYS, MOST_HEAD_WIDTH, PAGE, VALUES, Layout
from turboquant_hf.kernels import reference
from turboquant_hf.kernels.gpu import attention, copying, encoding, halves, settings, vectors
from turboquant_hf.kernels.gpu.addressing import Call, Layer
from turboquant_hf.kernels.gpu.launching import Launcher
from turboquant_hf.kernels.gpu.settings import BLOCK, books, pieces, warps_for
from turboquant_hf.kernels.tables import Geometry, Queries, Side, Tables, broadcast_strides, page_addresses

NAME = "triton"
FOLLOWS_ADDRESSES = True
IS_ASYNCHRONOUS = True
# Plain vectors can be wider than any tile of the fused encode.
quantize = reference.quantize

# Six or so programs are resident on each of about 130 multiprocessors; this is two waves of them.
_PROGRAMS = 1536
# A split pays for two changes of basis, which read as much as four pages.
_FEWEST_PAGES = 4

T = TypeVar("T")
_launchers: dict[tuple[Any, ...], Any] = {}


def _once(make: Callable[..., T]) -> Callable[..., T]:
    """Keep launchers, by arguments that say all that their kernels are compiled for, dtypes included."""

    @wraps(make)
    def find(*key: Any) -> T:
        if (found := _launchers.get((make, key))) is None:
            found = _launchers[make, key] = make(*key)
        return found

    return find


def serves(side: Side) -> bool:
    is_scalar = not side.layout or side.layout.method.is_scalar
    return (
        is_scalar and 0 < side.width <= MOST_HEAD_WIDTH and side.dtype in (torch.float32, torch.bfloat16, torch.float16)
    )


def prepare(geometry: Geometry, device: torch.device) -> None:
    for layout in geometry.layouts:
        books(layout, device)


def split_pages(head_pages: int) -> int:
    return max(cdiv(head_pages, _PROGRAMS), _FEWEST_PAGES)


def rounds_to_bytes(geometry: Geometry) -> bool:
    return False


def outruns_sdpa(geometry: Geometry, packed: int, exact: int) -> bool:
    return False


def _strided(tensor: Tensor) -> tuple[Tensor, tuple[int, int, int]]:
    """A `Strided`."""
    if (strides := tensor.stride())[3] != 1:
        strides = (tensor := tensor.contiguous()).stride()
    batch, heads, count, _ = tensor.shape
    return tensor, (strides[0] if batch > 1 else 0, strides[1] if heads > 1 else 0, strides[2] if count > 1 else 0)


def _layer(tables: Tables) -> tuple[Any, ...]:
    return tuple(Layer(tables.table, tables.lengths, *tables.lengths.shape))


def _call(tables: Tables, queries: Queries, side: int) -> tuple[Call, tuple[int, int]]:
    """The call's numbers, and the last two axes of its grids."""
    geometry, (_, query_heads, count, _) = tables.geometry, queries.vectors.shape
    heads = geometry.sides[side].heads
    group, tokens = query_heads // heads, queries.tokens
    call = Call(group, count, tokens, queries.origin, queries.size, geometry.sliding_window, int(queries.notes))
    return call, (heads, -(-group * (count if queries.starts is None else tokens) // BLOCK))


def _partials_size(tables: Tables, blocks: tuple[int, int]) -> int:
    return max(tables.extent.splits, 1) * blocks[0] * blocks[1] * (tables.geometry.sides[VALUES].width + 2) * BLOCK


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


@_once
def _attending(
    geometry: Geometry, device: torch.device, one_mask_row: bool, is_masked: bool, *dtypes: Any
) -> tuple[Launcher | None, Launcher]:
    layouts, shape = geometry.layouts, settings.shape(geometry.sides[KEYS], geometry.sides[VALUES], one_mask_row)
    warps = warps_for(layouts, is_masked)
    splits = Launcher(attention.attend_splits, device, warps, *(pieces(layout, warps) for layout in layouts), shape)
    return splits if layouts else None, Launcher(attention.attend_finish, device, 4, shape)


class _Attention:
    """All of an attention call that stays the same from step to step."""

    def __init__(self, tables: Tables, queries: Queries, mask_dtype: torch.dtype | None, one_mask_row: bool) -> None:
        query, geometry, extent = queries.vectors, tables.geometry, tables.extent
        is_masked = mask_dtype is not None or queries.starts is not None
        self.splits, self.finish = _attending(
            geometry, query.device, one_mask_row, is_masked, query.dtype, mask_dtype, queries.starts is None
        )
        self.layer, (self.call, blocks) = _layer(tables), _call(tables, queries, KEYS)
        self.plain_call = tuple(self.call)
        self.split_grid, self.row_grid = (extent.splits, *blocks), (extent.rows, *blocks)
        self.books = [tuple(books(layout, query.device)) for layout in geometry.layouts]
        self.partials = _partials_size(tables, blocks)
        self.out_shape = (*query.shape[:3], geometry.sides[VALUES].width)
        self.out_strides = broadcast_strides(torch.empty(self.out_shape, device="meta"))


def attend(tables: Tables, queries: Queries) -> Tensor:
    query, tokens, origin, _, scale, mask, starts, notes = queries
    masking = None
    kind: tuple[torch.dtype | None, bool] = (None, True)
    if mask is not None:
        masking = _strided(mask.view(torch.uint8) if mask.dtype == torch.bool else mask)
        kind = (mask.dtype, not any(masking[1][1:]))
    if not (plan := tables.plans.get(key := (query.shape, query.dtype, tokens, notes, kind, starts is None))):
        plan = tables.plans[key] = _Attention(tables, queries, *kind)
    out, partials = query.new_empty(plan.out_shape), query.new_empty(plan.partials, dtype=torch.float32)
    call = plan.plain_call if origin == plan.call.origin else plan.call._replace(origin=origin)
    shared = (plan.layer, call, _strided(query), masking, starts, float(scale), partials)
    # Before there is any page the grid is empty and nothing is launched, but the kernel is compiled now and not later.
    if plan.splits:
        plan.splits(plan.split_grid, *shared, *plan.books)
    plan.finish(plan.row_grid, *shared, (out, plan.out_strides))
    return out


@_once
def _half(side: Side, device: torch.device, on_splits: Any, on_rows: Any, dtype: torch.dtype) -> tuple[Any, Launcher]:
    shape = settings.shape(side, side)
    warps = warps_for([side.layout] if side.layout else [], masked=True)
    splits = side.layout and Launcher(on_splits, device, warps, pieces(side.layout, warps), shape)
    return splits, Launcher(on_rows, device, 4, shape)


def logits(tables: Tables, queries: Queries) -> Tensor:
    query, side, (call, blocks) = queries.vectors, tables.geometry.sides[KEYS], _call(tables, queries, KEYS)
    splits, exact = _half(side, query.device, halves.score_splits, halves.score_exact, query.dtype)
    shared, out = (_layer(tables), call, _strided(query)), query.new_zeros(*query.shape[:3], queries.size)
    if splits:
        splits((tables.extent.splits, *blocks), *shared, _strided(out), books(side.layout, query.device))
    exact((tables.extent.rows, *blocks), *shared, float(queries.scale), _strided(out))
    return out


def weighted_sum(tables: Tables, weights: Queries) -> Tensor:
    shares, side, (call, blocks) = weights.vectors, tables.geometry.sides[VALUES], _call(tables, weights, VALUES)
    splits, finish = _half(side, shares.device, halves.sum_splits, halves.sum_finish, shares.dtype)
    shared = (
        _layer(tables),
        call,
        _strided(shares),
        shares.new_empty(_partials_size(tables, blocks), dtype=torch.float32),
    )
    out = shares.new_empty(*shares.shape[:3], side.width)
    if splits:
        splits((tables.extent.splits, *blocks), *shared, books(side.layout, shares.device))
    finish((tables.extent.rows, *blocks), *shared, tables.extent.splits if splits else 0, _strided(out))
    return out


@_once
def _dequantizing(side: Side, index: int, device: torch.device) -> tuple[Any, Launcher]:
    warps = 8 if side.width > 128 or (side.layout and side.layout.sketch) else 4
    splits = side.layout and Launcher(
        copying.dequantize_splits, device, warps, pieces(side.layout, 4), side.width, index
    )
    return splits, Launcher(copying.dequantize_exact, device, 4, side.width, index)


def dequantize(tables: Tables, side: int, origin: int, first_head: int, out: Tensor) -> None:
    (rows, heads, size, width), extent, own = out.shape, tables.extent, tables.geometry.sides[side]
    splits, exact = _dequantizing(own, side, out.device)
    shared = (_layer(tables), _strided(out), origin, size, first_head)
    if splits:
        splits((extent.splits, heads, cdiv(width, copying.CHANNELS.value)), *shared, books(own.layout, out.device))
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
    if layout.sketch and layout.padded > 256:  # the projection's operands would pass 64 KB of shared memory
        return reference.encode(layout, vectors, means, encoder)
    (batch, heads, tokens, _), device = vectors.shape, vectors.device
    plan, levels = _encoding_tables(layout, device)
    plan, pages = (plan, (heads, layout.rows)) if encoder.plan is None else (encoder.plan, (1, encoder.page_rows))
    words = vectors.new_empty(tokens // PAGE, batch, *pages, PAGE, dtype=torch.int16)
    operands = [None if x is None else _own(x) for x in (vectors, means, *encoder[:3], plan)]
    numbers = (
        encoding.Owners(*encoder.matrix.shape[:2]),
        encoding.Rows(pages[1], layout.groups[-1].row, int(layout.method.is_allotted)),
    )
    launcher = _encoding(settings.encoding_format(layout), device, layout.sketch, vectors.dtype)
    launcher((tokens // encoding.TOKENS.value, heads, batch), *operands, levels, words, *numbers)
    return words


@_once
def _on_vectors(kernel: Any, layout: Layout, device: torch.device) -> Launcher:
    if kernel is vectors.unpack:
        return Launcher(kernel, device, 8, pieces(layout, 4), layout.rows)
    warps = min(warps_for([layout]), 4)
    return Launcher(kernel, device, warps, pieces(layout, warps), layout.columns)


def unpack(layout: Layout, slab: Tensor) -> Tensor:
    out = slab.new_empty(layout.columns, len(slab) * PAGE, dtype=torch.float32)
    _on_vectors(vectors.unpack, layout, slab.device)((len(slab), 1, 1), _own(slab), books(layout, slab.device), out)
    return out.mT


def _product(kernel: Any, layout: Layout, slabs: Sequence[Tensor], count: int, operand: Tensor) -> Tensor:
    device, queries, pages = operand.device, len(operand), cdiv(count, PAGE)
    table = torch.from_numpy(page_addresses(slabs)).to(device, non_blocking=True)
    step = split_pages(pages * cdiv(queries, vectors.BLOCK.value))
    grid = (cdiv(pages, step), cdiv(queries, vectors.BLOCK.value), 1)
    out = operand.new_empty((queries, count) if kernel is vectors.score else (grid[0], queries, layout.columns))
    _on_vectors(kernel, layout, device)(grid, table, books(layout, device), _own(operand), out, step, count, queries)
    return out


def score(layout: Layout, slabs: Sequence[Tensor], count: int, coded: Tensor) -> Tensor:
    return _product(vectors.score, layout, slabs, count, coded.float())


def accumulate(layout: Layout, slabs: Sequence[Tensor], weights: Tensor) -> Tensor:
    largest = weights.abs().amax(-1, keepdim=True).float().clamp_min(1e-30)
    return _product(vectors.accumulate, layout, slabs, weights.shape[1], weights / largest).sum(0) * largest
