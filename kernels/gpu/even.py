"""Triton helpers that decode allotted codes straight into the registers that tensor cores read.

Triton sends an operand of `tl.dot` through shared memory unless each thread already holds its own elements of it, and
that traffic would bound the whole loop. But a product does not care in what order its tokens and coordinates come. So
each thread loads what suits it, the axes are named in the order in which the hardware takes them, and the small
operands are shuffled to match. No order can be wrong: one that the hardware does not share is only slower.

A thread loads a *quad* of four coordinates for a *group* of eight tokens, which are four words. Of the M and K axes of
a tile, the lowest bits are:

    M: three that tell threads apart, one within a thread, and then the warp
    K: one for the halves of a register, and two that tell threads apart

A code is decoded by masking it where it lies: in the low bits of an fp16 number, which is then subnormal. Tensor cores
multiply those at full speed. The small operands make up for the code's place and width, as `reading` says.

The halves of a word are two tokens. Values are summed over tokens, as that wants. Keys are not, so each query is given
twice, with zeros for the odd tokens and then for the even ones.
"""

import triton
import triton.language as tl

from turboquant_hf.format import allotted, byte_scales, layout

PAGE, CHUNK, PAIRS = tl.constexpr(layout.PAGE), tl.constexpr(layout.CHUNK), tl.constexpr(layout.PAGE // 2)
GROUPS = tl.constexpr(layout.PAGE // 8)
BOTH = tl.constexpr(0x10001)
# The columns of a plan.
PLAN_BITS, PLAN_ROW, PLAN_SCALE_ROW = map(tl.constexpr, (allotted.BITS, allotted.ROW, allotted.SCALE_ROW))
# The least fp16 number.
TINY = tl.constexpr(2.0**-24)
DROPPED_OF_HALF = tl.constexpr(byte_scales.DROPPED_OF_HALF)


@triton.jit
def plan_of(basis: tl.tensor, PADDED: tl.constexpr) -> tl.tensor:
    return (basis + PADDED * (PADDED + 4)).to(tl.pointer_type(tl.int32))


@triton.jit
def half(words: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    return (words >> (16 * HALF)).to(tl.uint16).to(tl.float16, bitcast=True)


@triton.jit
def opaque(tile: tl.tensor) -> tl.tensor:
    """A sum of one term emits nothing. It hides how the tile was made, from which `tl.dot` would guess a layout."""
    return tl.sum(tl.reshape(tile, (tile.shape[0], tile.shape[1], 1)), 2)


@triton.jit
def widest_of(plan: tl.tensor, PIECE: tl.constexpr) -> tl.tensor:
    return tl.load(plan + 4 * (PIECE.column // CHUNK) + PLAN_BITS)


@triton.jit
def reading(plan: tl.tensor, columns: tl.tensor, PIECE: tl.constexpr) -> tl.tuple:
    """For some of a piece's columns. A level is (what its tile holds / `PIECE.tiny` - middle) * step."""
    bits, widest, sharing = tl.load(plan + 4 * (columns // CHUNK) + PLAN_BITS), widest_of(plan, PIECE), 1
    for i in tl.static_range(2, 0, -1):
        if PIECE.tiers & 2**i:
            sharing = tl.where(widest <= 2**i, 8 // 2**i, sharing)
    place = (columns & (sharing - 1)) * bits
    step = ((127 - place - bits) << 23).to(tl.float32, bitcast=True)
    return (((1 << bits) - 1) << place).to(tl.float32) * 0.5, step


@triton.jit
def _load_groups(page: tl.tensor, groups: tl.tensor) -> tl.tensor:
    """Their words, on the last axis. On two axes there is no doubt that threads take the groups in order."""
    words = tl.load(page + tl.reshape(groups, (groups.numel,))[:, None] * 4 + tl.arange(0, 4)[None, :])
    return tl.reshape(words, (groups.shape[0], groups.shape[1], groups.shape[2], 4, groups.shape[4], 4))


@triton.jit
def scale_row_of(plan: tl.tensor, PIECE: tl.constexpr) -> tl.tensor:
    return tl.load(plan + PLAN_SCALE_ROW) >> (1 if PIECE.has_byte_scales else 0)


@triton.jit
def scale_bits(words: tl.tensor, plan: tl.tensor, PIECE: tl.constexpr) -> tl.tuple:
    """From a row of scales: the even tokens' and the odd ones', as the bits of float32."""
    if PIECE.has_byte_scales:
        words = (words >> (8 * (tl.load(plan + PLAN_SCALE_ROW) & 1)).to(tl.uint32) & 0xFF * BOTH) << DROPPED_OF_HALF
        evens, odds = half(words, 0).to(tl.float32), half(words, 1).to(tl.float32)
        return evens.to(tl.uint32, bitcast=True), odds.to(tl.uint32, bitcast=True)
    else:
        return words << 16, words & 0xFFFF0000


@triton.jit
def load_scale_bits(page: tl.tensor, plan: tl.tensor, PIECE: tl.constexpr, COUNT: tl.constexpr) -> tl.tensor:
    """[PAGE, COUNT], the same for each query. Four threads have a group's logits, and each loads its scales."""
    words = tl.load(page + (tl.arange(0, 4 * GROUPS) // 4)[:, None] * 4 + tl.arange(0, 4)[None, :])
    evens, odds = scale_bits(words, plan, PIECE)
    bits = tl.reshape(tl.join(evens, odds), (GROUPS, 1, 4, 8))
    bits = tl.broadcast_to(bits, (GROUPS, COUNT // 4, 4, 8))
    return tl.reshape(tl.permute(bits, (0, 3, 1, 2)), (PAGE, COUNT))


@triton.jit
def _window(page: tl.tensor, groups: tl.tensor, start: tl.tensor, MOST_BITS: tl.constexpr) -> tl.tensor:
    """Half words that hold the codes from bit `start` of a chunk on."""
    groups, place = groups + (start >> 4).to(tl.int32) * GROUPS, start & 15
    low = _load_groups(page, groups) >> place
    if MOST_BITS <= 2:  # no quad spans two rows
        return low
    else:
        # Shifts and masks have one pipe, which bounds the loop. Products have another.
        high = _load_groups(page + PAIRS, groups) * (tl.full((), 0x10000, tl.uint32) >> place)
        return high ^ ((low ^ high) & ((tl.full((), 0xFFFF, tl.uint32) >> place) * BOTH))


@triton.jit
def _quads(
    page: tl.tensor, plan: tl.tensor, groups: tl.tensor, PIECE: tl.constexpr, MOST_BITS: tl.constexpr
) -> tl.tensor:
    """[groups, chunks, groups, quads, groups, words, halves, 2, 2]. It takes no branch.

    Threads follow those axes from the last, so `groups` decides which of them get what.
    """
    entries = plan + 4 * (tl.reshape(tl.arange(0, PIECE.chunks), (1, PIECE.chunks, 1, 1, 1, 1)) + PIECE.column // CHUNK)
    bits, rows = tl.load(entries + PLAN_BITS).to(tl.uint32), tl.load(entries + PLAN_ROW)
    rows -= scale_row_of(plan, PIECE)  # which is where `page` points
    first = tl.reshape(tl.arange(0, 4), (1, 1, 1, 4, 1, 1)) * 4
    SHARING: tl.constexpr = 8 // MOST_BITS  # codes that one shift brings into a byte
    mask, codes = (tl.full((), BOTH, tl.uint32) << bits) - BOTH, ()
    for j in tl.static_range(4):
        if j % (2 * SHARING) == 0:
            words = _window(page, groups + rows * GROUPS, (first + j) * bits, MOST_BITS)
        elif j % SHARING == 0:
            words >>= SHARING * bits
        pair = words & (mask << j % SHARING * bits)
        codes += (tl.join(half(pair, 0), half(pair, 1)),)
    quads = tl.join(tl.join(codes[0], codes[2]), tl.join(codes[1], codes[3]))  # type: ignore[misc]
    return quads if PIECE.tiny == TINY else quads * (PIECE.tiny / TINY)


@triton.jit
def key_tile(page: tl.tensor, plan: tl.tensor, PIECE: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    """[pairs of tokens, coordinates * halves], to multiply by `paired_queries`."""
    quads = _quads(page, plan, tl.reshape(tl.arange(0, GROUPS), (1, 1, GROUPS, 1, 1, 1)), PIECE, BITS)
    quads = tl.permute(tl.reshape(quads, (PIECE.chunks, 2, 8, 4, 2, 2, 2, 4)), (4, 1, 5, 2, 0, 7, 3, 6))
    return opaque(tl.reshape(quads, (PAIRS, PIECE.chunks * CHUNK * 2)))


@triton.jit
def paired_queries(queries: tl.tensor) -> tl.tensor:
    """From [coordinates, queries] to [coordinates * halves, queries * halves]."""
    COLUMNS: tl.constexpr = queries.shape[0]
    COUNT: tl.constexpr = queries.shape[1]
    queries = tl.reshape(queries, (COLUMNS // CHUNK, 4, 4, COUNT))
    zeros = tl.zeros_like(queries)
    pairs = tl.permute(tl.join(tl.join(queries, zeros), tl.join(zeros, queries)), (0, 2, 1, 4, 3, 5))
    return opaque(tl.reshape(pairs, (2 * COLUMNS, 2 * COUNT)))


@triton.jit
def paired_row(row: tl.tensor) -> tl.tensor:
    """From [queries] to [1, queries * halves]."""
    return tl.reshape(tl.join(row, row), (1, 2 * row.shape[0]))


@triton.jit
def by_token(products: tl.tensor) -> tl.tensor:
    """From the product of those two to [PAGE, queries]."""
    COUNT: tl.constexpr = products.shape[1] // 2
    return tl.reshape(tl.permute(tl.reshape(products, (2, 2, 2, 8, COUNT, 2)), (1, 3, 0, 2, 5, 4)), (PAGE, COUNT))


@triton.jit
def value_tile(page: tl.tensor, plan: tl.tensor, PIECE: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    """[coordinates, tokens], to multiply by `ordered_weights`."""
    QUADS: tl.constexpr = min(4 * PIECE.chunks, 8)
    quads = _quads(page, plan, tl.reshape(tl.arange(0, GROUPS), (4, 1, 1, 1, 4, 1)), PIECE, BITS)
    quads = tl.reshape(quads, (4, 4 * PIECE.chunks // QUADS, QUADS, 4, 4, 2, 2, 2))
    return opaque(tl.reshape(tl.permute(quads, (6, 1, 7, 2, 0, 4, 3, 5)), (PIECE.chunks * CHUNK, PAGE)))


@triton.jit
def widened(tile: tl.tensor) -> tl.tensor:
    """With each of four columns twice. A product has eight, and Triton would fill them an element at a time."""
    return tl.reshape(tl.join(tile, tile), (tile.shape[0], 8)) if tile.shape[1] == 4 else tile


@triton.jit
def ordered_weights(weights: tl.tensor) -> tl.tensor:
    COUNT: tl.constexpr = weights.shape[1]
    weights = tl.reshape(tl.permute(tl.reshape(weights, (4, 4, 4, 2, COUNT)), (0, 2, 1, 3, 4)), (PAGE, COUNT))
    return opaque(widened(weights))


@triton.jit
def first_of(copies: tl.tensor) -> tl.tensor:
    """Along the last axis. Compilers then keep no registers for the others."""
    return tl.sum(tl.where(tl.arange(0, copies.shape[-1]) == 0, copies, 0.0), -1)


@triton.jit
def by_coordinate(sums: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """From the product of those two to [coordinates, queries]."""
    COLUMNS: tl.constexpr = sums.shape[0]
    QUADS: tl.constexpr = min(COLUMNS // 4, 8)
    parts = tl.reshape(sums, (2, COLUMNS // 4 // QUADS, 2, QUADS, COUNT, sums.shape[1] // COUNT))
    return tl.reshape(tl.permute(first_of(parts), (1, 3, 0, 2, 4)), (COLUMNS, COUNT))
