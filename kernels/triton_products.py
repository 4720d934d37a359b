"""The halves of attention as separate Triton kernels, for eager attention and plain vectors."""

import triton
import triton.language as tl

from turboquant_hf.kernels import triton_codes as codes
from turboquant_hf.kernels.triton_codes import PAGE, PAIRS, Codebooks


@triton.jit
def _my_work(splits: tl.tensor, first: tl.tensor, row_count: tl.tensor, ROWS: tl.constexpr) -> tl.tuple:
    """Head, start and stop in the page table, segment and query rows. Spare rows repeat the last."""
    split = splits + 3 * tl.program_id(1)
    rows = tl.minimum(tl.program_id(2) * ROWS + tl.arange(0, ROWS), row_count - 1).to(tl.int64)
    start = tl.load(split) - first
    return tl.program_id(0).to(tl.int64), start, start + tl.load(split + 1), tl.load(split + 2), rows


@triton.jit(do_not_specialize=["segments", "first", "tokens"])
def score(
    table: tl.tensor,  # [pages] int64
    books: Codebooks,
    splits: tl.tensor,  # [splits, 3] int32
    coded: tl.tensor,  # [batch * heads, segments, rows, columns] float32
    out: tl.tensor,  # [batch * heads, rows, tokens] float32
    row_count: tl.int32,
    segments: tl.int32,
    first: tl.int32,
    tokens: tl.int32,
    PIECES: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    head, index, stop, segment, rows = _my_work(splits, first, row_count, ROWS)
    starts, queries = coded + ((head * segments + segment) * row_count + rows) * COLUMNS, ()
    for i in tl.static_range(len(PIECES)):
        queries += (tl.load(starts[None, :] + codes.columns_of(PIECES[i])[:, None]),)
    queries, unit = codes.narrow_queries(queries, PIECES)
    while index < stop:
        page, slots = codes.page_at(table, index, head, PIECES), tl.arange(0, PAGE)[:, None] + index * PAGE
        scores = codes.score_page(page, codes.load_words(page, PIECES), books, tokens - index * PAGE, queries, PIECES)
        tl.store(out + (head * row_count + rows[None, :]) * tokens + slots, scores * unit[None, :], slots < tokens)
        index += 1


@triton.jit(do_not_specialize=["first", "tokens"])
def accumulate(
    table: tl.tensor,
    books: Codebooks,
    splits: tl.tensor,
    weights: tl.tensor,  # [batch * heads, rows, tokens] float32, at most 1 in size
    out: tl.tensor,  # [batch * heads, splits, rows, columns] float32
    row_count: tl.int32,
    first: tl.int32,
    tokens: tl.int32,
    PIECES: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    head, index, stop, _, rows = _my_work(splits, first, row_count, ROWS)
    sums, unit = codes.empty_sums(ROWS, PIECES)
    while index < stop:
        page, slots = codes.page_at(table, index, head, PIECES), tl.arange(0, PAGE)[:, None] + index * PAGE
        tile = tl.load(weights + (head * row_count + rows[None, :]) * tokens + slots, slots < tokens, other=0.0)
        words, keep = codes.load_words(page, PIECES), tl.full((ROWS,), 1.0, tl.float32)
        sums, unit = codes.sum_page(page, words, books, tokens - index * PAGE, tile, keep, sums, unit, PIECES)
        index += 1
    starts = out + ((head * tl.num_programs(1) + tl.program_id(1)) * row_count + rows) * COLUMNS
    for i in tl.static_range(len(PIECES)):
        tl.store(starts[None, :] + codes.columns_of(PIECES[i])[:, None], sums[i] * (unit * PIECES[i].gain))


@triton.jit
def unpack(
    words: tl.tensor,  # [pages, batch * heads, rows, PAIRS] uint32
    books: Codebooks,
    out: tl.tensor,  # [batch * heads, columns, pages * PAGE] float32
    PIECES: tl.constexpr,
    COLUMNS: tl.constexpr,
    PAGE_ROWS: tl.constexpr,
) -> None:
    head, index = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    page = words.to(tl.pointer_type(tl.uint32)) + (index * tl.num_programs(0) + head) * PAGE_ROWS * PAIRS
    tiles = codes.load_words(page, PIECES)
    for i in tl.static_range(len(PIECES)):
        scales = codes.load_scales(page, PIECES[i].scale_row, PAGE) * PIECES[i].gain
        starts = out + ((head * COLUMNS + codes.columns_of(PIECES[i])) * tl.num_programs(1) + index) * PAGE
        scaled = codes.levels(tiles[i], books, PIECES[i]).to(tl.float32) * scales[None, :]
        tl.store(starts[:, None] + tl.arange(0, PAGE)[None, :], scaled)
