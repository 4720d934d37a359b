"""Seeded rotations and QJL projections. Nothing here touches a global random state."""

import math
from functools import cache
from typing import Literal

import numpy as np
import torch

Projection = Literal["gaussian", "rademacher"]


def _stream(purpose: int, dimension: int, seed: int) -> np.random.RandomState:
    # NumPy guarantees that RandomState's output never changes between releases.
    return np.random.RandomState([purpose, dimension, seed])


def generate_rotation_matrix(dimension: int, seed: int = 0) -> torch.Tensor:
    """A uniformly random orthogonal matrix, [dimension, dimension] in float32."""
    if dimension < 1:
        raise ValueError(f"dimension must be at least 1, not {dimension}")
    q, r = torch.linalg.qr(torch.from_numpy(_stream(0, dimension, seed).randn(dimension, dimension)))
    # QR's sign convention would skew the distribution.
    return (q * r.diagonal().sign()).float().contiguous()


def generate_projection(dimension: int, kind: Projection = "gaussian", seed: int = 0) -> torch.Tensor:
    """QJL's matrix S, [dimension, dimension] in float32, with independent entries of unit variance."""
    entries = torch.from_numpy(_stream(1, dimension, seed).randn(dimension, dimension)).float()
    return entries if kind == "gaussian" else entries.sign()


@cache
def _hadamard_matrix(size: int) -> torch.Tensor:
    """Sylvester's matrix, scaled to be orthogonal."""
    if size == 1:
        return torch.ones(1, 1, dtype=torch.float64)
    return torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]).double() / math.sqrt(2), _hadamard_matrix(size // 2))


def _hadamard(x: torch.Tensor) -> torch.Tensor:
    """The Walsh-Hadamard transform, its own inverse, along a last axis whose size is a power of two."""
    remaining = x.shape[-1]
    while remaining > 1:
        # Radix-32 butterflies as matrix products: still O(d log d), in a fifth of the passes.
        radix = min(remaining, 32)
        x = (x.unflatten(-1, (-1, radix)) @ _hadamard_matrix(radix).to(x)).mT.flatten(-2)
        remaining //= radix
    return x


class DenseRotation:
    """A rotation of the last axis by an explicit matrix."""

    def __init__(self, dimension: int, seed: int) -> None:
        self.matrix = generate_rotation_matrix(dimension, seed)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x @ self.matrix.to(x)

    def backward(self, x: torch.Tensor) -> torch.Tensor:
        return x @ self.matrix.to(x).T


class HadamardRotation:
    """A rotation of the last axis in O(d log d), by rounds of random signs and a Hadamard transform.

    One round maps a one-hot vector to a constant magnitude, which the codebooks do not expect.
    Where d is no power of two, rounds alternate between the overlapping ends of the vector.
    """

    def __init__(self, dimension: int, seed: int) -> None:
        self.block = 1 << (dimension.bit_length() - 1)
        self.starts = [0] * 3 if self.block == dimension else [0, dimension - self.block] * 4
        stream = _stream(2, dimension, seed)
        self.signs = torch.from_numpy(np.sign(stream.randn(len(self.starts), self.block))).float()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x.clone()
        for start, signs in zip(self.starts, self.signs.to(x), strict=True):
            part = x.narrow(-1, start, self.block)
            part.copy_(_hadamard(part * signs))
        return x

    def backward(self, x: torch.Tensor) -> torch.Tensor:
        x = x.clone()
        for start, signs in zip(self.starts[::-1], self.signs.to(x).flip(0), strict=True):
            part = x.narrow(-1, start, self.block)
            part.copy_(_hadamard(part) * signs)
        return x
