"""Flash decoding over packed pages. Logits are in base 2.

`attend_parts` gives each program one KV head and a block of its queries, over one split or some of the exact tokens.
`merging.merge` follows.

Loops with bounds known only at run time are `while` loops in every kernel: under NumPy 2.4, Triton 3.6's interpreter
cannot take a tensor to `range`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from turboquant_hf.kernels.gpu import addressing as at
from turboquant_hf.kernels.gpu import bases, codes, merging, notes, prefetching
from turboquant_hf.kernels.gpu.addressing import (
    COUNTS,
    END,
    FIRST_PAGE,
    FIRST_SPLIT,
    KEYS,
    PAGES,
    REFINED,
    ROW_WORDS,
    SPLIT_WORDS,
    VALUES,
    Call,
    Layer,
)
from turboquant_hf.kernels.gpu.codes import PAGE, Codebooks
from turboquant_hf.kernels.gpu.launching import Strided
from turboquant_hf.kernels.gpu.merging import LOG2_E, LOWEST

# The first exact pins, and as many of the latest tokens, by which a split judges its pages.
SAMPLED = tl.constexpr(8)


class Factors(NamedTuple):
    scale: float
    softcap: float
    skip: float


class Asked(NamedTuple):
    """A program's queries, and all that decides what they see."""

    call: tl.tuple
    work: tl.tuple
    factors: tl.tuple
    vectors: tl.tensor  # [block], where each starts


@triton.jit
def _softened(scores: tl.tensor, asked: tl.tuple, SHAPE: tl.constexpr) -> tl.tensor:
    if SHAPE.softens:
        cap = asked.factors.softcap * LOG2_E
        scores = cap - 2 * cap / (tl.exp2(scores * (2 * LOG2_E / cap)) + 1)
    return scores


@triton.jit
def _load_loosely(row: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """Zero for a column under zero. A load with an element for each thread would impose its layout on the softmax."""
    COUNT: tl.constexpr = columns.shape[0]
    if COUNT <= 32:
        return tl.load(row + columns, columns >= 0, other=0)
    else:
        even, odd = tl.split(tl.reshape(columns, (COUNT // 2, 2)))
        return tl.reshape(tl.join(_load_loosely(row, even), _load_loosely(row, odd)), (COUNT,))


@triton.jit
def _seen(
    scores: tl.tensor,  # [tokens, block]
    positions: tl.tensor,
    held: tl.tensor,
    asked: tl.tuple,
    starts: tl.tensor,
    mask: tl.tuple,
    SHAPE: tl.constexpr,
) -> tl.tensor:
    """-inf where a token is not held, or the sliding window, causality or the mask hides it."""
    call, work = asked.call, asked.work
    first_new = work.length - work.tokens
    held &= positions > tl.maximum(first_new - call.sliding_window, -1)
    if starts is not None:
        distance = (first_new + work.mine % work.queries)[None, :] - positions[:, None]
        scores = tl.where((distance >= 0) & (distance < call.sliding_window), scores, -float("inf"))
    if mask is not None:
        if SHAPE.one_mask_row:  # as in a decode step, where it is then read once
            row = mask.data + work.row * mask.strides[0]
            entries = _load_loosely(row, tl.where(held, positions - call.origin, -1))[:, None]
        else:
            rows = at.vectors_of(mask, call, work, work.mine)
            entries = tl.load(rows[None, :] + (positions - call.origin)[:, None], held[:, None], other=0)
        if entries.dtype == tl.uint8:
            scores = tl.where(entries != 0, scores, -float("inf"))
        else:
            scores += entries.to(tl.float32) * LOG2_E
    return tl.where(held[:, None], scores, -float("inf"))


@triton.jit
def _softmax_step(scores: tl.tensor, peak: tl.tensor) -> tl.tuple:
    """The weights, the decay of earlier sums and the new peak."""
    new_peak = tl.maximum(peak, tl.max(scores, 0))
    return tl.exp2(scores - new_peak[None, :]), tl.exp2(peak - new_peak), new_peak


@triton.jit
def exact_logits(work: tl.tuple, vectors: tl.tensor, slots: tl.tensor, SHAPE: tl.constexpr) -> tl.tuple:
    """Some slots' positions, or -1, and their unscaled logits. A few channels at a time take few registers."""
    BLOCK: tl.constexpr = SHAPE.block
    STEP: tl.constexpr = min(SHAPE.key_tile, SHAPE.exact_channels)
    scores, positions = tl.zeros((slots.shape[0], BLOCK), tl.float32), slots
    for channel in range(0, SHAPE.key_width, STEP):
        channels = channel + tl.arange(0, STEP)
        positions, keys = at.load_exact(
            work.record, work.head, work.length, slots, channels, SHAPE.key_width, SHAPE.key_dtype, KEYS
        )
        queries = bases.load_queries(vectors, channels, SHAPE.key_width)
        scores = tl.dot(keys, queries, scores, input_precision=SHAPE.exact_precision)
    return positions, scores


@triton.jit
def add_exact(sums: tl.tensor, work: tl.tuple, slots: tl.tensor, weights: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    channels = tl.arange(0, SHAPE.value_tile)
    _, values = at.load_exact(
        work.record, work.head, work.length, slots, channels, SHAPE.value_width, SHAPE.value_dtype, VALUES
    )
    return tl.dot(tl.trans(values), weights, sums, input_precision=SHAPE.exact_precision)


@triton.jit
def _exact_scores(
    asked: tl.tuple, slots: tl.tensor, starts: tl.tensor, mask: tl.tuple, SHAPE: tl.constexpr
) -> tl.tensor:
    positions, scores = exact_logits(asked.work, asked.vectors, slots, SHAPE)
    scores = _softened(scores * (asked.factors.scale * LOG2_E), asked, SHAPE)
    return _seen(scores, positions, positions >= 0, asked, starts, mask, SHAPE)


@triton.jit
def _attend_exact(asked: tl.tuple, starts: tl.tensor, mask: tl.tuple, results: tl.tensor, SHAPE: tl.constexpr) -> None:
    """A row's parts take its tiles of slots in turn."""
    BLOCK: tl.constexpr = SHAPE.block
    VALUE_TILE: tl.constexpr = SHAPE.value_tile
    call, work, sums = asked.call, asked.work, tl.zeros((VALUE_TILE, BLOCK), tl.float32)
    peak, total = tl.full((BLOCK,), LOWEST, tl.float32), tl.zeros((BLOCK,), tl.float32)
    first, count = at.my_exact_part(call) * SHAPE.tokens, at.slots_in_use(work.record, work.length, KEYS)
    while first < count:
        slots = tl.arange(0, SHAPE.tokens) + first
        weights, decay, peak = _softmax_step(_exact_scores(asked, slots, starts, mask, SHAPE), peak)
        total = total * decay + tl.sum(weights, 0)
        sums = add_exact(sums * decay[None, :], work, slots, weights, SHAPE)
        first += call.exact_parts * SHAPE.tokens
    out = merging.my_result(results, SHAPE)
    merging.store_sums(out, sums, SHAPE)
    merging.store_weight(out, peak, total, SHAPE)


@triton.jit
def _negligible(layer: tl.tuple, asked: tl.tuple, starts: tl.tensor, mask: tl.tuple, SHAPE: tl.constexpr) -> tl.tensor:
    """[block]: the logarithm of the weight that a page may have and go unread.

    A few exact tokens hold most of the attention wherever there is much to skip, so each program weighs those itself.
    """
    record, index = asked.work.record, tl.arange(0, 2 * SAMPLED)
    first = tl.load(record + REFINED).to(tl.int32)
    latest = tl.maximum(at.slots_in_use(record, asked.work.length, KEYS) - 2 * SAMPLED, first)
    scores = _exact_scores(asked, index + tl.where(index < SAMPLED, first, latest), starts, mask, SHAPE)
    peak = tl.maximum(tl.max(scores, 0), LOWEST)
    oldest = tl.load(layer.table + layer.rows * ROW_WORDS + tl.load(record + FIRST_SPLIT) * SPLIT_WORDS + FIRST_PAGE)
    share = asked.factors.skip / (tl.cdiv(tl.load(record + END), PAGE) - oldest).to(tl.float32)
    return peak + tl.log2(tl.maximum(share * tl.sum(tl.exp2(scores - peak[None, :]), 0), 1e-30))


@triton.jit
def _attend_split(
    layer: tl.tuple,
    asked: tl.tuple,
    starts: tl.tensor,
    mask: tl.tuple,
    key_books: tl.tuple,
    value_books: tl.tuple,
    results: tl.tensor,
    KEY_PIECES: tl.constexpr,
    VALUE_PIECES: tl.constexpr,
    SHAPE: tl.constexpr,
) -> None:
    BLOCK: tl.constexpr = SHAPE.block
    split, work, scale = at.my_split(layer), asked.work, asked.factors.scale * LOG2_E
    key_frame = at.frame_of(split, work.head, SHAPE.key_width, KEY_PIECES, KEYS)
    value_frame = at.frame_of(split, work.head, SHAPE.value_width, VALUE_PIECES, VALUES)
    entries, position, stop = at.pages_of(layer, split)
    if SHAPE.skips:
        negligible = _negligible(layer, asked, starts, mask, SHAPE)
    coded, query_unit = bases.coded_queries(asked.vectors, key_frame, KEY_PIECES, SHAPE)
    query_unit *= scale
    plain = bases.plain_queries(asked.vectors, SHAPE) * scale
    if not SHAPE.has_page_means:
        shifts = bases.mean_logits(entries, work.head, plain, SHAPE)

    sums, unit = codes.empty_sums(SHAPE.block, VALUE_PIECES)
    peak, total = tl.full((BLOCK,), LOWEST, tl.float32), tl.zeros((BLOCK,), tl.float32)
    summed_at, unread = peak, 0  # the peak that `sums` are relative to, and a count of pages
    pinned = at.pinned_pages(work.record, work.head, position, stop)
    junk, is_read = prefetching.nothing(), position < stop
    while position < stop:
        positions, used = tl.arange(0, PAGE) + position, stop - position
        keys, values = at.codes_of(entries, key_frame, KEYS), at.codes_of(entries, value_frame, VALUES)
        # Pages that matter come in runs, so values are fetched with their keys if the last page's were read.
        junk ^= prefetching.touched(keys, key_frame.plan, True, KEY_PIECES, SHAPE)
        junk ^= prefetching.touched(values, value_frame.plan, is_read, VALUE_PIECES, SHAPE)
        if SHAPE.has_page_means and SHAPE.key_tile > 128 and BLOCK > 4:  # Kept in registers, these would spill.
            shifts = bases.mean_logits(entries, work.head, bases.plain_queries(asked.vectors, SHAPE), SHAPE) * scale
        elif SHAPE.has_page_means:
            shifts = bases.mean_logits(entries, work.head, plain, SHAPE)
        key_words = codes.load_words(keys, key_frame.plan, key_books, KEY_PIECES)
        scores = codes.score_page(keys, key_words, key_books, coded, KEY_PIECES)
        scores = _softened(scores * query_unit[None, :] + shifts[None, :], asked, SHAPE)
        is_cut = (used < PAGE) | (position <= work.length - work.tokens - asked.call.sliding_window)
        if starts is not None or mask is not None:
            scores = _seen(scores, positions, positions < stop, asked, starts, mask, SHAPE)
        if is_cut | at.may_have_pins(pinned, position):
            scores = tl.where(at.is_pinned(work.record, work.head, position, KEYS)[:, None], -float("inf"), scores)
            if starts is None and mask is None:  # Alone, this would be run for every page and its result selected.
                scores = _seen(scores, positions, positions < stop, asked, None, None, SHAPE)
        weights, decay, peak = _softmax_step(scores, peak)
        mass = tl.sum(weights, 0)
        total = total * decay + mass
        if SHAPE.skips:
            is_read = tl.min((mass <= tl.exp2(negligible - peak)).to(tl.int32)) == 0
        if is_read:
            words = codes.load_words(values, value_frame.plan, value_books, VALUE_PIECES)
            decay, summed_at = tl.exp2(summed_at - peak), peak
            sums, unit = codes.sum_page(values, words, value_books, used, weights, decay, sums, unit, VALUE_PIECES)
        else:
            unread += 1
        entries, position = at.next_page(entries), position + PAGE

    prefetching.spend(junk, layer, SHAPE)
    out = merging.my_result(results, SHAPE)
    bases.store_values(out, layer, sums, tl.exp2(summed_at - peak) * unit, total, VALUE_PIECES, SHAPE)
    merging.store_weight(out, peak, total, SHAPE)
    if SHAPE.skips:
        counts = tl.load(work.record + COUNTS).to(tl.pointer_type(tl.int64))
        tl.atomic_add(counts, tl.load(split + PAGES), sem="relaxed")
        tl.atomic_add(counts + 1, unread, sem="relaxed")


@triton.jit
def attend_parts(
    layer: Layer,
    call: Call,
    factors: Factors,
    queries: Strided,
    mask: Strided,  # uint8 or float, or None
    starts: tl.tensor,  # or None
    results: tl.tensor,
    key_books: Codebooks,
    value_books: Codebooks,
    KEY_PIECES: tl.constexpr,
    VALUE_PIECES: tl.constexpr,
    SHAPE: tl.constexpr,
) -> None:
    work = at.my_work(layer, call, starts, at.my_row(layer, call), SHAPE.block)
    if work.is_idle:
        return
    asked = Asked(call, work, factors, at.vectors_of(queries, call, work, work.mine))
    if tl.program_id(0) >= call.splits:
        _attend_exact(asked, starts, mask, results, SHAPE)
        if at.my_exact_part(call) == 0:
            notes.note(call, work, queries, mask, factors.scale, True, SHAPE)
    elif len(KEY_PIECES) > 0:
        if tl.load(at.my_split(layer) + PAGES) > 0:
            _attend_split(layer, asked, starts, mask, key_books, value_books, results, KEY_PIECES, VALUE_PIECES, SHAPE)
