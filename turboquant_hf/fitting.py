"""Choosing a segment's basis, and the encoder that goes with it."""

from functools import cache

import torch
from torch import Tensor

from turboquant_hf.layout import CHUNK, Layout
from turboquant_hf.pages import Encoder, Pages
from turboquant_hf.rotations import generate_projection, generate_rotation_matrix

_SHRINKAGE = 0.02
_FLOOR = 1e-6


def second_moment(vectors: Tensor, valid: Tensor) -> Tensor:
    """[batch, heads, width, width] from vectors [batch, heads, n, width], of which `valid` [batch, n] count.

    It is scaled to a mean diagonal of 1 and shrunk toward that diagonal, the more the fewer vectors
    it rests on. It is always positive definite: without usable vectors it is the identity.
    """
    width = vectors.shape[-1]
    vectors, count = vectors.float() * valid[:, None, :, None].float(), valid.sum(-1).float()[:, None, None, None]
    moment = vectors.mT @ vectors
    size = moment.diagonal(dim1=2, dim2=3).mean(-1)[..., None, None]
    moment /= size
    diagonal, identity = (
        moment.diagonal(dim1=2, dim2=3).diag_embed(),
        torch.eye(width, device=vectors.device, dtype=torch.float32),
    )
    scarcity = (width / (width + 4 * count)) ** 2
    moment = torch.lerp(moment, diagonal, (_SHRINKAGE + scarcity).clamp_max(1)) + (_FLOOR + scarcity**3) * identity
    return moment.where((size > 1e-30) & size.isfinite(), identity)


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
    the size of keys against that of queries. L, largest first, says which coordinates matter.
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
    # Groups share one scale, so each is brought to the same variance.
    for group in layout.index_groups:
        variances[..., group.columns] = variances[..., group.columns].mean(-1, keepdim=True)
    basis, variances = (basis * variances.sqrt()[..., None]).to(device), variances.to(device)
    return _finish(layout, basis, seed), variances.square()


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
