"""The polar method: a rotation, then a radius and angles by repeated atan2.

Angle k is atan2(x[k + 1], |x[:k + 1]|). After a random rotation its density is proportional to
cos**k, except that angle 0 keeps the sign of x[0] and so is uniform on the whole circle.
"""

import math
from collections.abc import Callable, Sequence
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
def _angles(width: int, bits: int) -> np.ndarray:
    """[width - 1, 2**bits]."""
    levels = np.stack([angle_levels(power, bits) for power in range(width - 1)])
    levels[0] *= 2
    return levels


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
    levels = _on(x.device, x.dtype, _angles, x.shape[-1], bits)
    edges = (levels[:, 1:] + levels[:, :-1]) / 2
    codes = torch.searchsorted(edges, angles.flatten(0, -2).T.contiguous()).T.reshape(angles.shape)
    return torch.nn.functional.pad(codes, (0, 1))


@cache
def factors(width: int, bits: int) -> np.ndarray:
    """[2, width, 2**bits]: by coordinate, the cosines and the tangents of the angle before it, or 1 for the first.

    A unit vector's coordinate is its own tangent, times its own cosine and those of all later coordinates.
    """
    angles = _angles(width, bits)
    return np.pad(np.stack([np.cos(angles), np.tan(angles)]), ((0, 0), (1, 0), (0, 0)), constant_values=1)


@cache
def _on(device: torch.device, dtype: torch.dtype, table: Callable[[int, int], np.ndarray], *sizes: int) -> Tensor:
    return torch.from_numpy(table(*sizes)).to(dtype).to(device)


def directions(codes: Tensor, bits: int, dtype: torch.dtype) -> Tensor:
    """The unit vectors that `angle_codes` stand for."""
    tables = _on(codes.device, dtype, factors, width := codes.shape[-1], bits).flatten(1)
    index = codes.roll(1, -1) + 2**bits * torch.arange(width, dtype=torch.int32, device=codes.device)
    cosines, tangents = (table.index_select(0, index.flatten()).view(codes.shape) for table in tables)
    return tangents * cosines.flip(-1).cumprod(-1).flip(-1)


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

    def sign_size(self, layout: Layout) -> float:
        return error_size(layout.padded, layout.bits[0])

    def quantize(self, layout: Layout, z: Tensor, encoder: Encoder) -> Tensor:
        bits, radius = layout.bits[0], z.norm(dim=-1, keepdim=True)
        codes = angle_codes(z, bits)
        signs = [pack_codes(z > radius * directions(codes, bits, z.dtype), 1)] if layout.sketch else []
        return torch.cat([pack_codes(codes, bits), *signs, radius.float().view(torch.int16)], -1)

    def levels(self, layout: Layout, words: Tensor, dtype: torch.dtype) -> Tensor:
        angles = layout.groups[0]
        codes, *signs = (unpack_codes(words[..., group.code_rows], group.bits) for group in layout.groups)
        errors = [(2 * each - 1).to(dtype) * self.sign_size(layout) for each in signs]
        radius = words[..., angles.scale_row :].clone(memory_format=torch.contiguous_format)
        return torch.cat([directions(codes, angles.bits, dtype), *errors], -1) * radius.view(torch.float32)
