"""Triton helpers that bring a head's allotted page into the caches before it is decoded. They change no result.

Each piece is loaded inside the branch for its tier, and pages are found through a table, which Triton's pipeliner
cannot follow. Left alone, a page would make six trips to memory, one after another.
"""

import triton
import triton.language as tl

from turboquant_hf.kernels.gpu.even import CHUNK, PAGE, PAIRS, PLAN_BITS, PLAN_ROW, scale_row_of

# The bytes that a miss brings, and the threads of a step's program.
_SECTOR, _THREADS = tl.constexpr(32), tl.constexpr(64)
# For each coordinate, scales included. That is six bits, which hardly any head reaches on average.
_MOST_BYTES = tl.constexpr(6 * PAGE // 8)


@triton.jit
def nothing() -> tl.tensor:
    return tl.zeros((_THREADS,), tl.uint32)


@triton.jit
def touched(
    page: tl.tensor, plan: tl.tensor, is_wanted: tl.tensor, PIECES: tl.constexpr, SHAPE: tl.constexpr
) -> tl.tensor:
    """Load from every sector at once, which leaves them in L1. The result means nothing, but must reach `spend`.

    The plan is read anew for each page, since no register is free to keep what it says.
    """
    junk = nothing()
    if SHAPE.touches:
        CHUNKS: tl.constexpr = PIECES[len(PIECES) - 1].column // CHUNK + PIECES[len(PIECES) - 1].chunks
        scale_row, last = scale_row_of(plan, PIECES[0]), plan + 4 * (CHUNKS - 1)
        stop = scale_row  # of the head's codes. Other heads' lie between those and scales of a byte.
        if PIECES[0].has_byte_scales:
            stop = tl.load(last + PLAN_ROW) + tl.maximum(tl.load(last + PLAN_BITS), 1)
        words = PAIRS - (1 + tl.arange(0, _THREADS)) * (_SECTOR // 4)  # back from the end of the scales
        before = tl.where(is_wanted, (stop - tl.load(plan + PLAN_ROW)) * PAIRS + words, -1)
        for back in tl.static_range(0, CHUNKS * CHUNK * _MOST_BYTES // 4, _THREADS * _SECTOR // 4):
            gap = tl.where((words < 0) | (back > 0), (scale_row - stop) * PAIRS, 0)
            junk ^= tl.load(page + words - gap - back, before >= back)
    return junk


@triton.jit
def spend(junk: tl.tensor, layer: tl.tuple, SHAPE: tl.constexpr) -> None:
    """A store that never happens, without which compilers would drop those loads."""
    if SHAPE.touches:
        tl.store(layer.table.to(tl.pointer_type(tl.uint32)) + nothing(), junk, nothing().to(tl.int32) > layer.rows)
