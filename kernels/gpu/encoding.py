"""The fused encode, in Triton. Bits are read at run time, so one kernel serves keys, values and every layer."""

from typing import NamedTuple

import triton
import triton.language as tl

from turboquant_hf.format import byte_scales
from turboquant_hf.kernels.gpu.even import CHUNK, DROPPED_OF_HALF, PAGE

TOKENS = tl.constexpr(16)
_DROPPED_OF_FLOAT = tl.constexpr(byte_scales.DROPPED_OF_FLOAT)
_LARGEST, _NAN = tl.constexpr(byte_scales.LARGEST), tl.constexpr(byte_scales.NAN)


class Format(NamedTuple):
    """The facts of a `Layout` that encoding is compiled for."""

    width: int
    padded: int
    tile: int  # `padded`, rounded up to a power of two
    scales: int  # not counting the sketch's
    unbiased: bool
    precision: str  # of float32 products


class Rows(NamedTuple):
    """Those that it is not."""

    total: int
    sketch: int
    are_shared: int  # by all heads, each of which then has its own plan
    have_byte_scales: int


class Owners(NamedTuple):
    """The encoders' first two sizes, each of which is 1 or the vectors'."""

    batch: int
    heads: int


@triton.jit
def _store_scale(pointers: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """Store as bf16, rounding to nearest, and return what was stored."""
    bits = scale.to(tl.int32, bitcast=True)
    rounded = tl.where(scale == scale, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
    tl.store(pointers, rounded.to(tl.int16))
    return (rounded << 16).to(tl.float32, bitcast=True)


@triton.jit
def _coarse(x: tl.tensor) -> tl.tensor:
    """`byte_scales.coarse`."""
    bits = (x.to(tl.int32, bitcast=True) + 2 ** (_DROPPED_OF_FLOAT - 1)) >> _DROPPED_OF_FLOAT
    return (bits << _DROPPED_OF_FLOAT).to(tl.float32, bitcast=True)


@triton.jit
def _store_byte_scale(page: tl.tensor, place: tl.tensor, scale: tl.tensor) -> None:
    """The last of an odd number of heads also clears the byte that no head has."""
    halves = tl.minimum(scale, _LARGEST).to(tl.float16)
    bits = halves.to(tl.int16, bitcast=True).to(tl.int32) + 2 ** (DROPPED_OF_HALF - 1)
    targets = (page + place // 2 * PAGE).to(tl.pointer_type(tl.uint8)) + place % 2
    tl.store(targets, tl.where(scale < float("inf"), bits >> DROPPED_OF_HALF, _NAN).to(tl.uint8))
    if (place % 2 == 0) & (tl.program_id(1) + 1 == tl.num_programs(1)):
        tl.store(targets + 1, tl.zeros(scale.shape, tl.uint8))


@triton.jit
def _nearest(unit: tl.tensor, levels: tl.tensor, bits: tl.tensor, most_bits: tl.tensor) -> tl.tensor:
    """Binary search of [tokens, columns], each column in its own codebook."""
    code, bit = tl.zeros(unit.shape, tl.int32), most_bits
    while bit > 0:
        bit -= 1
        upper, active = code | (1 << bit), (bits > bit)[None, :]
        above = tl.load(levels[None, :] + upper, active, other=0.0)
        below = tl.load(levels[None, :] + upper - 1, active, other=0.0)
        code = tl.where(active & (unit > (above + below) / 2), upper, code)
    return code


@triton.jit
def _store_codes(page: tl.tensor, code: tl.tensor, plan: tl.tensor, most_bits: tl.tensor, FORMAT: tl.constexpr) -> None:
    chunks = tl.arange(0, FORMAT.tile // CHUNK)
    bits = tl.load(plan + 4 * chunks, chunks < FORMAT.padded // CHUNK, other=0)
    first_row = tl.load(plan + 4 * chunks + 1, chunks < FORMAT.padded // CHUNK, other=0)
    code = tl.reshape(code, (TOKENS, FORMAT.tile // CHUNK, CHUNK))
    row = 0
    while row < most_bits:
        # Where each code starts relative to this word, plus 8 so that no shift is negative.
        place = (bits[:, None] * tl.arange(0, CHUNK)[None, :] - 16 * row + 8)[None, :, :]
        word = tl.sum(tl.where((place > 0) & (place < 24), (code << (place & 31)) >> 8, 0), 2)
        tl.store(page[:, None] + (first_row + row)[None, :] * PAGE, word.to(tl.int16), (row < bits)[None, :])
        row += 1


@triton.jit
def encode(
    vectors: tl.tensor,  # [batch, heads, tokens, width]
    means: tl.tensor,  # [batch, heads, pages, padded] bf16
    matrix: tl.tensor,  # [*owners, padded, padded] float32
    importance: tl.tensor,  # [*owners, padded] float32
    projection: tl.tensor,  # [*owners, padded, padded] float32, or None
    plan: tl.tensor,  # `Encoder.plan`, or else `Layout.chunk_plan`
    levels: tl.tensor,  # `Layout.levels`
    words: tl.tensor,  # out: [pages, batch, heads or 1, rows, PAGE] int16
    owners: Owners,
    rows: Rows,
    FORMAT: tl.constexpr,
) -> None:
    """Transform, index, scale, sketch and pack 16 tokens. The grid is (tokens / 16, heads, batch)."""
    head = tl.program_id(2).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
    owner = (tl.program_id(2) % owners.batch * owners.heads + tl.program_id(1) % owners.heads).to(tl.int64)
    first_slot, tokens = tl.program_id(0).to(tl.int64) * TOKENS, tl.num_programs(0) * TOKENS
    slots, index = first_slot + tl.arange(0, TOKENS), first_slot // PAGE
    TILE: tl.constexpr = FORMAT.tile
    columns = tl.arange(0, TILE)
    real = columns < FORMAT.padded

    sources = vectors + (head * tokens + slots) * FORMAT.width
    mean, transform = means + (head * (tokens // PAGE) + index) * FORMAT.padded, matrix + owner * FORMAT.padded**2
    z = tl.zeros((TOKENS, TILE), tl.float32)
    for channel in range(0, FORMAT.padded, CHUNK):
        channels = channel + tl.arange(0, CHUNK)
        present = (channels < FORMAT.width)[None, :]
        x = tl.load(sources[:, None] + channels[None, :], present, other=0.0).to(tl.float32)
        x = tl.where(present, x - tl.load(mean + channels).to(tl.float32)[None, :], 0.0)
        tile = tl.load(transform + channels[:, None] * FORMAT.padded + columns[None, :], real[None, :], other=0.0)
        z = tl.dot(x, tile, z, input_precision=FORMAT.precision)

    sheet = index * tl.num_programs(1) * tl.num_programs(2) + head
    sheet //= tl.where(rows.are_shared != 0, tl.num_programs(1), 1)
    plan += owner * rows.are_shared * (FORMAT.padded // CHUNK * 4)
    entries = plan + 4 * (columns // CHUNK)
    bits, scale_rows = tl.load(entries, real, other=0), tl.load(entries + 2, real, other=-1)
    first_scale, most_bits, real = tl.load(plan + 2), tl.max(bits), bits > 0
    z, scale_rows = tl.where(real[None, :], z, 0.0), tl.where(real, scale_rows, -1)
    codebooks = levels + tl.load(entries + 3, real, other=0)
    spread = tl.zeros_like(z)
    for i in tl.static_range(tl.constexpr(FORMAT.scales)):
        shared = (scale_rows == first_scale + i)[None, :]
        mean_square = tl.sum(tl.where(shared, z * z, 0.0), 1) / tl.sum(shared.to(tl.float32))
        spread = tl.where(shared, tl.sqrt(mean_square)[:, None], spread)
    spread = tl.where(rows.have_byte_scales != 0, _coarse(spread), spread)
    code = _nearest(z / tl.maximum(spread, 1e-30), codebooks, bits, most_bits)
    decoded = tl.where(real[None, :], tl.load(codebooks[None, :] + code), 0.0)

    page = words + sheet * rows.total * PAGE + slots % PAGE
    _store_codes(page, code, plan, most_bits, FORMAT)
    for i in tl.static_range(tl.constexpr(FORMAT.scales)):
        shared = (scale_rows == first_scale + i)[None, :]
        if FORMAT.unbiased:
            weighted = z * tl.load(importance + owner * FORMAT.padded + columns, real, other=0.0)[None, :]
            scale = tl.sum(weighted * z, 1) / tl.maximum(tl.sum(weighted * decoded, 1), 1e-30)
        else:
            scale = tl.sum(tl.where(shared, spread, 0.0), 1) / tl.sum(shared.to(tl.float32))
        if rows.have_byte_scales != 0:
            _store_byte_scale(page, first_scale, scale)
        else:
            decoded = tl.where(shared, decoded * _store_scale(page + (first_scale + i) * PAGE, scale)[:, None], decoded)

    if projection is not None:
        residual, within = z - decoded, tl.arange(0, CHUNK)[None, :]
        sketch = projection + owner * FORMAT.padded**2 + columns[:, None] * FORMAT.padded + within
        for chunk in range(FORMAT.padded // CHUNK):
            directions = tl.load(sketch + chunk * CHUNK, real[:, None], other=0.0)
            signs = tl.dot(residual, directions, input_precision=FORMAT.precision) > 0
            word = tl.sum(signs.to(tl.int32) << within, 1)
            tl.store(page + (rows.sketch + chunk) * PAGE, word.to(tl.int16))
        size = tl.sqrt(tl.sum(residual * residual, 1) * 1.5707963267948966) / FORMAT.padded
        _store_scale(page + (rows.total - 1) * PAGE, size)
