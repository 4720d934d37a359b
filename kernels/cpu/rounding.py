"""Rounding coded queries to bytes for `integer_keys`, in Numba."""

from typing import Any

import numpy as np

from turboquant_hf.format.allotted import BITS, SCALE_ROW
from turboquant_hf.format.layout import CHUNK
from turboquant_hf.kernels.cpu.integer_keys import BIASES, CHUNKS, FIRST_CHUNK, HEADER, UNITS
from turboquant_hf.kernels.cpu.intrinsics import bits_of_float, float_from_bits, pointer
from turboquant_hf.kernels.cpu.jit import kernel
from turboquant_hf.kernels.cpu.ladders import RUNGS
from turboquant_hf.kernels.cpu.loops import Array, f32, scratch

# The chunks of a pass have at most so many levels together, or 16 bits would leave the query too few.
_MOST_LEVELS = 128
# A chunk of so many bits takes a second pass, for what the first has rounded off the query.
_TWO_PASSES = 7


@kernel
def bits_of(plan: int, chunk: int) -> int:
    return pointer(plan, np.int32)[4 * chunk + BITS]


@kernel
def _levels(plan: int, is_even: bool, chunk: int) -> int:
    return 1 << bits_of(plan, chunk) if is_even else RUNGS[bits_of(plan, chunk)]


@kernel
def _round_row(query: Array, plan: int, is_even: bool, first: int, stop: int, out: Array) -> tuple[Any, Any]:
    """Round some chunks of a query into `out`, and leave the rest in its place. Returns the unit and the bias.

    The unit is such that no pair of products saturates, and that the total fits 16 bits for any codes.
    """
    largest, reach, slack = f32(0), f32(0), 0
    for chunk in range(first, stop):
        levels, greatest, total = _levels(plan, is_even, chunk), 0, f32(0)
        for i in range(chunk * CHUNK, (chunk + 1) * CHUNK):
            greatest, total = max(greatest, bits_of_float(query[i]) & 0x7FFFFFFF), total + abs(query[i])
        largest = max(largest, float_from_bits(np.int32(greatest)) / f32(min(127 * levels, 64 * 256)))
        reach, slack = reach + total * f32(0.5), slack + CHUNK * levels // 4
    unit, bias = max(largest, reach / f32(32760 - slack), f32(1e-36)), f32(0)
    if not reach < np.inf:
        out[first * CHUNK : stop * CHUNK] = 0
        return f32(np.nan), 0
    for chunk in range(first, stop):
        levels = f32(_levels(plan, is_even, chunk))
        step, total = unit * levels, f32(0)
        inverse = f32(1) / step
        for i in range(chunk * CHUNK, (chunk + 1) * CHUNK):
            rounded = np.rint(query[i] * inverse)
            out[i], total = np.int32(rounded) & 0xFF, total + rounded
            query[i] -= rounded * step
        bias -= total * (levels - f32(1)) * f32(0.5)
    return unit, np.int32(np.rint(bias))


@kernel
def _end_of_pass(plan: int, is_even: bool, first: int, chunks: int) -> int:
    stop, levels, scale_rows = first + 1, _levels(plan, is_even, first), pointer(plan + 4 * SCALE_ROW, np.int32)
    while stop < chunks and bits_of(plan, stop) and scale_rows[4 * stop] == scale_rows[4 * first]:
        levels += _levels(plan, is_even, stop)
        if levels > _MOST_LEVELS:
            break
        stop += 1
    return stop


@kernel
def passes_of(queries: Array, plan: int, is_even: bool, lanes: int, depth: int) -> Array:
    """The operand of `score_page`, from coded queries [rows, columns], which it overwrites."""
    rows, chunks, steps = len(queries), queries.shape[1] // CHUNK, CHUNK // depth
    size = steps * rows * lanes
    out, rounded = scratch(HEADER + 2 * chunks * (HEADER + size)).view(np.int32), np.empty(chunks * CHUNK, np.int32)
    out[0], at, first, is_repeat = 0, HEADER, 0, False
    while first < chunks and bits_of(plan, first):
        stop = _end_of_pass(plan, is_even, first, chunks)
        out[at + FIRST_CHUNK], out[at + CHUNKS] = first, stop - first
        for row in range(rows):
            unit, bias = _round_row(queries[row], plan, is_even, first, stop, rounded)
            out[at + UNITS + row] = bits_of_float(f32(unit))
            out[at + BIASES + row] = bias if depth == 4 else (bias & 0xFFFF) * 0x10001
            for chunk in range(first, stop):
                bits, own = bits_of(plan, chunk), at + HEADER + (chunk - first) * size + row * lanes
                apart = 8 if 8 % bits else 8 // bits
                for step in range(steps):
                    word = 0
                    for half in range(2):
                        pair = step if depth == 2 else 2 * step + half
                        i = chunk * CHUNK + pair + (pair & -apart)
                        word |= (rounded[i] | rounded[i + apart] << 8) << 16 * half
                    for lane in range(lanes):
                        out[np.uint64(own + step * rows * lanes + lane)] = word
        out[0], at = out[0] + 1, at + HEADER + (stop - first) * size
        is_repeat = not is_repeat and bits_of(plan, first) >= _TWO_PASSES
        first = first if is_repeat else stop
    return out
