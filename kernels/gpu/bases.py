"""Triton helpers that take queries into a split's coordinates, and summed values out of them."""

import triton
import triton.language as tl

from turboquant_hf.kernels.gpu import addressing as at
from turboquant_hf.kernels.gpu import codes, even
from turboquant_hf.kernels.gpu.addressing import KEYS, VALUES
from turboquant_hf.kernels.gpu.codes import CHUNK


@triton.jit
def _entries(basis: tl.tensor, rows: tl.tensor, channels: tl.tensor, PADDED: tl.constexpr) -> tl.tensor:
    """For indices that broadcast. Channels past the last are zero."""
    return tl.load(basis + rows * PADDED + channels, channels < PADDED, other=0)


@triton.jit
def _factors(basis: tl.tensor, indices: tl.tensor, PADDED: tl.constexpr, AXIS: tl.constexpr) -> tl.tensor:
    """Of some rows, or on axis 1 of some channels. Only allotted bases have any, and a dropped row's is zero."""
    if basis.dtype.element_ty == tl.int8:
        factors = (basis + PADDED * PADDED).to(tl.pointer_type(tl.bfloat16)) + AXIS * PADDED
        if AXIS == 0:
            is_used = tl.load(even.plan_of(basis, PADDED) + 4 * (indices // CHUNK) + even.PLAN_BITS) > 0
        else:
            is_used = indices < PADDED
        return tl.where(is_used, tl.load(factors + tl.minimum(indices, PADDED - 1)).to(tl.float32), 0.0)
    else:
        return tl.full(indices.shape, 1.0, tl.float32)


@triton.jit
def load_basis(basis: tl.tensor, rows: tl.tensor, channels: tl.tensor, PADDED: tl.constexpr) -> tl.tensor:
    """In float32."""
    factors = _factors(basis, rows, PADDED, 0) * _factors(basis, channels, PADDED, 1)
    return _entries(basis, rows, channels, PADDED).to(tl.float32) * factors


@triton.jit
def _add_product(total: tl.tensor, entries: tl.tensor, other: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """Entries are exact in bf16, and two terms of it hold 16 bits of the other."""
    if SHAPE.basis_dtype == tl.bfloat16:
        entries, high = even.opaque(entries.to(tl.bfloat16)), other.to(tl.bfloat16)
        return tl.dot(entries, (other - high.to(tl.float32)).to(tl.bfloat16), tl.dot(entries, high, total))
    else:
        return tl.dot(entries.to(tl.float32), other, total, input_precision="ieee")


@triton.jit
def load_queries(starts: tl.tensor, channels: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.load(starts[None, :] + channels[:, None], channels[:, None] < WIDTH, other=0.0).to(tl.float32)


@triton.jit
def coded_queries(starts: tl.tensor, frame: tl.tuple, PIECES: tl.constexpr, SHAPE: tl.constexpr) -> tl.tuple:
    """Queries go into the keys' coordinates; keys never come out of them. Returns what `narrow_queries` does."""
    BLOCK: tl.constexpr = SHAPE.block
    PADDED: tl.constexpr = (SHAPE.key_width + 15) // 16 * 16
    STEP: tl.constexpr = min(SHAPE.key_tile, SHAPE.basis_channels)
    basis, coded, factors = frame.basis, (), ()
    for i in tl.static_range(len(PIECES)):
        coded += (tl.zeros((PIECES[i].chunks * CHUNK, BLOCK), tl.float32),)
        factors += (_factors(basis, codes.columns_of(PIECES[i])[:, None], PADDED, 0),)
    for channel in range(0, PADDED, STEP):
        channels, tiles, sums = channel + tl.arange(0, STEP), (), ()
        for i in tl.static_range(len(PIECES)):
            tiles += (_entries(basis, codes.columns_of(PIECES[i])[:, None], channels[None, :], PADDED),)
        queries = load_queries(starts, channels, SHAPE.key_width) * _factors(basis, channels[:, None], PADDED, 1)
        for i in tl.static_range(len(PIECES)):
            sums += (_add_product(coded[i], tiles[i], queries, SHAPE),)
        coded = sums
    scaled = ()
    for i in tl.static_range(len(PIECES)):
        scaled += (coded[i] * factors[i],)
    return codes.narrow_queries(scaled, frame.plan, PIECES)


@triton.jit
def plain_queries(starts: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """For `mean_logits`."""
    return tl.trans(load_queries(starts, tl.arange(0, SHAPE.key_tile), SHAPE.key_width))


@triton.jit
def mean_logits(entries: tl.tensor, head: tl.tensor, plain: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """What a page's mean adds to each query's logits. Each query loads it, so that its sum stays within a warp."""
    channels = tl.broadcast_to(tl.arange(0, SHAPE.key_tile)[None, :], plain.shape)
    present = channels < (SHAPE.key_width + 15) // 16 * 16
    mean = tl.load(at.mean_of(entries, head, SHAPE.key_width, KEYS) + channels, present, other=0.0)
    return tl.sum(mean.to(tl.float32) * plain, 1)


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
    frame = at.frame_of(split, head, SHAPE.value_width, PIECES, VALUES)
    mean = at.mean_of(at.pages_of(layer, split)[0], head, SHAPE.value_width, VALUES)
    BLOCK: tl.constexpr = SHAPE.block
    STEP: tl.constexpr = min(SHAPE.value_tile, SHAPE.basis_channels)
    basis, levels, coded = frame.basis, codes.summed(sums, frame.plan, BLOCK, PIECES), ()
    for i in tl.static_range(len(PIECES)):
        coded += (levels[i] * unit[None, :] * _factors(basis, codes.columns_of(PIECES[i])[:, None], PADDED, 0),)
    for channel in range(0, PADDED, STEP):
        channels, tiles = channel + tl.arange(0, STEP)[:, None], ()
        for i in tl.static_range(len(PIECES)):
            tiles += (_entries(basis, codes.columns_of(PIECES[i])[None, :], channels, PADDED),)
        factors, shift = _factors(basis, channels, PADDED, 1), tl.load(mean + channels, channels < PADDED, other=0.0)
        result = tl.zeros((STEP, BLOCK), tl.float32)
        for i in tl.static_range(len(PIECES)):
            result = _add_product(result, tiles[i], coded[i], SHAPE)
        result = result * factors + shift.to(tl.float32) * total[None, :]
        tl.store(out[None, :] + channels * BLOCK, result, channels < SHAPE.value_width)
