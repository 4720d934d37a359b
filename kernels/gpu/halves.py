"""The halves of attention, for models that do the softmax themselves. Each is a launch by split, then one by row."""

import triton
import triton.language as tl

from turboquant_hf.kernels.gpu import addressing as at
from turboquant_hf.kernels.gpu import attention, codes
from turboquant_hf.kernels.gpu.addressing import FIRST_SPLIT, KEYS, OWNER, PAGES, SPLITS, VALUES, Call, Layer
from turboquant_hf.kernels.gpu.codes import PAGE, Codebooks
from turboquant_hf.kernels.gpu.launching import Strided


@triton.jit
def _cells(matrix: tl.tuple, call: tl.tuple, work: tl.tuple, positions: tl.tensor, held: tl.tensor) -> tl.tuple:
    """Where these tokens' logits or weights are, [tokens, block], and which of them have a column."""
    columns = positions - call.origin
    cells = at.vectors_of(matrix, call, work, work.mine)[None, :] + columns[:, None]
    return cells, (held & (columns >= 0) & (columns < call.size))[:, None]


@triton.jit
def score_splits(
    layer: Layer,
    call: Call,
    queries: Strided,
    out: Strided,
    books: Codebooks,
    PIECES: tl.constexpr,
    SHAPE: tl.constexpr,
) -> None:
    split = at.my_split(layer)
    if tl.load(split + PAGES) == 0:
        return
    work = at.my_work(layer, call, None, tl.load(split + OWNER), SHAPE.block)
    query_rows = at.vectors_of(queries, call, work, work.mine)
    basis, plan, offset = at.frame_of(split, work.head, SHAPE.key_width, PIECES, KEYS)
    coded, unit = attention.coded_queries(query_rows, basis, PIECES, SHAPE)
    plain = attention.load_queries(query_rows, tl.arange(0, SHAPE.key_tile), SHAPE.key_width)
    entries, position, stop = at.pages_of(layer, split)
    while position < stop:
        page, positions = at.codes_of(entries, offset, KEYS), tl.arange(0, PAGE) + position
        scores = codes.score_page(page, codes.load_words(page, plan, PIECES), books, stop - position, coded, PIECES)
        scores = scores * unit[None, :] + attention.mean_logits(entries, work.head, plain, SHAPE)[None, :]
        cells, wanted = _cells(out, call, work, positions, positions < stop)
        tl.store(cells, scores.to(out.data.dtype.element_ty), wanted)
        entries, position = at.next_page(entries), position + PAGE


@triton.jit
def score_exact(
    layer: Layer, call: Call, queries: Strided, scale: tl.float32, out: Strided, SHAPE: tl.constexpr
) -> None:
    """A pin's logit replaces its packed copy's."""
    work, channels = (
        at.my_work(layer, call, None, tl.program_id(0).to(tl.int64), SHAPE.block),
        tl.arange(0, SHAPE.key_tile),
    )
    record, head, length = work.record, work.head, work.length
    plain = attention.load_queries(at.vectors_of(queries, call, work, work.mine), channels, SHAPE.key_width)
    first, count = 0, at.slots_in_use(record, length, KEYS)
    while first < count:
        slots = tl.arange(0, SHAPE.tokens) + first
        positions, keys = at.load_exact(record, head, length, slots, channels, SHAPE.key_width, SHAPE.key_dtype, KEYS)
        cells, wanted = _cells(out, call, work, positions, positions >= 0)
        scores = at.checked(tl.dot(keys, plain, input_precision=SHAPE.precision), record, length)
        tl.store(cells, scores.to(out.data.dtype.element_ty), wanted)
        first += SHAPE.tokens
    attention.note(call, work, queries, None, scale, False, SHAPE)


@triton.jit
def sum_splits(
    layer: Layer,
    call: Call,
    weights: Strided,
    partials: tl.tensor,
    books: Codebooks,
    PIECES: tl.constexpr,
    SHAPE: tl.constexpr,
) -> None:
    BLOCK: tl.constexpr = SHAPE.block
    split = at.my_split(layer)
    if tl.load(split + PAGES) == 0:
        return
    work = at.my_work(layer, call, None, tl.load(split + OWNER), SHAPE.block)
    _, plan, offset = at.frame_of(split, work.head, SHAPE.value_width, PIECES, VALUES)
    sums, unit = codes.empty_sums(SHAPE.block, PIECES)
    # Weights must fit fp16, so they are taken over the largest so far.
    largest, total = tl.full((BLOCK,), 1e-30, tl.float32), tl.zeros((BLOCK,), tl.float32)
    entries, position, stop = at.pages_of(layer, split)
    while position < stop:
        page, positions = at.codes_of(entries, offset, VALUES), tl.arange(0, PAGE) + position
        cells, wanted = _cells(
            weights, call, work, positions, (positions < stop) & ~at.is_pinned(work.record, work.head, position, VALUES)
        )
        tile = tl.load(cells, wanted, other=0.0).to(tl.float32)
        before, largest = largest, tl.maximum(largest, tl.max(tl.abs(tile), 0))
        total += tl.sum(tile, 0)
        words, shares = codes.load_words(page, plan, PIECES), tile / largest[None, :]
        sums, unit = codes.sum_page(page, words, books, stop - position, shares, before / largest, sums, unit, PIECES)
        entries, position = at.next_page(entries), position + PAGE
    out = attention.partial_of(partials, tl.program_id(0), SHAPE)
    attention.store_values(out, layer, sums, largest * unit, total, PIECES, SHAPE)


@triton.jit
def sum_finish(
    layer: Layer, call: Call, weights: Strided, partials: tl.tensor, splits: tl.int32, out: Strided, SHAPE: tl.constexpr
) -> None:
    """`splits` is 0 if `sum_splits` has not run, because the values stay exact."""
    BLOCK: tl.constexpr = SHAPE.block
    VALUE_TILE: tl.constexpr = SHAPE.value_tile
    work = at.my_work(layer, call, None, tl.program_id(0).to(tl.int64), SHAPE.block)
    record, head, length, channels = work.record, work.head, work.length, tl.arange(0, SHAPE.value_tile)
    sums = tl.zeros((VALUE_TILE, BLOCK), tl.float32)
    first, count = 0, at.slots_in_use(record, length, VALUES)
    while first < count:
        slots = tl.arange(0, SHAPE.tokens) + first
        positions, values = at.load_exact(
            record, head, length, slots, channels, SHAPE.value_width, SHAPE.value_dtype, VALUES
        )
        cells, wanted = _cells(weights, call, work, positions, positions >= 0)
        tile = tl.load(cells, wanted, other=0.0).to(tl.float32)
        sums = tl.dot(tl.trans(values), tile, sums, input_precision=SHAPE.precision)
        first += SHAPE.tokens
    split, present = tl.load(record + FIRST_SPLIT), channels[:, None] < SHAPE.value_width
    stop = tl.minimum(split + tl.load(record + SPLITS), splits)
    while split < stop:
        partial = attention.partial_of(partials, split, SHAPE)
        sums += tl.load(partial[None, :] + channels[:, None] * SHAPE.block, present, other=0.0)
        split += 1
    targets = at.vectors_of(out, call, work, work.mine)[None, :] + channels[:, None]
    tl.store(targets, at.checked(sums, record, length).to(out.data.dtype.element_ty), present)
