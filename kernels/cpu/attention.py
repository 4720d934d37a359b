"""Flash decoding on the CPU, in Numba, around the vector routines of `floats`, `integers` and `dense`.

A task is one head of one row, and a block of its queries. Its work is cut into items, one for each split of pages and
one for the exact tokens. Threads take items from a shared counter, and whichever finishes a task's last item merges
them, in a fixed order. Eager attention runs either half of the same items.

Tensors arrive as addresses: converting them to arrays at every step would cost more than a short context does.
"""

from typing import NamedTuple

import numpy as np

from turboquant_hf.format.layout import KEYS, PAGE, VALUES
from turboquant_hf.format.notes import HIDDEN, LOG_SPACING, SEEN
from turboquant_hf.kernels.cpu.copying import entry_of, row_of, split_of
from turboquant_hf.kernels.cpu.integers import MOST_VALUE_BITS
from turboquant_hf.kernels.cpu.intrinsics import pointer, run
from turboquant_hf.kernels.cpu.jit import kernel
from turboquant_hf.kernels.cpu.loops import (
    Array,
    Record,
    add_pages,
    exponentiate,
    f32,
    fold,
    from_bfloat16,
    parts_of,
    scale_rows,
    score_pages,
    scratch,
    take,
    to_bfloat16,
    zeros,
)
from turboquant_hf.kernels.cpu.rounding import bits_of, passes_of, to_levels
from turboquant_hf.kernels.cpu.threads import Team, in_parallel
from turboquant_hf.kernels.tables import record

ATTEND, LOGITS, WEIGHTED_SUM = range(3)


class Routines(NamedTuple):
    """One side's, by address, for a block of queries."""

    width: int
    itemsize: int
    exact: int
    padded: int = 0
    columns: int = 0
    lanes: int = 0
    page: int = 0
    basis: int = 0
    mean: int = 0
    is_allotted: int = 0
    depth: int = 0  # of the form, where `page` multiplies bytes
    wide_page: int = 0  # for the chunks of values that it then leaves out


class Call(NamedTuple):
    """`tables.Queries` and its layer, in addresses and numbers. Mask strides are in bytes."""

    mode: int
    table: int
    lengths: int
    lengths_stride: int
    rows: int
    heads: int
    sliding_window: int
    vectors: int  # float32 and contiguous, like `out`
    out: int
    group: int
    queries: int
    block: int  # queries a task
    tokens: int
    origin: int
    size: int
    notes: int
    starts: int
    mask: int = 0
    mask_is_bool: int = 0
    mask_row: int = 0
    mask_head: int = 0
    mask_query: int = 0


ROUTINES, CALL = record(*Routines._fields), record(*Call._fields)


class Task(NamedTuple):
    row: int
    head: int
    first: int  # among the head's `group * queries` queries
    taken: int  # of those; it can be 0 or less in a ragged batch
    queries: int  # the row's, for each query head
    skipped: int  # other rows' before them
    tokens: int  # the row's new ones
    length: int


@kernel
def _task(call: Record, row: int, head: int, block: int) -> Task:
    queries, skipped, tokens = call.queries, 0, call.tokens
    if call.starts:
        skipped = pointer(call.starts, np.int64)[row]
        queries = tokens = pointer(call.starts, np.int64)[row + 1] - skipped
    first, length = block * call.block, pointer(call.lengths, np.int64)[row * call.lengths_stride]
    return Task(row, head, first, min(call.block, call.group * queries - first), queries, skipped, tokens, length)


@kernel
def _vector(call: Record, task: Task, data: int, query: int, width: int) -> Record:
    """One of the head's queries' place in a tensor shaped as `call.vectors`."""
    head = task.head if call.starts else task.row * call.heads + task.head
    index = (head * call.group + query // task.queries) * call.queries + task.skipped + query % task.queries
    return pointer(data + 4 * index * width, np.float32)


@kernel
def _load_queries(call: Record, task: Task, width: int, stride: int, scale: float) -> Array:
    """A block of scaled queries, [block, stride], padded with zeros."""
    queries = np.zeros((call.block, stride), f32)
    for r in range(task.taken):
        source = _vector(call, task, call.vectors, task.first + r, width)
        for i in range(width):
            queries[r, i] = source[i] * f32(scale)
    return queries


@kernel
def _hide(call: Record, task: Task, query: int, position: int, scores: Array) -> None:
    """Apply the sliding window, causality and the mask to one query's scores, the first of which is for `position`."""
    own = task.length - task.tokens + (query % task.queries if call.starts else 0)
    expired = min(max(max(own - call.sliding_window + 1, 0) - position, 0), len(scores))
    scores[:expired] = -np.inf
    if call.starts:
        scores[max(own + 1 - position, 0) :] = -np.inf
    if not call.mask:
        return
    address = call.mask + task.row * call.mask_row + (task.head * call.group + query // task.queries) * call.mask_head
    address += query % task.queries * call.mask_query
    column, visible = position + expired - call.origin, scores[expired:]
    if call.mask_is_bool:
        allowed = pointer(address + column, np.uint8)
        for i in range(len(visible)):
            visible[i] = visible[i] if allowed[i] else f32(-np.inf)
    else:
        bias = pointer(address + 4 * column, np.float32)
        for i in range(len(visible)):
            visible[i] += bias[i]


@kernel
def _exchange(call: Record, task: Task, query: int, position: int, scores: Array) -> None:
    """For eager attention: hand out one query's logits, or read its weights, from `position` on."""
    columns = _vector(call, task, call.out if call.mode == LOGITS else call.vectors, query, call.size)
    skip = position - call.origin
    low, high = min(max(-skip, 0), len(scores)), min(len(scores), call.size - skip)
    if call.mode == LOGITS:
        for i in range(low, high):
            columns[skip + i] = scores[i]
    else:
        scores[:] = 0
        for i in range(low, high):
            scores[i] = columns[skip + i]


@kernel
def _pins(call: Record, task: Task, side: int) -> Array:
    row = row_of(call.table, task.row)
    pins = np.empty(row.windows[side].pinned, np.int64)
    for i in range(len(pins)):
        pins[i] = pointer(row.pins, np.int32)[task.head * len(pins) + i]
    return pins


@kernel
def _pages(call: Record, task: Task, split: Record, side: int) -> Array:
    pages = np.empty(split.pages, np.int64)
    for i in range(split.pages):
        pages[i] = entry_of(call.table, split, i, side).codes + task.head * split.frames[side].codes_stride
    return pages


@kernel
def _score_split(call: Record, keys: Record, task: Task, split: Record, scale: float, scores: Array) -> None:
    """Queries go into the keys' coordinates; keys never come out of them."""
    queries = _load_queries(call, task, keys.width, keys.padded, scale)
    coded, shifts, frame = scratch(call.block * keys.columns), np.empty(call.block, f32), split.frames[KEYS]
    for i in range(split.pages):
        mean = entry_of(call.table, split, i, KEYS).mean + 2 * task.head * keys.padded
        run(keys.mean, mean, 0, queries.ctypes.data, shifts.ctypes.data, 1, 0)
        for r in range(call.block):
            scores[r, i * PAGE : (i + 1) * PAGE] = shifts[r]
    basis = frame.basis + task.head * frame.basis_stride
    parts = parts_of(basis, keys.padded)
    if keys.is_allotted:
        scale_rows(queries, parts.channels)
    run(keys.basis, basis, 0, queries.ctypes.data, coded.ctypes.data, keys.columns, 0)
    if keys.is_allotted:
        scale_rows(coded.reshape(call.block, -1), parts.coordinates)
    pages = _pages(call, task, split, KEYS)
    if keys.depth:
        coded = passes_of(coded.reshape(call.block, -1), parts.plan, keys.lanes, keys.depth).view(f32)
    score_pages(keys.page, pages, parts.plan, coded, scores.ctypes.data, scores.shape[1])


@kernel
def _sum_split(call: Record, values: Record, task: Task, split: Record, weights: Array, out: Array) -> None:
    """Values come out of their coordinates once, after they are summed."""
    size, rotated = call.block * values.columns, np.empty((call.block, values.padded), f32)
    basis = split.frames[VALUES].basis + task.head * split.frames[VALUES].basis_stride
    parts, pages = parts_of(basis, values.padded), _pages(call, task, split, VALUES)
    lanes, folded = zeros((size + call.block) * values.lanes), scratch(size + call.block)
    add_pages(values.page, pages, parts.plan, weights.ctypes.data, weights.shape[1], lanes)
    if values.depth and bits_of(parts.plan, 0) > MOST_VALUE_BITS:
        add_pages(values.wide_page, pages, parts.plan, weights.ctypes.data, weights.shape[1], lanes)
    fold(lanes, folded)
    sums = folded[:size]
    if values.depth:
        to_levels(sums.reshape(call.block, -1), folded[size:], parts.plan)
    if values.is_allotted:
        scale_rows(sums.reshape(call.block, -1), parts.coordinates)
    run(values.basis, basis, 0, sums.ctypes.data, rotated.ctypes.data, values.columns, 0)
    if values.is_allotted:
        scale_rows(rotated, parts.channels)
    mean = pointer(entry_of(call.table, split, 0, VALUES).mean + 2 * task.head * values.padded, np.uint16)
    for r in range(task.taken):
        total = out[r, -1]
        for i in range(values.width):
            out[r, i] = rotated[r, i] + total * from_bfloat16(mean[i])


@kernel
def _split_item(call: Record, sides: Array, task: Task, split: Record, scale: float, out: Array) -> None:
    """Each row of `out` gets the weighted values, the peak logit and the sum of the weights."""
    start = split.page * PAGE
    used = min(split.pages * PAGE, row_of(call.table, task.row).end - start)
    # Rows a power of two apart would compete for the same cache sets.
    stride = split.pages * PAGE + 16
    scores = scratch(call.block * stride).reshape(call.block, stride)
    if call.mode != WEIGHTED_SUM:
        _score_split(call, sides[KEYS], task, split, scale, scores)
    pins = _pins(call, task, VALUES if call.mode == WEIGHTED_SUM else KEYS) - start
    for r in range(task.taken):
        own = scores[r, :used]
        if call.mode != ATTEND:
            _exchange(call, task, task.first + r, start, own)
        if call.mode == LOGITS:
            continue
        for pin in pins:
            if 0 <= pin < used:
                own[pin] = -np.inf if call.mode == ATTEND else 0
        if call.mode == ATTEND:
            _hide(call, task, task.first + r, start, own)
            out[r, -2], out[r, -1] = exponentiate(own)
        else:
            out[r, -1] = own.sum()
        scores[r, used:] = 0
    if call.mode != LOGITS:
        scores[task.taken :] = 0
        _sum_split(call, sides[VALUES], task, split, scores, out)


@kernel
def _exact_item(call: Record, sides: Array, task: Task, scale: float, out: Array) -> None:
    """The same for the pinned tokens and the window."""
    row, side = row_of(call.table, task.row), VALUES if call.mode == WEIGHTED_SUM else KEYS
    pins, window = _pins(call, task, side), row.windows[side]
    count = len(pins) + min(task.length, row.limit) - window.start
    scores = np.zeros((call.block, count), f32)
    if call.mode != WEIGHTED_SUM:
        keys = sides[KEYS]
        queries = _load_queries(call, task, keys.width, keys.width, scale)
        source = window.tokens + task.head * window.slots * keys.width * keys.itemsize
        run(keys.exact, source, 0, queries.ctypes.data, scores.ctypes.data, count, 0)
    for r in range(task.taken):
        for i in range(len(pins) + 1):
            position, own = (pins[i], scores[r, i : i + 1]) if i < len(pins) else (window.start, scores[r, i:])
            if call.mode == ATTEND:
                _hide(call, task, task.first + r, position, own)
                continue
            if task.length > row.limit:
                own[:] = np.nan
            _exchange(call, task, task.first + r, position, own)
        if call.mode == ATTEND:
            out[r, -2], out[r, -1] = exponentiate(scores[r])
    if call.mode != LOGITS:
        values, window = sides[VALUES], row.windows[VALUES]
        sums = np.empty((call.block, values.width), f32)
        source = window.tokens + task.head * window.slots * values.width * values.itemsize
        run(values.exact, source, 0, scores.ctypes.data, sums.ctypes.data, count, 0)
        for r in range(task.taken):
            for i in range(values.width):
                out[r, i] = sums[r, i] if task.length <= row.limit else np.nan


@kernel
def _note(call: Record, task: Task, width: int, scale: float) -> None:
    """Mark the new tokens and log their queries, as `format.notes` defines."""
    row, probe = row_of(call.table, task.row), np.empty(1, f32)
    for token in range(task.tokens if row.marks and task.length <= row.limit else 0):
        position, probe[0] = task.length - task.tokens + token, 0
        _hide(call, task, token, position, probe)
        seen = probe[0] > -1e4
        if call.mode == ATTEND and task.head == 0:
            pointer(row.marks, np.int16)[position - row.end] = SEEN if seen else HIDDEN
        if row.log_size and position % LOG_SPACING == 0:
            ordinal, group = position // LOG_SPACING, call.group * task.queries // task.tokens
            query = _vector(call, task, call.vectors, ordinal % group * task.tokens + token, width)
            slot = pointer(row.log + 2 * (task.head * row.log_size + ordinal % row.log_size) * width, np.uint16)
            for i in range(width):
                slot[i] = to_bfloat16(query[i] * f32(scale)) if seen else 0


@kernel
def _merge(call: Record, task: Task, partials: Array) -> None:
    """Combine a task's items, [items, block, width + 2], into its rows of the output."""
    items, width = partials.shape[0], partials.shape[2] - 2
    shares = np.ones(items, f32)
    for r in range(task.taken):
        total = f32(1)
        if call.mode == ATTEND:
            for item in range(items):
                shares[item] = partials[item, r, -2]
            exponentiate(shares)
            total = f32(0)
            for item in range(items):
                total += shares[item] * partials[item, r, -1]
        out = _vector(call, task, call.out, task.first + r, width)
        for i in range(width):
            out[i] = 0
        for item in range(items):
            share = shares[item] / total if total != 0 else f32(0)
            for i in range(width):
                out[i] += share * partials[item, r, i]


@kernel
def _work(
    counter: Array, calls: Array, sides: Array, scale: float, owners: Array, partials: Array, done: Array
) -> None:
    call, (heads, blocks, items) = calls[0], partials.shape[:3]
    has_pages = sides[VALUES if call.mode == WEIGHTED_SUM else KEYS].page != 0  # or else that side stays exact
    logit_scale = scale if call.mode == ATTEND else 1.0
    ticket = take(counter)
    while ticket < heads * items * blocks:
        # Blocks are innermost, so that they meet a split while it is still in cache.
        head, item, block = ticket // (items * blocks), ticket // blocks % items, ticket % blocks
        task, own = _task(call, owners[item], head, block), partials[head, block]
        row = row_of(call.table, task.row)
        first = row.first_split + task.row
        last = first + row.splits  # the exact tokens' item
        if task.taken > 0:
            if item < last and has_pages:
                _split_item(call, sides, task, split_of(call.table, call.rows, item - task.row), logit_scale, own[item])
            elif item == last and call.mode != LOGITS:
                _exact_item(call, sides, task, logit_scale, own[last])
            if item == last and call.notes and block == 0:
                _note(call, task, sides[KEYS].width, scale)
            if take(done[task.row, head, block:]) == row.splits:
                if call.mode == LOGITS:  # where a pin's logit replaces its packed copy's
                    _exact_item(call, sides, task, logit_scale, own[last])
                else:
                    _merge(call, task, own[first : last + 1])
        ticket = take(counter)


@kernel
def scratch_for(calls: Array, sides: Array) -> tuple[Array, Array, Array]:
    """What the threads of one launch share: each item's row, its partial results, and each task's finished items."""
    call = calls[0]
    last = row_of(call.table, call.rows - 1)
    owners = np.empty(last.first_split + last.splits + call.rows, np.int64)
    for index in range(call.rows):
        row = row_of(call.table, index)
        owners[row.first_split + index :][: row.splits + 1] = index
    blocks = -(-call.group * (call.tokens if call.starts else call.queries) // call.block)
    partials = np.zeros((call.heads, blocks, len(owners), call.block, sides[VALUES].width + 2), f32)
    return owners, partials, np.zeros((call.rows, call.heads, blocks), np.int64)


@kernel
def attend(
    team: Team, counter: Array, calls: Array, sides: Array, scale: float, owners: Array, partials: Array, done: Array
) -> None:
    """`calls` holds one CALL, and `sides` the ROUTINES of keys and of values."""
    in_parallel(team, _work, (counter, calls, sides, scale, owners, partials, done))
