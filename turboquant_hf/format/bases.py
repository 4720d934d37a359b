"""Bases as they are stored, and the encoders that go with them."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from turboquant_hf.format.layout import CHUNK, Layout
from turboquant_hf.format.rotations import generate_projection, generate_rotation_matrix


class Basis(NamedTuple):
    """The way out of a segment's coordinates. The leading axes end in heads, or in 1 if all heads share it."""

    matrix: Tensor  # [..., columns, padded] bf16
    importance: Tensor  # [..., padded] float32: how much the scale cares about each coordinate


class Encoder(NamedTuple):
    """The way into them, in float32. Leading axes are [batch or 1, heads or 1]."""

    matrix: Tensor  # [..., padded, padded]
    importance: Tensor  # [..., padded]
    projection: Tensor | None  # [..., padded, padded]: residual @ projection is what QJL takes signs of


@cache
def _rotation(layout: Layout, seed: int) -> Tensor:
    sizes = layout.method.rotated_chunks(layout)
    return torch.block_diag(*(generate_rotation_matrix(chunks * CHUNK, seed) for chunks in sizes))


def finished(layout: Layout, matrix: Tensor, seed: int) -> Tensor:
    """Rotate a basis [heads, padded, padded], add the sketch's rows and round it for storage."""
    matrix = (_rotation(layout, seed).to(matrix.device) @ matrix).bfloat16()
    if not layout.sketch:
        return matrix
    if not layout.has_projection:
        return torch.cat([matrix, matrix], 1)
    projection = generate_projection(layout.padded, seed=seed).to(matrix.device)
    return torch.cat([matrix, (projection @ matrix.float()).bfloat16()], 1)


@cache
def plain_basis(layout: Layout, seed: int, device: torch.device) -> Basis:
    """The rotation alone, which every head, row and layer shares."""
    with torch.inference_mode(False), torch.autocast(device.type, enabled=False):
        identity = torch.eye(layout.padded, device=device, dtype=torch.float32)[None]
        return Basis(finished(layout, identity, seed), identity.new_ones(1, layout.padded))


def encoder_for(layout: Layout, basis: Basis) -> Encoder:
    """The inverse of bases [batch, heads, ...] as stored, so that rounding costs nothing. It is too large to keep."""
    stored = basis.matrix.float()
    square = stored[:, :, : layout.padded]
    if stored.is_cpu and layout.padded > 128:
        # Once torch.set_num_threads has been called, MKL's batched LU of larger matrices fails or hangs.
        matrix = torch.stack([torch.linalg.inv_ex(one).inverse for one in square.flatten(0, 1)]).view_as(square)
    else:
        matrix = torch.linalg.inv_ex(square).inverse
    projection = (stored[:, :, layout.padded :] @ matrix).mT if layout.has_projection else None
    return Encoder(matrix, basis.importance, projection)
