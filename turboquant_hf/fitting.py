"""Statistics of vectors, the basis that suits them, and the encoder that goes with it."""

from functools import cache
from typing import NamedTuple, Self

import torch
from torch import Tensor

from turboquant_hf.layout import CHUNK, PAGE, Layout
from turboquant_hf.pages import Encoder, Pages
from turboquant_hf.rotations import generate_projection, generate_rotation_matrix

SHRINKAGE = 0.02
_FLOOR = 1e-6


def toward_diagonal(matrix: Tensor, share: Tensor | float) -> Tensor:
    return torch.lerp(matrix, matrix.diagonal(dim1=2, dim2=3).diag_embed(), share)


class Moment(NamedTuple):
    """The mean of x x^T over some vectors."""

    matrix: Tensor  # [batch, heads, width, width] float32
    samples: Tensor  # [batch, 1, 1, 1] float32

    @classmethod
    def of(cls, vectors: Tensor, valid: Tensor) -> Self:
        """Of vectors [batch, heads, n, width], of which `valid` [batch, n] count."""
        vectors, count = vectors.float().where(valid[:, None, :, None], 0), valid.sum(-1).float()[:, None, None, None]
        return cls(vectors.mT @ vectors / count.clamp_min(1), count)

    def conditioned(self) -> Tensor:
        """Scaled to a mean diagonal of 1 and shrunk toward that diagonal, the more the fewer vectors it rests on.

        It is always positive definite: without usable vectors it is the identity.
        """
        width = self.matrix.shape[-1]
        size = self.matrix.diagonal(dim1=2, dim2=3).mean(-1)[..., None, None]
        identity = torch.eye(width, device=size.device, dtype=torch.float32)
        scarcity = (width / (width + 4 * self.samples)) ** 2
        shrunk = toward_diagonal(self.matrix / size, (SHRINKAGE + scarcity).clamp_max(1))
        return (shrunk + (_FLOOR + scarcity**3) * identity).where((size > 1e-30) & size.isfinite(), identity)


def mean(vectors: Tensor, valid: Tensor, layout: Layout) -> Tensor:
    """[batch, heads, ..., padded] in bf16, of vectors [batch, heads, ..., n, width] that are `valid`."""
    shares = (valid.float() / valid.sum(-1, keepdim=True).clamp_min(1))[:, None, ..., None, :]
    # A NaN stays in its own token's scale, where it cannot spoil other tokens.
    means = (shares @ vectors.float())[..., 0, :].nan_to_num(0, 0, 0)
    return torch.nn.functional.pad(means, (0, layout.padded - layout.width)).bfloat16()


def page_covariance(vectors: Tensor, valid: Tensor, layout: Layout, most: int) -> Moment:
    """Around each page's mean, from about `most` of the vectors [batch, heads, pages * PAGE, width]."""
    count = max(vectors.shape[2] // PAGE, 1)
    stride = -(-count * PAGE // most)
    vectors = vectors.unflatten(2, (count, -1))[:, :, :, ::stride].float()
    valid = valid.unflatten(1, (count, -1))[:, :, ::stride]
    centred = vectors - mean(vectors, valid, layout)[..., None, : layout.width].float()
    return Moment.of(centred.flatten(2, 3), valid.flatten(1))


@cache
def _rotation(layout: Layout, seed: int) -> Tensor:
    """[padded, padded]: one rotation of the whole vector, or one for each group where order matters."""
    if layout.method == "centred":
        return generate_rotation_matrix(layout.padded, seed)
    return torch.block_diag(*(generate_rotation_matrix(g.chunks * CHUNK, seed) for g in layout.index_groups))


def _finish(layout: Layout, basis: Tensor, seed: int) -> Tensor:
    """Rotate a basis [batch, heads, padded, padded], add the sketch's rows and round it for storage."""
    basis = (_rotation(layout, seed).to(basis.device) @ basis).bfloat16()
    if not layout.sketch:
        return basis
    if layout.method == "polar":
        return torch.cat([basis, basis], 2)
    projection = generate_projection(layout.padded, seed=seed).to(basis.device)
    return torch.cat([basis, (projection @ basis.float()).bfloat16()], 2)


@cache
def shared_basis(layout: Layout, seed: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The plain rotation, [1, 1, columns, padded], and its flat importance. Layers share them."""
    basis = _finish(layout, torch.eye(layout.padded, device=device, dtype=torch.float32)[None, None], seed)
    return basis, torch.ones(1, 1, layout.padded, device=device, dtype=torch.float32)


def outlier_basis(layout: Layout, moment: Tensor, seed: int) -> tuple[Tensor, Tensor]:
    """The published split: channels in order of size, so that the largest fall in the widest group."""
    sizes = torch.nn.functional.pad(moment.diagonal(dim1=2, dim2=3), (0, layout.padded - layout.width))
    order = torch.eye(layout.padded, device=moment.device, dtype=torch.float32)[sizes.argsort(-1, descending=True)]
    return _finish(layout, order, seed), torch.ones_like(sizes)


def fitted_basis(layout: Layout, keys: Tensor, queries: Tensor | None, seed: int) -> tuple[Tensor, Tensor]:
    """The basis in which rounding error costs attention logits least, and its coordinates' importance.

    With the queries' moment A A^T and A^T keys A = U L U^T, encoding by A U L^(-1/4) balances
    the size of keys against that of queries. L, largest first, says which coordinates matter:
    a coordinate's importance is its group's L, over the mean of L.
    """
    device, spare = keys.device, layout.padded - layout.width
    solver = device if device.type == "cuda" else torch.device("cpu")  # not every device has float64
    keys = keys.to(solver).double()
    identity = torch.eye(layout.width, device=solver, dtype=torch.float64)
    root = identity if queries is None else torch.linalg.cholesky_ex(queries.to(solver).double()).L
    spectrum, directions = (x.flip(-1) for x in torch.linalg.eigh(root.mT @ keys @ root))
    variances = (spectrum / spectrum[..., :1]).clamp_min(1e-14).sqrt()
    basis = torch.linalg.solve_triangular(root, directions.mT * variances.sqrt()[..., None], upper=False, left=False)

    # Channels that pad the width are always zero, and only keep the basis square.
    basis = torch.nn.functional.pad(basis.float(), (0, spare, 0, spare))
    basis.diagonal(dim1=2, dim2=3)[..., layout.width :] = 1
    variances = torch.nn.functional.pad(variances.float(), (0, spare))
    mean_square = variances.square().mean(-1, keepdim=True)
    # Groups share one scale, so each is brought to the same variance.
    for group in layout.index_groups:
        variances[..., group.columns] = variances[..., group.columns].mean(-1, keepdim=True)
    basis = (basis * variances.sqrt()[..., None]).to(device)
    return _finish(layout, basis, seed), (variances.square() / mean_square).to(device)


def encoder_for(pages: Pages, segment: int) -> Encoder:
    """The inverse of a basis as stored, so that rounding it costs nothing. It is too large to keep."""
    layout, basis = pages.layout, pages.chosen(pages.bases, segment).float()
    importance = pages.chosen(pages.importance, segment)
    square = basis[:, :, : layout.padded]
    if basis.is_cpu and layout.padded > 128:
        # Once torch.set_num_threads has been called, MKL's batched LU of larger matrices fails or hangs.
        matrix = torch.stack([torch.linalg.inv_ex(one).inverse for one in square.flatten(0, 1)]).view_as(square)
    else:
        matrix = torch.linalg.inv_ex(square).inverse
    has_projection = layout.sketch and layout.method != "polar"
    return Encoder(matrix, importance, (basis[:, :, layout.padded :] @ matrix).mT if has_projection else None)
