"""Flash decoding on the CPU, in Numba, around the vector routines of `cpu_simd`.

A task is one head and a block of query rows. Its work is cut into items, one for each split of
pages and one for the exact tokens. Threads take items from a shared counter, and whichever
finishes a task's last item merges them, in a fixed order.

Tensors arrive as addresses in records that are built once per snapshot: converting them to arrays
at every decode step would cost more than attending to a short context does.
"""

from typing import Any

import numpy as np

from turboquant_hf.kernels.cpu_intrinsics import bits_of_float, fetch_add, float_from_bits, pointer, run
from turboquant_hf.kernels.cpu_jit import kernel
from turboquant_hf.kernels.cpu_threads import Team, in_parallel
from turboquant_hf.layout import PAGE

Array = np.ndarray
Record = Any
f32 = np.float32


def _record(names: str) -> np.dtype:
    return np.dtype([(name, np.int64) for name in names.split()])


# Strides are in bytes, and 0 along an axis that is shared.
PACKED = _record(
    "page_routine dense_routine lanes table head_stride first end columns padded"
    " means means_head means_segment means_page bases bases_choice bases_head choices segments"
)
EXACT = _record("dense_routine data head_stride width pins pin_count start")
CALL = _record(
    "query out batch heads rows queries block offset length"
    " mask mask_is_bool mask_batch mask_head mask_query mask_column"
)


@kernel
def take(counter: Array) -> int:
    """A number that no other thread gets from the int64 at `counter[0]`."""
    return fetch_add(np.int64(counter.ctypes.data))


@kernel
def _scratch(count: int) -> Array:
    """Floats that start on a cache line."""
    raw = np.empty(count + 16, f32)
    skip = (-np.int64(raw.ctypes.data) % 64) // 4
    return raw[skip : skip + count]


@kernel
def _exponentiate(scores: Array) -> tuple[Any, Any]:
    """Replace scores by exp(score - their maximum). Returns that maximum and the new sum."""
    # Integer maxima vectorise, and float maxima that respect NaN do not.
    highest = np.int32(-0x7F800001)  # minus infinity
    for i in range(len(scores)):
        bits = bits_of_float(scores[i])
        highest = max(highest, np.int32(bits ^ ((bits >> 31) & 0x7FFFFFFF)))
    peak = float_from_bits(np.int32(highest ^ ((highest >> 31) & 0x7FFFFFFF)))
    shift = f32(0) if peak == -np.inf else peak
    total = f32(0)
    for i in range(len(scores)):
        # Weights under 2^-60 become zero, before they can turn into slow denormals.
        x = (scores[i] - shift) * f32(1.442695041)
        whole = np.rint(x if x > f32(-60) else f32(-60))
        t = (x - whole) * f32(0.693147181)
        series = f32(1 / 6) + t * (f32(1 / 24) + t * (f32(1 / 120) + t * f32(1 / 720)))
        series = f32(1) + t * (f32(1) + t * (f32(1 / 2) + t * series))
        power = float_from_bits(np.int32((np.int32(whole) + 127) << 23))
        weight = f32(0) if x < f32(-60) else series * power
        scores[i] = weight
        total += weight
    return peak, total


@kernel
def _apply_mask(call: Record, head: int, row: int, position: int, scores: Array) -> None:
    """Mask one query row's scores, the first of which is for `position`."""
    hidden = min(max(call.offset - position, 0), len(scores))
    scores[:hidden] = -np.inf
    if not call.mask:
        return
    batch, query_head = head // call.heads, ((head % call.heads) * call.rows + row) // call.queries
    address = call.mask + batch * call.mask_batch + query_head * call.mask_head
    address += row % call.queries * call.mask_query + (position + hidden - call.offset) * call.mask_column
    visible = scores[hidden:]
    if call.mask_is_bool:
        allowed = pointer(address, np.uint8)
        for i in range(len(visible)):
            visible[i] = visible[i] if allowed[i] else f32(-np.inf)
    else:
        bias = pointer(address, np.float32)
        for i in range(len(visible)):
            visible[i] += bias[i]


@kernel
def _run_pages(side: Record, head: int, split: Array, operand: int, result: int, n: int, scoring: bool) -> None:
    """Run a side's page routine over a split. Its tokens are in `result` if scoring, else in `operand`."""
    table, first, count = pointer(side.table, np.int64), split[0] - side.first, split[1]
    for i in range(count):
        page = table[first + i] + head * side.head_stride
        ahead = table[first + min(i + 1, count - 1)] + head * side.head_stride
        if scoring:
            run(side.page_routine, page, ahead, operand, result + 4 * PAGE * i, n)
        else:
            run(side.page_routine, page, ahead, operand + 4 * PAGE * i, result, n)


@kernel
def _sum_pages(side: Record, head: int, split: Array, weights: int, stride: int, out: Array) -> None:
    """The weighted sums of a split's scaled levels, into `out`, which is [rows * columns]."""
    lanes = _scratch(len(out) * side.lanes)
    lanes[:] = 0
    _run_pages(side, head, split, weights, lanes.ctypes.data, stride, False)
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


@kernel
def _basis(side: Record, heads: int, head: int, segment: int) -> int:
    choice = pointer(side.choices, np.int32)[head // heads * side.segments + segment]
    return side.bases + choice * side.bases_choice + head % heads * side.bases_head


@kernel
def _mean(side: Record, head: int, segment: int, page: int) -> int:
    shared = side.means + head * side.means_head
    return shared + segment * side.means_segment + (page - side.first) * side.means_page


@kernel
def _load_queries(call: Record, head: int, row: int, width: int, stride: int, scale: float) -> Array:
    """A block of scaled queries, [block, stride], padded with zeros."""
    queries = np.zeros((call.block, stride), f32)
    source = pointer(call.query + 4 * (head * call.rows + row) * width, np.float32)
    for r in range(min(call.block, call.rows - row)):
        for i in range(width):
            queries[r, i] = source[r * width + i] * f32(scale)
    return queries


@kernel
def _attend_split(
    call: Record, packed: Array, exact: Record, head: int, row: int, split: Array, scale: float, out: Array
) -> None:
    """Attend to one split. Each row of `out` gets the weighted values, the peak and the weights' sum."""
    keys, values = packed[0], packed[1]
    page, count, segment = split[0], split[1], split[2]
    start, block = page * PAGE, call.block
    used = min(count * PAGE, keys.end - start)
    queries = _load_queries(call, head, row, exact.width, keys.padded, scale)
    coded, shifts = _scratch(block * keys.columns), np.empty(block, f32)
    basis = _basis(keys, call.heads, head, segment)
    run(keys.dense_routine, basis, 0, queries.ctypes.data, coded.ctypes.data, keys.columns)

    # Rows a power of two apart would compete for the same cache sets.
    stride = count * PAGE + 16
    scores = _scratch(block * stride).reshape(block, stride)
    for i in range(count):
        run(keys.dense_routine, _mean(keys, head, segment, page + i), 0, queries.ctypes.data, shifts.ctypes.data, 1)
        for r in range(block):
            scores[r, i * PAGE : (i + 1) * PAGE] = shifts[r]
    _run_pages(keys, head, split, coded.ctypes.data, scores.ctypes.data, stride, True)

    pins = pointer(exact.pins + 4 * head * exact.pin_count, np.int32)
    for r in range(min(block, call.rows - row)):
        for i in range(exact.pin_count):
            if start <= pins[i] < start + used:
                scores[r, pins[i] - start] = -np.inf
        _apply_mask(call, head, row + r, start, scores[r, :used])
        out[r, -2], out[r, -1] = _exponentiate(scores[r, :used])
        scores[r, used:] = 0

    sums, rotated = _scratch(block * values.columns), np.empty((block, values.padded), f32)
    _sum_pages(values, head, split, scores.ctypes.data, stride, sums)
    basis = _basis(values, call.heads, head, segment)
    run(values.dense_routine, basis, 0, sums.ctypes.data, rotated.ctypes.data, values.columns)
    mean = pointer(_mean(values, head, segment, page), np.uint16)
    for r in range(block):
        total = out[r, -1]
        for i in range(out.shape[1] - 2):
            out[r, i] = rotated[r, i] + total * float_from_bits(np.int32(np.int32(mean[i]) << 16))


@kernel
def _attend_exact(call: Record, exact: Array, head: int, row: int, scale: float, out: Array) -> None:
    """The same for the pinned tokens and the window."""
    keys, values = exact[0], exact[1]
    count = keys.pin_count + call.length - keys.start
    queries = _load_queries(call, head, row, keys.width, keys.width, scale)
    scores, sums = np.empty((call.block, count), f32), np.empty((call.block, values.width), f32)
    run(keys.dense_routine, keys.data + head * keys.head_stride, 0, queries.ctypes.data, scores.ctypes.data, count)
    pins = pointer(keys.pins + 4 * head * keys.pin_count, np.int32)
    for r in range(min(call.block, call.rows - row)):
        for i in range(keys.pin_count):
            _apply_mask(call, head, row + r, pins[i], scores[r, i : i + 1])
        _apply_mask(call, head, row + r, keys.start, scores[r, keys.pin_count :])
        out[r, -2], out[r, -1] = _exponentiate(scores[r])
    source = values.data + head * values.head_stride
    run(values.dense_routine, source, 0, scores.ctypes.data, sums.ctypes.data, count)
    for r in range(call.block):
        for i in range(values.width):
            out[r, i] = sums[r, i]


@kernel
def _merge(call: Record, head: int, row: int, partials: Array) -> None:
    """Combine a task's items, [items, block, width + 2], into its output rows."""
    items, width = partials.shape[0], partials.shape[2] - 2
    shares = np.empty(items, f32)
    for r in range(min(call.block, call.rows - row)):
        for item in range(items):
            shares[item] = partials[item, r, -2]
        _exponentiate(shares)
        total = f32(0)
        for item in range(items):
            total += shares[item] * partials[item, r, -1]
        out = pointer(call.out + 4 * (head * call.rows + row + r) * width, np.float32)
        for i in range(width):
            out[i] = 0
        for item in range(items if total != 0 else 0):
            share = shares[item] / total
            for i in range(width):
                out[i] += share * partials[item, r, i]


@kernel
def _attend_items(
    counter: Array, calls: Array, packed: Array, exact: Array, splits: Array, scale: float, partials: Array, done: Array
) -> None:
    call, (tasks, items) = calls[0], partials.shape[:2]
    blocks = tasks // (call.batch * call.heads)
    ticket = take(counter)
    while ticket < tasks * items:
        # Row blocks are innermost, so that they meet a split while it is still in cache.
        head, item, block = ticket // (items * blocks), ticket // blocks % items, ticket % blocks
        task, row = head * blocks + block, block * call.block
        if item < len(splits):
            _attend_split(call, packed, exact[0], head, row, splits[item], scale, partials[task, item])
        else:
            _attend_exact(call, exact, head, row, scale, partials[task, item])
        if take(done[task:]) == items - 1:
            _merge(call, head, row, partials[task])
        ticket = take(counter)


@kernel
def attend(
    team: Team,
    counter: Array,
    calls: Array,
    packed: Array,
    exact: Array,
    splits: Array,
    scale: float,
    partials: Array,
    done: Array,
) -> None:
    """`calls` holds one CALL; `packed` and `exact` hold the keys' record, then the values'.

    The last two are scratch, and start as zeros: [tasks, items, block, width + 2], and each task's finished items.
    """
    in_parallel(team, _attend_items, (counter, calls, packed, exact, splits, scale, partials, done))


@kernel
def _product_item(sides: Array, head: int, split: Array, operand: Array, result: Array, scoring: bool) -> None:
    side = sides[0]
    offset = 4 * PAGE * (split[0] - side.first)
    if scoring:
        result[:, offset // 4 : offset // 4 + split[1] * PAGE] = 0
        _run_pages(side, head, split, operand.ctypes.data, result.ctypes.data + offset, result.shape[1], True)
    else:
        _sum_pages(side, head, split, operand.ctypes.data + offset, operand.shape[1], result.reshape(-1))


@kernel
def _product_items(counter: Array, sides: Array, splits: Array, operand: Array, result: Array, scoring: bool) -> None:
    heads, blocks = operand.shape[:2]
    item = take(counter)
    while item < heads * len(splits):
        head, index = item // len(splits), item % len(splits)
        source, target = (splits[index, 2], 0) if scoring else (0, index)
        for block in range(blocks):
            operands, results = operand[head, block, source], result[head, block, target]
            _product_item(sides, head, splits[index], operands, results, scoring)
        item = take(counter)


@kernel
def products(
    team: Team, counter: Array, sides: Array, splits: Array, operand: Array, result: Array, scoring: bool
) -> None:
    """Either half of attention alone, on arrays [heads, row blocks, parts, block, n].

    Scoring reads a part for each segment and writes a single one. Summing reads a single part and
    writes one for each split.
    """
    in_parallel(team, _product_items, (counter, sides, splits, operand, result, scoring))


@kernel
def unpack(routine: int, words: Array, out: Array) -> None:
    """Pages [pages, batch, heads, rows, PAGE] to scaled levels [batch, heads, columns, tokens]."""
    for page, batch, head in np.ndindex(words.shape[:3]):
        target = out[batch, head].ctypes.data + 4 * PAGE * page
        run(routine, words[page, batch, head].ctypes.data, 0, 0, target, out.shape[3])
