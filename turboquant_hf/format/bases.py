"""Bases as they are stored, and the encoders that go with them."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from turboquant_hf.format.constants import constant
from turboquant_hf.format.layout import CHUNK, Layout
from turboquant_hf.format.rotations import generate_projection, generate_rotation_matrix


class Basis(NamedTuple):
    """The way out of a segment's coordinates. The leading axes end in heads, or in 1 if all heads share it."""

    matrix: Tensor  # [..., columns, padded] bf16, or the bytes of an `allotted.Record`
    importance: Tensor  # [..., padded] float32: how much the scale cares about each coordinate


class Encoder(NamedTuple):
    """The way into them, in float32. Leading axes are [batch or 1, heads or 1]."""

    matrix: Tensor  # [..., padded, padded]
    importance: Tensor  # [..., padded]
    projection: Tensor | None  # [..., padded, padded]: residual @ projection is what QJL takes signs of
    plan: Tensor | None = None  # [..., chunks, 4] int32, where widths are allotted
    page_rows: int = 0  # there too: of all heads, in the row with most
    back: Tensor | None = None  # the inverse of `matrix`, by which the basis is judged


def rotation(chunks: Sequence[int], seed: int) -> Tensor:
    """It mixes the coordinates within blocks of so many chunks."""
    return torch.block_diag(*(_block(count, seed) for count in chunks))


@cache
def _block(chunks: int, seed: int) -> Tensor:
    return generate_rotation_matrix(chunks * CHUNK, seed)


def finished(layout: Layout, matrix: Tensor, seed: int) -> Tensor:
    """Rotate a basis [heads, padded, padded], add the sketch's rows and round it for storage."""
    matrix = (rotation(layout.method.rotated_chunks(layout), seed).to(matrix.device) @ matrix).bfloat16()
    if not layout.sketch:
        return matrix
    if not layout.has_projection:
        return torch.cat([matrix, matrix], 1)
    projection = generate_projection(layout.padded, seed=seed).to(matrix.device)
    return torch.cat([matrix, (projection @ matrix.float()).bfloat16()], 1)


@constant
def plain_basis(layout: Layout, seed: int, device: torch.device) -> Basis:
    """What a segment has where nothing is fitted. Every head, row and layer shares it."""
    with torch.inference_mode(False), torch.autocast(device.type, enabled=False):
        return layout.method.plain_basis(layout, seed, device)


def inverse(matrices: Tensor) -> Tensor:
    if matrices.is_cpu and matrices.shape[-1] > 128:
        # Once torch.set_num_threads has been called, MKL's batched LU of larger matrices fails or hangs.
        return torch.stack([torch.linalg.inv_ex(one).inverse for one in matrices.flatten(0, 1)]).view_as(matrices)
    return torch.linalg.inv_ex(matrices).inverse


def encoder_for(layout: Layout, basis: Basis, page_rows: int = 0) -> Encoder:
    """The inverse of bases [batch, heads, ...] as stored, so that rounding costs nothing. It is too large to keep."""
    return layout.method.encoder(layout, basis, page_rows)
