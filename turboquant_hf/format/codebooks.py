"""Scalar codebooks: Lloyd-Max for known densities, and a close formula that is cheap on a GPU."""

from functools import cache

import numpy as np
import torch

MAX_BITS = 8
_GRID_CELLS = 2**15

# bits: (shift, gain). Code c decodes to gain * (t + t|t|), where t = (c - midpoint) / 2**shift.
# A power-of-two step keeps t exact in fp16. These numbers are part of the saved format.
CURVES = {
    1: (1, 2.5532),
    2: (3, 6.7856),
    3: (3, 3.3857),
    4: (3, 1.4647),
    5: (4, 1.6161),
    6: (5, 1.7665),
    7: (6, 1.9148),
    8: (7, 2.0592),
}
# By bits: the best spacing of even levels for a Gaussian of unit variance, and their squared error (Max, 1960).
EVEN_STEPS = (1.0, 1.596, 0.9957, 0.586, 0.3352, 0.1881, 0.1041, 0.0569, 0.0308)
EVEN_ERRORS = (1.0, 0.3634, 0.1188, 0.03744, 0.01154, 0.003495, 0.00104, 0.000304, 0.0000877)


def even_levels(bits: int) -> np.ndarray:
    return (np.arange(2**bits) - (2**bits - 1) / 2) * EVEN_STEPS[bits]


def curve_levels(bits: int) -> np.ndarray:
    """The formula's 2**bits ascending levels, for a coordinate of unit variance."""
    shift, gain = CURVES[bits]
    t = (np.arange(2**bits) - (2**bits - 1) / 2) / 2**shift
    return gain * (t + t * np.abs(t))


def _lloyd_max(points: np.ndarray, mass: np.ndarray, bits: int) -> np.ndarray:
    """Levels of least squared error for a symmetric distribution with `mass` at ascending `points`."""

    def cumulative(values: np.ndarray) -> np.ndarray:
        return np.concatenate([[0.0], np.cumsum(values)])

    knots = np.concatenate([points[:1], (points[1:] + points[:-1]) / 2, points[-1:]])
    total, moment = cumulative(mass), cumulative(mass * points)
    # Lloyd's iteration crawls with many levels, so start from the high-rate optimum:
    # levels spread like the cube root of the density.
    spread = cumulative(np.cbrt(mass * np.gradient(points) ** 2))
    edges = np.interp(np.linspace(0, spread[-1], 2**bits + 1), spread, knots)
    for _ in range(200):
        levels = np.diff(np.interp(edges, knots, moment)) / np.diff(np.interp(edges, knots, total))
        edges[1:-1] = (levels[1:] + levels[:-1]) / 2
    return (levels - levels[::-1]) / 2


def _latitudes(power: int) -> tuple[np.ndarray, np.ndarray]:
    """A grid over the angles where cos(angle)**power is not negligible, and its value on them."""
    reach = min(np.pi / 2, 6.5 / np.sqrt(power + 1))
    angles = ((np.arange(_GRID_CELLS) + 0.5) * 2 / _GRID_CELLS - 1) * reach
    return angles, np.cos(angles) ** power


@cache
def sphere_levels(dimension: int, bits: int) -> np.ndarray:
    """Lloyd-Max levels for one coordinate of a uniformly random unit vector.

    Its density is proportional to (1 - t^2)^((dimension - 3) / 2). Integrating over
    t = sin(angle) removes the poles that this has at dimension 2.
    """
    angles, mass = _latitudes(dimension - 2)
    return _lloyd_max(np.sin(angles), mass, bits)


def angle_levels(power: int, bits: int) -> np.ndarray:
    """Lloyd-Max levels for an angle in [-pi/2, pi/2] whose density is proportional to cos**power."""
    return _lloyd_max(*_latitudes(power), bits)


def build_lloyd_max_codebook(dimension: int, bits: int) -> torch.Tensor:
    """The 2**bits ascending levels, in float32, for a coordinate of a rotated unit vector."""
    if not 1 <= bits <= MAX_BITS:
        raise ValueError(f"bits must be from 1 to {MAX_BITS}, not {bits}")
    if dimension < 2:
        raise ValueError(f"a codebook needs a dimension of at least 2, not {dimension}")
    return torch.tensor(sphere_levels(dimension, bits), dtype=torch.float32)
