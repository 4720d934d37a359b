"""Fitted bases, and the method that uses one for keys at widths that the recipe states."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from turboquant_hf.format.bases import Basis, finished
from turboquant_hf.format.layout import CHUNK, Layout, padded
from turboquant_hf.format.method import Fit, Method
from turboquant_hf.format.moments import Moment, Sample, mean, page_covariance


def most_tokens(width: int) -> int:
    """That a fit rests on."""
    return max(16 * width, 2048)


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
        spread = page_covariance(tokens, most_tokens(layout.width))
        spectrum = Spectrum.of(spread, Moment.of(queries) if queries else None)
        bits = torch.tensor(layout.bits, device="cpu").repeat_interleave(CHUNK).to(tokens.vectors.device)
        matrix, importance = spectrum.levelled(bits)
        return Fit(basis=Basis(finished(layout, matrix[0], seed), importance[0]))


def _support(moment: Moment) -> Tensor:
    """Near 1 for a moment of many vectors."""
    return moment.samples[..., 0] / (moment.samples[..., 0] + 2 * moment.matrix.shape[3])


class Spectrum(NamedTuple):
    """The coordinates in which rounding error costs least, most important first.

    With the queries' moment A A^T and A^T covariance A = U L U^T, encoding by A U L^(-1/4) balances
    the size of keys against that of queries. Without queries, and for values, A is the identity.
    """

    basis: Tensor  # [rows, heads, padded, padded]: the way out of them
    variances: Tensor  # [rows, heads, padded]: their own, and the queries' in them: about the root of L
    signal: Tensor  # [rows, heads, 1]: the logits' variance in those units. It is the sum of L, unless much cancels.

    @classmethod
    def of(cls, covariance: Moment, queries: Moment | None, trust: float = 0) -> Self:
        """`trust` is how far the moments are believed over their shrunken forms, in sizing coordinates."""
        device, width = covariance.matrix.device, covariance.matrix.shape[3]
        solver = device if device.type == "cuda" else torch.device("cpu")  # not every device has float64
        tokens, shrunk = (x.to(solver) for x in covariance.forms())
        if queries:
            # Huge keys meet tiny queries, and the other way round, so much of these products cancels.
            tokens, shrunk, metric, steady = (x.to(solver).double() for x in (tokens, shrunk, *queries.forms()))
            root = torch.linalg.cholesky_ex(steady).L
            spectrum, directions = torch.linalg.eigh(root.mT @ shrunk @ root)
            into, back = root @ directions, torch.linalg.solve_triangular(root, directions.mT, upper=False, left=False)
            reaches, signal = (back @ metric * back).sum(3).clamp_min(0), (tokens * metric).sum((2, 3))
            reaches = 1 + (reaches - 1) * trust * _support(queries).to(reaches)
        else:
            spectrum, into = torch.linalg.eigh(shrunk)
            back, reaches, signal = into.mT, torch.ones_like(spectrum), tokens.diagonal(dim1=2, dim2=3).sum(2)

        # Shrinking gives sound directions, but can overstate their sizes many times. That misleads an allotment.
        sizes = torch.lerp(spectrum, (tokens @ into * into).sum(2), trust * _support(covariance).to(spectrum))
        sizes = sizes.clamp_min(torch.finfo(sizes.dtype).eps * spectrum[..., -1:])
        products, order = (sizes * reaches).sort(2, descending=True)
        largest = products[..., :1]
        basis = (back * (sizes / reaches / largest)[..., None] ** 0.25).take_along_dim(order[..., None], 2)

        # Channels that pad the width are always zero, and only keep the basis square.
        spare = padded(width) - width
        basis = torch.nn.functional.pad(basis, (0, spare, 0, spare))
        basis.diagonal(dim1=2, dim2=3)[..., width:] = 1
        variances = torch.nn.functional.pad((products / largest).sqrt(), (0, spare))
        return cls(*(x.float().to(device) for x in (basis, variances, (signal[..., None] / largest).clamp_min(1e-6))))

    @property
    def chunk_importance(self) -> Tensor:
        """[rows, heads, chunks]: what noise as large as a chunk would add to a head's variance, as a share of that."""
        return CHUNK * self.variances.unflatten(2, (-1, CHUNK)).mean(3).square() / self.signal

    def levelled(self, bits: Tensor) -> tuple[Tensor, Tensor]:
        """The basis with each group of equal `bits` at one variance, since they share a scale; and `importance`."""
        is_peer = (bits[..., None] == bits[..., None, :]).float()
        variances = (is_peer * self.variances[..., None, :]).sum(-1) / is_peer.sum(-1)
        importance = variances.square() / self.variances.square().mean(2, keepdim=True)
        return self.basis * variances.sqrt()[..., None], importance
