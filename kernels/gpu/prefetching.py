"""Triton helpers that bring a head's allotted page into the caches before it is decoded. They change no result.

Each piece is loaded inside the branch for its tier, and pages are found through a table, which Triton's pipeliner
cannot follow. Left alone, a page would make six trips to memory, one after another.
"""

import triton
import triton.language as tl

from turboquant_hf.kernels.gpu.addressing import KEYS
from turboquant_hf.kernels.gpu.even import PAGE, PAIRS

# The bytes that a miss brings, and the threads of a step's program.
_SECTOR, _THREADS = tl.constexpr(32), tl.constexpr(64)
# For each coordinate, scales included. That is six bits, which hardly any head reaches on average.
_MOST_BYTES = tl.constexpr(6 * PAGE // 8)


@triton.jit
def nothing() -> tl.tensor:
    return tl.zeros((_THREADS,), tl.uint32)


@triton.jit
def touched(
    page: tl.tensor, frame: tl.tuple, is_wanted: tl.tensor, SIDE: tl.constexpr, SHAPE: tl.constexpr
) -> tl.tensor:
    """Load from every sector at once, which leaves them in L1. The result means nothing, but must reach `spend`."""
    TILE: tl.constexpr = SHAPE.key_tile if SIDE == KEYS else SHAPE.value_tile
    junk = nothing()
    if SHAPE.touches:
        last = PAIRS - (1 + tl.arange(0, _THREADS)) * (_SECTOR // 4)  # in words, back from the end of the scales
        before = tl.where(is_wanted, frame.code_bytes + 4 * last, -1)
        for back in tl.static_range(0, TILE * _MOST_BYTES, _THREADS * _SECTOR):
            junk ^= tl.load(page + last - back // 4, before >= back)
    return junk


@triton.jit
def spend(junk: tl.tensor, layer: tl.tuple, SHAPE: tl.constexpr) -> None:
    """A store that never happens, without which compilers would drop those loads."""
    if SHAPE.touches:
        tl.store(layer.table.to(tl.pointer_type(tl.uint32)) + nothing(), junk, nothing().to(tl.int32) > layer.rows)
