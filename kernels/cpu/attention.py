"""Flash decoding on the CPU, in Numba.

A task is one head of one row, and a block of its queries. Its work is cut into items, one for the exact tokens and one
for each split of pages. Threads take items from a shared counter, and whichever finishes a task's last item merges
them, in a fixed order. Eager attention runs either half of the same items.

An item's result is [block, width + 2]: for each query the weighted values, the peak logit and the sum of the weights.
"""

import numpy as np

from turboquant_hf.format.layout import KEYS, PAGE, VALUES
from turboquant_hf.kernels.cpu.calls import (
    ATTEND,
    CALL,
    LOGITS,
    ROUTINES,
    WEIGHTED_SUM,
    Task,
    end_of_sight,
    exchange,
    hide,
    load_queries,
    note,
    pins_of,
    sight_of,
    store_output,
    task_of,
)
from turboquant_hf.kernels.cpu.copying import refined_of, row_of, split_of
from turboquant_hf.kernels.cpu.intrinsics import copy_bytes, fetch_add, pointer, run
from turboquant_hf.kernels.cpu.jit import kernel
from turboquant_hf.kernels.cpu.loops import Array, Record, borrowed, f32, scratch, take, zeros
from turboquant_hf.kernels.cpu.softmax import MASSES, PEAK, TOTAL
from turboquant_hf.kernels.cpu.splits import score_split, sum_split
from turboquant_hf.kernels.cpu.threads import Team, in_parallel


@kernel
def _soften(call: Record, keys: Record, scores: Array) -> None:
    if call.softcap:
        cap = np.full(1, call.softcap)
        run(keys.soften, cap.ctypes.data, 0, scores.ctypes.data, 0, len(scores) // PAGE, 0)


@kernel
def _exact_source(row: Record, task: Task, routines: Record, side: int) -> int:
    """The address of the head's first exact pin."""
    window = row.windows[side]
    return window.tokens + (task.head * window.slots + row.refined) * routines.width * routines.itemsize


@kernel
def _score_slots(call: Record, keys: Record, task: Task, scores: Array) -> None:
    """Fill [block, slots] with logits."""
    row, queries = row_of(call.table, task.row), load_queries(call, task, keys.width, keys.width)
    exact = np.empty((call.block, scores.shape[1] - row.refined), f32) if row.refined else scores
    run(keys.exact, _exact_source(row, task, keys, KEYS), 0, queries.ctypes.data, exact.ctypes.data, exact.shape[1], 0)
    if row.refined:
        tokens, own = refined_of(row, task.head, KEYS, keys.width), np.empty((call.block, row.refined), f32)
        run(keys.refined, tokens.ctypes.data, 0, queries.ctypes.data, own.ctypes.data, row.refined, 0)
        _copy_columns(own, 0, scores, 0, row.refined)
        _copy_columns(exact, 0, scores, row.refined, exact.shape[1])


@kernel
def _copy_columns(source: Array, first: int, target: Array, place: int, count: int) -> None:
    for r in range(len(source)):
        copy_bytes(np.int64(target[r].ctypes.data) + 4 * place, np.int64(source[r].ctypes.data) + 4 * first, 4 * count)


@kernel
def _weighted(routine: int, source: int, weights: Array, first: int, count: int, width: int) -> Array:
    """[block, width]: the sum of so many tokens, whose weights start at that column."""
    own, sums = np.empty((len(weights), count), f32), np.empty((len(weights), width), f32)
    _copy_columns(weights, first, own, 0, count)
    run(routine, source, 0, own.ctypes.data, sums.ctypes.data, count, 0)
    return sums


@kernel
def _exact_scores(call: Record, keys: Record, task: Task, out: Array) -> tuple[Array, int]:
    """The weights of the pinned tokens and the window, and their count. Or else they are exchanged with the model."""
    row, side = row_of(call.table, task.row), VALUES if call.mode == WEIGHTED_SUM else KEYS
    pins, window = pins_of(call, task, side), row.windows[side]
    stop = min(task.length, row.limit)
    count = len(pins) + (end_of_sight(call, task, window.start, stop) if call.mode == ATTEND else stop) - window.start
    scores, pages = zeros(call.block * count).reshape(call.block, count), count // PAGE + 1
    if call.mode != WEIGHTED_SUM:
        _score_slots(call, keys, task, scores)
    whole, sums = zeros(pages * PAGE), np.empty(MASSES + pages, f32)
    for r in range(task.taken):
        query, own = task.first + r, scores[r]
        if call.mode != ATTEND:
            if task.length > row.limit:
                own[:] = np.nan
            for i in range(len(pins)):
                exchange(call, task, query, pins[i], own[i : i + 1])
            exchange(call, task, query, window.start, own[len(pins) :])
            continue
        sight, address = sight_of(call, task, query), np.int64(whole.ctypes.data)
        for i in range(count):
            whole[i] = own[i]
        _soften(call, keys, whole)
        for i in range(len(pins)):
            hide(call, sight, pins[i], address + 4 * i, 1)
        hide(call, sight, window.start, address + 4 * len(pins), count - len(pins))
        whole[count:] = -np.inf
        if call.sinks:  # a logit with no value
            whole[count] = pointer(call.sinks, np.float32)[task.head * call.group + query // task.queries]
        run(keys.softmax, 0, 0, address, sums.ctypes.data, pages, 0)
        out[r, -2], out[r, -1] = sums[PEAK], sums[TOTAL]
        for i in range(count):
            own[i] = whole[i]
    return scores, count


@kernel
def _exact_item(call: Record, sides: Array, task: Task, out: Array) -> None:
    weights, count = _exact_scores(call, sides[KEYS], task, out)
    if call.mode != LOGITS:
        row, values = row_of(call.table, task.row), sides[VALUES]
        source = _exact_source(row, task, values, VALUES)
        sums = _weighted(values.exact, source, weights, row.refined, count - row.refined, values.width)
        if row.refined:
            tokens = refined_of(row, task.head, VALUES, values.width)
            sums += _weighted(values.refined, np.int64(tokens.ctypes.data), weights, 0, row.refined, values.width)
        for r in range(task.taken):
            for i in range(values.width):
                out[r, i] = sums[r, i] if task.length <= row.limit else np.nan


@kernel
def _weigh(call: Record, keys: Record, task: Task, split: Record, scores: Array, known: Array, out: Array) -> Array:
    """Turn a split's logits into weights. Returns which pages matter, beside the exact tokens' result, `known`."""
    row, start, size = row_of(call.table, task.row), split.page * PAGE, split.pages * PAGE
    used, pins, sums = min(size, row.end - start), pins_of(call, task, KEYS), np.empty(MASSES + split.pages, f32)
    share = call.skip / (-(-row.end // PAGE) - split_of(call.table, call.rows, row.first_split).page)
    is_read = np.zeros(split.pages, np.bool_)
    for r in range(task.taken):
        own = scores[r, :size]
        _soften(call, keys, own)
        hide(call, sight_of(call, task, task.first + r), start, np.int64(own.ctypes.data), used)
        own[used:] = -np.inf
        for pin in pins:
            if start <= pin < start + used:
                own[pin - start] = -np.inf
        run(keys.softmax, 0, 0, own.ctypes.data, sums.ctypes.data, split.pages, 0)
        out[r, -2], out[r, -1] = sums[PEAK], sums[TOTAL]
        exact = known[r, -1] * np.exp(known[r, -2] - sums[PEAK])
        least = share * (exact + sums[TOTAL]) if share and sums[TOTAL] else 0
        for i in range(split.pages):
            is_read[i] |= not sums[MASSES + i] <= least
    fetch_add(row.counts, split.pages)
    fetch_add(row.counts + 8, split.pages - is_read.sum())
    return is_read


@kernel
def _split_item(
    call: Record, sides: Array, task: Task, split: Record, is_known: Array, known: Array, out: Array
) -> None:
    """`known` is the result of the task's exact tokens, once `is_known[0]` is set."""
    start, is_read = split.page * PAGE, np.ones(split.pages, np.bool_)
    used = min(split.pages * PAGE, row_of(call.table, task.row).end - start)
    # Rows a power of two apart would compete for the same cache sets.
    stride = split.pages * PAGE + 16
    scores = scratch(call.block * stride).reshape(call.block, stride)
    if call.mode != WEIGHTED_SUM:
        score_split(call, sides[KEYS], task, split, scores)
    if call.mode == ATTEND:
        if call.skip and not fetch_add(np.int64(is_known.ctypes.data), 0):  # That is rare, and quicker than waiting.
            known = np.empty_like(known)
            _exact_scores(call, sides[KEYS], task, known)
        is_read = _weigh(call, sides[KEYS], task, split, scores, known, out)
    for r in range(task.taken if call.mode != ATTEND else 0):
        exchange(call, task, task.first + r, start, scores[r, :used])
        if call.mode == WEIGHTED_SUM:
            for pin in pins_of(call, task, VALUES):
                if start <= pin < start + used:
                    scores[r, pin - start] = 0
            scores[r, used:] = 0
            out[r, -1] = scores[r].sum()
    if call.mode != LOGITS:
        scores[task.taken :] = 0
        sum_split(call, sides[VALUES], task, split, scores, is_read, out)


@kernel
def _merge(call: Record, task: Task, results: Array) -> None:
    """Combine a task's items into its rows of the output."""
    items, width = results.shape[0], results.shape[2] - 2
    shares, out = np.ones(items, f32), np.empty(width, f32)
    for r in range(task.taken):
        total = f32(1)
        if call.mode == ATTEND:
            peak, total = f32(-3.4028235e38), f32(0)
            for item in range(items):
                peak = max(peak, results[item, r, -2])
            for item in range(items):
                below = results[item, r, -2] - peak
                shares[item] = f32(0) if below < -40 else np.exp(below)
                total += shares[item] * results[item, r, -1]
        out[:] = 0
        shares *= 1 / total if total != 0 else f32(0)
        for item in range(items):
            share = shares[item]
            for i in range(width):
                out[i] += share * results[item, r, i]
        store_output(call, task, task.first + r, out)


@kernel
def _work(counter: Array, calls: Array, sides: Array, results: Array, progress: Array) -> None:
    call, (heads, blocks), last = calls[0], results.shape[:2], row_of(calls[0].table, calls[0].rows - 1)
    has_pages = sides[VALUES if call.mode == WEIGHTED_SUM else KEYS].basis != 0  # or else that side stays exact
    splits, exact_tickets, ticket = last.first_split + last.splits, heads * call.rows * blocks, take(counter)
    while ticket < heads * (call.rows + splits) * blocks:
        # Exact tokens go first, since splits judge their pages by them. The oldest splits go last: they skip most, so
        # threads finish together. Blocks are innermost, so that they meet a split while it is still in cache.
        is_exact, block = ticket < exact_tickets, ticket % blocks
        index, head = divmod(ticket // blocks, heads)
        index = index if is_exact else splits - 1 - (index - call.rows)
        task = task_of(call, index if is_exact else split_of(call.table, call.rows, index).row, head, block)
        row, own, flags = row_of(call.table, task.row), results[head, block], progress[task.row, head, block]
        first = row.first_split + task.row  # the exact tokens' item, which the splits' follow
        if task.taken > 0:
            if is_exact and call.mode != LOGITS:
                _exact_item(call, sides, task, own[first])
                take(flags[1:])
            elif has_pages and not is_exact:
                split = split_of(call.table, call.rows, index)
                _split_item(call, sides, task, split, flags[1:], own[first], own[index + task.row + 1])
            if is_exact and call.notes and block == 0:
                note(call, task, sides[KEYS].width)
            if take(flags) == row.splits:
                if call.mode == LOGITS:  # where a pin's logit replaces its packed copy's
                    _exact_item(call, sides, task, own[first])
                else:
                    _merge(call, task, own[first : first + 1 + row.splits * has_pages])
        ticket = take(counter)


@kernel
def attend(team: Team, counter: Array, call: bytes, routines: bytes, results: Array, progress: Array) -> None:
    """For a CALL, and the ROUTINES of keys and of values.

    The threads share each item's result, [heads, blocks, items or more, block, width + 2], and for each task
    [rows, heads, blocks, 2] its count of items done, and whether the exact one is.
    """
    records = np.frombuffer(call, CALL), np.frombuffer(routines, ROUTINES)
    in_parallel(team, _work, (borrowed(counter), *records, borrowed(results), borrowed(progress)))
