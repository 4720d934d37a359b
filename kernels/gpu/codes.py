"""Triton helpers that turn a page's words into operands of `tl.dot`. Every reading kernel uses them.

A *piece* is a `layout.Group` whose chunk count is a power of two. Tokens and coordinates take the
M axis of each product and query rows the N axis, so a small query group wastes little of a
tensor-core tile. A piece of 0 bits has its widths allotted, and finds them in its head's `allotted.Record`.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from turboquant_hf.format import allotted, layout

PAGE = tl.constexpr(layout.PAGE)
CHUNK = tl.constexpr(layout.CHUNK)
# A 32-bit word holds two adjacent tokens, which are decoded together as a pair of fp16.
PAIRS = tl.constexpr(layout.PAGE // 2)
BOTH = tl.constexpr(0x10001)
# fp16 operands are scaled to this maximum, which leaves 28 binary orders of normal numbers below.
HEADROOM = tl.constexpr(2.0**14)
# The columns of an allotted plan.
PLAN_BITS, PLAN_ROW, PLAN_SCALE_ROW = map(tl.constexpr, (allotted.BITS, allotted.ROW, allotted.SCALE_ROW))
# Allotted levels go into products with this added, which is then taken out of the results.
EVEN_BIAS = tl.constexpr(1.5)


class Codebooks(NamedTuple):
    levels: Tensor  # `Layout.levels` in fp16, for groups without a formula
    # The lowest exponent bit of both halves. Passed at run time it stays in a register, and since an
    # instruction takes only one immediate, that is what lets the mask and the OR fuse.
    exponent: int = 0x04000400


@triton.jit
def plan_of(basis: tl.tensor, PADDED: tl.constexpr) -> tl.tensor:
    return (basis + PADDED * (PADDED + 4)).to(tl.pointer_type(tl.int32))


@triton.jit
def load_basis(basis: tl.tensor, rows: tl.tensor, channels: tl.tensor, PADDED: tl.constexpr) -> tl.tensor:
    """In float32, for indices that broadcast. Channels past the last are zero."""
    present = channels < PADDED
    tile = tl.load(basis + rows * PADDED + channels, present, other=0).to(tl.float32)
    if basis.dtype.element_ty == tl.int8:
        factors = (basis + PADDED * PADDED).to(tl.pointer_type(tl.bfloat16))
        tile *= tl.load(factors + rows).to(tl.float32)
        tile *= tl.load(factors + PADDED + channels, present, other=0.0).to(tl.float32)
    return tile


@triton.jit
def load_words(page: tl.tensor, plan: tl.tensor, PIECES: tl.constexpr) -> tl.tuple:
    """For each piece, `bits` tiles of [chunks, PAIRS]. Loading all at once hides their latency.

    Allotted pieces would take too many registers, and are loaded as they are decoded.
    """
    words = ()
    for i in tl.static_range(len(PIECES)):
        if PIECES[i].bits == 0:
            words += ((page, plan),)
        else:
            first = PIECES[i].row + tl.arange(0, PIECES[i].chunks)[:, None] * PIECES[i].bits
            tiles = ()
            for row in tl.static_range(tl.constexpr(PIECES[i].bits)):
                tiles += (tl.load(page + (first + row) * PAIRS + tl.arange(0, PAIRS)[None, :]),)
            words += (tiles,)
    return words


@triton.jit
def load_scales(page: tl.tensor, ROW: tl.constexpr, used: tl.tensor) -> tl.tensor:
    """[PAGE] in float32, and zero in the slots past `used`."""
    slots = tl.arange(0, PAGE)
    scales = tl.load(page.to(tl.pointer_type(tl.bfloat16)) + ROW * PAGE + slots)
    return tl.where(slots < used, scales.to(tl.float32), 0.0)


@triton.jit
def _half(words: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    return (words >> (16 * HALF)).to(tl.uint16).to(tl.float16, bitcast=True)


@triton.jit
def _coordinate(
    tiles: tl.tuple, books: tl.tuple, PIECE: tl.constexpr, J: tl.constexpr, HALF: tl.constexpr
) -> tl.tensor:
    """Coordinate J of each chunk, over `PIECE.gain`, for the even or odd tokens: [chunks, PAIRS] fp16."""
    BITS: tl.constexpr = PIECE.bits
    ROW: tl.constexpr = J * BITS // 16
    BIT: tl.constexpr = J * BITS % 16
    # The code must land in the mantissa above its lowest bit. Two shifts of a word, shared by all
    # of its codes, bring nearly every one there.
    if BIT + BITS > 16:
        PLACE: tl.constexpr = 1
        low = (tiles[ROW] >> (BIT - 1)) & ((2 ** (16 - BIT) - 1) * 2 * BOTH)
        codes = low | ((tiles[ROW + 1] << (17 - BIT)) & ((2**BITS - 2 ** (16 - BIT)) * 2 * BOTH))
    else:
        PLACE: tl.constexpr = BIT + 1 if BIT + BITS <= 9 else BIT - 7 if BIT >= 8 else 1  # type: ignore[no-redef]
        if PLACE > BIT:
            codes = tiles[ROW] << (PLACE - BIT)
        else:
            codes = tiles[ROW] >> (BIT - PLACE)
        codes &= (2**BITS - 1) * 2**PLACE * BOTH

    if PIECE.shift == 0:
        return tl.load(books.levels + PIECE.table + ((codes >> (16 * HALF + PLACE)) & 0xFF).to(tl.int32))
    else:
        # Under this exponent the bits read as (2^(10 - PLACE) + code) / 2^shift: no conversion needed.
        codes |= (books.exponent * (25 - PLACE - PIECE.shift)).to(tl.uint32)
        t = _half(codes, HALF) - tl.full((), (2 ** (10 - PLACE) + (2**BITS - 1) / 2) / 2**PIECE.shift, tl.float16)
        return tl.fma(t, tl.abs(t), t)


@triton.jit
def _coordinates(
    tiles: tl.tuple, books: tl.tuple, PIECE: tl.constexpr, J: tl.constexpr, STEP: tl.constexpr, HALF: tl.constexpr
) -> tl.tensor:
    """Coordinates J, J + STEP, ... along new axes of size 2. Joining moves no data."""
    if STEP == CHUNK:
        return _coordinate(tiles, books, PIECE, J, HALF)
    else:
        return tl.join(
            _coordinates(tiles, books, PIECE, J, 2 * STEP, HALF),
            _coordinates(tiles, books, PIECE, J + STEP, 2 * STEP, HALF),
        )


@triton.jit
def _even_levels(page: tl.tensor, plan: tl.tensor, books: tl.tuple, PIECE: tl.constexpr) -> tl.tensor:
    """Levels plus `EVEN_BIAS`, [chunks, 8, 2, PAIRS, 2]. No width takes a branch, or any arithmetic on floats."""
    entries = plan + 4 * (tl.arange(0, PIECE.chunks) + PIECE.column // CHUNK)
    bits = tl.load(entries + PLAN_BITS).to(tl.uint32)[None, :, None]
    row = tl.load(entries + PLAN_ROW)[None, :, None]
    page -= tl.load(plan + PLAN_SCALE_ROW) * PAIRS  # from the head's scales back to the start

    # Bring each two codes to the bottom of a half word, from the row that they start in and the next.
    start = tl.arange(0, CHUNK // 2)[:, None, None] * 2 * bits
    words = page + tl.arange(0, PAIRS)[None, None, :] + (row + (start >> 4).to(tl.int32)).to(tl.int64) * PAIRS
    place = start & 15
    is_low = (tl.full((), 0xFFFF, tl.uint32) >> place) * BOTH
    low, high = tl.load(words) >> place, tl.load(words + PAIRS) << (16 - place)
    both = high ^ ((low ^ high) & is_low)

    # At the top of the mantissa of 1, with half a step below it, a code reads as 1.5 plus its level.
    half_step, lift = tl.full((), 512 * BOTH, tl.uint32) >> bits, 10 - bits
    mask, one = tl.full((), 1024 * BOTH, tl.uint32) - 2 * half_step, half_step + (books.exponent * 15).to(tl.uint32)
    # The second moves left or right by its width, which a 64-bit shift does in one instruction.
    second = (both.to(tl.uint64) << (lift + 32 - bits).to(tl.uint64) >> 32).to(tl.uint32)
    first, second = ((both << lift) & mask) | one, (second & mask) | one
    pairs = tl.join(tl.join(_half(first, 0), _half(second, 0)), tl.join(_half(first, 1), _half(second, 1)))
    return tl.permute(pairs, (1, 0, 3, 2, 4))


@triton.jit
def levels(tiles: tl.tuple, books: tl.tuple, PIECE: tl.constexpr) -> tl.tensor:
    """A piece's levels over its gain: [chunks * CHUNK, PAGE] in fp16."""
    if PIECE.bits == 0:
        pairs = _even_levels(tiles[0], tiles[1], books, PIECE)
        # A sum of one term emits nothing. It hides the joins, for which `tl.dot` would shuffle registers.
        return tl.sum(tl.reshape(pairs, (PIECE.chunks * CHUNK, PAGE, 1)), 2)
    else:
        # The token pair is joined last, so that it stays in the register it was loaded into.
        pairs = tl.join(_coordinates(tiles, books, PIECE, 0, 1, 0), _coordinates(tiles, books, PIECE, 0, 1, 1))
        pairs = tl.permute(tl.reshape(pairs, (tiles[0].shape[0], PAIRS, CHUNK, 2)), (0, 2, 1, 3))
        return tl.reshape(pairs, (PIECE.chunks * CHUNK, PAGE))


@triton.jit
def columns_of(PIECE: tl.constexpr) -> tl.tensor:
    return tl.arange(0, PIECE.chunks * CHUNK) + PIECE.column


@triton.jit
def narrow_queries(coded: tl.tuple, PIECES: tl.constexpr) -> tl.tuple:
    """Each piece's [columns, rows] of float32 as fp16 with the gain folded in, and each row's unit."""
    largest = tl.full((coded[0].shape[1],), 1e-30, tl.float32)
    for i in tl.static_range(len(PIECES)):
        largest = tl.maximum(largest, tl.max(tl.abs(coded[i]), 0) * PIECES[i].gain)
    narrow, unit = (), largest / HEADROOM
    for i in tl.static_range(len(PIECES)):
        narrow += ((coded[i] * (PIECES[i].gain / unit)[None, :]).to(tl.float16),)
    return narrow, unit


@triton.jit
def score_page(
    page: tl.tensor, words: tl.tuple, books: tl.tuple, used: tl.tensor, queries: tl.tuple, PIECES: tl.constexpr
) -> tl.tensor:
    """The scaled levels times `narrow_queries`: [PAGE, rows]."""
    zeros = tl.zeros((PAGE, queries[0].shape[1]), tl.float32)
    scores, products = zeros, zeros
    if PIECES[0].bits == 0:
        for i in tl.static_range(len(PIECES)):
            products -= EVEN_BIAS * tl.sum(queries[i].to(tl.float32), 0)[None, :]
    for i in tl.static_range(len(PIECES)):
        products = tl.dot(tl.trans(levels(words[i], books, PIECES[i])), queries[i], products)
        if i + 1 == len(PIECES) or PIECES[(i + 1) % len(PIECES)].scale_row != PIECES[i].scale_row:
            scores = tl.fma(products, load_scales(page, PIECES[i].scale_row, used)[:, None], scores)
            products = zeros
    return scores


@triton.jit
def empty_sums(ROWS: tl.constexpr, PIECES: tl.constexpr) -> tl.tuple:
    """The starting `sums` and `unit` of `sum_page`."""
    sums = ()
    for i in tl.static_range(len(PIECES)):
        sums += (tl.zeros((PIECES[i].chunks * CHUNK, ROWS), tl.float32),)
    return sums, tl.full((), 1e-30, tl.float32)


@triton.jit
def sum_page(
    page: tl.tensor,
    words: tl.tuple,
    books: tl.tuple,
    used: tl.tensor,
    weights: tl.tensor,  # [PAGE, rows], at most 1 in size
    decay: tl.tensor,  # [rows], for the sums so far
    sums: tl.tuple,  # [columns, rows] for each piece, in multiples of its gain times `unit`
    unit: tl.tensor,  # follows the largest scale, since weights times scales must fit fp16
    PIECES: tl.constexpr,
) -> tl.tuple:
    """`sums * decay + scaled levels @ weights`, and its unit."""
    new_unit = unit
    for row in tl.static_range(tl.constexpr(PIECES[0].scale_row), PIECES[len(PIECES) - 1].scale_row + 1):
        new_unit = tl.maximum(new_unit, tl.max(load_scales(page, row, used)) / HEADROOM)
    decay *= unit / new_unit
    new_sums = ()
    for i in tl.static_range(len(PIECES)):
        scales = load_scales(page, PIECES[i].scale_row, used) * (1 / new_unit)
        scaled = (weights * scales[:, None]).to(tl.float16)
        earlier = sums[i] * decay[None, :]
        if PIECES[i].bits == 0:
            earlier -= EVEN_BIAS * tl.sum(scaled.to(tl.float32), 0)[None, :]
        new_sums += (tl.dot(levels(words[i], books, PIECES[i]), scaled, earlier),)
    return new_sums, new_unit
