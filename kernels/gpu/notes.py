"""Marking a step's tokens and logging their queries, as `format.notes` defines."""

import triton
import triton.language as tl

from turboquant_hf.format import notes
from turboquant_hf.kernels.gpu import addressing as at
from turboquant_hf.kernels.gpu.addressing import END, LIMIT, LOG, LOG_SIZE, MARKS

HIDDEN, SEEN, LOG_SPACING = tl.constexpr(notes.HIDDEN), tl.constexpr(notes.SEEN), tl.constexpr(notes.LOG_SPACING)


@triton.jit
def note(
    call: tl.tuple,
    work: tl.tuple,
    queries: tl.tuple,
    mask: tl.tuple,
    scale: tl.tensor,
    MARK: tl.constexpr,
    SHAPE: tl.constexpr,
) -> None:
    """A head's first block does it."""
    marks, size = tl.load(work.record + MARKS), tl.load(work.record + LOG_SIZE)
    is_mine = (call.notes != 0) & (tl.program_id(2) == 0) & (marks != 0) & (work.length <= tl.load(work.record + LIMIT))
    log, channels = at.aligned(tl.load(work.record + LOG), tl.bfloat16), tl.arange(0, SHAPE.key_tile)
    token = 0
    while is_mine & (token < work.tokens):
        position, seen = work.length - work.tokens + token, is_mine
        if mask is not None:
            entry = tl.load(at.vectors_of(mask, call, work, token) + position - call.origin)
            seen = entry != 0 if entry.dtype == tl.uint8 else entry.to(tl.float32) > -1e4
        if MARK:
            slot = marks.to(tl.pointer_type(tl.int16)) + position - tl.load(work.record + END)
            tl.store(slot, tl.where(seen, SEEN, HIDDEN).to(tl.int16), work.head == 0)
        if (position % LOG_SPACING == 0) & (size > 0):
            ordinal = position // LOG_SPACING
            which = ordinal % (call.group * work.queries // work.tokens) * work.tokens + token
            query = tl.load(
                at.vectors_of(queries, call, work, which) + channels,
                channels < tl.where(seen, SHAPE.key_width, 0),
                other=0.0,
            )
            target = log + (work.head * size + ordinal % size) * SHAPE.key_width + channels
            tl.store(target, (query.to(tl.float32) * scale).to(tl.bfloat16), channels < SHAPE.key_width)
        token += 1
