"""Products with plain packed vectors. `table` holds each page's address. Grids are (splits, query blocks)."""

import triton
import triton.language as tl

from turboquant_hf.kernels.gpu import codes
from turboquant_hf.kernels.gpu.addressing import aligned
from turboquant_hf.kernels.gpu.codes import PAGE, PAIRS, Codebooks

BLOCK = tl.constexpr(8)


@triton.jit
def _my_work(step: tl.tensor, tokens: tl.tensor, queries: tl.tensor) -> tl.tuple:
    """The first page and the stop, and the queries. Spare ones repeat the last."""
    first = tl.program_id(0) * step
    mine = tl.minimum(tl.program_id(1) * BLOCK + tl.arange(0, BLOCK), queries - 1).to(tl.int64)
    return first, tl.minimum(first + step, (tokens + PAGE - 1) // PAGE), mine


@triton.jit
def score(
    table: tl.tensor,
    books: Codebooks,
    coded: tl.tensor,  # [queries, columns] float32
    out: tl.tensor,  # [queries, tokens] float32
    step: tl.int32,
    tokens: tl.int32,
    queries: tl.int32,
    PIECES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    index, stop, mine = _my_work(step, tokens, queries)
    parts = ()
    for i in tl.static_range(len(PIECES)):
        parts += (tl.load(coded + mine[None, :] * COLUMNS + codes.columns_of(PIECES[i])[:, None]),)
    parts, unit = codes.narrow_queries(parts, None, PIECES)
    while index < stop:
        page, slots = aligned(tl.load(table + index), tl.uint32), tl.arange(0, PAGE)[:, None] + index * PAGE
        scores = codes.score_page(page, codes.load_words(page, None, books, PIECES), books, parts, PIECES)
        tl.store(out + mine[None, :] * tokens + slots, scores * unit[None, :], slots < tokens)
        index += 1


@triton.jit
def accumulate(
    table: tl.tensor,
    books: Codebooks,
    weights: tl.tensor,  # [queries, tokens] float32, at most 1 in size
    out: tl.tensor,  # [splits, queries, columns] float32
    step: tl.int32,
    tokens: tl.int32,
    queries: tl.int32,
    PIECES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    index, stop, mine = _my_work(step, tokens, queries)
    sums, unit = codes.empty_sums(BLOCK, PIECES)
    while index < stop:
        page, slots = aligned(tl.load(table + index), tl.uint32), tl.arange(0, PAGE)[:, None] + index * PAGE
        tile = tl.load(weights + mine[None, :] * tokens + slots, slots < tokens, other=0.0)
        words, keep = codes.load_words(page, None, books, PIECES), tl.full((BLOCK,), 1.0, tl.float32)
        sums, unit = codes.sum_page(page, words, books, tokens - index * PAGE, tile, keep, sums, unit, PIECES)
        index += 1
    starts, levels = out + (tl.program_id(0) * queries + mine) * COLUMNS, codes.summed(sums, None, BLOCK, PIECES)
    for i in tl.static_range(len(PIECES)):
        tl.store(starts[None, :] + codes.columns_of(PIECES[i])[:, None], levels[i] * unit)


@triton.jit
def unpack(
    words: tl.tensor,  # [pages, rows, PAGE] int16
    books: Codebooks,
    out: tl.tensor,  # [columns, pages * PAGE] float32
    PIECES: tl.constexpr,
    PAGE_ROWS: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    page = words.to(tl.pointer_type(tl.uint32)) + index * PAGE_ROWS * PAIRS
    tiles = codes.load_words(page, None, books, PIECES)
    for i in tl.static_range(len(PIECES)):
        scales = tl.trans(codes.load_scales(page, tiles[i], PIECES[i])) * PIECES[i].gain
        starts = out + (codes.columns_of(PIECES[i]).to(tl.int64) * tl.num_programs(0) + index) * PAGE
        scaled = codes.levels(tiles[i], books, PIECES[i]).to(tl.float32) * scales
        tl.store(starts[:, None] + tl.arange(0, PAGE)[None, :], scaled)
