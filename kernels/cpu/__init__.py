"""The CPU back end: launchers for the Numba kernels. `backend.Backend` documents them."""

import math
from collections.abc import Iterator, Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from turboquant_hf.format.bases import Encoder
from turboquant_hf.format.layout import KEYS, PAGE, VALUES, Layout, pages_for
from turboquant_hf.kernels import reference
from turboquant_hf.kernels.cpu import (
    attention,
    calls,
    copying,
    dense,
    encoding,
    floats,
    forms,
    integer_keys,
    integer_values,
    ladders,
    softmax,
    vectors,
)
from turboquant_hf.kernels.cpu.forms import Form
from turboquant_hf.kernels.cpu.threads import launch
from turboquant_hf.kernels.tables import (
    ROW,
    ROW_WORDS,
    SPLIT,
    SPLIT_WORDS,
    Geometry,
    Queries,
    Side,
    Tables,
    broadcast_strides,
    page_addresses,
    with_dense_vectors,
)

NAME = "numba"
FOLLOWS_ADDRESSES = True
IS_ASYNCHRONOUS = False
MOST_TOKENS = 64

_MOST_QUERIES = 4  # 16 accumulators, which is half the registers
_MOST_PAGES = 32  # a split's scores stay in L2
# A head's queries from which on the float loops lose more than dequantizing costs.
_REPAYING_QUERIES = 192
# Enough pages for efficient matrix products, few enough that the float32 copy stays in cache.
_DEQUANTIZED_PAGES = 16
# Float32 copies of this size stay in cache too, and leave only small holes in the heap.
_ENCODED_ELEMENTS = 2**18


def serves(side: Side) -> bool:
    return side.dtype in (torch.float32, torch.bfloat16, torch.float16)


def prepare(geometry: Geometry, device: torch.device) -> None:
    """It has none."""


def split_pages(device: torch.device, head_pages: int, tokens: int = 1) -> int:
    """Long splits, since each pays for a change of basis, but enough to keep the threads level."""
    return min(max(-(-head_pages * tokens // (3 * torch.get_num_threads())), 4), _MOST_PAGES)


def _takes_bytes(layout: Layout, form: Form) -> bool:
    return form.depth > 0 and (layout.method.is_allotted or ladders.suit(layout))


def rounds_to_bytes(geometry: Geometry) -> bool:
    return any(_takes_bytes(layout, forms.chosen()) for layout in geometry.layouts)


def outruns_sdpa(tables: Tables, packed: int, exact: int, queries: int) -> bool:
    """It does on packed tokens, given bytes or wide vectors. With those, SDPA is far ahead on exact tokens."""
    if forms.has_matrix_units():
        return False
    if forms.chosen().lanes == 16:
        return packed >= 4 * exact
    return 2 * packed >= exact and (rounds_to_bytes(tables.geometry) or queries <= _REPAYING_QUERIES)


def _block(queries: int, most: int = _MOST_QUERIES) -> int:
    """The smallest block that covers them in the fewest passes over the pages."""
    return -(-queries // -(-queries // most))


@cache
def _most_queries(geometry: Geometry, form: Form) -> int:
    """Angles cost more to decode than the loads that a larger block adds. AVX2's 16-bit sums have registers for six."""
    if geometry.layouts and not any(layout.method.is_scalar for layout in geometry.layouts):
        return min(2 * _MOST_QUERIES, form.lanes)
    return 6 if form == Form(8, 2) and all(_takes_bytes(x, form) for x in geometry.layouts) else _MOST_QUERIES


def _tokens(x: Tensor) -> bytes:
    return copying.pack_tokens(x.data_ptr(), x.itemsize, *x.shape, *x.stride()[:3])


def append(tables: Tables, keys: Tensor, values: Tensor, starts: Tensor | None) -> None:
    keys, values, lengths = with_dense_vectors(keys), with_dense_vectors(values), tables.lengths
    sources = _tokens(keys) + _tokens(values)
    copying.append(tables.table.data_ptr(), lengths.data_ptr(), *lengths.shape, sources, _address(starts))


@cache
def _routines(geometry: Geometry, block: int, has_pages: bool, form: Form) -> bytes:
    def of(side: int) -> calls.Routines:
        (_, width, dtype, layout), lanes = geometry.sides[side], form.lanes
        product = dense.dots if side == KEYS else dense.sums
        on_logits = softmax.exponentiate(lanes), softmax.soften(lanes)
        routines = calls.Routines(width, dtype.itemsize, product(dtype, width, block, lanes), *on_logits)
        if not (has_pages and layout):
            return routines
        routines = routines._replace(
            padded=layout.padded,
            columns=layout.columns,
            lanes=lanes,
            depth=form.depth,
            basis=product(torch.int8 if geometry.is_allotted else torch.bfloat16, layout.padded, block, lanes),
            mean=dense.dots(torch.bfloat16, layout.padded, block, lanes),
            is_allotted=geometry.is_allotted,
            refined=product(torch.float32, width, block, lanes) if geometry.is_allotted else 0,
        )
        if not _takes_bytes(layout, form):
            in_floats = floats.score_page if side == KEYS else floats.sum_page
            return routines._replace(floats=in_floats(layout, block, lanes))
        if stated := None if geometry.is_allotted else layout:
            _, heights, plan = ladders.of(layout)
            routines = routines._replace(heights=heights.data_ptr(), plan=plan.data_ptr())
        if side == KEYS:
            return routines._replace(integers=integer_keys.score_page(stated, block, form))
        if stated:  # Rungs times weights need sums of 32 bits.
            return routines._replace(integers=integer_values.sum_pages(stated, layout.columns, block, Form(lanes, 4)))
        wide = floats.sum_page(layout, block, lanes, integer_values.MOST_VALUE_BITS + 1)
        return routines._replace(integers=integer_values.sum_pages(None, layout.columns, block, form), floats=wide)

    return np.array([of(KEYS), of(VALUES)], calls.ROUTINES).tobytes()


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _run(mode: int, tables: Tables, queries: Queries) -> Tensor:
    vectors, tokens, origin, size, scale, mask, starts, notes, softcap, sinks = queries
    geometry, extent, form = tables.geometry, tables.extent, forms.chosen()
    is_native = vectors.dtype == torch.float32 or (vectors.dtype == torch.bfloat16 and mode == calls.ATTEND)
    given, masking = (vectors if is_native else vectors.float()).contiguous(), calls.NO_MASK
    (rows, query_heads, count, _), values = given.shape, geometry.sides[VALUES]
    if mode == calls.LOGITS:
        out = given.new_zeros(rows, query_heads, count, size)
    else:
        out = given.new_empty(rows, query_heads, count, values.width)
    if mask is not None:
        mask = with_dense_vectors(mask if mask.dtype == torch.bool else mask.float())
        strides = (stride * mask.itemsize for stride in broadcast_strides(mask))
        masking = calls.Masking(mask.data_ptr(), mask.dtype == torch.bool, *strides)
    if sinks is not None:
        sinks = sinks.float().contiguous()
    heads = geometry.sides[KEYS].heads
    if mode == calls.WEIGHTED_SUM:  # Weights that a model hands in may be negative.
        heads, form = values.heads, Form(form.lanes)
    asked = max(query_heads // heads * (count if starts is None else tokens), 1)
    block = _block(asked, _most_queries(geometry, form))
    call = calls.Call(
        mode=mode,
        table=tables.table.data_ptr(),
        lengths=tables.lengths.data_ptr(),
        lengths_stride=tables.lengths.stride(0),
        rows=extent.rows,
        heads=heads,
        sliding_window=geometry.sliding_window,
        vectors=given.data_ptr(),
        out=out.data_ptr(),
        itemsize=given.itemsize,
        group=query_heads // heads,
        queries=count,
        block=block,
        tokens=tokens,
        origin=origin,
        size=size,
        notes=notes,
        starts=_address(starts),
        sinks=_address(sinks),
        scale=scale,
        softcap=softcap,
        skip=geometry.skip,
    )
    blocks, routines = -(-asked // block), _routines(geometry, block, extent.splits > 0, form)
    results = np.empty((heads, blocks, extent.splits + extent.rows, block, values.width + 2), np.float32)
    progress = np.zeros((extent.rows, heads, blocks, 2), np.int64)
    launch(attention.attend, calls.pack(*call, *masking), routines, results, progress)
    return out if is_native else out.to(vectors.dtype)


def attend(tables: Tables, queries: Queries) -> Tensor:
    return _run(calls.ATTEND, tables, queries)


def logits(tables: Tables, queries: Queries) -> Tensor:
    return _run(calls.LOGITS, tables, queries)


def weighted_sum(tables: Tables, weights: Queries) -> Tensor:
    return _run(calls.WEIGHTED_SUM, tables, weights)


def _stretches(splits: np.ndarray, side: int) -> Iterator[tuple[np.ndarray, int]]:
    """Splits joined for as long as their row and frame stay the same: the first of each, and the count of pages."""
    frames, first, pages = splits["frames"][:, side], 0, splits["pages"].tolist()
    joins = ((splits["row"][1:] == splits["row"][:-1]) & (frames[1:] == frames[:-1])).tolist()
    for index, goes_on in enumerate([*joins, False][: len(splits)]):
        if not goes_on or sum(pages[first : index + 2]) > _DEQUANTIZED_PAGES:
            yield splits[first : first + 1], sum(pages[first : index + 1])
            first = index + 1


def dequantize(tables: Tables, side: int, origin: int, first_head: int, out: Tensor) -> None:
    """The change of basis is a plain matrix product, which BLAS does best."""
    (count, heads, size, width), address, words = out.shape, tables.table.data_ptr(), tables.table.numpy()
    rows, splits = words[: count * ROW_WORDS].view(ROW), words[count * ROW_WORDS :]
    splits = splits[: rows["splits"].sum() * SPLIT_WORDS].view(SPLIT)
    for split, pages in _stretches(splits, side) if (layout := tables.geometry.sides[side].layout) else ():
        assert layout
        row, start = int(split["row"][0]), int(split["page"][0]) * PAGE
        low, high = max(start, origin), min(start + pages * PAGE, int(rows["end"][row]), origin + size)
        if low < high:
            shapes = (layout.columns, pages * PAGE), (layout.columns, layout.padded), (pages, layout.padded)
            levels, bases, means = parts = [out.new_empty(heads, *shape, dtype=torch.float32) for shape in shapes]
            routine = floats.unpack_page(layout, forms.chosen().lanes)
            arrays = tuple(part.numpy() for part in parts)
            copying.unpack(routine, layout.method.is_allotted, address, split, side, first_head, arrays)
            block = levels.mT @ bases[..., :width]
            block.unflatten(1, (-1, PAGE)).add_(means[:, :, None, :width])
            out[row, :, low - origin : high - origin] = block[:, low - start : high - start]
    for row, pins in enumerate(rows["refined"].tolist()):
        if pins:
            positions, found = (
                out.new_empty(heads, pins, dtype=torch.int64),
                out.new_empty(heads, pins, width, dtype=torch.float32),
            )
            copying.read_refined(address, row, side, first_head, positions.numpy(), found.numpy())
            head, pin = ((positions >= origin) & (positions < origin + size)).nonzero().T
            out[row, head, positions[head, pin] - origin] = found[head, pin].to(out.dtype)
    copying.copy_exact(address, tables.lengths.numpy(), side, origin, first_head, _tokens(out))


def quantize(layout: Layout, z: Tensor, encoder: Encoder) -> Tensor:
    if not layout.method.is_scalar:
        return reference.quantize(layout, z, encoder)
    z = z.contiguous()
    pages = (z.shape[1], layout.rows) if encoder.plan is None else (1, encoder.page_rows)
    words = z.new_zeros(pages_for(z.shape[2]), len(z), *pages, PAGE, dtype=torch.int16)
    importance = encoder.importance.expand(*z.shape[:2], -1).flatten(0, 1).contiguous().numpy()

    def pack(source: Tensor, plans: np.ndarray, gain: float) -> None:
        arrays = (source.flatten(0, 1).numpy(), plans, layout.levels, importance)
        scheme = encoding.Scheme(gain, layout.method.is_allotted, layout.method.has_byte_scales)
        launch(encoding.quantize, *arrays, scheme, words.flatten(1, 2).numpy())

    plans = layout.chunk_plan[None] if encoder.plan is None else encoder.plan.flatten(0, 1).numpy()
    pack(z, plans, 0.0 if layout.unbiased else 1.0)
    if encoder.projection is not None:
        # A sketch is a one-bit quantization of the projected residual, once that has the residual's norm.
        sketch, projected = layout.groups[-1], z @ encoder.projection
        projected *= z.norm(dim=-1, keepdim=True) / projected.norm(dim=-1, keepdim=True).clamp_min(1e-30)
        plan = [(1, sketch.row + chunk, sketch.scale_row, sketch.table) for chunk in range(sketch.chunks)]
        pack(projected, np.array([plan], dtype=np.int32), math.sqrt(math.pi / 2 / layout.padded))
    return words


def encode(layout: Layout, vectors: Tensor, means: Tensor, encoder: Encoder) -> Tensor:
    step = max(_ENCODED_ELEMENTS // vectors[:, :, :PAGE].numel(), 1)
    parts = zip(vectors.split(step * PAGE, 2), means.split(step, 2), strict=True)
    return torch.cat([quantize(layout, reference.transform(*part, encoder), encoder) for part in parts])


def unpack(layout: Layout, slab: Tensor) -> Tensor:
    out = slab.new_empty(layout.columns, len(slab) * PAGE, dtype=torch.float32)
    vectors.unpack(floats.unpack_page(layout, forms.chosen().lanes), slab.numpy(), out.numpy())
    return out.mT


def _blocks(x: Tensor, width: int) -> Tensor:
    """[n, at most width] to [blocks, block, width]."""
    block = _block(len(x))
    return pad(x.float(), (0, width - x.shape[1], 0, -len(x) % block)).contiguous().view(-1, block, width)


def score(layout: Layout, slabs: Sequence[Tensor], count: int, coded: Tensor) -> Tensor:
    pages, blocks = page_addresses(slabs), _blocks(coded, layout.columns)
    out = blocks.new_empty(*blocks.shape[:2], len(pages) * PAGE)
    routine = floats.score_page(layout, blocks.shape[1], forms.chosen().lanes)
    launch(vectors.score, routine, pages, split_pages(coded.device, len(pages)), blocks.numpy(), out.numpy())
    return out.flatten(0, 1)[: len(coded), :count]


def accumulate(layout: Layout, slabs: Sequence[Tensor], weights: Tensor) -> Tensor:
    pages, lanes = page_addresses(slabs), forms.chosen().lanes
    blocks, step = _blocks(weights, len(pages) * PAGE), split_pages(weights.device, len(pages))
    out = blocks.new_empty(-(-len(pages) // step), *blocks.shape[:2], layout.columns)
    routine = floats.sum_page(layout, blocks.shape[1], lanes)
    launch(vectors.accumulate, routine, lanes, pages, step, blocks.numpy(), out.numpy())
    return out.sum(0).flatten(0, 1)[: len(weights)]
