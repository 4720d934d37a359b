"""Fitted bases, and the method that uses one for keys at widths that the recipe states."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from turboquant_hf.format.bases import Basis, finished
from turboquant_hf.format.layout import CHUNK, Layout, padded
from turboquant_hf.format.method import Fit, Method
from turboquant_hf.format.moments import Moment, Sample, mean, page_covariance

# Tokens that a fit rests on.
MOST_TOKENS = 4096


class Centred(Method):
    """The plain rotation, and a mean for each segment."""

    name = "centred"
    has_formula = True

    def rotated_chunks(self, layout: Layout) -> list[int]:
        return [len(layout.bits)]

    def fit(self, layout: Layout, tokens: Sample, queries: Sample | None, seed: int) -> Fit:
        return Fit(mean=mean(*tokens)[0])


class Fitted(Method):
    name = "fitted"
    has_formula = is_adaptive = True

    def value_layout(self, width: int, shares: Sequence[int]) -> Layout:
        return Centred().value_layout(width, shares)

    def fit(self, layout: Layout, tokens: Sample, queries: Sample | None, seed: int) -> Fit:
        spectrum = Spectrum.of(page_covariance(tokens, MOST_TOKENS), Moment.of(queries) if queries else None)
        bits = torch.tensor([layout.bits], device="cpu").repeat_interleave(CHUNK, 1).to(tokens.vectors.device)
        matrix, importance = spectrum.levelled(bits)
        return Fit(basis=Basis(finished(layout, matrix, seed), importance))


class Spectrum(NamedTuple):
    """The coordinates in which rounding error costs least, most important first.

    With the queries' moment A A^T and A^T covariance A = U L U^T, encoding by A U L^(-1/4) balances
    the size of keys against that of queries. Without queries, and for values, A is the identity.
    """

    basis: Tensor  # [heads, padded, padded]: the way out of them
    variances: Tensor  # [heads, padded]: their own, which is the root of L

    @classmethod
    def of(cls, covariance: Moment, queries: Moment | None) -> Self:
        """For one row."""
        device, width = covariance.matrix.device, covariance.matrix.shape[3]
        solver = device if device.type == "cuda" else torch.device("cpu")  # not every device has float64
        matrix = covariance.conditioned()[0].to(solver).double()
        if queries:
            root = torch.linalg.cholesky_ex(queries.conditioned()[0].to(solver).double()).L
            matrix = root.mT @ matrix @ root
        spectrum, directions = (x.flip(-1) for x in torch.linalg.eigh(matrix))
        variances = (spectrum / spectrum[..., :1]).clamp_min(1e-14).sqrt()
        basis = directions.mT * variances.sqrt()[..., None]
        if queries:
            basis = torch.linalg.solve_triangular(root, basis, upper=False, left=False)

        # Channels that pad the width are always zero, and only keep the basis square.
        spare = padded(width) - width
        basis = torch.nn.functional.pad(basis.float(), (0, spare, 0, spare))
        basis.diagonal(dim1=1, dim2=2)[..., width:] = 1
        return cls(basis.to(device), torch.nn.functional.pad(variances.float(), (0, spare)).to(device))

    def _importance(self, variances: Tensor) -> Tensor:
        return variances.square() / self.variances.square().sum(1, keepdim=True)

    @property
    def chunk_importance(self) -> Tensor:
        """[heads, chunks]: the share of a head's variance that noise as large as a chunk amounts to."""
        return CHUNK * self._importance(self.variances.unflatten(1, (-1, CHUNK)).mean(2))

    def levelled(self, bits: Tensor) -> tuple[Tensor, Tensor]:
        """The basis with each group of equal `bits` at one variance, since they share a scale; and `importance`."""
        is_peer = (bits[:, :, None] == bits[:, None]).float()
        variances = (is_peer @ self.variances[..., None])[..., 0] / is_peer.sum(2)
        return self.basis * variances.sqrt()[..., None], variances.shape[1] * self._importance(variances)
