"""Both halves of attention over one split of pages, around the routines of `floats`, `integer_*` and `dense`."""

import numpy as np

from turboquant_hf.format.allotted import ROW, SCALE_ROW
from turboquant_hf.format.layout import KEYS, PAGE, VALUES
from turboquant_hf.kernels.cpu.calls import Task, load_queries
from turboquant_hf.kernels.cpu.copying import entry_of
from turboquant_hf.kernels.cpu.integer_values import MOST_VALUE_BITS
from turboquant_hf.kernels.cpu.intrinsics import pointer, run
from turboquant_hf.kernels.cpu.jit import kernel
from turboquant_hf.kernels.cpu.loops import (
    Array,
    Parts,
    Record,
    f32,
    fetch,
    fold,
    from_bfloat16,
    parts_of,
    scale_rows,
    scratch,
    zeros,
)
from turboquant_hf.kernels.cpu.rounding import bits_of, passes_of


@kernel
def _codes(call: Record, task: Task, split: Record, page: int, side: int) -> int:
    return entry_of(call.table, split, page, side).codes + task.head * split.frames[side].codes_stride


@kernel
def _fetch_rows(page: int, first: int, count: int) -> None:
    fetch(page + 2 * PAGE * first, 2 * PAGE * count)


@kernel
def _parts(side: Record, basis: int) -> Parts:
    """Those that a side lacks are 0."""
    return parts_of(basis, side.padded) if side.is_allotted else Parts(side.heights, 0, side.plan)


@kernel
def score_split(call: Record, keys: Record, task: Task, split: Record, scores: Array) -> None:
    """Queries go into the keys' coordinates; keys never come out of them."""
    basis, means = split.frames[KEYS].basis + task.head * split.frames[KEYS].basis_stride, 2 * task.head * keys.padded
    parts, page = _parts(keys, basis), _codes(call, task, split, 0, KEYS)
    if parts.plan:
        plan = pointer(parts.plan, np.int32)
        _fetch_rows(page, plan[ROW], plan[SCALE_ROW] + 1 - plan[ROW])
    queries, coded = load_queries(call, task, keys.width, keys.padded), scratch(call.block * keys.columns)
    scaled, shifts = queries.copy() if parts.channels else queries, np.empty(call.block, f32)
    if parts.channels:
        scale_rows(scaled, parts.channels)
    run(keys.basis, basis, 0, scaled.ctypes.data, coded.ctypes.data, keys.columns, 0)
    if parts.coordinates:
        scale_rows(coded.reshape(call.block, -1), parts.coordinates)
    if keys.integers:
        coded = passes_of(
            coded.reshape(call.block, -1), parts.plan, keys.is_allotted != 0, keys.lanes, keys.depth
        ).view(f32)
    for i in range(split.pages):
        after = min(i + 1, split.pages - 1)
        fetch(entry_of(call.table, split, after, KEYS).mean + means, 2 * keys.padded)
        run(
            keys.mean,
            entry_of(call.table, split, i, KEYS).mean + means,
            0,
            queries.ctypes.data,
            shifts.ctypes.data,
            1,
            0,
        )
        own, ahead = scores.ctypes.data + 4 * PAGE * i, _codes(call, task, split, after, KEYS)
        for r in range(call.block):
            row, shift = pointer(np.int64(own) + 4 * r * scores.shape[1], np.float32), shifts[r]
            for token in range(PAGE):
                row[token] = shift
        run(keys.integers or keys.floats, page, ahead, coded.ctypes.data, own, scores.shape[1], parts.plan)
        page = ahead


@kernel
def _sum_levels(values: Record, plan: int, listed: Array, weights: Array) -> Array:
    """[block * columns], over pages that are listed as `integer_values` takes them."""
    sums, stride = zeros(len(weights) * values.columns), weights.shape[1]
    if not values.integers or bits_of(plan, 0) > MOST_VALUE_BITS:
        lanes = zeros(len(sums) * values.lanes)
        for i in range(1, 2 * listed[0], 2):
            own, ahead = weights.ctypes.data + 4 * listed[i + 1], listed[min(i + 2, 2 * listed[0] - 1)]
            run(values.floats, listed[i], ahead, own, lanes.ctypes.data, stride, plan)
        fold(lanes, sums)
    if values.integers:
        run(values.integers, listed.ctypes.data, 0, weights.ctypes.data, sums.ctypes.data, stride, plan)
    return sums


@kernel
def sum_split(
    call: Record, values: Record, task: Task, split: Record, weights: Array, is_read: Array, out: Array
) -> None:
    """Values come out of their coordinates once, after they are summed. Those that are not read count as the mean."""
    basis = split.frames[VALUES].basis + task.head * split.frames[VALUES].basis_stride
    parts, listed = _parts(values, basis), np.zeros(1 + 2 * split.pages, np.int64)
    for i in range(split.pages):
        if is_read[i]:
            page, place = _codes(call, task, split, i, VALUES), 1 + 2 * listed[0]
            listed[0], listed[place], listed[place + 1] = listed[0] + 1, page, PAGE * i
            if values.integers and listed[0] <= values.lanes:
                plan = pointer(parts.plan, np.int32)
                _fetch_rows(page, plan[SCALE_ROW] // 2 if values.is_allotted else plan[SCALE_ROW], 1)
                _fetch_rows(page, plan[ROW], bits_of(parts.plan, 0))
    rotated = zeros(call.block * values.padded).reshape(call.block, -1)
    if listed[0]:
        sums = _sum_levels(values, parts.plan, listed, weights)
        if parts.coordinates:
            scale_rows(sums.reshape(call.block, -1), parts.coordinates)
        run(values.basis, basis, 0, sums.ctypes.data, rotated.ctypes.data, values.columns, 0)
        if parts.channels:
            scale_rows(rotated, parts.channels)
    mean = pointer(entry_of(call.table, split, 0, VALUES).mean + 2 * task.head * values.padded, np.uint16)
    for r in range(task.taken):
        total = out[r, -1]
        for i in range(values.width):
            out[r, i] = rotated[r, i] + total * from_bfloat16(mean[i])
