"""The polar codec's mathematics: a radius and angles by repeated atan2.

Angle k is atan2(x[k + 1], |x[:k + 1]|). After a random rotation its density is proportional to
cos**k, except that angle 0 keeps the sign of x[0] and so is uniform on the whole circle.
"""

import math
from functools import cache

import numpy as np
import torch
from torch import Tensor

from turboquant_hf.codebooks import angle_levels, sphere_levels


@cache
def _codebooks(width: int, bits: int) -> Tensor:
    """[width - 1, 2**bits]."""
    levels = np.stack([angle_levels(power, bits) for power in range(width - 1)])
    levels[0] *= 2
    return torch.from_numpy(levels)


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
    levels = _codebooks(x.shape[-1], bits).to(x.dtype).to(x.device)
    edges = (levels[:, 1:] + levels[:, :-1]) / 2
    codes = torch.searchsorted(edges, angles.flatten(0, -2).T.contiguous()).T.reshape(angles.shape)
    return torch.nn.functional.pad(codes, (0, 1))


def directions(codes: Tensor, bits: int, dtype: torch.dtype) -> Tensor:
    """The unit vectors that `angle_codes` stand for."""
    levels = _codebooks(codes.shape[-1], bits).to(dtype).to(codes.device)
    index = codes[..., :-1] + torch.arange(len(levels), device=codes.device) * 2**bits
    sines = torch.nn.functional.pad(levels.sin().flatten()[index], (1, 0), value=1.0)
    cosines = torch.nn.functional.pad(levels.cos().flatten()[index], (0, 1), value=1.0)
    return sines * cosines.flip(-1).cumprod(-1).flip(-1)
