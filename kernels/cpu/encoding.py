"""Quantizing and packing on the CPU, in Numba. Tokens are innermost, so every loop vectorises."""

from typing import NamedTuple

import numpy as np

from turboquant_hf.format.allotted import BITS
from turboquant_hf.format.byte_scales import DROPPED_OF_FLOAT, LARGEST, NAN
from turboquant_hf.format.layout import CHUNK, PAGE
from turboquant_hf.kernels.cpu.intrinsics import bits_of_float, float_from_bits
from turboquant_hf.kernels.cpu.jit import kernel
from turboquant_hf.kernels.cpu.loops import Array, f32, from_bfloat16, take, to_bfloat16
from turboquant_hf.kernels.cpu.threads import Team, in_parallel


class Scheme(NamedTuple):
    gain: float  # The scale is this times the root mean square, or with 0 the unbiased one.
    is_even: bool  # whether the levels are evenly spaced
    has_byte_scales: bool


@kernel
def _coarse(x: float) -> float:
    """`byte_scales.coarse`."""
    return float_from_bits(np.int32((bits_of_float(x) + (1 << DROPPED_OF_FLOAT - 1)) & -(1 << DROPPED_OF_FLOAT)))


@kernel
def _to_byte(scale: float) -> int:
    """`byte_scales.encoded`. Numba has no fp16, whose exponent counts from 2^-15 where float32's does from 2^-127."""
    if scale < 2.0**-14:
        return int(scale * 2.0**17 + 0.5)
    return (bits_of_float(_coarse(min(scale, f32(LARGEST)))) >> DROPPED_OF_FLOAT) - 112 * 8 if scale < np.inf else NAN


@kernel
def _quantize_coordinate(z: Array, inverse: Array, levels: Array, codes: Array, decoded: Array) -> None:
    """The nearest level to each `z * inverse`, by counting the edges below it."""
    count = len(codes)
    for t in range(count):
        codes[t], decoded[t] = 0, levels[0]
    for index in range(1, len(levels)):
        level = levels[index]
        edge = (levels[index - 1] + level) * f32(0.5)
        for t in range(count):
            above = z[t] * inverse[t] > edge
            codes[t] += above
            decoded[t] = level if above else decoded[t]


@kernel
def _round_coordinate(z: Array, inverse: Array, levels: Array, codes: Array, decoded: Array) -> None:
    """The same for levels that are evenly spaced."""
    most = f32(len(levels) - 1)
    step, slope = f32(-2 * levels[0] / most), f32(most / (-2 * levels[0]))
    for t in range(len(codes)):
        code = np.ceil(z[t] * inverse[t] * slope + f32(len(levels) // 2 - 1))
        code = min(code, most) if code > 0 else f32(0)
        codes[t], decoded[t] = np.int32(code), levels[0] + code * step


@kernel
def _quantize_page(source: Array, plan: Array, levels: Array, importance: Array, scheme: Scheme, page: Array) -> None:
    """Pack `source`, [tokens, padded], into a page. With a `gain`, the residual is left in its place."""
    (count, width), (gain, is_even, has_byte_scales) = source.shape, scheme
    z, decoded = np.ascontiguousarray(source.T), np.empty((width, count), f32)
    codes, stream = np.empty(count, np.int32), np.empty(count, np.int32)
    first = 0
    while first < len(plan):
        scale_row, stop = plan[first, 2], first + 1
        while stop < len(plan) and plan[stop, 2] == scale_row:
            stop += 1
        columns = range(first * CHUNK, stop * CHUNK)
        scale, energy, overlap = np.zeros(count, f32), np.zeros(count, f32), np.zeros(count, f32)
        for c in columns:
            for t in range(count):
                scale[t] += z[c, t] * z[c, t]
        inverse = np.empty(count, f32)
        for t in range(count):
            scale[t] = np.sqrt(scale[t] / f32(len(columns)))
            inverse[t] = f32(1) / max(_coarse(scale[t]) if has_byte_scales else scale[t], f32(1e-30))

        for c in columns:
            bits, row, _, table = plan[c // CHUNK]
            operands = (z[c], inverse, levels[table : table + (1 << bits)], codes, decoded[c])
            if is_even:
                _round_coordinate(*operands)
            else:
                _quantize_coordinate(*operands)
            word, place = divmod(c % CHUNK * bits, 16)
            weight = importance[c]
            for t in range(count):
                stream[t] = (stream[t] if place else 0) | (codes[t] << np.int32(place))
                energy[t] += weight * z[c, t] * z[c, t]
                overlap[t] += weight * z[c, t] * decoded[c, t]
            if place + bits >= 16:
                out = page[row + word]
                for t in range(count):
                    out[t] = stream[t]
                    stream[t] >>= 16

        for t in range(count):
            value = scale[t] * f32(gain) if gain else energy[t] / max(overlap[t], f32(1e-30))
            if has_byte_scales:
                page[scale_row // 2].view(np.uint8)[2 * t + scale_row % 2] = _to_byte(value)
            else:
                page[scale_row, t] = rounded = to_bfloat16(value)
                scale[t] = from_bfloat16(rounded)
        for t in range(0 if gain == 0 else count):
            for c in columns:
                source[t, c] -= scale[t] * decoded[c, t]
        first = stop


@kernel
def _quantize_pages(
    counter: Array, z: Array, plans: Array, levels: Array, importance: Array, scheme: Scheme, words: Array
) -> None:
    heads, item = len(z), take(counter)
    while item < len(words) * heads:
        page, head = item // heads, item % heads
        plan, out = plans[head % len(plans)], words[page, head * words.shape[1] // heads]
        kept = plan[: np.count_nonzero(plan[:, BITS])]
        _quantize_page(z[head, page * PAGE : (page + 1) * PAGE], kept, levels, importance[head], scheme, out)
        item = take(counter)


@kernel
def quantize(
    team: Team,
    counter: Array,
    z: Array,  # [heads, tokens, padded]
    plans: Array,  # [heads or 1, chunks, 4]
    levels: Array,
    importance: Array,
    scheme: Scheme,
    words: Array,  # out: [pages, heads or the rows that they belong to, rows of a page, PAGE]
) -> None:
    in_parallel(team, _quantize_pages, (counter, z, plans, levels, importance, scheme, words))
