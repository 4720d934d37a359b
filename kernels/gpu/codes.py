"""Triton helpers that turn a page's words into operands of `tl.dot`. Every reading kernel uses them.

Tokens and coordinates take the M axis of each product and query rows the N axis, so a small query group wastes little
of a tensor-core tile. A `settings.Piece` of 0 bits has its widths allotted, and finds them in its head's plan.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from turboquant_hf.kernels.gpu import even
from turboquant_hf.kernels.gpu.even import BOTH, CHUNK, PAGE, PAIRS, half

# fp16 operands are scaled to this maximum, which leaves 28 binary orders of normal numbers below.
# Allotted queries give up to 8 of those to their `even.reading`.
HEADROOM = tl.constexpr(2.0**14)
_EXPONENT = tl.constexpr(0x7F800000)


class Codebooks(NamedTuple):
    levels: Tensor | None  # `Layout.levels` in fp16, or `polar.factors` with their first axis last
    # The lowest exponent bit of both halves. Passed at run time it stays in a register, and since an
    # instruction takes only one immediate, that is what lets the mask and the OR fuse.
    exponent: int = 0x04000400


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
def load_scales(page: tl.tensor, tiles: tl.tuple, PIECE: tl.constexpr, COUNT: tl.constexpr = 1) -> tl.tensor:
    """[PAGE, 1] in float32, or as broadcast over so many queries."""
    words = page.to(tl.pointer_type(tl.uint16)) + PIECE.scale_row * PAGE + tl.arange(0, PAGE)[:, None]
    if PIECE.bits == 0:
        bits = even.load_scale_bits(page, tiles[1], PIECE, COUNT)
    elif PIECE.is_polar:
        bits = tl.load(words).to(tl.uint32) | tl.load(words + PAGE).to(tl.uint32) << 16
    else:
        bits = tl.load(words).to(tl.uint32) << 16
    return bits.to(tl.float32, bitcast=True)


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
        t = half(codes, HALF) - tl.full((), (2 ** (10 - PLACE) + (2**BITS - 1) / 2) / 2**PIECE.shift, tl.float16)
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
def levels(tiles: tl.tuple, books: tl.tuple, PIECE: tl.constexpr) -> tl.tensor:
    """A piece's levels over its gain: [chunks * CHUNK, PAGE] in fp16."""
    if PIECE.is_polar and PIECE.shift == 0:
        return tiles[0]
    else:
        # The token pair is joined last, so that it stays in the register it was loaded into.
        pairs = tl.join(_coordinates(tiles, books, PIECE, 0, 1, 0), _coordinates(tiles, books, PIECE, 0, 1, 1))
        pairs = tl.permute(tl.reshape(pairs, (tiles[0].shape[0], PAIRS, CHUNK, 2)), (0, 2, 1, 3))
        return tl.reshape(pairs, (PIECE.chunks * CHUNK, PAGE))


@triton.jit
def _add_product(
    total: tl.tensor, tiles: tl.tuple, books: tl.tuple, other: tl.tensor, PIECE: tl.constexpr, BY_TOKEN: tl.constexpr
) -> tl.tensor:
    """Add a piece's levels times `other`. An allotted one takes its cheapest tier, or none if it is dropped.

    That branch also keeps ptxas from loading several pieces at once, and spilling them.
    """
    if PIECE.bits != 0:
        tile = levels(tiles, books, PIECE)
        total = tl.dot(tl.trans(tile) if BY_TOKEN else tile, other, total)
    else:
        widest = even.widest_of(tiles[1], PIECE)
        for i in tl.static_range(1, 4):
            if PIECE.tiers & 2**i:
                if (widest > (PIECE.tiers & 2 ** (i - 1))) & (widest <= 2**i):
                    if BY_TOKEN:
                        total = tl.dot(even.key_tile(tiles[0], tiles[1], PIECE, 2**i), other, total)
                    else:
                        total = tl.dot(even.value_tile(tiles[0], tiles[1], PIECE, 2**i), other, total)
    return total


@triton.jit
def columns_of(PIECE: tl.constexpr) -> tl.tensor:
    return tl.arange(0, PIECE.chunks * CHUNK) + PIECE.column


@triton.jit
def narrow_queries(coded: tl.tuple, plan: tl.tensor, PIECES: tl.constexpr) -> tl.tuple:
    """Each piece's [columns, rows] of float32 as fp16 with the gain folded in, and each row's unit.

    Allotted pieces are followed by a row that their products start from, which takes out their codes' middles.
    """
    largest = tl.full((coded[0].shape[1],), 1e-30, tl.float32)
    for i in tl.static_range(len(PIECES)):
        largest = tl.maximum(largest, tl.max(tl.abs(coded[i]), 0) * PIECES[i].gain)
    narrow, unit, excess = (), largest / HEADROOM, tl.zeros_like(largest)
    for i in tl.static_range(len(PIECES)):
        queries = coded[i] * (PIECES[i].gain / unit)[None, :]
        if PIECES[i].bits == 0:
            middle, step = even.reading(plan, columns_of(PIECES[i])[:, None], PIECES[i])
            queries = (queries * step).to(tl.float16)
            excess += tl.sum(queries.to(tl.float32) * middle, 0)
            narrow += (even.paired_queries(queries),)
        else:
            narrow += (queries.to(tl.float16),)
    if PIECES[0].bits == 0:
        return narrow + (even.paired_row(excess * -PIECES[0].tiny),), unit * (1 / PIECES[0].tiny)
    else:
        return narrow, unit


@triton.jit
def score_page(page: tl.tensor, words: tl.tuple, books: tl.tuple, queries: tl.tuple, PIECES: tl.constexpr) -> tl.tensor:
    """The scaled levels times `narrow_queries`: [PAGE, rows]. Slots that are not in use may be NaN."""
    COLUMNS: tl.constexpr = queries[0].shape[1]
    if PIECES[0].bits == 0:
        scales = load_scales(page, words[0], PIECES[0], COLUMNS // 2)
        products = tl.broadcast_to(queries[len(PIECES)], (PAIRS, COLUMNS))
        for i in tl.static_range(len(PIECES)):
            products = _add_product(products, words[i], books, queries[i], PIECES[i], True)
        return even.by_token(products) * scales
    else:
        zeros = tl.zeros((PAGE, COLUMNS), tl.float32)
        scores, products = zeros, zeros
        for i in tl.static_range(len(PIECES)):
            products = _add_product(products, words[i], books, queries[i], PIECES[i], True)
            if i + 1 == len(PIECES) or PIECES[(i + 1) % len(PIECES)].scale_row != PIECES[i].scale_row:
                scores, products = tl.fma(products, load_scales(page, words[i], PIECES[i]), scores), zeros
        return scores


@triton.jit
def empty_sums(ROWS: tl.constexpr, PIECES: tl.constexpr) -> tl.tuple:
    """The starting `sums` and `unit` of `sum_page`. Allotted pieces are followed by the sum of the weights."""
    sums = ()
    for i in tl.static_range(len(PIECES)):
        zeros = tl.zeros((PIECES[i].chunks * CHUNK, ROWS), tl.float32)
        sums += (even.widened(zeros) if PIECES[i].bits == 0 else zeros,)
    if PIECES[0].bits == 0:
        sums += (even.widened(tl.zeros((2 * CHUNK, ROWS), tl.float32)),)
    return sums, tl.full((), 2.0**-100, tl.float32)


@triton.jit
def _unit_with(unit: tl.tensor, page: tl.tensor, tiles: tl.tuple, used: tl.tensor, PIECES: tl.constexpr) -> tl.tensor:
    """A power of two, no less than `unit`, in multiples of which the scales in use fit fp16.

    Dividing by it rounds nothing, so the scale of a hidden token changes no result. Tiles of 32 words are whole in
    every warp, so no warp waits for another.
    """
    exponents = tl.zeros((32,), tl.uint32)
    for i in tl.static_range(len(PIECES)):
        if i == 0 or PIECES[(i - 1) % len(PIECES)].scale_row != PIECES[i].scale_row:
            high_halves = page + (0 if PIECES[i].bits == 0 else PIECES[i].scale_row + PIECES[i].is_polar) * PAIRS
            for first in tl.static_range(0, PAIRS, 32):
                pairs = first + tl.arange(0, 32)
                evens, odds = even.scale_bits(tl.load(high_halves + pairs), tiles[len(tiles) - 1], PIECES[i])
                exponents = tl.maximum(exponents, tl.where(2 * pairs < used, evens & _EXPONENT, 0))
                exponents = tl.maximum(exponents, tl.where(2 * pairs + 1 < used, odds & _EXPONENT, 0))
    return tl.maximum(unit, tl.max(exponents).to(tl.float32, bitcast=True) * (1 / HEADROOM))


@triton.jit
def sum_page(
    page: tl.tensor,
    words: tl.tuple,
    books: tl.tuple,
    used: tl.tensor,
    weights: tl.tensor,  # [PAGE, rows], at most 1 in size
    decay: tl.tensor,  # [rows], for the sums so far
    sums: tl.tuple,  # for `summed`, in multiples of `unit`
    unit: tl.tensor,  # follows the largest scale, since weights times scales must fit fp16
    PIECES: tl.constexpr,
) -> tl.tuple:
    """`sums * decay + scaled levels @ weights`, and its unit."""
    new_unit, scales = _unit_with(unit, page, words[0], used, PIECES), ()
    for i in tl.static_range(len(PIECES)):
        if i == 0 or PIECES[(i - 1) % len(PIECES)].scale_row != PIECES[i].scale_row:
            own = load_scales(page, words[i], PIECES[i], weights.shape[1])
            if used < PAGE:
                own = tl.where(tl.arange(0, PAGE)[:, None] < used, own, 0.0)
        scales += (own,)
    decay, new_sums = (decay * (unit / new_unit))[None, :], ()
    if PIECES[0].bits == 0:
        scaled = even.ordered_weights((weights * (1 / new_unit) * own).to(tl.float16))
        # Tensor cores have time to spare for the weights' sum. They round toward zero, which would add up over many
        # pages, and show once the codes' middles are taken out. So each page's products start anew.
        weight, decay = tl.dot(tl.full((2 * CHUNK, PAGE), 1, tl.float16), scaled), even.widened(decay)
        for i in tl.static_range(len(PIECES)):
            products = _add_product(tl.zeros_like(sums[i]), words[i], books, scaled, PIECES[i], False)
            new_sums += (tl.fma(sums[i], decay, products),)
        new_sums += (tl.fma(sums[len(PIECES)], decay, weight),)
    else:
        for i in tl.static_range(len(PIECES)):
            scaled = (weights * (1 / new_unit) * scales[i]).to(tl.float16)
            new_sums += (_add_product(sums[i] * decay, words[i], books, scaled, PIECES[i], False),)
    return new_sums, new_unit


@triton.jit
def summed(sums: tl.tuple, plan: tl.tensor, ROWS: tl.constexpr, PIECES: tl.constexpr) -> tl.tuple:
    """What `sum_page` has added up: [columns, rows] for each piece, in multiples of its unit."""
    levels = ()
    for i in tl.static_range(len(PIECES)):
        if PIECES[i].bits == 0:
            middle, step = even.reading(plan, columns_of(PIECES[i])[:, None], PIECES[i])
            weight = even.first_of(tl.trans(even.by_coordinate(sums[len(PIECES)], ROWS)))[None, :]
            centred = even.by_coordinate(sums[i], ROWS) * (1 / PIECES[i].tiny) - middle * weight
            levels += (centred * (step * PIECES[i].gain),)
        else:
            levels += (sums[i] * PIECES[i].gain,)
    return levels
