"""Triton helpers that turn a page's words into operands of `tl.dot`. Every reading kernel uses them.

Tokens and coordinates take the M axis of each product and query rows the N axis, so a small query group wastes little
of a tensor-core tile. A `settings.Piece` of 0 bits has its widths allotted, and finds them in its head's plan.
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
    levels: Tensor | None  # `Layout.levels` in fp16, or `polar.factors` with their first axis last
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
def _directions(page: tl.tensor, books: tl.tuple, later: tl.tensor, PIECE: tl.constexpr) -> tl.tuple:
    """A piece of polar unit vectors, and the product of its cosines and of the `later` ones, [PAGE]."""
    columns = columns_of(PIECE)[:, None]
    start = tl.maximum(columns - 1, 0) * PIECE.bits
    words = page.to(tl.pointer_type(tl.uint16)) + (start >> 4) * PAGE + tl.arange(0, PAGE)[None, :]
    codes = ((tl.load(words).to(tl.int32) | tl.load(words + PAGE).to(tl.int32) << 16) >> (start & 15)) & (
        2**PIECE.bits - 1
    )
    factors = books.levels + 2 * (columns * 2**PIECE.bits + codes)
    products = tl.cumprod(tl.load(factors), 0, reverse=True) * later[None, :]
    return (tl.load(factors + 1) * products).to(tl.float16), tl.sum(tl.where(columns == PIECE.column, products, 0.0), 0)


@triton.jit
def load_words(page: tl.tensor, plan: tl.tensor, books: tl.tuple, PIECES: tl.constexpr) -> tl.tuple:
    """For each piece, `bits` tiles of [chunks, PAIRS]. Loading all at once hides their latency.

    Allotted pieces would take too many registers, and are loaded as they are decoded. Angles are decoded here, since
    each piece needs those after it.
    """
    words, later = (), tl.full((PAGE,), 1.0, tl.float32)
    for i in tl.static_range(len(PIECES) - 1, -1, -1):
        if PIECES[i].bits == 0:
            tiles = (page, plan)
        elif PIECES[i].is_polar and PIECES[i].shift == 0:
            directions, later = _directions(page, books, later, PIECES[i])
            tiles = (directions,)
        else:
            first = PIECES[i].row + tl.arange(0, PIECES[i].chunks)[:, None] * PIECES[i].bits
            tiles = ()
            for row in tl.static_range(tl.constexpr(PIECES[i].bits)):
                tiles += (tl.load(page + (first + row) * PAIRS + tl.arange(0, PAIRS)[None, :]),)
        words = (tiles,) + words
    return words


@triton.jit
def load_scales(page: tl.tensor, used: tl.tensor, PIECE: tl.constexpr) -> tl.tensor:
    """[PAGE] in float32, and zero in the slots past `used`."""
    slots = tl.arange(0, PAGE)
    words = page.to(tl.pointer_type(tl.uint16)) + PIECE.scale_row * PAGE + slots
    if PIECE.is_polar:
        bits = tl.load(words).to(tl.uint32) | tl.load(words + PAGE).to(tl.uint32) << 16
    else:
        bits = tl.load(words).to(tl.uint32) << 16
    return tl.where(slots < used, bits.to(tl.float32, bitcast=True), 0.0)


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
def _even_codes(
    window: tl.tuple, J: tl.constexpr, STEP: tl.constexpr, COUNT: tl.constexpr, HALF: tl.constexpr
) -> tl.tensor:
    """`_coordinates` for the COUNT codes in a window."""
    if STEP == COUNT:
        words, lift, bits, mask, one = window
        # A code moves left or right by its width, which a 64-bit shift does in one instruction.
        moved = (words.to(tl.uint64) << (lift - J * bits).to(tl.uint64) >> 32).to(tl.uint32)
        return _half((moved & mask) | one, HALF)
    else:
        return tl.join(
            _even_codes(window, J, 2 * STEP, COUNT, HALF), _even_codes(window, J + STEP, 2 * STEP, COUNT, HALF)
        )


@triton.jit
def _even_levels(
    page: tl.tensor, plan: tl.tensor, books: tl.tuple, PIECE: tl.constexpr, MOST_BITS: tl.constexpr
) -> tl.tensor:
    """Levels plus `EVEN_BIAS`, for any widths up to so many bits. It takes no branch, and no arithmetic on floats."""
    COUNT: tl.constexpr = 16 // MOST_BITS
    entries = plan + 4 * (tl.arange(0, PIECE.chunks) + PIECE.column // CHUNK)
    bits = tl.load(entries + PLAN_BITS).to(tl.uint32)[None, :, None]
    row = tl.load(entries + PLAN_ROW)[None, :, None]
    page -= tl.load(plan + PLAN_SCALE_ROW) * PAIRS  # from the head's scales back to the start

    # A *window* is a half word with COUNT codes, from the row that they start in and the next.
    start = tl.arange(0, CHUNK // COUNT)[:, None, None] * COUNT * bits
    sources = page + tl.arange(0, PAIRS)[None, None, :] + (row + (start >> 4).to(tl.int32)).to(tl.int64) * PAIRS
    words, place, lift = tl.load(sources), start & 15, 42 - bits
    if MOST_BITS <= 2:  # no window spans two rows
        lift -= place
    else:
        is_low = (tl.full((), 0xFFFF, tl.uint32) >> place) * BOTH
        high = tl.load(sources + PAIRS) << (16 - place)
        words = high ^ (((words >> place) ^ high) & is_low)

    # At the top of the mantissa of 1, with half a step below it, a code reads as 1.5 plus its level.
    half_step = tl.full((), 512 * BOTH, tl.uint32) >> bits
    mask, one = tl.full((), 1024 * BOTH, tl.uint32) - 2 * half_step, half_step + (books.exponent * 15).to(tl.uint32)
    window = (words, lift, bits, mask, one)
    pairs = tl.join(_even_codes(window, 0, 1, COUNT, 0), _even_codes(window, 0, 1, COUNT, 1))
    pairs = tl.permute(tl.reshape(pairs, (CHUNK // COUNT, words.shape[1], PAIRS, COUNT, 2)), (1, 0, 3, 2, 4))
    # A sum of one term emits nothing. It hides the joins, for which `tl.dot` would shuffle registers.
    return tl.sum(tl.reshape(pairs, (PIECE.chunks * CHUNK, PAGE, 1)), 2)


@triton.jit
def levels(tiles: tl.tuple, books: tl.tuple, PIECE: tl.constexpr, MOST_BITS: tl.constexpr = 8) -> tl.tensor:
    """A piece's levels over its gain: [chunks * CHUNK, PAGE] in fp16."""
    if PIECE.bits == 0:
        return _even_levels(tiles[0], tiles[1], books, PIECE, MOST_BITS)
    elif PIECE.is_polar and PIECE.shift == 0:
        return tiles[0]
    else:
        # The token pair is joined last, so that it stays in the register it was loaded into.
        pairs = tl.join(_coordinates(tiles, books, PIECE, 0, 1, 0), _coordinates(tiles, books, PIECE, 0, 1, 1))
        pairs = tl.permute(tl.reshape(pairs, (tiles[0].shape[0], PAIRS, CHUNK, 2)), (0, 2, 1, 3))
        return tl.reshape(pairs, (PIECE.chunks * CHUNK, PAGE))


@triton.jit
def _product(tile: tl.tensor, other: tl.tensor, total: tl.tensor, BY_TOKEN: tl.constexpr) -> tl.tensor:
    return tl.dot(tl.trans(tile) if BY_TOKEN else tile, other, total)


@triton.jit
def _add_product(
    total: tl.tensor, tiles: tl.tuple, books: tl.tuple, other: tl.tensor, PIECE: tl.constexpr, BY_TOKEN: tl.constexpr
) -> tl.tensor:
    """Add a piece's levels times `other`. An allotted one takes its cheapest tier, or none if it is dropped.

    That branch also keeps ptxas from loading several pieces at once, and spilling them.
    """
    if PIECE.bits != 0:
        total = _product(levels(tiles, books, PIECE), other, total, BY_TOKEN)
    else:
        bias = EVEN_BIAS * tl.sum(other.to(tl.float32), 0)[None, :]
        widest = tl.load(tiles[1] + 4 * (PIECE.column // CHUNK) + PLAN_BITS)
        for i in tl.static_range(1, 4):
            if PIECE.tiers & 2**i:
                if (widest > (PIECE.tiers & 2 ** (i - 1))) & (widest <= 2**i):
                    total = _product(levels(tiles, books, PIECE, 2**i), other, total - bias, BY_TOKEN)
    return total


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
    for i in tl.static_range(len(PIECES)):
        products = _add_product(products, words[i], books, queries[i], PIECES[i], True)
        if i + 1 == len(PIECES) or PIECES[(i + 1) % len(PIECES)].scale_row != PIECES[i].scale_row:
            scores = tl.fma(products, load_scales(page, used, PIECES[i])[:, None], scores)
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
    for i in tl.static_range(len(PIECES)):
        if i == 0 or PIECES[(i - 1) % len(PIECES)].scale_row != PIECES[i].scale_row:
            new_unit = tl.maximum(new_unit, tl.max(load_scales(page, used, PIECES[i])) / HEADROOM)
    decay *= unit / new_unit
    new_sums = ()
    for i in tl.static_range(len(PIECES)):
        scales = load_scales(page, used, PIECES[i]) * (1 / new_unit)
        scaled = (weights * scales[:, None]).to(tl.float16)
        new_sums += (_add_product(sums[i] * decay[None, :], words[i], books, scaled, PIECES[i], False),)
    return new_sums, new_unit
