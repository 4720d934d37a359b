"""The polar method: a rotation, then a radius and angles by repeated atan2.

Angle k is atan2(x[k + 1], |x[:k + 1]|). After a random rotation its density is proportional to
cos**k, except that angle 0 keeps the sign of x[0] and so is uniform on the whole circle.
"""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

from turboquant_hf.format.bases import Encoder
from turboquant_hf.format.codebooks import angle_levels, sphere_levels
from turboquant_hf.format.codes import pack_codes, unpack_codes
from turboquant_hf.format.layout import Layout, spread_bits
from turboquant_hf.format.method import Method


@cache
def _codebooks(width: int, bits: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """[width - 1, 2**bits]."""
    levels = np.stack([angle_levels(power, bits) for power in range(width - 1)])
    levels[0] *= 2
    return torch.from_numpy(levels).to(dtype).to(device)


@cache
def error_size(width: int, bits: int) -> float:
    """The mean absolute error of a unit vector's coordinate: what an error sign decodes to."""
    levels = sphere_levels(width, bits)
    # Every angle contributes about a Cartesian quantizer's error, and their sum is nearly Gaussian.
    cells = np.diff(levels)
    weights = np.exp(-width * ((levels[1:] + levels[:-1]) / 2) ** 2 / 2) * cells
    variance = np.average(cells**2, weights=weights) / 12
    return math.sqrt(2 / math.pi * variance)


def angle_codes(x: Tensor, bits: int) -> Tensor:
    """Codes [..., width] for vectors [..., width]. The last code is unused."""
    radii = torch.cat([x[..., :1], x.square().cumsum(-1).sqrt()[..., 1:-1]], -1)
    angles = torch.atan2(x[..., 1:], radii)
    levels = _codebooks(x.shape[-1], bits, x.dtype, x.device)
    edges = (levels[:, 1:] + levels[:, :-1]) / 2
    codes = torch.searchsorted(edges, angles.flatten(0, -2).T.contiguous()).T.reshape(angles.shape)
    return torch.nn.functional.pad(codes, (0, 1))


def _looked_up(tables: Tensor, codes: Tensor) -> Tensor:
    """Each coordinate in its own row of `tables`."""
    starts = torch.arange(0, tables.numel(), tables.shape[1], dtype=torch.int32, device=codes.device)
    return tables.flatten().index_select(0, (codes + starts).flatten()).view(codes.shape)


def directions(codes: Tensor, bits: int, dtype: torch.dtype) -> Tensor:
    """The unit vectors that `angle_codes` stand for."""
    levels = _codebooks(codes.shape[-1], bits, dtype, codes.device)
    # The last code is unused, and stands for a right angle before the first and none after the last.
    sines = torch.cat([levels.new_ones(1, 2**bits), levels.sin()])
    cosines = torch.cat([levels.new_ones(1, 2**bits), levels.cos().flip(0)])
    sines, cosines = _looked_up(sines, codes.roll(1, -1)), _looked_up(cosines, codes.flip(-1))
    return sines * cosines.cumprod(-1).flip(-1)


class Polar(Method):
    """Its sketch is the sign of each coordinate's error, and its scale the radius, in float32."""

    name = "polar"
    scale_words = 2
    is_scalar = False

    def check(self, shares: Sequence[int], signs: str) -> None:
        if len(shares) > 1 or signs == "qjl":
            raise ValueError("method 'polar' takes one width a side, and key_signs 'error' or 'none'")

    def key_layout(self, width: int, shares: Sequence[int], signs: str, extra_bits: int) -> Layout:
        return Layout(width, spread_bits(shares, width), self, signs == "error")

    def quantize(self, layout: Layout, z: Tensor, encoder: Encoder) -> Tensor:
        bits, radius = layout.bits[0], z.norm(dim=-1, keepdim=True)
        codes = angle_codes(z, bits)
        signs = [pack_codes(z > radius * directions(codes, bits, z.dtype), 1)] if layout.sketch else []
        return torch.cat([pack_codes(codes, bits), *signs, radius.float().view(torch.int16)], -1)

    def levels(self, layout: Layout, words: Tensor, dtype: torch.dtype) -> Tensor:
        angles = layout.groups[0]
        codes, *signs = (unpack_codes(words[..., group.code_rows], group.bits) for group in layout.groups)
        errors = [(2 * each - 1).to(dtype) * error_size(layout.padded, angles.bits) for each in signs]
        radius = words[..., angles.scale_row :].clone(memory_format=torch.contiguous_format)
        return torch.cat([directions(codes, angles.bits, dtype), *errors], -1) * radius.view(torch.float32)
