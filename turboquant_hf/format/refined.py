"""Refined pins: much attended tokens in finer codes, at half the bytes of exact ones.

A head's are [GRID_ROWS + pins, width] words. Each word holds one channel of a key above the same channel of its value.
The first rows are bf16: each channel's lowest level and its step, for keys and then for values. So no basis is needed,
and a pin outlives its segment's.

Steps are powers of two and levels their multiples. So the pins that stay, when others come and go, are rounded again
only if a step grows, and their error never adds up.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

# For keys and for values. Keys have huge channels that queries hardly tell apart, and lose half the gain at 8 bits.
BITS = (10, 6)
SHIFTS = (BITS[1], 0)
GRID_ROWS = 4
# Pages with more bits than these can be as fine.
MOST_PAGE_BITS = 3
# A token so many times further from the others' mean than is usual would coarsen the grid for all.
_OUTLYING = 4


def suitable(sides: Sequence[Tensor], is_held: Tensor) -> Tensor:
    """[..., pins]: those held that may share a grid. Keys and values are [..., pins, width] in float32."""
    for vectors in sides:
        is_held = is_held & vectors.isfinite().all(-1)
        shares = (is_held / is_held.sum(-1, keepdim=True).clamp_min(1)).float()[..., None]
        vectors = vectors.where(is_held[..., None], 0)
        distances = (vectors - (shares * vectors).sum(-2, keepdim=True)).abs().sum(-1, keepdim=True)
        is_held = is_held & (distances <= _OUTLYING * (shares * distances).sum(-2, keepdim=True))[..., 0]
    return is_held


def _grid(vectors: Tensor, is_held: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """The lowest levels and the steps, both exact in bf16."""
    least = vectors.where(is_held, torch.inf).amin(-2, keepdim=True).nan_to_num(posinf=0)
    least = (least - least.abs() * 2**-7).bfloat16().float()
    span = (vectors - least).where(is_held, 0).amax(-2, keepdim=True)
    step = (span / (2**bits - 2)).maximum(least.abs() * 2**-20).clamp_min(2**-100)
    step = ((step.view(torch.int32) + 0x7FFFFF) & 0x7F800000).view(torch.float32)
    return (least / step).floor() * step, step


def encoded(sides: Sequence[Tensor], is_held: Tensor) -> Tensor:
    """Of `suitable` pins."""
    grids, codes, is_held = list[Tensor](), [], is_held[..., None]
    for vectors, bits, shift in zip(sides, BITS, SHIFTS, strict=True):
        lowest, step = _grid(vectors, is_held, bits)
        grids += lowest, step
        codes.append(((vectors - lowest) / step).round().where(is_held, 0).int() << shift)
    return torch.cat([torch.cat(grids, -2).bfloat16().view(torch.int16), (codes[0] | codes[1]).to(torch.int16)], -2)


def decoded(words: Tensor, side: int) -> Tensor:
    """[..., pins, width] in float32."""
    lowest, step = words[..., 2 * side : 2 * side + 2, :].view(torch.bfloat16).float().split(1, -2)
    return lowest + step * (words[..., GRID_ROWS:, :] >> SHIFTS[side] & 2 ** BITS[side] - 1)
