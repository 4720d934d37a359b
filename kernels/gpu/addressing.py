"""Triton helpers that read a layer's table, and find a program's queries."""

from typing import NamedTuple

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from turboquant_hf.format import layout, refined
from turboquant_hf.kernels import tables
from turboquant_hf.kernels.gpu.even import PAGE, plan_of, scale_row_of


def _places(kind: np.dtype, names: str) -> list[tl.constexpr]:
    return [tl.constexpr(kind.fields[name][1] // 8) for name in names.split()]  # type: ignore[index]


# Where each field of `kernels.tables` is in its record.
END, LIMIT, FIRST_SPLIT, SPLITS, PINS, REFINED, REFINED_WORDS, MARKS, LOG, LOG_SIZE, COUNTS, WINDOWS = _places(
    tables.ROW, "end limit first_split splits pins refined refined_words marks log log_size counts windows"
)
TOKENS, SLOTS, PINNED, START = _places(tables.WINDOW, "tokens slots pinned start")
OWNER, FIRST_PAGE, PAGES, ENTRIES, FRAMES = _places(tables.SPLIT, "row page pages entries frames")
BASIS, BASIS_STRIDE, CODES_STRIDE = _places(tables.FRAME, "basis basis_stride codes_stride")
CODES, MEAN = _places(tables.ENTRY, "codes mean")
ROW_WORDS, WINDOW_WORDS, SPLIT_WORDS, FRAME_WORDS, ENTRY_WORDS = (
    tl.constexpr(kind.itemsize // 8) for kind in (tables.ROW, tables.WINDOW, tables.SPLIT, tables.FRAME, tables.ENTRY)
)
KEYS, VALUES = tl.constexpr(layout.KEYS), tl.constexpr(layout.VALUES)
_GRID_ROWS, _VALUE_BITS = tl.constexpr(refined.GRID_ROWS), tl.constexpr(refined.BITS[layout.VALUES])
# Pins that are compared at once.
PIN_TILE = tl.constexpr(16)


class Layer(NamedTuple):
    table: Tensor
    lengths: Tensor  # [rows, heads] int64
    rows: int
    heads: int


class Call(NamedTuple):
    """The numbers of a `tables.Queries`."""

    group: int  # query heads for each KV head
    queries: int
    tokens: int
    origin: int
    size: int
    sliding_window: int
    notes: int
    splits: int  # The grid has a program for each of the table's,
    exact_parts: int  # and then so many for each row's exact tokens.


class Shape(NamedTuple):
    """What a launch is compiled for, besides the layouts. It has both sides alike where it reads only one."""

    key_width: int
    value_width: int
    key_tile: int  # the widths, rounded up to powers of two
    value_tile: int
    key_dtype: tl.dtype
    value_dtype: tl.dtype
    block: int  # queries a program
    tokens: int  # exact tokens a step
    has_page_means: bool  # or else the keys have one mean for a whole split
    basis_dtype: tl.dtype  # of the products in a change of basis
    basis_channels: int  # that it takes at once
    exact_precision: str  # of products with exact tokens
    exact_channels: int  # that those take at once
    touches: bool  # whether a page's sectors are all loaded at once, before it is decoded
    one_mask_row: bool = True
    softens: bool = False
    skips: bool = False


class Work(NamedTuple):
    """A program's part of a call. The grid is (parts or rows, heads, blocks of queries)."""

    record: tl.tensor  # its row's
    row: tl.tensor
    head: tl.tensor
    length: tl.tensor
    tokens: tl.tensor  # the row's new ones
    queries: tl.tensor  # the row's, for each query head
    skipped: tl.tensor  # other rows' before them
    mine: tl.tensor  # [block], among the head's `group * queries`. Spare ones repeat the last, and so need no mask.
    is_idle: tl.tensor


@triton.jit
def my_work(layer: tl.tuple, call: tl.tuple, starts: tl.tensor, row: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    head, first = tl.program_id(1).to(tl.int64), tl.program_id(2) * BLOCK
    if starts is None:
        skipped, queries, tokens = tl.full((), 0, tl.int32), call.queries, call.tokens
    else:
        skipped = tl.load(starts + row).to(tl.int32)
        queries = tl.load(starts + row + 1).to(tl.int32) - skipped
        tokens = queries
    length = tl.load(layer.lengths + row * layer.heads).to(tl.int32)
    count = call.group * queries
    mine = tl.minimum(first + tl.arange(0, BLOCK), count - 1)
    return Work(layer.table + row * ROW_WORDS, row, head, length, tokens, queries, skipped, mine, first >= count)


@triton.jit
def vectors_of(tensor: tl.tuple, call: tl.tuple, work: tl.tuple, which: tl.tensor) -> tl.tensor:
    """Where some of a head's queries start, in a tensor shaped as `Queries.vectors`."""
    query_head, query = work.head * call.group + which // work.queries, work.skipped + which % work.queries
    offsets = work.row * tensor.strides[0] + query_head * tensor.strides[1] + query.to(tl.int64) * tensor.strides[2]
    return tensor.data + offsets


@triton.jit
def aligned(address: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return tl.multiple_of(address.to(tl.pointer_type(DTYPE)), 16)


@triton.jit
def my_split(layer: tl.tuple) -> tl.tensor:
    return layer.table + layer.rows * ROW_WORDS + tl.program_id(0) * SPLIT_WORDS


@triton.jit
def my_row(layer: tl.tuple, call: tl.tuple) -> tl.tensor:
    """In a grid of parts."""
    row = ((tl.program_id(0) - call.splits) // call.exact_parts).to(tl.int64)
    if tl.program_id(0) < call.splits:
        row = tl.load(my_split(layer) + OWNER)
    return row


@triton.jit
def my_exact_part(call: tl.tuple) -> tl.tensor:
    return (tl.program_id(0) - call.splits) % call.exact_parts


@triton.jit
def pages_of(layer: tl.tuple, split: tl.tensor) -> tl.tuple:
    """The first page's entries, its position, and the position at which the split's tokens stop."""
    start = tl.load(split + FIRST_PAGE).to(tl.int32) * PAGE
    end = tl.load(layer.table + tl.load(split + OWNER) * ROW_WORDS + END).to(tl.int32)
    return (
        layer.table + tl.load(split + ENTRIES),
        start,
        tl.minimum(start + tl.load(split + PAGES).to(tl.int32) * PAGE, end),
    )


class Frame(NamedTuple):
    """How one side of a head's split decodes."""

    basis: tl.tensor
    plan: tl.tensor  # if its widths are allotted
    origin: tl.tensor  # the byte of each page that its rows count from: its first, or under a plan that of its scales


@triton.jit
def frame_of(
    split: tl.tensor, head: tl.tensor, WIDTH: tl.constexpr, PIECES: tl.constexpr, SIDE: tl.constexpr
) -> tl.tuple:
    frame = split + FRAMES + SIDE * FRAME_WORDS
    address = tl.load(frame + BASIS) + head * tl.load(frame + BASIS_STRIDE)
    if PIECES[0].bits == 0:
        basis = aligned(address, tl.int8)
        plan = plan_of(basis, (WIDTH + 15) // 16 * 16)
        return Frame(basis, plan, scale_row_of(plan, PIECES[0]) * (2 * PAGE))
    else:
        origin = (head * tl.load(frame + CODES_STRIDE)).to(tl.int32)
        return Frame(aligned(address, tl.bfloat16), address, origin)


@triton.jit
def codes_of(entries: tl.tensor, frame: tl.tuple, SIDE: tl.constexpr) -> tl.tensor:
    return aligned(tl.load(entries + SIDE * ENTRY_WORDS + CODES) + frame.origin, tl.uint32)


@triton.jit
def mean_of(entries: tl.tensor, head: tl.tensor, WIDTH: tl.constexpr, SIDE: tl.constexpr) -> tl.tensor:
    return aligned(tl.load(entries + SIDE * ENTRY_WORDS + MEAN) + head * ((WIDTH + 15) // 16 * 32), tl.bfloat16)


@triton.jit
def next_page(entries: tl.tensor) -> tl.tensor:
    return entries + 2 * ENTRY_WORDS


@triton.jit
def pins_of(record: tl.tensor, head: tl.tensor, SIDE: tl.constexpr) -> tl.tuple:
    count = tl.load(record + WINDOWS + SIDE * WINDOW_WORDS + PINNED).to(tl.int32)
    return tl.load(record + PINS).to(tl.pointer_type(tl.int32)) + head * count, count


@triton.jit
def pinned_pages(record: tl.tensor, head: tl.tensor, start: tl.tensor, stop: tl.tensor) -> tl.tensor:
    """For `may_have_pins`: a bit for each page between these positions that has a pinned key, modulo 32."""
    pins, count = pins_of(record, head, KEYS)
    pages, first = 0, 0
    while first < count:
        index = tl.arange(0, PIN_TILE) + first
        positions = tl.load(pins + index, index < count, other=-1)
        pages |= tl.reduce_or(((positions >= start) & (positions < stop)).to(tl.int32) << (positions // PAGE & 31), 0)
        first += PIN_TILE
    return pages


@triton.jit
def may_have_pins(pages: tl.tensor, position: tl.tensor) -> tl.tensor:
    return (pages >> (position // PAGE & 31)) & 1 != 0


@triton.jit
def is_pinned(record: tl.tensor, head: tl.tensor, start: tl.tensor, SIDE: tl.constexpr) -> tl.tensor:
    """[PAGE], for the page at this position. The pins become a bit mask, so no thread compares them all.

    Their count is read at run time, since it grows with a row's documents, and a replay compiles nothing.
    """
    pins, count = pins_of(record, head, SIDE)
    masks, first = tl.zeros((PAGE // 32,), tl.int32), 0
    while first < count:
        index = tl.arange(0, PIN_TILE) + first
        slots = (tl.load(pins + index, index < count, other=-1) - start)[None, :]
        bits = tl.full((1, PIN_TILE), 1, tl.int32) << (slots & 31)
        masks += tl.sum(tl.where(slots >> 5 == tl.arange(0, PAGE // 32)[:, None], bits, 0), 1)
        first += PIN_TILE
    return tl.reshape((masks[:, None] >> tl.arange(0, 32)[None, :]) & 1, (PAGE,)) != 0


@triton.jit
def window_of(
    record: tl.tensor, head: tl.tensor, WIDTH: tl.constexpr, DTYPE: tl.constexpr, SIDE: tl.constexpr
) -> tl.tuple:
    """A head's exact tokens, and the position that slot 0 would have if pins were recent tokens."""
    window = record + WINDOWS + SIDE * WINDOW_WORDS
    tokens = aligned(tl.load(window + TOKENS), DTYPE) + head * tl.load(window + SLOTS) * WIDTH
    return tokens, (tl.load(window + START) - tl.load(window + PINNED)).to(tl.int32)


@triton.jit
def slots_in_use(record: tl.tensor, length: tl.tensor, SIDE: tl.constexpr) -> tl.tensor:
    window = record + WINDOWS + SIDE * WINDOW_WORDS
    return (tl.minimum(length, tl.load(record + LIMIT)) - tl.load(window + START) + tl.load(window + PINNED)).to(
        tl.int32
    )


@triton.jit
def positions_of(
    record: tl.tensor, head: tl.tensor, length: tl.tensor, slots: tl.tensor, SIDE: tl.constexpr
) -> tl.tensor:
    """Of some slots' tokens, or -1."""
    pins, count = pins_of(record, head, SIDE)
    recent = slots - count + tl.load(record + WINDOWS + SIDE * WINDOW_WORDS + START).to(tl.int32)
    positions = tl.where(slots < count, tl.load(pins + slots, slots < count, other=-1), recent)
    return tl.where(slots < slots_in_use(record, length, SIDE), positions, -1)


@triton.jit
def _load_refined(
    record: tl.tensor,
    head: tl.tensor,
    slots: tl.tensor,
    channels: tl.tensor,
    wanted: tl.tensor,
    WIDTH: tl.constexpr,
    SIDE: tl.constexpr,
) -> tl.tensor:
    """[slots, channels] in float32, where they are `wanted`."""
    words = (
        aligned(tl.load(record + REFINED_WORDS), tl.uint16) + head * (tl.load(record + REFINED) + _GRID_ROWS) * WIDTH
    )
    grid = (words + 2 * SIDE * WIDTH).to(tl.pointer_type(tl.bfloat16)) + channels[None, :]
    lowest, step = tl.load(grid, (channels < WIDTH)[None, :]), tl.load(grid + WIDTH, (channels < WIDTH)[None, :])
    codes = tl.load(words + (slots + _GRID_ROWS)[:, None] * WIDTH + channels[None, :], wanted)
    codes = codes >> _VALUE_BITS if SIDE == KEYS else codes & 2**_VALUE_BITS - 1
    return lowest.to(tl.float32) + step.to(tl.float32) * codes.to(tl.float32)


@triton.jit
def load_exact(
    record: tl.tensor,
    head: tl.tensor,
    length: tl.tensor,
    slots: tl.tensor,
    channels: tl.tensor,
    WIDTH: tl.constexpr,
    DTYPE: tl.constexpr,
    SIDE: tl.constexpr,
) -> tl.tuple:
    """Those positions, and the tokens in float32, or zeros."""
    tokens, positions = window_of(record, head, WIDTH, DTYPE, SIDE)[0], positions_of(record, head, length, slots, SIDE)
    wanted = (positions >= 0)[:, None] & (channels < WIDTH)[None, :]
    refined = tl.load(record + REFINED).to(tl.int32)
    is_refined, places = (slots < refined)[:, None], slots.to(tl.int64)[:, None] * WIDTH + channels[None, :]
    tile = tl.load(tokens + places, wanted & ~is_refined, other=0.0).to(tl.float32)
    if tl.min(slots) < refined:
        wanted &= is_refined
        tile = tl.where(wanted, _load_refined(record, head, slots, channels, wanted, WIDTH, SIDE), tile)
    return positions, tile


@triton.jit
def checked(result: tl.tensor, record: tl.tensor, length: tl.tensor) -> tl.tensor:
    """NaN for a row that has passed its limit."""
    return tl.where(length > tl.load(record + LIMIT), float("nan"), result)
