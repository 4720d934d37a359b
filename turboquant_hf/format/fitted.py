"""The default method: keys in a basis fitted to them and their queries, and values around their mean."""

from collections.abc import Sequence

import torch
from torch import Tensor

from turboquant_hf.format.bases import Basis, finished
from turboquant_hf.format.layout import Layout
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
        key_moment = page_covariance(tokens, MOST_TOKENS).conditioned()[0]
        query_moment = Moment.of(queries).conditioned()[0] if queries else None
        return Fit(basis=_fitted_basis(layout, key_moment, query_moment, seed))


def _fitted_basis(layout: Layout, keys: Tensor, queries: Tensor | None, seed: int) -> Basis:
    """The basis in which rounding error costs attention logits least.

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
    basis.diagonal(dim1=1, dim2=2)[..., layout.width :] = 1
    variances = torch.nn.functional.pad(variances.float(), (0, spare))
    mean_square = variances.square().mean(-1, keepdim=True)
    # Groups share one scale, so each is brought to the same variance.
    for group in layout.index_groups:
        variances[..., group.columns] = variances[..., group.columns].mean(-1, keepdim=True)
    basis = (basis * variances.sqrt()[..., None]).to(device)
    return Basis(finished(layout, basis, seed), (variances.square() / mean_square).to(device))
