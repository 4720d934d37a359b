"""Flash decoding over packed pages, in two launches.

`attend_splits` gives each program one split of one KV head, for a whole block of queries.
`attend_finish` attends to the exact tokens and merges the splits. Logits are in base 2.

Loops with bounds known only at run time are `while` loops in every kernel: under NumPy 2.4, Triton 3.6's interpreter
cannot take a tensor to `range`.
"""

import triton
import triton.language as tl

from turboquant_hf.format import notes
from turboquant_hf.kernels.gpu import addressing as at
from turboquant_hf.kernels.gpu import codes
from turboquant_hf.kernels.gpu.addressing import (
    END,
    FIRST_SPLIT,
    KEYS,
    LIMIT,
    LOG,
    LOG_SIZE,
    MARKS,
    OWNER,
    PAGES,
    SPLITS,
    VALUES,
    Call,
    Layer,
)
from turboquant_hf.kernels.gpu.codes import CHUNK, PAGE, Codebooks
from turboquant_hf.kernels.gpu.launching import Strided

LOG2_E = tl.constexpr(1.4426950408889634)
# Channels per step of a change of basis. It runs once a program, so it is kept small, not fast.
CHANNELS = tl.constexpr(16)
HIDDEN, SEEN, LOG_SPACING = tl.constexpr(notes.HIDDEN), tl.constexpr(notes.SEEN), tl.constexpr(notes.LOG_SPACING)


@triton.jit
def load_queries(starts: tl.tensor, channels: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.load(starts[None, :] + channels[:, None], channels[:, None] < WIDTH, other=0.0).to(tl.float32)


@triton.jit
def coded_queries(starts: tl.tensor, basis: tl.tensor, PIECES: tl.constexpr, SHAPE: tl.constexpr) -> tl.tuple:
    """Queries go into the keys' coordinates; keys never come out of them. Returns what `narrow_queries` does."""
    BLOCK: tl.constexpr = SHAPE.block
    PADDED: tl.constexpr = (SHAPE.key_width + 15) // 16 * 16
    coded = ()
    for i in tl.static_range(len(PIECES)):
        piece = tl.zeros((PIECES[i].chunks * CHUNK, BLOCK), tl.float32)
        for channel in range(0, PADDED, CHANNELS):
            step = channel + tl.arange(0, CHANNELS)
            tile = codes.load_basis(basis, codes.columns_of(PIECES[i])[:, None], step[None, :], PADDED)
            part = load_queries(starts, step, SHAPE.key_width)
            piece = tl.dot(tile, part, piece, input_precision=SHAPE.precision)
        coded += (piece,)
    return codes.narrow_queries(coded, PIECES)


@triton.jit
def mean_logits(entries: tl.tensor, head: tl.tensor, plain: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """What a page's mean adds to each query's logits."""
    channels = tl.arange(0, SHAPE.key_tile)
    present = channels < (SHAPE.key_width + 15) // 16 * 16
    mean = tl.load(at.mean_of(entries, head, SHAPE.key_width, KEYS) + channels, present, other=0.0)
    return tl.sum(plain * mean.to(tl.float32)[:, None], 0)


@triton.jit
def partial_of(partials: tl.tensor, split: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """Partials are [splits, heads, blocks, value width + 2, block]: the weighted values, the peak, the weights' sum."""
    index = (split.to(tl.int64) * tl.num_programs(1) + tl.program_id(1)) * tl.num_programs(2) + tl.program_id(2)
    return partials + index * ((SHAPE.value_width + 2) * SHAPE.block) + tl.arange(0, SHAPE.block)


@triton.jit
def store_values(
    out: tl.tensor,
    layer: tl.tuple,
    sums: tl.tuple,
    unit: tl.tensor,  # [block]
    total: tl.tensor,  # [block], of the weights
    PIECES: tl.constexpr,
    SHAPE: tl.constexpr,
) -> None:
    """Values come out of their coordinates once, here."""
    PADDED: tl.constexpr = (SHAPE.value_width + 15) // 16 * 16
    split, head = at.my_split(layer), tl.program_id(1).to(tl.int64)
    basis = at.frame_of(split, head, SHAPE.value_width, PIECES, VALUES)[0]
    mean = at.mean_of(at.pages_of(layer, split)[0], head, SHAPE.value_width, VALUES)
    for channel in range(0, PADDED, CHANNELS):
        step = channel + tl.arange(0, CHANNELS)
        result = tl.load(mean + step).to(tl.float32)[:, None] * total[None, :]
        for i in tl.static_range(len(PIECES)):
            back = codes.load_basis(basis, codes.columns_of(PIECES[i])[None, :], step[:, None], PADDED)
            rotated = sums[i] * (unit * PIECES[i].gain)[None, :]
            result = tl.dot(back, rotated, result, input_precision=SHAPE.precision)
        tl.store(out[None, :] + step[:, None] * SHAPE.block, result, step[:, None] < SHAPE.value_width)


@triton.jit
def _masked(
    scores: tl.tensor,  # [tokens, block]
    positions: tl.tensor,
    held: tl.tensor,
    call: tl.tuple,
    work: tl.tuple,
    starts: tl.tensor,
    mask: tl.tuple,
    SHAPE: tl.constexpr,
) -> tl.tensor:
    """With -inf where a token is not held, or the sliding window, causality or the mask hides it."""
    first_new = work.length - work.tokens
    held &= positions > tl.maximum(first_new - call.sliding_window, -1)
    if starts is not None:
        distance = (first_new + work.mine % work.queries)[None, :] - positions[:, None]
        scores = tl.where((distance >= 0) & (distance < call.sliding_window), scores, -float("inf"))
    if mask is not None:
        if SHAPE.one_mask_row:  # as in a decode step, where it is then read once
            rows = mask.data + work.row * mask.strides[0] + tl.zeros((1,), tl.int64)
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
    """The weights, the decay of earlier sums and the new peak. A peak is never -inf, so neither is NaN."""
    new_peak = tl.maximum(peak, tl.max(scores, 0))
    return tl.exp2(scores - new_peak[None, :]), tl.exp2(peak - new_peak), new_peak


@triton.jit
def attend_splits(
    layer: Layer,
    call: Call,
    queries: Strided,
    mask: Strided,  # uint8 or float, or None
    starts: tl.tensor,  # or None
    scale: tl.float32,
    partials: tl.tensor,
    key_books: Codebooks,
    value_books: Codebooks,
    KEY_PIECES: tl.constexpr,
    VALUE_PIECES: tl.constexpr,
    SHAPE: tl.constexpr,
) -> None:
    BLOCK: tl.constexpr = SHAPE.block
    split = at.my_split(layer)
    work = at.my_work(layer, call, starts, tl.load(split + OWNER), SHAPE.block)
    if (tl.load(split + PAGES) == 0) | work.is_idle:
        return
    query_rows = at.vectors_of(queries, call, work, work.mine)
    basis, key_plan, key_offset = at.frame_of(split, work.head, SHAPE.key_width, KEY_PIECES, KEYS)
    _, value_plan, value_offset = at.frame_of(split, work.head, SHAPE.value_width, VALUE_PIECES, VALUES)
    coded, query_unit = coded_queries(query_rows, basis, KEY_PIECES, SHAPE)
    query_unit *= scale * LOG2_E
    plain = load_queries(query_rows, tl.arange(0, SHAPE.key_tile), SHAPE.key_width) * (scale * LOG2_E)
    if not SHAPE.has_page_means:
        shifts = mean_logits(at.pages_of(layer, split)[0], work.head, plain, SHAPE)

    sums, unit = codes.empty_sums(SHAPE.block, VALUE_PIECES)
    peak = tl.full((BLOCK,), -3e38, tl.float32)
    total = tl.zeros((BLOCK,), tl.float32)
    entries, position, stop = at.pages_of(layer, split)
    while position < stop:
        positions, used = tl.arange(0, PAGE) + position, stop - position
        keys, values = at.codes_of(entries, key_offset, KEYS), at.codes_of(entries, value_offset, VALUES)
        if SHAPE.has_page_means:
            shifts = mean_logits(entries, work.head, plain, SHAPE)
        key_words = codes.load_words(keys, key_plan, KEY_PIECES)
        value_words = codes.load_words(values, value_plan, VALUE_PIECES)

        scores = codes.score_page(keys, key_words, key_books, used, coded, KEY_PIECES)
        scores = scores * query_unit[None, :] + shifts[None, :]
        held = (positions < stop) & ~at.is_pinned(work.record, work.head, position, KEYS)
        weights, decay, peak = _softmax_step(_masked(scores, positions, held, call, work, starts, mask, SHAPE), peak)
        total = total * decay + tl.sum(weights, 0)
        sums, unit = codes.sum_page(values, value_words, value_books, used, weights, decay, sums, unit, VALUE_PIECES)
        entries, position = at.next_page(entries), position + PAGE

    out = partial_of(partials, tl.program_id(0), SHAPE)
    store_values(out, layer, sums, tl.zeros_like(total) + unit, total, VALUE_PIECES, SHAPE)
    tl.store(out + SHAPE.value_width * SHAPE.block, peak)
    tl.store(out + (SHAPE.value_width + 1) * SHAPE.block, total)


@triton.jit
def note(
    call: tl.tuple,
    work: tl.tuple,
    queries: tl.tuple,
    mask: tl.tuple,
    scale: tl.tensor,
    MARK: tl.constexpr,
    SHAPE: tl.constexpr,
) -> None:
    """Mark the new tokens and log their queries, as `format.notes` defines. A head's first block does it."""
    marks, size = tl.load(work.record + MARKS), tl.load(work.record + LOG_SIZE)
    is_mine = (call.notes != 0) & (tl.program_id(2) == 0) & (marks != 0) & (work.length <= tl.load(work.record + LIMIT))
    log, channels = at.aligned(tl.load(work.record + LOG), tl.bfloat16), tl.arange(0, SHAPE.key_tile)
    token = 0
    while is_mine & (token < work.tokens):
        position, seen = work.length - work.tokens + token, is_mine
        if mask is not None:
            entry = tl.load(at.vectors_of(mask, call, work, token) + position - call.origin)
            seen = entry != 0 if entry.dtype == tl.uint8 else entry.to(tl.float32) > -1e4
        if MARK:
            slot = marks.to(tl.pointer_type(tl.int16)) + position - tl.load(work.record + END)
            tl.store(slot, tl.where(seen, SEEN, HIDDEN).to(tl.int16), work.head == 0)
        if (position % LOG_SPACING == 0) & (size > 0):
            ordinal = position // LOG_SPACING
            which = ordinal % (call.group * work.queries // work.tokens) * work.tokens + token
            query = tl.load(
                at.vectors_of(queries, call, work, which) + channels,
                channels < tl.where(seen, SHAPE.key_width, 0),
                other=0.0,
            )
            target = log + (work.head * size + ordinal % size) * SHAPE.key_width + channels
            tl.store(target, (query.to(tl.float32) * scale).to(tl.bfloat16), channels < SHAPE.key_width)
        token += 1


@triton.jit
def attend_finish(
    layer: Layer,
    call: Call,
    queries: Strided,
    mask: Strided,
    starts: tl.tensor,
    scale: tl.float32,
    partials: tl.tensor,
    out: Strided,
    SHAPE: tl.constexpr,
) -> None:
    BLOCK: tl.constexpr = SHAPE.block
    VALUE_TILE: tl.constexpr = SHAPE.value_tile
    work = at.my_work(layer, call, starts, tl.program_id(0).to(tl.int64), SHAPE.block)
    if work.is_idle:
        return
    record, head, length = work.record, work.head, work.length
    key_channels, channels = tl.arange(0, SHAPE.key_tile), tl.arange(0, SHAPE.value_tile)
    plain = load_queries(at.vectors_of(queries, call, work, work.mine), key_channels, SHAPE.key_width)
    sums = tl.zeros((VALUE_TILE, BLOCK), tl.float32)
    peak, total = tl.full((BLOCK,), -3e38, tl.float32), tl.zeros((BLOCK,), tl.float32)

    first, count = 0, at.slots_in_use(record, length, KEYS)
    while first < count:
        slots = tl.arange(0, SHAPE.tokens) + first
        positions, keys = at.load_exact(
            record, head, length, slots, key_channels, SHAPE.key_width, SHAPE.key_dtype, KEYS
        )
        scores = tl.dot(keys, plain, input_precision=SHAPE.precision) * (scale * LOG2_E)
        scores = _masked(scores, positions, positions >= 0, call, work, starts, mask, SHAPE)
        weights, decay, peak = _softmax_step(scores, peak)
        total = total * decay + tl.sum(weights, 0)
        values = at.load_exact(record, head, length, slots, channels, SHAPE.value_width, SHAPE.value_dtype, VALUES)[1]
        sums = tl.dot(tl.trans(values), weights, sums * decay[None, :], input_precision=SHAPE.precision)
        first += SHAPE.tokens

    split, present = tl.load(record + FIRST_SPLIT), channels[:, None] < SHAPE.value_width
    stop = split + tl.load(record + SPLITS)
    while split < stop:
        partial = partial_of(partials, split, SHAPE)
        split_peak = tl.load(partial + SHAPE.value_width * SHAPE.block)
        new_peak = tl.maximum(peak, split_peak)
        decay, share, peak = tl.exp2(peak - new_peak), tl.exp2(split_peak - new_peak), new_peak
        total = total * decay + tl.load(partial + (SHAPE.value_width + 1) * SHAPE.block) * share
        split_sums = tl.load(partial[None, :] + channels[:, None] * SHAPE.block, present, other=0.0)
        sums = sums * decay[None, :] + split_sums * share[None, :]
        split += 1

    result = at.checked(sums / tl.where(total == 0, 1.0, total)[None, :], record, length)
    targets = at.vectors_of(out, call, work, work.mine)[None, :] + channels[:, None]
    tl.store(targets, result.to(out.data.dtype.element_ty), present)
    note(call, work, queries, mask, scale, True, SHAPE)
