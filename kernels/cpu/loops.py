"""What the Numba kernels have in common."""

from typing import Any, NamedTuple

import numpy as np
from numba import carray

from turboquant_hf.kernels.cpu.intrinsics import bits_of_float, fetch_add, float_from_bits, pointer, prefetch
from turboquant_hf.kernels.cpu.jit import kernel

Array = np.ndarray
Record = Any
f32 = np.float32


@kernel
def take(counter: Array) -> int:
    """A number that no other thread gets from the int64 at `counter[0]`."""
    return fetch_add(np.int64(counter.ctypes.data), 1)


@kernel
def borrowed(array: Array) -> Array:
    """A view with no count of references, for which threads would contend at every slice."""
    return carray(pointer(np.int64(array.ctypes.data), array.dtype.type), array.shape)


@kernel
def scratch(count: int) -> Array:
    """Floats that start on a cache line."""
    raw = np.empty(count + 16, f32)
    skip = (-np.int64(raw.ctypes.data) % 64) // 4
    return raw[skip : skip + count]


@kernel
def fetch(address: int, size: int) -> None:
    """Start loading so many bytes."""
    for line in range(address, address + size, 64):
        prefetch(line)


@kernel
def to_bfloat16(value: float) -> int:
    """The bits of a float32, rounded to nearest."""
    bits = bits_of_float(value)
    return (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16 if value == value else 0x7FC0


@kernel
def from_bfloat16(bits: int) -> float:
    return float_from_bits(np.int32(np.int32(bits) << 16))


@kernel
def zeros(count: int) -> Array:
    out = scratch(count)
    for i in range(count):
        out[i] = 0
    return out


@kernel
def fold(lanes: Array, out: Array) -> None:
    """Sum each run of lanes, of which there are as many as `out` has places."""
    # Folding by a constant factor lets LLVM vectorise across the sums.
    size = len(lanes)
    while size > len(out):
        folded = np.empty(size // (4 if size >= 4 * len(out) else 2), f32)
        if size == 4 * len(folded):
            for i in range(len(folded)):
                folded[i] = lanes[4 * i] + lanes[4 * i + 1] + lanes[4 * i + 2] + lanes[4 * i + 3]
        else:
            for i in range(len(folded)):
                folded[i] = lanes[2 * i] + lanes[2 * i + 1]
        lanes, size = folded, len(folded)
    for i in range(size):
        out[i] = lanes[i]


class Parts(NamedTuple):
    """The addresses of those of an `allotted.Record` that follow its entries."""

    coordinates: int
    channels: int
    plan: int


@kernel
def parts_of(record: int, padded: int) -> Parts:
    coordinates = record + padded * padded
    return Parts(coordinates, coordinates + 2 * padded, coordinates + 4 * padded)


@kernel
def scale_rows(rows: Array, factors: int) -> None:
    """Multiply each row by the vector of bf16 at an address."""
    for row in range(len(rows)):
        for i in range(rows.shape[1]):
            rows[row, i] *= from_bfloat16(pointer(factors, np.uint16)[i])
