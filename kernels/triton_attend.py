"""Flash decoding over packed pages, in two launches.

`attend_splits` gives each program one split of one KV head, for a whole block of query rows.
`attend_finish` attends to the exact tokens and merges the splits. Logits are in base 2.

Loops with bounds known only at run time are `while` loops here and in `triton_products`: under
NumPy 2.4, Triton 3.6's interpreter cannot take a tensor to `range`.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from turboquant_hf.kernels import triton_codes as codes
from turboquant_hf.kernels.triton_codes import CHUNK, PAGE, Codebooks

LOG2_E = tl.constexpr(1.4426950408889634)
# Channels per step of a change of basis. It runs once a program, so it is kept small, not fast.
CHANNELS = tl.constexpr(16)


class Packed(NamedTuple):
    """One side's pages. Strides count elements, and are 0 along an axis that is shared."""

    table: Tensor  # [pages] int64
    books: Codebooks
    means: Tensor  # [batch, heads, pages or segments, padded] bf16
    means_strides: tuple[int, int, int]  # head, segment, page
    bases: Tensor  # [pool, heads, columns, padded] bf16
    bases_strides: tuple[int, int]
    choices: Tensor  # [batch, segments] int32
    segments: int


class Exact(NamedTuple):
    """One side's exact tokens."""

    data: Tensor  # [batch, heads, slots, width]
    slots: int


class Queries(NamedTuple):
    data: Tensor  # [batch, query heads, queries, width]
    strides: tuple[int, int, int]
    heads: int  # KV heads
    group: int  # query heads for each
    tokens: int  # queries for each of those


class Shape(NamedTuple):
    """What a launch is specialised to."""

    key_width: int
    value_width: int
    key_tile: int  # the widths, rounded up to powers of two
    value_tile: int
    pins: int
    pin_tile: int
    rows: int  # query rows a program
    tokens: int  # exact tokens a step
    one_mask_row: bool
    precision: str  # of float32 products


@triton.jit
def _row_offsets(queries: tl.tuple, strides: tl.tuple, head: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """Where a head's rows start in a tensor of [batch, query heads, queries, ...]."""
    query_head = head % queries.heads * queries.group + rows // queries.tokens
    return head // queries.heads * strides[0] + query_head * strides[1] + rows % queries.tokens * strides[2]


@triton.jit
def _my_rows(queries: tl.tuple, ROWS: tl.constexpr) -> tl.tensor:
    """This program's query rows. Spare ones repeat the last, so nothing that uses them needs a mask."""
    rows = tl.program_id(2) * ROWS + tl.arange(0, ROWS)
    return tl.minimum(rows, queries.group * queries.tokens - 1).to(tl.int64)


@triton.jit
def _load_queries(starts: tl.tensor, channels: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.load(starts[None, :] + channels[:, None], channels[:, None] < WIDTH, other=0.0).to(tl.float32)


@triton.jit
def _basis(side: tl.tuple, queries: tl.tuple, head: tl.tensor, segment: tl.tensor) -> tl.tensor:
    choice = tl.load(side.choices + head // queries.heads * side.segments + segment).to(tl.int64)
    return side.bases + choice * side.bases_strides[0] + head % queries.heads * side.bases_strides[1]


@triton.jit
def _mask_rows(
    queries: tl.tuple, strides: tl.tuple, head: tl.tensor, rows: tl.tensor, SHARED: tl.constexpr
) -> tl.tensor:
    """In a decode step all rows share one row of the mask, which is then read once."""
    if SHARED:
        return tl.zeros((1,), tl.int64) + head // queries.heads * strides[0]
    else:
        return _row_offsets(queries, strides, head, rows)


@triton.jit
def _masked(
    scores: tl.tensor, mask: tl.tensor, mask_rows: tl.tensor, columns: tl.tensor, visible: tl.tensor
) -> tl.tensor:
    """Scores [tokens, rows] with -inf where a token is not visible or the mask hides it."""
    if mask is not None:
        entries = tl.load((mask + mask_rows)[None, :] + columns[:, None], visible[:, None], other=0)
        if entries.dtype == tl.uint8:
            scores = tl.where(entries != 0, scores, -float("inf"))
        else:
            scores += entries.to(tl.float32) * LOG2_E
    return tl.where(visible[:, None], scores, -float("inf"))


@triton.jit
def _softmax_step(scores: tl.tensor, peak: tl.tensor) -> tl.tuple:
    """The weights, the decay of earlier sums and the new peak. A peak is never -inf, so neither is NaN."""
    new_peak = tl.maximum(peak, tl.max(scores, 0))
    return tl.exp2(scores - new_peak[None, :]), tl.exp2(peak - new_peak), new_peak


@triton.jit(do_not_specialize=["first", "end", "offset"])
def attend_splits(
    queries: Queries,
    keys: Packed,
    values: Packed,
    pins: tl.tensor,  # [batch, heads, pins] int32
    splits: tl.tensor,  # [splits, 3] int32
    mask: tl.tensor,  # [batch, query heads, queries, span] uint8 or float, or None
    mask_strides: tl.tuple,
    partials: tl.tensor,  # out: [batch * heads, splits, value width + 2, rows] float32
    first: tl.int32,
    end: tl.int32,
    offset: tl.int32,
    scale: tl.float32,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    SHAPE: tl.constexpr,
) -> None:
    """Each partial holds the weighted values, then the peak logit, then the sum of the weights."""
    ROWS: tl.constexpr = SHAPE.rows
    KEY_PADDED: tl.constexpr = (SHAPE.key_width + 15) // 16 * 16
    VALUE_PADDED: tl.constexpr = (SHAPE.value_width + 15) // 16 * 16
    head, split = tl.program_id(0).to(tl.int64), splits + 3 * tl.program_id(1)
    page, segment = tl.load(split), tl.load(split + 2).to(tl.int64)
    stop = page + tl.load(split + 1)
    rows = _my_rows(queries, ROWS)
    query_rows = queries.data + _row_offsets(queries, queries.strides, head, rows)
    mask_rows = _mask_rows(queries, mask_strides, head, rows, SHAPE.one_mask_row)

    # Queries go into the keys' coordinates; keys never come out of them.
    basis, coded = _basis(keys, queries, head, segment), ()
    for i in tl.static_range(len(KEYS)):
        piece = tl.zeros((KEYS[i].chunks * CHUNK, ROWS), tl.float32)
        for channel in range(0, KEY_PADDED, CHANNELS):
            step = channel + tl.arange(0, CHANNELS)
            tile = tl.load(basis + codes.columns_of(KEYS[i])[:, None] * KEY_PADDED + step[None, :])
            part = _load_queries(query_rows, step, SHAPE.key_width)
            piece = tl.dot(tile.to(tl.float32), part, piece, input_precision=SHAPE.precision)
        coded += (piece,)
    coded, query_unit = codes.narrow_queries(coded, KEYS)
    query_unit *= scale * LOG2_E
    channels = tl.arange(0, SHAPE.key_tile)
    plain = _load_queries(query_rows, channels, SHAPE.key_width) * (scale * LOG2_E)
    means = keys.means + head * keys.means_strides[0] + segment * keys.means_strides[1] + channels
    pin_slots = tl.arange(0, SHAPE.pin_tile)
    pinned = tl.load(pins + head * SHAPE.pins + pin_slots, pin_slots < SHAPE.pins, other=-1)

    sums, unit = codes.empty_sums(ROWS, VALUES)
    peak = tl.full((ROWS,), -3e38, tl.float32)
    totals = tl.zeros((PAGE, ROWS), tl.float32)  # reduced over tokens once, after the loop
    while page < stop:
        key_page = codes.page_at(keys.table, page - first, head, KEYS)
        value_page = codes.page_at(values.table, page - first, head, VALUES)
        key_words, value_words = codes.load_words(key_page, KEYS), codes.load_words(value_page, VALUES)
        mean = tl.load(means + (page - first) * keys.means_strides[2], channels < KEY_PADDED, other=0.0)
        positions, used = tl.arange(0, PAGE) + page * PAGE, end - page * PAGE

        scores = codes.score_page(key_page, key_words, keys.books, used, coded, KEYS)
        scores = scores * query_unit[None, :] + tl.sum(plain * mean.to(tl.float32)[:, None], 0)[None, :]
        is_pinned = tl.max((positions[:, None] == pinned[None, :]).to(tl.int32), 1) != 0
        visible = (positions >= offset) & (positions < end) & ~is_pinned
        weights, decay, peak = _softmax_step(_masked(scores, mask, mask_rows, positions - offset, visible), peak)
        totals = totals * decay[None, :] + weights
        sums, unit = codes.sum_page(value_page, value_words, values.books, used, weights, decay, sums, unit, VALUES)
        page += 1

    # Values come out of their rotation once, here.
    total, basis = tl.sum(totals, 0), _basis(values, queries, head, segment)
    means = values.means + head * values.means_strides[0] + segment * values.means_strides[1]
    row_count = queries.group * queries.tokens
    out = partials + (head * tl.num_programs(1) + tl.program_id(1)) * (SHAPE.value_width + 2) * row_count + rows
    for channel in range(0, VALUE_PADDED, CHANNELS):
        step = channel + tl.arange(0, CHANNELS)
        result = tl.load(means + step).to(tl.float32)[:, None] * total[None, :]
        for i in tl.static_range(len(VALUES)):
            back = tl.load(basis + codes.columns_of(VALUES[i])[None, :] * VALUE_PADDED + step[:, None])
            rotated = sums[i] * (unit * VALUES[i].gain)
            result = tl.dot(back.to(tl.float32), rotated, result, input_precision=SHAPE.precision)
        tl.store(out[None, :] + step[:, None] * row_count, result, step[:, None] < SHAPE.value_width)
    tl.store(out + SHAPE.value_width * row_count, peak)
    tl.store(out + (SHAPE.value_width + 1) * row_count, total)


@triton.jit
def _load_exact(
    side: tl.tuple, head: tl.tensor, slots: tl.tensor, visible: tl.tensor, WIDTH: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    channels = tl.arange(0, TILE)[None, :]
    pointers = side.data + (head * side.slots + slots[:, None]) * WIDTH + channels
    return tl.load(pointers, visible[:, None] & (channels < WIDTH), other=0.0).to(tl.float32)


@triton.jit(do_not_specialize=["splits", "start", "length", "offset"])
def attend_finish(
    queries: Queries,
    keys: Exact,
    values: Exact,
    pins: tl.tensor,
    mask: tl.tensor,
    mask_strides: tl.tuple,
    partials: tl.tensor,
    out: tl.tensor,  # [batch, query heads, queries, value width]
    out_strides: tl.tuple,
    splits: tl.int32,
    start: tl.int32,
    length: tl.int32,
    offset: tl.int32,
    scale: tl.float32,
    SHAPE: tl.constexpr,
) -> None:
    ROWS: tl.constexpr = SHAPE.rows
    VALUE_TILE: tl.constexpr = SHAPE.value_tile
    head, rows = tl.program_id(0).to(tl.int64), _my_rows(queries, ROWS)
    query_rows = queries.data + _row_offsets(queries, queries.strides, head, rows)
    mask_rows = _mask_rows(queries, mask_strides, head, rows, SHAPE.one_mask_row)
    plain = _load_queries(query_rows, tl.arange(0, SHAPE.key_tile), SHAPE.key_width)
    sums = tl.zeros((VALUE_TILE, ROWS), tl.float32)
    peak, total = tl.full((ROWS,), -3e38, tl.float32), tl.zeros((ROWS,), tl.float32)

    first_slot = 0
    while first_slot < length - start + SHAPE.pins:
        slots = tl.arange(0, SHAPE.tokens) + first_slot
        pinned = tl.load(pins + head * SHAPE.pins + slots, slots < SHAPE.pins, other=-1)
        positions = tl.where(slots < SHAPE.pins, pinned, start + slots - SHAPE.pins)
        visible = (positions >= offset) & (positions < length)
        tile = _load_exact(keys, head, slots, visible, SHAPE.key_width, SHAPE.key_tile)
        scores = tl.dot(tile, plain, input_precision=SHAPE.precision) * (scale * LOG2_E)
        weights, decay, peak = _softmax_step(_masked(scores, mask, mask_rows, positions - offset, visible), peak)
        total = total * decay + tl.sum(weights, 0)
        vectors = _load_exact(values, head, slots, visible, SHAPE.value_width, VALUE_TILE)
        sums = tl.dot(tl.trans(vectors), weights, sums * decay[None, :], input_precision=SHAPE.precision)
        first_slot += SHAPE.tokens

    channels, row_count = tl.arange(0, VALUE_TILE)[:, None], queries.group * queries.tokens
    split = head * splits
    while split < (head + 1) * splits:
        partial = partials + split * (SHAPE.value_width + 2) * row_count + rows
        split_peak = tl.load(partial + SHAPE.value_width * row_count)
        new_peak = tl.maximum(peak, split_peak)
        decay, share, peak = tl.exp2(peak - new_peak), tl.exp2(split_peak - new_peak), new_peak
        total = total * decay + tl.load(partial + (SHAPE.value_width + 1) * row_count) * share
        split_sums = tl.load(partial[None, :] + channels * row_count, channels < SHAPE.value_width, other=0.0)
        sums = sums * decay[None, :] + split_sums * share[None, :]
        split += 1

    result = sums / tl.where(total == 0, 1.0, total)[None, :]
    pointers = out + _row_offsets(queries, out_strides, head, rows)[None, :] + channels
    tl.store(pointers, result.to(out.dtype.element_ty), channels < SHAPE.value_width)
