"""The halves of attention, for models that do the softmax themselves. Each takes two launches."""

import triton
import triton.language as tl

from turboquant_hf.kernels.gpu import addressing as at
from turboquant_hf.kernels.gpu import attention, bases, codes, merging, notes, prefetching
from turboquant_hf.kernels.gpu.addressing import KEYS, OWNER, PAGES, VALUES, Call, Layer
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
    frame = at.frame_of(split, work.head, SHAPE.key_width, PIECES, KEYS)
    coded, unit = bases.coded_queries(query_rows, frame, PIECES, SHAPE)
    plain, junk = bases.plain_queries(query_rows, SHAPE), prefetching.nothing()
    entries, position, stop = at.pages_of(layer, split)
    while position < stop:
        page, positions = at.codes_of(entries, frame, KEYS), tl.arange(0, PAGE) + position
        junk ^= prefetching.touched(page, frame.plan, True, PIECES, SHAPE)
        scores = codes.score_page(page, codes.load_words(page, frame.plan, books, PIECES), books, coded, PIECES)
        scores = scores * unit[None, :] + bases.mean_logits(entries, work.head, plain, SHAPE)[None, :]
        cells, wanted = _cells(out, call, work, positions, positions < stop)
        tl.store(cells, scores.to(out.data.dtype.element_ty), wanted)
        entries, position = at.next_page(entries), position + PAGE
    prefetching.spend(junk, layer, SHAPE)


@triton.jit
def score_exact(
    layer: Layer, call: Call, queries: Strided, scale: tl.float32, out: Strided, SHAPE: tl.constexpr
) -> None:
    """A pin's logit replaces its packed copy's."""
    work = at.my_work(layer, call, None, tl.program_id(0).to(tl.int64), SHAPE.block)
    first, count = 0, at.slots_in_use(work.record, work.length, KEYS)
    while first < count:
        slots = tl.arange(0, SHAPE.tokens) + first
        positions, scores = attention.exact_logits(work, at.vectors_of(queries, call, work, work.mine), slots, SHAPE)
        cells, wanted = _cells(out, call, work, positions, positions >= 0)
        tl.store(cells, at.checked(scores, work.record, work.length).to(out.data.dtype.element_ty), wanted)
        first += SHAPE.tokens
    notes.note(call, work, queries, None, scale, False, SHAPE)


@triton.jit
def _load_weights(
    weights: tl.tuple, call: tl.tuple, work: tl.tuple, positions: tl.tensor, held: tl.tensor
) -> tl.tensor:
    cells, wanted = _cells(weights, call, work, positions, held)
    return tl.load(cells, wanted, other=0.0).to(tl.float32)


@triton.jit
def _sum_split(
    layer: tl.tuple,
    call: tl.tuple,
    work: tl.tuple,
    weights: tl.tuple,
    books: tl.tuple,
    out: tl.tensor,
    PIECES: tl.constexpr,
    SHAPE: tl.constexpr,
) -> None:
    BLOCK: tl.constexpr = SHAPE.block
    frame = at.frame_of(at.my_split(layer), work.head, SHAPE.value_width, PIECES, VALUES)
    sums, unit = codes.empty_sums(SHAPE.block, PIECES)
    # Weights must fit fp16, so they are taken over the largest so far.
    largest, total = tl.full((BLOCK,), 1e-30, tl.float32), tl.zeros((BLOCK,), tl.float32)
    entries, position, stop = at.pages_of(layer, at.my_split(layer))
    junk = prefetching.nothing()
    while position < stop:
        page, positions = at.codes_of(entries, frame, VALUES), tl.arange(0, PAGE) + position
        junk ^= prefetching.touched(page, frame.plan, True, PIECES, SHAPE)
        held = (positions < stop) & ~at.is_pinned(work.record, work.head, position, VALUES)
        tile = _load_weights(weights, call, work, positions, held)
        before, largest = largest, tl.maximum(largest, tl.max(tl.abs(tile), 0))
        total += tl.sum(tile, 0)
        words, shares = codes.load_words(page, frame.plan, books, PIECES), tile / largest[None, :]
        sums, unit = codes.sum_page(page, words, books, stop - position, shares, before / largest, sums, unit, PIECES)
        entries, position = at.next_page(entries), position + PAGE
    prefetching.spend(junk, layer, SHAPE)
    bases.store_values(out, layer, sums, largest * unit, total, PIECES, SHAPE)


@triton.jit
def sum_parts(
    layer: Layer,
    call: Call,
    weights: Strided,
    results: tl.tensor,
    books: Codebooks,
    PIECES: tl.constexpr,
    SHAPE: tl.constexpr,
) -> None:
    """As `attend_parts`, but with peaks and sums of zero, so that merging only adds."""
    BLOCK: tl.constexpr = SHAPE.block
    VALUE_TILE: tl.constexpr = SHAPE.value_tile
    work, out = at.my_work(layer, call, None, at.my_row(layer, call), SHAPE.block), merging.my_result(results, SHAPE)
    merging.store_weight(out, tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32), SHAPE)
    if tl.program_id(0) >= call.splits:
        sums = tl.zeros((VALUE_TILE, BLOCK), tl.float32)
        first, count = at.my_exact_part(call) * SHAPE.tokens, at.slots_in_use(work.record, work.length, VALUES)
        while first < count:
            slots = tl.arange(0, SHAPE.tokens) + first
            positions = at.positions_of(work.record, work.head, work.length, slots, VALUES)
            sums = attention.add_exact(
                sums, work, slots, _load_weights(weights, call, work, positions, positions >= 0), SHAPE
            )
            first += call.exact_parts * SHAPE.tokens
        merging.store_sums(out, sums, SHAPE)
    elif len(PIECES) > 0:
        if tl.load(at.my_split(layer) + PAGES) > 0:
            _sum_split(layer, call, work, weights, books, out, PIECES, SHAPE)
