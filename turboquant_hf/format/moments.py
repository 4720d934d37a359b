"""Statistics of vectors."""

from collections.abc import Iterator
from typing import NamedTuple, Self

import torch
from torch import Tensor

from turboquant_hf.format.layout import PAGE, padded

SHRINKAGE = 0.02
_FLOOR = 1e-6


def toward_diagonal(matrix: Tensor, share: Tensor | float) -> Tensor:
    return torch.lerp(matrix, matrix.diagonal(dim1=2, dim2=3).diag_embed(), share)


def keep(vectors: Tensor, valid: Tensor) -> Tensor:
    """Zero the others, in place. They may be NaN, and clearing their bits is many times faster than `masked_fill_`."""
    vectors.view(torch.int32).bitwise_and_(-valid.int()[..., None])
    return vectors


class Sample(NamedTuple):
    vectors: Tensor  # [batch, heads, n, width]
    valid: Tensor  # [batch, n]: which of them count

    def rows(self, which: slice) -> "Sample":
        return Sample(self.vectors[which], self.valid[which])


class Moment(NamedTuple):
    """The mean of x x^T over some vectors."""

    matrix: Tensor  # [batch, heads, width, width] float32
    samples: Tensor  # [batch, 1, 1, 1] float32

    @classmethod
    def of(cls, sample: Sample) -> Self:
        return cls.consuming(sample.vectors.to(torch.float32, copy=True), sample.valid)

    @classmethod
    def consuming(cls, vectors: Tensor, valid: Tensor) -> Self:
        """Of float32 vectors among which it zeroes those that are not valid."""
        keep(vectors, valid[:, None])
        count = valid.sum(-1).float()[:, None, None, None]
        return cls(vectors.mT @ vectors / count.clamp_min(1), count)

    def forms(self) -> tuple[Tensor, Tensor]:
        """It is scaled to a mean diagonal of 1, and without usable vectors is the identity.

        The second form is shrunk toward its diagonal to be positive definite, the more the fewer vectors it rests on.
        """
        width, size = self.matrix.shape[3], self.matrix.diagonal(dim1=2, dim2=3).mean(-1)[..., None, None]
        identity = torch.eye(width, device=self.matrix.device, dtype=torch.float32)
        plain = (self.matrix / size).where((size > 1e-30) & (size < torch.inf), identity)
        scarcity = (width / (width + 4 * self.samples)) ** 2
        return plain, toward_diagonal(plain, (SHRINKAGE + scarcity).clamp_max(1)) + (_FLOOR + scarcity**3) * identity


def mean(vectors: Tensor, valid: Tensor) -> Tensor:
    """[batch, heads, ..., padded] in bf16, of vectors [batch, heads, ..., n, width] that are `valid`."""
    shares = (valid.float() / valid.sum(-1, keepdim=True).clamp_min(1))[:, None, ..., None, :]
    # A NaN stays in its own token's scale, where it cannot spoil other tokens.
    means = (shares @ vectors.float())[..., 0, :].nan_to_num(0, 0, 0)
    return torch.nn.functional.pad(means, (0, padded(means.shape[-1]) - means.shape[-1])).bfloat16()


def grouped(vectors: Tensor, valid: Tensor, size: int) -> Iterator[Sample]:
    """Views with their vectors in groups: of that size, and then of those left over."""
    whole = (count := valid.shape[1]) - count % size
    for part, shape in ((slice(whole), (-1, size)), (slice(whole, None), (1, -1))):
        if range(count)[part]:
            yield Sample(vectors[:, :, part].unflatten(2, shape), valid[:, part].unflatten(1, shape))


def centred(centre: Tensor, sample: Sample, most: int) -> Sample:
    """About `most` of the vectors, less `centre` [batch, heads, padded], as a copy in float32."""
    vectors, valid = sample
    stride = max(round(vectors.shape[2] / most), 1)
    copies = vectors[:, :, ::stride].to(torch.float32, copy=True)
    return Sample(copies.sub_(centre[:, :, None, : vectors.shape[3]]), valid[:, ::stride])


def covariance(centre: Tensor, sample: Sample, most: int) -> Moment:
    return Moment.consuming(*centred(centre, sample, most))


def page_covariance(sample: Sample, most: int, together: int = 1) -> Moment:
    """Around the mean of each page, or of so many, from about `most` of [batch, heads, pages * PAGE, width]."""
    vectors, valid = sample
    count = max(vectors.shape[2] // PAGE, 1)
    stride = max(round(count * PAGE / most), 1)
    vectors = vectors.unflatten(2, (count, -1))[:, :, :, ::stride].to(
        torch.float32, copy=True, memory_format=torch.contiguous_format
    )
    valid = valid.unflatten(1, (count, -1))[:, :, ::stride]
    for own, is_valid in grouped(vectors.flatten(2, 3), valid.flatten(1), together * valid.shape[2]):
        own -= mean(own, is_valid)[..., None, : vectors.shape[-1]].float()
    return Moment.consuming(vectors.flatten(2, 3), valid.flatten(1))
