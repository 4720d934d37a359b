"""What the CPU's attention kernel is told, and how it reads queries and masks.

Tensors arrive as addresses, and records as bytes: making arrays at each step would cost more than a short context.
"""

from struct import Struct
from typing import NamedTuple

import numpy as np

from turboquant_hf.format.notes import HIDDEN, LOG_SPACING, SEEN
from turboquant_hf.kernels.cpu.copying import row_of
from turboquant_hf.kernels.cpu.intrinsics import pointer
from turboquant_hf.kernels.cpu.jit import kernel
from turboquant_hf.kernels.cpu.loops import Array, Record, f32, from_bfloat16, to_bfloat16, zeros
from turboquant_hf.kernels.tables import record

ATTEND, LOGITS, WEIGHTED_SUM = range(3)


class Routines(NamedTuple):
    """One side's, by address, for a block of queries."""

    width: int
    itemsize: int
    exact: int
    softmax: int
    soften: int
    padded: int = 0
    columns: int = 0
    lanes: int = 0
    depth: int = 0  # of the form, where bytes are multiplied
    floats: int = 0  # the page's, for whatever is not multiplied as bytes
    integers: int = 0
    basis: int = 0
    mean: int = 0
    is_allotted: int = 0
    refined: int = 0  # as `exact`, for float32
    heights: int = 0  # and the plan, of `ladders`
    plan: int = 0


class Call(NamedTuple):
    """`tables.Queries` and its layer, in addresses and numbers."""

    mode: int
    table: int
    lengths: int
    lengths_stride: int
    rows: int
    heads: int
    sliding_window: int
    vectors: int  # contiguous, like `out`
    out: int
    itemsize: int  # of both: they are float32, or in attention may be bf16
    group: int
    queries: int
    block: int  # queries a task
    tokens: int
    origin: int
    size: int
    notes: int
    starts: int
    sinks: int  # float32
    scale: float
    softcap: float
    skip: float


class Masking(NamedTuple):
    """The rest of a call. Strides are in bytes."""

    mask: int = 0
    mask_is_bool: int = 0
    mask_row: int = 0
    mask_head: int = 0
    mask_query: int = 0


NO_MASK = Masking()
ROUTINES = record(*Routines._fields)
_FIELDS = {
    name: {int: "q", float: "f"}[kind] for name, kind in (Call.__annotations__ | Masking.__annotations__).items()
}
CALL, pack = np.dtype([*_FIELDS.items()], align=True), Struct("".join(_FIELDS.values())).pack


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
def task_of(call: Record, row: int, head: int, block: int) -> Task:
    queries, skipped, tokens = call.queries, 0, call.tokens
    if call.starts:
        skipped = pointer(call.starts, np.int64)[row]
        queries = tokens = pointer(call.starts, np.int64)[row + 1] - skipped
    first, length = block * call.block, pointer(call.lengths, np.int64)[row * call.lengths_stride]
    return Task(row, head, first, min(call.block, call.group * queries - first), queries, skipped, tokens, length)


@kernel
def vector_of(call: Record, task: Task, data: int, query: int, width: int) -> int:
    """The address of one of the head's queries, in a tensor shaped as `call.vectors`."""
    head = task.head if call.starts else task.row * call.heads + task.head
    index = (head * call.group + query // task.queries) * call.queries + task.skipped + query % task.queries
    return data + call.itemsize * index * width


@kernel
def _load_query(call: Record, task: Task, query: int, scale: float, out: Array) -> None:
    source = vector_of(call, task, call.vectors, query, len(out))
    if call.itemsize == 2:
        for i in range(len(out)):
            out[i] = from_bfloat16(pointer(source, np.uint16)[i]) * f32(scale)
    else:
        for i in range(len(out)):
            out[i] = pointer(source, np.float32)[i] * f32(scale)


@kernel
def load_queries(call: Record, task: Task, width: int, stride: int) -> Array:
    """The task's block, [block, stride], padded with zeros. They are scaled, unless the model will do that."""
    queries = zeros(call.block * stride).reshape(call.block, stride)
    for r in range(task.taken):
        _load_query(call, task, task.first + r, call.scale if call.mode == ATTEND else f32(1), queries[r, :width])
    return queries


@kernel
def store_output(call: Record, task: Task, query: int, vector: Array) -> None:
    target = vector_of(call, task, call.out, query, len(vector))
    if call.itemsize == 2:
        for i in range(len(vector)):
            pointer(target, np.uint16)[i] = to_bfloat16(vector[i])
    else:
        for i in range(len(vector)):
            pointer(target, np.float32)[i] = vector[i]


class Sight(NamedTuple):
    """The positions that the sliding window and causality leave a query, and its row of the mask, or 0."""

    start: int
    stop: int
    mask: int


@kernel
def sight_of(call: Record, task: Task, query: int) -> Sight:
    head, token = task.head * call.group + query // task.queries, query % task.queries
    own = task.length - task.tokens + (token if call.starts else 0)
    mask = call.mask + task.row * call.mask_row + head * call.mask_head + token * call.mask_query
    return Sight(max(own - call.sliding_window + 1, 0), own + 1 if call.starts else task.length, mask)


@kernel
def end_of_sight(call: Record, task: Task, start: int, stop: int) -> int:
    """Between two positions, that from which the task's queries see nothing. A prompt's see half of its tokens."""
    end = start
    for query in range(task.first + task.taken - 1, task.first - 1, -1):
        sight = sight_of(call, task, query)
        own, least, allowed = min(sight.stop, stop), max(end, sight.start), sight.mask - call.origin
        while call.mask_is_bool and own > least and not pointer(allowed, np.uint8)[own - 1]:
            is_word = (allowed + own) % 8 == 0 and own - 8 >= least
            own -= 8 if is_word and not pointer(allowed + own - 8, np.uint64)[0] else 1
        end = max(end, own)
    return end


@kernel
def hide(call: Record, sight: Sight, position: int, scores: int, count: int) -> None:
    """Apply all three to so many scores at an address, the first of which is for `position`."""
    start = min(max(sight.start - position, 0), count)
    stop = max(min(sight.stop - position, count), start)
    for i in range(start):
        pointer(scores, np.float32)[i] = -np.inf
    for i in range(stop, count):
        pointer(scores, np.float32)[i] = -np.inf
    column, visible = position + start - call.origin, pointer(scores + 4 * start, np.float32)
    if sight.mask and call.mask_is_bool:
        allowed, least = pointer(sight.mask + column, np.uint8), np.uint8(1)
        for i in range(stop - start):
            least = min(least, allowed[i])
        for i in range(0 if least else stop - start):  # Masked stores are slow, and most runs need none.
            visible[i] = visible[i] if allowed[i] else f32(-np.inf)
    elif sight.mask:
        bias = pointer(sight.mask + 4 * column, np.float32)
        for i in range(stop - start):
            visible[i] += bias[i]


@kernel
def exchange(call: Record, task: Task, query: int, position: int, scores: Array) -> None:
    """For eager attention: hand out one query's logits, or read its weights, from `position` on."""
    data = call.out if call.mode == LOGITS else call.vectors
    columns = pointer(vector_of(call, task, data, query, call.size), np.float32)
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
def pins_of(call: Record, task: Task, side: int) -> Array:
    row = row_of(call.table, task.row)
    pins = np.empty(row.windows[side].pinned, np.int64)
    for i in range(len(pins)):
        pins[i] = pointer(row.pins, np.int32)[task.head * len(pins) + i]
    return pins


@kernel
def note(call: Record, task: Task, width: int) -> None:
    """Mark the new tokens and log their queries, as `format.notes` defines."""
    row, query = row_of(call.table, task.row), np.empty(width, f32)
    for token in range(task.tokens if row.marks and task.length <= row.limit else 0):
        position, query[0] = task.length - task.tokens + token, 0
        hide(call, sight_of(call, task, token), position, np.int64(query.ctypes.data), 1)
        seen = query[0] > -1e4
        if call.mode == ATTEND and task.head == 0:
            pointer(row.marks, np.int16)[position - row.end] = SEEN if seen else HIDDEN
        if row.log_size and position % LOG_SPACING == 0:
            ordinal, group = position // LOG_SPACING, call.group * task.queries // task.tokens
            _load_query(call, task, ordinal % group * task.tokens + token, call.scale, query)
            slot = pointer(row.log + 2 * (task.head * row.log_size + ordinal % row.log_size) * width, np.uint16)
            for i in range(width):
                slot[i] = to_bfloat16(query[i]) if seen else 0
