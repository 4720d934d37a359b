"""`Method`: all that differs from one way of coding vectors to another."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from turboquant_hf.format import codes
from turboquant_hf.format.bases import Basis, Encoder, finished, inverse
from turboquant_hf.format.codebooks import MAX_BITS
from turboquant_hf.format.layout import Layout, spread_bits
from turboquant_hf.format.moments import Sample


class Fit(NamedTuple):
    """What a method has measured for a segment of one row."""

    mean: Tensor | None = None  # [heads, padded] bf16, or None to subtract nothing
    basis: Basis | None = None  # None for the plain rotation


@dataclass(frozen=True)
class Method:
    """The defaults are those of a plain rotation with Lloyd-Max levels. A subclass overrides what it does otherwise."""

    name: ClassVar[str]
    has_formula: ClassVar[bool] = False  # its levels are computed, and its scale is the unbiased one
    # Each page has a mean, and the basis is fitted to keys and queries and renewed when they change.
    is_adaptive: ClassVar[bool] = False
    is_allotted: ClassVar[bool] = False  # widths come with each segment, and the layout has none
    scales_each_group: ClassVar[bool] = False
    scale_words: ClassVar[int] = 1
    has_byte_scales: ClassVar[bool] = False
    is_scalar: ClassVar[bool] = True  # each code stands for a level of its own coordinate

    def check(self, shares: Sequence[int], signs: str) -> None:
        """Raise a `ValueError` for one side's settings, if they make no sense here."""

    def key_layout(self, width: int, shares: Sequence[int], signs: str, extra_bits: int) -> Layout:
        """An index and its error sign are one code. `extra_bits` make up for queries that a fit cannot see."""
        extra_bits = (signs == "error") + extra_bits * self.is_adaptive
        bits = spread_bits([min(share + extra_bits, MAX_BITS) for share in shares], width)
        return Layout(width, bits, self, signs == "qjl")

    def value_layout(self, width: int, shares: Sequence[int]) -> Layout:
        return Layout(width, spread_bits(shares, width), self)

    def scale_rows(self, heads: int) -> int:
        """That so many heads need for one scale a token."""
        return -(-heads // 2) if self.has_byte_scales else heads

    def sign_size(self, layout: Layout) -> float:
        """What a bit of the sketch decodes to, before its scale."""
        return 1

    def rotated_chunks(self, layout: Layout) -> list[int]:
        """The sizes of the blocks that the rotation mixes. Groups stay apart, since their order matters."""
        return [group.chunks for group in layout.index_groups]

    def fit(self, layout: Layout, tokens: Sample, queries: Sample | None, seed: int) -> Fit:
        """For one row. An adaptive method is given whole pages of tokens."""
        return Fit()

    def plain_basis(self, layout: Layout, seed: int, device: torch.device) -> Basis:
        identity = torch.eye(layout.padded, device=device, dtype=torch.float32)[None]
        return Basis(finished(layout, identity, seed), identity.new_ones(1, layout.padded))

    def encoder(self, layout: Layout, basis: Basis, page_rows: int) -> Encoder:
        matrix = inverse(back := basis.matrix[..., : layout.padded, :].float())
        projection = (basis.matrix[:, :, layout.padded :].float() @ matrix).mT if layout.has_projection else None
        return Encoder(matrix, basis.importance, projection, back=back)

    def quantize(self, layout: Layout, z: Tensor, encoder: Encoder) -> Tensor:
        """Transformed vectors [batch, heads, tokens, padded] to their words [batch, heads, tokens, rows]."""
        return codes.quantize(layout, z, encoder)

    def levels(self, layout: Layout, words: Tensor, dtype: torch.dtype) -> Tensor:
        """Words [..., rows] to scaled levels [..., columns]."""
        return codes.scaled_levels(layout, words, dtype)
