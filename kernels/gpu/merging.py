"""The second launch of attention, which merges a row's *parts*: its splits, and those of its exact tokens.

Their results are [parts, heads, blocks, value width + 2, block]: the weighted values, the peak and the weights' sum.
"""

import triton
import triton.language as tl

from turboquant_hf.kernels.gpu import addressing as at
from turboquant_hf.kernels.gpu.addressing import FIRST_SPLIT, SPLITS, Call, Layer
from turboquant_hf.kernels.gpu.launching import Strided

LOG2_E = tl.constexpr(1.4426950408889634)
# A peak is never -inf, so that no difference of peaks is NaN.
LOWEST = tl.constexpr(-3e38)
# That a program merges.
CHANNELS = tl.constexpr(16)


@triton.jit
def result_of(results: tl.tensor, part: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    index = (part.to(tl.int64) * tl.num_programs(1) + tl.program_id(1)) * tl.num_programs(2) + tl.program_id(2)
    return results + index * ((SHAPE.value_width + 2) * SHAPE.block)


@triton.jit
def my_result(results: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """[block]: where each query's begins."""
    return result_of(results, tl.program_id(0), SHAPE) + tl.arange(0, SHAPE.block)


@triton.jit
def store_sums(out: tl.tensor, sums: tl.tensor, SHAPE: tl.constexpr) -> None:
    channels = tl.arange(0, SHAPE.value_tile)[:, None]
    tl.store(out[None, :] + channels * SHAPE.block, sums, channels < SHAPE.value_width)


@triton.jit
def store_weight(out: tl.tensor, peak: tl.tensor, total: tl.tensor, SHAPE: tl.constexpr) -> None:
    tl.store(out + SHAPE.value_width * SHAPE.block, peak)
    tl.store(out + (SHAPE.value_width + 1) * SHAPE.block, total)


@triton.jit
def merge(
    layer: Layer,
    call: Call,
    starts: tl.tensor,  # or None
    sinks: tl.tensor,  # or None
    results: tl.tensor,
    out: Strided,
    SHAPE: tl.constexpr,
) -> None:
    """A program takes some channels of a row, and many parts at a time. Weights that sum to 0 are not divided by."""
    BLOCK: tl.constexpr = SHAPE.block
    PARTS: tl.constexpr = 256 // SHAPE.block
    TILES: tl.constexpr = (SHAPE.value_width + CHANNELS - 1) // CHANNELS
    work = at.my_work(layer, call, starts, (tl.program_id(0) // TILES).to(tl.int64), SHAPE.block)
    if work.is_idle:
        return
    # On one axis, a part's numbers go to neighbouring threads, and the sums over parts stay mostly within a thread.
    cells = tl.program_id(0) % TILES * (CHANNELS * BLOCK) + tl.arange(0, CHANNELS * BLOCK)
    channels, queries = cells // BLOCK, tl.arange(0, CHANNELS * BLOCK) % BLOCK
    mine = tl.minimum(tl.program_id(2) * BLOCK + queries, call.group * work.queries - 1)
    sums, total = tl.zeros(cells.shape, tl.float32), tl.zeros(cells.shape, tl.float32)
    peak = tl.full(cells.shape, LOWEST, tl.float32)
    if sinks is not None:
        sink = tl.load(sinks + work.head * call.group + mine // work.queries).to(tl.float32) * LOG2_E
        peak = tl.maximum(peak, sink)
        total = tl.exp2(sink - peak)

    first, splits = 0, tl.minimum(tl.load(work.record + SPLITS), call.splits).to(tl.int32)
    first_split, first_exact = tl.load(work.record + FIRST_SPLIT), call.splits + work.row * call.exact_parts
    while first < splits + call.exact_parts:
        index = first + tl.arange(0, PARTS)[:, None]
        parts = result_of(results, index + tl.where(index < splits, first_split, first_exact - splits), SHAPE)
        is_held, weights = index < splits + call.exact_parts, parts + SHAPE.value_width * BLOCK + queries[None, :]
        peaks, totals = tl.load(weights, is_held, other=LOWEST), tl.load(weights + BLOCK, is_held, other=0.0)
        tile = tl.load(parts + cells[None, :], is_held & (cells < SHAPE.value_width * BLOCK)[None, :], other=0.0)
        new_peak = tl.maximum(peak, tl.max(peaks, 0))
        decay, shares, peak = tl.exp2(peak - new_peak), tl.exp2(peaks - new_peak[None, :]), new_peak
        total = total * decay + tl.sum(totals * shares, 0)
        sums = sums * decay + tl.sum(tile * shares, 0)
        first += PARTS

    result = at.checked(sums / tl.where(total == 0, 1.0, total), work.record, work.length)
    targets = at.vectors_of(out, call, work, mine) + channels
    tl.store(targets, result.to(out.data.dtype.element_ty), channels < SHAPE.value_width)
