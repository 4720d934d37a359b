"""The Triton kernels that write: the fused encode, and the append to both exact windows."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from turboquant_hf.kernels.triton_codes import CHUNK, PAGE

TOKENS = tl.constexpr(16)


class Strided(NamedTuple):
    """A tensor [batch, heads, n, width] whose last axis is contiguous."""

    data: Tensor
    strides: tuple[int, int, int]


class Format(NamedTuple):
    """The facts of a `Layout` that encoding is specialised to."""

    width: int
    padded: int
    tile: int  # `padded`, rounded up to a power of two
    rows: int
    most_bits: int
    first_scale_row: int
    scales: int  # not counting the sketch's
    sketch_row: int
    unbiased: bool
    precision: str  # of float32 products


@triton.jit
def _head_of(tensor: tl.tuple, head: tl.tensor, heads: tl.tensor) -> tl.tensor:
    return tensor.data + head // heads * tensor.strides[0] + head % heads * tensor.strides[1]


@triton.jit
def _store_scale(pointers: tl.tensor, scale: tl.tensor, live: tl.tensor) -> tl.tensor:
    """Store as bf16, rounding to nearest, and return what was stored."""
    bits = scale.to(tl.int32, bitcast=True)
    rounded = tl.where(scale == scale, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
    tl.store(pointers, rounded.to(tl.int16), live)
    return (rounded << 16).to(tl.float32, bitcast=True)


@triton.jit
def _nearest(unit: tl.tensor, levels: tl.tensor, bits: tl.tensor, MOST_BITS: tl.constexpr) -> tl.tensor:
    """Binary search of [tokens, columns], each column in its own codebook."""
    code = tl.zeros(unit.shape, tl.int32)
    for bit in tl.static_range(MOST_BITS - 1, -1, -1):
        upper, active = code | (1 << bit), (bits > bit)[None, :]
        above = tl.load(levels[None, :] + upper, active, other=0.0)
        below = tl.load(levels[None, :] + upper - 1, active, other=0.0)
        code = tl.where(active & (unit > (above + below) / 2), upper, code)
    return code


@triton.jit
def _store_codes(page: tl.tensor, code: tl.tensor, plan: tl.tensor, live: tl.tensor, FORMAT: tl.constexpr) -> None:
    chunks = tl.arange(0, FORMAT.tile // CHUNK)
    bits = tl.load(plan + 4 * chunks, chunks < FORMAT.padded // CHUNK, other=0)
    first_row = tl.load(plan + 4 * chunks + 1, chunks < FORMAT.padded // CHUNK, other=0)
    code = tl.reshape(code, (TOKENS, FORMAT.tile // CHUNK, CHUNK))
    for row in tl.static_range(tl.constexpr(FORMAT.most_bits)):
        # Where each code starts relative to this word, plus 8 so that no shift is negative.
        place = (bits[:, None] * tl.arange(0, CHUNK)[None, :] - 16 * row + 8)[None, :, :]
        word = tl.sum(tl.where((place > 0) & (place < 24), (code << (place & 31)) >> 8, 0), 2)
        tl.store(
            page[:, None] + (first_row + row)[None, :] * PAGE, word.to(tl.int16), live[:, None] & (row < bits)[None, :]
        )


@triton.jit(do_not_specialize=["tokens", "offset"])
def encode(
    vectors: Strided,  # [batch, heads, tokens, width]
    means: Strided,  # [batch, heads, pages, padded] bf16
    matrix: Strided,  # [batch, heads, padded, padded] float32
    importance: Strided,  # [batch, heads, 1, padded] float32
    projection: Strided,  # [batch, heads, padded, padded] float32, or None
    plan: tl.tensor,  # `Layout.chunk_plan`
    levels: tl.tensor,  # `Layout.levels`
    words: tl.tensor,  # out: [pages, batch * heads, rows, PAGE] int16
    heads: tl.int32,
    tokens: tl.int32,
    offset: tl.int32,
    FORMAT: tl.constexpr,
) -> None:
    """Transform, index, scale, sketch and pack 16 slots of one head's page."""
    head, first_slot = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64) * TOKENS
    slots, index = first_slot + tl.arange(0, TOKENS), first_slot // PAGE
    live = (slots >= offset) & (slots < offset + tokens)
    TILE: tl.constexpr = FORMAT.tile
    SCALE_ROW: tl.constexpr = FORMAT.first_scale_row
    columns = tl.arange(0, TILE)
    real = columns < FORMAT.padded

    sources = _head_of(vectors, head, heads) + (slots - offset) * vectors.strides[2]
    mean, transform = _head_of(means, head, heads) + index * means.strides[2], _head_of(matrix, head, heads)
    z = tl.zeros((TOKENS, TILE), tl.float32)
    for channel in range(0, FORMAT.padded, CHUNK):
        channels = channel + tl.arange(0, CHUNK)
        present = live[:, None] & (channels < FORMAT.width)[None, :]
        x = tl.load(sources[:, None] + channels[None, :], present, other=0.0).to(tl.float32)
        x = tl.where(present, x - tl.load(mean + channels).to(tl.float32)[None, :], 0.0)
        tile = tl.load(transform + channels[:, None] * FORMAT.padded + columns[None, :], real[None, :], other=0.0)
        z = tl.dot(x, tile, z, input_precision=FORMAT.precision)

    entries = plan + 4 * (columns // CHUNK)
    bits, scale_rows = tl.load(entries, real, other=0), tl.load(entries + 2, real, other=-1)
    codebooks = levels + tl.load(entries + 3, real, other=0)
    spread = tl.zeros_like(z)
    for row in tl.static_range(SCALE_ROW, SCALE_ROW + FORMAT.scales):
        shared = (scale_rows == row)[None, :]
        mean_square = tl.sum(tl.where(shared, z * z, 0.0), 1) / tl.sum(shared.to(tl.float32))
        spread = tl.where(shared, tl.sqrt(mean_square)[:, None], spread)
    code = _nearest(z / tl.maximum(spread, 1e-30), codebooks, bits, FORMAT.most_bits)
    decoded = tl.where(real[None, :], tl.load(codebooks[None, :] + code), 0.0)

    page = words + (index * tl.num_programs(0) + head) * FORMAT.rows * PAGE + slots % PAGE
    _store_codes(page, code, plan, live, FORMAT)
    for row in tl.static_range(SCALE_ROW, SCALE_ROW + FORMAT.scales):
        shared = (scale_rows == row)[None, :]
        if FORMAT.unbiased:
            weighted = z * tl.load(_head_of(importance, head, heads) + columns, real, other=0.0)[None, :]
            scale = tl.sum(weighted * z, 1) / tl.maximum(tl.sum(weighted * decoded, 1), 1e-30)
        else:
            scale = tl.sum(tl.where(shared, spread, 0.0), 1) / tl.sum(shared.to(tl.float32))
        decoded = tl.where(shared, decoded * _store_scale(page + row * PAGE, scale, live)[:, None], decoded)

    if projection is not None:
        residual, within = z - decoded, tl.arange(0, CHUNK)[None, :]
        sketch = _head_of(projection, head, heads) + columns[:, None] * FORMAT.padded + within
        for chunk in range(FORMAT.padded // CHUNK):
            directions = tl.load(sketch + chunk * CHUNK, real[:, None], other=0.0)
            signs = tl.dot(residual, directions, input_precision=FORMAT.precision) > 0
            word = tl.sum(signs.to(tl.int32) << within, 1)
            tl.store(page + (FORMAT.sketch_row + chunk) * PAGE, word.to(tl.int16), live)
        size = tl.sqrt(tl.sum(residual * residual, 1) * 1.5707963267948966) / FORMAT.padded
        _store_scale(page + (FORMAT.rows - 1) * PAGE, size, live)


@triton.jit
def _copy_token(source: tl.tuple, window: tl.tuple, heads: tl.tensor, slot: tl.tensor, WIDTH: tl.constexpr) -> None:
    head, token = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    for first in tl.static_range(0, WIDTH, 128):
        channels = first + tl.arange(0, 128)
        vector = tl.load(_head_of(source, head, heads) + token * source.strides[2] + channels, channels < WIDTH)
        tl.store(_head_of(window, head, heads) + (slot + token) * WIDTH + channels, vector, channels < WIDTH)


@triton.jit(do_not_specialize=["key_slot", "value_slot"])
def append(
    keys: Strided,
    values: Strided,
    key_window: Strided,
    value_window: Strided,
    heads: tl.int32,
    key_slot: tl.int32,
    value_slot: tl.int32,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
) -> None:
    """One launch in place of two copies: at batch 1, launches are what a decode step costs."""
    _copy_token(keys, key_window, heads, key_slot, KEY_WIDTH)
    _copy_token(values, value_window, heads, value_slot, VALUE_WIDTH)
