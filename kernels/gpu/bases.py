"""Triton helpers that take queries into a split's coordinates, and summed values out of them."""

import triton
import triton.language as tl

from turboquant_hf.kernels.gpu import addressing as at
from turboquant_hf.kernels.gpu import codes
from turboquant_hf.kernels.gpu.addressing import KEYS, VALUES
from turboquant_hf.kernels.gpu.codes import CHUNK

# Channels per step of a change of basis. It runs once a program, so it is kept small, not fast.
CHANNELS = tl.constexpr(16)


@triton.jit
def load_queries(starts: tl.tensor, channels: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.load(starts[None, :] + channels[:, None], channels[:, None] < WIDTH, other=0.0).to(tl.float32)


@triton.jit
def coded_queries(starts: tl.tensor, basis: tl.tensor, PIECES: tl.constexpr, SHAPE: tl.constexpr) -> tl.tuple:
    """Queries go into the keys' coordinates; keys never come out of them. Returns what `narrow_queries` does."""
    BLOCK: tl.constexpr = SHAPE.block
    PADDED: tl.constexpr = (SHAPE.key_width + 15) // 16 * 16
    coded = ()
    for i in tl.static_range(len(PIECES)):
        piece = tl.zeros((PIECES[i].chunks * CHUNK, BLOCK), tl.float32)
        for channel in range(0, PADDED, CHANNELS):
            step = channel + tl.arange(0, CHANNELS)
            tile = codes.load_basis(basis, codes.columns_of(PIECES[i])[:, None], step[None, :], PADDED)
            part = load_queries(starts, step, SHAPE.key_width)
            piece = tl.dot(tile, part, piece, input_precision=SHAPE.precision)
        coded += (piece,)
    return codes.narrow_queries(coded, PIECES)


@triton.jit
def mean_logits(entries: tl.tensor, head: tl.tensor, plain: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """What a page's mean adds to each query's logits."""
    channels = tl.arange(0, SHAPE.key_tile)
    present = channels < (SHAPE.key_width + 15) // 16 * 16
    mean = tl.load(at.mean_of(entries, head, SHAPE.key_width, KEYS) + channels, present, other=0.0)
    return tl.sum(plain * mean.to(tl.float32)[:, None], 0)


@triton.jit
def store_values(
    out: tl.tensor,
    layer: tl.tuple,
    sums: tl.tuple,
    unit: tl.tensor,  # [block]
    total: tl.tensor,  # [block], of the weights
    PIECES: tl.constexpr,
    SHAPE: tl.constexpr,
) -> None:
    """Values come out of their coordinates once, here."""
    PADDED: tl.constexpr = (SHAPE.value_width + 15) // 16 * 16
    split, head = at.my_split(layer), tl.program_id(1).to(tl.int64)
    basis = at.frame_of(split, head, SHAPE.value_width, PIECES, VALUES)[0]
    mean = at.mean_of(at.pages_of(layer, split)[0], head, SHAPE.value_width, VALUES)
    for channel in range(0, PADDED, CHANNELS):
        step = channel + tl.arange(0, CHANNELS)
        result = tl.load(mean + step).to(tl.float32)[:, None] * total[None, :]
        for i in tl.static_range(len(PIECES)):
            back = codes.load_basis(basis, codes.columns_of(PIECES[i])[None, :], step[:, None], PADDED)
            rotated = sums[i] * (unit * PIECES[i].gain)[None, :]
            result = tl.dot(back, rotated, result, input_precision=SHAPE.precision)
        tl.store(out[None, :] + step[:, None] * SHAPE.block, result, step[:, None] < SHAPE.value_width)
