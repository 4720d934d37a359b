"""Triton kernels that move tokens: into the windows, and out of a layer for dequantizing."""

import triton
import triton.language as tl

from turboquant_hf.format import notes
from turboquant_hf.kernels.gpu import addressing as at
from turboquant_hf.kernels.gpu import bases, codes
from turboquant_hf.kernels.gpu.addressing import END, KEYS, LIMIT, MARKS, OWNER, PAGES, ROW_WORDS, VALUES, Layer
from turboquant_hf.kernels.gpu.codes import PAGE, Codebooks
from turboquant_hf.kernels.gpu.launching import Strided

UNSEEN = tl.constexpr(notes.UNSEEN)
# Of exact tokens, that a program copies at once.
SLOTS, SLOT_CHANNELS = tl.constexpr(64), tl.constexpr(32)


@triton.jit
def _copy_token(
    source: tl.tuple, token: tl.tensor, record: tl.tensor, position: tl.tensor, SIZES: tl.constexpr, SIDE: tl.constexpr
) -> None:
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    WIDTH: tl.constexpr = SIZES.width
    window, shift = at.window_of(record, head, WIDTH, source.data.dtype.element_ty, SIDE)
    vector = source.data + row * source.strides[0] + head * source.strides[1] + token.to(tl.int64) * source.strides[2]
    for first in tl.static_range(0, WIDTH, 128):
        channels = first + tl.arange(0, 128)
        wanted = channels < tl.where(head < SIZES.heads, WIDTH, 0)
        tl.store(window + (position - shift) * WIDTH + channels, tl.load(vector + channels, wanted), wanted)


@triton.jit
def append(
    layer: Layer,
    keys: Strided,
    values: Strided,
    starts: tl.tensor,  # or None
    tokens: tl.int32,
    KEY_SIZES: tl.constexpr,
    VALUE_SIZES: tl.constexpr,
) -> None:
    """A program for each row and head. It alone reads its copy of the length, and so may advance it."""
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    record, own = layer.table + row * ROW_WORDS, layer.lengths + row * layer.heads + head
    first, count = tl.full((), 0, tl.int64), tokens.to(tl.int64)
    if starts is not None:
        first = tl.load(starts + row)
        count = tl.load(starts + row + 1) - first
    length, marks = tl.load(own), tl.load(record + MARKS)
    token, fitting = tl.full((), 0, tl.int64), tl.minimum(count, tl.load(record + LIMIT) - length)
    while token < fitting:
        _copy_token(keys, first + token, record, length + token, KEY_SIZES, KEYS)
        _copy_token(values, first + token, record, length + token, VALUE_SIZES, VALUES)
        mark = marks.to(tl.pointer_type(tl.int16)) + length + token - tl.load(record + END)
        tl.store(mark, tl.full((), UNSEEN, tl.int16), (marks != 0) & (head == 0))
        token += 1
    tl.debug_barrier()  # every thread has read the length
    tl.store(own, length + count)


@triton.jit
def _store_tokens(
    out: tl.tuple,
    row: tl.tensor,
    columns: tl.tensor,
    channels: tl.tensor,
    tile: tl.tensor,
    size: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    vectors = out.data + row * out.strides[0] + tl.program_id(1).to(tl.int64) * out.strides[1]
    targets = vectors + columns.to(tl.int64)[:, None] * out.strides[2] + channels[None, :]
    wanted = ((columns >= 0) & (columns < size))[:, None] & (channels < WIDTH)[None, :]
    tl.store(targets, tile.to(out.data.dtype.element_ty), wanted)


@triton.jit
def dequantize_splits(
    layer: Layer,
    out: Strided,
    origin: tl.int32,
    size: tl.int32,
    first_head: tl.int32,
    books: Codebooks,
    PIECES: tl.constexpr,
    WIDTH: tl.constexpr,
    SIDE: tl.constexpr,
    CHANNELS: tl.constexpr,  # a program
) -> None:
    """A channel of a token is its logit under that column of the basis."""
    PADDED: tl.constexpr = (WIDTH + 15) // 16 * 16
    split, head = at.my_split(layer), (first_head + tl.program_id(1)).to(tl.int64)
    if tl.load(split + PAGES) == 0:
        return
    frame = at.frame_of(split, head, WIDTH, PIECES, SIDE)
    channels, columns = tl.program_id(2) * CHANNELS + tl.arange(0, CHANNELS), ()
    for i in tl.static_range(len(PIECES)):
        columns += (bases.load_basis(frame.basis, codes.columns_of(PIECES[i])[:, None], channels[None, :], PADDED),)
    columns, unit = codes.narrow_queries(columns, frame.plan, PIECES)
    entries, position, stop = at.pages_of(layer, split)
    while position < stop:
        page, positions = at.codes_of(entries, frame, SIDE), tl.arange(0, PAGE) + position
        tile = codes.score_page(page, codes.load_words(page, frame.plan, books, PIECES), books, columns, PIECES)
        mean = tl.load(at.mean_of(entries, head, WIDTH, SIDE) + channels, channels < PADDED, other=0.0)
        tile = tile * unit[None, :] + mean.to(tl.float32)[None, :]
        _store_tokens(
            out, tl.load(split + OWNER), tl.where(positions < stop, positions - origin, -1), channels, tile, size, WIDTH
        )
        entries, position = at.next_page(entries), position + PAGE


@triton.jit
def dequantize_exact(
    layer: Layer,
    out: Strided,
    origin: tl.int32,
    size: tl.int32,
    first_head: tl.int32,
    WIDTH: tl.constexpr,
    SIDE: tl.constexpr,
) -> None:
    """The grid is (rows, heads, blocks of slots). A pin replaces its packed copy."""
    row, head = tl.program_id(0).to(tl.int64), (first_head + tl.program_id(1)).to(tl.int64)
    record, length = layer.table + row * ROW_WORDS, tl.load(layer.lengths + row * layer.heads)
    slots = tl.program_id(2) * SLOTS + tl.arange(0, SLOTS)
    for channel in range(0, WIDTH, SLOT_CHANNELS):
        channels = channel + tl.arange(0, SLOT_CHANNELS)
        positions, tile = at.load_exact(record, head, length, slots, channels, WIDTH, out.data.dtype.element_ty, SIDE)
        _store_tokens(out, row, positions - origin, channels, at.checked(tile, record, length), size, WIDTH)
