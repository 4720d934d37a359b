"""What each Triton kernel is compiled for, and with how many warps. All of it is made once."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import torch
import triton.language as tl
from triton import next_power_of_2

from turboquant_hf.format.layout import CHUNK, Group, Layout
from turboquant_hf.kernels.gpu.addressing import Shape
from turboquant_hf.kernels.gpu.codes import Codebooks
from turboquant_hf.kernels.gpu.encoding import Format
from turboquant_hf.kernels.tables import Side

# Three tensor-core passes give float32's accuracy. AMD has no such mode.
PRECISION = "ieee" if torch.version.hip else "tf32x3"
# Queries a program: a tensor-core tile's N, and the query group of most models.
BLOCK = 8
_DTYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}


class Sizes(NamedTuple):
    heads: int
    width: int


def warps_for(layouts: list[Layout], masked: bool = False) -> int:
    """Two warps spend the fewest instructions on barriers and reductions, if their registers suffice."""
    if any(layout.padded > 256 or not (layout.method.has_formula or layout.method.is_allotted) for layout in layouts):
        return 8
    simple = all(layout.padded <= 128 and not layout.sketch for layout in layouts)
    return 2 if simple and not masked and sum(layout.rows for layout in layouts) <= 60 else 4


class _Piece(tl.constexpr):
    """A group that the compiler passes between functions, and whose fields the interpreter can read."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self.value, name)


@dataclass(frozen=True)
class Pieces:
    """A layout's groups, cut to sizes that Triton allows. Triton 3.6 cannot take them as a tuple."""

    cut: tuple[Group, ...]

    def __len__(self) -> int:
        return len(self.cut)

    def __getitem__(self, index: int) -> _Piece:
        return _Piece(self.cut[index])


@cache
def pieces(layout: Layout, warps: int) -> Pieces:
    """At two chunks a warp, each thread loads 16 bytes at a time."""
    cut = []
    for group in layout.groups:
        done = 0
        while done < group.chunks:
            chunks = min(1 << ((group.chunks - done).bit_length() - 1), 2 * warps, 8)
            cut.append(
                replace(group, column=group.column + done * CHUNK, chunks=chunks, row=group.row + done * group.bits)
            )
            done += chunks
    return Pieces(tuple(cut))


@cache
def books(layout: Layout, device: torch.device) -> Codebooks:
    return Codebooks(torch.from_numpy(layout.levels).to(device, torch.float16))


def shape(keys: Side, values: Side, one_mask_row: bool = True) -> Shape:
    tiles = [max(next_power_of_2(side.width), CHUNK) for side in (keys, values)]
    return Shape(
        key_width=keys.width,
        value_width=values.width,
        key_tile=tiles[0],
        value_tile=tiles[1],
        key_dtype=_DTYPES[keys.dtype],
        value_dtype=_DTYPES[values.dtype],
        block=BLOCK,
        tokens=32 if max(tiles) <= 128 else 16,
        one_mask_row=one_mask_row,
        has_page_means=bool(keys.layout and keys.layout.method.is_adaptive),
        precision=PRECISION,
    )


def encoding_format(layout: Layout) -> Format:
    scales = len({group.scale_row for group in layout.index_groups})
    return Format(layout.width, layout.padded, next_power_of_2(layout.padded), scales, layout.unbiased, PRECISION)
