"""Triton helpers that start bringing allotted pages and bases into the L2 cache. They change no result.

Pages are found through a table, which Triton's pipeliner cannot follow, and few warps are resident to hide a miss.
"""

import triton
import triton.language as tl

from turboquant_hf.kernels.gpu import addressing as at
from turboquant_hf.kernels.gpu.addressing import KEYS
from turboquant_hf.kernels.gpu.even import PAGE, PLAN_ROW

_LINE = tl.constexpr(128)


@triton.jit
def _span(start: tl.tensor, size: tl.tensor, LINES: tl.constexpr) -> None:
    """So many bytes from an address, but no more than so many lines."""
    lines = start.to(tl.int64) + tl.minimum(tl.arange(0, LINES) * _LINE, size - 1)
    tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [lines], tl.int32, False, 1)


@triton.jit
def basis(frame: tl.tuple, SIDE: tl.constexpr, SHAPE: tl.constexpr) -> None:
    PADDED: tl.constexpr = ((SHAPE.key_width if SIDE == KEYS else SHAPE.value_width) + 15) // 16 * 16
    if SHAPE.prefetches:
        _span(frame.basis, PADDED * PADDED, 256)


@triton.jit
def page(entries: tl.tensor, head: tl.tensor, frame: tl.tuple, SIDE: tl.constexpr, SHAPE: tl.constexpr) -> None:
    """A head's codes come before its row of scales. A channel of 8 bits takes a line."""
    CHANNELS: tl.constexpr = SHAPE.key_tile if SIDE == KEYS else SHAPE.value_tile
    if SHAPE.prefetches:
        code_bytes = frame.origin - tl.load(frame.plan + PLAN_ROW) * (2 * PAGE)
        _span(at.codes_of(entries, frame, SIDE).to(tl.int64) - code_bytes, code_bytes + 2 * PAGE, CHANNELS)
        if SIDE == KEYS:
            _span(at.mean_of(entries, head, SHAPE.key_width, KEYS), 2 * SHAPE.key_width, 8)
