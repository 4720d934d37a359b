"""The packed layout, which every back end reads.

A page holds 128 tokens of one head as rows of 128 16-bit words, one word a token, so that a
vector register or a warp takes adjacent tokens. Coordinates go in chunks of 16: at b bits a chunk
fills exactly b rows, and coordinate j sits at bit j * b of the token's words taken in order, low
bits first. After the code rows come the scales, one row of bf16 each.

A token decodes to `mean + (scale * levels[codes]) @ basis`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, pairwise
from typing import TYPE_CHECKING

import numpy as np

from turboquant_hf.format.codebooks import CURVES, MAX_BITS, curve_levels, even_levels, sphere_levels

if TYPE_CHECKING:
    from turboquant_hf.format.method import Method

KEYS, VALUES = 0, 1
PAGE = 128
CHUNK = 16
MOST_HEAD_WIDTH = 512


@dataclass(frozen=True)
class Group:
    """Adjacent coordinates that share a codebook and a scale."""

    column: int  # first coordinate
    chunks: int
    bits: int
    row: int  # first row of codes
    scale_row: int
    table: int  # where its codebook starts in `Layout.levels`
    shift: int  # of the formula in `codebooks.CURVES`; 0 where levels must be looked up
    gain: float  # of that formula; 1 where levels must be looked up

    @property
    def columns(self) -> slice:
        return slice(self.column, self.column + self.chunks * CHUNK)

    @property
    def code_rows(self) -> slice:
        return slice(self.row, self.row + self.chunks * self.bits)


def plan_of(groups: Sequence[Group]) -> np.ndarray:
    """[chunks, 4] int32: each chunk's bits, first row, scale row and table."""
    chunks = ((group, index) for group in groups for index in range(group.chunks))
    return np.array([(x.bits, x.row + index * x.bits, x.scale_row, x.table) for x, index in chunks], np.int32)


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


def padded(width: int) -> int:
    return -(-width // CHUNK) * CHUNK


def spread_bits(shares: Sequence[int], width: int) -> tuple[int, ...]:
    """Bits for each chunk of a vector, given the bits wanted for equal shares of it, widest first."""
    chunks = padded(width) // CHUNK
    per_slice = [bits for bits in shares for _ in range(chunks)]
    totals = [int(sum(per_slice[: i * len(shares)]) / len(shares) + 0.5) for i in range(chunks + 1)]
    return tuple(sorted((after - before for before, after in pairwise(totals)), reverse=True))


@dataclass(frozen=True)
class Layout:
    """How vectors of one width are stored."""

    width: int
    bits: tuple[int, ...]  # for each chunk, widest first; all 0 if the method allots them
    method: "Method"
    sketch: bool = False  # one more bit a coordinate on the residual: QJL, or polar's error signs

    @cached_property
    def padded(self) -> int:
        return padded(self.width)

    @cached_property
    def columns(self) -> int:
        """Codes a token, which is also the number of rows of a basis."""
        return self.padded * (1 + self.sketch)

    @property
    def has_projection(self) -> bool:
        """Whether the sketch is QJL's."""
        return self.sketch and self.method.is_scalar

    @property
    def unbiased(self) -> bool:
        """Whether the scale removes the inner product's bias. With QJL, the sketch does."""
        return (self.method.has_formula or self.method.is_allotted) and not self.sketch

    @cached_property
    def groups(self) -> tuple[Group, ...]:
        """The index groups, then the sketch's."""
        groups: list[Group] = []
        column = row = table = 0
        scale_row = sum(self.bits) + self.sketch * len(self.bits)
        for bits, run in groupby(self.bits):
            chunks = len(list(run))
            shift, gain = CURVES[bits] if self.method.has_formula else (0, 1.0)
            scale_row += bool(groups) and self.method.scales_each_group
            groups.append(Group(column, chunks, bits, row, scale_row, table, shift, gain))
            column, row, table = column + chunks * CHUNK, row + chunks * bits, table + 2**bits
        if self.sketch:
            # A gain of 3.2 turns the one-bit formula into -1 and 1.
            gain = 3.2 * self.method.sign_size(self)
            groups.append(Group(column, len(self.bits), 1, row, scale_row + self.has_projection, table, 1, gain))
        return tuple(groups)

    @cached_property
    def index_groups(self) -> tuple[Group, ...]:
        return self.groups[:-1] if self.sketch else self.groups

    @cached_property
    def rows(self) -> int:
        """16-bit words a token."""
        return self.groups[-1].scale_row + self.method.scale_words

    def page_rows(self, heads: int) -> int:
        """Of so many heads, not counting allotted codes."""
        return self.method.scale_rows(heads) if self.method.is_allotted else heads * self.rows

    @cached_property
    def levels(self) -> np.ndarray:
        """The groups' codebooks end to end, in float32, for coordinates of unit variance."""
        if self.method.is_allotted:
            return np.concatenate([even_levels(bits + 1) for bits in range(MAX_BITS)]).astype(np.float32)

        def codebook(group: Group) -> np.ndarray:
            if group.shift:
                return curve_levels(group.bits) * group.gain / CURVES[group.bits][1]
            return sphere_levels(group.chunks * CHUNK, group.bits) * math.sqrt(group.chunks * CHUNK)

        return np.concatenate([codebook(group) for group in self.groups]).astype(np.float32)

    def codebook(self, group: Group) -> np.ndarray:
        return self.levels[group.table : group.table + 2**group.bits]

    @cached_property
    def chunk_plan(self) -> np.ndarray:
        """For the encoders, which take the sketch apart."""
        return plan_of(self.index_groups)

    @cached_property
    def by_scale(self) -> list[tuple[int, list[Group]]]:
        """Each row of scales, and the groups that share it."""
        return [(row, list(groups)) for row, groups in groupby(self.groups, lambda group: group.scale_row)]
