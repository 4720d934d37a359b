"""Numba kernels that move tokens: into the windows, and out of a layer for dequantizing."""

from struct import Struct

import numpy as np

from turboquant_hf.format.layout import PAGE
from turboquant_hf.format.notes import UNSEEN
from turboquant_hf.format.refined import BITS, GRID_ROWS, SHIFTS
from turboquant_hf.kernels.cpu.intrinsics import copy_bytes, pointer, record_at, run
from turboquant_hf.kernels.cpu.jit import kernel
from turboquant_hf.kernels.cpu.loops import Array, Record, f32, from_bfloat16, parts_of, scale_rows, scratch
from turboquant_hf.kernels.tables import ENTRY, ROW, SPLIT, record

ROW_BYTES, SPLIT_BYTES, ENTRY_BYTES = ROW.itemsize, SPLIT.itemsize, ENTRY.itemsize
# A tensor [rows, heads, count, width], whose last stride is 1.
TOKENS = record("data", "itemsize", "rows", "heads", "count", "width", "row_stride", "head_stride", "token_stride")
pack_tokens = Struct("q" * (TOKENS.itemsize // 8)).pack


@kernel
def row_of(table: int, row: int) -> Record:
    return record_at(table + row * ROW_BYTES, ROW)


@kernel
def split_of(table: int, rows: int, index: int) -> Record:
    return record_at(table + rows * ROW_BYTES + index * SPLIT_BYTES, SPLIT)


@kernel
def entry_of(table: int, split: Record, page: int, side: int) -> Record:
    return record_at(table + 8 * split.entries + (2 * page + side) * ENTRY_BYTES, ENTRY)


@kernel
def _vector(tokens: Record, row: int, head: int, token: int) -> int:
    """A ragged batch has one row for all."""
    place = row % tokens.rows * tokens.row_stride + head * tokens.head_stride + token * tokens.token_stride
    return tokens.data + place * tokens.itemsize


@kernel
def append(table: int, lengths: int, rows: int, copies: int, tokens: bytes, starts: int) -> None:
    """`tokens` holds the TOKENS of keys and of values. `lengths` is [rows, copies], and `starts` an address or 0."""
    sources = np.frombuffer(tokens, TOKENS)
    for index in range(rows):
        row, own = row_of(table, index), pointer(lengths + 8 * index * copies, np.int64)
        length, first, count = own[0], 0, sources[0].count
        if starts:
            first = pointer(starts, np.int64)[index]
            count = pointer(starts, np.int64)[index + 1] - first
        fitting = min(count, row.limit - length)
        for side in range(2):
            source, window = sources[side], row.windows[side]
            size = source.width * source.itemsize
            for head in range(source.heads):
                slot = head * window.slots + window.pinned + length - window.start
                for token in range(fitting):
                    copy_bytes(window.tokens + (slot + token) * size, _vector(source, index, head, first + token), size)
        for token in range(fitting if row.marks else 0):
            pointer(row.marks, np.int16)[length - row.end + token] = UNSEEN
        for copy in range(copies):
            own[copy] += count


@kernel
def refined_of(row: Record, head: int, side: int, width: int) -> Array:
    """A head's refined pins, [pins, width] in float32."""
    words = pointer(row.refined_words + 2 * head * (GRID_ROWS + row.refined) * width, np.uint16)
    shift, mask, out = np.int32(SHIFTS[side]), np.int32(2 ** BITS[side] - 1), scratch(row.refined * width)
    lowest, steps = scratch(width), scratch(width)
    for i in range(width):
        lowest[i], steps[i] = (
            from_bfloat16(words[2 * side * width + i]),
            from_bfloat16(words[(2 * side + 1) * width + i]),
        )
    for pin in range(row.refined):
        own, first = out[pin * width : (pin + 1) * width], (GRID_ROWS + pin) * width
        for i in range(width):
            own[i] = lowest[i] + steps[i] * f32(np.int32(np.int32(words[first + i]) >> shift & mask))
    return out.reshape(row.refined, width)


@kernel
def read_refined(table: int, index: int, side: int, first_head: int, positions: Array, vectors: Array) -> None:
    """Of some of a row's heads: [heads, pins], and [heads, pins, width]."""
    row = row_of(table, index)
    for head in range(len(vectors)):
        pins = pointer(row.pins + 4 * (first_head + head) * row.windows[side].pinned, np.int32)
        found = refined_of(row, first_head + head, side, vectors.shape[2])
        for pin in range(row.refined):
            positions[head, pin] = pins[pin]
            copy_bytes(np.int64(vectors[head, pin].ctypes.data), np.int64(found[pin].ctypes.data), 4 * found.shape[1])


@kernel
def copy_exact(table: int, lengths: Array, side: int, origin: int, first_head: int, tokens: bytes) -> None:
    """Write exact pins and recent tokens in their places in the TOKENS given."""
    out = np.frombuffer(tokens, TOKENS)[0]
    size = out.width * out.itemsize
    for index in range(len(lengths)):
        row = row_of(table, index)
        window, length = row.windows[side], min(lengths[index, 0], row.limit)
        for head in range(out.heads):
            pins = pointer(row.pins + 4 * (first_head + head) * window.pinned, np.int32)
            for slot in range(row.refined, window.pinned + length - window.start):
                position = pins[slot] if slot < window.pinned else window.start + slot - window.pinned
                if origin <= position < origin + out.count:
                    target = _vector(out, index, head, position - origin)
                    copy_bytes(target, window.tokens + ((first_head + head) * window.slots + slot) * size, size)
                    if lengths[index, 0] > row.limit:
                        pointer(target + size - 2, np.int16)[0] = 0x7FFF  # NaN, in any float


@kernel
def unpack(
    routine: int, is_allotted: bool, table: int, splits: Array, side: int, first_head: int, out: tuple[Array, ...]
) -> None:
    """The parts of the pages from `splits[0]` on, in float32.

    `out` has levels, bases and means: [heads, columns, tokens], [heads, columns, padded] and [heads, pages, padded].
    """
    levels, bases, means = out
    split, (heads, pages, padded) = splits[0], means.shape
    frame = split.frames[side]
    for head in range(heads):
        basis = frame.basis + (first_head + head) * frame.basis_stride
        parts, target = parts_of(basis, padded), bases[head].ravel()
        if is_allotted:
            for row in range(padded):
                factor = from_bfloat16(pointer(parts.coordinates, np.uint16)[row])
                for i in range(row * padded, (row + 1) * padded):
                    target[i] = pointer(basis, np.int8)[i] * factor
            scale_rows(bases[head], parts.channels)
        else:
            for i in range(len(target)):
                target[i] = from_bfloat16(pointer(basis, np.uint16)[i])
        for page in range(pages):
            entry = entry_of(table, split, page, side)
            codes = entry.codes + (first_head + head) * frame.codes_stride
            run(routine, codes, 0, 0, levels[head].ctypes.data + 4 * PAGE * page, levels.shape[2], parts.plan)
            mean = pointer(entry.mean + 2 * (first_head + head) * padded, np.uint16)
            for i in range(padded):
                means[head, page, i] = from_bfloat16(mean[i])
